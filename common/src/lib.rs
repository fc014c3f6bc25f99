//! What the programs and the agent share: map keys, map values and drop reasons.
//!
//! Field and variant names reach users through BTF in `bpftool map dump`, and are promised to them.
//! Byte layouts are not, but changing one, or adding a variant, means a new [`LAYOUT_VERSION`].
#![no_std]

mod address;
mod branch;
mod cache;
mod card;
mod counters;
mod monitor;
mod nat;
mod node;

pub use address::{Address, Family, IPV6_ROUTER, Text, characters, text};
pub use branch::{Branch, MOST_VLANS, STRICT_MARK, VlanRouter};
pub use cache::{
    CacheControl, CacheMode, Crossing, LEASE_SECONDS, LinkKind, OnceCached, Party, Reset, SECOND_NS,
    Shortcut, YoungFlow,
};
pub use card::{Card, Guard, Lanes, MOST_CARDS, MOST_LANES, Meter};
pub use counters::{CacheCount, DropReason, Event};
pub use monitor::{DroppedFlow, MOST_DROPPED_FLOWS, Tally};
pub use nat::{Flow, Fragment, FragmentKey, Mapping, NatLoad, Outside, Protocol, State, Timeouts};
pub use node::{AddressUse, Config, Direct, Eni, EniKind, EniRole, Families, OwnedAddress, Pod, PortRange};

/// Names the folder of pins. An agent that finds another number converts the maps by their fields' names, so
/// in a field that is new, zero must mean what its absence did.
pub const LAYOUT_VERSION: u32 = 1;

#[cfg(feature = "user")]
mod pod {
    use super::*;

    macro_rules! plain_data {
        ($($name:ty = $size:literal),* $(,)?) => {$(
            // Fails on a change of layout, which needs a new LAYOUT_VERSION.
            const _: () = assert!(size_of::<$name>() == $size);
            // SAFETY: the type has a C layout without padding or pointers. Its enums are read back only
            // from maps of this LAYOUT_VERSION, into which no release writes another variant.
            unsafe impl aya::Pod for $name {}
        )*};
    }

    plain_data! {
        Address = 16, CacheControl = 16, Card = 64, Config = 44, Crossing = 20, Crossing<Address> = 44, Direct = 4, DropReason = 4,
        DroppedFlow = 48, Families = 20, Eni = 88, Event = 4, Flow = 40, Lanes = 132, LinkKind = 4, Mapping = 28, Meter = 64, NatLoad = 16, OnceCached = 32, Outside = 20,
        OwnedAddress = 8, Pod = 184, Shortcut = 80, Shortcut<Address> = 104, Tally = 24, VlanRouter = 12,
    }
}
