//! Keeping the maps that the agent fills equal to the wanted state, and reading the counters.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::net::Ipv4Addr;

use aya::Pod as Plain;
use aya::maps::lpm_trie::{Key, LpmTrie};
use aya::maps::{self, Array, Map, MapData, MapError, PerCpuHashMap, PerCpuValues};
use eniac_common::{
    Address, AddressUse, Card, Config, Direct, DropReason, Eni, EniKind, EniRole, Event, OwnedAddress, Pod,
    text,
};
use eniac_ipam::EniId;

use crate::error::{Doing, Error};
use crate::load::Pins;
use crate::netlink::Link;
use crate::{Wanted, WantedEni};

/// IPv4 ranges lie under `::ffff:0:0/96`.
const MAPPED_PREFIX: u32 = 96;

/// Totals over all CPUs since the maps were made, by label.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    pub drops: BTreeMap<&'static str, u64>,
    pub events: BTreeMap<&'static str, u64>,
}

pub(crate) struct Maps {
    config: Array<MapData, Config>,
    written_config: Option<Config>,
    direct: LpmTrie<MapData, Address, Direct>,
    written_direct: Option<HashMap<(u32, Address), Direct>>,
    cards: Mirror<u32, Card>,
    enis: Mirror<u32, Eni>,
    addresses: Mirror<Address, OwnedAddress>,
    pods: Mirror<Address, Pod>,
    drops: PerCpuHashMap<MapData, DropReason, u64>,
    events: PerCpuHashMap<MapData, Event, u64>,
}

impl Maps {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self {
            config: typed(pins, "config")?,
            written_config: None,
            direct: typed(pins, "direct")?,
            written_direct: None,
            cards: Mirror::open(pins, "cards")?,
            enis: Mirror::open(pins, "enis")?,
            addresses: Mirror::open(pins, "addresses")?,
            pods: Mirror::open(pins, "pods")?,
            drops: with_counters(typed(pins, "drops")?, DropReason::ALL)?,
            events: with_counters(typed(pins, "events")?, Event::ALL)?,
        })
    }

    /// Writes only what differs, and each entry after those that it refers to.
    ///
    /// After a lost checkpoint, the pinned entries may know more than the agent does until EC2's reads have
    /// caught up. So an entry with an unknown part does not replace one that is there.
    pub fn sync(&mut self, wanted: &Wanted<'_>, links: &BTreeMap<EniId, Link>) -> Result<(), Error> {
        let linked = || wanted.enis.iter().filter_map(|eni| Some((eni, links.get(&eni.held.eni.id)?)));
        let unplaced: HashSet<Address> =
            wanted.pods.iter().filter(|pod| pod.eni.is_none()).map(|pod| pod.address.into()).collect();
        let enis: HashMap<_, _> = linked().map(|(eni, link)| (link.index, eni_entry(eni, link))).collect();
        let spares_eni = |index: &u32| {
            enis.get(index)
                .map_or(!unplaced.is_empty(), |eni| eni.role == EniRole::Pods && eni.gateway.ipv4 == [0; 4])
        };
        self.enis.sync(&enis, spares_eni)?;
        self.sync_direct(wanted)?;
        let primary = linked().find(|(eni, _)| eni.role == EniRole::Primary);
        self.sync_config(wanted, primary.map_or(0, |(_, link)| link.index))?;

        let addresses = linked().filter(|(eni, _)| eni.role != EniRole::Foreign).flat_map(|(eni, link)| {
            let pool = eni.held.eni.pod_addresses().filter(|_| eni.held.served);
            let owned =
                pool.map(|address| (address, AddressUse::Pods)).chain([(eni.address, AddressUse::Node)]);
            owned
                .map(|(address, used_by)| (address.into(), OwnedAddress { eni_ifindex: link.index, used_by }))
        });
        self.addresses.sync(&addresses.collect(), |_| false)?;
        let slots: HashMap<_, _> =
            wanted.enis.iter().map(|eni| (&eni.held.eni.id, eni.held.slot())).collect();
        let pods = wanted.pods.iter().map(|pod| {
            let slot = pod.eni.and_then(|eni| slots.get(eni));
            let entry = Pod {
                name: text(pod.name),
                veth: text(pod.veth),
                eni: text(pod.eni.map_or("", |eni| &eni.0)),
                eni_ifindex: pod.eni.and_then(|eni| links.get(eni)).map_or(0, |link| link.index),
                card: slot.map_or(0, |slot| slot.card.0),
                device: slot.map_or(0, |slot| slot.device.0),
            };
            (pod.address.into(), entry)
        });
        self.pods.sync(&pods.collect(), |address| unplaced.contains(address))?;
        self.cards
            .sync(&wanted.cards.iter().map(|(index, card)| (index.0.into(), *card)).collect(), |_| false)
    }

    pub fn pool(&self) -> Result<Vec<Ipv4Addr>, Error> {
        let owned: Vec<_> =
            self.addresses.map.iter().collect::<Result<_, _>>().doing("read the map addresses")?;
        Ok(owned
            .iter()
            .filter(|(_, it)| it.used_by == AddressUse::Pods)
            .map(|(address, _)| address.ipv4.into())
            .collect())
    }

    fn sync_config(&mut self, wanted: &Wanted<'_>, primary_ifindex: u32) -> Result<(), Error> {
        let config = Config {
            node_address: wanted.node_address.into(),
            primary_ifindex,
            timeouts: wanted.snat.timeouts,
            ports: wanted.snat.ports,
            node_ports: wanted.snat.node_ports,
            snat: wanted.snat.enabled,
            keep_port: wanted.snat.keep_port,
            _pad: [0; 2],
        };
        if self.written_config != Some(config) {
            self.config.set(0, config, 0).doing("write the map config")?;
            self.written_config = Some(config);
        }
        Ok(())
    }

    fn sync_direct(&mut self, wanted: &Wanted<'_>) -> Result<(), Error> {
        let ranges = wanted.direct.iter();
        let ranges: HashMap<_, _> = ranges
            .map(|(net, why)| ((MAPPED_PREFIX + u32::from(net.prefix_len()), net.network().into()), *why))
            .collect();
        if self.written_direct.as_ref() == Some(&ranges) {
            return Ok(());
        }
        for ((length, address), why) in &ranges {
            self.direct.insert(&Key::new(*length, *address), why, 0).doing("write the map direct")?;
        }
        let present: Vec<_> = self.direct.keys().collect::<Result<_, _>>().doing("read the map direct")?;
        for key in present.iter().filter(|key| !ranges.contains_key(&(key.prefix_len(), key.data()))) {
            self.direct.remove(key).doing("remove from the map direct")?;
        }
        self.written_direct = Some(ranges);
        Ok(())
    }

    pub fn counters(&self) -> Result<Counters, Error> {
        Ok(Counters {
            drops: totals(&self.drops, DropReason::ALL, DropReason::label)?,
            events: totals(&self.events, Event::ALL, Event::label)?,
        })
    }
}

fn eni_entry(wanted: &WantedEni<'_>, link: &Link) -> Eni {
    let (eni, slot) = (&wanted.held.eni, wanted.held.slot());
    Eni {
        id: text(&eni.id.0),
        link: text(&link.name),
        card: slot.card.0,
        device: slot.device.0,
        kind: match eni.kind {
            eniac_ipam::EniKind::Interface => EniKind::Interface,
            eniac_ipam::EniKind::Efa => EniKind::Efa,
            eniac_ipam::EniKind::Trunk => EniKind::Trunk,
            eniac_ipam::EniKind::EfaOnly | eniac_ipam::EniKind::Other => EniKind::Other,
        },
        role: wanted.role,
        // A redirect to no gateway would be sent as a broadcast.
        up: link.has_carrier && wanted.gateway().is_some(),
        _pad: 0,
        address: wanted.address.into(),
        gateway: wanted.gateway().unwrap_or(Ipv4Addr::UNSPECIFIED).into(),
        mac: eni.mac.0,
        mtu: link.mtu.try_into().unwrap_or(u16::MAX),
    }
}

pub(crate) fn typed<T: TryFrom<Map, Error = MapError>>(pins: &Pins, name: &str) -> Result<T, Error> {
    Map::from_map_data(pins.open(name)?).and_then(T::try_from).doing(format!("open the map {name}"))
}

/// Creates the counters that are missing, and leaves the others their counts.
fn with_counters<K: Plain>(
    mut map: PerCpuHashMap<MapData, K, u64>,
    keys: &[K],
) -> Result<PerCpuHashMap<MapData, K, u64>, Error> {
    let cpus = aya::util::nr_cpus().map_err(|(_, error)| error).doing("count the CPUs")?;
    for key in keys {
        if matches!(map.get(key, 0), Err(MapError::KeyNotFound)) {
            let zeros = PerCpuValues::try_from(vec![0; cpus]).doing("make a counter")?;
            map.insert(key, zeros, 0).doing("create a counter")?;
        }
    }
    Ok(map)
}

fn totals<K: Plain>(
    map: &PerCpuHashMap<MapData, K, u64>,
    keys: &[K],
    label: fn(K) -> &'static str,
) -> Result<BTreeMap<&'static str, u64>, Error> {
    keys.iter().map(|key| Ok((label(*key), map.get(key, 0).doing("read a counter")?.iter().sum()))).collect()
}

/// A hash map and what it is known to hold, so that an unchanged entry costs no system call.
struct Mirror<K: Plain, V: Plain> {
    name: &'static str,
    map: maps::HashMap<MapData, K, V>,
    /// `None` for an entry that an earlier run left.
    known: HashMap<K, Option<V>>,
}

impl<K: Plain + Eq + Hash, V: Plain + PartialEq> Mirror<K, V> {
    fn open(pins: &Pins, name: &'static str) -> Result<Self, Error> {
        let map: maps::HashMap<MapData, K, V> = typed(pins, name)?;
        let known = map.keys().map(|key| key.map(|key| (key, None))).collect::<Result<_, _>>();
        Ok(Self { name, known: known.doing(format!("read the map {name}"))?, map })
    }

    /// An entry that is there stays as it is if `spares` holds for its key.
    fn sync(&mut self, wanted: &HashMap<K, V>, spares: impl Fn(&K) -> bool) -> Result<(), Error> {
        for (key, value) in wanted {
            if self.known.get(key).is_none_or(|known| known.as_ref() != Some(value) && !spares(key)) {
                self.map.insert(key, value, 0).doing(format!("write the map {}", self.name))?;
                self.known.insert(*key, Some(*value));
            }
        }
        let unwanted = self.known.keys().filter(|key| !wanted.contains_key(key) && !spares(key));
        for key in unwanted.copied().collect::<Vec<_>>() {
            // Someone may have removed it by hand.
            if !matches!(self.map.get(&key, 0), Err(MapError::KeyNotFound)) {
                self.map.remove(&key).doing(format!("remove from the map {}", self.name))?;
            }
            self.known.remove(&key);
        }
        Ok(())
    }
}
