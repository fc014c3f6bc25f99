//! The flow cache's keys and values. `docs/internals/flow-cache.md` describes the cache.
//!
//! All times are on the monotonic clock. They are in seconds, unless the name ends in `_ns` or `_ms`.

use crate::{DestinationClass, Family, Flow, Owner, Protocol};

pub const SECOND_NS: u64 = 1_000_000_000;

/// How long a cache entry is used before it expires, and a packet must take the stack path again.
pub const CACHE_LIFETIME_SECONDS: u32 = 1;

/// The age from which a TCP connection may be cached. Most connections end sooner, and the agent then never has to
/// change their conntrack entries.
pub const MIN_CACHED_TCP_AGE_MS: u32 = 1000;

/// The only entry of the map `cache_control`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheControl {
    /// The agent's heartbeat: a deadline that the agent keeps extending. No cache entry is valid past it, because
    /// without the agent nothing would detect a new tc filter on a link.
    pub attended_until_ns: u64,
    /// Only cache entries of this generation are valid. The agent changes it to invalidate all entries at once.
    pub generation: u32,
    pub mode: CacheMode,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheMode {
    Off = 0,
    /// No new entry is learned, but connections that were cached earlier are still tracked until they end.
    Draining = 1,
    On = 2,
}

/// Whether a link is a pod's veth or an ENI. This is the value of the map `cache_links`, which lists by ifindex the
/// links that cached flows may use.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LinkKind {
    Pod = 0,
    Eni = 1,
}

/// One direction of a flow on one link. This is the key of the maps `flows` (IPv4) and `ipv6_flows`.
///
/// Other keys use 16-byte addresses for both families. This key is kept small because every cache hit hashes it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey<A = [u8; 4]> {
    pub ifindex: u32,
    pub protocol: Protocol,
    pub source: A,
    pub destination: A,
    pub source_port: u16,
    pub destination_port: u16,
}

impl<A: Family> FlowKey<A> {
    /// Returns the key of the replies on the same link.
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

    /// Returns a hash of the addresses and ports, which is cheap rather than strong.
    #[inline(always)]
    pub fn digest(&self) -> u32 {
        let ports = u32::from(self.source_port) << 16 | u32::from(self.destination_port);
        (self.source.sum().wrapping_mul(31) ^ self.destination.sum()).wrapping_add(ports)
    }

    /// Returns the index of the key's slot in the map `hot_flows` or `ipv6_hot_flows`.
    #[inline(always)]
    pub fn hot_slot(&self) -> u32 {
        self.digest().wrapping_mul(0x9e37_79b9) >> (u32::BITS - MAX_HOT_FLOWS.ilog2())
    }

    /// Returns the flow with the packet's source as its local end.
    #[inline(always)]
    pub fn as_sender_sees_it(&self) -> Flow {
        Flow {
            protocol: self.protocol,
            local: self.source.to_address(),
            remote: self.destination.to_address(),
            local_port: self.source_port,
            remote_port: self.destination_port,
        }
    }

    /// Returns the flow with the packet's destination as its local end.
    #[inline(always)]
    pub fn as_receiver_sees_it(&self) -> Flow {
        self.reversed().as_sender_sees_it()
    }
}

/// A cache entry: what the network stack last did to a packet with this [`FlowKey`], for later packets to repeat. This
/// is the value of the maps `flows` and `ipv6_flows`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowAction<A = [u8; 4]> {
    /// [`FlowKey::digest`] of the entry's key. It is the first field, so that it is the first to change when the kernel
    /// reuses the memory for another entry.
    pub key_digest: u32,
    /// [`CacheControl::generation`] when the entry was learned.
    pub generation: u32,
    pub expires_ns: u64,
    /// The last kernel tick (jiffy) in which the entry was checked and had not expired.
    pub leased_tick: u64,
    /// When the packet from which the entry was learned was sent through the pod's veth, where it may still be queued.
    /// It is 0 once no packet can still be queued there.
    pub queued_ns: u64,
    /// The last TCP acknowledgement number. Conntrack and the connection record may not have seen it.
    pub acked: u32,
    /// The sequence number that follows the last TCP segment.
    pub end: u32,
    /// The sum of `acked` and `end` when the entry was learned. The sum's growth is the number of bytes carried since.
    pub first_progress: u32,
    /// The size of the largest packet, or GSO segment, that is known to fit the route's MTU.
    pub largest: u16,
    /// The DSCP and TTL of the packet from which the entry was learned. A packet with other values could match other
    /// netfilter rules, so it is a miss.
    pub dscp: u8,
    pub ttl: u8,
    /// The `skb->priority` that forwarding gave the packet.
    pub priority: u8,
    /// Whether the outgoing link is a pod's veth, and not an ENI.
    pub to_pod: bool,
    /// What the rewrite of the addresses adds to a checksum.
    pub address_change: u16,
    /// What the rewrite of the ports adds to a checksum.
    pub port_change: u16,
    /// Where the flow's other end is.
    pub destination_class: DestinationClass,
    /// Whether the flow log was on in the tick `leased_tick`.
    pub is_logged: bool,
    pub destination_mac: [u8; 6],
    pub source_mac: [u8; 6],
    /// The outgoing link, and the addresses and ports with which the packet leaves.
    pub out: FlowKey<A>,
}

impl<A> FlowAction<A> {
    /// `macs` are in the order of an Ethernet header.
    #[inline(always)]
    pub fn set_macs(&mut self, macs: &[[u8; 6]; 2]) {
        self.destination_mac = macs[0];
        self.source_mac = macs[1];
    }
}

/// The size of the maps `hot_flows` and `ipv6_hot_flows`. It is a power of two.
pub const MAX_HOT_FLOWS: u32 = 512;

/// A copy of a cache entry, in the slot that a hash of its key selects. This is the value of the maps `hot_flows` and
/// `ipv6_hot_flows`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HotFlow<A = [u8; 4]> {
    /// This is 1 while a CPU is writing the slot.
    pub lock: u32,
    /// The `ifindex` is 0 in a free slot.
    pub key: FlowKey<A>,
    pub action: FlowAction<A>,
}

/// The flow cache's part of a [`Connection`](crate::Connection).
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheState {
    /// A hash of the flow's addresses and ports on its second link. A flow crosses two links, and the record's key
    /// describes it on only one. Netfilter may give the flow different addresses on the second.
    pub far_end: u32,
    /// When the cache began to track the flow, in wrapping milliseconds.
    pub since_ms: u32,
    /// The second in which the cache last saw a packet take the stack path, or 0 if it has seen none.
    pub last_packet: u32,
    /// The second in which the flow's cache entries expire. Until then, packets may bypass the network stack.
    pub cached_until: u32,
    /// The sum of both ends' TCP sequence numbers when the agent was last notified of the connection.
    pub reported_progress: u32,
    /// How many packets took the stack path in the second `last_packet`.
    pub packets: u8,
    pub stage: CacheStage,
    /// Whether the local end has sent a packet since `since_ms`.
    pub local_spoke: bool,
    /// Whether the remote end has sent a packet since `since_ms`.
    pub remote_spoke: bool,
}

/// How far the agent has prepared a TCP connection's conntrack entry for caching.
///
/// Conntrack does not see cached packets, so it loses track of the sequence numbers. The agent must relax the checks of
/// that conntrack entry before the connection is cached, and keep the entry correct afterwards.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheStage {
    /// The connection has never been cached, and its conntrack entry is untouched.
    #[default]
    Uncached = 0,
    /// The programs have asked the agent to prepare the conntrack entry.
    Requested = 1,
    /// The agent has prepared the conntrack entry, so the connection may be cached.
    Allowed = 2,
    /// The agent could not find the conntrack entry.
    Refused = 3,
    /// The connection was cached and then reset, and the agent has closed the conntrack entry.
    ResetConfirmed = 4,
}

/// The key of a connection record whose conntrack entry the agent must prepare or correct. The programs send it through
/// the ring buffer `cache_requests`.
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
    fn both_directions_convert_to_the_same_flow() {
        let request = FlowKey {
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
