//! Adds a connection record: starts a [`NewRecord`], finds a slot for it in the map `nat_slots` (see [`slots`]), and
//! inserts it.

use core::ptr::NonNull;

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{Connection, DropReason, End, Flow, Owner, Purpose};

use super::draft::NEW_RECORD;
pub use super::draft::{Need, NewRecord};
use super::slots;
pub use super::slots::STRIDE;
use super::{shares, table};
use crate::clock;

const EEXIST: i32 = 17;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Insertion {
    Done,
    KeyTaken,
    TableFull,
}

/// A handle to this CPU's [`NewRecord`]. Unlike a reference, it can be kept while a `bpf_loop` callback borrows the
/// record.
#[derive(Clone, Copy)]
pub struct PreparedRecord(NonNull<NewRecord>);

impl PreparedRecord {
    /// # Safety
    /// As for [`NewRecord::current`].
    #[inline(always)]
    pub unsafe fn borrow(mut self) -> &'static mut NewRecord {
        // SAFETY: the pointer is to this CPU's scratch memory, and the caller follows the borrowing rule.
        unsafe { self.0.as_mut() }
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut NewRecord {
        self.0.as_ptr()
    }

    #[inline(always)]
    pub fn owner(self) -> Owner {
        // SAFETY: the borrow lasts for one read.
        unsafe { self.borrow() }.owner
    }

    /// See [`NewRecord::insert`].
    #[inline(always)]
    pub fn insert(self) -> Insertion {
        // SAFETY: `insert` borrows no scratch memory.
        unsafe { self.borrow() }.insert()
    }
}

impl NewRecord {
    /// Starts the record of `flow` and makes space for it. The caller may change the record's key, and then inserts it.
    #[inline(always)]
    pub fn prepare(
        flow: &Flow,
        owner: Owner,
        opener: End,
        purpose: Purpose,
        need: Need,
    ) -> Result<PreparedRecord, DropReason> {
        // SAFETY: the reference is not used once `find_slot` has borrowed the record.
        let new = unsafe { Self::current() }.ok_or(DropReason::NatTableFull)?;
        new.owner = owner;
        new.need = need;
        new.init(flow, opener, purpose);
        match find_slot() {
            0 => NEW_RECORD
                .pointer()
                .and_then(NonNull::new)
                .map(PreparedRecord)
                .ok_or(DropReason::NatTableFull),
            code if code == DropReason::NatShareSpent as u32 => Err(DropReason::NatShareSpent),
            _ => Err(DropReason::NatTableFull),
        }
    }

    #[inline(never)]
    fn init(&mut self, flow: &Flow, opener: End, purpose: Purpose) {
        self.key = *flow;
        self.inside = *flow;
        self.record = Connection::new(flow, opener, purpose, clock::now());
        self.held = if self.owner == Owner::Pod { shares::records_of(&flow.local) } else { 0 };
    }

    /// Inserts the record unless its key is taken, counts it, and writes its key into its slot.
    #[inline(never)]
    pub fn insert(&self) -> Insertion {
        match table(self.owner).insert(&self.key, &self.record, BPF_NOEXIST.into()) {
            Ok(()) => {}
            Err(error) if error == -EEXIST => return Insertion::KeyTaken,
            Err(_) => return Insertion::TableFull,
        }
        shares::count(self.owner, &self.record.inside, 1);
        if self.record.slot != 0
            // SAFETY: the borrow lasts for one write.
            && let Some(slot) = unsafe { slots::slot_key(self.owner, self.record.slot - 1) }
        {
            *slot = self.key;
        }
        Insertion::Done
    }

    /// Removes the record that [`Self::insert`] has just added.
    #[inline(always)]
    pub fn undo_insert(&self) {
        if table(self.owner).remove(&self.key).is_ok() {
            shares::count(self.owner, &self.record.inside, -1);
        }
    }
}

/// Runs [`slots::find_slot`]. Returns 0 on success, and otherwise the number of the [`DropReason`]. This is a [global
/// function](crate::verifier).
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_slot() -> u32 {
    slots::find_slot().map_or_else(|reason| reason as u32, |()| 0)
}
