//! Implements `reboot`. A node loses its processes, its pods and its kernel state, and keeps its disk and
//! ENIs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::control::{self, Request};
use super::sandbox::{self, Sandbox};
use super::{Lab, agent, manifests};
use crate::os::file_names_in;
use crate::os::netns::Netns;
use crate::os::process::Process;

pub fn reboot(lab: &Lab, name: Option<&str>) -> Result<()> {
    let config = lab.config()?;
    lab.check_running()?;
    for node in agent::select_nodes(lab, &config, name)? {
        let sandboxes = sandbox::live_on_node(lab, node.name());
        let pods = sandboxes.iter().map(|sandbox| lab.namespace(&sandbox.name()));
        kill_processes_in(lab, &pods.chain([node.network()]).collect::<Vec<_>>())?;
        sandboxes.into_iter().try_for_each(|sandbox| Sandbox::discard(sandbox, lab))?;
        manifests::remove_pods(&node)?;
        control::call(lab, &Request::Reboot { node: node.name().into() })?;
    }
    Ok(())
}

/// Kills the lab's recorded processes that are in these namespaces: the agent, and commands started by
/// `exec`.
fn kill_processes_in(lab: &Lab, namespaces: &[Netns]) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let targets: Vec<_> = namespaces.iter().filter_map(|namespace| identity(&namespace.path())).collect();
    for name in file_names_in(&lab.processes()) {
        let Some(process) = Process::recorded(&lab.processes().join(name)) else { continue };
        let found = identity(Path::new(&format!("/proc/{}/ns/net", process.pid)));
        if found.is_some_and(|found| targets.contains(&found)) {
            process.stop(Signal::SIGKILL)?;
        }
    }
    Ok(())
}
