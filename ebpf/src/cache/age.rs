//! Decides whether a flow is old enough to cache. Conntrack must see every packet of a short flow.

use eniac_common::{CacheCount, CacheState, End, MIN_CACHED_TCP_AGE_MS, Now};

use super::forwarded::ForwardedPacket;
use crate::version::Version;

/// The age from which a UDP flow may be cached. Conntrack gives a UDP flow its long timeout only when it sees a packet
/// after 2 s: see `nf_conntrack_udp_packet()` in net/netfilter/nf_conntrack_proto_udp.c.
const MIN_UDP_AGE_MS: u32 = 3000;
/// After this much idle time, a UDP flow's age starts again. That is well before conntrack would expire the flow and
/// create a new entry for it.
const UDP_IDLE_TIMEOUT_SECONDS: u32 = 10;

/// Counts a packet that took the stack path. Returns the reason not to learn from it, if there is one.
#[inline(always)]
pub fn track<A: Version>(cache: &mut CacheState, forwarded: &ForwardedPacket<A>) -> Option<CacheCount> {
    let is_tcp = forwarded.incoming.is_tcp();
    let Now { seconds, milliseconds } = forwarded.now;
    let was_idle = !is_tcp && seconds > cache.last_packet + UDP_IDLE_TIMEOUT_SECONDS;
    if cache.last_packet == 0 || was_idle || cache.far_end != forwarded.far_end {
        cache.far_end = forwarded.far_end;
        cache.since_ms = milliseconds;
        cache.local_spoke = false;
        cache.remote_spoke = false;
    }
    cache.packets = if cache.last_packet == seconds { cache.packets.saturating_add(1) } else { 1 };
    cache.last_packet = seconds;
    if !forwarded.incoming.is_data_or_ack() {
        return Some(CacheCount::OpeningOrClosing);
    }

    let has_sent =
        if forwarded.sender == End::Local { &mut cache.local_spoke } else { &mut cache.remote_spoke };
    if !core::mem::replace(has_sent, true) && !is_tcp {
        // Conntrack extends the timeout only on a packet that follows a reply, so the age starts again.
        if milliseconds.wrapping_sub(cache.since_ms) >= MIN_UDP_AGE_MS {
            forwarded.remove_both_entries();
        }
        cache.since_ms = milliseconds;
    }
    // UDP may be one-way. One-way TCP would mean that the programs do not see the other direction.
    let age = milliseconds.wrapping_sub(cache.since_ms);
    let is_old_enough = if is_tcp {
        age >= MIN_CACHED_TCP_AGE_MS && cache.local_spoke && cache.remote_spoke
    } else {
        age >= MIN_UDP_AGE_MS
    };
    (!is_old_enough).then_some(CacheCount::YoungFlow)
}
