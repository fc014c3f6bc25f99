//! Finds the destination class of a peer's address.

use aya_ebpf::btf_maps::lpm_trie::Key;
use eniac_common::{Address, DestinationClass, Family};

use crate::clock;
use crate::maps::DESTINATION_CLASSES;
use crate::scratch::{Part, Scratch};

/// This CPU's latest results, indexed by a hash. A lookup in the trie costs as much as all the rest of accounting.
const RECENT: Scratch<[Classified; 16]> = Scratch::at(Part::RecentClasses);

#[repr(C)]
struct Classified {
    address: Address,
    /// The result is used only within this kernel tick.
    tick: u32,
    class: DestinationClass,
}

/// Returns the class of an address that is reached through an ENI.
#[inline(never)]
pub fn classify(peer: &Address) -> DestinationClass {
    // SAFETY: only this function borrows the memory, and zero is valid for every field.
    let Some(recent) = (unsafe { RECENT.borrow() }) else { return DestinationClass::Outside };
    let entry = &mut recent[(peer.sum().wrapping_mul(0x9e37_79b9) >> 28) as usize];
    let tick = clock::tick() as u32;
    if entry.tick != tick || !entry.address.is(peer) {
        entry.address = *peer;
        entry.tick = tick;
        entry.class =
            DESTINATION_CLASSES.get(&Key::new(128, *peer)).copied().unwrap_or(DestinationClass::Outside);
    }
    entry.class
}
