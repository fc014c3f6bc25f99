//! This target's atomic types can only load and store.

use core::intrinsics::AtomicOrdering::{Relaxed, SeqCst};
use core::intrinsics::{atomic_cxchg, atomic_xadd};

/// # Safety
/// `counter` must point into a map.
#[inline(always)]
pub unsafe fn add(counter: *mut u64, amount: u64) {
    // SAFETY: passed on to the caller.
    unsafe { atomic_xadd::<_, _, { Relaxed }>(counter, amount) };
}

/// Returns the value before the addition. It is also a full memory barrier.
///
/// # Safety
/// `counter` must point into a map.
#[inline(always)]
pub unsafe fn fetch_add(counter: *mut u32, amount: u32) -> u32 {
    // SAFETY: passed on to the caller.
    unsafe { atomic_xadd::<_, _, { SeqCst }>(counter, amount) }
}

/// Writes `new` if the word still holds `old`, and returns whether it did.
///
/// # Safety
/// `word` must point into a map.
#[inline(always)]
pub unsafe fn replace(word: *mut u32, old: u32, new: u32) -> bool {
    // SAFETY: passed on to the caller.
    unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(word, old, new).1 }
}
