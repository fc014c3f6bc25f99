//! Ingress snapshots. A snapshot holds the headers with which a packet came in, until the packet leaves on the same
//! CPU.

use aya_ebpf::programs::TcContext;
use eniac_common::LinkKind;

use super::packet_info::PacketInfo;
use crate::packet;
use crate::tag::{SERIAL_MASK, Tag};
use crate::version::Version;

/// A driver passes packets to the network stack in batches of up to this many. All packets of a batch come in before
/// any of them leaves: see `__netif_receive_skb_list_core()` in net/core/dev.c.
const MAX_BATCH: usize = 64;

/// One CPU's most recent snapshots.
#[repr(C)]
pub struct SnapshotRing<A> {
    last_serial: u8,
    ring: [Snapshot<A>; MAX_BATCH],
}

#[repr(C)]
pub struct Snapshot<A> {
    /// The packet's headers when it came in.
    pub sample: PacketInfo<A>,
    pub from: LinkKind,
    /// `CacheControl::generation` before the network stack ran. If the agent invalidates the cache meanwhile, the entry
    /// that is learned from this packet is invalid too.
    pub generation: u32,
    /// The number by which the packet's [`Tag`] refers to this snapshot.
    serial: u8,
    /// The packet has already left once. A second packet that matches the snapshot is a copy.
    pub is_spent: bool,
}

impl<A: Version> Snapshot<A> {
    /// Completes the snapshot, and puts its serial number into the packet's tag.
    #[inline(always)]
    pub fn attach_to(&mut self, ctx: &TcContext, from: LinkKind, generation: u32) {
        self.from = from;
        self.generation = generation;
        let is_from_vlan =
            from == LinkKind::Eni && packet::skb(ctx).tc_index() == Tag::PASSED_GROUPS.bits().into();
        let tag = if is_from_vlan { Tag::PASSED_GROUPS } else { Tag::NONE };
        tag.with_snapshot(self.serial).put_on(ctx);
    }
}

impl<A: Version> SnapshotRing<A> {
    /// Returns a blank snapshot, which replaces this CPU's oldest.
    #[inline(always)]
    pub fn next_snapshot(&mut self) -> &mut Snapshot<A> {
        let serial = self.last_serial.wrapping_add(1) & SERIAL_MASK;
        self.last_serial = serial;
        let snapshot = &mut self.ring[usize::from(serial) % MAX_BATCH];
        snapshot.sample = PacketInfo::empty();
        snapshot.serial = serial;
        snapshot.is_spent = false;
        snapshot
    }

    /// Returns the headers of the snapshot with this serial number, which may by now be another packet's.
    #[inline(always)]
    pub fn headers(&self, serial: u8) -> Option<&PacketInfo<A>> {
        let snapshot = &self.ring[usize::from(serial) % MAX_BATCH];
        (snapshot.serial == serial).then_some(&snapshot.sample)
    }

    /// Returns the snapshot of the packet that is leaving with the headers `outgoing`.
    ///
    /// The serial number in the tag is not enough, so the headers are compared too. The tag survives encapsulation, and
    /// a packet that was queued may leave after its snapshot has been replaced.
    #[inline(always)]
    pub fn find(
        &mut self,
        ctx: &TcContext,
        outgoing: &PacketInfo<A>,
        serial: u8,
    ) -> Option<&mut Snapshot<A>> {
        Some(&mut self.ring[usize::from(serial) % MAX_BATCH]).filter(|snapshot| {
            let incoming = &snapshot.sample;
            snapshot.serial == serial
                && incoming.key().ifindex == packet::skb(ctx).ingress_ifindex()
                && incoming.key().protocol == outgoing.key().protocol
                && incoming.stated_length == outgoing.stated_length
                && incoming.id == outgoing.id
                && incoming.sequence == outgoing.sequence
        })
    }
}
