//! Counts the new connections on the stack path. Many of them have no connection record, so the map `recent_flows`
//! tells whether a packet is its connection's first.

use eniac_common::{Family, Protocol};

use super::counters::Account;
use super::working_data::WorkingData;
use crate::clock;
use crate::maps::RECENT_FLOWS;

/// After this many idle seconds, a UDP flow counts as new. This is conntrack's timeout for a flow without a reply.
const UDP_TIMEOUT_SECONDS: u32 = 30;
/// A SYN that is retransmitted within this many seconds is not counted again. Linux waits at most 120 s to retransmit.
const SYN_TIMEOUT_SECONDS: u32 = 120;

/// Counts the selected connection if the packet begins it.
#[inline(always)]
pub fn count_if_new(data: &WorkingData, account: Account) {
    if (data.key.flow.protocol == Protocol::Udp || data.packet.is_bare_syn()) && is_new(data) {
        account.add_connection(data.sighting.is_from_pod);
    }
}

#[inline(never)]
fn is_new(WorkingData { key, packet, .. }: &WorkingData) -> bool {
    let flow = &key.flow;
    let ports = u64::from(flow.local_port) << 16 | u64::from(flow.remote_port);
    let ends = u64::from(flow.remote.sum()) << 32 | ports;
    let origin = u64::from(key.veth_ifindex) << 32 | u64::from(packet.sequence);
    let hash = ends ^ origin.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let now = clock::seconds();
    let Some(last_seen) = RECENT_FLOWS.get_ptr_mut(hash) else {
        // An LRU map evicts an entry when it is full.
        let _ = RECENT_FLOWS.insert(hash, now, 0);
        return true;
    };
    // SAFETY: the entry's memory is valid until the program returns, and CPUs that race write the same second.
    let idle = now.saturating_sub(unsafe { last_seen.replace(now) });
    idle > if flow.protocol == Protocol::Udp { UDP_TIMEOUT_SECONDS } else { SYN_TIMEOUT_SECONDS }
}
