//! The packet that this CPU is checking against network policy. It is in [scratch memory](crate::scratch), in a form
//! that is the same for both IP versions, so that the steps which use it are compiled and verified only once.

use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, End, Flow, Owner, PolicyQuery, PolicyState, Protocol, Purpose, Segment};

use crate::packet::{self, Ip, Side};
use crate::packet_scratch;
use crate::scratch::{Part, Scratch};
use crate::transport::PacketKind;
use crate::version::Version;

const CHECK: Scratch<Check> = Scratch::at(Part::PolicyCheck);

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Contents {
    /// The packet is part of `flow`.
    Flow,
    /// The packet is an ICMP error about `flow`.
    Error,
    /// The packet belongs to no flow, and has no ports.
    Other,
    /// The packet may have ports, but they cannot be read. No rule can allow it.
    Unreadable,
}

/// Where the packet is being checked.
#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Veth,
    /// On an ENI's egress, before SNAT, or on a third-party link's.
    EniEgress,
    /// On an ENI's ingress, before SNAT is reversed, or on a third-party link's.
    EniIngress,
    /// In the node's socket lookup, after `from_pod` has seen the packet.
    Socket,
}

impl Place {
    /// Returns the purpose of the records that are created and updated at this place.
    #[inline(always)]
    pub fn purpose(self) -> Purpose {
        if matches!(self, Self::EniEgress | Self::EniIngress) {
            Purpose::PolicyOnEni
        } else {
            Purpose::PolicyOnVeth
        }
    }
}

#[repr(C)]
pub struct Check {
    /// The packet's flow, whose local end is on this node.
    pub flow: Flow,
    /// The key of the flow's record, once that has been looked up.
    pub key: Flow,
    /// The connection to judge. At first it is the connection that this packet would open.
    pub query: PolicyQuery,
    /// The flow of the last packet that `from_pod` saw on this CPU, before any DNAT.
    pub last_from_pod: Flow,
    /// The TCP flags of that packet.
    pub last_flags: u8,
    pub segment: Segment,
    pub ifindex: u32,
    /// The table in which to look for the record first, and in which to create it.
    pub owner: Owner,
    /// The verdict to store in the record.
    pub state: PolicyState,
    pub contents: Contents,
    pub place: Place,
    /// The end of `flow` that sent the packet.
    pub sender: End,
    /// Whether policy is enforced on the client or the server. The connection then cannot do without a record.
    pub is_restricted: bool,
    /// Whether `to_eni` has allowed a new connection, and must record it after the SNAT stage.
    pub awaits_record: bool,
    /// Whether `to_node` has just refused `last_from_pod`.
    pub has_refused_last: bool,
    /// Whether `last_from_pod` is an allowed TCP connection through an ENI or a third-party link, and that link has yet
    /// to see the segment.
    pub has_allowed_last: bool,
    /// The generation of the verdict that `has_allowed_last` reports.
    pub last_generation: u16,
    /// Whether the packet has a record that only network policy uses, so that SNAT need not look for one.
    pub is_untranslated: bool,
}

impl Check {
    /// # Safety
    /// The caller must follow the [borrowing rule](crate::scratch).
    #[inline(always)]
    pub unsafe fn current() -> Result<&'static mut Self, DropReason> {
        // SAFETY: the caller follows the borrowing rule, and zero is valid for every field.
        unsafe { CHECK.borrow() }.ok_or(DropReason::RewriteFailed)
    }

    /// Describes a packet that is not a later fragment. `local` is the packet's side on this node.
    #[inline(always)]
    pub fn read<A: Version>(
        &mut self,
        ctx: &TcContext,
        ip: &Ip<A>,
        local: Side,
        place: Place,
    ) -> Result<(), DropReason> {
        self.place = place;
        self.sender = local.pick(End::Local, End::Remote);
        self.owner = Owner::Pod;
        self.ifindex = packet::skb(ctx).ifindex();
        self.state = PolicyState::default();
        self.is_restricted = false;
        self.query.client = ip.address(Side::Source).to_address();
        self.query.server = ip.address(Side::Destination).to_address();
        self.query.protocol = ip.protocol().into();
        self.query.client_port = 0;
        self.query.server_port = 0;
        let mut kind = self.read_flow(ctx, ip, local)?;
        // The parser knows only the ICMP queries that the local end sends, so a query from the remote end is parsed
        // with the ends swapped.
        if kind == PacketKind::Opaque && ip.protocol() == A::ICMP {
            kind = self.read_flow(ctx, ip, local.opposite())?;
            self.reverse_flow();
        }
        self.contents = match kind {
            PacketKind::Flow => Contents::Flow,
            PacketKind::Error => Contents::Error,
            PacketKind::Opaque if ip.protocol() == A::ICMP => Contents::Other,
            PacketKind::Opaque => Contents::Unreadable,
        };
        if kind == PacketKind::Flow && self.flow.protocol.has_ports() {
            self.query.client_port = local.pick(self.flow.local_port, self.flow.remote_port);
            self.query.server_port = local.pick(self.flow.remote_port, self.flow.local_port);
        }
        Ok(())
    }

    #[inline(always)]
    fn read_flow<A: Version>(
        &mut self,
        ctx: &TcContext,
        ip: &Ip<A>,
        local: Side,
    ) -> Result<PacketKind, DropReason> {
        // SAFETY: the reference ends with this function, and no stage that is running has borrowed the transport
        // header.
        let (kind, transport) =
            unsafe { packet_scratch::parse_transport(ctx, ip, local) }.ok_or(DropReason::RewriteFailed)?;
        self.flow = transport.flow;
        self.segment = transport.segment;
        Ok(kind)
    }

    /// Takes the packet's source as the local end, after [`Self::read`] has taken its destination.
    #[inline(always)]
    pub fn swap_ends(&mut self) {
        self.reverse_flow();
        self.sender = End::Local;
        self.owner = Owner::Pod;
    }

    /// `key` serves as a buffer, because the BPF stack has no space for a flow.
    #[inline(always)]
    fn reverse_flow(&mut self) {
        self.key = self.flow;
        self.flow.local = self.key.remote;
        self.flow.remote = self.key.local;
        // Such a flow has its protocol's number in place of a port.
        if self.flow.protocol != Protocol::Other {
            self.flow.local_port = self.key.remote_port;
            self.flow.remote_port = self.key.local_port;
        }
    }
}

/// Converts a step's result to the integer that a [global function](crate::verifier) returns.
#[inline(always)]
pub fn to_code(result: Result<(), DropReason>) -> u32 {
    result.map_or_else(|reason| reason as u32, |()| 0)
}

/// The inverse of [`to_code`], for the reasons that the steps of network policy give.
#[inline(always)]
pub fn from_code(code: u32) -> Result<(), DropReason> {
    match code {
        0 => Ok(()),
        _ if code == DropReason::PolicyIngress as u32 => Err(DropReason::PolicyIngress),
        _ if code == DropReason::PolicyEgress as u32 => Err(DropReason::PolicyEgress),
        _ if code == DropReason::NatShareSpent as u32 => Err(DropReason::NatShareSpent),
        _ if code == DropReason::NatTableFull as u32 => Err(DropReason::NatTableFull),
        _ if code == DropReason::ResetPending as u32 => Err(DropReason::ResetPending),
        _ => Err(DropReason::RewriteFailed),
    }
}
