//! The monotonic clock, to within a tick.

use aya_ebpf::helpers::bpf_ktime_get_coarse_ns;
use eniac_common::SECOND_NS;

#[inline(always)]
pub fn nanoseconds() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_coarse_ns() }
}

#[inline(always)]
pub fn seconds() -> u32 {
    (nanoseconds() / SECOND_NS) as u32
}
