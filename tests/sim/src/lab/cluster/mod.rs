//! Runs a real Kubernetes cluster on a lab, with the control plane on one of its hosts and a kubelet on each
//! node.

mod control_plane;
pub mod controller;
mod device_plugin;
pub mod devices;
mod dra_driver;
mod kubelet;
pub mod pods;
mod start;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
pub use kubelet::kubelet_roots;
pub use start::up;

use super::Lab;
use crate::os::process::{Process, log_tail, spawn_detached};
use crate::os::tools::search_path;

/// The host of the scenario that runs the control plane.
const CONTROL_HOST: &str = "control";
/// How long a component of the cluster may take to start, even on a machine that is busy with other labs.
const START_TIMEOUT: Duration = Duration::from_secs(180);

#[derive(Args)]
pub struct Options {
    /// The folder that `cargo xtask test kubernetes` fills with Kubernetes, containerd and helm
    #[arg(long, value_name = "DIR", default_value = "target/tools/kubernetes")]
    tools: PathBuf,
    #[arg(long, default_value = "iptables")]
    proxy_mode: ProxyMode,
    /// The IP families of Services and of the nodes' addresses
    #[arg(long, default_value = "ipv4")]
    ip_family: IpFamily,
    /// Import this OCI archive on every node, as the repository NAME
    #[arg(long, value_name = "NAME=FILE", value_parser = crate::scenario::parse_pair)]
    image: Vec<(String, String)>,
    /// Run a stand-in for AWS's VPC resource controller
    #[arg(long)]
    controller: bool,
    /// Run stand-ins for the device plugins of GPUs and EFAs, and for the DRA driver of GPUs
    #[arg(long)]
    devices: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum ProxyMode {
    Iptables,
    Nftables,
}

#[derive(Clone, Copy, ValueEnum)]
enum IpFamily {
    Ipv4,
    Ipv6,
    /// Both, IPv4 first
    Dual,
}

impl IpFamily {
    /// Selects the addresses of a machine that the cluster uses, with the primary family first.
    fn choose(self, machine: &str, ipv4: IpAddr, ipv6: Option<IpAddr>) -> Result<Vec<IpAddr>> {
        let ipv6 = ipv6.with_context(|| {
            format!("{machine} has no IPv6 address; set ipv6 = true under [vpc], and not false on its subnet")
        });
        Ok(match self {
            Self::Ipv4 => vec![ipv4],
            Self::Ipv6 => vec![ipv6?],
            Self::Dual => vec![ipv4, ipv6?],
        })
    }
}

/// A lab's cluster, and the folder that holds its files.
pub(super) struct Cluster<'a> {
    lab: &'a Lab,
    folder: PathBuf,
}

impl<'a> Cluster<'a> {
    pub fn of(lab: &'a Lab) -> Self {
        Self { lab, folder: lab.folder.join("cluster") }
    }

    fn exists(&self) -> bool {
        self.folder.exists()
    }

    fn tools(&self) -> PathBuf {
        self.folder.join("tools")
    }

    fn kubeconfig(&self) -> PathBuf {
        self.folder.join("admin.conf")
    }

    fn log(&self, process: &str) -> PathBuf {
        self.folder.join(format!("{process}.log"))
    }

    /// The file that identifies the running process, so that `down` can stop it.
    fn record(&self, process: &str) -> PathBuf {
        self.lab.processes().join(format!("cluster-{process}"))
    }

    /// Lets a command that `eniac-sim exec` runs find kubectl and helm, and points both at this cluster only.
    pub fn add_client_environment(&self, command: &mut Command) -> Result<()> {
        if self.exists() {
            let path = format!("{}:{}", self.tools().join("bin").display(), super::path_with_programs()?);
            command.env("PATH", path).env("KUBECONFIG", self.kubeconfig());
            for name in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
                command.env(name, self.folder.join("cache"));
            }
        }
        Ok(())
    }

    /// Builds a command that inherits only PATH, because the caller's environment may name a proxy or another
    /// cluster.
    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        let path = format!("{}:{}", self.tools().join("bin").display(), search_path());
        command.env_clear().env("PATH", path).env("HOME", &self.folder).env("KUBECONFIG", self.kubeconfig());
        command
    }

    /// Starts a detached process in the calling thread's namespaces.
    fn spawn(&self, process: &str, command: &mut Command) -> Result<()> {
        spawn_detached(command, &self.log(process), &self.record(process))?;
        Ok(())
    }

    fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        self.lab.namespace(CONTROL_HOST).within(|| run(self.command("kubectl").args(arguments)))
    }

    /// Repeats a kubectl command until it succeeds. `process` is the component being waited for: the wait
    /// fails with that component's log if it exits or times out.
    fn retry_kubectl(&self, process: &str, arguments: &[&str]) -> Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        while let Err(error) = self.kubectl(arguments) {
            let log = self.log(process);
            if Process::recorded(&self.record(process)).is_none() {
                bail!("{process} has exited:\n{}", log_tail(&log, 0));
            }
            ensure!(
                Instant::now() < deadline,
                "{process} did not start in {START_TIMEOUT:?}: {error:#}\n{}",
                log_tail(&log, 0)
            );
            sleep(Duration::from_millis(300));
        }
        Ok(())
    }
}

fn run(command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}; install it"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
