//! This target's `AtomicU64` can only load and store.

use core::intrinsics::{AtomicOrdering, atomic_xadd};

/// # Safety
/// `counter` must point into a map.
#[inline(always)]
pub unsafe fn add(counter: *mut u64, amount: u64) {
    // SAFETY: passed on to the caller.
    unsafe { atomic_xadd::<_, _, { AtomicOrdering::Relaxed }>(counter, amount) };
}
