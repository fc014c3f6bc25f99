//! How the programs find out whether a device has yet to finish a packet's checksum.

/// The number of the helper call that the agent replaces with a call of the kernel's `bpf_cast_to_kern_ctx()`. No helper
/// has this number.
pub const CAST_TO_SKB_PLACEHOLDER: u32 = 0x7e4a_c001;

/// Where the bit field `ip_summed` is in the running kernel's `struct sk_buff`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ChecksumStateField {
    pub byte_offset: u16,
    /// The field's bits in that byte, which are all set for `CHECKSUM_PARTIAL`. It is 0 if the field cannot be read.
    pub mask: u16,
}
