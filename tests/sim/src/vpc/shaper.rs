//! The bandwidth that a group of cards shares: a veth pair inside the switch, with a token bucket at each end.
//!
//! An ifb would do for one direction only, since what it gives back skips the port's ingress rules.

use std::fmt;

use super::JUMBO_MTU;

/// Enough for a timer that is late on a busy machine.
const BURST_MS: u64 = 20;
const QUEUE_MS: u64 = 50;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shaper {
    /// The index of the instance in the cloud.
    pub instance: usize,
    pub group: u32,
}

impl fmt::Display for Shaper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", self.instance, self.group)
    }
}

impl Shaper {
    /// The end that sends what comes from the node, and receives what goes to it.
    pub fn node_end(self) -> String {
        format!("near{self}")
    }

    pub fn vpc_end(self) -> String {
        format!("far{self}")
    }

    /// For `ip`.
    pub fn add(self) -> [String; 3] {
        let (near, far) = (self.node_end(), self.vpc_end());
        [
            format!("link add {near} mtu {JUMBO_MTU} type veth peer name {far} mtu {JUMBO_MTU}"),
            format!("link set {near} up"),
            format!("link set {far} up"),
        ]
    }

    /// For `tc`.
    pub fn limit(self, mbps: u32) -> [String; 2] {
        let bytes = |milliseconds: u64| (u64::from(mbps) * 125 * milliseconds).max(4 * u64::from(JUMBO_MTU));
        let (burst, queue) = (bytes(BURST_MS), bytes(QUEUE_MS));
        [self.node_end(), self.vpc_end()].map(|end| {
            format!("qdisc replace dev {end} root tbf rate {mbps}mbit burst {burst} limit {queue}")
        })
    }
}
