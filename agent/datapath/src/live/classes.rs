//! Finds the destination class of an address, as the programs would.

use std::net::IpAddr;

use aya::maps::MapData;
use aya::maps::lpm_trie::{Key, LpmTrie};
use eniac_common::{Address, DestinationClass};
use eniac_linux::Error;

use super::Live;

/// The map's values are read as bytes, because root can write any byte into a pinned map.
pub struct ClassView(LpmTrie<MapData, Address, u8>);

impl Live {
    pub fn destination_classes(&self) -> Result<ClassView, Error> {
        self.pins.open_as("destination_classes").map(ClassView)
    }
}

impl ClassView {
    /// Returns the class of an address that is reached through an ENI.
    pub fn of(&self, address: IpAddr) -> DestinationClass {
        let number = self.0.get(&Key::new(128, address.into()), 0).ok();
        let class = number.and_then(|number| DestinationClass::ALL.get(usize::from(number)).copied());
        class.unwrap_or(DestinationClass::Outside)
    }
}
