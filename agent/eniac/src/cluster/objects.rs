//! The few fields of ENIConfig, Node and Pod objects that eniac reads, from YAML or JSON.

use std::collections::BTreeMap;

use eniac_cni::annotations::opt_out_of_cache;
use eniac_cni::branch::POD_ENI;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_yaml_ng::Value;

use crate::settings::Values;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Node,
    EniConfig,
    Pod,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Node, Self::EniConfig, Self::Pod];

    pub fn name(self) -> &'static str {
        match self {
            Self::Node => "Node",
            Self::EniConfig => "ENIConfig",
            Self::Pod => "Pod",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    EniConfig(EniConfig),
    Node(Node),
    Pod(Pod),
}

/// One that is bound to a node, and does not use that node's network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    /// `namespace/name`.
    pub name: String,
    pub node: String,
    pub is_pending: bool,
    pub opts_out_of_cache: bool,
    /// Its own, and for a mirror pod that by which kubelet knows the static one.
    pub uids: Vec<String>,
    pub wants_branch: bool,
    /// The controller's annotation.
    pub branch: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EniConfig {
    pub name: String,
    pub annotations: Values,
    pub subnet: String,
    pub security_groups: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub labels: Values,
    pub annotations: Values,
    pub pod_capacity: Option<usize>,
    pub is_cordoned: bool,
}

#[derive(Deserialize)]
#[serde(expecting = "metadata with a name")]
struct Metadata {
    name: Value,
    namespace: Option<String>,
    labels: Option<BTreeMap<String, Value>>,
    annotations: Option<BTreeMap<String, Value>>,
}

/// A misspelt `securityGroups` would silently give pods the node's groups.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a spec with a subnet")]
struct EniConfigSpec {
    subnet: String,
    security_groups: Option<Vec<String>>,
}

/// Takes several documents, and lists as `kubectl get -o yaml` prints them. Other kinds are passed over.
pub fn parse(bytes: &[u8]) -> Result<Vec<Object>, String> {
    let text =
        str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).ok_or("it is not UTF-8 text")?;
    let mut objects = Vec::new();
    for document in serde_yaml_ng::Deserializer::from_str(text.trim_start_matches('\u{feff}')) {
        let mut document = Value::deserialize(document).map_err(|error| error.to_string())?;
        document.apply_merge().map_err(|error| error.to_string())?;
        let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
        let items = document["items"]
            .as_sequence()
            .filter(|_| is_list)
            .map_or(std::slice::from_ref(&document), Vec::as_slice);
        for item in items.iter().filter(|item| !item.is_null()) {
            objects.extend(object(item)?);
        }
    }
    Ok(objects)
}

fn object(item: &Value) -> Result<Option<Object>, String> {
    let written = item["kind"].as_str().ok_or("an object in it has no kind")?;
    let kind = Kind::ALL.into_iter().find(|kind| kind.name().eq_ignore_ascii_case(written.trim()));
    kind.map_or(Ok(None), |kind| read(kind, item))
}

/// `None` for a pod that needs no address here.
pub fn read(kind: Kind, item: &Value) -> Result<Option<Object>, String> {
    let metadata: Metadata = field(item, "metadata")?;
    let name = scalar(&metadata.name).ok_or("metadata.name is not text")?;
    let annotations = scalars(metadata.annotations)?;
    Ok(match kind {
        Kind::EniConfig => {
            let spec: EniConfigSpec = field(item, "spec")?;
            let security_groups =
                spec.security_groups.unwrap_or_default().iter().map(|id| id.trim().to_owned()).collect();
            Some(Object::EniConfig(EniConfig {
                name,
                annotations,
                subnet: spec.subnet.trim().to_owned(),
                security_groups,
            }))
        }
        Kind::Node => {
            let pods = Some(&item["status"]["capacity"]["pods"]).filter(|pods| !pods.is_null());
            let pod_capacity = pods
                .map(|pods| count(pods).ok_or("status.capacity.pods is not a whole number"))
                .transpose()?;
            let is_cordoned = item["spec"]["unschedulable"].as_bool() == Some(true);
            let labels = scalars(metadata.labels)?;
            Some(Object::Node(Node { name, labels, annotations, pod_capacity, is_cordoned }))
        }
        Kind::Pod => {
            let (spec, status) = (&item["spec"], &item["status"]);
            let is_pending =
                status["phase"].as_str().is_none_or(|phase| phase == "Pending") && status["podIP"].is_null();
            let node = spec["nodeName"].as_str().filter(|_| spec["hostNetwork"].as_bool() != Some(true));
            let namespace = metadata.namespace.as_deref().unwrap_or("default");
            let (name, opts_out_of_cache) = (format!("{namespace}/{name}"), opt_out_of_cache(&annotations));
            let uids = scalar(&item["metadata"]["uid"])
                .into_iter()
                .chain(annotations.get("kubernetes.io/config.mirror").cloned());
            let uids = uids.filter(|uid| !uid.is_empty()).collect();
            let limit = scalar(&spec["containers"][0]["resources"]["limits"][POD_ENI]);
            let wants_branch = limit.is_some_and(|limit| !["", "0"].contains(&limit.as_str()));
            let branch = annotations.get(POD_ENI).cloned();
            node.map(|node| {
                Object::Pod(Pod {
                    name,
                    node: node.to_owned(),
                    is_pending,
                    opts_out_of_cache,
                    uids,
                    wants_branch,
                    branch,
                })
            })
        }
    })
}

fn field<T: DeserializeOwned>(item: &Value, key: &str) -> Result<T, String> {
    T::deserialize(&item[key]).map_err(|error| format!("{key}: {error}"))
}

/// Kubernetes writes 1000 as `1k`.
fn count(value: &Value) -> Option<usize> {
    let text = scalar(value)?;
    text.strip_suffix('k')
        .map_or_else(|| text.parse().ok(), |thousands| thousands.parse::<usize>().ok()?.checked_mul(1000))
}

/// People leave the quotes off numbers and booleans.
fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Bool(flag) => Some(flag.to_string()),
        Value::Null => Some(String::new()),
        _ => None,
    }
}

fn scalars(values: Option<BTreeMap<String, Value>>) -> Result<Values, String> {
    let entry = |(key, value): (String, Value)| {
        scalar(&value).ok_or_else(|| format!("the value of {key} is not text")).map(|text| (key, text))
    };
    values.into_iter().flatten().map(entry).collect()
}
