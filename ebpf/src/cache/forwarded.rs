//! A packet that has taken the stack path, in the form in which each step of learning receives it. To *learn* is to
//! derive a cache entry from such a packet.

use eniac_common::{CacheControl, CacheMode, End, Flow, FlowAction, FlowKey, LinkKind, Now, Segment};

use super::packet_info::PacketInfo;
use super::table;
use crate::maps;
use crate::version::Version;

/// Scratch memory for learning from one packet.
#[repr(C)]
pub struct LearnScratch<A> {
    /// The packet's headers as it leaves.
    pub(super) out: PacketInfo<A>,
    /// The cache key of the flow's other direction.
    pub(super) answers: FlowKey<A>,
    pub(super) segment: Segment,
    /// The key of the flow's connection record.
    pub(super) key: Flow,
    /// The cache entry that is being built.
    pub(super) shortcut: FlowAction<A>,
}

/// A packet that has taken the stack path, as it came in and as it leaves.
pub struct ForwardedPacket<'a, A> {
    pub incoming: &'a PacketInfo<A>,
    pub outgoing: &'a PacketInfo<A>,
    /// The cache key of the flow's other direction.
    pub reply_key: &'a FlowKey<A>,
    pub segment: &'a Segment,
    /// The key of the flow's connection record. This is the flow on its ENI or, between two pods, on the veth of the
    /// pod whose address and port sort lower.
    pub key: &'a Flow,
    pub control: &'a CacheControl,
    pub now_ns: u64,
    pub now: Now,
    /// A hash of the flow's addresses and ports on whichever of its two links `key` does not describe.
    pub far_end: u32,
    pub from: LinkKind,
    pub to: LinkKind,
    /// The end of the connection that sent the packet.
    pub sender: End,
}

impl<A: Version> ForwardedPacket<'_, A> {
    /// Whether the cache is on and the agent's heartbeat, a deadline that the running agent keeps extending, has not
    /// expired.
    #[inline(always)]
    pub fn may_learn(&self) -> bool {
        self.control.mode == CacheMode::On && self.now_ns < self.control.attended_until_ns
    }

    #[inline(always)]
    pub fn is_between_pods(&self) -> bool {
        self.from == self.to
    }

    #[inline(always)]
    pub fn are_links_cacheable(&self) -> bool {
        maps::may_cache_on(self.incoming.key().ifindex) && maps::may_cache_on(self.outgoing.key().ifindex)
    }

    /// Removes the cache entries of both directions of the flow.
    #[inline(always)]
    pub fn remove_both_entries(&self) {
        table::remove(self.incoming.key());
        table::remove(self.reply_key);
    }
}
