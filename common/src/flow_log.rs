//! The table of connections that the programs fill while `eniac flows --follow` or `eniac top` runs.

use crate::{Flow, Protocol, Segment, Volume};

/// The size of the table. Its reader creates it, so it takes no memory at other times.
pub const MAX_LOGGED_FLOWS: u32 = 131_072;

/// A connection as one pod sees it. A connection between two pods of the node has an entry for each.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoggedFlowKey {
    /// The local end is the pod's. Both ports of an ICMP echo hold its identifier.
    pub flow: Flow,
    /// The ifindex of the pod's host veth.
    pub veth_ifindex: u32,
    /// This is 0 until a new connection has reused the ports. The entry is then moved to a key with another number.
    pub superseded: u32,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opener {
    /// The TCP connection was open before the log began.
    Unknown = 0,
    Pod = 1,
    Peer = 2,
}

/// The way through the node that a packet took. A connection is listed under the highest that it has used.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PacketPath {
    Stack = 0,
    Cached = 1,
    Direct = 2,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LoggedFlow {
    /// When the first and the latest packet were seen, on the monotonic clock.
    pub first_ns: u64,
    pub last_ns: u64,
    pub sent: Volume,
    pub received: Volume,
    /// The flow beyond the node's translations: the remote end is a Service's endpoint, and the local end is the
    /// address that the peer sees. It is valid if `has_outer`.
    pub outer: Flow,
    /// The ENI that the latest packet crossed, or 0 if no packet has crossed one.
    pub eni_ifindex: u32,
    /// The number of the [`DropReason`](crate::DropReason) for which a packet was last dropped, or 0.
    pub drop_reason: u32,
    /// The key in the map `policy_names` of the rule that denied the connection, or would have.
    pub rule: u32,
    /// The sequence number of the first SYN.
    pub initial_sequence: u32,
    pub opener: Opener,
    pub path: PacketPath,
    pub has_outer: bool,
    /// Network policy would have denied the connection, but is in the mode `audit`.
    pub is_audited: bool,
    pub has_pod_fin: bool,
    pub has_peer_fin: bool,
    pub is_reset: bool,
    pub _pad: u8,
}

impl LoggedFlow {
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.is_reset || (self.has_pod_fin && self.has_peer_fin)
    }
}

/// Whether a packet with these TCP flags may be the first that is logged of its connection. A FIN or RST may be a late
/// one of a connection that has been logged already.
#[inline(always)]
pub fn may_begin_log(protocol: Protocol, flags: u8) -> bool {
    protocol != Protocol::Tcp || flags & (Segment::FIN | Segment::RST) == 0
}
