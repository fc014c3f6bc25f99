//! Tracks which addresses are leased and which are cooling.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};

use eniac_model::{Lease, Time, addresses_of};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::lease_table::{LeaseTable, differing_keys};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Leases {
    #[serde(rename = "held")]
    pub active: LeaseTable,
    /// When each cooling address was released. An address stays here until its cooldown has ended and it has been
    /// flushed.
    pub cooling: BTreeMap<Ipv4Addr, Time>,
    /// The IPv6 address that was leased with each cooling address.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub cooling_ipv6: BTreeMap<Ipv4Addr, Ipv6Addr>,
    /// The cooling addresses whose flush is in progress.
    #[serde(skip)]
    pub flushing: BTreeSet<Ipv4Addr>,
    /// The addresses that are configured on the node itself.
    #[serde(skip)]
    pub on_host: BTreeSet<Ipv4Addr>,
}

/// The complete new state of one address. It is written to the journal, so its serialised form must stay compatible.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeaseChange {
    address: Ipv4Addr,
    #[serde(rename = "held")]
    active: Option<Lease>,
    cooling: Option<Time>,
    cooling_ipv6: Option<Ipv6Addr>,
}

impl Leases {
    pub fn is_free(&self, address: Ipv4Addr) -> bool {
        !self.is_leased_or_cooling(address) && !self.on_host.contains(&address)
    }

    fn is_leased_or_cooling(&self, address: Ipv4Addr) -> bool {
        self.active.contains_key(&address) || self.cooling.contains_key(&address)
    }

    pub fn free_in(&self, block: Ipv4Net) -> usize {
        let range = block.network()..=block.broadcast();
        let cooling =
            self.cooling.range(range.clone()).filter(|(address, _)| !self.active.contains_key(address));
        let on_host = self.on_host.range(range).filter(|address| !self.is_leased_or_cooling(**address));
        addresses_of(block).count() - self.active.count_in(block) - cooling.count() - on_host.count()
    }

    /// The changes that turn `earlier` into `self`.
    pub fn changes_since(&self, earlier: &Self) -> Vec<LeaseChange> {
        let mut changed = self.active.differences(&earlier.active);
        changed.extend(differing_keys(&self.cooling, &earlier.cooling));
        changed.extend(differing_keys(&self.cooling_ipv6, &earlier.cooling_ipv6));
        let change = |address| LeaseChange {
            address,
            active: self.active.get(&address).cloned(),
            cooling: self.cooling.get(&address).copied(),
            cooling_ipv6: self.cooling_ipv6.get(&address).copied(),
        };
        changed.into_iter().map(change).collect()
    }

    pub fn apply(&mut self, LeaseChange { address, active, cooling, cooling_ipv6 }: LeaseChange) {
        fn set<V>(map: &mut BTreeMap<Ipv4Addr, V>, address: Ipv4Addr, value: Option<V>) {
            match value {
                Some(value) => map.insert(address, value),
                None => map.remove(&address),
            };
        }
        match active {
            Some(lease) => self.active.insert(address, lease),
            None => self.active.remove(&address),
        };
        set(&mut self.cooling, address, cooling);
        set(&mut self.cooling_ipv6, address, cooling_ipv6);
    }
}
