//! Drops, as the programs record them while someone is watching.

use crate::{Address, DropReason};

/// With more kinds of drop than this at once, the others are only counted.
pub const MOST_DROPPED_FLOWS: usize = 1024;

/// A key of `dropped_flows`. What the packet does not have is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DroppedFlow {
    pub reason: DropReason,
    pub ifindex: u32,
    /// IP's number for it.
    pub protocol: u32,
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
}

/// A value of `dropped_flows`. Times are on the monotonic clock.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tally {
    pub packets: u64,
    pub first_ns: u64,
    pub last_ns: u64,
}
