//! Makes space for a new connection record, without the agent's help.
//!
//! A program cannot pick a random entry of a hash map, so each record's key is also in a *slot* of the map `nat_slots`.
//! A new flow *probes* (looks at) a few random slots, and takes a slot whose record is gone or has expired. So expired
//! records are removed as fast as new ones are added, and slots are added only while the table grows. If the table is
//! nearly full (under pressure), the flow probes more slots and evicts a record that is not in use. The last ninth of a
//! table is its *reserve*, which only the node, and pods that are within their share, may use.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_loop};
use eniac_common::{Connection, DropReason, Event, EvictionRank, Flow, Owner, Protocol, SlotPage};

use super::draft::{Need, NewRecord, SlotSearch};
use super::shares;
use crate::maps::{self, NAT_SLOT_COUNTS, NAT_SLOTS};
use crate::verifier::bpf_loop_verdict;
use crate::{atomic, clock};

/// After this many probes without a free slot, a slot is added if the table has space.
const PROBES_BEFORE_GROWING: u32 = 2;
/// The first probes evict records up to [`EvictionRank::Closed`]. After this many, they evict idle records too.
const PROBES_BEFORE_EVICTING_IDLE: u32 = 8;
/// After this many probes, records up to [`EvictionRank::Unassured`] are evicted too.
const PROBES_BEFORE_EVICTING_UNASSURED: u32 = 32;
/// The most slots that one search probes. If one record in 25 may be evicted, fewer than 1 search in 30,000 fails.
const MAX_PROBES: u32 = 256;
/// The step between two probes. It is a prime above any table's size, so the probes of one search visit different
/// slots.
pub const STRIDE: u64 = 2_654_435_761;

/// A page (one value of `nat_slots`) of zeros that is never written, from which new pages are copied. A page is too
/// large for the BPF stack.
// SAFETY: zero is valid for every field.
static BLANK_PAGE: SlotPage = unsafe { core::mem::zeroed() };

/// Returns the key in `nat_slots` of the page that has `slot`. The pods' table has the even keys, and the node's table
/// has the odd keys.
#[inline(always)]
fn page_key(owner: Owner, slot: u32) -> u32 {
    slot / SlotPage::SLOTS * 2 + owner as u32
}

/// Borrows the key in a slot. Returns `None` if the slot's page does not exist.
///
/// # Safety
/// No other reference to a slot may be used while this one is in use.
#[inline(always)]
pub unsafe fn slot_key(owner: Owner, slot: u32) -> Option<&'static mut Flow> {
    // SAFETY: a page is never removed, and the caller rules out other references to it. Two CPUs may write a slot at
    // once, but any mixture of two keys is a valid key.
    let page = unsafe { &mut *NAT_SLOTS.get_ptr_mut(page_key(owner, slot))? };
    page.flows.get_mut(core::hint::black_box(slot % SlotPage::SLOTS) as usize)
}

/// Gives the new record a slot. Fails if the table is under pressure, no record could be evicted, and the flow may not
/// use the reserve.
#[inline(always)]
pub fn find_slot() -> Result<(), DropReason> {
    // SAFETY: the reference is not used once `probe` has run.
    let new = unsafe { NewRecord::current() }.ok_or(DropReason::NatTableFull)?;
    let owner = new.owner;
    let (Some(load), Some(count)) = (shares::load(owner), NAT_SLOT_COUNTS.get_ptr_mut(owner as u32)) else {
        return Ok(());
    };
    let search = &mut new.slot_search;
    // SAFETY: the count is in a map, and the helper takes no arguments.
    (search.slots, search.start) = unsafe { (count.read_volatile(), bpf_get_prandom_u32()) };
    search.can_grow = i64::from(search.slots) < load.capacity;
    search.needs_victim = load.is_under_pressure();
    search.is_within_share = owner == Owner::Host || load.is_within_share(new.held);
    let probes = if new.need == Need::Optional { PROBES_BEFORE_EVICTING_IDLE } else { MAX_PROBES };
    // SAFETY: `probe` has the signature that the helper calls, and needs no context.
    unsafe { bpf_loop(probes, probe as *mut c_void, core::ptr::null_mut(), 0) };

    // SAFETY: the loop has ended, and nothing below borrows the record.
    let new = unsafe { NewRecord::current() }.ok_or(DropReason::NatTableFull)?;
    let search = &new.slot_search;
    if search.needs_victim && load.is_under_pressure() {
        if load.used >= load.capacity {
            return Err(DropReason::NatTableFull);
        }
        // The reserve (the last ninth of the table) is kept for flows that cannot do without a record.
        if !search.is_within_share || new.record.purpose.is_only_for_cache() {
            return Err(DropReason::NatShareSpent);
        }
    }
    if new.record.slot == 0 && search.can_grow {
        // SAFETY: the count is in a map.
        let slot = unsafe { atomic::fetch_add(count, 1) };
        // SAFETY: the reference is discarded at once.
        if unsafe { slot_key(owner, slot) }.is_none() {
            // If the insert fails, the record has no slot, and only the agent's sweep removes it.
            let _ = NAT_SLOTS.insert(page_key(owner, slot), &BLANK_PAGE, BPF_NOEXIST.into());
        }
        new.record.slot = slot + 1;
    }
    Ok(())
}

/// The `bpf_loop` callback that probes one slot. Returns 1 to end the search.
extern "C" fn probe(attempt: u32) -> i64 {
    // SAFETY: the borrow ends with this callback, which calls nothing that borrows scratch memory.
    let Some(new) = (unsafe { NewRecord::current() }) else { return 1 };
    let owner = new.owner;
    let search = &mut new.slot_search;
    if search.slots == 0 || (attempt >= PROBES_BEFORE_GROWING && search.can_grow && !search.needs_victim) {
        return 1;
    }
    let slot = ((u64::from(search.start) + u64::from(attempt) * STRIDE) % u64::from(search.slots)) as u32;
    // SAFETY: the borrow lasts for one read.
    let Some(key) = (unsafe { slot_key(owner, slot) }) else { return 0 };
    search.probed = *key;
    // SAFETY: this is the only record that the callback borrows. No caller uses a record after preparing a new one.
    if let Some(record) = unsafe { super::get(owner, &search.probed) }.filter(|found| found.slot == slot + 1)
        && !evict(owner, search, record, attempt)
    {
        return 0;
    }
    new.record.slot = slot + 1;
    bpf_loop_verdict(!search.needs_victim)
}

/// Removes the probed record if it may be evicted, and returns whether it did.
#[inline(always)]
fn evict(owner: Owner, search: &mut SlotSearch, record: &mut Connection, attempt: u32) -> bool {
    // SAFETY: the pointer comes from a reference.
    let rank = unsafe { eviction_rank(record, search.probed.protocol) };
    let highest_rank = match attempt {
        _ if !search.needs_victim => EvictionRank::Expired,
        ..PROBES_BEFORE_EVICTING_IDLE => EvictionRank::Closed,
        PROBES_BEFORE_EVICTING_IDLE..PROBES_BEFORE_EVICTING_UNASSURED => EvictionRank::Idle,
        _ => EvictionRank::Unassured,
    };
    if rank > highest_rank {
        return false;
    }
    let Some(load) = shares::load(owner) else { return false };
    // A pod that is within its share loses no record to another pod.
    let frees_space = owner == Owner::Host
        || record.is_dispensable()
        || !load.is_within_share(shares::records_of(&record.inside));
    if !(frees_space || rank == EvictionRank::Expired) || !super::remove(owner, &search.probed, record) {
        return false;
    }
    if rank != EvictionRank::Expired {
        maps::count(Event::RecordEvicted);
    }
    search.needs_victim &= !(frees_space || search.is_within_share);
    true
}

/// This is a [global function](crate::verifier), because its many branches would multiply the paths of the search.
///
/// # Safety
/// `record` must be null or come from a reference.
#[unsafe(no_mangle)]
#[inline(never)]
unsafe extern "C" fn eviction_rank(record: *const Connection, protocol: Protocol) -> EvictionRank {
    // SAFETY: the caller guarantees that the pointer is null or comes from a reference.
    match (unsafe { record.as_ref() }, maps::config()) {
        (Some(record), Some(config)) => record.eviction_rank(protocol, config.timeouts, clock::seconds()),
        _ => EvictionRank::Never,
    }
}
