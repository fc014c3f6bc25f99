//! Doing to a packet what the stack did to an earlier one.

use core::hint::cold_path;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use aya_ebpf::helpers::{bpf_redirect, bpf_redirect_peer};
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, Shortcut};

use super::sample::{Headers, Macs, Sample};
use super::tcp::MAX_UNREPORTED_BYTES;
use crate::clock;
use crate::packet::{self, ETHERNET_LEN};
use crate::rewrite::{self, fold};
use crate::tag::Tag;
use crate::version::{Header, Version};

/// After this long, a packet that was sent through a veth has reached the pod. It is a tick at 100 Hz.
const DRAINED_NS: u64 = 10_000_000;

/// The TTL is that of a packet which the stack forwarded, so it does not expire here.
#[inline(always)]
pub fn applies<A: Version>(shortcut: &mut Shortcut<A>, sample: &Sample<A>, generation: u32) -> bool {
    shortcut.generation == generation
        && sample.size <= shortcut.largest.into()
        && sample.ttl == shortcut.ttl
        && sample.dscp() == shortcut.dscp
        && is_leased(shortcut)
}

/// Reading the clock takes three calls, and reading the tick none. So the clock is read once a tick.
#[inline(always)]
fn is_leased<A: Version>(shortcut: &mut Shortcut<A>) -> bool {
    let tick = clock::tick();
    if tick != shortcut.leased_tick {
        cold_path();
        let bytes = shortcut.acked.wrapping_add(shortcut.end).wrapping_sub(shortcut.first_progress);
        // A retransmission takes `bytes` below zero, and so ends the lease early too.
        if clock::nanoseconds() >= shortcut.expires_ns || bytes >= MAX_UNREPORTED_BYTES {
            return false;
        }
        shortcut.leased_tick = tick;
    }
    true
}

#[inline(always)]
pub fn forward<A: Version>(
    ctx: &TcContext,
    shortcut: &mut Shortcut<A>,
    sample: &Sample<A>,
) -> Result<i32, DropReason> {
    rewrite(ctx, shortcut, sample.is_tcp())?;
    let (ifindex, to_pod) = (shortcut.out.ifindex, shortcut.to_pod);
    let goes_straight_in = to_pod && (shortcut.queued_ns == 0 || has_drained(shortcut, sample));
    if !to_pod {
        let mut skb = packet::skb(ctx);
        (skb.priority, skb.queue_mapping) = (shortcut.priority.into(), 0);
        Tag::HIT.put_on(ctx);
    }
    // An LRU reuses an entry's memory at once. Had this CPU stalled, the packet could go another flow's way.
    if core::hint::black_box(&*shortcut).key_digest != sample.crossing.digest() {
        cold_path();
        return Err(DropReason::RewriteFailed);
    }
    // SAFETY: the helpers take no pointers.
    Ok(unsafe { if goes_straight_in { bpf_redirect_peer(ifindex, 0) } else { bpf_redirect(ifindex, 0) } }
        as i32)
}

/// Whether all that went through the veth has arrived: it is long ago, or the pod has acknowledged it.
/// If not, this packet goes the same way, or it would overtake them.
#[inline(always)]
fn has_drained<A: Version>(shortcut: &mut Shortcut<A>, sample: &Sample<A>) -> bool {
    cold_path();
    let now = clock::nanoseconds();
    // SAFETY: the entry's memory outlives this run.
    let answers = || unsafe { A::flows().get(shortcut.out.reversed()) };
    let has_drained = now > shortcut.queued_ns + DRAINED_NS
        || (sample.data_length != 0 && answers().is_some_and(|it| it.acked == sample.sequence));
    shortcut.queued_ns = if has_drained { 0 } else { now };
    has_drained
}

#[inline(always)]
fn rewrite<A: Version>(ctx: &TcContext, shortcut: &Shortcut<A>, is_tcp: bool) -> Result<(), DropReason> {
    let (Some(Headers { ip, head }), Some(macs)) =
        (packet::in_place::<Headers<A>>(ctx, ETHERNET_LEN), packet::in_place::<Macs>(ctx, 0))
    else {
        cold_path();
        return Err(DropReason::RewriteFailed);
    };
    // SAFETY: the two MACs are neighbours in the entry, at an even offset.
    *macs = unsafe { *core::ptr::from_ref(shortcut).byte_add(MACS_OFFSET).cast() };
    let Shortcut { out, address_change, port_change, .. } = shortcut;
    let header_change = ip.forward(&out.source, &out.destination, *address_change);
    (head.source_port, head.destination_port) = (out.source_port.to_be(), out.destination_port.to_be());
    rewrite::note_header_change::<A>(ctx, header_change);

    if *address_change | *port_change == 0 {
        return Ok(());
    }
    match is_tcp {
        true => mend_checksum(ctx, shortcut, A::USUAL_PAYLOAD + 16, 0),
        false => mend_checksum(ctx, shortcut, A::USUAL_PAYLOAD + 6, BPF_F_MARK_MANGLED_0),
    }
}

/// Only the helper knows whether a checksum is whole, or covers just the addresses until a device finishes it.
/// But what it does for the addresses shows which, and that saves calling it again for the ports.
#[inline(always)]
fn mend_checksum<A: Version>(
    ctx: &TcContext,
    shortcut: &Shortcut<A>,
    offset: u32,
    flags: u32,
) -> Result<(), DropReason> {
    let (addresses, ports) = (u32::from(shortcut.address_change), u32::from(shortcut.port_change));
    if addresses == 0 {
        return rewrite::adjust_in_place(ctx, offset, 0, ports, flags);
    }
    let checksum = || packet::in_place::<u16>(ctx, offset).ok_or(DropReason::RewriteFailed);
    let before = *checksum()?;
    rewrite::adjust_in_place(ctx, offset, 0, addresses, flags | BPF_F_PSEUDO_HDR)?;
    let after = checksum()?;
    // A whole one falls by the change, a partial one rises by it, and UDP's "none" stays. The two forms of zero
    // could pass for each other, so there the helper decides.
    if *after == 0 || *after == 0xffff {
        cold_path();
        return rewrite::adjust_in_place(ctx, offset, 0, ports, flags);
    }
    if *after != fold(u32::from(before) + addresses) {
        let whole = !fold(u32::from(!*after) + ports);
        *after = if whole == 0 && flags == BPF_F_MARK_MANGLED_0 { 0xffff } else { whole };
    }
    Ok(())
}

/// The same in both families, since the addresses come last.
const MACS_OFFSET: usize = core::mem::offset_of!(Shortcut, destination_mac);
const _: () =
    assert!(MACS_OFFSET.is_multiple_of(2) && MACS_OFFSET + 6 == core::mem::offset_of!(Shortcut, source_mac));
