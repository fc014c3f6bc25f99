//! A cache hit: rewrites and redirects a packet as the network stack did an earlier packet of its flow.

use core::hint::cold_path;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use aya_ebpf::helpers::{bpf_redirect, bpf_redirect_peer};
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, FlowAction, PacketPath};

use super::packet_info::{Headers, Macs, PacketInfo};
use super::table;
use super::tcp::MAX_UNREPORTED_BYTES;
use crate::ethernet::ETHERNET_LEN;
use crate::rewrite::{self, fold};
use crate::tag::Tag;
use crate::version::{Header, Version};
use crate::{accounting, checksum_state, clock, packet};

/// Whether the entry is valid for this packet. The TTL must equal that of a packet which the network stack forwarded,
/// so it cannot reach zero here.
#[inline(always)]
pub fn applies<A: Version>(action: &mut FlowAction<A>, info: &PacketInfo<A>, generation: u32) -> bool {
    action.generation == generation
        && info.size <= action.largest.into()
        && info.ttl == action.ttl
        && info.dscp() == action.dscp
        && is_unexpired(action)
}

/// Whether the entry has neither expired nor carried `MAX_UNREPORTED_BYTES` since it was learned. Reading the clock
/// takes three function calls in the kernel, and reading the tick count (jiffies) takes none. So the expiry is checked
/// only once per tick.
#[inline(always)]
fn is_unexpired<A: Version>(action: &mut FlowAction<A>) -> bool {
    let tick = clock::tick();
    if tick != action.leased_tick {
        cold_path();
        let bytes = action.acked.wrapping_add(action.end).wrapping_sub(action.first_progress);
        // A retransmission makes `bytes` wrap below zero, and so also expires the entry early.
        if clock::nanoseconds() >= action.expires_ns || bytes >= MAX_UNREPORTED_BYTES {
            return false;
        }
        action.is_logged = accounting::is_logging();
        action.leased_tick = tick;
    }
    true
}

/// Rewrites the packet, and redirects it to the entry's outgoing link.
#[inline(always)]
pub fn forward<A: Version>(
    ctx: &TcContext,
    action: &mut FlowAction<A>,
    info: &PacketInfo<A>,
    path: PacketPath,
) -> Result<i32, DropReason> {
    let to_pod = action.to_pod;
    let skips_veth = to_pod && (action.queued_ns == 0 || has_drained(action, info));
    if !to_pod {
        let skb = packet::skb(ctx);
        skb.set_priority(action.priority.into());
        skb.clear_queue_mapping();
        Tag::HIT.put_on(ctx);
    } else if !skips_veth {
        // The packet from which the entry was learned has passed these checks of `to_pod`.
        Tag::PASSED_GROUPS.with_policy().put_on(ctx);
    }
    accounting::fast_path::count(ctx, action, skips_veth, path);
    rewrite(ctx, action, info.is_tcp())?;
    let ifindex = action.out.ifindex;
    // An LRU map reuses an evicted entry's memory at once. If this CPU was stalled, the entry may now belong to another
    // flow, and the packet would be sent to that flow's destination.
    if core::hint::black_box(&*action).key_digest != info.key().digest() {
        cold_path();
        return Err(DropReason::RewriteFailed);
    }
    // SAFETY: the helpers take no pointers.
    Ok(unsafe { if skips_veth { bpf_redirect_peer(ifindex, 0) } else { bpf_redirect(ifindex, 0) } } as i32)
}

/// Whether the pod has acknowledged all data that was sent through the veth. If not, this packet must go through the
/// veth too. `bpf_redirect_peer`, which delivers straight into the pod's namespace, would let it overtake that data.
///
/// A pause in the flow proves nothing, because a busy CPU can leave packets in its backlog for any length of time. So
/// this is never true for UDP.
#[inline(always)]
fn has_drained<A: Version>(action: &mut FlowAction<A>, info: &PacketInfo<A>) -> bool {
    cold_path();
    let has_drained = info.is_tcp()
        && info.data_length != 0
        && table::find(&action.out.reversed()).is_some_and(|reply| reply.acked == info.sequence);
    if has_drained {
        action.queued_ns = 0;
    }
    has_drained
}

/// Gives the packet the entry's MACs, addresses and ports, decrements its TTL, and updates its checksums.
#[inline(always)]
pub fn rewrite<A: Version>(ctx: &TcContext, action: &FlowAction<A>, is_tcp: bool) -> Result<(), DropReason> {
    // SAFETY: the two ranges do not overlap, and neither reference is used once the checksum is being updated.
    let (Some(Headers { ip, head }), Some(macs)) = (unsafe {
        (packet::in_place_mut::<Headers<A>>(ctx, ETHERNET_LEN), packet::in_place_mut::<Macs>(ctx, 0))
    }) else {
        cold_path();
        return Err(DropReason::RewriteFailed);
    };
    // SAFETY: the two MACs are adjacent in the entry and are aligned, as asserted at `MACS_OFFSET`.
    *macs = unsafe { *core::ptr::from_ref(action).byte_add(MACS_OFFSET).cast() };
    let FlowAction { out, address_change, port_change, .. } = action;
    let header_change = ip.forward(&out.source, &out.destination, *address_change);
    (head.source_port, head.destination_port) = (out.source_port.to_be(), out.destination_port.to_be());
    rewrite::update_device_sum_for_header::<A>(ctx, header_change);

    if *address_change | *port_change == 0 {
        return Ok(());
    }
    // The checksum is at offset 16 of a TCP header, and at offset 6 of a UDP header.
    if is_tcp {
        update_checksum(ctx, action, A::USUAL_PAYLOAD + 16, 0)
    } else {
        update_checksum(ctx, action, A::USUAL_PAYLOAD + 6, BPF_F_MARK_MANGLED_0)
    }
}

/// Updates the TCP or UDP checksum for the new addresses and ports.
///
/// A checksum is either complete, or partial: it covers only the pseudo-header until a device finishes it. A pod's own
/// packets have partial checksums. For any packet that is not known to have one, the helper `bpf_l4_csum_replace()`
/// decides (`inet_proto_csum_replace_by_diff()` in net/core/utils.c). Its result for the addresses reveals the kind,
/// which saves a second call for the ports.
#[inline(always)]
fn update_checksum<A: Version>(
    ctx: &TcContext,
    action: &FlowAction<A>,
    offset: u32,
    flags: u32,
) -> Result<(), DropReason> {
    let addresses = u32::from(action.address_change);
    let ports = u32::from(action.port_change);
    // SAFETY: each borrow ends before the next begins, and nothing else borrows the packet here.
    let checksum = || unsafe { packet::in_place_mut::<u16>(ctx, offset) }.ok_or(DropReason::RewriteFailed);
    if checksum_state::is_partial(ctx) {
        let partial = checksum()?;
        // A tunnel's UDP header may have no checksum, while that of the packet inside it is partial.
        if *partial != 0 || flags != BPF_F_MARK_MANGLED_0 {
            *partial = fold(u32::from(*partial) + addresses);
        }
        return Ok(());
    }
    cold_path();
    if addresses == 0 {
        return rewrite::adjust_in_place(ctx, offset, 0, ports, flags);
    }
    let before = *checksum()?;
    rewrite::adjust_in_place(ctx, offset, 0, addresses, flags | BPF_F_PSEUDO_HDR)?;
    let after = checksum()?;
    // A complete checksum falls by the change, a partial checksum rises by it, and UDP's "no checksum" stays zero.
    // Ones' complement has two forms of zero, which make that test ambiguous, so for them the helper is called again.
    if *after == 0 || *after == 0xffff {
        cold_path();
        return rewrite::adjust_in_place(ctx, offset, 0, ports, flags);
    }
    if *after != fold(u32::from(before) + addresses) {
        let complete = !fold(u32::from(!*after) + ports);
        *after = if complete == 0 && flags == BPF_F_MARK_MANGLED_0 { 0xffff } else { complete };
    }
    Ok(())
}

/// The offset of the MACs in an entry. It is the same for both families, because the addresses come last.
const MACS_OFFSET: usize = core::mem::offset_of!(FlowAction, destination_mac);
const _: () = assert!(
    MACS_OFFSET.is_multiple_of(4) && MACS_OFFSET + 6 == core::mem::offset_of!(FlowAction, source_mac)
);
