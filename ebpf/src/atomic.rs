//! Atomic read-modify-write operations. On the BPF target, the types of `core::sync::atomic` can only load and store.

use core::intrinsics::AtomicOrdering::{Relaxed, SeqCst};
use core::intrinsics::{atomic_cxchg, atomic_xadd, atomic_xchg};

/// # Safety
/// `counter` must point into a map.
#[inline(always)]
pub unsafe fn add(counter: *mut u64, amount: u64) {
    // SAFETY: the caller guarantees that the pointer is valid.
    unsafe { atomic_xadd::<_, _, { Relaxed }>(counter, amount) };
}

/// Returns the value before the addition. The operation is also a full memory barrier.
///
/// # Safety
/// `counter` must point into a map.
#[inline(always)]
pub unsafe fn fetch_add(counter: *mut u32, amount: u32) -> u32 {
    // SAFETY: the caller guarantees that the pointer is valid.
    unsafe { atomic_xadd::<_, _, { SeqCst }>(counter, amount) }
}

/// Writes `new` if the word still holds `old`, and returns whether it did.
///
/// # Safety
/// `word` must point into a map.
#[inline(always)]
pub unsafe fn compare_and_swap(word: *mut u32, old: u32, new: u32) -> bool {
    // SAFETY: the caller guarantees that the pointer is valid.
    unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(word, old, new).1 }
}

/// Writes `new`. The operation is also a full memory barrier.
///
/// # Safety
/// `word` must point into a map.
#[inline(always)]
pub unsafe fn swap(word: *mut u32, new: u32) {
    // SAFETY: the caller guarantees that the pointer is valid.
    unsafe { atomic_xchg::<_, { SeqCst }>(word, new) };
}
