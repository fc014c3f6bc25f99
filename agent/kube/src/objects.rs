//! The few fields of Kubernetes objects that eniac reads, from YAML or JSON.

use std::collections::BTreeMap;

use eniac_model::annotations::{opt_out_of_cache, relevant};
use eniac_model::branch::POD_ENI;
use eniac_model::cluster::{EXTRA_SUBNETS_ANNOTATION, EniConfig, Kind, Node, Object, Pod};
use eniac_model::policy::{Namespace, Peer};
use eniac_model::team::EniConfigChoice;
use eniac_model::text::list;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::scalars::{flag, scalar, scalars};
use crate::{identity, policy, services};

/// With [`policy::FIELDS`] and [`services::FIELDS`], this lists every field that is read. In a manifest file, these
/// names are accepted in any case.
pub const FIELDS: &[&str] = &[
    "kind",
    "items",
    "metadata",
    "name",
    "namespace",
    "uid",
    "labels",
    "annotations",
    "spec",
    "subnet",
    "securityGroups",
    "unschedulable",
    "nodeName",
    "hostNetwork",
    "containers",
    "resources",
    "resourceClaims",
    "limits",
    "status",
    "capacity",
    "pods",
    "phase",
    "podIP",
    "podIPs",
    "ip",
    "apiVersion",
    "creationTimestamp",
    "initContainers",
    "restartPolicy",
    "ports",
    "containerPort",
    "protocol",
    "addresses",
    "address",
];

#[derive(Deserialize)]
#[serde(expecting = "metadata with a name")]
struct Metadata {
    name: Value,
    namespace: Option<String>,
    labels: Option<BTreeMap<String, Value>>,
    annotations: Option<BTreeMap<String, Value>>,
}

/// Unknown fields are refused, because a misspelt `securityGroups` would silently give pods the node's groups.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a spec with a subnet")]
struct EniConfigSpec {
    subnet: Value,
    #[serde(default)]
    security_groups: Value,
}

/// Parses one object. Returns `None` for a pod that needs no address: it has no node, or uses the host's network.
/// A pod of the kind `PeerPod` is returned as a [`Pod`] too, since only the caller knows which node is its own.
pub fn read(kind: Kind, item: &Value) -> Result<Option<Object>, String> {
    let metadata: Metadata = field(item, "metadata")?;
    let name = scalar(&metadata.name)
        .filter(|name| !name.is_empty())
        .ok_or("metadata.name is empty, or not text")?;
    let annotations = scalars(metadata.annotations)?;
    let labels = scalars(metadata.labels)?;
    let namespace = metadata.namespace.unwrap_or_default().trim().to_lowercase();
    let namespace = if namespace.is_empty() { "default" } else { &namespace };
    Ok(match kind {
        Kind::Policy(kind) => Some(Object::Policy(policy::read(kind, namespace, &name, item)?.into())),
        Kind::Service => {
            services::read_service(&format!("{namespace}/{name}"), item, &labels)?.map(Object::Service)
        }
        Kind::EndpointSlice => {
            services::read_slice(namespace, &name, item, &labels)?.map(Object::EndpointSlice)
        }
        Kind::Namespace => {
            let name = name.to_lowercase();
            let eniconfig = EniConfigChoice::read(&name, &annotations, &labels);
            Some(Object::Namespace(Namespace { name, labels: labels.iter().collect(), eniconfig }))
        }
        Kind::PeerNode => {
            let identity = identity::of_node(item, &labels);
            (!identity.addresses.is_empty()).then_some(Object::PeerNode(Peer { name, identity }))
        }
        Kind::EniConfig => {
            let spec: EniConfigSpec = field(item, "spec")?;
            let security_groups =
                ids(&spec.security_groups).ok_or("spec.securityGroups is not a list of ids")?;
            let name = name.to_lowercase();
            let subnet = subnet(&spec.subnet)?;
            Some(Object::EniConfig(EniConfig { name, annotations, subnet, security_groups }))
        }
        Kind::Node => {
            let pod_capacity = match &item["status"]["capacity"]["pods"] {
                Value::Null => None,
                pods => Some(count(pods).ok_or("status.capacity.pods is not a whole number")?),
            };
            let is_cordoned = is_set(&item["spec"], "unschedulable")?;
            let name = name.to_lowercase();
            Some(Object::Node(Node { name, labels, annotations, pod_capacity, is_cordoned }))
        }
        Kind::Pod | Kind::PeerPod => {
            let spec = &item["spec"];
            let status = &item["status"];
            let is_pending =
                status["phase"].as_str().is_none_or(|phase| phase.eq_ignore_ascii_case("Pending"))
                    && status["podIP"].is_null();
            let node = if is_set(spec, "hostNetwork")? { None } else { spec["nodeName"].as_str() };
            let name = format!("{namespace}/{name}");
            let opts_out_of_cache = opt_out_of_cache(&annotations);
            // The runtime knows a static pod by the UID in its mirror Pod's annotation, not by `metadata.uid`
            // (`CreateMirrorPod` in Kubernetes's pkg/kubelet/pod/mirror_client.go).
            let uids = scalar(&item["metadata"]["uid"])
                .into_iter()
                .chain(annotations.get("kubernetes.io/config.mirror").cloned());
            let uids = uids.filter(|uid| !uid.is_empty()).collect();
            // A pod that is to get a branch ENI has a limit for the `pod-eni` resource on its first container
            // (`AddNetwork` in aws-node's pkg/ipamd/rpc_handler.go).
            let limit = scalar(&spec["containers"][0]["resources"]["limits"][POD_ENI]);
            let wants_branch = limit.is_some_and(|limit| !["", "0"].contains(&limit.as_str()));
            let branch = annotations.get(POD_ENI).cloned();
            node.map(|node| {
                Object::Pod(Pod {
                    name,
                    node: node.to_lowercase(),
                    is_pending,
                    opts_out_of_cache,
                    uids,
                    wants_branch,
                    has_claims: !spec["resourceClaims"][0].is_null(),
                    branch,
                    annotations: relevant(&annotations),
                    identity: identity::of_pod(item, &labels),
                })
            })
        }
    })
}

fn field<T: DeserializeOwned>(item: &Value, key: &str) -> Result<T, String> {
    T::deserialize(&item[key]).map_err(|error| format!("{key}: {error}"))
}

fn subnet(value: &Value) -> Result<String, String> {
    match ids(value).unwrap_or_default().as_slice() {
        [id] if !id.contains('/') => Ok(id.clone()),
        [_, _, ..] => Err(format!(
            "spec.subnet names several subnets: keep the first, and put the others in the annotation {EXTRA_SUBNETS_ANNOTATION}"
        )),
        _ => Err("spec.subnet is not an id: give the subnet's id, such as subnet-0a".into()),
    }
}

/// Reads ids from a list, or from text with commas. It converts them to lower case, as EC2 writes them.
fn ids(value: &Value) -> Option<Vec<String>> {
    let entries = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let entries: Vec<_> = entries.iter().map(scalar).collect::<Option<_>>()?;
    Some(entries.iter().flat_map(|entry| list(entry)).map(str::to_lowercase).collect())
}

fn is_set(spec: &Value, key: &str) -> Result<bool, String> {
    flag(&spec[key]).ok_or_else(|| format!("spec.{key} is neither true nor false"))
}

/// Parses a whole number, with an optional `k` because Kubernetes writes 1000 as `1k`.
fn count(value: &Value) -> Option<usize> {
    let text = scalar(value)?;
    text.strip_suffix('k')
        .map_or_else(|| text.parse().ok(), |thousands| thousands.parse::<usize>().ok()?.checked_mul(1000))
}
