//! Counts the records of each table and of each pod. The counts decide whether a pod is within its share of a table
//! that is nearly full.

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{Address, NatLoad, Owner};

use crate::atomic;
use crate::maps::{NAT_LOAD, NAT_SHARES};
use crate::scratch::{Part, Scratch};

/// The changes that each CPU has not yet added to `nat_load`, by `Owner`. If every new flow wrote to `nat_load`, all CPUs would
/// contend for one cache line.
const UNREPORTED_LOAD: Scratch<[i64; 2]> = Scratch::at(Part::UnreportedLoad);

/// Returns how full the NAT table of `owner` is.
#[inline(always)]
pub fn load(owner: Owner) -> Option<&'static NatLoad> {
    NAT_LOAD.get(owner as u32)
}

/// Returns how many records a pod has.
#[inline(always)]
pub fn records_of(pod: &Address) -> i64 {
    // SAFETY: the entry's memory is valid until the program returns, and the count is one aligned word.
    unsafe { NAT_SHARES.get(pod) }.copied().unwrap_or(0)
}

/// Counts a record that was added (`change` is 1) or removed (-1). `address` is the record's inside address.
#[inline(always)]
pub fn count(owner: Owner, address: &Address, change: i64) {
    // SAFETY: the pointer comes from a reference.
    unsafe { count_record(owner, address, change) };
}

/// The [global function](crate::verifier) behind [`count`].
///
/// # Safety
/// `address` must be null or come from a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn count_record(owner: Owner, address: *const Address, change: i64) -> u32 {
    // SAFETY: the caller guarantees that the pointer is null or comes from a reference.
    if let Some(address) = unsafe { address.as_ref() } {
        add_to_counts(owner, core::hint::black_box(&{ *address }), change);
    }
    core::hint::black_box(0)
}

#[inline(always)]
fn add_to_counts(owner: Owner, address: &Address, change: i64) {
    // SAFETY: each call below passes a pointer into a map. Wrapping addition is the same for signed and unsigned
    // integers.
    let add = |counter: *mut i64, amount: i64| unsafe { atomic::add(counter.cast(), amount.cast_unsigned()) };
    if owner == Owner::Pod {
        match NAT_SHARES.get_ptr_mut(address) {
            Some(pod_count) => add(pod_count, change),
            // If another CPU inserts first, or the map is full, the agent's next sweep corrects the count.
            None if change > 0 => {
                let _ = NAT_SHARES.insert(address, change, BPF_NOEXIST.into());
            }
            None => {}
        }
    }
    let (Some(unreported), Some(load)) = (UNREPORTED_LOAD.pointer(), NAT_LOAD.get_ptr_mut(owner as u32))
    else {
        return;
    };
    let unreported = unreported.cast::<i64>().wrapping_add(core::hint::black_box(owner as usize) & 1);
    // A packet can interrupt `edit_record` here, so even this CPU's own count is changed atomically.
    add(unreported, change);
    // SAFETY: both pointers point into maps.
    let (amount, batch, used) =
        unsafe { (unreported.read_volatile(), (*load).batch(), &raw mut (*load).used) };
    if amount >= batch || amount <= -batch {
        add(unreported, -amount);
        add(used, amount);
    }
}
