//! Counting each pod's mappings, so that none can take them all.

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{Address, DropReason};

use crate::atomic;
use crate::maps::{NAT_LOAD, NAT_SHARES};

/// How many mappings `pod` holds, if it may open another.
#[inline(always)]
pub fn admit(pod: &Address) -> Result<i64, DropReason> {
    // SAFETY: the entry's memory outlives this run, and it is one aligned word.
    let held = unsafe { NAT_SHARES.get(pod) }.copied().unwrap_or(0);
    if NAT_LOAD.get(0).is_none_or(|load| load.admits(held)) {
        Ok(held)
    } else {
        Err(DropReason::NatShareSpent)
    }
}

#[inline(always)]
pub fn opened(pod: &Address) {
    if NAT_SHARES.get_ptr(pod).is_none() {
        // Another CPU may be first. A pod that finds no room goes uncounted until the agent's next sweep.
        let _ = NAT_SHARES.insert(pod, 0, BPF_NOEXIST.into());
    }
    add(pod, 1);
}

#[inline(always)]
pub fn closed(pod: &Address) {
    add(pod, -1);
}

#[inline(always)]
fn add(pod: &Address, amount: i64) {
    if let (Some(held), Some(load)) = (NAT_SHARES.get_ptr_mut(pod), NAT_LOAD.get_ptr_mut(0)) {
        // SAFETY: both point into maps. A wrapping addition is the same with or without a sign.
        unsafe {
            atomic::add(held.cast(), amount.cast_unsigned());
            atomic::add((&raw mut (*load).used).cast(), amount.cast_unsigned());
        }
    }
}
