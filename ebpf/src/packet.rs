//! Reads a packet's headers and metadata.
//!
//! A header is copied straight from the packet if it is at its usual offset in the skb's linear area (the part that a
//! program can address directly). Otherwise a BPF helper copies it.
//!
//! Functions fill a zeroed struct instead of returning an `Option`. The compiler copies the uninitialised payload of a
//! `None` like any other value, and the verifier rejects that.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::{bpf_skb_load_bytes, bpf_xdp_load_bytes};
use aya_ebpf::programs::{TcContext, XdpContext};

use crate::any_bit_pattern::AnyBitPattern;
use crate::ethernet::{ETHERNET_LEN, ETHERTYPE_VLAN};
use crate::version::{Header, V4, V6, Version};

/// The kernel's packet type for a frame that is addressed to the link's own MAC.
pub const PACKET_HOST: u32 = 0;

/// A packet's source or destination. An argument named `local` says which of the two is on this node: the source of an
/// outgoing packet, and the destination of an incoming packet.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

impl Side {
    /// Returns the other side. The packet that an ICMP error quotes went the other way, so its sides are swapped.
    #[inline(always)]
    pub fn opposite(self) -> Self {
        self.pick(Self::Destination, Self::Source)
    }

    #[inline(always)]
    pub fn pick<T>(self, source: T, destination: T) -> T {
        if self == Self::Source { source } else { destination }
    }
}

/// A copy of an IP header, with its position in the frame.
#[derive(Clone, Copy)]
pub struct Ip<A: Version> {
    raw: A::Header,
    /// The result of parsing IPv6's extension headers.
    rest: A::Extensions,
    /// The offset of the IP header in the frame.
    pub header: u32,
    /// The offset of the transport header in the frame.
    pub payload: u32,
    /// The offset at which the IP packet ends.
    pub end: u32,
}

impl<A: Version> Ip<A> {
    /// Reads the IP header of a frame without a VLAN tag. Returns false if the frame has no valid header of version
    /// `A`.
    #[inline(always)]
    pub fn read_frame(&mut self, ctx: &TcContext) -> bool {
        is_untagged::<A>(ctx) && self.read_tagged_frame(ctx)
    }

    /// Reads the IP header whether or not the frame has a VLAN tag. The offset is the same, because the kernel moves
    /// the tag into the skb's metadata before tc runs: see `__netif_receive_skb_core()` in net/core/dev.c.
    #[inline(always)]
    pub fn read_tagged_frame(&mut self, ctx: &TcContext) -> bool {
        self.read_at(ctx, ETHERNET_LEN, ctx.len())
    }

    /// Reads the IP header at the offset `header`, for a packet that ends at `limit` or earlier.
    #[inline(always)]
    pub fn read_at(&mut self, ctx: &TcContext, header: u32, limit: u32) -> bool {
        if !copy(ctx, header, ETHERNET_LEN, &mut self.raw) || !self.raw.is_valid() {
            return false;
        }
        self.header = header;
        self.payload = A::find_payload(ctx, header, &self.raw, &mut self.rest);
        // Any bytes after the length in the header are Ethernet padding. A BIG TCP packet has a length of 0: see
        // `iph_set_totlen()` in include/linux/ip.h.
        let stated = self.raw.stated_length();
        self.end = if stated == 0 { limit } else { limit.min(header + stated) };
        true
    }

    #[inline(always)]
    pub fn address(&self, side: Side) -> A {
        side.pick(self.raw.source(), self.raw.destination())
    }

    #[inline(always)]
    pub fn tos(&self) -> u8 {
        self.raw.tos()
    }

    #[inline(always)]
    pub fn ttl(&self) -> u8 {
        self.raw.ttl()
    }

    /// Returns the id that the fragments of a datagram share.
    #[inline(always)]
    pub fn id(&self) -> u32 {
        A::datagram(&self.raw, &self.rest).id
    }

    /// Returns the protocol that follows any extension headers.
    #[inline(always)]
    pub fn protocol(&self) -> u8 {
        A::datagram(&self.raw, &self.rest).protocol
    }

    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        A::datagram(&self.raw, &self.rest).is_fragment
    }

    /// Whether this is a fragment other than the first, which has no ports.
    #[inline(always)]
    pub fn is_later_fragment(&self) -> bool {
        A::datagram(&self.raw, &self.rest).is_later_fragment
    }

    #[inline(always)]
    pub fn has_more_fragments(&self) -> bool {
        A::datagram(&self.raw, &self.rest).has_more_fragments
    }

    /// Returns the offset of a fragment's data in its datagram, and the length of that data.
    #[inline(always)]
    pub fn fragment_range(&self) -> (u32, u32) {
        let datagram = A::datagram(&self.raw, &self.rest);
        (datagram.fragment_offset, self.end.saturating_sub(self.payload) + datagram.fragmented_headers)
    }

    /// Fills `into` from `offset` in the IP payload. Returns false if the payload is too short.
    #[inline(always)]
    pub fn read_payload<T: AnyBitPattern + Copy>(&self, ctx: &TcContext, offset: u32, into: &mut T) -> bool {
        let start = self.payload + offset;
        start + size_of::<T>() as u32 <= self.end && copy(ctx, start, A::USUAL_PAYLOAD + offset, into)
    }
}

/// The packet's metadata. Helpers change it, so its fields are read and written by value and never borrowed. It needs
/// no lifetime, because a program can keep nothing after it returns.
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

/// Declares a getter for each field of `__sk_buff`, and a setter where one is named.
macro_rules! skb_fields {
    ($($field:ident: $type:ty $(, $setter:ident)?;)*) => {
        impl Skb {$(
            #[inline(always)]
            pub fn $field(self) -> $type {
                // SAFETY: the context is valid until the program returns.
                unsafe { (*self.0).$field }
            }

            $(
                #[inline(always)]
                pub fn $setter(self, value: $type) {
                    // SAFETY: the context is valid until the program returns, and nothing borrows it.
                    unsafe { (*self.0).$field = value };
                }
            )?
        )*}
    };
}

skb_fields! {
    gso_size: u32;
    ifindex: u32;
    ingress_ifindex: u32;
    len: u32;
    mark: u32, set_mark;
    pkt_type: u32;
    priority: u32, set_priority;
    protocol: u32;
    tc_index: u32, set_tc_index;
    tstamp: u64;
    vlan_present: u32;
    vlan_tci: u32;
    wire_len: u32;
}

impl Skb {
    /// Makes the outgoing link choose its own transmit queue for the packet.
    #[inline(always)]
    pub fn clear_queue_mapping(self) {
        // SAFETY: the context is valid until the program returns, and nothing borrows it.
        unsafe { (*self.0).queue_mapping = 0 };
    }
}

#[inline(always)]
pub fn skb(ctx: &TcContext) -> Skb {
    Skb(ctx.skb.skb)
}

/// Whether the frame is of IP version `A` and has no VLAN tag. A tagged frame on the trunk belongs to a branch.
#[inline(always)]
pub fn is_untagged<A: Version>(ctx: &TcContext) -> bool {
    has_ethertype::<A>(ctx) && skb(ctx).vlan_present() == 0
}

#[inline(always)]
pub fn has_ethertype<A: Version>(ctx: &TcContext) -> bool {
    skb(ctx).protocol() == u32::from(A::ETHERTYPE.to_be())
}

/// Whether `ethertype`, in network byte order, is IPv4, IPv6 or VLAN. VLAN counts because in XDP a branch's packets may
/// still have their VLAN tag.
#[inline(always)]
pub fn is_ip(ethertype: u16) -> bool {
    ethertype == V4::ETHERTYPE.to_be()
        || ethertype == V6::ETHERTYPE.to_be()
        || ethertype == ETHERTYPE_VLAN.to_be()
}

/// Borrows the bytes at a constant `offset`, if they are in the linear area.
///
/// The bytes may be misaligned for `T`, which Rust does not allow in a reference. This relies on the target instead:
/// BPF has one kind of load, which the kernel allows at any offset of a packet on x86-64 and arm64. On a machine that
/// cannot do that, the verifier rejects the program: see `check_pkt_ptr_alignment()` in kernel/bpf/verifier.c.
#[inline(always)]
pub fn in_place<T: AnyBitPattern>(ctx: &TcContext, offset: u32) -> Option<&T> {
    let start = ctx.data() + offset as usize;
    // SAFETY: the bytes are within the packet, and any bytes are a valid `T`. The verifier rejects any use of the
    // reference after a helper that may have changed or moved the packet. For alignment, see above.
    (start + size_of::<T>() <= ctx.data_end()).then(|| unsafe { &*(start as *const T) })
}

/// Like [`in_place`], for writing.
///
/// # Safety
/// No other reference to these bytes may be in use at the same time.
#[inline(always)]
#[expect(clippy::mut_from_ref, reason = "the bytes are the packet's, not the context's")]
pub unsafe fn in_place_mut<T: AnyBitPattern>(ctx: &TcContext, offset: u32) -> Option<&mut T> {
    let start = ctx.data() + offset as usize;
    // SAFETY: as in `in_place`. The caller guarantees that the reference is the only one in use.
    (start + size_of::<T>() <= ctx.data_end()).then(|| unsafe { &mut *(start as *mut T) })
}

/// Whether `mac` is the frame's source MAC.
#[inline(always)]
pub fn is_sent_from(ctx: &TcContext, mac: &[u8; 6]) -> bool {
    in_place::<[u16; 3]>(ctx, 6).is_some_and(|source| {
        (0..3).all(|index| source[index] == u16::from_ne_bytes([mac[2 * index], mac[2 * index + 1]]))
    })
}

/// Fills `into` from `offset`. `usual` is the expected offset, and must be a constant so that the verifier can check
/// the direct read.
#[inline(always)]
fn copy<T: AnyBitPattern + Copy>(ctx: &TcContext, offset: u32, usual: u32, into: &mut T) -> bool {
    if offset == usual
        && let Some(bytes) = in_place(ctx, usual)
    {
        *into = *bytes;
        return true;
    }
    core::hint::cold_path();
    load(ctx, offset, into)
}

/// Fills `into` from `offset` by a helper, which also reads beyond the linear area. Returns false if the packet is too
/// short.
#[inline(always)]
pub fn load<T: AnyBitPattern>(ctx: &TcContext, offset: u32, into: &mut T) -> bool {
    // SAFETY: the helper writes exactly the bytes of `into`, and any bytes are a valid `T`.
    unsafe {
        bpf_skb_load_bytes(ctx.skb.skb.cast(), offset, (&raw mut *into).cast(), size_of::<T>() as u32) == 0
    }
}

/// A packet in either a tc or an XDP program.
pub trait Frame {
    fn ifindex(&self) -> u32;

    fn load<T: AnyBitPattern>(&self, offset: u32, into: &mut T) -> bool;

    /// Like [`Self::load`], and faster in tc if `offset` is the constant `usual`.
    #[inline(always)]
    fn copy<T: AnyBitPattern + Copy>(&self, offset: u32, _usual: u32, into: &mut T) -> bool {
        self.load(offset, into)
    }
}

impl Frame for TcContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        skb(self).ifindex()
    }

    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: u32, into: &mut T) -> bool {
        load(self, offset, into)
    }

    #[inline(always)]
    fn copy<T: AnyBitPattern + Copy>(&self, offset: u32, usual: u32, into: &mut T) -> bool {
        copy(self, offset, usual, into)
    }
}

impl Frame for XdpContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        self.ingress_ifindex() as u32
    }

    #[inline(always)]
    fn load<T: AnyBitPattern>(&self, offset: u32, into: &mut T) -> bool {
        // SAFETY: the helper writes exactly the bytes of `into`, and any bytes are a valid `T`.
        unsafe { bpf_xdp_load_bytes(self.ctx, offset, (&raw mut *into).cast(), size_of::<T>() as u32) == 0 }
    }
}
