//! The monotonic clock, to within a tick.

use aya_ebpf::helpers::{bpf_jiffies64, bpf_ktime_get_coarse_ns};
use eniac_common::{Now, SECOND_NS};

#[inline(always)]
pub fn nanoseconds() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}

/// Changes whenever the clock does.
#[inline(always)]
pub fn tick() -> u64 {
    // SAFETY: as above.
    unsafe { bpf_jiffies64() }
}

#[inline(always)]
pub fn seconds() -> u32 {
    (nanoseconds() / SECOND_NS) as u32
}

#[inline(always)]
pub fn now() -> Now {
    Now::from_nanoseconds(nanoseconds())
}
