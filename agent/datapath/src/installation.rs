//! Finds and removes what eniac has installed in the kernel. The pinned maps describe what is installed, so no agent
//! needs to be running.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use aya::maps::Array;
use eniac_common::{
    Address, CacheControl, CacheMode, Config, Connection, Eni, EniKind, EniRole, Family, Flow, OwnedAddress,
    Owner, Pod, VlanGateway, characters,
};
use eniac_linux::netlink::{Netlink, host_route};
use eniac_linux::tc::Tc;
use eniac_linux::{Context, Error, in_flight};
use eniac_model::link::RoutedLink;
use eniac_model::{Branch, Mac, Slot, VlanId};
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage};

use crate::cache::CachedConnections;
use crate::pins::Pins;
use crate::policy::FallbackRule;
use crate::programs::{self, LinkRef};
use crate::reconcile::fallback_metric;
use crate::typed_map::TypedMap;
use crate::{branches, clock, direct, pacing};

#[derive(Clone, Debug)]
pub struct InstalledEni {
    pub slot: Slot,
    pub is_trunk: bool,
    /// Whether this is a secondary ENI that eniac has set up for pods.
    pub is_secondary: bool,
    pub is_up: bool,
    pub ifindex: u32,
    pub address: Ipv4Addr,
    pub gateway: Ipv4Addr,
}

#[derive(Clone, Debug)]
pub struct InstalledPod {
    /// The address by which aws-node will know the pod.
    pub address: IpAddr,
    /// The pod's address of the other family, which aws-node will not serve.
    pub other_address: Option<IpAddr>,
    pub link: RoutedLink,
    pub eni: Option<InstalledEni>,
    /// The name of the ENIConfig of a team's pod.
    pub team: Option<String>,
    pub branch: Option<Branch>,
    /// The MAC of the branch's gateway, if it has answered ARP.
    pub gateway_mac: Option<Mac>,
}

/// What to do with a clsact qdisc that held only eniac's filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EmptyClsact {
    Remove,
    /// Use this if pods keep running. While the kernel removes a qdisc, it drops the link's outgoing packets.
    Keep,
}

pub struct Installation {
    pub netlink: Netlink,
    pins: Pins,
    pub node_address: Ipv4Addr,
    pub enis: Vec<InstalledEni>,
    /// The pods that are still running.
    pub pods: Vec<InstalledPod>,
    /// The number of open pod connections that are translated to the node's address.
    pub translated_flows: usize,
    /// The number of open pod connections that are translated to the address of a secondary ENI.
    pub striped_flows: usize,
}

impl Installation {
    pub fn exists() -> bool {
        Pins::root().exists()
    }

    pub async fn find() -> Result<Option<Self>, Error> {
        if !Self::exists() {
            return Ok(None);
        }
        let pins = Pins::of_this_release()?;
        let netlink = Netlink::connect()?;
        let links = netlink.routed_links(&[]).await?;
        let mut installation = Self {
            netlink,
            pins,
            node_address: Ipv4Addr::UNSPECIFIED,
            enis: vec![],
            pods: vec![],
            translated_flows: 0,
            striped_flows: 0,
        };
        // A start that failed early, or an interrupted removal, leaves only some of the maps.
        if ["addresses", "config", "enis", "pods", "nat", "vlan_routers"]
            .iter()
            .all(|map| installation.pins.path(map).exists())
        {
            installation.read_maps(links)?;
        }
        Ok(Some(installation))
    }

    /// Whether the maps were complete enough to list the pods.
    pub fn has_all_maps(&self) -> bool {
        !self.node_address.is_unspecified()
    }

    fn read_maps(&mut self, links: Vec<RoutedLink>) -> Result<(), Error> {
        let config: Array<_, Config> = self.pins.open_as("config")?;
        let config = config.get(&0, 0).context("read the map config")?;
        self.node_address = config.node_address.ipv4.into();

        let enis = TypedMap::<u32, Eni>::open(&self.pins, "enis")?.for_each(|ifindex, eni| {
            self.enis.push(InstalledEni {
                slot: Slot::new(eni.card, eni.device),
                is_trunk: eni.kind == EniKind::Trunk,
                is_secondary: eni.role == EniRole::Pods,
                is_up: eni.up,
                ifindex: *ifindex,
                address: eni.address.ipv4.into(),
                gateway: eni.gateway.ipv4.into(),
            });
        });
        enis.context("read the map enis")?;

        let mut eni_of = HashMap::new();
        // Start with the whole pool, since an aws-node that was started before the hand-back may have started pods that
        // are not in the map `pods`.
        let pool =
            TypedMap::<Address, OwnedAddress>::open(&self.pins, "addresses")?.for_each(|address, owned| {
                eni_of.insert(
                    IpAddr::from(*address),
                    self.enis.iter().find(|eni| eni.ifindex == owned.eni_ifindex),
                );
            });
        pool.context("read the map addresses")?;
        let mut branch_of = HashMap::new();
        let mut team_of = HashMap::<_, String>::new();
        let mut strict_address_by_veth = HashMap::new();
        let pods = TypedMap::<Address, Pod>::open(&self.pins, "pods")?.for_each(|address, pod| {
            let eniac_common::Branch { vlan, mac, gateway, strict_veth } = pod.branch;
            if pod.pool != 0 {
                team_of.insert(IpAddr::from(*address), characters(&pod.team).collect());
            }
            if vlan != 0 {
                let branch = Branch {
                    vlan: VlanId(vlan),
                    mac: Mac(mac),
                    gateway: gateway.into(),
                    strict: strict_veth != 0,
                    ipv6_alone: false,
                };
                branch_of.insert(IpAddr::from(*address), branch);
                if IpAddr::from(*address).is_ipv4() {
                    strict_address_by_veth.insert(strict_veth, address.ipv4.into());
                }
            }
            eni_of
                .insert(IpAddr::from(*address), self.enis.iter().find(|eni| eni.ifindex == pod.eni_ifindex));
        });
        pods.context("read the map pods")?;
        let gateways = TypedMap::<u32, VlanGateway>::open(&self.pins, "vlan_routers")?;
        let gateway_mac_of = |branch: &Branch| {
            let gateway = gateways.get(&branch.vlan.0.into()).ok()??;
            (gateway.branch_mac == branch.mac.0).then_some(Mac(gateway.mac))
        };
        let running = |link: RoutedLink| {
            // An interrupted hand-back may have removed a strict pod's route from the main table.
            let ipv4 = link.address.or(strict_address_by_veth.get(&link.id.index).copied());
            let ipv4 = ipv4.filter(|address| self.enis.iter().all(|eni| eni.address != *address));
            // aws-node will know the pod by its IPv4 address, unless the pod has none or uses it only for outbound
            // connections. The IPv6 address then comes first.
            let mut addresses = [ipv4.map(IpAddr::V4), link.ipv6.map(IpAddr::V6)];
            if ipv4.is_none_or(|address| address.octets().is_egress_only()) {
                addresses.reverse();
            }
            let [Some(address), other_address] = addresses else { return None };
            let by_prefix =
                || eni_of.get(&Address::from(address).prefix().into()).filter(|_| address.is_ipv6());
            Some(InstalledPod {
                address,
                other_address,
                eni: eni_of.get(&address).or_else(by_prefix)?.cloned(),
                team: team_of.get(&address).cloned(),
                branch: branch_of.get(&address).copied(),
                gateway_mac: branch_of.get(&address).and_then(gateway_mac_of),
                link,
            })
        };
        self.pods = links.into_iter().filter_map(running).collect();

        let now = clock::now()?.seconds;
        let flows = TypedMap::<Flow, Connection>::open(&self.pins, "nat")?.for_each(|flow, record| {
            let is_open = record.holds_node_port(Owner::Pod, flow) && !record.is_closed();
            if !is_open || !record.is_alive(flow.protocol, config.timeouts, now) {
                return;
            }
            if flow.local == config.node_address || IpAddr::from(flow.local).is_ipv6() {
                self.translated_flows += 1;
            } else {
                self.striped_flows += 1;
            }
        });
        flows.context("read the map nat")
    }

    /// Stops tagging branch pods' packets in the programs, so that VLAN links can carry them.
    pub async fn stop_vlan_tagging(&self) -> Result<(), Error> {
        direct::turn_off(&self.pins)?;
        // Turn the cache off first, since the programs add the VLAN tags of cached packets too.
        let mut control: Array<_, CacheControl> = self.pins.open_as("cache_control")?;
        let off = CacheControl { attended_until_ns: 0, generation: 0, mode: CacheMode::Off };
        control.set(0, off, 0).context("write the map cache_control")?;
        in_flight::await_packets();
        let mut config: Array<_, Config> = self.pins.open_as("config")?;
        let without_trunk = Config { trunk_ifindex: 0, ..config.get(&0, 0).context("read the map config")? };
        config.set(0, without_trunk, 0).context("write the map config")?;
        // Packets whose tags the programs have just removed still need the routes in the main table.
        in_flight::await_packets();

        let is_strict = |address| {
            self.pods
                .iter()
                .any(|pod| pod.address == address && pod.branch.is_some_and(|branch| branch.strict))
        };
        for route in
            self.netlink.routes_where(|route| host_route(route).is_some_and(|(_, to)| is_strict(to))).await?
        {
            self.netlink.remove_route(route).await?;
        }
        Ok(())
    }

    /// Removes the addresses that eniac added to the ENIs' links.
    pub async fn remove_addresses(&self) -> Result<(), Error> {
        for eni in self.enis.iter().filter(|eni| eni.is_secondary) {
            self.netlink.remove_own_address(eni.ifindex, eni.address).await?;
        }
        Ok(())
    }

    /// Removes network policy's nftables table, every program, every ENI's fallback default route and every pin. The
    /// pins are removed last, so that an interrupted removal can be repeated.
    ///
    /// `before_pins` is the caller's last step. It runs before the pins are removed, so a repeated removal runs it
    /// again.
    pub async fn remove(
        self,
        empty_clsact: EmptyClsact,
        before_pins: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        direct::turn_off(&self.pins)?;
        // This is the last chance to correct conntrack's entries of cached connections. If the maps are missing, there
        // are no such connections.
        if let Ok(mut cached) = CachedConnections::find(&self.pins) {
            cached.correct_all().context("correct conntrack's entries of cached connections")?;
        }
        FallbackRule::default().remove()?;
        let fallbacks: Vec<_> = (self.enis.iter())
            .map(|eni| {
                [RouteAttribute::Oif(eni.ifindex), RouteAttribute::Priority(fallback_metric(eni.slot))]
            })
            .collect();
        let is_fallback = |route: &RouteMessage| {
            fallbacks.iter().any(|marks| marks.iter().all(|attribute| route.attributes.contains(attribute)))
        };
        for route in self.netlink.routes_where(is_fallback).await? {
            self.netlink.remove_route(route).await?;
        }
        let tc = Tc::connect().context("list qdiscs")?;
        let qdiscs = tc.qdiscs().context("list qdiscs")?;
        for link in self.netlink.links().await? {
            pacing::remove(link.index, &qdiscs).context(format!("remove the qdisc of {}", link.name))?;
            let had_filters = programs::remove_filters(LinkRef { index: link.index, name: &link.name })?;
            if had_filters && empty_clsact == EmptyClsact::Remove {
                tc.remove_clsact_if_empty(link.index)
                    .context(format!("remove the qdisc of {}", link.name))?;
            }
        }
        branches::routing::remove(&self.netlink).await?;
        before_pins()?;
        // Removing the pin of a tcx or XDP link detaches its program.
        std::fs::remove_dir_all(Pins::root()).context(format!("remove {}", Pins::root().display()))
    }
}
