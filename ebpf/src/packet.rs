//! Reading headers. They are copied, by a helper where they lie outside the linear area or at an unusual offset.
//!
//! Structures are zeroed and then filled, rather than returned in an `Option`. The compiler copies the
//! undefined payload of a `None` like any other value, and the verifier refuses that.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::{bpf_skb_load_bytes, bpf_xdp_load_bytes};
use aya_ebpf::programs::{TcContext, XdpContext};
use eniac_common::{Address, Flow, Protocol};

pub const AF_INET: u8 = 2;
pub const ETHERNET_LEN: u32 = 14;
const USUAL_PAYLOAD: u32 = ETHERNET_LEN + size_of::<Ipv4Header>() as u32;
pub const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
pub const ETHERTYPE_VLAN: u16 = 0x8100;
pub const PACKET_HOST: u32 = 0;

const ICMP: u8 = Protocol::Icmp as u8;
const TCP: u8 = Protocol::Tcp as u8;
const UDP: u8 = Protocol::Udp as u8;

const ECHO_REPLY: u8 = 0;
const UNREACHABLE: u8 = 3;
const ECHO_REQUEST: u8 = 8;
const TIME_EXCEEDED: u8 = 11;
const PARAMETER_PROBLEM: u8 = 12;

/// The end of a packet that is on this node: its source on the way out, its destination on the way in.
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

/// An IPv4 header, and where it lies in the frame.
#[derive(Clone, Copy, Default)]
pub struct Ip {
    raw: Ipv4Header,
    pub header: u32,
    pub payload: u32,
    end: u32,
}

#[repr(C, align(4))]
#[derive(Clone, Copy, Default)]
pub struct Ipv4Header {
    pub version_and_length: u8,
    pub tos: u8,
    pub total_length: u16,
    pub id: u16,
    fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: [u8; 4],
    pub destination: [u8; 4],
}

impl Ipv4Header {
    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        self.fragment & 0x3fffu16.to_be() != 0
    }

    /// Whether this is a fragment other than the first, which has no ports.
    #[inline(always)]
    pub fn is_later_fragment(&self) -> bool {
        self.fragment & 0x1fffu16.to_be() != 0
    }
}

impl Ip {
    #[inline(always)]
    pub fn read_frame(&mut self, ctx: &TcContext) -> bool {
        is_ipv4(ctx) && self.read_tagged_frame(ctx)
    }

    /// By the time of tc, the kernel has moved any VLAN tag out of the frame.
    #[inline(always)]
    pub fn read_tagged_frame(&mut self, ctx: &TcContext) -> bool {
        self.read_at(ctx, ETHERNET_LEN, ctx.len())
    }

    #[inline(always)]
    fn read_at(&mut self, ctx: &TcContext, header: u32, limit: u32) -> bool {
        if !copy(ctx, header, ETHERNET_LEN, &mut self.raw)
            || !(0x45..=0x4f).contains(&self.raw.version_and_length)
        {
            return false;
        }
        self.header = header;
        self.payload = header + u32::from(self.raw.version_and_length & 0xf) * 4;
        // What follows the stated length is link padding. A BIG TCP packet states none.
        let stated = u32::from(u16::from_be(self.raw.total_length));
        self.end = if stated == 0 { limit } else { limit.min(header + stated) };
        true
    }

    #[inline(always)]
    pub fn address(&self, side: Side) -> [u8; 4] {
        side.pick(self.raw.source, self.raw.destination)
    }

    #[inline(always)]
    pub fn id(&self) -> u16 {
        u16::from_be(self.raw.id)
    }

    #[inline(always)]
    pub fn protocol(&self) -> u8 {
        self.raw.protocol
    }

    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        self.raw.is_fragment()
    }

    #[inline(always)]
    pub fn is_later_fragment(&self) -> bool {
        self.raw.is_later_fragment()
    }

    /// Fills `into`, which must be plain integers, unless the payload ends before it would.
    #[inline(always)]
    pub fn read_payload<T: Copy>(&self, ctx: &TcContext, offset: u32, into: &mut T) -> bool {
        let start = self.payload + offset;
        start + size_of::<T>() as u32 <= self.end && copy(ctx, start, USUAL_PAYLOAD + offset, into)
    }
}

#[inline(always)]
pub fn skb(ctx: &TcContext) -> &'static mut __sk_buff {
    // SAFETY: the kernel passes a valid context, and the verifier refuses a write to a field that is not ours.
    unsafe { &mut *ctx.skb.skb }
}

/// Tagged frames on a trunk belong to its branches.
#[inline(always)]
pub fn is_ipv4(ctx: &TcContext) -> bool {
    skb(ctx).protocol == u32::from(ETHERTYPE_IPV4.to_be()) && skb(ctx).vlan_present == 0
}

/// `ethertype` is in network order. In XDP, a branch's packets may still have their tag.
#[inline(always)]
pub fn is_ip(ethertype: u16) -> bool {
    ethertype == ETHERTYPE_IPV4.to_be()
        || ethertype == ETHERTYPE_IPV6.to_be()
        || ethertype == ETHERTYPE_VLAN.to_be()
}

/// The bytes at a fixed `offset`, if they are in the linear area. `T` must be plain integers.
#[inline(always)]
pub fn in_place<'a, T>(ctx: &TcContext, offset: u32) -> Option<&'a mut T> {
    let start = ctx.data() + offset as usize;
    // SAFETY: the bytes are the packet's, and x86-64 and arm64 need no alignment. The verifier refuses any use
    // after a helper that may have moved them.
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
fn copy<T: Copy>(ctx: &TcContext, offset: u32, usual: u32, into: &mut T) -> bool {
    if offset == usual
        && let Some(bytes) = in_place(ctx, usual)
    {
        *into = *bytes;
        return true;
    }
    core::hint::cold_path();
    load(ctx, offset, into)
}

/// Fills `into`, which must be plain integers.
#[inline(always)]
pub fn load<T: Copy>(ctx: &TcContext, offset: u32, into: &mut T) -> bool {
    // SAFETY: the helper writes exactly `into`, and every caller's type is valid for any bytes.
    unsafe {
        bpf_skb_load_bytes(ctx.skb.skb.cast(), offset, (&raw mut *into).cast(), size_of::<T>() as u32) == 0
    }
}

/// A packet in either kind of program.
pub trait Frame {
    fn ifindex(&self) -> u32;

    /// Fills `into`, which must be plain integers.
    fn load<T: Copy>(&self, offset: u32, into: &mut T) -> bool;
}

impl Frame for TcContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        skb(self).ifindex
    }

    #[inline(always)]
    fn load<T: Copy>(&self, offset: u32, into: &mut T) -> bool {
        load(self, offset, into)
    }
}

impl Frame for XdpContext {
    #[inline(always)]
    fn ifindex(&self) -> u32 {
        self.ingress_ifindex() as u32
    }

    #[inline(always)]
    fn load<T: Copy>(&self, offset: u32, into: &mut T) -> bool {
        // SAFETY: the helper writes exactly `into`, and every caller's type is valid for any bytes.
        unsafe { bpf_xdp_load_bytes(self.ctx, offset, (&raw mut *into).cast(), size_of::<T>() as u32) == 0 }
    }
}

/// The eight bytes that an ICMP error is sure to quote. For ICMP they are type and code, sum, id and sequence.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub source_port: u16,
    pub destination_port: u16,
    pub sequence: u32,
}

impl Head {
    #[inline(always)]
    fn icmp_type(&self) -> u8 {
        self.source_port.to_ne_bytes()[0]
    }
}

/// TCP's header. For other protocols no flag is set.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Control {
    head: Head,
    tail: TcpTail,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct TcpTail {
    pub acknowledgement: u32,
    pub length: u8,
    pub flags: u8,
    window: u16,
    checksum: u16,
    urgent: u16,
}

impl Control {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    #[inline(always)]
    pub fn of(flags: u8, sequence: u32) -> Self {
        let mut control = Self::default();
        (control.tail.flags, control.head.sequence) = (flags, sequence.to_be());
        control
    }

    #[inline(always)]
    pub fn has(&self, any_of: u8) -> bool {
        self.tail.flags & any_of != 0
    }

    #[inline(always)]
    pub fn is_bare_syn(&self) -> bool {
        self.tail.flags & (Self::FIN | Self::SYN | Self::RST | Self::ACK) == Self::SYN
    }

    #[inline(always)]
    pub fn sequence(&self) -> u32 {
        u32::from_be(self.head.sequence)
    }

    #[inline(always)]
    pub fn acknowledgement(&self) -> u32 {
        u32::from_be(self.tail.acknowledgement)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Of no flow that can be translated, or cut short.
    Opaque,
    Flow,
    /// An ICMP error about a flow.
    Error,
}

/// What follows the IP header.
pub struct Transport {
    /// The packet's own flow, or that of the packet which it quotes.
    pub flow: Flow,
    pub control: Control,
    pub quote: Ip,
}

impl Transport {
    #[inline(always)]
    pub fn empty() -> Self {
        let nowhere = Address::v4([0; 4]);
        let flow =
            Flow { protocol: Protocol::Icmp, local: nowhere, remote: nowhere, local_port: 0, remote_port: 0 };
        Self { flow, control: Control::default(), quote: Ip::default() }
    }

    #[inline(always)]
    pub fn read(&mut self, ctx: &TcContext, ip: &Ip, local: Side) -> Kind {
        const HEAD_LEN: u32 = size_of::<Head>() as u32;
        if !self.read_head(ctx, ip) {
            return Kind::Opaque;
        }
        let icmp_type = self.control.head.icmp_type();
        if ip.protocol() == ICMP && matches!(icmp_type, UNREACHABLE | TIME_EXCEEDED | PARAMETER_PROBLEM) {
            let mut quote = Ip::default();
            let is_about_flow = quote.read_at(ctx, ip.payload + HEAD_LEN, ip.end)
                && self.read_head(ctx, &quote)
                && self.name_flow(&quote, local.opposite());
            self.quote = quote;
            return if is_about_flow { Kind::Error } else { Kind::Opaque };
        }
        let is_whole = ip.protocol() != TCP || ip.read_payload(ctx, HEAD_LEN, &mut self.control.tail);
        if is_whole && self.name_flow(ip, local) { Kind::Flow } else { Kind::Opaque }
    }

    #[inline(always)]
    fn read_head(&mut self, ctx: &TcContext, ip: &Ip) -> bool {
        !ip.is_later_fragment() && ip.read_payload(ctx, 0, &mut self.control.head)
    }

    #[inline(always)]
    fn name_flow(&mut self, ip: &Ip, local: Side) -> bool {
        let (flow, head) = (&mut self.flow, &self.control.head);
        flow.local.ipv4 = ip.address(local);
        flow.remote.ipv4 = ip.address(local.opposite());
        match ip.protocol() {
            protocol @ (TCP | UDP) => {
                flow.protocol = if protocol == TCP { Protocol::Tcp } else { Protocol::Udp };
                flow.local_port = u16::from_be(local.pick(head.source_port, head.destination_port));
                flow.remote_port = u16::from_be(local.pick(head.destination_port, head.source_port));
                true
            }
            // Only an echo that this node began is a flow.
            ICMP if head.icmp_type() == local.pick(ECHO_REQUEST, ECHO_REPLY) => {
                flow.local_port = (u32::from_be(head.sequence) >> 16) as u16;
                true
            }
            _ => false,
        }
    }
}
