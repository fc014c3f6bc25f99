//! What follows the IP header, and the flow that it belongs to.

use aya_ebpf::programs::TcContext;
use eniac_common::{Flow, Protocol};

use crate::packet::{Ip, Side};
use crate::plain::Plain;
use crate::version::Version;

const TCP: u8 = Protocol::Tcp as u8;
const UDP: u8 = Protocol::Udp as u8;

/// The eight bytes that an ICMP error is sure to quote. For ICMP they are type and code, sum, id and sequence.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Head {
    pub source_port: u16,
    pub destination_port: u16,
    pub sequence: u32,
}

// SAFETY: it is all integers.
unsafe impl Plain for Head {}

impl Head {
    #[inline(always)]
    pub fn icmp_type(&self) -> u8 {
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

// SAFETY: it is all integers.
unsafe impl Plain for TcpTail {}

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
pub struct Transport<A: Version> {
    /// The packet's own flow, or that of the packet which it quotes.
    pub flow: Flow,
    pub control: Control,
    pub quote: Ip<A>,
}

impl<A: Version> Transport<A> {
    /// This CPU's, with nothing read into it.
    #[inline(always)]
    pub fn blank() -> Option<&'static mut Self> {
        let (transport, nowhere) = (&mut A::rooms()?.transport, A::UNSPECIFIED.widened());
        transport.flow =
            Flow { protocol: Protocol::Icmp, local: nowhere, remote: nowhere, local_port: 0, remote_port: 0 };
        transport.control = Control::default();
        Some(transport)
    }

    #[inline(always)]
    pub fn read(&mut self, ctx: &TcContext, ip: &Ip<A>, local: Side) -> Kind {
        const HEAD_LEN: u32 = size_of::<Head>() as u32;
        let Self { flow, control, quote } = self;
        if !ip.read_head(ctx, &mut control.head) {
            return Kind::Opaque;
        }
        let icmp_type = control.head.icmp_type();
        if ip.protocol() == A::ICMP && A::is_icmp_error(icmp_type) {
            let is_about_flow = quote.read_at(ctx, ip.payload + HEAD_LEN, ip.end)
                && ip.goes_to_sender_of(quote)
                && quote.read_head(ctx, &mut control.head)
                && quote.name_flow(&control.head, local.opposite(), flow);
            return if is_about_flow { Kind::Error } else { Kind::Opaque };
        }
        let is_whole = ip.protocol() != TCP || ip.read_payload(ctx, HEAD_LEN, &mut control.tail);
        if is_whole && ip.name_flow(&control.head, local, flow) { Kind::Flow } else { Kind::Opaque }
    }
}

impl<A: Version> Ip<A> {
    #[inline(always)]
    pub fn read_head(&self, ctx: &TcContext, head: &mut Head) -> bool {
        !self.is_later_fragment() && self.read_payload(ctx, 0, head)
    }

    /// As every true error does. Without this, one in IPv6 could name a flow of IPv4 by its mapped addresses.
    /// It is not inlined, since the callers have no stack to spare.
    #[inline(never)]
    fn goes_to_sender_of(&self, quote: &Self) -> bool {
        self.address(Side::Destination).is_same(&quote.address(Side::Source))
    }

    #[inline(always)]
    fn name_flow(&self, head: &Head, local: Side, flow: &mut Flow) -> bool {
        self.address(local).store_in(&mut flow.local);
        self.address(local.opposite()).store_in(&mut flow.remote);
        match self.protocol() {
            protocol @ (TCP | UDP) => {
                flow.protocol = if protocol == TCP { Protocol::Tcp } else { Protocol::Udp };
                flow.local_port = u16::from_be(local.pick(head.source_port, head.destination_port));
                flow.remote_port = u16::from_be(local.pick(head.destination_port, head.source_port));
                true
            }
            // Only an echo that this node began is a flow.
            icmp if icmp == A::ICMP && head.icmp_type() == local.pick(A::ECHO_REQUEST, A::ECHO_REPLY) => {
                flow.local_port = (u32::from_be(head.sequence) >> 16) as u16;
                true
            }
            _ => false,
        }
    }
}
