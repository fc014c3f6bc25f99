//! Finds, updates and removes connection records. [`new`] adds a record, [`slots`] makes space for it, [`shares`]
//! counts the records, and [`edit`] applies the agent's changes.
//!
//! A connection's *owner* is the pod or the node at its local end. Its *inside* flow has the addresses and ports that
//! the owner sees. Its *outside* flow has those on the wire, and is the record's key. The *index* (`nat_index`) maps
//! the inside flow of a translated connection to its outside flow.

mod draft;
pub mod edit;
pub mod new;
pub mod shares;
mod slots;

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{
    CacheStage, CacheState, Connection, DropReason, End, Flow, FlowPath, Outside, Owner, Protocol, Segment,
    State,
};

use crate::maps::{self, ConnectionTable, HOST_NAT, NAT, NAT_INDEX, POLICY_ORIGINS};
use crate::{atomic, clock};

/// For this many seconds after a cached connection's reset, a SYN on the same ports is dropped until the agent has
/// closed the conntrack entry.
const RESET_PENDING_TIMEOUT_SECONDS: u32 = 5;

#[inline(always)]
fn table(owner: Owner) -> &'static ConnectionTable {
    if owner == Owner::Pod { &NAT } else { &HOST_NAT }
}

/// Returns the record whose key is `outside`, even if it has expired.
///
/// # Safety
/// No other reference to the record may be used while this one is in use. [`maps`] explains why other CPUs may write
/// the record meanwhile.
#[inline(always)]
pub unsafe fn get(owner: Owner, outside: &Flow) -> Option<&'static mut Connection> {
    // SAFETY: the memory remains a `Connection` until the program returns, although it becomes another flow's if the
    // entry is removed meanwhile. The caller rules out other references in this program. Other CPUs may write the
    // record too, and each field is valid whichever write wins.
    table(owner).get_ptr_mut(outside).map(|record| unsafe { &mut *record })
}

#[inline(always)]
pub fn is_alive(record: &Connection, protocol: Protocol) -> bool {
    // SAFETY: the pointer comes from a reference.
    unsafe { record_is_alive(record, protocol) != 0 }
}

/// The [global function](crate::verifier) behind [`is_alive`].
///
/// # Safety
/// `record` must be null or come from a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn record_is_alive(record: *const Connection, protocol: Protocol) -> u32 {
    // SAFETY: the caller guarantees that the pointer is null or comes from a reference.
    let (Some(record), Some(config)) = (unsafe { record.as_ref() }, maps::config()) else { return 0 };
    record.is_alive(protocol, config.timeouts, clock::seconds()).into()
}

/// Returns the record whose key is `outside`. If the record has expired, this removes it and returns `None`.
///
/// # Safety
/// As for [`get`].
#[inline(always)]
pub unsafe fn get_unexpired(owner: Owner, outside: &Flow) -> Option<&'static mut Connection> {
    // SAFETY: the caller rules out other references to the record.
    unless_expired(owner, outside, unsafe { get(owner, outside) }?)
}

#[inline(always)]
fn unless_expired<'a>(
    owner: Owner,
    outside: &Flow,
    record: &'a mut Connection,
) -> Option<&'a mut Connection> {
    let last_seen = record.last_seen;
    if is_alive(record, outside.protocol) {
        return Some(record);
    }
    remove_unless_seen_since(owner, outside, record, last_seen);
    None
}

/// Like [`get_unexpired`] for a pod's record, and faster if the record has been used in the second `now`.
///
/// # Safety
/// As for [`get`].
#[inline(always)]
pub unsafe fn get_unexpired_at(outside: &Flow, now: u32) -> Option<&'static mut Connection> {
    // SAFETY: the caller rules out other references to the record.
    let record = unsafe { get(Owner::Pod, outside) }?;
    if record.last_seen >= now { Some(record) } else { unless_expired(Owner::Pod, outside, record) }
}

/// Finds the unexpired record of an outside flow in either table. `likely` selects the table that is tried first.
///
/// # Safety
/// As for [`get`].
#[inline(always)]
pub unsafe fn by_outside(likely: Owner, outside: &Flow) -> Option<(Owner, &'static mut Connection)> {
    // SAFETY: at most one lookup returns a record, and the caller rules out other references to it.
    unsafe {
        match get_unexpired(likely, outside) {
            Some(record) => Some((likely, record)),
            None => get_unexpired(likely.other(), outside).map(|record| (likely.other(), record)),
        }
    }
}

/// Finds the unexpired record of an inside flow. If there is one, `outside` is set to its key.
///
/// # Safety
/// As for [`get`].
#[inline(never)]
pub unsafe fn by_inside(owner: Owner, inside: &Flow, outside: &mut Flow) -> Option<&'static mut Connection> {
    *outside = *inside;
    // SAFETY: the caller rules out other references, and this one is returned or discarded at once.
    let found = unsafe { get_unexpired(owner, inside) };
    if let Some(record) = found.filter(|record| !record.is_translated(inside)) {
        return Some(record);
    }
    let entry = index_entry(inside).filter(|entry| !entry.is_of_dialled())?;
    *outside = entry.flow(inside);
    // SAFETY: as above.
    match unsafe { get_unexpired(owner, outside) } {
        Some(record) if record.is_seen_as(outside, inside) => Some(record),
        // The index entry is stale: the record has expired, or its port now belongs to another flow.
        _ => {
            let _ = NAT_INDEX.remove(inside);
            *outside = *inside;
            None
        }
    }
}

/// Returns the index entry of the flow `inside`.
#[inline(always)]
pub fn index_entry(inside: &Flow) -> Option<&'static Outside> {
    // SAFETY: the memory remains an `Outside` until the program returns. If the kernel reuses it for another entry, the
    // caller finds that the record does not belong to its flow.
    unsafe { NAT_INDEX.get(inside) }
}

/// Adds an index entry. Returns false if the flow `inside` already has one, or the index is full.
#[inline(always)]
pub fn add_to_index(inside: &Flow, outside: &Flow) -> bool {
    NAT_INDEX.insert(inside, Outside::between(inside, outside), BPF_NOEXIST.into()).is_ok()
}

/// Removes the index entry of the flow `inside`, unless that entry leads to another record than `outside`.
#[inline(always)]
fn remove_from_index(inside: &Flow, outside: &Flow) {
    if index_entry(inside).is_some_and(|entry| entry.leads_to(inside, outside)) {
        let _ = NAT_INDEX.remove(inside);
    }
}

/// Turns the record of a direct flow into that of a flow on the stack path. `key` is the record's key.
#[inline(never)]
pub fn leave_direct_path(key: &Flow, record: &mut Connection) {
    if record.direct.client().is_some() {
        remove_from_index(&record.direct.dialled_flow(key), key);
    }
    record.direct.path = FlowPath::Stack;
    record.direct.dialled_port = 0;
    record.cache = CacheState::default();
}

/// Updates the record's state and timeout for a packet that the end `from` has sent.
#[inline(always)]
pub fn track(record: &mut Connection, protocol: Protocol, from: End, segment: &Segment) {
    // SAFETY: both pointers come from references.
    unsafe { track_packet(record, protocol, from, segment) };
}

/// The [global function](crate::verifier) behind [`track`].
///
/// # Safety
/// Each pointer must be null or come from a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn track_packet(
    record: *mut Connection,
    protocol: Protocol,
    from: End,
    segment: *const Segment,
) -> u32 {
    // SAFETY: the caller guarantees that each pointer is null or comes from a reference.
    if let (Some(record), Some(segment)) = unsafe { (record.as_mut(), segment.as_ref()) } {
        record.track(protocol, from, segment, clock::now());
    }
    core::hint::black_box(0)
}

/// Removes the record whose key is `outside`, and its index entry. Returns false if another CPU is removing it.
///
/// A map has no conditional delete, so a CPU first claims the record by atomically setting `last_seen` to 0. Without
/// that, the slower of two CPUs would delete the new record that the faster CPU has just inserted under the same key.
#[inline(always)]
pub fn remove(owner: Owner, outside: &Flow, record: &mut Connection) -> bool {
    remove_unless_seen_since(owner, outside, record, record.last_seen)
}

/// Like [`remove`], but keeps the record if its `last_seen` has changed. The argument `last_seen` is the value that the
/// caller read before it decided to remove the record.
#[inline(always)]
fn remove_unless_seen_since(owner: Owner, outside: &Flow, record: &mut Connection, last_seen: u32) -> bool {
    // SAFETY: both pointers come from references.
    unsafe { remove_record(owner, outside, record, last_seen) != 0 }
}

/// The [global function](crate::verifier) behind [`remove`].
///
/// # Safety
/// Each pointer must be null or come from a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn remove_record(
    owner: Owner,
    outside: *const Flow,
    record: *mut Connection,
    last_seen: u32,
) -> u32 {
    // SAFETY: the caller guarantees that each pointer is null or comes from a reference.
    let (Some(outside), Some(record)) = (unsafe { (outside.as_ref(), record.as_mut()) }) else { return 0 };
    // SAFETY: the record is in a map.
    if last_seen == 0 || !unsafe { atomic::compare_and_swap(&raw mut record.last_seen, last_seen, 0) } {
        return 0;
    }
    // Linux 6.1 accepts a key only from the BPF stack or a map (`map_key_value_types` in its kernel/bpf/verifier.c). To
    // save stack, one variable holds each key in turn.
    let mut key = *outside;
    // SAFETY: the memory is valid until the program returns. It is usually `record` itself, so it is read through the
    // pointer and is not borrowed a second time.
    if table(owner).get_ptr(&key).is_none_or(|current| unsafe { (*current).last_seen } != 0) {
        // Another CPU has removed the record, and the kernel has just reused its memory for a new record.
        record.last_seen = clock::seconds();
        return 0;
    }
    if record.direct.client().is_some() {
        key = record.direct.dialled_flow(outside);
        remove_from_index(&key, outside);
    } else if record.is_translated(outside) {
        key = record.inside_flow(outside);
        remove_from_index(&key, outside);
    }
    shares::count(owner, &record.inside, -1);
    key = *outside;
    if record.policy.has_origin {
        let _ = POLICY_ORIGINS.remove(&key);
    }
    table(owner).remove(&key).is_ok().into()
}

/// Removes the record of a connection whose ports a SYN is about to reuse.
#[inline(always)]
pub fn remove_for_reuse(owner: Owner, outside: &Flow, record: &mut Connection) -> Result<(), DropReason> {
    if is_reset_pending(record) {
        return Err(DropReason::ResetPending);
    }
    remove(owner, outside, record);
    Ok(())
}

/// Whether a cached connection was reset and its conntrack entry may still be open. Conntrack would then send the next
/// connection on the same ports to the old Service endpoint.
#[inline(never)]
fn is_reset_pending(record: &Connection) -> bool {
    record.state == State::Reset
        && record.cache.stage == CacheStage::Allowed
        && !record.is_direct()
        && clock::seconds() <= record.last_seen + RESET_PENDING_TIMEOUT_SECONDS
        && maps::cache_control().is_some_and(|control| clock::nanoseconds() < control.attended_until_ns)
}
