//! The tables of connection records: finding, updating and removing a record.
//!
//! [`new`] adds one, [`slots`] makes room for it, [`shares`] counts them, and [`edit`] serves the agent.

pub mod edit;
pub mod new;
pub mod shares;
mod slots;

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{CacheStage, Connection, DropReason, End, Flow, Outside, Owner, Protocol, Segment, State};

use crate::maps::{self, ConnectionTable, HOST_NAT, NAT, NAT_INDEX};
use crate::{atomic, clock};

/// Seconds after a cached connection's reset for which a SYN waits for the agent to tell conntrack.
const MAX_RESET_WAIT: u32 = 5;

#[inline(always)]
fn table(owner: Owner) -> &'static ConnectionTable {
    if owner == Owner::Pod { &NAT } else { &HOST_NAT }
}

/// The record at a key, even if it has expired.
#[inline(always)]
pub fn get(owner: Owner, outside: &Flow) -> Option<&'static mut Connection> {
    // SAFETY: the memory stays a `Connection` for this run, though another flow's if the entry is removed meanwhile.
    // Other CPUs may write it too, and each field is valid whichever write wins.
    table(owner).get_ptr_mut(outside).map(|record| unsafe { &mut *record })
}

#[inline(always)]
pub fn is_alive(record: &Connection, protocol: Protocol) -> bool {
    record_is_alive(record, protocol) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn record_is_alive(record: *const Connection, protocol: Protocol) -> u32 {
    // SAFETY: the caller has made the pointer from a reference.
    let (Some(record), Some(config)) = (unsafe { record.as_ref() }, maps::config()) else { return 0 };
    record.is_alive(protocol, config.timeouts, clock::seconds()).into()
}

/// The live record at a key. An expired one is removed.
#[inline(always)]
pub fn live(owner: Owner, outside: &Flow) -> Option<&'static mut Connection> {
    let record = get(owner, outside)?;
    let last_seen = record.last_seen;
    if is_alive(record, outside.protocol) {
        return Some(record);
    }
    remove_unless_seen_since(owner, outside, record, last_seen);
    None
}

/// The live record of a flow as the outside sees it, in either table. `likely` is the table that is tried first.
#[inline(always)]
pub fn by_outside(likely: Owner, outside: &Flow) -> Option<(Owner, &'static mut Connection)> {
    match live(likely, outside) {
        Some(record) => Some((likely, record)),
        None => live(likely.other(), outside).map(|record| (likely.other(), record)),
    }
}

/// The live record of a flow as its owner sees it. If there is one, `outside` is set to its key.
#[inline(never)]
pub fn by_inside(owner: Owner, inside: &Flow, outside: &mut Flow) -> Option<&'static mut Connection> {
    *outside = *inside;
    if let Some(record) = live(owner, inside).filter(|record| !record.is_translated(inside)) {
        return Some(record);
    }
    let entry = indexed(inside)?;
    *outside = entry.flow(inside);
    match live(owner, outside) {
        Some(record) if record.is_seen_as(outside, inside) => Some(record),
        // The port has gone to another flow.
        _ => {
            let _ = NAT_INDEX.remove(inside);
            *outside = *inside;
            None
        }
    }
}

#[inline(always)]
pub fn indexed(inside: &Flow) -> Option<&'static Outside> {
    // SAFETY: the memory stays an `Outside` for this run. Should it pass to another entry, the caller finds that the
    // record is not its flow's.
    unsafe { NAT_INDEX.get(inside) }
}

/// Fails if the flow `inside` has an entry already, or the index is full.
#[inline(always)]
pub fn index(inside: &Flow, outside: &Flow) -> bool {
    NAT_INDEX.insert(inside, Outside::between(inside, outside), BPF_NOEXIST.into()).is_ok()
}

#[inline(always)]
pub fn track(record: &mut Connection, protocol: Protocol, from: End, segment: &Segment) {
    track_packet(record, protocol, from, segment);
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn track_packet(
    record: *mut Connection,
    protocol: Protocol,
    from: End,
    segment: *const Segment,
) -> u32 {
    // SAFETY: the caller has made both pointers from references.
    if let (Some(record), Some(segment)) = unsafe { (record.as_mut(), segment.as_ref()) } {
        record.track(protocol, from, segment, clock::now());
    }
    core::hint::black_box(0)
}

/// Removes the record at `outside`, with its entry in the index. Returns false if another CPU is doing so.
///
/// A map cannot delete an entry on a condition. Without the exchange, the slower of two CPUs would delete the record
/// that the faster one has just put in this one's place.
#[inline(always)]
pub fn remove(owner: Owner, outside: &Flow, record: &mut Connection) -> bool {
    remove_unless_seen_since(owner, outside, record, record.last_seen)
}

/// `last_seen` is what the caller read before it judged the record.
#[inline(always)]
fn remove_unless_seen_since(owner: Owner, outside: &Flow, record: &mut Connection, last_seen: u32) -> bool {
    remove_record(owner, outside, record, last_seen) != 0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn remove_record(
    owner: Owner,
    outside: *const Flow,
    record: *mut Connection,
    last_seen: u32,
) -> u32 {
    // SAFETY: the caller has made both pointers from references.
    let (Some(outside), Some(record)) = (unsafe { (outside.as_ref(), record.as_mut()) }) else { return 0 };
    // SAFETY: the record is in a map.
    if last_seen == 0 || !unsafe { atomic::replace(&raw mut record.last_seen, last_seen, 0) } {
        return 0;
    }
    // Linux 6.1 takes a key only from the stack or a map. One key serves for each of the three maps in turn.
    let mut key = *outside;
    if get(owner, &key).is_none_or(|current| current.last_seen != 0) {
        // Another CPU has removed the record, and its memory has just passed to a new one.
        record.last_seen = clock::seconds();
        return 0;
    }
    key = record.inside_flow(outside);
    if record.is_translated(outside) && indexed(&key).is_some_and(|entry| entry.leads_to(&key, outside)) {
        let _ = NAT_INDEX.remove(&key);
    }
    shares::count(owner, &record.inside, -1);
    key = *outside;
    table(owner).remove(&key).is_ok().into()
}

/// Removes the record of a connection whose ports a SYN is about to reuse.
#[inline(always)]
pub fn retire(owner: Owner, outside: &Flow, record: &mut Connection) -> Result<(), DropReason> {
    if is_reset_pending(record) {
        return Err(DropReason::ResetPending);
    }
    remove(owner, outside, record);
    Ok(())
}

/// Whether conntrack may not know yet that a cached connection was reset. It would then send the next connection on
/// the same ports to the same Service endpoint.
#[inline(never)]
fn is_reset_pending(record: &Connection) -> bool {
    record.state == State::Reset
        && record.cache.stage == CacheStage::Allowed
        && clock::seconds() <= record.last_seen + MAX_RESET_WAIT
        && maps::cache_control().is_some_and(|control| clock::nanoseconds() < control.attended_until_ns)
}
