//! What the cache reads of a packet. It reads in place, since a hit has no time for a copy.

use core::hint::cold_path;

use aya_ebpf::programs::TcContext;
use eniac_common::{Crossing, Protocol, Segment};

use crate::packet::{self, ETHERNET_LEN, PACKET_HOST};
use crate::plain::Plain;
use crate::transport::{Head, TcpTail};
use crate::version::{Header, Version};

const UDP_LEN: u32 = size_of::<Head>() as u32;
const TCP_LEN: u32 = UDP_LEN + size_of::<TcpTail>() as u32;

/// An IP header without options, and the ports.
#[repr(C)]
pub struct Headers<A: Version> {
    pub ip: A::Header,
    pub head: Head,
}

// SAFETY: it is all integers.
unsafe impl<A: Version> Plain for Headers<A> {}

/// Destination and source, in halves so that they are copied in few steps.
pub type Macs = [u16; 6];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Unusual,
    /// Of which only the crossing is known.
    FirstFragment,
    Plain,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sample<A> {
    pub crossing: Crossing<A>,
    pub sequence: u32,
    pub acknowledgement: u32,
    /// The size on the wire, from the IP header on. A GSO packet has that of its segments.
    pub size: u32,
    /// The bytes of TCP data.
    pub data_length: u32,
    pub window: u16,
    pub stated_length: u16,
    pub id: u16,
    pub tos: u8,
    pub ttl: u8,
    pub flags: u8,
}

/// Whether an arriving frame is one that the stack would route.
#[inline(always)]
pub fn is_for_us<A: Version>(ctx: &TcContext) -> bool {
    packet::is_of::<A>(ctx) && packet::skb(ctx).pkt_type == PACKET_HOST
}

/// Brings the headers into the linear area, where drivers nearly always put them. If it fails, so will reading.
#[inline(always)]
pub fn pull_headers<A: Version>(ctx: &TcContext) {
    if packet::in_place::<TcpTail>(ctx, A::USUAL_PAYLOAD + UDP_LEN).is_none() {
        let _ = ctx.pull_data(ctx.len().min(A::USUAL_PAYLOAD + TCP_LEN));
    }
}

impl<A: Version> Sample<A> {
    #[inline(always)]
    pub fn empty() -> Self {
        let crossing = Crossing {
            ifindex: 0,
            protocol: Protocol::Udp,
            source: A::UNSPECIFIED,
            destination: A::UNSPECIFIED,
            source_port: 0,
            destination_port: 0,
        };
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

    #[inline(always)]
    pub fn read(&mut self, ctx: &TcContext) -> Shape {
        let Some(Headers { ip, head }) = packet::in_place::<Headers<A>>(ctx, ETHERNET_LEN).map(|it| &*it)
        else {
            cold_path();
            return Shape::Unusual;
        };
        let (skb, is_tcp) = (packet::skb(ctx), ip.next_protocol() == Protocol::Tcp as u8);
        if !ip.is_bare() || ip.is_later_fragment() || !(is_tcp || ip.next_protocol() == Protocol::Udp as u8) {
            cold_path();
            return Shape::Unusual;
        }
        self.crossing.ifindex = skb.ifindex;
        self.crossing.protocol = if is_tcp { Protocol::Tcp } else { Protocol::Udp };
        self.crossing.source = ip.source();
        self.crossing.destination = ip.destination();
        self.crossing.source_port = u16::from_be(head.source_port);
        self.crossing.destination_port = u16::from_be(head.destination_port);
        if ip.is_fragment() {
            cold_path();
            return Shape::FirstFragment;
        }

        let ip_length = size_of::<A::Header>() as u32;
        let mut headers = ip_length + UDP_LEN;
        if is_tcp {
            let Some(tail) = packet::in_place::<TcpTail>(ctx, A::USUAL_PAYLOAD + UDP_LEN) else {
                cold_path();
                return Shape::Unusual;
            };
            headers = ip_length + tail.header_length();
            self.sequence = u32::from_be(head.sequence);
            self.acknowledgement = u32::from_be(tail.acknowledgement);
            (self.flags, self.window) = (tail.flags, u16::from_be(tail.window));
        }
        let stated = ip.stated_length();
        (self.stated_length, self.id) = (stated as u16, ip.token());
        (self.tos, self.ttl) = (ip.tos(), ip.ttl());
        // A BIG TCP packet states no length.
        let (present, segment) = (skb.len - ETHERNET_LEN, skb.gso_size);
        let length = if stated == 0 && segment != 0 { present } else { stated };
        self.size = if segment == 0 { length } else { headers + segment };
        self.data_length = if is_tcp { length.wrapping_sub(headers) } else { 0 };
        if headers <= length && length <= present { Shape::Plain } else { Shape::Unusual }
    }

    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.crossing.protocol == Protocol::Tcp
    }

    /// The sequence number that follows a routine segment, or 0 for UDP.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.sequence.wrapping_add(self.data_length)
    }

    #[inline(always)]
    pub fn segment(&self) -> Segment {
        let Self { sequence, acknowledgement, data_length, window, flags, .. } = *self;
        Segment { sequence, acknowledgement, data_length, window, flags }
    }

    /// Whether it is UDP, or TCP that changes no connection's state.
    #[inline(always)]
    pub fn is_routine(&self) -> bool {
        !self.is_tcp() || self.segment().is_plain_ack()
    }

    /// Without the ECN bits, which change from packet to packet.
    #[inline(always)]
    pub fn dscp(&self) -> u8 {
        self.tos >> 2
    }
}
