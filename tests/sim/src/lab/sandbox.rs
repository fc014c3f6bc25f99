//! Stores the record that the simulated container runtime keeps for each pod sandbox.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Config, Lab};
use crate::os::{file_names_in, write_atomically};
use crate::scenario::{Pairs, check_name};

/// What the runtime stores about a sandbox between ADD and DEL.
#[derive(Default, Deserialize, Serialize)]
pub struct Sandbox {
    pub pod: String,
    /// The container ID from `--sandbox`, if one was given.
    pub id: Option<String>,
    pub node: Option<String>,
    /// The pod's Kubernetes namespace, unless it is `default`.
    pub namespace: Option<String>,
    pub labels: Pairs,
    pub annotations: Pairs,
    pub ports: Vec<PortMapping>,
    /// The numbers of the accelerators that kubelet has given to the pod.
    pub gpus: Vec<usize>,
    /// The cards whose EFAs kubelet has given to the pod.
    pub efas: Vec<u32>,
    /// The cached result of the ADD.
    pub result: Option<Value>,
    /// True from the start of an ADD until a DEL succeeds. The record is kept after that, so that a DEL can
    /// be repeated.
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
    /// The name that `exec` takes for this sandbox.
    pub(super) fn name(&self) -> String {
        self.id.as_ref().map_or_else(|| self.pod.clone(), |id| format!("{}-{id}", self.pod))
    }

    pub fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    pub fn container_id(&self) -> String {
        self.id.clone().unwrap_or_else(|| digest(&self.pod, "sandbox"))
    }

    pub fn pod_uid(&self) -> String {
        let hex = digest(&self.pod, "uid");
        [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-")
    }

    pub(super) fn check(&self, config: &Config) -> Result<()> {
        check_name("pod", &self.pod)?;
        check_name("namespace", self.namespace())?;
        if let Some(id) = &self.id {
            check_name("sandbox", id)?;
        }
        let name = self.name();
        let scenario = &config.scenario;
        ensure!(
            scenario.nodes.iter().all(|node| node.name != name)
                && scenario.hosts.iter().all(|host| host.name != name),
            "{name} is a node or host of this lab; give the pod another name"
        );
        Ok(())
    }

    pub(super) fn folder(&self, lab: &Lab) -> PathBuf {
        lab.folder.join("pods").join(&self.pod)
    }

    pub(super) fn file(&self, lab: &Lab) -> PathBuf {
        self.folder(lab).join(format!("{}.json", self.name()))
    }

    pub(super) fn load(file: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(file).ok()?).ok()
    }

    pub(super) fn save(&self, lab: &Lab) -> Result<()> {
        write_atomically(&self.file(lab), &serde_json::to_string(self)?)
    }

    /// Removes the sandbox's network namespace, and records that the sandbox is no longer live.
    pub(super) fn discard(self, lab: &Lab) -> Result<()> {
        lab.remove_namespace(&lab.namespace(&self.name()))?;
        Self { result: None, live: false, ..self }.save(lab)
    }
}

/// The sandboxes in one pod's folder that have had an ADD, and no successful DEL since.
pub(super) fn live_in_folder(folder: PathBuf) -> impl Iterator<Item = Sandbox> {
    let records =
        file_names_in(&folder).into_iter().filter_map(move |name| Sandbox::load(&folder.join(name)));
    records.filter(|sandbox| sandbox.live)
}

pub fn live_on_node(lab: &Lab, node: &str) -> Vec<Sandbox> {
    let pods = lab.folder.join("pods");
    let all = file_names_in(&pods).into_iter().flat_map(|pod| live_in_folder(pods.join(pod)));
    all.filter(|sandbox| sandbox.node.as_deref() == Some(node)).collect()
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
