//! Reads from the kernel's `struct sk_buff` whether a checksum is partial. That takes one load, where the helper
//! `bpf_l4_csum_replace()` costs as much as half of a cache hit.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{CAST_TO_SKB_PLACEHOLDER, ChecksumStateField};

/// The agent sets this when it loads the programs. The verifier treats it as a constant.
#[unsafe(no_mangle)]
static CHECKSUM_STATE_FIELD: ChecksumStateField = ChecksumStateField { byte_offset: 0, mask: 0 };

/// Whether the packet's checksum is known to cover only the pseudo-header. It is never known before Linux 6.2.
#[inline(always)]
pub fn is_partial(ctx: &TcContext) -> bool {
    // SAFETY: the pointers are to a static. The reads are volatile so that the compiler does not assume zero.
    let (byte_offset, mask) = unsafe {
        (
            core::ptr::read_volatile(&raw const CHECKSUM_STATE_FIELD.byte_offset),
            core::ptr::read_volatile(&raw const CHECKSUM_STATE_FIELD.mask),
        )
    };
    // SAFETY: the agent sets a mask only if it has replaced the call with one that has this signature. The verifier
    // checks the offset against the kernel's BTF.
    mask != 0
        && unsafe {
            let cast: unsafe extern "C" fn(*mut __sk_buff) -> *const u8 =
                core::mem::transmute(CAST_TO_SKB_PLACEHOLDER as usize);
            u16::from(*cast(ctx.skb.skb).add(byte_offset.into())) & mask == mask
        }
}
