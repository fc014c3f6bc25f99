//! Changing the local end of a packet, with every checksum that covers it.

use aya_ebpf::bindings::{__sk_buff, BPF_F_MARK_ENFORCE, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use aya_ebpf::helpers::bpf_csum_update;
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, Flow, Protocol};

use crate::packet::{self, Ip, Side};
use crate::transport::{Kind, Transport};
use crate::version::Version;

const IP_CHECKSUM: u32 = 10;
const ICMP_CHECKSUM: u32 = 2;
/// An echo reply may be nothing but zeros, and then only 0xffff is its checksum.
const NEVER_ZERO: u32 = BPF_F_MARK_MANGLED_0 | BPF_F_MARK_ENFORCE;

#[repr(align(4))]
#[derive(Clone, Copy)]
pub struct Endpoint<A> {
    pub address: A,
    pub port: u16,
}

impl<A: Version> Endpoint<A> {
    #[inline(always)]
    pub fn local_of(flow: &Flow) -> Self {
        Self { address: A::narrowed(&flow.local), port: flow.local_port }
    }

    #[inline(always)]
    pub fn is_local_of(&self, flow: &Flow) -> bool {
        self.address.is_same(&A::narrowed(&flow.local)) && self.port == flow.local_port
    }
}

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

/// Changes address and port.
#[inline(always)]
pub fn endpoint<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    (kind, transport): (Kind, &Transport<A>),
    side: Side,
    to: &Endpoint<A>,
) -> Result<(), DropReason> {
    let protocol = if kind == Kind::Error { Protocol::Icmp } else { transport.flow.protocol };
    let change = difference(ip.address(side).sum(), to.address.sum());
    if covers_addresses::<A>(protocol) {
        let checksum = ip.payload + offsets(protocol, side).1;
        adjust_in_place(ctx, checksum, 0, change, zero_means_none(protocol) | BPF_F_PSEUDO_HDR)?;
    }
    note_header_change::<A>(ctx, change);
    match kind {
        Kind::Error => quote(ctx, ip, transport, side.opposite(), to)?,
        _ => port(ctx, ip, &transport.flow, side, to.port)?,
    }
    replace_address(ctx, ip, side, &to.address)
}

#[inline(always)]
fn covers_addresses<A: Version>(protocol: Protocol) -> bool {
    A::IS_IPV6 || protocol != Protocol::Icmp
}

#[inline(always)]
fn zero_means_none(protocol: Protocol) -> u32 {
    if protocol == Protocol::Udp { BPF_F_MARK_MANGLED_0 } else { 0 }
}

/// Where the port and the checksum are in the transport header.
#[inline(always)]
fn offsets(protocol: Protocol, side: Side) -> (u32, u32) {
    match protocol {
        Protocol::Tcp => (side.pick(0, 2), 16),
        Protocol::Udp => (side.pick(0, 2), 6),
        Protocol::Icmp => (4, ICMP_CHECKSUM),
    }
}

/// The helper knows whether the checksum is whole, or still left to the device.
#[inline(always)]
fn port<A: Version>(ctx: &TcContext, ip: &Ip<A>, flow: &Flow, side: Side, to: u16) -> Result<(), DropReason> {
    let (port, checksum) = offsets(flow.protocol, side);
    let (old, new) = (flow.local_port.to_be(), to.to_be());
    let zero = if covers_addresses::<A>(flow.protocol) { zero_means_none(flow.protocol) } else { NEVER_ZERO };
    adjust_in_place(ctx, ip.payload + checksum, old.into(), new.into(), zero | 2)?;
    store(ctx, ip.payload + port, &new)
}

/// Changes the packet that an ICMP error quotes. The ICMP checksum absorbs every change, so a sum that
/// the device made stays right.
#[inline(always)]
fn quote<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    transport: &Transport<A>,
    side: Side,
    to: &Endpoint<A>,
) -> Result<(), DropReason> {
    let Transport { flow, quote, .. } = transport;
    let (port, checksum) = offsets(flow.protocol, side);
    let (old_port, new_port) = (flow.local_port.to_be(), to.port.to_be());
    let (old_address, new_address) = (quote.address(side).sum(), to.address.sum());

    // The quote may end before TCP's checksum.
    let mut old = 0u16;
    if quote.read_payload(ctx, checksum, &mut old) && (old != 0 || flow.protocol != Protocol::Udp) {
        let mut new = adjust(old, old_port.into(), new_port.into());
        if covers_addresses::<A>(flow.protocol) {
            new = adjust(new, old_address, new_address);
        }
        if new == 0 && flow.protocol == Protocol::Udp {
            new = 0xffff;
        }
        adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old.into(), new.into(), 2)?;
        store(ctx, quote.payload + checksum, &new)?;
    }
    adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old_port.into(), new_port.into(), 2)?;
    store(ctx, quote.payload + port, &new_port)?;
    // In IPv4, the quoted address and its header's checksum change by amounts that cancel out.
    if A::IS_IPV6 {
        adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old_address, new_address, 4)?;
    }
    replace_address(ctx, quote, side, &to.address)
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
