//! The maps that the agent fills: settings, ENIs, addresses and pods.

use crate::{Address, Branch, Guard, Text, Timeouts};

/// The one entry of `config`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub node_address: Address,
    pub primary_ifindex: u32,
    /// 0 unless a pod has a branch. While the trunk has no link, it is one that no link has.
    pub trunk_ifindex: u32,
    pub timeouts: Timeouts,
    /// The second on the monotonic clock from which a pod's TCP segment without a record is taken for one of an
    /// expired connection, and translated. Until then it may belong to an inbound connection that is older than the
    /// records. 0 means never.
    pub pickup_from: u32,
    /// The ports that translated flows are given.
    pub ports: PortRange,
    /// The part of `ports` that is never given.
    pub node_ports: PortRange,
    /// Whether new flows to outside are translated.
    pub snat: bool,
    /// Whether a pod's own source port is tried first.
    pub keep_port: bool,
    /// Whether there is a striped range or pod. If so, the ENIs' own addresses stand in for pods too.
    pub striping: bool,
    /// Whether any card has a budget or any ENI a guard. If not, no packet pays for finding out.
    pub limiting: bool,
}

/// The one entry of `families`. All zero on a node without IPv6.
///
/// A pod that goes out by the family that it lacks takes a port of the node's address, whatever the destination.
/// So all of the node's own flows of that family must then claim theirs.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Families {
    /// The node's address, or zero while no pod goes out by IPv6.
    pub ipv6_egress: Address,
    pub ipv4_egress: bool,
    pub has_ipv6: bool,
    pub _pad: [u8; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    #[inline(always)]
    pub fn contains(self, port: u16) -> bool {
        self.first <= port && port <= self.last
    }

    #[inline(always)]
    pub fn count(self) -> u32 {
        u32::from(self.last.wrapping_sub(self.first)) + 1
    }
}

/// A value of `enis`, which is keyed by ifindex. An `efa-only` ENI has no link, and so no entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eni {
    pub id: Text<24>,
    pub link: Text<16>,
    pub card: u16,
    pub device: u16,
    pub kind: EniKind,
    pub role: EniRole,
    /// It has carrier, and its gateway is known.
    pub up: bool,
    pub guard: Guard,
    pub address: Address,
    pub gateway: Address,
    pub mac: [u8; 6],
    pub mtu: u16,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EniKind {
    Interface = 0,
    Efa = 1,
    Trunk = 2,
    Other = 3,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EniRole {
    /// Holds the node's address.
    Primary = 0,
    /// Set up by eniac to carry pods.
    Pods = 1,
    /// Someone else's. Only pods' packets are steered away from it.
    Foreign = 2,
}

/// A value of `addresses`: what the VPC lets one ENI send from. An IPv6 pool is listed by its prefix.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnedAddress {
    pub eni_ifindex: u32,
    pub used_by: AddressUse,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressUse {
    Node = 0,
    /// In the pool, whether or not a pod holds it now.
    Pods = 1,
    /// That of the ENI's subnet. Nothing is sent from it, but the node takes what is sent to it.
    Broadcast = 2,
}

/// A value of `pods`, which is keyed by address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pod {
    /// `namespace/name`. With more room, the kernel would give each entry 512 bytes in place of 256.
    pub name: Text<112>,
    pub veth: Text<16>,
    pub eni: Text<24>,
    /// 0 while the ENI has no link.
    pub eni_ifindex: u32,
    pub card: u16,
    pub device: u16,
    /// The node's id for the pod's network namespace if the pod is striped, else -1.
    pub striped_netns: i32,
    /// Counts its striped flows, so that they take the lanes in turn.
    pub next_lane: u32,
    pub branch: Branch,
}

/// A value of `direct`: why pods reach a range under their own addresses.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direct {
    Vpc = 0,
    Excluded = 1,
}
