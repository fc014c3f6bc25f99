//! The IPv4 header, and IPv4's implementation of [`Version`].

use aya_ebpf::bindings::{bpf_fib_lookup, bpf_redir_neigh};
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, Config, Eni, Family, Protocol};

use super::{Datagram, Header, V4, Version};
use crate::any_bit_pattern::AnyBitPattern;
use crate::maps::{FLOWS, FlowTable, HOT_FLOWS, HotFlowTable};
use crate::rewrite::fold;

const AF_INET: u8 = 2;
const ECHO_REPLY: u8 = 0;
const UNREACHABLE: u8 = 3;
const ECHO_REQUEST: u8 = 8;
const TIME_EXCEEDED: u8 = 11;
const PARAMETER_PROBLEM: u8 = 12;
const TIMESTAMP_REQUEST: u8 = 13;
const TIMESTAMP_REPLY: u8 = 14;
/// What decrementing the TTL adds to the header's sum.
const TTL_CHANGE: u16 = !0x0100u16.to_be();

#[repr(C, align(4))]
#[derive(Clone, Copy)]
pub struct Ipv4Header {
    /// The version and the header's length in 32-bit words: 0x45 without options, and at most 0x4f.
    version_and_length: u8,
    tos: u8,
    total_length: u16,
    id: u16,
    /// The flags and the fragment offset. 0x2000 is More Fragments, and 0x1fff is the offset in units of 8 bytes.
    fragment: u16,
    ttl: u8,
    protocol: u8,
    checksum: u16,
    source: V4,
    destination: V4,
}

// SAFETY: the struct contains only integers.
unsafe impl AnyBitPattern for Ipv4Header {}

impl Header<V4> for Ipv4Header {
    #[inline(always)]
    fn is_valid(&self) -> bool {
        (0x45..=0x4f).contains(&self.version_and_length)
    }

    #[inline(always)]
    fn length(&self) -> u32 {
        u32::from(self.version_and_length & 0xf) * 4
    }

    #[inline(always)]
    fn stated_length(&self) -> u32 {
        u16::from_be(self.total_length).into()
    }

    #[inline(always)]
    fn next_protocol(&self) -> u8 {
        self.protocol
    }

    #[inline(always)]
    fn is_fragment(&self) -> bool {
        self.fragment & 0x3fffu16.to_be() != 0
    }

    #[inline(always)]
    fn is_later_fragment(&self) -> bool {
        self.fragment & 0x1fffu16.to_be() != 0
    }

    #[inline(always)]
    fn is_valid_without_options(&self) -> bool {
        self.version_and_length == 0x45
    }

    #[inline(always)]
    fn sender_id(&self) -> u16 {
        self.id
    }

    #[inline(always)]
    fn tos(&self) -> u8 {
        self.tos
    }

    #[inline(always)]
    fn ttl(&self) -> u8 {
        self.ttl
    }

    #[inline(always)]
    fn source(&self) -> V4 {
        self.source
    }

    #[inline(always)]
    fn destination(&self) -> V4 {
        self.destination
    }

    #[inline(always)]
    fn forward(&mut self, source: &V4, destination: &V4, change: u16) -> u32 {
        self.ttl -= 1;
        self.checksum = !fold(u32::from(!self.checksum) + u32::from(TTL_CHANGE) + u32::from(change));
        (self.source, self.destination) = (*source, *destination);
        0
    }
}

// SAFETY: this is `V4`, whose `IS_IPV6` is false.
unsafe impl Version for V4 {
    type Header = Ipv4Header;
    type Extensions = ();

    const ETHERTYPE: u16 = 0x0800;
    const SOURCE_OFFSET: u32 = 12;
    const ICMP: u8 = Protocol::Icmp as u8;

    #[inline(always)]
    fn icmp_query(icmp_type: u8, is_request: bool) -> Option<u16> {
        match (icmp_type, is_request) {
            (ECHO_REQUEST, true) | (ECHO_REPLY, false) => Some(0),
            (TIMESTAMP_REQUEST, true) | (TIMESTAMP_REPLY, false) => Some(TIMESTAMP_REQUEST.into()),
            _ => None,
        }
    }

    #[inline(always)]
    fn is_unread_extension(_: u8) -> bool {
        false
    }

    #[inline(always)]
    fn is_icmp_error(icmp_type: u8) -> bool {
        matches!(icmp_type, UNREACHABLE | TIME_EXCEEDED | PARAMETER_PROBLEM)
    }

    #[inline(always)]
    fn find_payload(_: &TcContext, at: u32, header: &Ipv4Header, (): &mut ()) -> u32 {
        at + header.length()
    }

    #[inline(always)]
    fn datagram(header: &Ipv4Header, (): &()) -> Datagram {
        Datagram {
            id: u16::from_be(header.id).into(),
            protocol: header.protocol,
            is_fragment: header.is_fragment(),
            is_later_fragment: header.is_later_fragment(),
            has_more_fragments: u16::from_be(header.fragment) & 0x2000 != 0,
            fragment_offset: u32::from(u16::from_be(header.fragment) & 0x1fff) * 8,
            fragmented_headers: 0,
        }
    }

    #[inline(always)]
    fn is_unicast(&self) -> bool {
        // 0.0.0.0/8 is not a destination, and multicast starts at 224.0.0.0.
        (1..224).contains(&self[0])
    }

    #[inline(always)]
    fn store_in(self, slot: &mut Address) {
        slot.ipv4 = self;
    }

    #[inline(always)]
    fn node_address(config: &Config) -> Self {
        config.node_address.ipv4
    }

    #[inline(always)]
    fn gateway(eni: &Eni) -> Self {
        eni.gateway.ipv4
    }

    #[inline(always)]
    fn is_gateway_of(&self, eni: &Eni) -> bool {
        self.is_same(&eni.gateway.ipv4)
    }

    #[inline(always)]
    fn set_as_next_hop(&self, hop: &mut bpf_redir_neigh) {
        hop.nh_family = AF_INET.into();
        hop.__bindgen_anon_1.ipv4_nh = u32::from_ne_bytes(*self);
    }

    #[inline(always)]
    fn next_hop(lookup: &bpf_fib_lookup) -> Self {
        // SAFETY: every member of the union consists of integers.
        unsafe { lookup.__bindgen_anon_4.ipv4_dst }.to_ne_bytes()
    }

    #[inline(always)]
    fn set_route(lookup: &mut bpf_fib_lookup, source: &Self, destination: &Self, tos: u8) {
        lookup.family = AF_INET;
        lookup.__bindgen_anon_2.tos = tos;
        lookup.__bindgen_anon_3.ipv4_src = u32::from_ne_bytes(*source);
        lookup.__bindgen_anon_4.ipv4_dst = u32::from_ne_bytes(*destination);
    }

    #[inline(always)]
    fn hot_flows() -> &'static HotFlowTable<Self> {
        &HOT_FLOWS
    }

    #[inline(always)]
    fn flows() -> &'static FlowTable<Self> {
        &FLOWS
    }
}
