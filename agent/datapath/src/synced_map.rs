//! Maps that remember what they hold, so that an unchanged entry costs no system call.

use std::hash::Hash;

use aya::Pod as Plain;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{self, MapData, MapError};
use eniac_common::Address;
use eniac_linux::{Context, Error};
use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net};

use crate::pins::Pins;

/// The length of the prefix `::ffff:0:0/96`, under which the maps store IPv4 ranges.
pub(crate) const MAPPED_PREFIX: u32 = 96;

pub(crate) struct SyncedMap<K: Plain, V: Plain> {
    name: &'static str,
    pub map: maps::HashMap<MapData, K, V>,
    /// Each key's value, and the number of the last call of `sync` (a *round*) in which the key was desired. The value
    /// is `None` for an entry that an earlier agent left.
    known: HashMap<K, (Option<V>, u64)>,
    round: u64,
}

impl<K: Plain + Eq + Hash, V: Plain + PartialEq> SyncedMap<K, V> {
    pub fn open(pins: &Pins, name: &'static str) -> Result<Self, Error> {
        let map: maps::HashMap<MapData, K, V> = pins.open_as(name)?;
        let known = map.keys().map(|key| key.map(|key| (key, (None, 0)))).collect::<Result<_, _>>();
        Ok(Self { name, known: known.context(format!("read the map {name}"))?, map, round: 0 })
    }

    pub fn written(&self, key: &K) -> Option<&V> {
        self.known.get(key)?.0.as_ref()
    }

    /// Like [`Self::written`], but also returns an entry that an earlier agent left.
    pub fn get(&self, key: &K) -> Option<V> {
        self.known.get(key)?.0.or_else(|| self.map.get(key, 0).ok())
    }

    pub fn keys(&self) -> impl Iterator<Item = K> {
        self.known.keys().copied()
    }

    /// Makes the map equal to `desired`. An existing entry is neither changed nor removed if `should_keep` is true for
    /// its key. If a key is repeated, its first value is used.
    pub fn sync(
        &mut self,
        desired: impl IntoIterator<Item = (K, V)>,
        should_keep: impl Fn(&K) -> bool,
    ) -> Result<(), Error> {
        self.round += 1;
        let mut refused = Vec::new();
        for (key, value) in desired {
            match self.known.get_mut(&key) {
                Some((known, round))
                    if *round == self.round || *known == Some(value) || should_keep(&key) =>
                {
                    *round = self.round
                }
                Some(_) => self.write(key, value)?,
                None => {
                    if self.write(key, value).is_err() {
                        refused.push((key, value));
                    }
                }
            }
        }
        let obsolete =
            self.known.iter().filter(|(key, (_, round))| *round != self.round && !should_keep(key));
        for key in obsolete.map(|(key, _)| *key).collect::<Vec<_>>() {
            // An operator may have removed the entry from the map.
            if !matches!(self.map.get(&key, 0), Err(MapError::KeyNotFound)) {
                self.map.remove(&key).context(format!("remove from the map {}", self.name))?;
            }
            self.known.remove(&key);
        }
        // Retry the failed inserts, since the removals may have freed space in a full map.
        refused.into_iter().try_for_each(|(key, value)| self.write(key, value))
    }

    pub fn write(&mut self, key: K, value: V) -> Result<(), Error> {
        self.map.insert(key, value, 0).context(format!("write the map {}", self.name))?;
        self.known.insert(key, (Some(value), self.round));
        Ok(())
    }
}

/// Like [`SyncedMap`], but for a longest-prefix-match map of address ranges.
pub(crate) struct SyncedRanges<V> {
    name: &'static str,
    map: LpmTrie<MapData, Address, V>,
    /// The ranges of the last write, and whether it removed all others.
    written: Option<(Ranges<V>, bool)>,
}

type Ranges<V> = HashMap<(u32, Address), V>;

fn by_key<V>(ranges: impl Iterator<Item = (impl Into<IpNet>, V)>) -> Ranges<V> {
    let key = |net: IpNet| {
        let offset = if net.addr().is_ipv4() { MAPPED_PREFIX } else { 0 };
        (offset + u32::from(net.prefix_len()), net.network().into())
    };
    ranges.map(|(net, value)| (key(net.into()), value)).collect()
}

impl<V: Plain + PartialEq> SyncedRanges<V> {
    pub fn open(pins: &Pins, name: &'static str) -> Result<Self, Error> {
        Ok(Self { name, map: pins.open_as(name)?, written: None })
    }

    /// Returns the IPv4 ranges.
    pub fn read(&self) -> Result<Vec<(Ipv4Net, V)>, Error> {
        let entries: Vec<_> =
            self.map.iter().collect::<Result<_, _>>().context(format!("read the map {}", self.name))?;
        let ranges = entries.into_iter().filter_map(|(key, value)| {
            let length = key.prefix_len().checked_sub(MAPPED_PREFIX)?;
            Some((Ipv4Net::new(key.data().ipv4.into(), length as u8).ok()?, value))
        });
        Ok(ranges.collect())
    }

    pub fn sync(&mut self, ranges: impl Iterator<Item = (impl Into<IpNet>, V)>) -> Result<(), Error> {
        self.write(by_key(ranges), true)
    }

    /// Like [`Self::sync`], but keeps the map's other ranges.
    pub fn extend(&mut self, ranges: impl Iterator<Item = (impl Into<IpNet>, V)>) -> Result<(), Error> {
        self.write(by_key(ranges), false)
    }

    fn write(&mut self, ranges: Ranges<V>, removes_others: bool) -> Result<(), Error> {
        let name = self.name;
        if self
            .written
            .as_ref()
            .is_some_and(|(written, removed)| *written == ranges && *removed == removes_others)
        {
            return Ok(());
        }
        self.written = None;
        for ((length, address), value) in &ranges {
            self.map
                .insert(&Key::new(*length, *address), value, 0)
                .context(format!("write the map {name}"))?;
        }
        let present: Vec<_> =
            self.map.keys().collect::<Result<_, _>>().context(format!("read the map {name}"))?;
        let others = present.iter().filter(|key| !ranges.contains_key(&(key.prefix_len(), key.data())));
        for key in others.filter(|_| removes_others) {
            self.map.remove(key).context(format!("remove from the map {name}"))?;
        }
        self.written = Some((ranges, removes_others));
        Ok(())
    }
}
