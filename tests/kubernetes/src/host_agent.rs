//! An agent that runs outside any pod, as a systemd service would, with the KUBECONFIG that `eniac-sim exec` sets.

use std::process::{Child, Stdio};

use crate::Cluster;

pub struct HostAgent(Child);

impl HostAgent {
    pub fn start(cluster: &Cluster, settings: &[&str]) -> Self {
        let mut command = cluster.node().command();
        Self(command.arg("env").args(settings).args(["eniac", "run"]).stderr(Stdio::null()).spawn().unwrap())
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// Reads a field of the process's status in /proc: `VmRSS`, or `VmHWM` for its peak.
    pub fn memory_mib(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let after_name = status.split_once(&format!("{field}:")).unwrap().1;
        after_name.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for HostAgent {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}
