//! The IPv6 header and its extension headers, and IPv6's implementation of [`Version`].

use aya_ebpf::bindings::{__sk_buff, bpf_fib_lookup, bpf_redir_neigh};
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, Config, Eni, IPV6_GATEWAY};

use super::{Datagram, Header, V6, Version};
use crate::any_bit_pattern::AnyBitPattern;
use crate::maps::{self, FlowTable, HotFlowTable, IPV6_FLOWS, IPV6_HOT_FLOWS};
use crate::packet;

const AF_INET6: u8 = 10;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const NO_NEXT_HEADER: u8 = 59;
const DESTINATION_OPTIONS: u8 = 60;
const ECHO_REQUEST: u8 = 128;
const ECHO_REPLY: u8 = 129;
/// A packet with more extension headers than this is not translated. Nor is a packet with a routing header, because its
/// transport checksum covers another destination than the one in the IP header.
const MAX_EXTENSIONS: usize = 4;
/// What decrementing the hop limit adds to the header's sum.
const HOP_LIMIT_CHANGE: u16 = !0x0001u16.to_be();

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ipv6Header {
    version_class_and_label: u32,
    payload_length: u16,
    next_header: u8,
    hop_limit: u8,
    source: V6,
    destination: V6,
}

// SAFETY: the struct contains only integers.
unsafe impl AnyBitPattern for Ipv6Header {}

/// The first eight bytes of an extension header. The last two fields are valid only in a fragment header.
#[repr(C)]
#[derive(Clone, Copy)]
struct Extension {
    next_header: u8,
    length: u8,
    /// 0xfff8 is the fragment's offset in bytes, and 0x0001 is More Fragments.
    offset_and_flags: u16,
    id: u32,
}

// SAFETY: the struct contains only integers.
unsafe impl AnyBitPattern for Extension {}

/// The result of parsing a packet's extension headers. `id` and `offset_and_flags` are from the fragment header, or 0.
#[derive(Clone, Copy)]
pub struct Extensions {
    /// A buffer for the header that was read last.
    last: Extension,
    id: u32,
    /// The length of the extension headers that follow the fragment header.
    after_fragment_header: u32,
    offset_and_flags: u16,
    protocol: u8,
}

impl Header<V6> for Ipv6Header {
    #[inline(always)]
    fn is_valid(&self) -> bool {
        self.version_class_and_label.to_ne_bytes()[0] >> 4 == 6
    }

    #[inline(always)]
    fn is_valid_without_options(&self) -> bool {
        self.is_valid()
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        size_of::<Self>() as u32
    }

    #[inline(always)]
    fn stated_length(&self) -> u32 {
        match u16::from_be(self.payload_length) {
            0 => 0,
            payload => self.length() + u32::from(payload),
        }
    }

    #[inline(always)]
    fn next_protocol(&self) -> u8 {
        self.next_header
    }

    #[inline(always)]
    fn is_fragment(&self) -> bool {
        false
    }

    #[inline(always)]
    fn is_later_fragment(&self) -> bool {
        false
    }

    #[inline(always)]
    fn sender_id(&self) -> u16 {
        u32::from_be(self.version_class_and_label) as u16
    }

    #[inline(always)]
    fn tos(&self) -> u8 {
        (u32::from_be(self.version_class_and_label) >> 20) as u8
    }

    #[inline(always)]
    fn ttl(&self) -> u8 {
        self.hop_limit
    }

    #[inline(always)]
    fn source(&self) -> V6 {
        self.source
    }

    #[inline(always)]
    fn destination(&self) -> V6 {
        self.destination
    }

    #[inline(always)]
    fn forward(&mut self, source: &V6, destination: &V6, change: u16) -> u32 {
        self.hop_limit -= 1;
        self.source = *source;
        self.destination = *destination;
        u32::from(HOP_LIMIT_CHANGE) + u32::from(change)
    }
}

// SAFETY: this is `V6`, whose `IS_IPV6` is true.
unsafe impl Version for V6 {
    type Header = Ipv6Header;
    type Extensions = Extensions;

    const ETHERTYPE: u16 = 0x86dd;
    const SOURCE_OFFSET: u32 = 8;
    const ICMP: u8 = 58;

    #[inline(always)]
    fn icmp_query(icmp_type: u8, is_request: bool) -> Option<u16> {
        (icmp_type == if is_request { ECHO_REQUEST } else { ECHO_REPLY }).then_some(0)
    }

    #[inline(always)]
    fn is_unread_extension(protocol: u8) -> bool {
        is_extension(protocol) || matches!(protocol, ROUTING | NO_NEXT_HEADER)
    }

    #[inline(always)]
    fn is_icmp_error(icmp_type: u8) -> bool {
        // The types are Destination Unreachable, Packet Too Big, Time Exceeded and Parameter Problem.
        (1..=4).contains(&icmp_type)
    }

    #[inline(always)]
    fn find_payload(ctx: &TcContext, at: u32, header: &Ipv6Header, rest: &mut Extensions) -> u32 {
        let protocol = header.next_header;
        rest.id = 0;
        rest.offset_and_flags = 0;
        rest.protocol = protocol;
        let usual = at + header.length();
        if is_extension(header.next_header) { parse_extensions(ctx.skb.skb, usual, rest) } else { usual }
    }

    #[inline(always)]
    fn datagram(_: &Ipv6Header, rest: &Extensions) -> Datagram {
        Datagram {
            id: rest.id,
            protocol: rest.protocol,
            is_fragment: rest.offset_and_flags & 0xfff9u16.to_be() != 0,
            is_later_fragment: rest.is_later_fragment(),
            has_more_fragments: u16::from_be(rest.offset_and_flags) & 1 != 0,
            fragment_offset: (u16::from_be(rest.offset_and_flags) & 0xfff8).into(),
            fragmented_headers: rest.after_fragment_header,
        }
    }

    #[inline(always)]
    fn is_unicast(&self) -> bool {
        !self.stays_on_link()
    }

    #[inline(always)]
    fn store_in(self, slot: &mut Address) {
        *slot = self;
    }

    #[inline(always)]
    fn node_address(_: &Config) -> Self {
        maps::families().map_or(Address::NONE, |families| families.ipv6_egress)
    }

    #[inline(always)]
    fn gateway(_: &Eni) -> Self {
        const { Address::v6(IPV6_GATEWAY.octets()) }
    }

    /// The router advertises itself under another link-local address than [`IPV6_GATEWAY`].
    #[inline(always)]
    fn is_gateway_of(&self, _: &Eni) -> bool {
        self.stays_on_link()
    }

    #[inline(always)]
    fn set_as_next_hop(&self, hop: &mut bpf_redir_neigh) {
        hop.nh_family = AF_INET6.into();
        hop.__bindgen_anon_1.ipv6_nh = self.words();
    }

    #[inline(always)]
    fn next_hop(lookup: &bpf_fib_lookup) -> Self {
        // SAFETY: every member of the union consists of integers.
        Self::from_words(unsafe { lookup.__bindgen_anon_4.ipv6_dst })
    }

    #[inline(always)]
    fn set_route(lookup: &mut bpf_fib_lookup, source: &Self, destination: &Self, tos: u8) {
        lookup.family = AF_INET6;
        lookup.__bindgen_anon_2.flowinfo = (u32::from(tos) << 20).to_be();
        lookup.__bindgen_anon_3.ipv6_src = source.words();
        lookup.__bindgen_anon_4.ipv6_dst = destination.words();
    }

    #[inline(always)]
    fn hot_flows() -> &'static HotFlowTable<Self> {
        &IPV6_HOT_FLOWS
    }

    #[inline(always)]
    fn flows() -> &'static FlowTable<Self> {
        &IPV6_FLOWS
    }
}

impl Extensions {
    #[inline(always)]
    fn is_later_fragment(&self) -> bool {
        self.offset_and_flags & 0xfff8u16.to_be() != 0
    }
}

#[inline(always)]
fn is_extension(protocol: u8) -> bool {
    matches!(protocol, HOP_BY_HOP | FRAGMENT | DESTINATION_OPTIONS)
}

/// Returns the offset after the last extension header that can be parsed.
#[inline(never)]
fn parse_extensions(skb: *mut __sk_buff, mut offset: u32, rest: &mut Extensions) -> u32 {
    for _ in 0..MAX_EXTENSIONS {
        let has_more = is_extension(rest.protocol) && !rest.is_later_fragment();
        if !has_more || !packet::load(&TcContext::new(skb), offset, &mut rest.last) {
            break;
        }
        if rest.protocol == FRAGMENT {
            let Extension { id, offset_and_flags, .. } = rest.last;
            rest.id = id;
            rest.offset_and_flags = offset_and_flags;
            // A fragment header is always eight bytes long, and this byte of it is reserved.
            rest.last.length = 0;
        }
        let length = 8 + 8 * u32::from(rest.last.length);
        rest.after_fragment_header =
            if rest.protocol == FRAGMENT { 0 } else { rest.after_fragment_header.wrapping_add(length) };
        offset += length;
        rest.protocol = rest.last.next_header;
    }
    offset
}
