//! The active leases, indexed so that adding or removing one pod does not have to read every other lease.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::Ipv4Addr;
use std::ops::Deref;

use eniac_model::{EniId, Lease, Sandbox};
use ipnet::{Ipv4AddrRange, Ipv4Net};
use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(from = "BTreeMap<Ipv4Addr, Lease>")]
pub(crate) struct LeaseTable {
    leases: BTreeMap<Ipv4Addr, Lease>,
    /// A summary of each /28 that has leases, by its first address.
    summaries: BTreeMap<Ipv4Addr, Summary>,
    by_sandbox: Index,
    by_veth: Index,
    /// The number of leases on each ENI. An ENI without leases has no entry.
    counts: BTreeMap<EniId, usize>,
}

/// The hash of one field of each lease, with that lease's address.
type Index = BTreeSet<(u64, Ipv4Addr)>;

/// The leases of one /28, which is the size of a delegated prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Summary {
    count: usize,
    /// The XOR of the leases' hashes, which changes whenever one of the leases does.
    digest: u64,
}

const SUMMARY_PREFIX_LENGTH: u8 = 28;

fn prefix_of(address: Ipv4Addr) -> Ipv4Net {
    Ipv4Net::new_assert(address, SUMMARY_PREFIX_LENGTH).trunc()
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// Returns every key at which the maps differ. Walking both maps in order is several times faster than looking up each
/// key.
pub(crate) fn differing_keys<V: PartialEq>(
    one: &BTreeMap<Ipv4Addr, V>,
    other: &BTreeMap<Ipv4Addr, V>,
) -> Vec<Ipv4Addr> {
    let mut keys = Vec::new();
    let mut others = other.iter().peekable();
    for (key, value) in one {
        while let Some((skipped, _)) = others.next_if(|(other_key, _)| *other_key < key) {
            keys.push(*skipped);
        }
        let same_key = others.next_if(|(other_key, _)| *other_key == key);
        if same_key.is_none_or(|(_, other_value)| other_value != value) {
            keys.push(*key);
        }
    }
    keys.extend(others.map(|(key, _)| *key));
    keys
}

impl LeaseTable {
    pub fn insert(&mut self, address: Ipv4Addr, lease: Lease) -> Option<Lease> {
        let previous = self.remove(&address);
        if let Some(eni) = &lease.eni {
            *self.counts.entry(eni.clone()).or_default() += 1;
        }
        let summary = self.summaries.entry(prefix_of(address).addr()).or_default();
        summary.count += 1;
        summary.digest ^= hash((address, &lease));
        self.by_sandbox.insert((hash(&lease.sandbox), address));
        self.by_veth.insert((hash(&lease.veth), address));
        self.leases.insert(address, lease);
        previous
    }

    pub fn remove(&mut self, address: &Ipv4Addr) -> Option<Lease> {
        let lease = self.leases.remove(address)?;
        let prefix = prefix_of(*address).addr();
        if let Some(Summary { count: count @ 2.., digest }) = self.summaries.remove(&prefix) {
            self.summaries
                .insert(prefix, Summary { count: count - 1, digest: digest ^ hash((address, &lease)) });
        }
        self.by_sandbox.remove(&(hash(&lease.sandbox), *address));
        self.by_veth.remove(&(hash(&lease.veth), *address));
        if let Some(eni) = &lease.eni
            && let Some(count @ 2..) = self.counts.remove(eni)
        {
            self.counts.insert(eni.clone(), count - 1);
        }
        Some(lease)
    }

    pub fn change(&mut self, address: Ipv4Addr, change: impl FnOnce(&mut Lease)) {
        if let Some(mut lease) = self.remove(&address) {
            change(&mut lease);
            self.insert(address, lease);
        }
    }

    pub fn address_of(&self, sandbox: &Sandbox) -> Option<Ipv4Addr> {
        self.find(&self.by_sandbox, hash(sandbox), |lease| lease.sandbox == *sandbox)
    }

    pub fn address_of_veth(&self, veth: &str) -> Option<Ipv4Addr> {
        self.find(&self.by_veth, hash(veth), |lease| lease.veth == veth)
    }

    fn find(&self, index: &Index, hash: u64, matches: impl Fn(&Lease) -> bool) -> Option<Ipv4Addr> {
        let candidates = index.range((hash, Ipv4Addr::UNSPECIFIED)..=(hash, Ipv4Addr::BROADCAST));
        candidates.map(|(_, address)| *address).find(|address| self.leases.get(address).is_some_and(&matches))
    }

    /// Returns the addresses whose leases differ from those in `other`.
    pub fn differences(&self, other: &Self) -> BTreeSet<Ipv4Addr> {
        let prefixes = differing_keys(&self.summaries, &other.summaries).into_iter().map(prefix_of);
        let addresses = prefixes.flat_map(|prefix| Ipv4AddrRange::new(prefix.network(), prefix.broadcast()));
        addresses.filter(|address| self.leases.get(address) != other.leases.get(address)).collect()
    }

    pub fn count_in(&self, block: Ipv4Net) -> usize {
        if block.prefix_len() == SUMMARY_PREFIX_LENGTH {
            self.summaries.get(&block.network()).map_or(0, |summary| summary.count)
        } else {
            self.leases.range(block.network()..=block.broadcast()).count()
        }
    }

    pub fn count_on(&self, eni: &EniId) -> usize {
        self.counts.get(eni).copied().unwrap_or(0)
    }
}

impl Deref for LeaseTable {
    type Target = BTreeMap<Ipv4Addr, Lease>;

    fn deref(&self) -> &Self::Target {
        &self.leases
    }
}

impl From<BTreeMap<Ipv4Addr, Lease>> for LeaseTable {
    fn from(leases: BTreeMap<Ipv4Addr, Lease>) -> Self {
        let mut table = Self::default();
        for (address, lease) in leases {
            table.insert(address, lease);
        }
        table
    }
}

impl Serialize for LeaseTable {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.leases.serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lease_count_of_each_eni_follows_every_change() {
        let enis = ["a", "b"].map(|id| EniId(id.into()));
        let mut table = LeaseTable::default();
        let lease_on = |eni: &EniId| Lease { eni: Some(eni.clone()), ..Lease::placeholder(0) };
        let counts = |table: &LeaseTable| enis.each_ref().map(|eni| table.count_on(eni));
        for address in [1, 2, 3, 3] {
            table.insert(address.into(), lease_on(&enis[0]));
        }
        assert_eq!(counts(&table), [3, 0]);
        table.insert(1.into(), lease_on(&enis[1]));
        table.change(2.into(), |lease| lease.eni = None);
        assert_eq!(counts(&table), [1, 1]);
        table.remove(&3.into());
        assert_eq!(counts(&table), [0, 1]);
        assert_eq!(LeaseTable::from(table.leases.clone()), table);
    }

    #[test]
    fn counts_and_differences_follow_the_leases_of_each_prefix() {
        let address = |last| Ipv4Addr::new(10, 0, 0, last);
        let table_of = |leases: &[(u8, &str)]| {
            let leases = leases.iter().map(|(last, name)| (address(*last), Lease::placeholder(name)));
            LeaseTable::from(leases.collect::<BTreeMap<_, _>>())
        };
        let before = table_of(&[(0, "a"), (15, "b"), (16, "c"), (17, "d")]);
        let counts = ["10.0.0.0/28", "10.0.0.32/28", "10.0.0.16/32"]
            .map(|block| before.count_in(block.parse().unwrap()));
        assert_eq!(counts, [2, 0, 1]);
        // Two pods have swapped their addresses, one is unchanged, one has gone and one is new.
        let after = table_of(&[(0, "b"), (15, "a"), (16, "c"), (40, "e")]);
        assert_eq!(after.differences(&before), [0, 15, 17, 40].map(address).into());
    }

    #[test]
    fn a_lease_is_found_by_its_sandbox_or_its_veth_until_it_is_removed() {
        let lease = Lease { veth: "eni1".into(), ..Lease::placeholder("web") };
        let address = Ipv4Addr::from(2);
        let mut table = LeaseTable::from(BTreeMap::from([
            (1.into(), Lease::placeholder("db")),
            (address, lease.clone()),
        ]));
        let found = |table: &LeaseTable| [table.address_of(&lease.sandbox), table.address_of_veth("eni1")];
        assert_eq!(found(&table), [Some(address); 2]);
        let before = table.clone();
        table.change(address, |lease| lease.striped = true);
        assert_eq!(table.differences(&before), [address].into());
        table.remove(&address);
        assert_eq!(found(&table), [None; 2]);
    }
}
