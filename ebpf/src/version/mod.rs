//! Everything that differs between IPv4 and IPv6. The programs are written once, generic over [`Version`].

mod v4;
mod v6;

use aya_ebpf::bindings::{bpf_fib_lookup, bpf_redir_neigh};
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, Config, Eni, Family};

use crate::any_bit_pattern::AnyBitPattern;
use crate::ethernet::ETHERNET_LEN;
use crate::maps::{FlowTable, HotFlowTable};

/// An IP version is represented by the type of its addresses.
pub type V4 = [u8; 4];
pub type V6 = Address;

/// 1 if the node uses IPv6. The agent sets the value when it loads the programs. The verifier treats it as a constant,
/// and so removes the IPv6 branches on an IPv4 node.
#[unsafe(no_mangle)]
static HAS_IPV6: u8 = 0;

#[inline(always)]
pub fn has_ipv6() -> bool {
    // SAFETY: the pointer is to a static. The read is volatile so that the compiler does not assume the value above.
    unsafe { core::ptr::read_volatile(&raw const HAS_IPV6) != 0 }
}

/// An IP version.
///
/// # Safety
/// Only [`V4`] and [`V6`] may implement this. Generic code casts pointers to one of the two, according to `IS_IPV6`.
pub unsafe trait Version: Family + AnyBitPattern + 'static {
    type Header: Header<Self>;
    /// The result of parsing the extension headers, which only IPv6 has.
    type Extensions: Copy;

    const ETHERTYPE: u16;
    /// The transport header's offset in a frame without IP options or extension headers.
    const USUAL_PAYLOAD: u32 = ETHERNET_LEN + size_of::<Self::Header>() as u32;
    /// The source address's offset in the IP header.
    const SOURCE_OFFSET: u32;
    const DESTINATION_OFFSET: u32 = Self::SOURCE_OFFSET + size_of::<Self>() as u32;
    /// The protocol number of ICMP or ICMPv6.
    const ICMP: u8;

    fn is_icmp_error(icmp_type: u8) -> bool;

    /// Returns a number for the kind of ICMP query, which is 0 for echo. Returns `None` unless `icmp_type` is a query's
    /// request and `is_request` is true, or is a query's reply and `is_request` is false.
    fn icmp_query(icmp_type: u8, is_request: bool) -> Option<u16>;

    /// Whether `protocol` is an extension header at which [`Self::find_payload`] has stopped, and not a transport
    /// protocol.
    fn is_unread_extension(protocol: u8) -> bool;

    /// Returns the transport header's offset in the frame, for an IP header at the offset `at`.
    fn find_payload(ctx: &TcContext, at: u32, header: &Self::Header, rest: &mut Self::Extensions) -> u32;

    fn datagram(header: &Self::Header, rest: &Self::Extensions) -> Datagram;

    fn is_unicast(&self) -> bool;

    /// Overwrites `slot`, which must already hold an address of this version.
    fn store_in(self, slot: &mut Address);

    /// Returns the node's address to which SNAT translates flows, or the unspecified address if there is none.
    fn node_address(config: &Config) -> Self;

    fn gateway(eni: &Eni) -> Self;

    /// Whether a route by this next hop leads to the VPC's router.
    fn is_gateway_of(&self, eni: &Eni) -> bool;

    fn set_as_next_hop(&self, hop: &mut bpf_redir_neigh);

    /// Returns the next hop that a route lookup has found, which is the destination if the route has no gateway.
    fn next_hop(lookup: &bpf_fib_lookup) -> Self;

    /// Sets the family, addresses and TOS of a route lookup.
    fn set_route(lookup: &mut bpf_fib_lookup, source: &Self, destination: &Self, tos: u8);

    /// Returns the flow cache's table for this version.
    fn flows() -> &'static FlowTable<Self>;
    fn hot_flows() -> &'static HotFlowTable<Self>;
}

/// The fixed part of an IP header.
pub trait Header<A>: Copy + AnyBitPattern {
    fn is_valid(&self) -> bool;

    /// Whether the header is valid and has no IPv4 options.
    fn is_valid_without_options(&self) -> bool;

    /// Returns the header's length in bytes, including IPv4 options.
    fn length(&self) -> u32;

    /// Returns the whole packet's length according to the header, or 0 for a BIG TCP packet, which states none.
    fn stated_length(&self) -> u32;

    fn next_protocol(&self) -> u8;

    /// Always false for IPv6, where only an extension header marks a fragment.
    fn is_fragment(&self) -> bool;

    fn is_later_fragment(&self) -> bool;

    /// Returns a value that the sender chooses and forwarding does not change: IPv4's id, or the low bits of IPv6's
    /// flow label.
    fn sender_id(&self) -> u16;

    fn tos(&self) -> u8;

    fn ttl(&self) -> u8;

    fn source(&self) -> A;

    fn destination(&self) -> A;

    /// Decrements the TTL and sets the addresses. `change` is what the new addresses add to a checksum.
    ///
    /// Returns how much the sum of the header's own bytes has changed.
    fn forward(&mut self, source: &A, destination: &A, change: u16) -> u32;

    /// Like [`Self::forward`], for a packet that keeps its addresses.
    #[inline(always)]
    fn decrement_ttl(&mut self) -> u32 {
        self.forward(&self.source(), &self.destination(), 0)
    }
}

/// A packet's protocol and fragmentation, from its IP header and any extension headers.
#[derive(Clone, Copy)]
pub struct Datagram {
    pub id: u32,
    pub protocol: u8,
    pub is_fragment: bool,
    pub is_later_fragment: bool,
    pub has_more_fragments: bool,
    /// The offset of a fragment's data in its datagram.
    pub fragment_offset: u32,
    /// The length of the extension headers that follow the fragment header, and so count as the fragment's data.
    pub fragmented_headers: u32,
}
