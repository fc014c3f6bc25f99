//! The connection record that this CPU is building, and the state of its search for a slot in the map `nat_slots` (see
//! [`super::slots`], which defines *slot* and *probe*). Both are in per-CPU scratch memory, where `bpf_loop` callbacks
//! can reach them.

use eniac_common::{Connection, Flow, Owner};

use crate::scratch::{Part, Scratch};

pub(super) const NEW_RECORD: Scratch<NewRecord> = Scratch::at(Part::NewRecord);

/// Whether a flow can be forwarded without a record, which determines how long the search for a slot lasts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Required,
    /// The flow continues without a record. It may try again with each packet, so its search is short.
    Optional,
}

/// A record that is being built, and has not been inserted yet.
#[repr(C)]
pub struct NewRecord {
    /// The outside flow (as on the wire), under which the record will be inserted.
    pub key: Flow,
    /// The inside flow, which the pod or the node at the local end will see.
    pub inside: Flow,
    pub record: Connection,
    /// How many records the flow's pod already has.
    pub held: i64,
    pub owner: Owner,
    pub need: Need,
    pub slot_search: SlotSearch,
}

impl NewRecord {
    /// Borrows the record that this CPU is building.
    ///
    /// # Safety
    /// The caller must follow the [borrowing rule](crate::scratch).
    #[inline(always)]
    pub unsafe fn current() -> Option<&'static mut Self> {
        // SAFETY: the caller follows the borrowing rule, and zero is valid for every field.
        unsafe { NEW_RECORD.borrow() }
    }
}

/// The state of one search for a slot.
#[repr(C)]
pub struct SlotSearch {
    /// A copy of the key in the probed slot, because another CPU may overwrite the slot.
    pub(super) probed: Flow,
    /// The random position of the first probe.
    pub(super) start: u32,
    /// How many slots the table has.
    pub(super) slots: u32,
    /// The table has fewer slots than its capacity, so a slot may be added.
    pub(super) can_grow: bool,
    /// The table is nearly full, and no record has been evicted yet.
    pub(super) needs_victim: bool,
    /// The flow is the node's, or its pod has fewer records than its share.
    pub(super) is_within_share: bool,
}
