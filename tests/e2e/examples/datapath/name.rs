//! Names the contenders, which are the setups under comparison.

use std::fmt;

use crate::case::{Case, Version};

const MAX_PODS: usize = 737;

/// Identifies a contender. The number in a variant is the number of pods on the node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    /// No node: one veth joins the pod to the far side.
    Bare,
    /// aws-node's rules, with this many pods.
    Rules(usize),
    /// Like `Rules`, with 5,000 Services in each of kube-proxy's two modes.
    Iptables(usize),
    Nftables(usize),
    /// eniac with the flow cache off, which turns the direct path off too.
    Stack(usize),
    /// eniac with its default settings.
    Cache(usize),
    /// Like `Cache`, with 5,000 Services.
    Services(usize),
    /// Like `Cache`, with network policy.
    Policy(usize),
    Ipv6Bare,
    Ipv6Cache(usize),
}

impl Name {
    pub fn parse(word: &str) -> Option<Self> {
        let with_pods = (2..=MAX_PODS).flat_map(|pods| {
            [
                Self::Rules(pods),
                Self::Iptables(pods),
                Self::Nftables(pods),
                Self::Stack(pods),
                Self::Cache(pods),
                Self::Services(pods),
                Self::Policy(pods),
                Self::Ipv6Cache(pods),
            ]
        });
        with_pods.chain([Self::Bare, Self::Ipv6Bare]).find(|name| name.to_string() == word)
    }

    pub fn kind_and_pods(self) -> (&'static str, Option<usize>) {
        match self {
            Self::Bare | Self::Ipv6Bare => ("bare", None),
            Self::Rules(pods) => ("rules", Some(pods)),
            Self::Iptables(pods) => ("iptables", Some(pods)),
            Self::Nftables(pods) => ("nftables", Some(pods)),
            Self::Stack(pods) => ("stack", Some(pods)),
            Self::Services(pods) => ("services", Some(pods)),
            Self::Cache(pods) | Self::Ipv6Cache(pods) => ("cache", Some(pods)),
            Self::Policy(pods) => ("policy", Some(pods)),
        }
    }

    pub fn version(self) -> Version {
        if matches!(self, Self::Ipv6Bare | Self::Ipv6Cache(_)) { Version::V6 } else { Version::V4 }
    }

    /// Whether the contender is eniac with the flow cache and the direct path.
    pub fn bypasses_stack(self) -> bool {
        matches!(self, Self::Cache(_) | Self::Services(_) | Self::Policy(_) | Self::Ipv6Cache(_))
    }

    /// Whether the contender can run `case`. A bare veth has no Service and no second pod.
    pub fn has(self, case: Case) -> bool {
        !matches!(self, Self::Bare | Self::Ipv6Bare) || matches!(case, Case::Vpc | Case::Snat)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, pods) = self.kind_and_pods();
        write!(
            f,
            "{}{kind}{}",
            self.version().pick("", "ipv6-"),
            pods.map(|pods| pods.to_string()).unwrap_or_default()
        )
    }
}
