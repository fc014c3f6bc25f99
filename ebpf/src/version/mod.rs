//! All that differs between IPv4 and IPv6. The programs are written once, for any [`Version`].

mod v4;
mod v6;

use aya_ebpf::bindings::{bpf_fib_lookup, bpf_redir_neigh};
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, Config, Eni, Family};

use crate::maps::FlowTable;
use crate::packet::ETHERNET_LEN;
use crate::plain::Plain;
use crate::scratch::Rooms;

/// A version is named by the type of its addresses.
pub type V4 = [u8; 4];
pub type V6 = Address;

pub trait Version: Family + Plain + 'static {
    type Header: Header<Self>;
    /// What only further headers tell.
    type Extensions: Copy;

    const ETHERTYPE: u16;
    /// Where the transport header is, with no option or extension header.
    const USUAL_PAYLOAD: u32 = ETHERNET_LEN + size_of::<Self::Header>() as u32;
    const SOURCE_OFFSET: u32;
    const DESTINATION_OFFSET: u32 = Self::SOURCE_OFFSET + size_of::<Self>() as u32;
    const ICMP: u8;

    fn is_icmp_error(icmp_type: u8) -> bool;

    /// The kind of query of which this type is the request, or else the reply. Echo is 0.
    fn icmp_query(icmp_type: u8, is_request: bool) -> Option<u16>;

    /// Whether `protocol` names a header that [`Self::find_payload`] has stopped at, and not a payload.
    fn is_unread_extension(protocol: u8) -> bool;

    /// Returns its offset in the frame, for a header at the offset `at`.
    fn find_payload(ctx: &TcContext, at: u32, header: &Self::Header, rest: &mut Self::Extensions) -> u32;

    fn datagram(header: &Self::Header, rest: &Self::Extensions) -> Datagram;

    fn is_unicast(&self) -> bool;

    /// `slot` already holds an address of this version.
    fn store_in(self, slot: &mut Address);

    /// The address to which flows are translated. It is unspecified if there is none.
    fn of_node(config: &Config) -> Self;

    fn set_router(hop: &mut bpf_redir_neigh, eni: &Eni);

    fn set_route(lookup: &mut bpf_fib_lookup, source: &Self, destination: &Self, tos: u8);

    fn flows() -> &'static FlowTable<Self>;

    fn rooms() -> Option<&'static mut Rooms<Self>>;
}

/// The part of a header that every packet has.
pub trait Header<A>: Copy + Plain {
    fn is_valid(&self) -> bool;

    /// Whether it is valid, and has no options.
    fn is_bare(&self) -> bool;

    /// In bytes, with any options.
    fn length(&self) -> u32;

    /// Of the whole packet, or 0 if it states none.
    fn stated_length(&self) -> u32;

    fn next_protocol(&self) -> u8;

    /// As far as this header tells.
    fn is_fragment(&self) -> bool;

    fn is_later_fragment(&self) -> bool;

    /// Something that the sender chooses and the stack leaves alone.
    fn token(&self) -> u16;

    fn tos(&self) -> u8;

    fn ttl(&self) -> u8;

    fn source(&self) -> A;

    fn destination(&self) -> A;

    /// Takes one off the TTL and sets the addresses, which add `change` to a checksum.
    ///
    /// Returns what that adds to the sum of the header's own bytes.
    fn forward(&mut self, source: &A, destination: &A, change: u16) -> u32;
}

#[derive(Clone, Copy)]
pub struct Datagram {
    pub id: u32,
    pub protocol: u8,
    pub is_fragment: bool,
    pub is_later_fragment: bool,
    pub has_more_fragments: bool,
    /// Where a fragment's data belongs in its datagram.
    pub fragment_offset: u32,
    /// The bytes of extension headers that lie before the payload and yet are part of a fragment's data.
    pub fragmented_headers: u32,
}
