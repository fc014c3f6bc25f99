//! Keeps an entry for each connection while the flow log has a reader. The reader finds the connections that have
//! opened or ended, and removes their entries.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_ktime_get_ns;
use eniac_common::{DropReason, Event, LoggedFlow, Opener, Protocol, Segment, may_begin_log};

use super::connections::is_newly_lost;
use super::working_data::WorkingData;
use crate::maps::{self, FlowLogTable};
use crate::{atomic, clock};

#[inline(always)]
pub fn is_on() -> bool {
    maps::flow_log().is_some()
}

/// Adds the packet to the selected connection, and creates the connection's entry if necessary. This borrows the
/// scratch memory.
#[inline(always)]
pub fn add_packet() {
    log_packet();
}

/// Adds what the sighting shows to the selected connection, whose packet has been logged at an earlier hook. This
/// borrows the scratch memory.
#[inline(always)]
pub fn amend() {
    amend_logged_flow();
}

/// The [global function](crate::verifier) behind [`add_packet`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn log_packet() -> u32 {
    // SAFETY: nothing that this function calls borrows the scratch memory.
    let (Some(table), Some(data)) = (maps::flow_log(), unsafe { WorkingData::current() }) else { return 0 };
    if data.key.flow.protocol == Protocol::Other {
        return 0;
    }
    // SAFETY: the helper takes no arguments.
    let now_ns = unsafe { bpf_ktime_get_ns() };
    // SAFETY: this is the only entry that the function borrows.
    let Some(entry) = (unsafe { find_or_add(table, data, now_ns) }) else { return 0 };
    let WorkingData { packet, sighting, .. } = &*data;
    entry.last_ns = now_ns;
    if sighting.drop_reason == 0 {
        let volume = if sighting.is_from_pod { &raw mut entry.sent } else { &raw mut entry.received };
        // SAFETY: the entry is in a map.
        unsafe {
            atomic::add(&raw mut (*volume).packets, 1);
            atomic::add(&raw mut (*volume).bytes, packet.bytes.into());
        }
        if packet.flags & Segment::FIN != 0 {
            *if sighting.is_from_pod { &mut entry.has_pod_fin } else { &mut entry.has_peer_fin } = true;
        }
        if packet.flags & Segment::RST != 0 {
            entry.is_reset = true;
        }
    }
    apply_sighting(entry, data);
    black_box(0)
}

/// The [global function](crate::verifier) behind [`amend`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn amend_logged_flow() -> u32 {
    // SAFETY: nothing that this function calls borrows the scratch memory.
    if let (Some(table), Some(data)) = (maps::flow_log(), unsafe { WorkingData::current() })
        // SAFETY: this is the only entry that the function borrows.
        && let Some(entry) = unsafe { find(table, data) }
    {
        apply_sighting(entry, data);
    }
    black_box(0)
}

/// # Safety
/// No other reference to the entry may be used while this one is in use.
#[inline(always)]
unsafe fn find(table: &FlowLogTable, data: &WorkingData) -> Option<&'static mut LoggedFlow> {
    // SAFETY: the memory is valid until the program returns, and each field is valid whichever write wins.
    table.get_ptr_mut(&data.key).map(|entry| unsafe { &mut *entry })
}

/// # Safety
/// As for [`find`].
#[inline(always)]
unsafe fn find_or_add(
    table: &FlowLogTable,
    data: &mut WorkingData,
    now_ns: u64,
) -> Option<&'static mut LoggedFlow> {
    let is_syn = data.packet.is_bare_syn();
    // SAFETY: the reference is returned, or is last used before the next lookup.
    if let Some(entry) = unsafe { find(table, data) } {
        let is_retransmission = entry.initial_sequence == data.packet.sequence && !entry.is_closed();
        if !is_syn || is_retransmission {
            return Some(entry);
        }
        // The reader may not have seen the earlier connection yet.
        data.key.superseded = entry.first_ns as u32 | 1;
        let _ = table.insert(&data.key, &*entry, BPF_NOEXIST.into());
        data.key.superseded = 0;
        let _ = table.remove(&data.key);
    }
    // The packet that exceeds a budget has been logged before, perhaps with other addresses.
    if !may_begin_log(data.key.flow.protocol, data.packet.flags)
        || data.sighting.drop_reason == DropReason::OverBudget as u32
    {
        return None;
    }
    // The other fields of `new_entry` are always zero.
    data.new_entry.first_ns = now_ns;
    data.new_entry.last_ns = now_ns;
    data.new_entry.initial_sequence = data.packet.sequence;
    data.new_entry.opener = match data.sighting.is_from_pod {
        _ if data.key.flow.protocol == Protocol::Tcp && !is_syn => Opener::Unknown,
        true => Opener::Pod,
        false => Opener::Peer,
    };
    let is_inserted = table.insert(&data.key, &data.new_entry, BPF_NOEXIST.into()).is_ok();
    // SAFETY: the earlier reference is no longer in use.
    let entry = unsafe { find(table, data) };
    // While the table is full, every packet comes here, and only a connection's first may be counted.
    if is_inserted || (entry.is_none() && data.new_entry.opener != Opener::Unknown && is_newly_lost(data)) {
        maps::count(Event::FlowLogged);
    }
    entry
}

#[inline(always)]
fn apply_sighting(entry: &mut LoggedFlow, WorkingData { key, sighting, denial, .. }: &WorkingData) {
    if sighting.path > entry.path {
        entry.path = sighting.path;
    }
    if sighting.eni_ifindex != 0 && (sighting.is_from_pod || entry.eni_ifindex == 0) {
        entry.eni_ifindex = sighting.eni_ifindex;
    }
    if sighting.has_outer && !entry.has_outer {
        entry.outer = sighting.outer;
        black_box(&mut *entry).has_outer = true;
    }
    if sighting.drop_reason != 0 {
        entry.drop_reason = sighting.drop_reason;
    }
    if denial.tick != clock::tick() as u32 {
        return;
    }
    let flow = &key.flow;
    let is_icmp = flow.protocol == Protocol::Icmp;
    let is_client = flow.local.is(&denial.client) && (is_icmp || flow.local_port == denial.client_port);
    let is_server = flow.local.is(&denial.server) && (is_icmp || flow.remote_port == denial.client_port);
    if is_client || is_server {
        entry.rule = denial.rule;
        entry.is_audited = denial.is_audit;
    }
    // A denied packet leaves by no link, so only the denial shows which endpoint of a Service it was for.
    if is_client && !denial.is_audit && !entry.has_outer {
        entry.outer = *flow;
        entry.outer.remote = denial.server;
        entry.outer.remote_port = denial.server_port;
        black_box(&mut *entry).has_outer = true;
    }
}
