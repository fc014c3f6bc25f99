//! Which flows are old enough to cache. Conntrack must see all of a short one.

use eniac_common::{CacheCount, CacheState, End, Now};

use super::learn::Transit;
use crate::version::Version;

/// Most connections end sooner, and their conntrack entries are then never touched.
const TCP_AGE_MS: u32 = 1000;
/// Conntrack gives an exchange its long timeout only for a packet that comes after 2 s.
const UDP_AGE_MS: u32 = 3000;
/// Well before conntrack would forget the flow, and begin it again.
const UDP_IDLE_SECONDS: u32 = 10;

/// Counts a packet that took the stack. Returns the reason not to learn from it, if its flow is too young.
#[inline(always)]
pub fn follow<A: Version>(cache: &mut CacheState, transit: &Transit<A>) -> Option<CacheCount> {
    let (is_tcp, Now { seconds, milliseconds }) = (transit.came.is_tcp(), transit.now);
    let has_lapsed = !is_tcp && seconds > cache.last_packet + UDP_IDLE_SECONDS;
    if cache.last_packet == 0 || has_lapsed || cache.far_end != transit.far_end {
        (cache.far_end, cache.since_ms) = (transit.far_end, milliseconds);
        (cache.local_spoke, cache.remote_spoke) = (false, false);
    }
    cache.packets = if cache.last_packet == seconds { cache.packets.saturating_add(1) } else { 1 };
    cache.last_packet = seconds;
    if !transit.came.is_routine() {
        return Some(CacheCount::OpeningOrClosing);
    }

    let spoke = if transit.sender == End::Local { &mut cache.local_spoke } else { &mut cache.remote_spoke };
    if !core::mem::replace(spoke, true) && !is_tcp {
        // To conntrack, the first answer begins the exchange.
        if milliseconds.wrapping_sub(cache.since_ms) >= UDP_AGE_MS {
            transit.drop_both_directions();
        }
        cache.since_ms = milliseconds;
    }
    // UDP may go one way only. For TCP that would mean that the hooks do not see the other.
    let age = milliseconds.wrapping_sub(cache.since_ms);
    let is_old_enough = match is_tcp {
        true => age >= TCP_AGE_MS && cache.local_spoke && cache.remote_spoke,
        false => age >= UDP_AGE_MS,
    };
    (!is_old_enough).then_some(CacheCount::YoungFlow)
}
