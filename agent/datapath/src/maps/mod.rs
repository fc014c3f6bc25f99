//! Keeps the maps that the agent fills equal to the desired state, and reads the counters.

mod accounting;
mod entries;
mod lanes;
pub(crate) mod team_snat;

use std::collections::{BTreeMap, HashSet};
use std::net::IpAddr;

use aya::maps::{Array, MapData, PerCpuHashMap};
use eniac_common::{
    Address, AddressUse, Card, Config, Direct, DropReason, Eni, EniRole, Event, Families, Guard, Lanes,
    OwnedAddress, Pod,
};
use eniac_linux::netlink::Link;
use eniac_linux::{Context, Error};
use eniac_model::datapath::{CardStats, DatapathStats, DesiredEni, DesiredPod, DesiredState, PreviousRanges};
use eniac_model::{CardIndex, EniId};
use foldhash::HashMap;

use self::accounting::AccountingMaps;
use self::entries::{addresses_of, card_entry, eni_entry, pod_entry};
use self::team_snat::TeamSnatMap;
use crate::clock;
use crate::counters::{totals, with_counters};
use crate::limiting::Limiting;
use crate::meters::Meters;
use crate::pins::Pins;
use crate::synced_map::{SyncedMap, SyncedRanges};

pub(crate) struct Maps {
    config: Array<MapData, Config>,
    written_config: Option<Config>,
    families: Array<MapData, Families>,
    written_families: Option<Families>,
    /// Set when pods' traffic starts to be translated to an egress address that was not in use before. The caller
    /// clears it after it has added records for conntrack's existing flows to the NAT tables.
    pub has_new_egress: bool,
    /// The IPv6 address of the pod on each veth, by ifindex. This is `None` on a node without IPv6.
    ipv6_links: Option<SyncedMap<u32, Address>>,
    direct: SyncedRanges<Direct>,
    striped: SyncedRanges<u32>,
    team_snat: TeamSnatMap,
    lanes: SyncedMap<u32, Lanes>,
    cards: SyncedMap<u32, Card>,
    meters: Meters,
    enis: SyncedMap<u32, Eni>,
    addresses: SyncedMap<Address, OwnedAddress>,
    pods: SyncedMap<Address, Pod>,
    strict_links: SyncedMap<u32, Address>,
    accounting: AccountingMaps,
    drops: PerCpuHashMap<MapData, DropReason, u64>,
    events: PerCpuHashMap<MapData, Event, u64>,
}

impl Maps {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self {
            config: pins.open_as("config")?,
            written_config: None,
            families: pins.open_as("families")?,
            written_families: None,
            has_new_egress: false,
            ipv6_links: pins.have_ipv6().then(|| SyncedMap::open(pins, "ipv6_links")).transpose()?,
            direct: SyncedRanges::open(pins, "direct")?,
            striped: SyncedRanges::open(pins, "striped")?,
            team_snat: TeamSnatMap::open(pins)?,
            lanes: SyncedMap::open(pins, "lanes")?,
            meters: Meters::open(pins)?,
            cards: SyncedMap::open(pins, "cards")?,
            enis: SyncedMap::open(pins, "enis")?,
            addresses: SyncedMap::open(pins, "addresses")?,
            pods: SyncedMap::open(pins, "pods")?,
            strict_links: SyncedMap::open(pins, "strict_links")?,
            accounting: AccountingMaps::open(pins)?,
            drops: with_counters(pins.open_as("drops")?, DropReason::ALL)?,
            events: with_counters(pins.open_as("events")?, Event::ALL)?,
        })
    }

    pub fn eni_indexes(&self) -> impl Iterator<Item = u32> {
        self.enis.keys()
    }

    /// Whether the programs keep teams' pools apart, and so must be on every veth.
    pub fn has_teams(&self) -> bool {
        self.written_config.is_some_and(|config| config.teams)
    }

    /// Writes the entries that have changed. Each entry is written after the entries that it refers to.
    ///
    /// After a lost checkpoint, the pinned entries may be more complete than the agent's state until it has read the
    /// ENIs from EC2. So an entry whose ENI or gateway is still unknown does not replace an existing entry.
    pub fn sync(
        &mut self,
        desired: &DesiredState<'_>,
        links: &BTreeMap<EniId, Link>,
        limiting: &BTreeMap<EniId, Limiting>,
    ) -> Result<(), Error> {
        let linked = || desired.enis.iter().filter_map(|eni| Some((eni, links.get(&eni.eni.id)?)));
        let pods_without_eni: HashSet<Address> =
            desired.pods.iter().filter(|pod| pod.eni.is_none()).flat_map(addresses_of).collect();
        // The guard runs in tc until the XDP program is known to be attached.
        let guard = |eni: &DesiredEni<'_>| match limiting.get(&eni.eni.id) {
            _ if !eni.is_guarded => Guard::Off,
            Some(Limiting { guard: Guard::Xdp, .. }) => Guard::Xdp,
            _ => Guard::Tc,
        };
        let enis: HashMap<_, _> =
            linked().map(|(eni, link)| (link.index, eni_entry(eni, link, guard(eni)))).collect();
        let should_keep_eni = |index: &u32| {
            enis.get(index).map_or(!pods_without_eni.is_empty(), |eni| {
                eni.role == EniRole::Pods && eni.gateway.ipv4 == [0; 4]
            })
        };
        self.enis.sync(enis.clone(), should_keep_eni)?;
        self.direct.sync(desired.direct.iter().copied())?;
        self.striped.sync(desired.striped.iter().map(|range| (*range, 0)))?;
        let primary = linked().find(|(eni, _)| eni.role == EniRole::Primary);
        // Strict mode must be enforced even without a trunk, so use an ifindex that no link has. Zero would turn
        // strict-mode enforcement off.
        let trunk =
            desired.trunk().and_then(|trunk| links.get(&trunk.eni.id)).map_or(u32::MAX, |link| link.index);
        let trunk = if desired.pods.iter().any(|pod| pod.branch.is_some()) { trunk } else { 0 };
        // A team's pod whose ENI is unknown or gone keeps its entry, and so stays in its pool.
        let has_team_pod_without_eni =
            pods_without_eni.iter().any(|address| self.pods.get(address).is_some_and(|pod| pod.pool != 0));
        let has_teams = !desired.teams.is_empty() || has_team_pod_without_eni;
        self.team_snat.sync(desired, has_team_pod_without_eni)?;
        self.sync_config(desired, primary.map_or(0, |(_, link)| link.index), trunk, has_teams)?;
        let strict = desired.pods.iter().filter(|pod| pod.branch.is_some_and(|branch| branch.strict));
        let strict = strict.filter_map(|pod| Some((pod.link?.index, pod.address.into())));
        self.strict_links.sync(strict, |_| false)?;
        self.sync_ipv6(desired)?;
        self.accounting.sync(desired)?;

        let addresses = linked().filter(|(eni, _)| eni.role != EniRole::Foreign).flat_map(|(eni, link)| {
            let pool = eni.eni.pod_addresses().filter(|_| eni.serves_pods);
            let prefixes = eni.eni.ipv6_prefixes.iter().filter(|_| eni.serves_pods);
            let (on_host, pool): (Vec<_>, Vec<_>) =
                pool.partition(|address| desired.host_addresses.contains(address));
            let pool =
                pool.into_iter().map(Address::from).chain(prefixes.map(|prefix| prefix.network().into()));
            let own = on_host.into_iter().chain([eni.address]).map(Address::from);
            let own = own.chain(eni.eni.ipv6_address.map(Address::from));
            let owned = pool
                .map(|address| (address, AddressUse::Pods))
                .chain(own.map(|address| (address, AddressUse::Node)));
            owned.map(|(address, used_by)| (address, OwnedAddress { eni_ifindex: link.index, used_by }))
        });
        let broadcasts = linked().filter_map(|(eni, link)| {
            Some((
                eni.subnet?.broadcast().into(),
                OwnedAddress { eni_ifindex: link.index, used_by: AddressUse::Broadcast },
            ))
        });
        self.addresses.sync(addresses.chain(broadcasts), |_| false)?;
        let lanes = lanes::entries(&desired.pods, links);
        // Lanes are known only after the links have been reconciled.
        self.lanes.sync(lanes, |_| limiting.is_empty() || !pods_without_eni.is_empty())?;
        let place = |eni: &DesiredEni<'_>| (eni.slot, links.get(&eni.eni.id).map_or(0, |link| link.index));
        let places: HashMap<_, _> = desired.enis.iter().map(|eni| (&eni.eni.id, place(eni))).collect();
        let mut first_lanes = 0..;
        let pods = desired.pods.iter().flat_map(|pod| {
            let (slot, eni_ifindex) = pod.eni.and_then(|eni| places.get(eni)).copied().unzip();
            let striped_netns = pod.link.and_then(|link| link.peer_netns).filter(|_| pod.is_striped);
            let entry = Pod {
                eni_ifindex: eni_ifindex.unwrap_or(0),
                card: slot.map_or(0, |slot| slot.card.0),
                device: slot.map_or(0, |slot| slot.device.0),
                striped_netns: striped_netns.map_or(-1, |netns| netns.0),
                // Each pod starts on a different lane. Otherwise pods with one connection each would all use the first
                // lane.
                next_lane: striped_netns.and_then(|_| first_lanes.next()).unwrap_or(0),
                ..pod_entry(pod)
            };
            addresses_of(pod).map(move |address| (address, entry))
        });
        self.pods.sync(pods, |address| pods_without_eni.contains(address))
    }

    /// Writes the same entry as [`Self::sync`] for a pod that is not striped, not on a branch and has no IPv6. Returns
    /// false if the pod's address or ENI is not in the maps yet.
    pub fn add_plain_pod(&mut self, pod: &DesiredPod<'_>) -> Result<bool, Error> {
        let address = pod.address.into();
        let entry = pod_entry(pod);
        let owner = self.addresses.written(&address).filter(|owned| owned.used_by == AddressUse::Pods);
        // The pod's home is the ENI that owns its address: that ENI's ifindex, and its entry in the map `enis`.
        let home = owner.and_then(|owned| Some((owned.eni_ifindex, *self.enis.written(&owned.eni_ifindex)?)));
        let Some((eni_ifindex, eni)) = home.filter(|(_, eni)| eni.id == entry.eni) else { return Ok(false) };
        self.accounting.add_pod(pod)?;
        self.pods.write(address, Pod { eni_ifindex, card: eni.card, device: eni.device, ..entry })?;
        Ok(true)
    }

    fn sync_ipv6(&mut self, desired: &DesiredState<'_>) -> Result<(), Error> {
        let families = Families {
            ipv6_egress: desired.ipv6_egress.map_or(Address::NONE, Address::from),
            ipv6_node: desired.node_ipv6_address.map_or(Address::NONE, Address::from),
            ipv4_egress: desired.ipv4_egress,
            has_ipv6: self.ipv6_links.is_some(),
            _pad: [0; 2],
        };
        if self.written_families != Some(families) {
            let before = self.families.get(&0, 0).context("read the map families")?;
            self.has_new_egress |= (families.ipv4_egress && !before.ipv4_egress)
                || (desired.ipv6_egress.is_some() && families.ipv6_egress != before.ipv6_egress);
            self.families.set(0, families, 0).context("write the map families")?;
            self.written_families = Some(families);
        }
        let links = desired.pods.iter().filter_map(|pod| Some((pod.link?.index, pod.ipv6?.into())));
        self.ipv6_links.as_mut().map_or(Ok(()), |map| map.sync(links, |_| false))
    }

    /// Writes the map `cards`. A card's links share the meter that enforces its budget, so a card is paced only if all
    /// of its links are.
    pub fn sync_cards(
        &mut self,
        desired: &DesiredState<'_>,
        limiting: &BTreeMap<EniId, Limiting>,
    ) -> Result<(), Error> {
        let cards = desired.cards.iter().map(|(index, card)| {
            let enis = desired.enis.iter().filter(|eni| eni.slot.card == *index);
            let ours = enis.filter(|eni| eni.role != EniRole::Foreign);
            let links: Vec<_> = ours.filter_map(|eni| limiting.get(&eni.eni.id)).collect();
            let paced = !links.is_empty() && links.iter().all(|link| link.has_fq);
            (index.0.into(), card_entry(card, paced))
        });
        let cards: Vec<_> = cards.collect();
        cards.iter().try_for_each(|(index, card)| self.meters.create_for(*index, card))?;
        self.cards.sync(cards, |_| false)
    }

    /// Returns the pod addresses in the map `addresses`. An IPv6 address stands for its prefix.
    pub fn pool(&self) -> Result<Vec<IpAddr>, Error> {
        let owned: Vec<_> =
            self.addresses.map.iter().collect::<Result<_, _>>().context("read the map addresses")?;
        Ok(owned
            .iter()
            .filter(|(_, entry)| entry.used_by == AddressUse::Pods)
            .map(|(address, _)| (*address).into())
            .collect())
    }

    pub fn ranges(&self) -> Result<PreviousRanges, Error> {
        let excluded = self.direct.read()?.into_iter().filter(|(_, reason)| *reason == Direct::Excluded);
        Ok(PreviousRanges {
            striped: self.striped.read()?.into_iter().map(|(range, _)| range).collect(),
            excluded: excluded.map(|(range, _)| range).collect(),
        })
    }

    fn sync_config(
        &mut self,
        desired: &DesiredState<'_>,
        primary_ifindex: u32,
        trunk_ifindex: u32,
        has_teams: bool,
    ) -> Result<(), Error> {
        let config = Config {
            pickup_from: self.pickup_from(desired)?,
            node_address: desired.node_address.into(),
            primary_ifindex,
            trunk_ifindex,
            timeouts: desired.snat.timeouts,
            ports: desired.snat.ports,
            node_ports: desired.snat.node_ports,
            snat: desired.snat.enabled,
            keep_port: desired.snat.keep_port,
            striping: !desired.striped.is_empty()
                || desired.pods.iter().any(|pod| pod.is_striped)
                || (has_teams && desired.ipv4_egress),
            teams: has_teams,
            _pad: [0; 3],
            limiting: desired.enis.iter().any(|eni| eni.is_guarded)
                || desired
                    .cards
                    .values()
                    .any(|card| card.egress_budget.is_some() || card.ingress_budget.is_some()),
        };
        if self.written_config != Some(config) {
            self.config.set(0, config, 0).context("write the map config")?;
            self.written_config = Some(config);
        }
        Ok(())
    }

    /// Returns the second from which the programs may assume that every inbound connection has a record.
    ///
    /// Pods that started before eniac may have inbound connections without a record. Once the established timeout has
    /// passed, each such connection has either had a packet, and so got its record, or has expired.
    fn pickup_from(&self, desired: &DesiredState<'_>) -> Result<u32, Error> {
        let known =
            self.written_config.map_or_else(|| self.config.get(&0, 0).context("read the map config"), Ok)?;
        // 0 means that no agent has set the value yet. With no pods, second 1 is used, which has already passed.
        Ok(match known.pickup_from {
            0 if desired.pods.is_empty() => 1,
            0 => clock::now()?.seconds.saturating_add(desired.snat.timeouts.tcp),
            second => second,
        })
    }

    pub fn add_stats(
        &self,
        stats: &mut DatapathStats,
        cards: impl Iterator<Item = CardIndex>,
    ) -> Result<(), Error> {
        for card in cards {
            let is_paced = self.cards.written(&card.0.into()).is_some_and(|card| card.paced);
            let egress_drops = self.meters.egress_drops(card.0.into())?;
            let ingress_drops = self.meters.ingress_drops(card.0.into())?;
            stats.cards.insert(card, CardStats { is_paced, egress_drops, ingress_drops });
        }
        let owned = |(label, count): (&str, u64)| (label.to_owned(), count);
        stats.drops =
            totals(&self.drops, DropReason::ALL, DropReason::label)?.into_iter().map(owned).collect();
        stats.events = totals(&self.events, Event::ALL, Event::label)?.into_iter().map(owned).collect();
        Ok(())
    }
}
