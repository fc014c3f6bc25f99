//! `reboot`: a node loses its processes, its pods and its kernel's state, and keeps its disk and ENIs.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::pod::{self, Sandbox};
use super::{Lab, agent, manifests};
use crate::os::names_in;
use crate::os::netns::Netns;
use crate::os::process::Process;
use crate::server::control::{self, Request};

pub fn reboot(lab: &Lab, name: Option<&str>) -> Result<()> {
    let config = lab.config()?;
    lab.check_running()?;
    for node in agent::chosen(lab, &config, name)? {
        let sandboxes = pod::live_on(lab, &node);
        let pods = sandboxes.iter().map(|sandbox| lab.namespace(&sandbox.name()));
        kill_within(lab, &pods.chain([node.network()]).collect::<Vec<_>>())?;
        sandboxes.into_iter().try_for_each(|sandbox| Sandbox::discard(sandbox, lab))?;
        manifests::remove_pods(&node)?;
        control::ask(lab, &Request::Reboot { node: node.name().into() })?;
    }
    Ok(())
}

/// Kills those of the lab's own processes that are in these namespaces: the agent, and commands under `exec`.
fn kill_within(lab: &Lab, namespaces: &[Netns]) -> Result<()> {
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let doomed: Vec<_> = namespaces.iter().filter_map(|namespace| identity(&namespace.path())).collect();
    for name in names_in(&lab.processes()) {
        let Some(process) = Process::recorded(&lab.processes().join(name)) else { continue };
        let found = identity(Path::new(&format!("/proc/{}/ns/net", process.pid)));
        if found.is_some_and(|found| doomed.contains(&found)) {
            process.end(Signal::SIGKILL)?;
        }
    }
    Ok(())
}
