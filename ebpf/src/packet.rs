//! Reading headers. They are copied, by a helper where they lie outside the linear area or at an unusual offset.
//!
//! Structures are zeroed and then filled, rather than returned in an `Option`. The compiler copies the
//! undefined payload of a `None` like any other value, and the verifier refuses that.

use core::ops::{Deref, DerefMut};

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::{bpf_skb_load_bytes, bpf_xdp_load_bytes};
use aya_ebpf::programs::{TcContext, XdpContext};

use crate::plain::Plain;
use crate::version::{Header, V4, V6, Version};

pub const ETHERNET_LEN: u32 = 14;
pub const ETHERTYPE_VLAN: u16 = 0x8100;
const ETHERTYPE_OUTER_VLAN: u16 = 0x88a8;
pub const PACKET_HOST: u32 = 0;

/// The end of a packet that is on this node: its source on the way out, its destination on the way in.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Destination,
}

impl Side {
    /// The side for the packet that an ICMP error quotes, which went the other way.
    #[inline(always)]
    pub fn opposite(self) -> Self {
        self.pick(Self::Destination, Self::Source)
    }

    #[inline(always)]
    pub fn pick<T>(self, source: T, destination: T) -> T {
        if self == Self::Source { source } else { destination }
    }
}

/// An IP header, and where it lies in the frame.
#[derive(Clone, Copy)]
pub struct Ip<A: Version> {
    raw: A::Header,
    rest: A::Extensions,
    pub header: u32,
    pub payload: u32,
    pub end: u32,
}

impl<A: Version> Ip<A> {
    #[inline(always)]
    pub fn read_frame(&mut self, ctx: &TcContext) -> bool {
        is_of::<A>(ctx) && self.read_tagged_frame(ctx)
    }

    /// By the time of tc, the kernel has moved any VLAN tag out of the frame.
    #[inline(always)]
    pub fn read_tagged_frame(&mut self, ctx: &TcContext) -> bool {
        self.read_at(ctx, ETHERNET_LEN, ctx.len())
    }

    #[inline(always)]
    pub fn read_at(&mut self, ctx: &TcContext, header: u32, limit: u32) -> bool {
        if !copy(ctx, header, ETHERNET_LEN, &mut self.raw) || !self.raw.is_valid() {
            return false;
        }
        self.header = header;
        self.payload = A::find_payload(ctx, header, &self.raw, &mut self.rest);
        // What follows the stated length is link padding. A BIG TCP packet states none.
        let stated = self.raw.stated_length();
        self.end = if stated == 0 { limit } else { limit.min(header + stated) };
        true
    }

    #[inline(always)]
    pub fn address(&self, side: Side) -> A {
        side.pick(self.raw.source(), self.raw.destination())
    }

    #[inline(always)]
    pub fn id(&self) -> u32 {
        A::datagram(&self.raw, &self.rest).id
    }

    /// What follows any extension headers.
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

    /// The offset of a fragment's data in its datagram, and the length of that data.
    #[inline(always)]
    pub fn fragment_range(&self) -> (u32, u32) {
        let datagram = A::datagram(&self.raw, &self.rest);
        (datagram.fragment_offset, self.end.saturating_sub(self.payload) + datagram.fragmented_headers)
    }

    /// Fills `into`, unless the payload ends before it would.
    #[inline(always)]
    pub fn read_payload<T: Plain + Copy>(&self, ctx: &TcContext, offset: u32, into: &mut T) -> bool {
        let start = self.payload + offset;
        start + size_of::<T>() as u32 <= self.end && copy(ctx, start, A::USUAL_PAYLOAD + offset, into)
    }
}

/// The packet's metadata. Helpers change it, so each access borrows it anew. It needs no lifetime, since a program
/// can keep nothing past its return.
pub struct Skb(*mut __sk_buff);

impl Deref for Skb {
    type Target = __sk_buff;

    #[inline(always)]
    fn deref(&self) -> &__sk_buff {
        // SAFETY: the context is valid until the program returns, and callers borrow it for one field's access.
        unsafe { &*self.0 }
    }
}

impl DerefMut for Skb {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut __sk_buff {
        // SAFETY: as in `deref`. The verifier refuses a write to a field that is not ours.
        unsafe { &mut *self.0 }
    }
}

#[inline(always)]
pub fn skb(ctx: &TcContext) -> Skb {
    Skb(ctx.skb.skb)
}

/// Tagged frames on a trunk belong to its branches.
#[inline(always)]
pub fn is_of<A: Version>(ctx: &TcContext) -> bool {
    has_ethertype::<A>(ctx) && skb(ctx).vlan_present == 0
}

#[inline(always)]
pub fn has_ethertype<A: Version>(ctx: &TcContext) -> bool {
    skb(ctx).protocol == u32::from(A::ETHERTYPE.to_be())
}

/// `ethertype` is in network order. In XDP, a branch's packets may still have their tag.
#[inline(always)]
pub fn is_ip(ethertype: u16) -> bool {
    ethertype == V4::ETHERTYPE.to_be()
        || ethertype == V6::ETHERTYPE.to_be()
        || ethertype == ETHERTYPE_VLAN.to_be()
}

/// `ethertype` is in network order.
#[inline(always)]
pub fn is_tag(ethertype: u16) -> bool {
    ethertype == ETHERTYPE_VLAN.to_be() || ethertype == ETHERTYPE_OUTER_VLAN.to_be()
}

/// The bytes at a fixed `offset`, if they are in the linear area.
#[inline(always)]
pub fn in_place<'a, T: Plain>(ctx: &TcContext, offset: u32) -> Option<&'a mut T> {
    let start = ctx.data() + offset as usize;
    // SAFETY: the bytes are the packet's, and the verifier refuses any use after a helper that may have moved
    // them. They need not be aligned: BPF has one kind of load, which the kernel allows at any offset of a packet on
    // x86-64 and arm64. On a machine that cannot do that, the verifier refuses the program.
    (start + size_of::<T>() <= ctx.data_end()).then(|| unsafe { &mut *(start as *mut T) })
}

/// Whether `mac` is the frame's source.
#[inline(always)]
pub fn is_sent_from(ctx: &TcContext, mac: &[u8; 6]) -> bool {
    in_place::<[u16; 3]>(ctx, 6).is_some_and(|source| {
        (0..3).all(|at| source[at] == u16::from_ne_bytes([mac[2 * at], mac[2 * at + 1]]))
    })
}

#[inline(always)]
pub fn is_same_mac(one: &[u8; 6], other: &[u8; 6]) -> bool {
    (0..6).fold(0, |difference, at| difference | one[at] ^ other[at]) == 0
}

/// `usual` is a constant, which lets the verifier follow a read in place.
#[inline(always)]
fn copy<T: Plain + Copy>(ctx: &TcContext, offset: u32, usual: u32, into: &mut T) -> bool {
    if offset == usual
        && let Some(bytes) = in_place(ctx, usual)
    {
        *into = *bytes;
        return true;
    }
    core::hint::cold_path();
    load(ctx, offset, into)
}

#[inline(always)]
pub fn load<T: Plain>(ctx: &TcContext, offset: u32, into: &mut T) -> bool {
    // SAFETY: the helper writes exactly `into`, which is valid with any bytes.
    unsafe {
        bpf_skb_load_bytes(ctx.skb.skb.cast(), offset, (&raw mut *into).cast(), size_of::<T>() as u32) == 0
    }
}

/// A packet in either kind of program.
pub trait Frame {
    fn ifindex(&self) -> u32;

    fn load<T: Plain>(&self, offset: u32, into: &mut T) -> bool;
}

impl Frame for TcContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        skb(self).ifindex
    }

    #[inline(always)]
    fn load<T: Plain>(&self, offset: u32, into: &mut T) -> bool {
        load(self, offset, into)
    }
}

impl Frame for XdpContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        self.ingress_ifindex() as u32
    }

    #[inline(always)]
    fn load<T: Plain>(&self, offset: u32, into: &mut T) -> bool {
        // SAFETY: the helper writes exactly `into`, which is valid with any bytes.
        unsafe { bpf_xdp_load_bytes(self.ctx, offset, (&raw mut *into).cast(), size_of::<T>() as u32) == 0 }
    }
}
