//! The header fields that the flow cache uses. They are read straight from the packet, because copying whole headers
//! would slow a hit down.

use core::hint::cold_path;

use aya_ebpf::programs::TcContext;
use eniac_common::{FlowKey, Protocol, Segment};

use crate::any_bit_pattern::AnyBitPattern;
use crate::ethernet::ETHERNET_LEN;
use crate::packet::{self, PACKET_HOST};
use crate::transport::{TcpTail, TransportHead};
use crate::version::{Header, Version};

const UDP_LEN: u32 = size_of::<TransportHead>() as u32;
const TCP_LEN: u32 = UDP_LEN + size_of::<TcpTail>() as u32;

/// An IP header without options, followed by the start of the transport header.
#[repr(C)]
pub struct Headers<A: Version> {
    pub ip: A::Header,
    pub head: TransportHead,
}

// SAFETY: the struct contains only integers.
unsafe impl<A: Version> AnyBitPattern for Headers<A> {}

/// The destination and source MACs, as 32-bit words so that copying them takes few instructions.
pub type Macs = [u32; 3];

/// How much of a packet [`PacketInfo::read`] could parse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parsed {
    /// The packet cannot be cached: it is not TCP or UDP, has IP options, is a later fragment, or is malformed.
    Unusual,
    /// The packet is a first fragment, and only its key was read.
    FirstFragment,
    /// The packet is plain TCP or UDP, and all fields were read.
    Plain,
}

/// The fields of one packet. The TCP fields are zero for UDP.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PacketInfo<A> {
    /// The packet's link, addresses and ports, which [`Self::key`] returns.
    pub crossing: FlowKey<A>,
    pub sequence: u32,
    pub acknowledgement: u32,
    /// The size on the wire, from the IP header on. For a GSO packet, this is the size of each segment.
    pub size: u32,
    /// The bytes of TCP data.
    pub data_length: u32,
    pub window: u16,
    /// The packet's length according to its IP header.
    pub stated_length: u16,
    /// IPv4's id, or the low bits of IPv6's flow label.
    pub id: u16,
    pub tos: u8,
    pub ttl: u8,
    pub flags: u8,
}

/// Whether the network stack would route this incoming frame: it is untagged IP, and is addressed to the link's MAC.
#[inline(always)]
pub fn is_routable<A: Version>(ctx: &TcContext) -> bool {
    packet::is_untagged::<A>(ctx) && packet::skb(ctx).pkt_type() == PACKET_HOST
}

/// Pulls the headers into the skb's linear area, where drivers nearly always put them anyway. If this fails, reading
/// the headers fails too.
#[inline(always)]
pub fn pull_headers<A: Version>(ctx: &TcContext) {
    if packet::in_place::<TcpTail>(ctx, A::USUAL_PAYLOAD + UDP_LEN).is_none() {
        let _ = ctx.pull_data(ctx.len().min(A::USUAL_PAYLOAD + TCP_LEN));
    }
}

/// The first half of [`PacketInfo::read`]. A packet that is plain so far may still be malformed.
#[inline(always)]
pub fn read_key<A: Version>(ctx: &TcContext, key: &mut FlowKey<A>) -> Parsed {
    let Some(Headers { ip, head }) = packet::in_place::<Headers<A>>(ctx, ETHERNET_LEN) else {
        cold_path();
        return Parsed::Unusual;
    };
    let is_tcp = ip.next_protocol() == Protocol::Tcp as u8;
    if !is_tcp {
        cold_path();
        if ip.next_protocol() != Protocol::Udp as u8 {
            return Parsed::Unusual;
        }
    }
    if !ip.is_valid_without_options() {
        cold_path();
        return Parsed::Unusual;
    }
    key.ifindex = packet::skb(ctx).ifindex();
    key.protocol = if is_tcp { Protocol::Tcp } else { Protocol::Udp };
    key.source = ip.source();
    key.destination = ip.destination();
    key.source_port = u16::from_be(head.source_port);
    key.destination_port = u16::from_be(head.destination_port);
    if ip.is_fragment() {
        cold_path();
        return if ip.is_later_fragment() { Parsed::Unusual } else { Parsed::FirstFragment };
    }
    Parsed::Plain
}

impl<A: Version> PacketInfo<A> {
    #[inline(always)]
    pub fn empty() -> Self {
        Self::with_key(FlowKey {
            ifindex: 0,
            protocol: Protocol::Udp,
            source: A::UNSPECIFIED,
            destination: A::UNSPECIFIED,
            source_port: 0,
            destination_port: 0,
        })
    }

    #[inline(always)]
    pub fn with_key(crossing: FlowKey<A>) -> Self {
        Self {
            crossing,
            sequence: 0,
            acknowledgement: 0,
            size: 0,
            data_length: 0,
            window: 0,
            stated_length: 0,
            id: 0,
            tos: 0,
            ttl: 0,
            flags: 0,
        }
    }

    /// Fills `self` from the packet's headers.
    #[inline(always)]
    pub fn read(&mut self, ctx: &TcContext) -> Parsed {
        match read_key(ctx, &mut self.crossing) {
            Parsed::Plain if !self.read_fields(ctx) => Parsed::Unusual,
            parsed => parsed,
        }
    }

    /// The second half of [`Self::read`]. Returns false if the packet is malformed.
    #[inline(always)]
    pub fn read_fields(&mut self, ctx: &TcContext) -> bool {
        let Some(Headers { ip, head }) = packet::in_place::<Headers<A>>(ctx, ETHERNET_LEN) else {
            cold_path();
            return false;
        };
        let skb = packet::skb(ctx);
        let is_tcp = self.is_tcp();
        let ip_length = size_of::<A::Header>() as u32;
        let mut headers = ip_length + UDP_LEN;
        if is_tcp {
            let Some(tail) = packet::in_place::<TcpTail>(ctx, A::USUAL_PAYLOAD + UDP_LEN) else {
                cold_path();
                return false;
            };
            headers = ip_length + tail.header_length();
            self.sequence = u32::from_be(head.sequence);
            self.acknowledgement = u32::from_be(tail.acknowledgement);
            let TcpTail { flags, window, .. } = *tail;
            self.flags = flags;
            self.window = u16::from_be(window);
        }
        let stated = ip.stated_length();
        let id = ip.sender_id();
        self.stated_length = stated as u16;
        self.id = id;
        let tos = ip.tos();
        let ttl = ip.ttl();
        self.tos = tos;
        self.ttl = ttl;
        let available = skb.len() - ETHERNET_LEN;
        let gso_size = skb.gso_size();
        let mut length = stated;
        self.size = stated;
        if gso_size != 0 {
            // A GSO packet costs so much more that one jump does not matter.
            cold_path();
            // A BIG TCP packet has a length of 0 in its header.
            length = if stated == 0 { available } else { stated };
            self.size = headers + gso_size;
        }
        self.data_length = if is_tcp { length.wrapping_sub(headers) } else { 0 };
        headers <= length && length <= available
    }

    #[inline(always)]
    pub fn key(&self) -> &FlowKey<A> {
        &self.crossing
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.crossing.protocol == Protocol::Tcp
    }

    /// Returns the sequence number that follows a segment without SYN or FIN, or 0 for UDP.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.sequence.wrapping_add(self.data_length)
    }

    #[inline(always)]
    pub fn segment(&self) -> Segment {
        let Self { sequence, acknowledgement, data_length, window, flags, .. } = *self;
        Segment { sequence, acknowledgement, data_length, window, flags }
    }

    /// Whether the packet is UDP, or is a TCP ACK without SYN, FIN or RST.
    #[inline(always)]
    pub fn is_data_or_ack(&self) -> bool {
        !self.is_tcp() || self.segment().is_plain_ack()
    }

    /// Returns the TOS without the ECN bits, which change from packet to packet.
    #[inline(always)]
    pub fn dscp(&self) -> u8 {
        self.tos >> 2
    }
}
