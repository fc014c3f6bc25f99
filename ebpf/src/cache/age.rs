//! Which flows are old enough to cache. Conntrack must see all of a short one.
//!
//! Each function returns the reason not to learn from this packet, if there is one.

use eniac_common::{CacheCount, SECOND_NS, YoungFlow};

use super::learn::Transit;
use crate::maps::YOUNG_FLOWS;
use crate::transport::Control;
use crate::version::Version;

/// Most connections end sooner, and then conntrack needs no help with their resets.
const TCP_AGE_NS: u64 = SECOND_NS;
/// Conntrack gives an exchange its long timeout only for a packet that comes after 2 s.
const UDP_AGE_NS: u64 = 3 * SECOND_NS;
/// Well before conntrack would forget the flow, and begin it again.
const UDP_IDLE_NS: u64 = 10 * SECOND_NS;

#[inline(always)]
pub fn find<A: Version>(transit: &Transit<A>) -> Option<&'static mut YoungFlow> {
    // SAFETY: the entry's memory outlives this run. A race between CPUs costs at most a flow's age.
    YOUNG_FLOWS.get_ptr_mut(transit.flow).map(|young| unsafe { &mut *young })
}

#[inline(always)]
fn newborn<A: Version>(transit: &Transit<A>) -> YoungFlow {
    let speaks = transit.came.is_routine();
    YoungFlow {
        since_ns: transit.now,
        last_seen_ns: transit.now,
        far_end: transit.far_end,
        local_spoke: speaks && transit.is_from_local,
        remote_spoke: speaks && !transit.is_from_local,
        closed: transit.came.has(Control::FIN | Control::RST),
        _pad: 0,
    }
}

#[inline(always)]
pub fn begin<A: Version>(transit: &Transit<A>) -> CacheCount {
    if !transit.may_learn() {
        return CacheCount::Paused;
    }
    // An LRU makes room. Should it fail, the next packet tries again.
    let _ = YOUNG_FLOWS.insert(transit.flow, newborn(transit), 0);
    if transit.came.is_routine() { CacheCount::YoungFlow } else { CacheCount::OpeningOrClosing }
}

#[inline(always)]
pub fn follow<A: Version>(young: &mut YoungFlow, transit: &Transit<A>) -> Option<CacheCount> {
    let (came, now) = (transit.came, transit.now);
    if came.has(Control::SYN | Control::FIN | Control::RST) {
        *young = newborn(transit);
    }
    if young.closed || !came.is_routine() {
        return Some(CacheCount::OpeningOrClosing);
    }
    let has_lapsed = !came.is_tcp() && now > young.last_seen_ns + UDP_IDLE_NS;
    if has_lapsed || young.far_end != transit.far_end {
        *young = newborn(transit);
    }
    young.last_seen_ns = now;

    let spoke = if transit.is_from_local { &mut young.local_spoke } else { &mut young.remote_spoke };
    if !core::mem::replace(spoke, true) && !came.is_tcp() {
        // To conntrack, the first answer begins the exchange.
        if now >= young.since_ns + UDP_AGE_NS {
            transit.drop_both_directions();
        }
        young.since_ns = now;
    }
    // UDP may go one way only. For TCP that would mean that the hooks do not see the other.
    let is_ripe = match came.is_tcp() {
        true => now >= young.since_ns + TCP_AGE_NS && young.local_spoke && young.remote_spoke,
        false => now >= young.since_ns + UDP_AGE_NS,
    };
    (!is_ripe).then_some(CacheCount::YoungFlow)
}
