//! Bringing the kernel to the wanted state, from whichever it is in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use eniac_common::{EniRole, Guard, IPV6_ROUTER, LinkKind};
use eniac_ipam::{CardIndex, EniId, Slot};

use crate::attach::{Attacher, Programs, Target};
use crate::branches::{self, Branches};
use crate::cache::{Candidate, FlowCache};
use crate::error::Doing;
use crate::guard::Guards;
use crate::load::{self, Pins};
use crate::maps::Maps;
use crate::netlink::{Link, Netlink};
use crate::tc::{self, Tc};
use crate::{
    BranchFault, CacheReport, Changes, Counters, Error, LinkChanges, NatTables, Options, Part, PodLink, Veth,
    Wanted, WantedEni, pacing, sysctl,
};

/// Far above what any network manager gives its default routes.
pub(crate) fn fallback_metric(slot: Slot) -> u32 {
    1_000_000 + 100 * u32::from(slot.card.0) + u32::from(slot.device.0)
}

/// How an ENI's link stands. An ENI with no link has no report.
#[derive(Debug)]
pub struct LinkReport {
    pub name: String,
    /// It has the programs, and they know its gateway.
    pub is_set_up: bool,
    pub is_ready: bool,
    pub error: Option<Error>,
    pub limiting: Limiting,
}

/// How a link's guard and its card's egress budget are enforced.
#[derive(Clone, Debug)]
pub struct Limiting {
    pub guard: Guard,
    /// Why the guard is in tc.
    pub why_no_xdp: Option<String>,
    /// Only where there is an egress budget.
    pub(crate) has_fq: bool,
    /// Why what is beyond the budget is dropped rather than delayed.
    pub why_no_pacing: Option<String>,
}

impl Limiting {
    const NONE: Self = Self { guard: Guard::Off, why_no_xdp: None, has_fq: false, why_no_pacing: None };
}

pub struct Kernel {
    netlink: Netlink,
    pins: Pins,
    attacher: Attacher,
    guards: Guards,
    branches: Branches,
    /// Until it is known not to be.
    may_route_strictly: bool,
    has_ipv6: bool,
    maps: Maps,
    nat: Arc<NatTables>,
    cache: FlowCache,
    links: BTreeMap<EniId, Link>,
    limiting: BTreeMap<EniId, Limiting>,
    in_order: InOrder,
    repairs: Changes,
}

/// What the last look left as wanted. A change to any of that is a repair.
#[derive(Default)]
struct InOrder {
    node: bool,
    /// Each ifindex, and whether its ENI is for pods.
    links: BTreeSet<(u32, bool)>,
    /// With the trunk's ifindex, if it was up.
    strict_routing: Option<Option<u32>>,
}

impl Kernel {
    /// Loads the programs, and changes nothing that traffic depends on.
    pub fn open(options: Options) -> Result<(Self, LinkChanges), Error> {
        let pins = Pins::create()?;
        load::load(&pins, options)?;
        let attacher = Attacher::open(&pins, Programs::OF_ENIS, options.attach)?;
        let (netlink, changes) = (Netlink::connect()?, Netlink::watch_links()?);
        let (maps, nat) = (Maps::open(&pins)?, Arc::new(NatTables::open(&pins)?));
        let cache = FlowCache::start(&pins, options)?;
        let (branches, may_route_strictly) = (Branches::open(&pins, options.attach)?, true);
        let (guards, links, limiting) = (Guards::open(&pins)?, BTreeMap::new(), BTreeMap::new());
        Ok((
            Self {
                has_ipv6: pins.have_ipv6(),
                netlink,
                pins,
                attacher,
                guards,
                branches,
                may_route_strictly,
                maps,
                nat,
                cache,
                links,
                limiting,
                in_order: InOrder::default(),
                repairs: Changes::default(),
            },
            changes,
        ))
    }

    /// Looks at every link. Trouble with one ENI goes into its report and holds up no other.
    pub async fn converge(&mut self, wanted: &Wanted<'_>) -> Result<BTreeMap<EniId, LinkReport>, Error> {
        self.find_links(wanted).await?;
        self.attacher.prune(|_| false)?;
        self.maps.sync(wanted, &self.links, &self.limiting)?;
        let is_first_start = !self.pins.are_current();
        if is_first_start {
            self.nat.seed(wanted)?;
        }
        let mut of_node = Changes::of(Part::Sysctl, sysctl::enable_forwarding()?);
        // Before the trunk has the programs, which leave these pods' packets to the main table.
        self.branches.sync(&wanted.pods, None, false, &mut self.repairs);
        // Not before the pods' sources are checked.
        if self.has_ipv6 {
            let primary = wanted.enis.iter().find(|eni| eni.role == EniRole::Primary);
            let primary = primary.and_then(|eni| self.links.get(&eni.held.eni.id));
            of_node
                .note(Part::Sysctl, sysctl::enable_ipv6_forwarding(primary.map(|link| link.name.as_str()))?);
        }
        if std::mem::replace(&mut self.in_order.node, true) {
            self.repairs.add_repairs(of_node, "the node");
        }
        for (pod, veth) in
            wanted.pods.iter().filter(|pod| pod.lacks_route).filter_map(|pod| Some((pod, pod.link?)))
        {
            // It fails if the veth has just gone.
            let _ = self.netlink.ensure_host_route(pod.address.into(), veth.index).await;
        }

        let qdiscs = Tc::connect().and_then(|tc| tc.qdiscs()).doing("list qdiscs")?;
        let (mut reports, were_in_order) = (BTreeMap::new(), std::mem::take(&mut self.in_order.links));
        // The primary last: it is the one that redirects to the others.
        let (primary, others): (Vec<_>, Vec<_>) =
            wanted.enis.iter().partition(|eni| eni.role == EniRole::Primary);
        for eni in others.into_iter().chain(primary) {
            let id = &eni.held.eni.id;
            let Some(link) = self.links.get(id).cloned() else { continue };
            // On someone else's ENI too, since its routes can draw pods' packets.
            let target = Target { index: link.index, name: &link.name };
            let has_ingress_qdisc = qdiscs.iter().any(|it| it.is_ingress_qdisc_of(link.index));
            let (mut changes, key) = (Changes::default(), (link.index, eni.role == EniRole::Pods));
            let outcome = async {
                changes.note(Part::Filter, self.attacher.ensure(target, has_ingress_qdisc)?);
                // A driver that runs XDP may refuse a larger MTU.
                if !eni.is_guarded || link.mtu != wanted.mtu {
                    self.guards.remove(link.index)?;
                }
                self.set_up(eni, &link, wanted.mtu, &mut changes).await?;
                self.limit(eni, &link, wanted, &qdiscs)
            };
            let (limiting, error) =
                outcome.await.map_or_else(|error| (Limiting::NONE, Some(error)), |it| (it, None));
            self.limiting.insert(id.clone(), limiting.clone());
            if were_in_order.contains(&key) {
                self.repairs.add_repairs(changes, &link.name);
            }
            let Some(link) = self.netlink.link_named(&link.name).await? else { continue };
            let is_set_up = error.is_none() && eni.subnet.is_some();
            self.in_order.links.extend((is_set_up && eni.role != EniRole::Foreign).then_some(key));
            let is_ready = is_set_up && link.has_carrier && eni.role != EniRole::Foreign;
            reports.insert(
                id.clone(),
                LinkReport { name: link.name.clone(), is_set_up, is_ready, error, limiting },
            );
            self.links.insert(id.clone(), link);
        }
        self.limiting.retain(|id, _| reports.contains_key(id));
        self.route_strict_pods(wanted).await?;
        self.sync(wanted, true)?;
        if is_first_start {
            self.pins.make_current()?;
        }
        Ok(reports)
    }

    /// Enough where only addresses and pods have changed.
    pub fn sync_maps(&mut self, wanted: &Wanted<'_>) -> Result<(), Error> {
        self.sync(wanted, false)
    }

    fn sync(&mut self, wanted: &Wanted<'_>, is_review: bool) -> Result<(), Error> {
        self.maps.sync(wanted, &self.links, &self.limiting)?;
        if self.maps.has_new_egress {
            self.nat.seed(wanted)?;
            self.maps.has_new_egress = false;
        }
        self.maps.sync_cards(wanted, &self.limiting)?;
        let trunk = wanted.trunk().and_then(|trunk| self.links.get(&trunk.held.eni.id));
        self.branches.sync(&wanted.pods, trunk.map(|link| link.index), is_review, &mut self.repairs);
        let enis = wanted.enis.iter().filter(|eni| eni.role != EniRole::Foreign).filter_map(|eni| {
            let link = self.links.get(&eni.held.eni.id).filter(|link| link.has_carrier)?;
            Some(Candidate {
                name: link.name.clone(),
                address: eni.address,
                kind: LinkKind::Eni,
                opts_out: false,
                is_fenced: false,
            })
        });
        let pods = wanted.pods.iter().map(|pod| Candidate {
            name: pod.veth.into(),
            address: pod.address,
            kind: LinkKind::Pod,
            opts_out: pod.opts_out_of_cache,
            is_fenced: self.branches.fences(pod),
        });
        self.cache.want(wanted.flow_cache, enis.chain(pods).collect())
    }

    async fn route_strict_pods(&mut self, wanted: &Wanted<'_>) -> Result<(), Error> {
        if wanted.strict_routing {
            let way = |trunk: &WantedEni<'_>| {
                let link = self.links.get(&trunk.held.eni.id).filter(|link| link.is_up)?;
                Some((link.index, trunk.gateway()?))
            };
            let way = wanted.trunk().and_then(way);
            let changes = branches::routing::ensure(&self.netlink, way, self.has_ipv6).await?;
            let trunk = way.map(|(index, _)| index);
            if self.in_order.strict_routing.replace(trunk) == Some(trunk) {
                self.repairs.add_repairs(changes, "strict pods");
            }
        } else if self.may_route_strictly {
            self.in_order.strict_routing = None;
            branches::routing::remove(&self.netlink).await?;
        }
        self.may_route_strictly = wanted.strict_routing;
        Ok(())
    }

    /// As of the last change to the maps.
    pub fn branch_faults(&self) -> &BTreeMap<Ipv4Addr, BranchFault> {
        &self.branches.faults
    }

    /// Whether the node has had IPv6 since it booted. If so, every pod's veth has the programs from its start.
    pub fn has_ipv6(&self) -> bool {
        self.has_ipv6
    }

    /// For when another filter may have just been put on such a veth, or on a strict pod's.
    pub fn fence(&mut self, name: &str, veth: Veth) -> Result<(), Error> {
        self.branches.fence(Target { index: veth.index, name }, true).map(drop)
    }

    /// Puts back one kind of thing on a pod's veth, which is to carry `addresses`.
    pub async fn mend_pod(&mut self, name: &str, part: Part, addresses: &[IpAddr]) -> Result<(), Error> {
        let Some(link) = self.netlink.link_named(name).await? else { return Ok(()) };
        let mut changes = Changes::default();
        match part {
            Part::Sysctl => changes.note(part, sysctl::mend_veth(name)?),
            Part::Filter if self.branches.has_fenced(link.index) => {
                changes.note(part, self.branches.fence(Target { index: link.index, name }, true)?)
            }
            Part::Link | Part::Route => {
                changes.note(Part::Link, self.netlink.bring_up(&link, link.mtu).await?);
                for address in addresses {
                    changes.note(Part::Route, self.netlink.ensure_host_route(*address, link.index).await?);
                }
            }
            Part::Filter | Part::Address | Part::Rule => {}
        }
        self.repairs.add_repairs(changes, name);
        Ok(())
    }

    pub fn is_enis_link(&self, index: u32) -> bool {
        self.links.values().any(|link| link.index == index)
    }

    /// Since this agent started.
    pub fn repairs(&self) -> &Changes {
        &self.repairs
    }

    async fn find_links(&mut self, wanted: &Wanted<'_>) -> Result<(), Error> {
        let all = self.netlink.links().await?;
        let mut found = BTreeMap::new();
        for eni in wanted.enis.iter().map(|eni| &eni.held.eni) {
            // A VLAN or bridge on top may share the MAC, but the ENI's own link is the older.
            let mut link = all.iter().find(|link| link.mac == Some(eni.mac)).cloned();
            if let (None, Some(known)) = (&link, self.links.get(&eni.id)) {
                link = self.netlink.link_named(&known.name).await?.filter(|link| link.mac == Some(eni.mac));
            }
            found.extend(link.map(|link| (eni.id.clone(), link)));
        }
        self.links = found;
        Ok(())
    }

    async fn set_up(
        &self,
        eni: &WantedEni<'_>,
        link: &Link,
        mtu: u32,
        changes: &mut Changes,
    ) -> Result<(), Error> {
        let (Some(subnet), Some(gateway), false) = (eni.subnet, eni.gateway(), eni.role == EniRole::Foreign)
        else {
            return Ok(());
        };
        let (netlink, metric) = (&self.netlink, fallback_metric(eni.held.slot()));
        changes.note(Part::Sysctl, sysctl::prepare_eni(&link.name)?);
        if self.has_ipv6 {
            changes.note(Part::Sysctl, sysctl::prepare_eni_for_ipv6(&link.name)?);
        }
        changes.note(Part::Link, netlink.bring_up(link, mtu).await?);
        // On the primary too, whose own subnet may have no IPv6.
        if self.has_ipv6 {
            changes.note(Part::Route, netlink.ensure_default_route(link, IPV6_ROUTER.into(), metric).await?);
        }
        if eni.role == EniRole::Pods {
            // Even loose reverse-path filtering drops what arrives on a link without an address.
            changes
                .note(Part::Address, netlink.ensure_address(link, eni.address, subnet.prefix_len()).await?);
            // Pods' packets need some route to reach `to_eni`, also while the primary has no carrier.
            changes.note(Part::Route, netlink.ensure_default_route(link, gateway.into(), metric).await?);
        }
        Ok(())
    }

    fn limit(
        &mut self,
        eni: &WantedEni<'_>,
        link: &Link,
        wanted: &Wanted<'_>,
        qdiscs: &[tc::Object],
    ) -> Result<Limiting, Error> {
        let mut limiting = Limiting::NONE;
        if eni.is_guarded && eni.subnet.is_some() {
            (limiting.guard, limiting.why_no_xdp) = self.guards.ensure(link.index);
        }
        let has_budget = wanted.cards.get(&eni.held.slot().card).is_some_and(|card| card.egress_budget > 0);
        if has_budget && eni.role != EniRole::Foreign {
            limiting.why_no_pacing = pacing::ensure(link.index, qdiscs).err();
            limiting.has_fq = limiting.why_no_pacing.is_none();
        } else {
            pacing::remove(link.index, qdiscs).doing(format!("remove the qdisc of {}", link.name))?;
        }
        Ok(limiting)
    }

    /// Every link, with what tells a pod's veth from the rest.
    pub async fn pod_links(&self) -> Result<Vec<PodLink>, Error> {
        self.netlink.pod_links().await
    }

    /// One link, without its address. Unlike a listing, this cannot miss it.
    pub async fn pod_link(&self, name: &str) -> Result<Option<PodLink>, Error> {
        Ok(self.netlink.link_named(name).await?.map(|link| PodLink::of(link, &[])))
    }

    /// The pool as the last run left it in the maps. Only of use before the first convergence.
    pub fn former_pool(&self) -> Result<Vec<IpAddr>, Error> {
        self.maps.pool()
    }

    pub fn counters(&self, cards: impl Iterator<Item = CardIndex>) -> Result<Counters, Error> {
        self.maps.counters(cards)
    }

    pub fn is_paced(&self, card: CardIndex) -> bool {
        self.maps.is_paced(card)
    }

    pub fn cache_report(&self) -> Result<CacheReport, Error> {
        self.cache.report()
    }

    pub fn nat(&self) -> Arc<NatTables> {
        Arc::clone(&self.nat)
    }
}
