//! The flow cache's state. Times named `_ns` are nanoseconds on the monotonic clock; others are seconds.

use crate::{Family, Flow, Protocol};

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
    /// The last TCP acknowledgement, which neither conntrack nor `nat` may have seen.
    pub acked: u32,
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

/// A value of `young_flows`: a TCP connection that was never cached, or any UDP flow.
///
/// This table and `once_cached` are keyed by the flow as its pod sees it; between two pods, the lower one.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct YoungFlow {
    pub since_ns: u64,
    pub last_seen_ns: u64,
    /// A digest of the flow as its other end sees it.
    pub far_end: u32,
    pub local_spoke: bool,
    pub remote_spoke: bool,
    pub closed: bool,
    pub _pad: u8,
}

/// A value of `once_cached`: a TCP connection whose sequence numbers conntrack has lost track of.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OnceCached {
    pub far_end: u32,
    pub reset: Reset,
    pub local: Party,
    pub remote: Party,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reset {
    No = 0,
    /// Its sequence number was far off.
    Doubted = 1,
    /// Its sequence number was just past the last acknowledgement. A peer that does not take it says so.
    Likely = 2,
    /// The agent is yet to tell conntrack.
    Pending = 3,
    Done = 4,
}

/// One end of a connection, as of its last packet through the stack.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Party {
    pub last_seen: u32,
    pub acked: u32,
    /// It has sent data or a reset, and the other end nothing since.
    pub unanswered: bool,
    pub sent_fin: bool,
    pub _pad: [u8; 2],
}

impl OnceCached {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.reset == Reset::No && !self.local.sent_fin && !self.remote.sent_fin
    }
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
