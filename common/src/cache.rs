//! The flow cache's state. Times named `_ns` are nanoseconds on the monotonic clock; others are seconds.

use crate::{Family, Flow, Owner, Protocol};

pub const SECOND_NS: u64 = 1_000_000_000;

/// How long an entry is used before a packet must take the stack again.
pub const LEASE_SECONDS: u32 = 1;

/// The one entry of `cache_control`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheControl {
    /// The agent keeps moving this on. Without it nobody would notice a new filter, so no lease runs past it.
    pub attended_until_ns: u64,
    /// Entries of any other generation are void.
    pub generation: u32,
    pub mode: CacheMode,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheMode {
    Off = 0,
    /// Nothing is cached, but connections that once were are still followed to their end.
    Draining = 1,
    On = 2,
}

/// A value of `cache_links`, which holds the links that cached flows may use, by ifindex.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LinkKind {
    Pod = 0,
    Eni = 1,
}

/// One direction of a flow, as it crosses one link. The key of `flows`.
///
/// Unlike other keys it is only as wide as its family, since every hit hashes it. IPv6 has `ipv6_flows`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Crossing<A = [u8; 4]> {
    pub ifindex: u32,
    pub protocol: Protocol,
    pub source: A,
    pub destination: A,
    pub source_port: u16,
    pub destination_port: u16,
}

impl<A: Family> Crossing<A> {
    /// How the answers cross the same link.
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            ..*self
        }
    }

    /// Cheap rather than strong.
    #[inline(always)]
    pub fn digest(&self) -> u32 {
        let ports = u32::from(self.source_port) << 16 | u32::from(self.destination_port);
        (self.source.sum().wrapping_mul(31) ^ self.destination.sum()).wrapping_add(ports)
    }

    #[inline(always)]
    pub fn as_sender_sees_it(&self) -> Flow {
        Flow {
            protocol: self.protocol,
            local: self.source.widened(),
            remote: self.destination.widened(),
            local_port: self.source_port,
            remote_port: self.destination_port,
        }
    }

    #[inline(always)]
    pub fn as_receiver_sees_it(&self) -> Flow {
        self.reversed().as_sender_sees_it()
    }
}

/// A value of `flows`: what the stack last did to a packet that came in as the key says.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortcut<A = [u8; 4]> {
    /// First, so that it is the first to change when the memory passes to another entry.
    pub key_digest: u32,
    pub generation: u32,
    pub expires_ns: u64,
    /// The last of the kernel's ticks in which the lease was found to be running.
    pub leased_tick: u64,
    /// When a packet last went through the pod's veth, where it may still wait. 0 once none can.
    pub queued_ns: u64,
    /// The last TCP acknowledgement, which neither conntrack nor the connection's record may have seen.
    pub acked: u32,
    /// The sequence number that follows the last TCP segment.
    pub end: u32,
    /// The sum of `acked` and `end` in the packet that was learned from.
    pub first_progress: u32,
    /// The largest packet, or segment of one, that is known to fit the route.
    pub largest: u16,
    /// As on the packet that was learned from. One that differs could meet other rules.
    pub dscp: u8,
    pub ttl: u8,
    pub priority: u8,
    pub to_pod: bool,
    /// What the new addresses, and the new ports, add to a checksum.
    pub address_change: u16,
    pub port_change: u16,
    pub destination_mac: [u8; 6],
    pub source_mac: [u8; 6],
    pub _pad: [u8; 2],
    pub out: Crossing<A>,
}

/// The flow cache's part of a [`Connection`](crate::Connection).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheState {
    /// A digest of the flow as it crosses its other link, where netfilter may have given it other addresses.
    pub far_end: u32,
    /// When the cache began to watch the flow, in wrapping milliseconds.
    pub since_ms: u32,
    /// The second in which the cache last saw a packet take the stack, or 0 if it has seen none.
    pub last_packet: u32,
    /// The last second in which a packet may bypass the stack.
    pub leased_until: u32,
    /// The sum of both ends' TCP sequence numbers when the agent was last told of the connection.
    pub reported_progress: u32,
    /// How many packets took the stack in the second `last_packet`.
    pub packets: u8,
    pub stage: CacheStage,
    pub local_spoke: bool,
    pub remote_spoke: bool,
}

/// Conntrack loses track of a cached TCP connection's sequence numbers. So the agent must relax the checks of that
/// one conntrack entry before the connection is cached, and keep the entry correct afterwards.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheStage {
    /// The connection has never been cached, and its conntrack entry is untouched.
    #[default]
    Uncached = 0,
    /// The programs have asked the agent to prepare the conntrack entry.
    Requested = 1,
    Allowed = 2,
    /// The agent could not find the conntrack entry.
    Refused = 3,
    /// The connection was cached and then reset, and the agent has told conntrack.
    ResetConfirmed = 4,
}

/// A value of the ring `cache_requests`: the key of a record that needs the agent.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecordKey {
    pub flow: Flow,
    pub owner: Owner,
    pub _pad: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_directions_name_a_flow_alike() {
        let request = Crossing {
            ifindex: 3,
            protocol: Protocol::Tcp,
            source: [10, 0, 16, 5],
            destination: [172, 20, 0, 10],
            source_port: 40000,
            destination_port: 80,
        };
        let flow = request.as_sender_sees_it();
        assert_eq!((flow.local.ipv4, flow.local_port, flow.remote_port), (request.source, 40000, 80));
        assert_eq!(request.reversed().as_receiver_sees_it(), flow);
    }
}
