//! The Kubernetes objects that eniac reads, cut down to the fields that it uses, and what it writes back.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Problem;
use crate::fault::{FaultCondition, Finding};
use crate::policy::{Identity, Namespace, Peer, Policy, PolicyKind};
use crate::service::{EndpointSlice, Service};
use crate::team::EniConfigChoice;

/// The annotation by which an ENIConfig names more subnets than the one in its spec.
pub const EXTRA_SUBNETS_ANNOTATION: &str = "eniac.io/extra-subnets";
/// The one Node annotation that eniac writes: how many pods the node can give addresses to. It is not a setting.
pub const CAPACITY_ANNOTATION: &str = "eniac.io/pod-addresses";

/// Labels, annotations or environment variables.
pub type Values = BTreeMap<String, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Node,
    EniConfig,
    /// A pod of this node.
    Pod,
    Policy(PolicyKind),
    Namespace,
    /// A pod of another node.
    PeerPod,
    /// Any node, as a policy's peer.
    PeerNode,
    Service,
    EndpointSlice,
}

impl Kind {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Node | Self::PeerNode => "Node",
            Self::EniConfig => "ENIConfig",
            Self::Pod | Self::PeerPod => "Pod",
            Self::Policy(kind) => kind.name(),
            Self::Namespace => "Namespace",
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
        }
    }

    /// Whether network policy uses objects of this kind. Only Namespaces have another use too.
    pub fn is_for_policy(self) -> bool {
        matches!(self, Self::Policy(_) | Self::Namespace | Self::PeerPod | Self::PeerNode)
    }

    pub fn is_for_services(self) -> bool {
        matches!(self, Self::Service | Self::EndpointSlice)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    EniConfig(EniConfig),
    Node(Node),
    Pod(Pod),
    Policy(Arc<Policy>),
    Namespace(Namespace),
    PeerPod(Peer),
    PeerNode(Peer),
    Service(Service),
    EndpointSlice(EndpointSlice),
}

/// A pod that is bound to a node and does not use the host's network.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// `namespace/name`.
    pub name: String,
    pub node: String,
    /// Whether the pod has not started yet.
    pub is_pending: bool,
    pub opts_out_of_cache: bool,
    /// The pod's UID. A mirror pod also has the UID by which kubelet knows its static pod.
    pub uids: Vec<String>,
    /// Whether the pod has a limit for the resource `vpc.amazonaws.com/pod-eni`.
    pub wants_branch: bool,
    /// Whether the pod asks for devices through DRA.
    pub has_claims: bool,
    /// The annotation in which the resource controller describes the pod's branch ENI.
    pub branch: Option<String>,
    /// The annotations that the plugin reads.
    pub annotations: Values,
    pub identity: Identity,
}

impl From<Pod> for Peer {
    fn from(pod: Pod) -> Self {
        Self { name: pod.name, identity: pod.identity }
    }
}

/// An ENIConfig object. The serialised form is part of `cluster.json`, the agent's file of the objects last seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EniConfig {
    pub name: String,
    pub annotations: Values,
    pub subnet: String,
    pub security_groups: Vec<String>,
}

/// This node's Node object. The serialised form is part of `cluster.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub labels: Values,
    pub annotations: Values,
    pub pod_capacity: Option<usize>,
    pub is_cordoned: bool,
}

/// One change that the API server or the folder of manifests reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClusterEvent {
    /// An object was created or changed. The only Node that is reported is this node's.
    Applied(Object),
    /// The object of this name is gone. The last state of a deleted Node stays in force.
    Deleted(Kind, String),
    /// The objects of a kind may be out of date or missing because of this problem. `None` ends the outage.
    Outage(Kind, Option<Problem>),
    /// An object or a file cannot be read. Its last valid contents stay in force.
    ProblemFound(Problem),
    ProblemSolved(Problem),
    /// What an earlier agent knew of some Namespaces. It is used until the Namespaces have been listed.
    RememberedNamespaces(NamespaceChoices),
}

/// The ENIConfig that each Namespace chooses, by the Namespace's name.
pub type NamespaceChoices = BTreeMap<String, EniConfigChoice>;

/// The objects with which an agent can serve pods while the API server is down.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterSnapshot {
    pub node: Node,
    pub eniconfigs: Vec<EniConfig>,
    /// Only the Namespaces in which a pod could start on this node without the API server.
    #[serde(default)]
    pub namespaces: NamespaceChoices,
}

impl ClusterEvent {
    /// Whether the event affects only network policy, or pods that have no address yet.
    pub fn is_for_policy(&self) -> bool {
        match self {
            Self::Applied(object) => {
                matches!(
                    object,
                    Object::Policy(_) | Object::Namespace(_) | Object::PeerPod(_) | Object::PeerNode(_)
                )
            }
            Self::Deleted(kind, _) => kind.is_for_policy(),
            Self::Outage(..)
            | Self::ProblemFound(_)
            | Self::ProblemSolved(_)
            | Self::RememberedNamespaces(_) => false,
        }
    }

    /// Whether only the direct path's Services are affected.
    pub fn is_for_services(&self) -> bool {
        match self {
            Self::Applied(object) => matches!(object, Object::Service(_) | Object::EndpointSlice(_)),
            Self::Deleted(kind, _) | Self::Outage(kind, _) => kind.is_for_services(),
            Self::ProblemFound(_) | Self::ProblemSolved(_) | Self::RememberedNamespaces(_) => false,
        }
    }
}

/// What the Node object should show. A field that is `None` is not known yet, and the Node keeps its present value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeStatus {
    pub availability: Option<Availability>,
    /// The number of pods that the node can give addresses to.
    pub capacity: Option<usize>,
    /// The findings behind each condition. A condition that is not known yet has no entry.
    pub faults: BTreeMap<FaultCondition, Vec<Finding>>,
}

/// A Kubernetes Event on a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodEvent {
    /// `namespace/name`.
    pub pod: String,
    /// The UID of the Pod object, if the agent has seen that object.
    pub uid: Option<String>,
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
}

/// Whether the node has addresses for new pods.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Availability {
    Available,
    Unavailable(Problem),
    /// The agent has stopped, so it is not known whether addresses are available.
    Stopped,
}

/// The request to AWS's resource controller to serve branch pods on this node.
///
/// The controller then adopts the node's trunk, or attaches one if there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CniNodeFeatures {
    /// The ENIConfig that gives the branches' subnet.
    pub eniconfig: Option<String>,
}
