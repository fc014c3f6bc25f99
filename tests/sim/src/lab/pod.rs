//! `pod add` and `pod del`: what a container runtime does around the CNI plugins.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cni::{Chain, Outcome};
use super::{Config, Lab, Node, branches, manifests};
use crate::controller::POD_ENI;
use crate::os::{names_in, write_atomically};
use crate::scenario::{Pairs, check_name};

/// What the runtime remembers between ADD and DEL.
#[derive(Default, Deserialize, Serialize)]
pub struct Sandbox {
    pub pod: String,
    pub id: Option<String>,
    pub node: Option<String>,
    pub annotations: Pairs,
    pub ports: Vec<PortMapping>,
    pub result: Option<Value>,
    /// From the start of an ADD until a DEL succeeds. The record outlives that, for a repeated DEL.
    pub live: bool,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct PortMapping {
    #[serde(rename = "hostPort")]
    pub host: u16,
    #[serde(rename = "containerPort")]
    pub pod: u16,
    pub protocol: String,
}

impl FromStr for PortMapping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let port = |text: &str| text.parse().ok().filter(|port| *port > 0);
        match ports.split_once(':').map(|(host, pod)| (port(host), port(pod))) {
            Some((Some(host), Some(pod))) if ["tcp", "udp"].contains(&protocol) => {
                Ok(Self { host, pod, protocol: protocol.into() })
            }
            _ => Err("write HOST:POD or HOST:POD/udp, with ports from 1 to 65535".into()),
        }
    }
}

impl Sandbox {
    /// The name by which `exec` knows it.
    pub(super) fn name(&self) -> String {
        self.id.as_ref().map_or_else(|| self.pod.clone(), |id| format!("{}-{id}", self.pod))
    }

    pub fn container_id(&self) -> String {
        self.id.clone().unwrap_or_else(|| digest(&self.pod, "sandbox"))
    }

    pub fn pod_uid(&self) -> String {
        let hex = digest(&self.pod, "uid");
        [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-")
    }

    fn check(&self, config: &Config) -> Result<()> {
        check_name("pod", &self.pod)?;
        self.id.iter().try_for_each(|id| check_name("sandbox", id))?;
        let (name, scenario) = (self.name(), &config.scenario);
        ensure!(
            scenario.nodes.iter().all(|node| node.name != name)
                && scenario.hosts.iter().all(|host| host.name != name),
            "{name} is a node or host of this lab; give the pod another name"
        );
        Ok(())
    }

    fn folder(&self, lab: &Lab) -> PathBuf {
        lab.folder.join("pods").join(&self.pod)
    }

    fn file(&self, lab: &Lab) -> PathBuf {
        self.folder(lab).join(format!("{}.json", self.name()))
    }

    fn load(file: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(file).ok()?).ok()
    }

    fn save(&self, lab: &Lab) -> Result<()> {
        write_atomically(&self.file(lab), &serde_json::to_string(self)?)
    }

    /// Removes its namespace, and records that it is gone.
    pub(super) fn discard(self, lab: &Lab) -> Result<()> {
        lab.remove_namespace(&lab.namespace(&self.name()))?;
        Self { result: None, live: false, ..self }.save(lab)
    }
}

fn live_in(folder: PathBuf) -> impl Iterator<Item = Sandbox> {
    let records = names_in(&folder).into_iter().filter_map(move |name| Sandbox::load(&folder.join(name)));
    records.filter(|sandbox| sandbox.live)
}

pub(super) fn live_on(lab: &Lab, node: &Node) -> Vec<Sandbox> {
    let pods = lab.folder.join("pods");
    let all = names_in(&pods).into_iter().flat_map(|pod| live_in(pods.join(pod)));
    all.filter(|sandbox| sandbox.node.as_deref() == Some(node.name())).collect()
}

/// The node that has the pod's manifest.
fn bound_to<'a>(lab: &'a Lab, config: &'a Config, pod: &str) -> Option<&'a str> {
    lab.nodes(config).find(|node| manifests::has_pod(node, pod)).map(|node| node.name())
}

/// What the scheduler does: the pod is on the node, and the runtime has not come to it yet.
pub fn bind(lab: &Lab, sandbox: &Sandbox, groups: &[String]) -> Result<()> {
    let config = lab.config()?;
    sandbox.check(&config)?;
    if let Some(node) = bound_to(lab, &config, &sandbox.pod) {
        anyhow::bail!("pod {} is on {node}; delete it first, or choose another name", sandbox.pod);
    }
    let node = lab.node(&config, sandbox.node.as_deref())?;
    branches::claim(&node, &sandbox.pod, groups)?;
    branches::grant(&node, &sandbox.pod)?;
    manifests::write_pod(&node, sandbox)
}

/// A failed ADD is followed by no DEL and keeps its namespace, so that a test can see what it left behind.
///
/// With `groups` the pod claims a branch. With `branch_delay` it gets it that long after the plugin starts.
pub fn add(
    lab: &Lab,
    mut sandbox: Sandbox,
    groups: &[String],
    branch_delay: Option<Duration>,
) -> Result<Outcome> {
    let config = lab.config()?;
    sandbox.check(&config)?;
    lab.check_running()?;
    let earlier = Sandbox::load(&sandbox.file(lab)).filter(|earlier| earlier.live).unwrap_or_default();
    let known = sandbox.node.as_deref().or(earlier.node.as_deref());
    let node = lab.node(&config, known.or_else(|| bound_to(lab, &config, &sandbox.pod)))?;
    if let Some(other) = earlier.node.filter(|other| other != node.name()) {
        anyhow::bail!("pod {} is on {other}; delete it first, or choose another name", sandbox.pod);
    }
    let namespace = lab.create_namespace(&sandbox.name())?;
    if config.scenario.vpc.ipv6_cidr.is_some() {
        namespace.enable_ipv6()?;
    }
    sandbox = Sandbox { node: Some(node.name().into()), result: earlier.result, live: true, ..sandbox };
    branches::claim(&node, &sandbox.pod, groups)?;
    if branch_delay.is_none() {
        sandbox
            .annotations
            .extend(branches::grant(&node, &sandbox.pod)?.map(|value| (POD_ENI.into(), value)));
    }
    sandbox.save(lab)?;
    manifests::write_pod(&node, &sandbox)?;

    let annotate_after = |delay| {
        thread::sleep(delay);
        // The pod may have been deleted meanwhile.
        branches::grant(&node, &sandbox.pod)?.map_or(Ok(()), |_| manifests::write_pod(&node, &sandbox))
    };
    let outcome = thread::scope(|scope| {
        let controller = branch_delay.map(|delay| scope.spawn(move || annotate_after(delay)));
        let outcome = node.within(|| Chain::load(&node)?.add(&sandbox, &namespace.path()));
        if let Some(controller) = controller {
            controller.join().map_err(|_| anyhow!("a worker thread panicked"))??;
        }
        outcome
    })?;
    if let Outcome::Done(result) = &outcome {
        sandbox.result.clone_from(result);
        sandbox.save(lab)?;
        manifests::write_pod(&node, &sandbox)?;
    }
    Ok(outcome)
}

pub fn del(lab: &Lab, asked: Sandbox, pass_netns: bool) -> Result<Outcome> {
    let config = lab.config()?;
    asked.check(&config)?;
    let named_node = asked.node.clone();
    let sandbox = Sandbox::load(&asked.file(lab)).unwrap_or(asked);
    // Without a live sandbox, a manifest is that of a pod which is only bound.
    let only_bound = sandbox.id.is_none() && live_in(sandbox.folder(lab)).next().is_none();
    let bound = bound_to(lab, &config, &sandbox.pod).filter(|_| only_bound);
    let node = lab.node(&config, named_node.as_deref().or(bound).or(sandbox.node.as_deref()))?;
    if bound == Some(node.name()) {
        manifests::remove_pod(&node, &sandbox.pod)?;
        return Ok(Outcome::Done(None));
    }
    let namespace = lab.namespace(&sandbox.name());
    let path = if pass_netns { namespace.path() } else { PathBuf::new() };

    let outcome = node.within(|| Chain::load(&node)?.del(&sandbox, &path))?;
    if sandbox.live && matches!(outcome, Outcome::Done(_)) {
        let (pod, folder, home) = (sandbox.pod.clone(), sandbox.folder(lab), sandbox.node.clone());
        sandbox.discard(lab)?;
        // A pod outlives an old sandbox if it has a newer one.
        if !live_in(folder).any(|other| other.node == home) {
            manifests::remove_pod(&node, &pod)?;
        }
    }
    Ok(outcome)
}

/// 64 hex digits that depend only on the arguments.
fn digest(name: &str, purpose: &str) -> String {
    let words = (0..4u8).map(|round| {
        let mut hasher = DefaultHasher::new();
        (name, purpose, round).hash(&mut hasher);
        format!("{:016x}", hasher.finish())
    });
    words.collect()
}
