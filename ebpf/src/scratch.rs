//! Room for what does not fit the 512 bytes of stack that a program and its functions share.

use aya_ebpf::btf_maps::PerCpuArray;

/// The value of an array of one, which is not pinned: nothing in it outlasts a packet.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the memory is the kernel's, not the map definition's")]
pub fn of_this_cpu<T>(room: &'static PerCpuArray<T, 1>) -> Option<&'static mut T> {
    // SAFETY: the lookup gives this CPU's own copy, and tc programs do not preempt each other.
    room.get_ptr_mut(0).map(|value| unsafe { &mut *value })
}
