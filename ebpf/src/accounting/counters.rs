//! Adds to the counts of a pod's traffic.
//!
//! A hash lookup for each packet would make a cache hit a tenth slower, and CPUs would contend for the entry. So each
//! CPU counts in a slot of its own, and adds the slot to the map `pod_traffic` only when another key needs it.

use core::hint::{black_box, cold_path};

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{Address, CpuTraffic, DestinationClass, PacketCount, PendingTraffic, TrafficCounts};

use super::classes::classify;
use crate::atomic;
use crate::maps::{self, CPU_TRAFFIC, POD_TRAFFIC};

/// A pod's veth, and the way that its packet comes or goes.
#[derive(Clone, Copy)]
pub struct Account {
    pub veth_ifindex: u32,
    /// This is 0 for traffic within the node.
    pub eni_ifindex: u32,
    pub class: DestinationClass,
}

impl Account {
    #[inline(always)]
    pub fn same_node(veth_ifindex: u32) -> Self {
        Self { veth_ifindex, eni_ifindex: 0, class: DestinationClass::SameNode }
    }

    #[inline(always)]
    pub fn through_eni(veth_ifindex: u32, eni_ifindex: u32, peer: &Address) -> Self {
        Self { veth_ifindex, eni_ifindex, class: classify(peer) }
    }

    /// Counts nothing if the link is not a pod's veth.
    #[inline(always)]
    pub fn add_packet(self, count: PacketCount, bytes: u32) {
        self.try_add_packet(count, bytes);
    }

    /// Like [`Self::add_packet`], and returns whether the link is a pod's veth.
    #[inline(always)]
    pub fn try_add_packet(self, count: PacketCount, bytes: u32) -> bool {
        count_packet(self.veth_ifindex, self.eni_ifindex, self.class as u32, count as u32, bytes) != 0
    }

    #[inline(always)]
    pub fn add_connection(self, is_opened_by_pod: bool) {
        count_connection(self.veth_ifindex, self.eni_ifindex, self.class as u32, is_opened_by_pod.into());
    }
}

/// The [global function](crate::verifier) behind [`Account::add_packet`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_packet(veth_ifindex: u32, eni_ifindex: u32, class: u32, count: u32, bytes: u32) -> u32 {
    update(veth_ifindex, eni_ifindex, class, |counts| {
        // Linux 6.1 and 6.12 forget the bounds of a spilled 32-bit value, so each use must check them again.
        if let Some(volume) = counts.volumes_mut().get_mut(black_box(count) as usize) {
            volume.packets += 1;
            volume.bytes += u64::from(bytes);
        }
    })
}

/// The [global function](crate::verifier) behind [`Account::add_connection`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_connection(
    veth_ifindex: u32,
    eni_ifindex: u32,
    class: u32,
    is_opened_by_pod: u32,
) -> u32 {
    update(veth_ifindex, eni_ifindex, class, |counts| {
        counts.opened += u64::from(is_opened_by_pod != 0);
        counts.accepted += u64::from(is_opened_by_pod == 0);
    })
}

/// Changes this CPU's counts for the pod and for the node. Returns 1 if the link is a pod's veth.
#[inline(always)]
fn update(veth_ifindex: u32, eni_ifindex: u32, class: u32, change: impl Fn(&mut TrafficCounts)) -> u32 {
    let Some(cpu) = CPU_TRAFFIC.get_ptr_mut(0) else { return 0 };
    // SAFETY: the lookup returned this CPU's own copy, and no other function borrows it.
    let CpuTraffic { totals, pending } = unsafe { &mut *cpu };
    let Some(total) = totals.get_mut(class as usize) else { return 0 };
    let slot = &mut pending[CpuTraffic::slot(veth_ifindex, eni_ifindex, class)];
    if slot.key.veth_ifindex != veth_ifindex
        || slot.eni_ifindex != eni_ifindex
        || slot.key.destination as u32 != class
    {
        cold_path();
        if !take_slot(slot, veth_ifindex, eni_ifindex, class) {
            return 0;
        }
    }
    change(total);
    change(&mut slot.counts);
    1
}

/// Gives the slot to another key. Returns false, and changes nothing, if the link is not a pod's veth.
#[inline(never)]
fn take_slot(slot: &mut PendingTraffic, veth_ifindex: u32, eni_ifindex: u32, class: u32) -> bool {
    if !maps::is_pod_veth(veth_ifindex) {
        return false;
    }
    if slot.key.veth_ifindex != 0 {
        flush(slot);
    }
    slot.key.veth_ifindex = veth_ifindex;
    slot.key.card = maps::eni(eni_ifindex).map_or(-1, |eni| eni.card as i16);
    // SAFETY: the caller has found `class` to be an index of `CpuTraffic::totals`, and so a variant's number.
    slot.key.destination = unsafe { core::mem::transmute::<u8, DestinationClass>(class as u8) };
    slot.eni_ifindex = eni_ifindex;
    true
}

/// Moves the slot's counts to the map `pod_traffic`. They are lost if that map is full.
#[inline(always)]
fn flush(slot: &mut PendingTraffic) {
    // SAFETY: zero is valid for every field.
    static ZEROS: TrafficCounts = unsafe { core::mem::zeroed() };

    let entry = POD_TRAFFIC.get_ptr_mut(&slot.key).or_else(|| {
        let _ = POD_TRAFFIC.insert(&slot.key, &ZEROS, BPF_NOEXIST.into());
        POD_TRAFFIC.get_ptr_mut(&slot.key)
    });
    let Some(entry) = entry else { return slot.counts = ZEROS };
    for (index, word) in slot.counts.words_mut().iter_mut().enumerate() {
        // The slot is cleared first. A reader that reads the map and then the slots may miss a count, but never sees it
        // twice.
        let amount = core::mem::take(word);
        if amount != 0 {
            // SAFETY: the entry is in a map, and has as many words as the slot.
            unsafe { atomic::add(black_box(entry).cast::<u64>().add(index), amount) };
        }
    }
}
