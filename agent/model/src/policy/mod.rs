//! Network policies, in one form for NetworkPolicy and both kinds of ClusterNetworkPolicy, and what they select.

mod labels;

use std::net::IpAddr;
use std::ops::RangeInclusive;

pub use eniac_common::{PolicyDirection, PolicyMode};
use ipnet::IpNet;
pub use labels::{Labels, NAMESPACE_NAME_LABEL, Operator, Requirement, Selector};
use serde::{Deserialize, Serialize};

use crate::Problem;
use crate::team::EniConfigChoice;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PolicyKind {
    Network,
    /// Upstream's ClusterNetworkPolicy.
    Cluster,
    /// EKS's ClusterNetworkPolicy.
    EksCluster,
}

impl PolicyKind {
    pub const ALL: [Self; 3] = [Self::Network, Self::Cluster, Self::EksCluster];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Network => "NetworkPolicy",
            Self::Cluster | Self::EksCluster => "ClusterNetworkPolicy",
        }
    }

    pub const fn group(self) -> &'static str {
        match self {
            Self::Network => "networking.k8s.io",
            Self::Cluster => "policy.networking.k8s.io",
            Self::EksCluster => "networking.k8s.aws",
        }
    }

    pub const fn version(self) -> &'static str {
        match self {
            Self::Network => "v1",
            Self::Cluster => "v1alpha2",
            Self::EksCluster => "v1alpha1",
        }
    }
}

/// The tiers, in the order in which they are evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Admin,
    NetworkPolicy,
    Baseline,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub kind: PolicyKind,
    /// The name, after the namespace if there is one.
    pub name: String,
    pub uid: String,
    pub tier: Tier,
    /// Within a tier, a lower priority is evaluated first. It is 0 for a NetworkPolicy.
    pub priority: u16,
    pub subject: PodSelector,
    /// The rules of a direction, or `None` if the policy does not apply to it. A NetworkPolicy isolates its pods in
    /// each direction to which it applies, even without rules.
    pub ingress: Option<Vec<Rule>>,
    pub egress: Option<Vec<Rule>>,
    /// A sentence for each part that eniac cannot enforce as written. The rules already fail closed for these.
    pub unsupported: Vec<String>,
}

impl Policy {
    pub fn rules(&self, direction: PolicyDirection) -> Option<&[Rule]> {
        match direction {
            PolicyDirection::Ingress => self.ingress.as_deref(),
            PolicyDirection::Egress => self.egress.as_deref(),
        }
    }

    /// Returns the kind and the name, as messages show them.
    pub fn title(&self) -> String {
        format!("{} {}", self.kind.name(), self.name)
    }

    /// Returns the problem that reports [`Self::unsupported`], if there is any.
    pub fn problem(&self) -> Option<Problem> {
        (!self.unsupported.is_empty()).then(|| {
            Problem::new(
                format!("{} is not enforced as written: {}", self.title(), self.unsupported.join("; ")),
                "Correct or remove what is named. docs/network-policy.md lists the fields that eniac implements.",
            )
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    /// The rule's place in its policy, such as `ingress[0]`, followed by its own name if it has one.
    pub name: String,
    pub action: Action,
    /// `None` matches every address.
    pub peers: Option<Vec<PeerSelector>>,
    /// `None` matches every protocol.
    pub ports: Option<Vec<PortSelector>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allow,
    Deny,
    /// Skips the rest of the tier.
    Pass,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct PodSelector {
    pub namespaces: Selector,
    pub pods: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum PeerSelector {
    Pods(PodSelector),
    Nodes(Selector),
    Block { range: IpNet, except: Vec<IpNet> },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PortSelector {
    Range(PortProtocol, RangeInclusive<u16>),
    /// The server's container port of this name. Without a protocol, it matches a port of any protocol.
    Named(Option<PortProtocol>, String),
}

/// The values are the IP protocol numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PortProtocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

/// A container port that has a name.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NamedPort {
    pub name: String,
    pub protocol: PortProtocol,
    pub number: u16,
}

/// What policies can select a pod or a node by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub labels: Labels,
    pub ports: Box<[NamedPort]>,
    /// A pod that has ended has no addresses.
    pub addresses: Box<[IpAddr]>,
    /// When the object was created, in seconds since 1970. If two objects show one address, the newer has it.
    pub created: i64,
}

/// A pod of another node, or any node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// A pod's `namespace/name`, or a node's name.
    pub name: String,
    pub identity: Identity,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namespace {
    pub name: String,
    pub labels: Labels,
    pub eniconfig: EniConfigChoice,
}
