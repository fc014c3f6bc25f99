//! The parts of the Node object that eniac writes, or must take into account when it writes.

use eniac_model::cluster::CAPACITY_ANNOTATION;
use serde_json::Value;

use crate::conditions;

pub const KARPENTER_POOL: &str = "karpenter.sh/nodepool";
pub const KARPENTER_INITIALIZED: &str = "karpenter.sh/initialized";

#[derive(Clone, Debug)]
pub struct NodeView {
    pub uid: Value,
    /// The Node's `resourceVersion`.
    pub version: Value,
    pub taints: Vec<Value>,
    /// eniac's conditions, by type.
    pub conditions: Value,
    /// The annotation that says how many pods the node can give an address, or null.
    pub capacity: Value,
    /// Whether the Node is Ready and, if Karpenter manages it, initialized. If a new node has a taint that Karpenter
    /// does not know, Karpenter launches another node in its place and keeps both (`Taints` in Karpenter's
    /// pkg/controllers/state/statenode.go).
    pub may_be_tainted: bool,
}

impl NodeView {
    pub fn read(node: &Value) -> Self {
        let conditions = node["status"]["conditions"].as_array().into_iter().flatten();
        let condition =
            |kind: &str| conditions.clone().find(|entry| entry["type"] == kind).cloned().unwrap_or_default();
        let labels = &node["metadata"]["labels"];
        let is_initialized = labels[KARPENTER_POOL].is_null() || labels[KARPENTER_INITIALIZED] == "true";
        Self {
            uid: node["metadata"]["uid"].clone(),
            version: node["metadata"]["resourceVersion"].clone(),
            taints: node["spec"]["taints"].as_array().cloned().unwrap_or_default(),
            conditions: conditions::kinds().map(|kind| (kind, condition(kind))).collect(),
            may_be_tainted: condition("Ready")["status"] == "True" && is_initialized,
            capacity: node["metadata"]["annotations"][CAPACITY_ANNOTATION].clone(),
        }
    }
}
