//! Adding a record. It is put together in per-CPU memory, where the callbacks of `bpf_loop` can reach it.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use eniac_common::{Connection, DropReason, End, Flow, Owner, Purpose};

pub use super::slots::STRIDE;
use super::slots::{self, SlotSearch};
use super::{shares, table};
use crate::{clock, scratch};

const EEXIST: i32 = 17;

#[btf_map(name = "new_record")]
static NEW_RECORD: PerCpuArray<NewRecord, 1> = PerCpuArray::new();

/// How much a flow needs its record, and so how hard it looks for room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Need {
    Required,
    /// The flow goes on without one. It may ask again with each packet, so it looks only briefly.
    Optional,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Insertion {
    Done,
    KeyTaken,
    TableFull,
}

#[repr(C)]
pub struct NewRecord {
    /// The flow as the outside is to see it.
    pub key: Flow,
    /// The flow as its owner is to see it.
    pub inside: Flow,
    pub record: Connection,
    /// How many records the flow's pod has already.
    pub held: i64,
    pub owner: Owner,
    pub need: Need,
    pub slot_search: SlotSearch,
}

impl NewRecord {
    /// The one that this CPU is putting together.
    #[inline(always)]
    pub fn current() -> Option<&'static mut Self> {
        scratch::of_this_cpu(&NEW_RECORD)
    }

    /// Starts the record of `flow` and makes room for it. The caller may then change its key, and inserts it.
    #[inline(always)]
    pub fn prepare(
        flow: &Flow,
        owner: Owner,
        opener: End,
        purpose: Purpose,
        need: Need,
    ) -> Result<&'static mut Self, DropReason> {
        let new = Self::current().ok_or(DropReason::NatTableFull)?;
        (new.owner, new.need) = (owner, need);
        new.start(flow, opener, purpose);
        match find_room() {
            0 => Self::current().ok_or(DropReason::NatTableFull),
            code if code == DropReason::NatShareSpent as u32 => Err(DropReason::NatShareSpent),
            _ => Err(DropReason::NatTableFull),
        }
    }

    #[inline(never)]
    fn start(&mut self, flow: &Flow, opener: End, purpose: Purpose) {
        self.key = *flow;
        self.inside = *flow;
        self.record = Connection::new(flow, opener, purpose, clock::now());
        self.held = if self.owner == Owner::Pod { shares::held_by(&flow.local) } else { 0 };
    }

    #[inline(never)]
    pub fn insert(&self) -> Insertion {
        match table(self.owner).insert(&self.key, &self.record, BPF_NOEXIST.into()) {
            Ok(()) => {}
            Err(error) if error == -EEXIST => return Insertion::KeyTaken,
            Err(_) => return Insertion::TableFull,
        }
        shares::count(self.owner, &self.record.inside, 1);
        if self.record.slot != 0
            && let Some(slot) = slots::key_in(self.owner, self.record.slot - 1)
        {
            *slot = self.key;
        }
        Insertion::Done
    }

    /// Removes the record that [`Self::insert`] has just added.
    #[inline(always)]
    pub fn withdraw(&self) {
        if table(self.owner).remove(&self.key).is_ok() {
            shares::count(self.owner, &self.record.inside, -1);
        }
    }
}

/// Returns the number of the reason why there is no room, or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn find_room() -> u32 {
    let found = NewRecord::current().ok_or(DropReason::NatTableFull).and_then(slots::find_room);
    found.map_or_else(|reason| reason as u32, |()| 0)
}
