//! The options that select pods on a node.

use clap::Args;

#[derive(Args, Clone, Debug, Default)]
pub struct PodFilter {
    /// Show only this namespace's pods.
    #[arg(long, short)]
    pub namespace: Option<String>,
    /// Show only these pods, which need not be running.
    #[arg(long, value_name = "NAMESPACE/NAME", value_delimiter = ',', value_parser = full_name)]
    pub pods: Vec<String>,
}

fn full_name(text: &str) -> Result<String, &'static str> {
    text.contains('/').then(|| text.trim().to_lowercase()).ok_or("give the pod as NAMESPACE/NAME")
}

impl PodFilter {
    pub fn is_everything(&self) -> bool {
        self.namespace.is_none() && self.pods.is_empty()
    }

    /// `pod` is `namespace/name`.
    pub fn matches(&self, pod: &str) -> bool {
        let is_in = |namespace: &String| {
            pod.split_once('/').is_some_and(|(own, _)| own.eq_ignore_ascii_case(namespace.trim()))
        };
        self.namespace.as_ref().is_none_or(is_in)
            && (self.pods.is_empty() || self.pods.iter().any(|name| name == pod))
    }

    /// Returns the arguments from which clap would parse this filter.
    pub fn arguments(&self) -> Vec<String> {
        let namespace = self.namespace.iter().map(|namespace| format!("--namespace={namespace}"));
        namespace.chain(self.pods.iter().map(|pod| format!("--pods={pod}"))).collect()
    }
}
