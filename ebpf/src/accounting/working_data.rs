//! Accounting's [scratch memory](crate::scratch). It is the same for both IP versions, so that the steps which use it
//! are compiled and verified only once.

use aya_ebpf::programs::TcContext;
use eniac_common::{Address, Flow, LoggedFlow, LoggedFlowKey, PacketPath, Protocol, Segment};

use crate::any_bit_pattern::AnyBitPattern;
use crate::ethernet::ETHERNET_LEN;
use crate::maps;
use crate::packet::{self, Frame};
use crate::scratch::{Part, Scratch};
use crate::transport::{TcpTail, TransportHead};
use crate::version::{Header, V4, V6, Version};

const WORKING_DATA: Scratch<WorkingData> = Scratch::at(Part::Accounting);

const TCP: u8 = Protocol::Tcp as u8;
const UDP: u8 = Protocol::Udp as u8;
const SCTP: u8 = Protocol::Sctp as u8;

#[repr(C)]
pub struct WorkingData {
    /// The packet at the hook that is running.
    pub packet: Packet,
    /// The last packet that `from_pod` gave to the network stack on this CPU, before any DNAT.
    pub last_sent: Packet,
    /// The last packet that `from_pod` saw on this CPU, if it was addressed to the node.
    pub to_node: UncountedPacket,
    /// The connection that is being counted or logged.
    pub key: LoggedFlowKey,
    /// What the packet shows of that connection.
    pub sighting: Sighting,
    /// The latest denial by network policy.
    pub denial: Denial,
    pub exit: Exit,
    /// Memory in which a new entry of the flow log is built.
    pub new_entry: LoggedFlow,
    /// Memory in which the key of a connection record is built.
    pub record_key: Flow,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Packet {
    /// The local end is the packet's source. The protocol is `Other` if the packet shows no connection.
    pub flow: Flow,
    /// The link by which the packet came in.
    pub ingress_ifindex: u32,
    pub bytes: u32,
    /// TCP's sequence number and flags, which are 0 for any other protocol.
    pub sequence: u32,
    pub flags: u8,
    /// The protocol that the fixed IP header names.
    pub next_protocol: u8,
    /// See [`Header::sender_id`].
    pub id: u16,
}

#[repr(C)]
pub struct UncountedPacket {
    /// This is 0 if there is no such packet.
    pub veth_ifindex: u32,
    pub bytes: u32,
}

#[repr(C)]
pub struct Sighting {
    /// See [`LoggedFlow::outer`].
    pub outer: Flow,
    pub has_outer: bool,
    pub is_from_pod: bool,
    pub path: PacketPath,
    pub eni_ifindex: u32,
    /// The number of the reason for which the packet is dropped, or 0.
    pub drop_reason: u32,
}

/// What `to_eni` does with the packet.
#[repr(C)]
pub struct Exit {
    pub eni_ifindex: u32,
    pub is_translated: bool,
    /// Whether `from_pod` has taken it for a packet to the node.
    pub is_counted: bool,
}

#[repr(C)]
pub struct Denial {
    pub client: Address,
    pub server: Address,
    pub client_port: u16,
    pub server_port: u16,
    pub rule: u32,
    /// The kernel tick of the denial, by which a stale one is recognised.
    pub tick: u32,
    pub is_audit: bool,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct TcpHeader {
    head: TransportHead,
    tail: TcpTail,
}

// SAFETY: the struct contains only integers.
unsafe impl AnyBitPattern for TcpHeader {}

impl WorkingData {
    /// # Safety
    /// The caller must follow the [borrowing rule](crate::scratch).
    #[inline(always)]
    pub unsafe fn current() -> Option<&'static mut Self> {
        // SAFETY: the caller follows the borrowing rule, and zero is valid for every field.
        unsafe { WORKING_DATA.borrow() }
    }

    /// Whether `packet` is `last_sent`, which netfilter may have translated since.
    #[inline(always)]
    pub fn is_last_sent(&self) -> bool {
        let Self { packet, last_sent, .. } = self;
        packet.ingress_ifindex == last_sent.ingress_ifindex
            && packet.bytes == last_sent.bytes
            && packet.id == last_sent.id
            && packet.sequence == last_sent.sequence
    }

    /// Selects the connection of `packet` as its sender sees it. If `is_last_sent`, that is before any DNAT.
    #[inline(always)]
    pub fn select_sender(&mut self, veth_ifindex: u32, is_last_sent: bool) {
        self.key.flow = *if is_last_sent { &self.last_sent.flow } else { &self.packet.flow };
        self.begin_sighting(veth_ifindex, true);
    }

    /// Selects the connection of `packet` as its receiver sees it.
    #[inline(always)]
    pub fn select_receiver(&mut self, veth_ifindex: u32) {
        reverse(&self.packet.flow, &mut self.key.flow);
        self.begin_sighting(veth_ifindex, false);
    }

    #[inline(always)]
    fn begin_sighting(&mut self, veth_ifindex: u32, is_from_pod: bool) {
        self.key.veth_ifindex = veth_ifindex;
        self.key.superseded = 0;
        self.sighting.has_outer = false;
        self.sighting.is_from_pod = is_from_pod;
        self.sighting.path = PacketPath::Stack;
        self.sighting.eni_ifindex = 0;
        self.sighting.drop_reason = 0;
    }
}

/// Like [`Flow::reversed`], without a copy on the BPF stack.
#[inline(always)]
pub fn reverse(flow: &Flow, reversed: &mut Flow) {
    reversed.protocol = flow.protocol;
    reversed.local = flow.remote;
    reversed.remote = flow.local;
    reversed.local_port = flow.remote_port;
    reversed.remote_port = flow.local_port;
}

impl Packet {
    #[inline(always)]
    pub fn is_bare_syn(&self) -> bool {
        Segment { flags: self.flags, ..Segment::default() }.is_bare_syn()
    }

    /// Whether the packet needs more than its bytes counted, because it may begin a connection or must be logged.
    #[inline(always)]
    pub fn needs_following(&self) -> bool {
        self.flow.protocol == Protocol::Udp || self.is_bare_syn() || maps::flow_log().is_some()
    }

    /// Returns false if the packet is not of version `A`.
    #[inline(always)]
    pub fn read_skb<A: Version>(&mut self, ctx: &TcContext) -> bool {
        self.ingress_ifindex = packet::skb(ctx).ingress_ifindex();
        self.bytes = ctx.len();
        packet::has_ethertype::<A>(ctx) && self.read::<A>(ctx)
    }

    /// Reads the headers of a frame of either IP version. Returns false for any other frame.
    #[inline(always)]
    pub fn read_any(&mut self, frame: &impl Frame) -> bool {
        let mut ethertype = 0_u16;
        frame.load(ETHERNET_LEN - 2, &mut ethertype)
            && match u16::from_be(ethertype) {
                V4::ETHERTYPE => self.read::<V4>(frame),
                V6::ETHERTYPE => self.read::<V6>(frame),
                _ => false,
            }
    }

    /// Reads the headers of a frame of version `A`. The caller sets `ingress_ifindex` and `bytes`.
    #[inline(always)]
    fn read<A: Version>(&mut self, frame: &impl Frame) -> bool {
        // SAFETY: any bytes are a valid header.
        let mut header: A::Header = unsafe { core::mem::zeroed() };
        if !frame.copy(ETHERNET_LEN, ETHERNET_LEN, &mut header) {
            return false;
        }
        self.flow.local = header.source().to_address();
        self.flow.remote = header.destination().to_address();
        self.flow.protocol = Protocol::Other;
        self.sequence = 0;
        self.flags = 0;
        self.next_protocol = header.next_protocol();
        self.id = header.sender_id();
        if !header.is_later_fragment() {
            self.read_transport::<A>(frame, ETHERNET_LEN + header.length());
        }
        true
    }

    #[inline(always)]
    fn read_transport<A: Version>(&mut self, frame: &impl Frame, offset: u32) {
        let mut header = TcpHeader::default();
        let is_tcp = self.next_protocol == TCP;
        let is_read = if is_tcp {
            frame.copy(offset, A::USUAL_PAYLOAD, &mut header)
        } else {
            frame.copy(offset, A::USUAL_PAYLOAD, &mut header.head)
        };
        if !is_read {
            return;
        }
        let TcpHeader { head, tail } = header;
        self.flow.local_port = u16::from_be(head.source_port);
        self.flow.remote_port = u16::from_be(head.destination_port);
        let is_echo = |is_request| A::icmp_query(head.icmp_type(), is_request) == Some(0);
        match self.next_protocol {
            TCP => {
                self.flow.protocol = Protocol::Tcp;
                self.sequence = u32::from_be(head.sequence);
                self.flags = tail.flags;
            }
            UDP => self.flow.protocol = Protocol::Udp,
            SCTP => self.flow.protocol = Protocol::Sctp,
            icmp if icmp == A::ICMP && (is_echo(true) || is_echo(false)) => {
                self.flow.protocol = Protocol::Icmp;
                self.flow.local_port = (u32::from_be(head.sequence) >> 16) as u16;
                self.flow.remote_port = self.flow.local_port;
            }
            _ => {}
        }
    }
}
