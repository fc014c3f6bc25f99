//! Later fragments have no ports, so they follow what was done to the first.

use eniac_common::{Fragment, FragmentKey};

use super::now;
use crate::maps::FRAGMENTS;
use crate::packet::{Ip, Side};
use crate::version::Version;

/// As long as Linux waits for the rest of a datagram.
const LIFETIME_SECONDS: u32 = 30;

#[inline(always)]
fn key<A: Version>(ip: &Ip<A>) -> FragmentKey {
    FragmentKey {
        source: ip.address(Side::Source).widened(),
        destination: ip.address(Side::Destination).widened(),
        id: ip.id(),
        // In IPv6 the id alone tells datagrams apart, and only the first fragment is sure to name the protocol.
        protocol: if A::IS_IPV6 { 0 } else { ip.protocol().into() },
    }
}

/// Untranslated datagrams are recorded too, since one may reuse the id of a translated one.
#[inline(always)]
pub fn remember<A: Version>(first: &Ip<A>, address: A) {
    // An LRU makes room; should it fail, `recall` misses and that is counted.
    let _ = FRAGMENTS.insert(key(first), Fragment { address: address.widened(), last_seen: now() }, 0);
}

#[inline(always)]
pub fn recall<A: Version>(later: &Ip<A>) -> Option<&'static Fragment> {
    // SAFETY: the memory stays a `Fragment` for this run, even if the entry is evicted, and any bytes are one.
    let first = unsafe { FRAGMENTS.get(key(later)) }?;
    (now() <= first.last_seen.saturating_add(LIFETIME_SECONDS)).then_some(first)
}
