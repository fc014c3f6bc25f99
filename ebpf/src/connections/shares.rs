//! Counting the records of each table and of each pod.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use eniac_common::{Address, NatLoad, Owner};

use crate::atomic;
use crate::maps::{NAT_LOAD, NAT_SHARES};

/// What each CPU has yet to add to `nat_load`. If every new flow wrote there, all CPUs would wait for one cache line.
#[btf_map(name = "unreported_load")]
static UNREPORTED_LOAD: PerCpuArray<i64, 2> = PerCpuArray::new();

#[inline(always)]
pub fn load(owner: Owner) -> Option<&'static NatLoad> {
    NAT_LOAD.get(owner as u32)
}

/// How many records a pod has.
#[inline(always)]
pub fn held_by(pod: &Address) -> i64 {
    // SAFETY: the entry's memory outlives this run, and it is one aligned word.
    unsafe { NAT_SHARES.get(pod) }.copied().unwrap_or(0)
}

/// Counts a record that was added, with 1, or removed, with -1. `holder` is its inside address.
#[inline(always)]
pub fn count(owner: Owner, holder: &Address, change: i64) {
    count_record(owner, holder, change);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_record(owner: Owner, holder: *const Address, change: i64) -> u32 {
    // SAFETY: the caller has made the pointer from a reference.
    if let Some(holder) = unsafe { holder.as_ref() } {
        add_to_counts(owner, core::hint::black_box(&{ *holder }), change);
    }
    core::hint::black_box(0)
}

#[inline(always)]
fn add_to_counts(owner: Owner, holder: &Address, change: i64) {
    // SAFETY: every pointer is into a map. A wrapping addition is the same with or without a sign.
    let add = |counter: *mut i64, amount: i64| unsafe { atomic::add(counter.cast(), amount.cast_unsigned()) };
    if owner == Owner::Pod {
        match NAT_SHARES.get_ptr_mut(holder) {
            Some(held) => add(held, change),
            // If another CPU is first, or there is no room, the agent's next sweep corrects the count.
            None if change > 0 => drop(NAT_SHARES.insert(holder, change, BPF_NOEXIST.into())),
            None => {}
        }
    }
    let (Some(unreported), Some(load)) =
        (UNREPORTED_LOAD.get_ptr_mut(owner as u32), NAT_LOAD.get_ptr_mut(owner as u32))
    else {
        return;
    };
    // A packet can interrupt `edit_record` here, so even this CPU's own count is changed atomically.
    add(unreported, change);
    // SAFETY: both point into maps.
    let (amount, batch, used) =
        unsafe { (unreported.read_volatile(), (*load).batch(), &raw mut (*load).used) };
    if amount >= batch || amount <= -batch {
        add(unreported, -amount);
        add(used, amount);
    }
}
