//! Per-CPU scratch memory, for data that does not fit the 512 bytes of BPF stack that a program and its functions
//! share. Each value is one entry of the map `scratch`, because a program may use only so many maps. That map is not
//! pinned, because nothing in it has to outlast the programs.
//!
//! # The borrowing rule
//!
//! Every lookup returns the same memory, and the compiler cannot see that. A wrapper like `RefCell` cannot enforce
//! exclusive access either, because `bpf_loop` callbacks and global functions must look the memory up for themselves.
//! So the functions that return references are `unsafe`, and their callers follow this rule:
//!
//! - A reference must not be used after the same memory has been borrowed again, including by a function or callback
//!   that the caller runs. The caller borrows the memory again instead. A reference that is passed to a function is in
//!   use until that function returns.
//! - `edit_record` must not borrow scratch memory, because a packet can interrupt it. The other programs do not
//!   interrupt each other on one CPU.
//!
//! There is one known exception. [`release_held`](crate::nat::fragments::release_held) can run `to_eni` recursively,
//! which overwrites the IP header while the outer callers still have it as an argument. They never read it again.

use core::marker::PhantomData;

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;

type Memory = [u64; 64];

#[btf_map(name = "scratch")]
static SCRATCH: PerCpuArray<Memory, { Part::Accounting as usize + 1 }> = PerCpuArray::new();

/// The entries of the map `scratch`. Each belongs to one [`Scratch`] constant.
#[derive(Clone, Copy)]
pub enum Part {
    NewRecord,
    UnreportedLoad,
    PortSearch,
    XfrmSearch,
    IpsecCheck,
    CrcChange,
    PolicyCheck,
    LatestDatagram,
    DropRecord,
    RecentClasses,
    /// This is the last part.
    Accounting,
}

/// The place of a `T` in each CPU's scratch memory.
pub struct Scratch<T>(Part, PhantomData<T>);

impl<T> Scratch<T> {
    pub const fn at(part: Part) -> Self {
        assert!(size_of::<T>() <= size_of::<Memory>() && align_of::<T>() <= align_of::<Memory>());
        Self(part, PhantomData)
    }

    /// Returns this CPU's value, which starts as zeros.
    #[inline(always)]
    pub fn pointer(self) -> Option<*mut T> {
        SCRATCH.get_ptr_mut(self.0 as u32).map(<*mut Memory>::cast)
    }

    /// Borrows this CPU's value.
    ///
    /// # Safety
    /// The caller must follow the [borrowing rule](self). The memory starts as zeros, so the caller must write a field
    /// for which zero is not valid before it reads that field.
    #[inline(always)]
    pub unsafe fn borrow(self) -> Option<&'static mut T> {
        // SAFETY: the memory is this CPU's and is never freed. The caller guarantees that no other reference is in use.
        self.pointer().map(|value| unsafe { &mut *value })
    }
}
