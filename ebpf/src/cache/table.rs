//! Stores the cache entries.
//!
//! Every entry is in the hash map `flows`. Looking it up there takes three function calls in the kernel. So an entry
//! also gets a copy in the array `hot_flows`, whose lookup the kernel inlines, if its slot there is free. For as long as
//! that copy exists, the programs read and update only the copy.

use core::hint::cold_path;

use eniac_common::{CACHE_LIFETIME_SECONDS, FlowAction, FlowKey, HotFlow, SECOND_NS};

use crate::version::Version;
use crate::{atomic, clock};

/// A slot is given to another flow only when its entry has been expired for this long. By then its original in
/// `flows` has expired too. If the idle flow resumes just then, `hit::forward` detects the change and drops the packet.
const MIN_IDLE_NS: u64 = CACHE_LIFETIME_SECONDS as u64 * SECOND_NS;

/// # Safety
/// No other reference to the slot may be used while this one is in use.
#[inline(always)]
unsafe fn slot_for<A: Version>(key: &FlowKey<A>) -> Option<&'static mut HotFlow<A>> {
    // SAFETY: an array's entry is never freed, and the caller rules out other references.
    A::hot_flows().get_ptr_mut(key.hot_slot()).map(|slot| unsafe { &mut *slot })
}

#[inline(always)]
fn holds<A: Version>(slot: &HotFlow<A>, key: &FlowKey<A>) -> bool {
    let held = &slot.key;
    held.ifindex == key.ifindex
        && held.source_port == key.source_port
        && held.destination_port == key.destination_port
        && held.source.is_same(&key.source)
        && held.destination.is_same(&key.destination)
        && held.protocol == key.protocol
}

/// Looks an entry up to read it. The agent removes entries only from `flows`, so a copy without an original is ignored.
#[inline(always)]
pub fn find<A: Version>(key: &FlowKey<A>) -> Option<&'static FlowAction<A>> {
    let original = A::flows().get_ptr(key)?;
    // SAFETY: the memory is valid until the program returns, and is only read through this reference.
    Some(unsafe { slot_for(key).filter(|slot| holds(slot, key)).map_or(&*original, |slot| &slot.action) })
}

/// Looks an entry up for a hit, or to expire it. A copy whose original the agent has removed is already invalid.
///
/// # Safety
/// No other reference to the entry may be used while this one is in use.
#[inline(always)]
pub unsafe fn find_mut<A: Version>(key: &FlowKey<A>) -> Option<&'static mut FlowAction<A>> {
    // SAFETY: the caller rules out other references.
    if let Some(slot) = unsafe { slot_for(key) }.filter(|slot| holds(slot, key)) {
        return Some(&mut slot.action);
    }
    cold_path();
    // SAFETY: the memory is valid until the program returns, and the caller rules out other references. The kernel may
    // reuse the memory for another entry, which `hit::forward` checks for.
    A::flows().get_ptr_mut(key).map(|action| unsafe { &mut *action })
}

/// Adds or replaces an entry. Returns false if there is no space for it.
#[inline(always)]
pub fn insert<A: Version>(key: &FlowKey<A>, action: &FlowAction<A>) -> bool {
    let is_inserted = A::flows().insert(key, action, 0).is_ok();
    if is_inserted {
        copy_to_slot(key, action);
    }
    is_inserted
}

#[inline(always)]
fn copy_to_slot<A: Version>(key: &FlowKey<A>, action: &FlowAction<A>) {
    // SAFETY: no caller uses an entry after it has inserted one.
    let Some(slot) = (unsafe { slot_for(key) }) else { return };
    // If the slot is locked, the entry gets no copy. An earlier copy has expired, so the flow's next packet tries again.
    // SAFETY: the slot is in a map.
    if !unsafe { atomic::compare_and_swap(&raw mut slot.lock, 0, 1) } {
        return;
    }
    let is_taken = slot.key.ifindex != 0 && !holds(slot, key);
    if !is_taken || clock::nanoseconds() > slot.action.expires_ns + MIN_IDLE_NS {
        if is_taken && let Some(original) = A::flows().get_ptr_mut(&slot.key) {
            // SAFETY: the memory is valid until the program returns, and nothing else borrows it.
            let original = unsafe { &mut *original };
            // A reset of the idle connection is checked against these numbers.
            (original.acked, original.end) = (slot.action.acked, slot.action.end);
        }
        // Other CPUs use the entry in `flows` until the copy is complete. The atomic operations order the writes.
        // The key is copied field by field, because a temporary key would exceed the BPF stack's limit in IPv6.
        // SAFETY: the slot is in a map.
        unsafe {
            atomic::swap(&raw mut slot.key.ifindex, 0);
            let FlowKey { protocol, source, destination, source_port, destination_port, .. } = &mut slot.key;
            (*protocol, *source_port, *destination_port) =
                (key.protocol, key.source_port, key.destination_port);
            *source = key.source;
            *destination = key.destination;
            slot.action = *action;
            atomic::swap(&raw mut slot.key.ifindex, key.ifindex);
        }
    }
    // SAFETY: the slot is in a map.
    unsafe { atomic::swap(&raw mut slot.lock, 0) };
}

#[inline(always)]
pub fn remove<A: Version>(key: &FlowKey<A>) {
    let _ = A::flows().remove(key);
    // SAFETY: no caller uses an entry after it has removed one.
    if let Some(slot) = unsafe { slot_for(key) }.filter(|slot| holds(slot, key)) {
        slot.key.ifindex = 0;
    }
}
