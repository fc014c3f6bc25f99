//! The events that `eniac-core` reports, and that the metrics count.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Observation {
    /// An ADD got its address after this long.
    AddGranted(Duration),
    AddRefused(Refusal),
    Del,
    /// The agent has finished starting. This is reported once.
    Started,
    /// The resource controller could not be asked to create branch ENIs for this node.
    ControllerError,
    PoolDrift(PoolDrift),
}

/// Why an ADD was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    NoAddress,
    /// The node cannot serve the pod for another reason.
    NodeFault,
    /// The pod asks for something that this node does not offer, which only the owner of the pod or of its
    /// Namespace can correct.
    InvalidPod,
}

/// What one listing of the node's ENIs from EC2 has changed in the pool. A block is a secondary address or a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolDrift {
    pub enis_found: u64,
    pub enis_gone: u64,
    /// Every block that the listing showed, new or not.
    pub blocks_seen: u64,
    /// The blocks that have gone from ENIs which are still attached.
    pub blocks_gone: u64,
    /// The ENIs that have gone while pods had addresses on them.
    pub enis_gone_with_pods: u64,
    /// The addresses that have gone while pods had them.
    pub pod_addresses_gone: u64,
}
