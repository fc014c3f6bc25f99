//! Learns a cache entry, by comparing a packet that is leaving with its ingress snapshot: the headers with which the
//! packet came in.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{
    CACHE_LIFETIME_SECONDS, CacheCount, Connection, DestinationClass, DropReason, End, Flow, FlowAction,
    FlowKey, LinkKind, Now, Owner, SECOND_NS, State,
};

use super::entries::{address_change, port_change, priority_of};
use super::forwarded::{ForwardedPacket, LearnScratch};
use super::packet_info::{PacketInfo, Parsed};
use super::table;
use super::{age, record, route, tcp};
use crate::version::Version;
use crate::{accounting, clock, maps, packet, packet_scratch};

/// No link of a node has a smaller MTU, so a packet of this size fits every route.
const MIN_MTU: u16 = 576;
const DNS_PORT: u16 = 53;

/// Updates the flow's connection record, and learns a cache entry if the flow qualifies. Returns the counter that says
/// what happened. `to` is the kind of the outgoing link, and `serial` is the number of the packet's snapshot.
#[inline(always)]
pub fn learn_from_packet<A: Version>(
    ctx: &TcContext,
    to: LinkKind,
    serial: u8,
) -> Result<CacheCount, DropReason> {
    // SAFETY: only this function borrows this part of the scratch memory.
    let Some(LearnScratch { out: outgoing, answers: reply_key, segment, key, shortcut: action }) =
        (unsafe { packet_scratch::learning::<A>() })
    else {
        return Ok(CacheCount::OtherPacket);
    };
    *outgoing = PacketInfo::empty();
    if !packet::is_untagged::<A>(ctx) || outgoing.read(ctx) != Parsed::Plain {
        return Ok(CacheCount::OtherPacket);
    }
    // SAFETY: nothing else that this function calls borrows the snapshots.
    let snapshot =
        unsafe { packet_scratch::snapshots::<A>() }.and_then(|ring| ring.find(ctx, outgoing, serial));
    let (Some(snapshot), Some(control)) = (snapshot, maps::cache_control()) else {
        return Ok(CacheCount::OtherPacket);
    };
    if core::mem::replace(&mut snapshot.is_spent, true) {
        // Netfilter has duplicated the packet, and a cache entry can send a packet to only one place.
        table::remove(snapshot.sample.key());
        return Ok(CacheCount::OtherPacket);
    }
    let incoming = &snapshot.sample;
    let from = snapshot.from;
    if is_dns(incoming.key()) || is_dns(outgoing.key()) {
        return Ok(CacheCount::Dns);
    }
    let (sender, is_keyed_by_incoming) = match (from, to) {
        (LinkKind::Eni, LinkKind::Eni) => return Ok(CacheCount::NoPod),
        (LinkKind::Eni, LinkKind::Pod) => (End::Remote, true),
        (LinkKind::Pod, LinkKind::Eni) => (End::Local, false),
        (LinkKind::Pod, LinkKind::Pod) => {
            let is_from_lower = sort_key(incoming.key().source, incoming.key().source_port)
                < sort_key(outgoing.key().destination, outgoing.key().destination_port);
            (if is_from_lower { End::Local } else { End::Remote }, is_from_lower)
        }
    };
    let (keyed, other_link) = if is_keyed_by_incoming {
        (incoming.key(), outgoing.key())
    } else {
        (outgoing.key(), incoming.key())
    };
    fill_record_key(keyed, sender, key);
    let reversed = outgoing.key().reversed();
    let incoming_segment = incoming.segment();
    *reply_key = reversed;
    *segment = incoming_segment;
    let now_ns = clock::nanoseconds();
    let now = Now::from_nanoseconds(now_ns);
    let far_end = symmetric_hash(other_link);
    let forwarded = ForwardedPacket {
        incoming,
        outgoing,
        reply_key,
        segment,
        key,
        control,
        now_ns,
        now,
        far_end,
        from,
        to,
        sender,
    };

    // SAFETY: nothing below looks up a connection record.
    let Some((owner, record)) = unsafe { record::find_and_update(&forwarded) }? else {
        return Ok(if !forwarded.may_learn() {
            CacheCount::Paused
        } else if incoming.is_data_or_ack() {
            CacheCount::TableFull
        } else {
            CacheCount::OpeningOrClosing
        });
    };
    let tcp_reason = if incoming.is_tcp() { tcp::track(owner, record, &forwarded) } else { None };
    Ok(match age::track(&mut record.cache, &forwarded).or(tcp_reason) {
        Some(reason) => reason,
        None => {
            action.generation = snapshot.generation;
            learn(ctx.skb.skb, &forwarded, owner, record, action)
        }
    })
}

#[inline(always)]
fn is_dns<A>(flow_key: &FlowKey<A>) -> bool {
    flow_key.source_port == DNS_PORT || flow_key.destination_port == DNS_PORT
}

#[inline(never)]
fn fill_record_key<A: Version>(flow_key: &FlowKey<A>, sender: End, flow: &mut Flow) {
    *flow = if sender == End::Local { flow_key.as_sender_sees_it() } else { flow_key.as_receiver_sees_it() };
}

/// Returns a number that orders the two ends of a flow.
#[inline(always)]
fn sort_key<A: Version>(address: A, port: u16) -> u64 {
    u64::from(u32::from_be(address.sum())) << 16 | u64::from(port)
}

/// Returns a hash that is the same for both directions of a flow. If it differs from the record's `far_end`, netfilter
/// has paired the flow with another peer than before, and nothing is learned from the packet.
#[inline(always)]
fn symmetric_hash<A: Version>(flow_key: &FlowKey<A>) -> u32 {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |address: A, port| {
        let product = sort_key(address, port).wrapping_mul(GOLDEN_RATIO);
        (product >> 32) as u32 ^ product as u32
    };
    mix(flow_key.source, flow_key.source_port)
        .wrapping_add(mix(flow_key.destination, flow_key.destination_port))
}

/// Writes the cache entry, unless the network stack did something that a hit cannot repeat. `action` is scratch memory
/// in which the caller has set `generation`.
#[inline(never)]
fn learn<A: Version>(
    skb: *mut __sk_buff,
    forwarded: &ForwardedPacket<A>,
    owner: Owner,
    record: &mut Connection,
    action: &mut FlowAction<A>,
) -> CacheCount {
    let ctx = &TcContext::new(skb);
    let incoming = forwarded.incoming;
    let outgoing = forwarded.outgoing;
    let skb = packet::skb(ctx);
    if !forwarded.may_learn() {
        return CacheCount::Paused;
    }
    if !forwarded.are_links_cacheable() {
        return CacheCount::LinkExcluded;
    }
    let priority = skb.priority();
    if u32::from(outgoing.ttl) + 1 != u32::from(incoming.ttl)
        || outgoing.tos != incoming.tos
        || outgoing.acknowledgement != incoming.acknowledgement
        || outgoing.size != incoming.size
        || skb.mark() != 0
        || (priority != 0 && priority != priority_of(outgoing.tos))
    {
        return CacheCount::Mangled;
    }
    if !route::matches_outgoing_link(ctx, forwarded) {
        return CacheCount::OtherPacket;
    }
    let Some(&[destination_mac, source_mac]) = packet::in_place::<[[u8; 6]; 2]>(ctx, 0) else {
        return CacheCount::OtherPacket;
    };
    if incoming.is_tcp()
        && let Some(reason) = tcp::require_conntrack(owner, forwarded.key, record)
    {
        return reason;
    }

    let destination_class = classify(forwarded);
    let before = incoming.key();
    let after = outgoing.key();
    let expires_ns = forwarded
        .control
        .attended_until_ns
        .min(forwarded.now_ns + u64::from(CACHE_LIFETIME_SECONDS) * SECOND_NS);
    // The packets that a driver passes up in one batch are learned from within one kernel tick, and so give the same
    // expiry. The largest packet size is carried over only from such an entry.
    let same_batch = table::find(before).filter(|earlier| earlier.expires_ns == expires_ns);
    let known_to_fit = same_batch.map_or(MIN_MTU, |earlier| earlier.largest);
    *action = FlowAction {
        key_digest: before.digest(),
        expires_ns,
        leased_tick: 0,
        queued_ns: forwarded.now_ns,
        generation: action.generation,
        acked: incoming.acknowledgement,
        end: incoming.end(),
        first_progress: incoming.acknowledgement.wrapping_add(incoming.end()),
        // An MTU can be set in several places, so only a forwarded packet proves which size fits the route. A larger
        // packet is a miss.
        largest: known_to_fit.max(incoming.size.min(u16::MAX.into()) as u16),
        dscp: incoming.dscp(),
        ttl: incoming.ttl,
        priority: priority as u8,
        to_pod: forwarded.to == LinkKind::Pod,
        address_change: address_change(before, after),
        port_change: port_change(before, after),
        destination_class,
        is_logged: false,
        destination_mac,
        source_mac,
        out: *after,
    };
    if !table::insert(before, action) {
        return CacheCount::TableFull;
    }
    // A FIN or RST on another CPU may have tried to remove this entry just before it was inserted.
    if incoming.is_tcp() && core::hint::black_box(&*record).state != State::Established {
        table::remove(before);
        return CacheCount::OpeningOrClosing;
    }
    record.mark_cached(forwarded.sender, forwarded.now.seconds);
    CacheCount::Learned
}

#[inline(always)]
fn classify<A: Version>(forwarded: &ForwardedPacket<A>) -> DestinationClass {
    if forwarded.is_between_pods() {
        DestinationClass::SameNode
    } else {
        accounting::classify(&forwarded.key.remote)
    }
}
