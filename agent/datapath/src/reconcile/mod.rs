//! Bringing the kernel from any state to the desired one.

mod enis;
mod pods;
mod policy;
mod queries;
mod repair;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use eniac_common::{Address, EniRole};
use eniac_linux::events::Subscription;
use eniac_linux::hardware::Sysfs;
use eniac_linux::netlink::{Link, Netlink};
use eniac_linux::{Context, Error};
use eniac_model::EniId;
use eniac_model::datapath::{BranchFaults, DesiredState, HostEvent, LinksReport, Part};
use eniac_model::service::ServiceUpdate;

pub(crate) use self::enis::fallback_metric;
use crate::branches::VlanGateways;
use crate::cache::FlowCache;
use crate::direct::{self, DirectPath};
use crate::ipsec::IpsecPolicies;
use crate::limiting::Limiting;
use crate::load::{Object, Options};
use crate::maps::Maps;
use crate::nat::NatTables;
use crate::pin_watch::HeldPins;
use crate::pins::{self, Pins};
use crate::policy::{FallbackRule, PolicyMaps, ThirdPartyLinks};
use crate::programs::LinkPrograms;
use crate::programs::guard::Guards;
use crate::repairs::Changes;
use crate::traffic::TrafficMaps;
use crate::{host_events, sysctls, upgrade};

pub struct Datapath {
    netlink: Netlink,
    sysfs: Sysfs,
    pins: Pins,
    held_pins: HeldPins,
    has_ipv6: bool,
    programs: Arc<LinkPrograms>,
    guards: Guards,
    gateways: VlanGateways,
    strict_routing: StrictRouting,
    maps: Maps,
    policy: PolicyMaps,
    third_party_links: ThirdPartyLinks,
    fallback_rule: FallbackRule,
    nat: Arc<NatTables>,
    traffic: Arc<TrafficMaps>,
    cache: FlowCache,
    /// This is `None` if the setting turns the direct path off.
    direct: Option<DirectPath>,
    ipsec: IpsecPolicies,
    links: BTreeMap<EniId, Link>,
    limiting: BTreeMap<EniId, Limiting>,
    /// When each new link that udev has not renamed yet was first seen, by ifindex.
    unrenamed_since: BTreeMap<u32, Instant>,
    /// Whether an ENI's link was skipped because udev has not renamed it yet.
    awaits_rename: bool,
    set_up_before: SetUp,
    repairs: Changes,
}

/// What this agent has already set up. Changing any of it again counts as a repair.
#[derive(Default)]
struct SetUp {
    node_sysctls: bool,
    /// The symbolic link `current`, which leads to this release's pins.
    current_link: bool,
    /// Each ENI link's ifindex, and whether that ENI is a secondary one for pods.
    links: BTreeSet<(u32, bool)>,
}

/// The state of the ip rule and route table that strict branch pods share.
#[derive(Clone, Copy, PartialEq, Eq)]
enum StrictRouting {
    /// An earlier agent or a failed attempt may have left the rule or some of the routes.
    Unknown,
    Absent,
    /// `trunk` is the ifindex that the table leads to, if the trunk's link was up.
    Installed {
        trunk: Option<u32>,
    },
}

impl Datapath {
    /// Loads the programs without disturbing traffic. From then on, `notify` is called when the node's links change.
    pub fn open(
        options: Options,
        sysfs: Sysfs,
        veth_prefix: &str,
        notify: impl Fn(HostEvent) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        pins::check_pins()?;
        upgrade::load_or_upgrade(Object::built_in(), options)?;
        let pins = Pins::of_this_release()?;
        let programs = Arc::new(LinkPrograms::open(&pins, options.attach)?);
        // The subscription must exist before the cache inspects a link, or a change in between would be missed.
        let subscription = Subscription::open().context("subscribe to link events")?;
        if !options.direct_path {
            direct::turn_off(&pins)?;
        }
        let cache = FlowCache::start(&pins, options, Arc::clone(&programs))?;
        let start_direct_path = || DirectPath::start(&pins, veth_prefix, Arc::clone(&cache.control));
        let direct = options.direct_path.then(start_direct_path).transpose()?;
        let third_party_links = ThirdPartyLinks::open(&pins, Arc::clone(&programs), veth_prefix)?;
        host_events::start(
            subscription,
            &pins,
            Arc::clone(&cache.control),
            third_party_links.watch(),
            Arc::new(notify),
        )?;
        Ok(Self {
            netlink: Netlink::connect()?,
            sysfs,
            held_pins: HeldPins::open(&pins)?,
            has_ipv6: pins.have_ipv6(),
            programs,
            guards: Guards::open(&pins)?,
            gateways: VlanGateways::open(&pins)?,
            strict_routing: StrictRouting::Unknown,
            maps: Maps::open(&pins)?,
            policy: PolicyMaps::open(&pins)?,
            third_party_links,
            fallback_rule: FallbackRule::default(),
            nat: Arc::new(NatTables::open(&pins)?),
            traffic: Arc::new(TrafficMaps::open(&pins)?),
            ipsec: IpsecPolicies::start(&pins, cache.invalidator())?,
            cache,
            direct,
            links: BTreeMap::new(),
            limiting: BTreeMap::new(),
            unrenamed_since: BTreeMap::new(),
            awaits_rename: false,
            set_up_before: SetUp::default(),
            repairs: Changes::default(),
            pins,
        })
    }

    /// Reconciles every link and map. A failure on one ENI goes into that ENI's report, and does not block the other
    /// ENIs.
    pub async fn reconcile(&mut self, desired: &DesiredState<'_>) -> Result<LinksReport, Error> {
        self.restore_pins()?;
        if self.policy.is_on() {
            self.third_party_links.start_watching();
        }
        let all_links = self.netlink.links().await?;
        self.find_links(desired, &all_links).await?;
        if self.policy.is_on() {
            self.sync_third_party_links(desired, &all_links)?;
        }
        self.programs.prune_enis()?;
        // The flow cache prunes only when a veth that it has used goes away.
        self.programs.prune_veths(|index| self.programs.has_required(index))?;
        self.write_maps(desired)?;
        let is_first_start = !self.pins.are_current();
        if is_first_start {
            self.nat.seed(desired)?;
        }
        let mut node_sysctls = Changes::of(Part::Sysctl, sysctls::enable_forwarding()?);
        // The source checks are attached before the trunk gets its programs, because those programs leave strict pods'
        // packets to the main table.
        self.attach_required_programs(&desired.pods, self.policy.is_on(), false)?;
        self.repairs
            .add_repairs(Changes::of(Part::Filter, self.policy.repair_node_hook()?), "the socket lookup");
        self.repairs.add_repairs(Changes::of(Part::Rule, self.fallback_rule.find_drift()), "nftables");
        self.sync_fallback_rule();
        // IPv6 has no reverse path filter, so forwarding is turned on only after the source checks are in place.
        if self.has_ipv6 {
            let primary = desired.enis.iter().find(|eni| eni.role == EniRole::Primary);
            let primary = primary.and_then(|eni| self.links.get(&eni.eni.id)).map(|link| link.name.as_str());
            node_sysctls.note(Part::Sysctl, sysctls::enable_ipv6_forwarding(primary)?);
        }
        if self.set_up_before.node_sysctls {
            self.repairs.add_repairs(node_sysctls, "the node");
        }
        self.set_up_before.node_sysctls = true;
        self.add_missing_routes(&desired.pods).await;

        let links = self.reconcile_enis(desired).await?;
        self.route_strict_pods(desired).await?;
        let branch_faults = self.sync(desired, true)?;
        if is_first_start {
            self.pins.make_current()?;
        }
        self.set_up_before.current_link = true;
        Ok(LinksReport { links, awaits_rename: self.awaits_rename, branch_faults })
    }

    pub fn update_services(&self, update: ServiceUpdate) {
        if let Some(direct) = &self.direct {
            direct.update_services(update);
        }
    }

    /// Updates the maps and the pods' veths. This is enough when only addresses and pods have changed.
    pub fn sync_maps(&mut self, desired: &DesiredState<'_>) -> Result<BranchFaults, Error> {
        self.sync(desired, false)
    }

    fn sync(&mut self, desired: &DesiredState<'_>, recheck_veths: bool) -> Result<BranchFaults, Error> {
        self.write_maps(desired)?;
        if self.maps.has_new_egress {
            self.nat.seed(desired)?;
            self.maps.has_new_egress = false;
        }
        self.maps.sync_cards(desired, &self.limiting)?;
        let trunk = desired.trunk().and_then(|trunk| self.links.get(&trunk.eni.id));
        let mut faults = self.gateways.resolve(&desired.pods, trunk.map(|link| link.index));
        faults.extend(self.attach_required_programs(&desired.pods, self.policy.is_on(), recheck_veths)?);
        self.count_restored_programs();
        self.sync_fallback_rule();
        self.cache.control.set_desired(desired.flow_cache, self.cache_candidates(desired))?;
        Ok(faults)
    }

    /// The IPsec policies of an address are copied before the programs may translate to that address.
    fn write_maps(&mut self, desired: &DesiredState<'_>) -> Result<(), Error> {
        self.ipsec.cover(desired.translated_addresses().map(Address::from).collect())?;
        self.maps.sync(desired, &self.links, &self.limiting)
    }
}
