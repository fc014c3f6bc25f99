//! The drops that the programs record while `eniac monitor` is running.

use crate::{Address, DropReason};

/// The size of the map `dropped_flows`. While it is full, drops of further flows are only counted.
pub const MAX_DROPPED_FLOWS: usize = 1024;

/// A flow and the reason for which its packets were dropped. This is the key of the map `dropped_flows`. A field that
/// the packet does not have is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DroppedFlow {
    pub reason: DropReason,
    pub ifindex: u32,
    /// The IP protocol number.
    pub protocol: u32,
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    /// For a denial by network policy, the rule's key in the map `policy_names`. The source and the destination are
    /// then the connection's client and server, whichever of them sent the packet.
    pub rule: u32,
    /// The packet was forwarded, because network policy is in the mode `audit`.
    pub audited: bool,
    pub _pad: [u8; 3],
}

/// How many packets of a flow were dropped, and when, on the monotonic clock. This is the value of the map
/// `dropped_flows`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DropStats {
    pub packets: u64,
    pub first_ns: u64,
    pub last_ns: u64,
}
