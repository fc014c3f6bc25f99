//! What comes past a limit is refused quickly and clearly, and names stay text.
//!
//! Every process under test has a cap on its memory, past which it aborts.

mod files;
mod modes;
mod names;
mod plugin;
mod socket;
mod tables;
mod web;

use std::path::PathBuf;
use std::process::Command;

use eniac_e2e::{CniError, Lab, Plan, patience, program};
use serde_json::Value;

/// Of data, which includes the threads' stacks.
const MOST_BYTES: u64 = 192 << 20;

fn capped(plan: Plan) -> Lab {
    let lab = plan.up_without_agent();
    start_capped(&lab, "022");
    lab
}

/// With as few descriptors as systemd gives.
fn start_capped(lab: &Lab, umask: &str) {
    let script = format!("umask {umask}; exec prlimit --data={MOST_BYTES} --nofile=1024: \"$@\"");
    let mut command = Command::new("sh");
    command.args(["-ec", &script, "sh"]).arg(program("eniac-sim")).args(["agent", "start", &lab.name]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn capped_plugin(lab: &Lab, variables: &[&str], config: &str) -> Result<Value, CniError> {
    let caps = format!("prlimit --data={MOST_BYTES} timeout {}", patience().as_secs());
    lab.plugin(&variables.iter().copied().chain(caps.split(' ')).collect::<Vec<_>>(), config)
}

/// A namespace for the plugin to be called on by hand, as `CNI_NETNS=PATH`.
fn empty_namespace(lab: &Lab) -> String {
    let pod = lab.add_pod("empty");
    pod.run("ip link del eth0");
    format!("CNI_NETNS={}", pod.netns())
}

/// A path of the node's, for as long as this agent runs.
fn on_node(lab: &Lab, path: &str) -> PathBuf {
    format!("/proc/{}/root{path}", lab.state()["agents"]["node1"].as_u64().unwrap()).into()
}
