//! Changing the local end of a packet, with every checksum that covers it.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, Flow, Protocol};

use crate::packet::{Ip, Kind, Side, Transport};

const IP_CHECKSUM: u32 = 10;
const ICMP_CHECKSUM: u32 = 2;

#[repr(align(4))]
#[derive(Clone, Copy)]
pub struct Endpoint {
    pub address: [u8; 4],
    pub port: u16,
}

impl Endpoint {
    #[inline(always)]
    pub fn local_of(flow: &Flow) -> Self {
        Self { address: flow.local.ipv4, port: flow.local_port }
    }

    #[inline(always)]
    pub fn is_local_of(self, flow: &Flow) -> bool {
        self.address == flow.local.ipv4 && self.port == flow.local_port
    }
}

/// Changes the address in the IP header alone.
#[inline(always)]
pub fn address(ctx: &TcContext, ip: &Ip, side: Side, to: [u8; 4]) -> Result<(), DropReason> {
    let (old, new) = (u32::from_ne_bytes(ip.address(side)), u32::from_ne_bytes(to));
    check(ctx.l3_csum_replace((ip.header + IP_CHECKSUM) as usize, old.into(), new.into(), 4))?;
    store(ctx, ip.header + side.pick(12, 16), &new)
}

/// Changes address and port.
#[inline(always)]
pub fn endpoint(
    ctx: &TcContext,
    ip: &Ip,
    (kind, transport): (Kind, &Transport),
    side: Side,
    to: Endpoint,
) -> Result<(), DropReason> {
    match kind {
        Kind::Error => quote(ctx, ip, transport, side.opposite(), to)?,
        _ => header(ctx, ip, &transport.flow, side, to)?,
    }
    address(ctx, ip, side, to.address)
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
fn header(ctx: &TcContext, ip: &Ip, flow: &Flow, side: Side, to: Endpoint) -> Result<(), DropReason> {
    let (port, checksum) = offsets(flow.protocol, side);
    let zero_means_none = if flow.protocol == Protocol::Udp { BPF_F_MARK_MANGLED_0 } else { 0 };
    if flow.protocol != Protocol::Icmp {
        let (old, new) = (u32::from_ne_bytes(flow.local.ipv4), u32::from_ne_bytes(to.address));
        adjust_in_place(ctx, ip.payload + checksum, old, new, zero_means_none | BPF_F_PSEUDO_HDR | 4)?;
    }
    let (old, new) = (flow.local_port.to_be(), to.port.to_be());
    adjust_in_place(ctx, ip.payload + checksum, old.into(), new.into(), zero_means_none | 2)?;
    store(ctx, ip.payload + port, &new)
}

/// Changes the packet that an ICMP error quotes. The ICMP checksum absorbs every change, so a sum that
/// the device made stays right.
#[inline(always)]
fn quote(
    ctx: &TcContext,
    ip: &Ip,
    transport: &Transport,
    side: Side,
    to: Endpoint,
) -> Result<(), DropReason> {
    let Transport { flow, quote, .. } = transport;
    let (port, checksum) = offsets(flow.protocol, side);
    let (old_port, new_port) = (flow.local_port.to_be(), to.port.to_be());

    // The quote may end before TCP's checksum.
    let mut old = 0u16;
    if quote.read_payload(ctx, checksum, &mut old) && (old != 0 || flow.protocol != Protocol::Udp) {
        let mut new = adjust(old, old_port.into(), new_port.into());
        if flow.protocol != Protocol::Icmp {
            new = adjust(new, u32::from_ne_bytes(flow.local.ipv4), u32::from_ne_bytes(to.address));
        }
        if new == 0 && flow.protocol == Protocol::Udp {
            new = 0xffff;
        }
        adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old.into(), new.into(), 2)?;
        store(ctx, quote.payload + checksum, &new)?;
    }
    adjust_in_place(ctx, ip.payload + ICMP_CHECKSUM, old_port.into(), new_port.into(), 2)?;
    store(ctx, quote.payload + port, &new_port)?;
    // The quoted address and its header's checksum change by amounts that cancel out.
    address(ctx, quote, side, to.address)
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
    check(ctx.l4_csum_replace(checksum as usize, old.into(), new.into(), flags.into()))
}

#[inline(always)]
pub fn store<T>(ctx: &TcContext, offset: u32, value: &T) -> Result<(), DropReason> {
    check(ctx.store(offset as usize, value, 0))
}

#[inline(always)]
fn check<E>(result: Result<(), E>) -> Result<(), DropReason> {
    result.map_err(|_| DropReason::RewriteFailed)
}
