//! Changing the local end of a packet, with every checksum that covers it.

use aya_ebpf::bindings::{__sk_buff, BPF_F_MARK_ENFORCE, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use aya_ebpf::helpers::bpf_csum_update;
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, Flow, Protocol};

use crate::packet::{self, Ip, Side};
use crate::sctp;
use crate::transport::{Kind, Transport};
use crate::verifier::global_function;
use crate::version::Version;

const IP_CHECKSUM: u32 = 10;
const ICMP_CHECKSUM: u32 = 2;
const ICMP_IDENTIFIER: u32 = 4;
/// An echo reply may be nothing but zeros, and then only 0xffff is its checksum.
const NEVER_ZERO: u32 = BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE;

/// Changes the address in the IP header alone.
#[inline(always)]
pub fn address<A: Version>(ctx: &TcContext, ip: &Ip<A>, side: Side, to: &A) -> Result<(), DropReason> {
    note_header_change::<A>(ctx, difference(ip.address(side).sum(), to.sum()));
    replace_address(ctx, ip, side, to)
}

#[inline(always)]
fn replace_address<A: Version>(ctx: &TcContext, ip: &Ip<A>, side: Side, to: &A) -> Result<(), DropReason> {
    if !A::IS_IPV6 {
        let (old, new) = (ip.address(side).sum(), to.sum());
        check(ctx.l3_csum_replace((ip.header + IP_CHECKSUM) as usize, old.into(), new.into(), 4))?;
    }
    store(ctx, ip.header + side.pick(A::SOURCE_OFFSET, A::DESTINATION_OFFSET), to)
}

/// An IPv6 header has no checksum to make up for a change in it.
#[inline(always)]
pub fn note_header_change<A: Version>(ctx: &TcContext, change: u32) {
    if A::IS_IPV6 {
        mend_device_sum(ctx, change);
    }
}

/// A device may have summed the whole packet, and the stack then checks against that.
#[inline(always)]
fn mend_device_sum(ctx: &TcContext, change: u32) {
    // SAFETY: the helper takes the context and a number. It does nothing to a packet without such a sum.
    unsafe { bpf_csum_update(ctx.skb.skb, change) };
}

/// What replacing one sum of data by another adds to a checksum, in ones' complement.
#[inline(always)]
fn difference(old: u32, new: u32) -> u32 {
    fold(u32::from(fold(!old)) + u32::from(fold(new))).into()
}

/// Changes the packet's flow, or the flow that it quotes, to `transport.translated`. `local` is its end on this node.
#[inline(always)]
pub fn flow<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    kind: Kind,
    transport: &Transport<A>,
    local: Side,
) -> Result<(), DropReason> {
    let is_done = match kind {
        Kind::Error => rewrite_error(ctx.skb.skb, local, ip, transport),
        _ => rewrite_packet(ctx.skb.skb, local, ip, transport),
    };
    (is_done != 0).then_some(()).ok_or(DropReason::RewriteFailed)
}

global_function! {
    rewrite_packet(skb: *mut __sk_buff, local: Side; ip: &Ip<A>, transport: &Transport<A>) -> u32
        = change_packet as rewrite_ipv4_packet, rewrite_ipv6_packet
}

global_function! {
    rewrite_error(skb: *mut __sk_buff, local: Side; ip: &Ip<A>, transport: &Transport<A>) -> u32
        = change_error as rewrite_ipv4_error, rewrite_ipv6_error
}

#[inline(always)]
fn change_packet<A: Version>(skb: *mut __sk_buff, local: Side, ip: &Ip<A>, transport: &Transport<A>) -> bool {
    let (ctx, Transport { flow, translated, .. }) = (&TcContext::new(skb), transport);
    let rewrite = || {
        if let Some(change) = PortChange::between(flow, translated, local) {
            match flow.protocol {
                Protocol::Sctp => sctp::change_port(ctx, ip, change.offset, change.old, change.new)?,
                _ => change_port::<A>(ctx, ip, flow.protocol, &change)?,
            }
        }
        change_address(ctx, ip, flow.protocol, local, &A::narrowed(&translated.local))
    };
    rewrite().is_ok()
}

#[inline(always)]
fn change_error<A: Version>(skb: *mut __sk_buff, local: Side, ip: &Ip<A>, transport: &Transport<A>) -> bool {
    let (ctx, address) = (&TcContext::new(skb), &A::narrowed(&transport.translated.local));
    change_quote(ctx, ip, transport, local.opposite(), address)
        .and_then(|()| change_address(ctx, ip, Protocol::Icmp, local, address))
        .is_ok()
}

/// The one port in which two forms of a flow differ. The numbers are in network order.
struct PortChange {
    /// Where the port is in the transport header.
    offset: u32,
    old: u16,
    new: u16,
}

impl PortChange {
    /// `local` is the packet's end that is on this node.
    #[inline(always)]
    fn between(flow: &Flow, translated: &Flow, local: Side) -> Option<Self> {
        let (side, old, new) = match flow.remote_port == translated.remote_port {
            true => (local, flow.local_port, translated.local_port),
            false => (local.opposite(), flow.remote_port, translated.remote_port),
        };
        let offset = if flow.protocol == Protocol::Icmp { ICMP_IDENTIFIER } else { side.pick(0, 2) };
        (old != new).then_some(Self { offset, old: old.to_be(), new: new.to_be() })
    }
}

#[inline(always)]
fn change_address<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    protocol: Protocol,
    side: Side,
    to: &A,
) -> Result<(), DropReason> {
    let change = difference(ip.address(side).sum(), to.sum());
    if covers_addresses::<A>(protocol) {
        let checksum = ip.payload + checksum_offset(protocol);
        adjust_in_place(ctx, checksum, 0, change, zero_means_none(protocol) | BPF_F_PSEUDO_HDR)?;
    }
    note_header_change::<A>(ctx, change);
    replace_address(ctx, ip, side, to)
}

#[inline(always)]
fn covers_addresses<A: Version>(protocol: Protocol) -> bool {
    matches!(protocol, Protocol::Tcp | Protocol::Udp) || (A::IS_IPV6 && protocol == Protocol::Icmp)
}

#[inline(always)]
fn zero_means_none(protocol: Protocol) -> u32 {
    if protocol == Protocol::Udp { BPF_F_MARK_MANGLED_0 } else { 0 }
}

/// Where the checksum is in the header of TCP, UDP or ICMP.
#[inline(always)]
fn checksum_offset(protocol: Protocol) -> u32 {
    match protocol {
        Protocol::Tcp => 16,
        Protocol::Udp => 6,
        _ => ICMP_CHECKSUM,
    }
}

/// The helper knows whether the checksum is whole, or still left to the device.
#[inline(always)]
fn change_port<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    protocol: Protocol,
    &PortChange { offset, old, new }: &PortChange,
) -> Result<(), DropReason> {
    let zero = if covers_addresses::<A>(protocol) { zero_means_none(protocol) } else { NEVER_ZERO };
    adjust_in_place(ctx, ip.payload + checksum_offset(protocol), old.into(), new.into(), zero | 2)?;
    store(ctx, ip.payload + offset, &new)
}

/// Changes the packet that an ICMP error quotes. The ICMP checksum absorbs every change, so a sum that
/// the device made stays right. A quoted SCTP packet keeps its CRC, which no receiver of an error checks.
#[inline(always)]
fn change_quote<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    transport: &Transport<A>,
    side: Side,
    address: &A,
) -> Result<(), DropReason> {
    let Transport { flow, translated, quote, .. } = transport;
    let (checksum, port) = (checksum_offset(flow.protocol), PortChange::between(flow, translated, side));
    let (old_address, new_address) = (quote.address(side).sum(), address.sum());

    // The quote may end before TCP's checksum.
    let mut old = 0u16;
    if matches!(flow.protocol, Protocol::Tcp | Protocol::Udp | Protocol::Icmp)
        && quote.read_payload(ctx, checksum, &mut old)
        && (old != 0 || flow.protocol != Protocol::Udp)
    {
        let mut new = port.as_ref().map_or(old, |port| adjust(old, port.old.into(), port.new.into()));
        if covers_addresses::<A>(flow.protocol) {
            new = adjust(new, old_address, new_address);
        }
        if new == 0 && flow.protocol == Protocol::Udp {
            new = 0xffff;
        }
        adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old.into(), new.into(), 2)?;
        store(ctx, quote.payload + checksum, &new)?;
    }
    if let Some(PortChange { offset, old, new }) = port {
        adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old.into(), new.into(), 2)?;
        store(ctx, quote.payload + offset, &new)?;
    }
    // In IPv4, the quoted address and its header's checksum change by amounts that cancel out.
    if A::IS_IPV6 {
        adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old_address, new_address, 4)?;
    }
    replace_address(ctx, quote, side, address)
}

/// RFC 1624: the checksum after `old` is replaced by `new` in the data that it covers.
#[inline(always)]
fn adjust(checksum: u16, old: u32, new: u32) -> u16 {
    !fold(u32::from(!checksum) + u32::from(fold(!old)) + u32::from(fold(new)))
}

/// The ones' complement sum of the two halves.
#[inline(always)]
pub fn fold(sum: u32) -> u16 {
    let halves = |word: u32| (word >> 16) + (word & 0xffff);
    halves(halves(sum)) as u16
}

/// The low bits of `flags` are the size of `old` and `new`. With none, `new` is their difference.
#[inline(always)]
pub fn adjust_in_place(
    ctx: &TcContext,
    checksum: u32,
    old: u32,
    new: u32,
    flags: u32,
) -> Result<(), DropReason> {
    if flags & (NEVER_ZERO | BPF_F_PSEUDO_HDR) == BPF_F_MARK_MANGLED_0 {
        note_udp_port_change(ctx.skb.skb, checksum, old, new);
    }
    check(ctx.l4_csum_replace(checksum as usize, old.into(), new.into(), flags.into()))
}

/// Where UDP has no checksum, nothing makes up for a change of its ports.
#[inline(never)]
fn note_udp_port_change(skb: *mut __sk_buff, checksum: u32, old: u32, new: u32) {
    let (ctx, mut stated) = (&TcContext::new(skb), 0u16);
    if packet::load(ctx, checksum, &mut stated) && stated == 0 {
        mend_device_sum(ctx, difference(old, new));
    }
}

#[inline(always)]
pub fn store<T>(ctx: &TcContext, offset: u32, value: &T) -> Result<(), DropReason> {
    check(ctx.store(offset as usize, value, 0))
}

#[inline(always)]
fn check<E>(result: Result<(), E>) -> Result<(), DropReason> {
    result.map_err(|_| DropReason::RewriteFailed)
}
