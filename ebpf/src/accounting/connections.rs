//! Counts the new connections on the stack path. Many of them have no connection record, so the map `recent_flows`
//! tells whether a packet is its connection's first.

use core::hint::black_box;

use eniac_common::{Family, Flow, Owner, Protocol, State};

use super::counters::Account;
use super::working_data::{WorkingData, reverse};
use crate::maps::RECENT_FLOWS;
use crate::{clock, connections};

/// After this many idle seconds, a UDP flow counts as new. This is conntrack's timeout for a flow without a reply.
const UDP_TIMEOUT_SECONDS: u32 = 30;
/// A SYN that is retransmitted within this many seconds is not counted again. Linux waits at most 120 s to retransmit.
const SYN_TIMEOUT_SECONDS: u32 = 120;

/// Counts the selected connection if the packet begins it.
#[inline(always)]
pub fn count_if_new(data: &WorkingData, account: Account) {
    let is_udp = data.key.flow.protocol == Protocol::Udp;
    if !(is_udp || data.packet.is_bare_syn()) {
        return;
    }
    let mut is_first = is_new(data, &data.key.flow, Use::Counting);
    // While a veth lacks the programs, a flow to a Service is seen with its endpoint's address. So both are remembered.
    if is_udp && data.sighting.has_outer && !data.sighting.outer.remote.is(&data.key.flow.remote) {
        is_first &= is_new(data, &data.sighting.outer, Use::Counting);
    }
    if is_first && !(is_udp && has_older_record() != 0) {
        account.add_connection(data.sighting.is_from_pod);
    }
}

/// Whether the flow log has not yet counted the selected connection among those that its table has no room for.
#[inline(always)]
pub fn is_newly_lost(data: &WorkingData) -> bool {
    is_new(data, &data.key.flow, Use::FlowLog)
}

/// Each use has its own entries in the map.
#[derive(Clone, Copy)]
enum Use {
    Counting,
    FlowLog,
}

#[inline(never)]
fn is_new(WorkingData { key, packet, .. }: &WorkingData, flow: &Flow, used_for: Use) -> bool {
    let ports = u64::from(flow.local_port) << 16 | u64::from(flow.remote_port);
    let ends = u64::from(flow.remote.sum()) << 32 | ports;
    let origin = (used_for as u64) << 62 | u64::from(key.veth_ifindex) << 32 | u64::from(packet.sequence);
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

/// Returns 1 if the selected UDP flow began on the direct path, which has counted it. Such a flow comes here with a
/// fragment, or once it has been given to conntrack. This is a [global function](crate::verifier).
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn has_older_record() -> u32 {
    // SAFETY: the caller does not use `record_key`, which is all that this function writes.
    let Some(WorkingData { key, record_key, .. }) = (unsafe { WorkingData::current() }) else { return 0 };
    if let Some(entry) = connections::index_entry(&key.flow) {
        *record_key = entry.flow(&key.flow);
        return black_box(is_older(record_key).into());
    }
    // A flow between two pods has one record, whose key is the flow as one of them sees it.
    reverse(&key.flow, record_key);
    black_box((is_older(&key.flow) || is_older(record_key)).into())
}

/// The stack path may have created the record for this very packet. That record is neither direct nor answered.
#[inline(never)]
fn is_older(key: &Flow) -> bool {
    // SAFETY: the reference is only read, and ends with this function.
    let Some(record) = (unsafe { connections::get(Owner::Pod, key) }) else { return false };
    (record.is_direct() || record.state != State::Opening) && connections::is_alive(record, Protocol::Udp)
}
