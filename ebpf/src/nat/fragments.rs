//! Later fragments have no ports, so they follow what was done to the first.

use eniac_common::{Address, Fragment, FragmentKey};

use super::now;
use crate::maps::FRAGMENTS;
use crate::packet::{Ip, Side};

/// As long as Linux waits for the rest of a datagram.
const LIFETIME_SECONDS: u32 = 30;

#[inline(always)]
fn key(ip: &Ip) -> FragmentKey {
    FragmentKey {
        source: Address::v4(ip.address(Side::Source)),
        destination: Address::v4(ip.address(Side::Destination)),
        id: ip.id().into(),
        protocol: ip.protocol().into(),
    }
}

/// Untranslated datagrams are recorded too, since one may reuse the id of a translated one.
#[inline(always)]
pub fn remember(first: &Ip, address: [u8; 4]) {
    // An LRU makes room; should it fail, `recall` misses and that is counted.
    let _ = FRAGMENTS.insert(key(first), Fragment { address: Address::v4(address), last_seen: now() }, 0);
}

#[inline(always)]
pub fn recall(later: &Ip) -> Option<&'static Fragment> {
    // SAFETY: entries are replaced whole, and their memory outlives this run.
    let first = unsafe { FRAGMENTS.get(key(later)) }?;
    (now() <= first.last_seen.saturating_add(LIFETIME_SECONDS)).then_some(first)
}
