//! Implements `pod add` and `pod del`, which do what a container runtime does around the CNI plugins.

use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::cni::{Chain, CniOutcome};
use super::control::{self, Request};
use super::sandbox::{Sandbox, live_in_folder};
use super::{Config, Lab, Node, branches, manifests};
use crate::controller::POD_ENI;

/// The node that has the pod's manifest.
fn bound_node<'a>(lab: &'a Lab, config: &'a Config, pod: &str) -> Option<&'a str> {
    lab.nodes(config).find(|node| manifests::has_pod(node, pod)).map(|node| node.name())
}

/// Binds the pod to a node, as the scheduler does. The pod gets a manifest but no sandbox yet.
pub fn bind(lab: &Lab, sandbox: &Sandbox, groups: &[String]) -> Result<()> {
    let config = lab.config()?;
    sandbox.check(&config)?;
    if let Some(node) = bound_node(lab, &config, &sandbox.pod) {
        bail!("pod {} is on {node}; delete it first, or choose another name", sandbox.pod);
    }
    let node = lab.node(&config, sandbox.node.as_deref())?;
    branches::request(&node, &sandbox.pod, groups)?;
    branches::allocate(&node, &sandbox.pod)?;
    manifests::write_pod(&node, sandbox)
}

/// Runs ADD for a sandbox. After a failed ADD no DEL is run and the namespace stays, so that a test can
/// inspect what the ADD left behind.
///
/// With `groups`, the pod requests a branch ENI. With `branch_delay`, the branch is created that long after
/// the plugin starts.
pub fn add(
    lab: &Lab,
    mut sandbox: Sandbox,
    groups: &[String],
    branch_delay: Option<Duration>,
) -> Result<CniOutcome> {
    let config = lab.config()?;
    sandbox.check(&config)?;
    lab.check_running()?;
    // If this ADD repeats an ADD that no DEL has followed, `earlier` is the record of that ADD.
    let earlier = Sandbox::load(&sandbox.file(lab)).filter(|earlier| earlier.live).unwrap_or_default();
    let known_node = sandbox.node.as_deref().or(earlier.node.as_deref());
    let node = lab.node(&config, known_node.or_else(|| bound_node(lab, &config, &sandbox.pod)))?;
    if let Some(other) = earlier.node.filter(|other| other != node.name()) {
        bail!("pod {} is on {other}; delete it first, or choose another name", sandbox.pod);
    }
    check_devices(&node, &sandbox)?;
    let namespace = lab.create_namespace(&sandbox.name())?;
    if config.scenario.vpc.ipv6_cidr.is_some() {
        namespace.enable_ipv6()?;
    }
    sandbox = Sandbox { node: Some(node.name().into()), result: earlier.result, live: true, ..sandbox };
    branches::request(&node, &sandbox.pod, groups)?;
    if branch_delay.is_none()
        && let Some(value) = branches::allocate(&node, &sandbox.pod)?
    {
        sandbox.annotations.insert(POD_ENI.into(), value);
    }
    sandbox.save(lab)?;
    manifests::write_pod(&node, &sandbox)?;

    let annotate_after = |delay| {
        thread::sleep(delay);
        // The pod may have been deleted meanwhile.
        if branches::allocate(&node, &sandbox.pod)?.is_some() {
            manifests::write_pod(&node, &sandbox)?;
        }
        anyhow::Ok(())
    };
    let outcome = thread::scope(|scope| {
        let controller = branch_delay.map(|delay| scope.spawn(move || annotate_after(delay)));
        let outcome = node.within(|| Chain::load(&node)?.add(&sandbox, &namespace.path()));
        if let Some(controller) = controller {
            controller.join().map_err(|_| anyhow!("a worker thread panicked"))??;
        }
        outcome
    })?;
    if let CniOutcome::Done(result) = &outcome {
        sandbox.result.clone_from(result);
        sandbox.save(lab)?;
        manifests::write_pod(&node, &sandbox)?;
    }
    Ok(outcome)
}

fn check_devices(node: &Node, sandbox: &Sandbox) -> Result<()> {
    if sandbox.gpus.is_empty() && sandbox.efas.is_empty() {
        return Ok(());
    }
    let (name, state) = (node.name(), control::call(node.lab, &Request::State)?);
    let count = state["gpus"][name].as_array().map_or(0, Vec::len);
    if let Some(gpu) = sandbox.gpus.iter().find(|gpu| **gpu >= count) {
        bail!("{name} has no GPU {gpu}; it has {count}, numbered from 0");
    }
    let efas = state["interfaces"].as_array().into_iter().flatten();
    let efas = efas.filter(|eni| eni["node"] == name && (eni["type"] == "efa" || eni["type"] == "efa-only"));
    if let Some(card) = sandbox.efas.iter().find(|card| efas.clone().all(|eni| eni["card"] != **card)) {
        bail!("card {card} of {name} has no EFA; `eniac-sim state` lists the interfaces");
    }
    Ok(())
}

/// Runs DEL for a sandbox. Without `pass_netns`, the plugins get an empty network namespace path. A pod that
/// was only bound to a node has no sandbox, so only its manifest and any branch ENI are removed.
pub fn del(lab: &Lab, requested: Sandbox, pass_netns: bool) -> Result<CniOutcome> {
    let config = lab.config()?;
    requested.check(&config)?;
    let named_node = requested.node.clone();
    let sandbox = Sandbox::load(&requested.file(lab)).unwrap_or(requested);
    // A pod that has a manifest but no live sandbox was added with `--bound-only`.
    let only_bound = sandbox.id.is_none() && live_in_folder(sandbox.folder(lab)).next().is_none();
    let bound = if only_bound { bound_node(lab, &config, &sandbox.pod) } else { None };
    let node = lab.node(&config, named_node.as_deref().or(bound).or(sandbox.node.as_deref()))?;
    if bound == Some(node.name()) {
        manifests::remove_pod(&node, &sandbox.pod)?;
        return Ok(CniOutcome::Done(None));
    }
    let namespace = lab.namespace(&sandbox.name());
    let path = if pass_netns { namespace.path() } else { PathBuf::new() };

    let outcome = node.within(|| Chain::load(&node)?.del(&sandbox, &path))?;
    if sandbox.live && matches!(outcome, CniOutcome::Done(_)) {
        let pod = sandbox.pod.clone();
        let folder = sandbox.folder(lab);
        let sandbox_node = sandbox.node.clone();
        sandbox.discard(lab)?;
        // The pod's manifest stays while the pod has another live sandbox on the node.
        if !live_in_folder(folder).any(|other| other.node == sandbox_node) {
            manifests::remove_pod(&node, &pod)?;
        }
    }
    Ok(outcome)
}
