//! Reading the pinned maps from outside the agent, which need not be running.

mod classes;
mod direct;
mod flows;
mod monitor;
mod network;
mod policy;
mod route;

use std::collections::{BTreeMap, BTreeSet};

pub use crate::route::Route;
use aya::Pod as Plain;
use aya::maps::Array;
pub use classes::ClassView;
pub use direct::{DirectView, ServiceView};
use eniac_common::{
    Address, CacheControl, CacheMode, Card, Config, Direct, Eni, Families, Lanes, LinkKind, OwnedAddress,
    Pod, VlanGateway,
};
use eniac_linux::netlink::Netlink;
use eniac_linux::{Context, Error};
use eniac_model::Problem;
use eniac_model::flow_log::Update;
use eniac_model::link::RoutedLink;
pub use flows::Translation;
use ipnet::Ipv4Net;
pub use monitor::{Dropped, Drops, Monitor};
pub use network::describe_network;
pub use policy::PolicyView;

pub use crate::cache::tables::CachedFlow;
use crate::flow_log::FlowLog;
use crate::from_bytes::FromBytes;
use crate::maps::team_snat::TeamSnatMap;
use crate::pins::Pins;
use crate::synced_map::SyncedRanges;
use crate::typed_map::TypedMap;
use crate::{clock, sysctls};

/// Access to the pinned maps and the links of this node.
pub struct Live {
    pins: Pins,
    netlink: Netlink,
}

/// The maps that the agent fills. Links are known by their ifindex.
pub struct Tables {
    pub config: Config,
    pub families: Families,
    pub enis: BTreeMap<u32, Eni>,
    pub cards: BTreeMap<u32, Card>,
    pub addresses: BTreeMap<Address, OwnedAddress>,
    pub pods: BTreeMap<Address, Pod>,
    pub lanes: BTreeMap<u32, Lanes>,
    /// The destinations that pods reach without SNAT.
    pub direct: Vec<(Ipv4Net, Direct)>,
    pub striped: Vec<Ipv4Net>,
    /// The destinations for which a team's pods get the node's SNAT, each with the number of the team's pool.
    pub team_snat: Vec<(u64, Ipv4Net)>,
    /// The branch pods whose gateway has not answered ARP.
    pub pods_without_gateway: BTreeSet<Address>,
    /// The ifindexes of the links that cached flows may use, or `None` while nothing is being cached.
    pub cached_links: Option<BTreeSet<u32>>,
}

impl Tables {
    /// Reads the sysctls that eniac has set for the node and for these ENIs and pods.
    pub fn sysctls(&self) -> Vec<sysctls::Reading> {
        sysctls::readings(self.enis.values(), self.pods.values(), self.families.has_ipv6)
    }
}

impl Live {
    pub fn open() -> Result<Self, Error> {
        let pins = Pins::of_this_release()?;
        if !Pins::root().exists() || !pins.are_current() {
            return Err(Error::new(
                format!("eniac has no maps at {}", Pins::root().display()),
                "Run this as root, on a node where the agent has run since it booted. `eniac doctor` says why it has not.",
            ));
        }
        Ok(Self { pins, netlink: Netlink::connect()? })
    }

    pub fn tables(&self) -> Result<Tables, Error> {
        let pods: BTreeMap<Address, Pod> = self.entries("pods")?;
        let gateways: BTreeMap<u32, VlanGateway> = self.entries("vlan_routers")?;
        let mut pods_without_gateway = BTreeSet::new();
        for (address, Pod { branch, .. }) in pods.iter().filter(|(_, pod)| pod.branch.vlan != 0) {
            if gateways.get(&branch.vlan.into()).is_none_or(|gateway| gateway.branch_mac != branch.mac) {
                pods_without_gateway.insert(*address);
            }
        }
        let control: CacheControl = self.only_entry("cache_control")?;
        let is_caching = control.mode == CacheMode::On && control.attended_until_ns > clock::nanoseconds()?;
        let cached_links: BTreeMap<u32, LinkKind> = self.entries("cache_links")?;
        Ok(Tables {
            config: self.only_entry("config")?,
            families: self.only_entry("families")?,
            enis: self.entries("enis")?,
            cards: self.entries("cards")?,
            addresses: self.entries("addresses")?,
            lanes: self.entries("lanes")?,
            direct: self.ranges("direct")?,
            striped: self.ranges::<u32>("striped")?.into_iter().map(|(range, _)| range).collect(),
            team_snat: TeamSnatMap::open(&self.pins)?.read()?,
            cached_links: is_caching.then(|| cached_links.into_keys().collect()),
            pods,
            pods_without_gateway,
        })
    }

    /// Starts the flow log, and returns it with the connections that are already in it.
    pub fn flow_log(&self) -> Result<(FlowLog, Update), Problem> {
        FlowLog::open(&self.pins)
    }

    /// Returns the time on the clock of the flow log's entries.
    pub fn now_ns(&self) -> Result<u64, Error> {
        clock::nanoseconds()
    }

    /// Lists every link with its alias and host routes, which identify a pod's veth.
    pub async fn links(&self) -> Result<Vec<RoutedLink>, Error> {
        self.netlink.routed_links(&[]).await
    }

    fn entries<K: Plain + FromBytes + Ord, V: Plain + FromBytes>(
        &self,
        map: &str,
    ) -> Result<BTreeMap<K, V>, Error> {
        let mut entries = BTreeMap::new();
        let read =
            TypedMap::<K, V>::open(&self.pins, map)?.for_each(|key, value| entries.extend([(*key, *value)]));
        read.context(format!("read the map {map}")).map(|()| entries)
    }

    fn only_entry<V: Plain>(&self, map: &str) -> Result<V, Error> {
        self.pins.open_as::<Array<_, V>>(map)?.get(&0, 0).context(format!("read the map {map}"))
    }

    fn ranges<V: Plain + PartialEq>(&self, map: &'static str) -> Result<Vec<(Ipv4Net, V)>, Error> {
        SyncedRanges::open(&self.pins, map)?.read()
    }
}
