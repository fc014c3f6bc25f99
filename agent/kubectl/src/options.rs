//! The options that every command takes. Where kubectl has an option of the same name, it means the same.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};
use jiff::SignedDuration;

#[derive(Args)]
#[command(next_help_heading = "Common options")]
pub struct Options {
    /// The namespace of the pods. The default is the context's.
    #[arg(long, short, global = true)]
    pub namespace: Option<String>,
    /// Select pods in all namespaces.
    #[arg(long, short = 'A', global = true)]
    pub all_namespaces: bool,
    /// Select the pods with these labels.
    #[arg(long, short = 'l', global = true)]
    pub selector: Option<String>,
    /// Select the nodes with these labels.
    #[arg(long, global = true, value_name = "SELECTOR")]
    pub node_selector: Option<String>,
    /// The output format.
    #[arg(long, short, global = true, ignore_case = true, value_name = "FORMAT")]
    output: Option<Format>,
    /// The kubeconfig's context.
    #[arg(long, global = true)]
    pub context: Option<String>,
    /// The kubeconfig, in place of KUBECONFIG or ~/.kube/config.
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// How long to wait for each node, beyond what the command itself takes. The default is 5s.
    #[arg(long, global = true, value_name = "DURATION", value_parser = duration)]
    pub request_timeout: Option<Duration>,
    /// The namespace of eniac's DaemonSet.
    #[arg(
        long,
        global = true,
        value_name = "NAMESPACE",
        env = "ENIAC_NAMESPACE",
        default_value = "kube-system"
    )]
    pub agent_namespace: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Json,
}

impl Options {
    pub fn is_json(&self) -> bool {
        self.output.is_some()
    }
}

/// As in kubectl, a bare number is in seconds, and 0 means no limit.
fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = text.trim().parse().map(SignedDuration::from_secs).or_else(|_| text.trim().parse());
    match parsed.ok().and_then(|duration| Duration::try_from(duration).ok()) {
        Some(Duration::ZERO) => Ok(Duration::MAX),
        duration => duration.ok_or("give a duration such as 20s or 2m"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_as_kubectl_reads_it() {
        let seconds = |text| duration(text).map(|duration| duration.as_secs_f64()).ok();
        assert_eq!(
            ["20", "1m30s", "500ms", "-1", "soon"].map(seconds),
            [Some(20.0), Some(90.0), Some(0.5), None, None]
        );
        assert_eq!(duration("0"), Ok(Duration::MAX));
    }
}
