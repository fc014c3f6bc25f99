//! What an instance type allows.

use std::collections::BTreeMap;

use crate::CardIndex;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The ENI's own address, each secondary address and each prefix count as one.
    pub addresses_per_eni: usize,
    /// Only Nitro instances take prefixes.
    pub is_nitro: bool,
    pub cards: BTreeMap<CardIndex, CardLimits>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CardLimits {
    pub slots: u16,
    /// False for a card that takes `efa-only` interfaces alone.
    pub carries_ip: bool,
}

impl Limits {
    /// How many secondary addresses or prefixes one ENI can hold.
    pub fn blocks_per_eni(&self) -> usize {
        self.addresses_per_eni.saturating_sub(1)
    }
}
