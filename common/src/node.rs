//! The maps that the agent fills: settings, ENIs, addresses and pods.

use crate::{Address, Branch, Guard, Text, Timeouts};

/// The node's settings. This is the only entry of the map `config`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    pub node_address: Address,
    pub primary_ifindex: u32,
    /// The trunk ENI's ifindex, or 0 if no pod has a branch. While the trunk has no link, this is an ifindex that no
    /// link has.
    pub trunk_ifindex: u32,
    pub timeouts: Timeouts,
    /// When SNAT starts to pick up connections mid-stream, in seconds on the monotonic clock. 0 means never.
    ///
    /// From then on, a pod's TCP segment without a connection record is assumed to belong to an expired connection, and
    /// is translated. Before then, it may belong to an inbound connection that is older than the records.
    pub pickup_from: u32,
    /// The ports that translated flows are given.
    pub ports: PortRange,
    /// The NodePort range, from which no translated flow gets its port.
    pub node_ports: PortRange,
    /// Whether new flows to outside the VPC are translated.
    pub snat: bool,
    /// Whether a pod's own source port is tried first.
    pub keep_port: bool,
    /// Whether pods' flows are also translated to the ENIs' own addresses. They are if there is a striped range or pod,
    /// or if a team's pods have only IPv6.
    pub striping: bool,
    /// Whether any card has a budget or any ENI has a guard. If not, packets skip the lookups for both.
    pub limiting: bool,
    /// Whether any team has an ENI or a pod. If not, packets skip the checks that keep the pools apart.
    pub teams: bool,
    pub _pad: [u8; 3],
}

/// The node's use of IPv4 and IPv6. This is the only entry of the map `families`, and is all zeros on a node without
/// IPv6.
///
/// A single-stack pod reaches the family that it lacks from an *egress-only* address. A flow from such an address takes
/// a port of the node's address, whatever its destination. So all of the node's own flows in that family must then
/// reserve their ports.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Families {
    /// The node's IPv6 address, or zero while no pod has an egress-only IPv6 address.
    pub ipv6_egress: Address,
    /// The node's IPv6 address, or zero if it has none.
    pub ipv6_node: Address,
    /// Whether pods send from egress-only IPv4 addresses.
    pub ipv4_egress: bool,
    pub has_ipv6: bool,
    pub _pad: [u8; 2],
}

/// A range of ports that includes both `first` and `last`.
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

/// An attached ENI. This is the value of the map `enis`, which is keyed by ifindex. An `efa-only` ENI has no link, and
/// so no entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eni {
    pub id: Text<24>,
    pub link: Text<16>,
    pub card: u16,
    pub device: u16,
    pub kind: EniKind,
    pub role: EniRole,
    /// Whether the link has carrier and its gateway is known.
    pub up: bool,
    pub guard: Guard,
    pub address: Address,
    pub gateway: Address,
    pub mac: [u8; 6],
    pub mtu: u16,
    /// See [`Pod::pool`].
    pub pool: u64,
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
    /// The ENI has the node's address.
    Primary = 0,
    /// eniac has set the ENI up to carry pods' traffic.
    Pods = 1,
    /// eniac does not manage the ENI. It only redirects pods' packets away from it.
    Foreign = 2,
}

/// The ENI from which the VPC accepts an address as a source. This is the value of the map `addresses`, which is keyed
/// by address. An IPv6 prefix has one entry, under its first address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnedAddress {
    pub eni_ifindex: u32,
    pub used_by: AddressUse,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressUse {
    /// The address is the node's own.
    Node = 0,
    /// The address is in the pool, whether or not a pod holds it now.
    Pods = 1,
    /// The broadcast address of the ENI's subnet. Nothing is sent from it, but the node receives what is sent to it.
    Broadcast = 2,
}

/// A pod on this node. This is the value of the map `pods`, which is keyed by address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pod {
    /// `namespace/name`.
    pub name: Text<112>,
    pub veth: Text<16>,
    pub eni: Text<24>,
    /// The ifindex of the ENI that owns the pod's address, or 0 while that ENI has no link.
    pub eni_ifindex: u32,
    pub card: u16,
    pub device: u16,
    /// The node's id for the pod's network namespace if the pod is striped, else -1.
    pub striped_netns: i32,
    /// A count of the pod's striped flows, by which they are given lanes round-robin.
    pub next_lane: u32,
    pub branch: Branch,
    /// The number of the pod's pool, which is 0 for the default pool and otherwise a hash of the team's full name.
    pub pool: u64,
    /// The name of a team's ENIConfig. It is empty for the default pool.
    pub team: Text<128>,
}

/// A destination of a team's pods. This is the key of the map `team_snat`, which has the ranges for which those pods get
/// the node's SNAT. The map's values are not used.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TeamDestination {
    /// [`Pod::pool`], in the machine's byte order. A key has no padding, so it cannot hold a `u64`.
    pub pool: [u8; 8],
    pub destination: [u8; 4],
}

impl TeamDestination {
    /// The length of the prefix that matches every destination of one pool.
    pub const POOL_BITS: u32 = 64;
}

/// Why traffic to a range is not translated. This is the value of the map `direct`, which is keyed by CIDR.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direct {
    /// The range is one of the VPC's.
    Vpc = 0,
    /// The settings exclude the range from SNAT.
    Excluded = 1,
}
