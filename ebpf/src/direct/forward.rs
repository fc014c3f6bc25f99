//! Forwards a packet by the record of its direct flow, with the same rewrite as a cache hit.

use core::hint::cold_path;

use aya_ebpf::programs::TcContext;
use eniac_common::{
    CACHE_LIFETIME_SECONDS, CacheControl, CacheCount, CacheMode, CacheStage, Connection, DropReason, End,
    Flow, FlowAction, FlowPath, LinkKind, NextHop, Now, Owner, PacketPath, SECOND_NS, Segment, State,
};

use super::outcome::{MAY_OPEN, NEEDS_RECHECK, NOT_DIRECT, UNUSUAL};
use super::working_data::DirectScratch;
use super::{gateway, record};
use crate::cache::entries::{address_change, port_change, priority_of};
use crate::cache::packet_info::{self, PacketInfo, Parsed};
use crate::cache::record::copy_sequence_numbers;
use crate::cache::{hit, table};
use crate::packet_scratch::direct as scratch;
use crate::redirect::redirect_to_neighbour;
use crate::tag::Tag;
use crate::verdict::Verdict;
use crate::version::Version;
use crate::{accounting, clock, connections, maps, packet, policy};

/// A flow gets cache entries once it has sent this many packets within one second. A short connection has fewer, and
/// would not regain the cost of writing the entries.
const MIN_PACKETS_TO_CACHE: u8 = 16;

/// `is_checked` says that the record has just been opened or rechecked.
#[inline(always)]
pub fn forward<A: Version>(ctx: &TcContext, from: LinkKind, is_checked: bool) -> Verdict {
    // SAFETY: nothing that this function calls borrows this part of the scratch memory.
    let scratch = unsafe { scratch::<A>() }?;
    let Some(control) = maps::cache_control().filter(|_| packet_info::is_routable::<A>(ctx)) else {
        return Ok(NOT_DIRECT);
    };
    // The generation is read before the verdict is checked, so that a change of policy invalidates a new cache entry.
    scratch.action.generation = core::hint::black_box(control.generation);
    packet_info::pull_headers::<A>(ctx);
    scratch.info = PacketInfo::empty();
    if scratch.info.read(ctx) != Parsed::Plain {
        return Ok(UNUSUAL);
    }
    let incoming = scratch.info.key();
    scratch.flow =
        if from == LinkKind::Pod { incoming.as_sender_sees_it() } else { incoming.as_receiver_sees_it() };
    scratch.segment = scratch.info.segment();
    let is_syn = scratch.segment.is_bare_syn();
    let now = clock::now();
    // SAFETY: this is the only record that the function borrows.
    let Some((sender, record)) =
        (unsafe { record::find(from, &scratch.flow, &mut scratch.key, now.seconds) })
    else {
        return Ok(if is_syn || !scratch.info.is_tcp() { MAY_OPEN } else { NOT_DIRECT });
    };
    scratch.sender = sender;
    let is_direct = record::is_direct_from(record, sender, from, incoming.ifindex);
    if is_syn && (is_direct || !record.is_direct()) && is_replaced(record, sender, from, &scratch.segment) {
        let removed = connections::remove_for_reuse(Owner::Pod, &scratch.key, record);
        return Ok(if removed.is_ok() { MAY_OPEN } else { NOT_DIRECT });
    }
    if !is_direct {
        return Ok(NOT_DIRECT);
    }
    if !is_checked
        && (record.cache.last_packet != now.seconds
            || record.direct.generation != scratch.action.generation as u8
            || !policy::direct::is_allowed(record))
    {
        return Ok(NEEDS_RECHECK);
    }
    if record.direct.path != FlowPath::Direct
        || scratch.info.ttl <= 1
        || scratch.info.size > record.direct.hop_to(sender.other()).mtu.into()
        || (is_syn && sender != record.opener)
    {
        return Ok(UNUSUAL);
    }
    if is_answered_by_other_connection(record, &scratch.key, sender, &scratch.segment) {
        connections::leave_direct_path(&scratch.key, record);
        return Ok(NOT_DIRECT);
    }
    fill_action(scratch, record);
    track(scratch, record, now);
    maps::count_cache(CacheCount::Direct);
    send(ctx, scratch, record, control, now.seconds)
}

/// Whether a SYN opens a new connection, and not the one of `record`.
#[inline(always)]
fn is_replaced(record: &Connection, sender: End, from: LinkKind, syn: &Segment) -> bool {
    // The open record of a flow on the stack path may be another connection's, which netfilter has translated.
    record.is_closed()
        || (record.is_direct() && from == LinkKind::Pod && !record.is_part_of_handshake(sender, syn))
}

/// Whether a server has answered a pod's SYN as part of an earlier connection. That may be a connection to a Service
/// that conntrack translates to the same ports, and whose replies this record must not take.
#[inline(always)]
fn is_answered_by_other_connection(record: &Connection, key: &Flow, sender: End, segment: &Segment) -> bool {
    let server = if sender == End::Local { &record.local } else { &record.remote };
    record.state == State::Opening
        && sender != record.opener
        && !server.seen
        && segment.is_plain_ack()
        && (record.direct.is_between_pods() || (record.opener == End::Local && !record.is_translated(key)))
}

/// Describes how the packet leaves, as a cache entry would.
#[inline(always)]
fn fill_action<A: Version>(scratch: &mut DirectScratch<A>, record: &Connection) {
    let DirectScratch { key, routed: sent, action, info, sender, .. } = scratch;
    let receiver = sender.other();
    if record.direct.client() == Some(receiver) {
        *sent = record.direct.dialled_flow(key);
        set_ends(action, sent, End::Remote);
    } else if receiver == End::Local {
        *sent = record.inside_flow(key);
        set_ends(action, sent, End::Remote);
    } else {
        set_ends(action, key, End::Local);
    }
    let hop = record.direct.hop_to(receiver);
    action.out.ifindex = hop.ifindex;
    action.out.protocol = key.protocol;
    action.key_digest = info.key().digest();
    action.address_change = address_change(info.key(), &action.out);
    action.port_change = port_change(info.key(), &action.out);
    action.to_pod = hop.next == NextHop::Pod;
    action.queued_ns = 0;
    action.destination_class = record.direct.to_remote.destination_class;
    action.is_logged = accounting::is_logging();
    action.largest = hop.mtu;
    action.priority = if A::IS_IPV6 { 0 } else { priority_of(info.tos) as u8 };
    action.set_macs(&hop.macs);
}

#[inline(always)]
fn set_ends<A: Version>(FlowAction { out, .. }: &mut FlowAction<A>, flow: &Flow, source: End) {
    let local = (A::from_address(&flow.local), flow.local_port);
    let remote = (A::from_address(&flow.remote), flow.remote_port);
    if source == End::Local {
        ((out.source, out.source_port), (out.destination, out.destination_port)) = (local, remote);
    } else {
        ((out.source, out.source_port), (out.destination, out.destination_port)) = (remote, local);
    }
}

#[inline(always)]
fn track<A: Version>(scratch: &mut DirectScratch<A>, record: &mut Connection, now: Now) {
    let DirectScratch { key, action, reply_key, info, segment, sender, .. } = scratch;
    record.cache.packets = record.cache.packets.saturating_add(1);
    if *sender != record.opener {
        record.direct.unanswered_seconds = 0;
    }
    if record.cache.stage != CacheStage::Allowed {
        return connections::track(record, key.protocol, *sender, segment);
    }
    // The connection has had cache entries, which alone have its latest sequence numbers.
    cold_path();
    *reply_key = action.out.reversed();
    if segment.has(Segment::FIN | Segment::RST) && !record.is_closed() {
        copy_sequence_numbers(record, *sender, info.key(), reply_key);
    }
    connections::track(record, key.protocol, *sender, segment);
    if segment.has(Segment::RST) && record.cache.cached_until != 0 && !record.is_closed() {
        record.note_possible_reset(segment, now);
    }
    if record.state != State::Established || segment.window == 0 {
        table::remove(info.key());
        table::remove(reply_key);
    }
}

#[inline(always)]
fn send<A: Version>(
    ctx: &TcContext,
    scratch: &mut DirectScratch<A>,
    record: &mut Connection,
    control: &CacheControl,
    seconds: u32,
) -> Verdict {
    let DirectScratch { action, info, sender, .. } = scratch;
    let next = record.direct.hop_to(sender.other()).next;
    let has_macs = next != NextHop::Gateway || gateway::copy_macs(action, seconds);
    // A flow whose entry has just expired is still busy.
    let is_busy = record.cache.packets >= MIN_PACKETS_TO_CACHE || seconds <= record.cache.cached_until + 1;
    if has_macs && is_busy && control.mode == CacheMode::On {
        let now_ns = clock::nanoseconds();
        action.expires_ns =
            control.attended_until_ns.min(now_ns + u64::from(CACHE_LIFETIME_SECONDS) * SECOND_NS);
        if now_ns < action.expires_ns {
            cache(action, info, record, *sender, seconds);
        }
    }
    if has_macs && next != NextHop::Neighbour {
        return hit::forward(ctx, action, info, PacketPath::Direct);
    }
    accounting::fast_path::count(ctx, action, false, PacketPath::Direct);
    // The kernel sets the MACs, and so also checks that the neighbour is still there.
    hit::rewrite(ctx, action, info.is_tcp())?;
    packet::skb(ctx).set_priority(action.priority.into());
    packet::skb(ctx).clear_queue_mapping();
    let out = &action.out;
    if next == NextHop::Neighbour {
        return Ok(redirect_to_neighbour(ctx, out.ifindex, &out.destination, Tag::HIT));
    }
    let eni = maps::eni(out.ifindex).ok_or(DropReason::EniDown)?;
    Ok(redirect_to_neighbour(ctx, out.ifindex, &A::gateway(eni), Tag::VIA_GATEWAY))
}

/// Writes the cache entry of the packet's direction, unless the record must see the connection's next segments.
#[inline(never)]
fn cache<A: Version>(
    action: &mut FlowAction<A>,
    info: &PacketInfo<A>,
    record: &mut Connection,
    sender: End,
    seconds: u32,
) {
    let is_steady = |record: &Connection| !info.is_tcp() || record.state == State::Established;
    if !info.is_data_or_ack() || !is_steady(record) || (info.is_tcp() && info.window == 0) {
        return;
    }
    action.leased_tick = 0;
    action.acked = info.acknowledgement;
    action.end = info.end();
    action.first_progress = info.acknowledgement.wrapping_add(info.end());
    action.dscp = info.dscp();
    action.ttl = info.ttl;
    if info.is_tcp() {
        record.cache.stage = CacheStage::Allowed;
    }
    if !table::insert(info.key(), action) {
        return;
    }
    // A FIN or RST on another CPU may have tried to remove this entry just before it was inserted.
    if is_steady(core::hint::black_box(&*record)) {
        record.mark_cached(sender, seconds);
    } else {
        table::remove(info.key());
    }
}
