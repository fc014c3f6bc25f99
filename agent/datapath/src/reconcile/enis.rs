//! Setting up the ENIs' links.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use eniac_common::{EniRole, IPV6_GATEWAY};
use eniac_linux::netlink::Link;
use eniac_linux::tc::{self, Tc};
use eniac_linux::{Context, Error};
use eniac_model::datapath::{DesiredEni, DesiredState, LinkReport, Part};
use eniac_model::{EniId, Problem, Slot};

use super::Datapath;
use crate::limiting::Limiting;
use crate::programs::LinkRef;
use crate::repairs::Changes;
use crate::{pacing, sysctls};

/// udev takes milliseconds to rename a new link. A link that it has not renamed after this time keeps its name.
const RENAME_TIMEOUT: Duration = Duration::from_secs(2);
/// The kernel disables IPv6 on a link with a smaller MTU.
const MIN_IPV6_MTU: u32 = 1280;

/// Returns the metric of an ENI's fallback default route, which applies when no other default route is usable. The
/// metric is far above the metrics that network managers use.
pub(crate) fn fallback_metric(slot: Slot) -> u32 {
    1_000_000 + 100 * u32::from(slot.card.0) + u32::from(slot.device.0)
}

impl Datapath {
    pub(super) async fn reconcile_enis(
        &mut self,
        desired: &DesiredState<'_>,
    ) -> Result<BTreeMap<EniId, LinkReport>, Error> {
        let qdiscs = Tc::connect().and_then(|tc| tc.qdiscs()).context("list qdiscs")?;
        let mut reports = BTreeMap::new();
        let were_set_up = std::mem::take(&mut self.set_up_before.links);
        // The primary ENI is set up last, because its programs redirect packets to the other ENIs.
        let (primary, others): (Vec<_>, Vec<_>) =
            desired.enis.iter().partition(|eni| eni.role == EniRole::Primary);
        for eni in others.into_iter().chain(primary) {
            let id = &eni.eni.id;
            let Some(link) = self.links.get(id).cloned() else { continue };
            // An ENI that another program manages gets the programs too, since its routes can attract pods' packets.
            let target = LinkRef { index: link.index, name: &link.name };
            let has_ingress_qdisc = qdiscs.iter().any(|qdisc| qdisc.is_ingress_qdisc_of(link.index));
            let mut changes = Changes::default();
            let key = (link.index, eni.role == EniRole::Pods);
            let outcome = async {
                changes.note(Part::Filter, self.programs.attach_to_eni(target, has_ingress_qdisc)?);
                // A driver that runs XDP may refuse a larger MTU.
                if !eni.is_guarded || link.mtu != desired.mtu {
                    self.guards.remove(link.index)?;
                }
                self.set_up(eni, &link, desired.mtu, &mut changes).await?;
                self.limit(eni, &link, desired, &qdiscs)
            };
            let (limiting, error) = match outcome.await {
                Ok(limiting) => (limiting, None),
                Err(error) => (Limiting::NONE, Some(error)),
            };
            self.limiting.insert(id.clone(), limiting.clone());
            if were_set_up.contains(&key) {
                self.repairs.add_repairs(changes, &link.name);
            }
            let named = self.netlink.link_named(&link.name).await?;
            let Some(link) = named.filter(|found| found.index == link.index) else { continue };
            let is_set_up = error.is_none() && eni.subnet.is_some();
            if is_set_up && eni.role != EniRole::Foreign {
                self.set_up_before.links.insert(key);
            }
            let is_ready = is_set_up && link.has_carrier && eni.role != EniRole::Foreign;
            reports.insert(
                id.clone(),
                LinkReport {
                    name: link.name.clone(),
                    index: link.index,
                    is_set_up,
                    is_ready,
                    error: error.map(Problem::from),
                    guard: limiting.guard,
                    pci: self.sysfs.device_of_link(&link.name),
                },
            );
            self.links.insert(id.clone(), link);
        }
        // A connected route on a secondary ENI would send the node's own traffic to the pods' subnet through that ENI,
        // under the pods' security groups.
        let for_pods = desired.enis.iter().filter(|eni| eni.role == EniRole::Pods);
        let for_pods: Vec<_> = for_pods.filter_map(|eni| Some(self.links.get(&eni.eni.id)?.index)).collect();
        if !for_pods.is_empty() {
            self.netlink.remove_connected_routes(&for_pods).await?;
        }
        self.limiting.retain(|id, _| reports.contains_key(id));
        Ok(reports)
    }

    pub(super) async fn find_links(&mut self, desired: &DesiredState<'_>, all: &[Link]) -> Result<(), Error> {
        let mut found = BTreeMap::new();
        for eni in desired.enis.iter().map(|eni| &eni.eni) {
            // A VLAN or bridge on top of the ENI may share its MAC, but the ENI's own link is older and so is listed
            // first.
            let mut link = all.iter().find(|link| link.mac == Some(eni.mac)).cloned();
            if let (None, Some(known)) = (&link, self.links.get(&eni.id)) {
                link = self.netlink.link_named(&known.name).await?.filter(|link| link.mac == Some(eni.mac));
            }
            if let Some(link) = link {
                found.insert(eni.id.clone(), link);
            }
        }
        self.links = found;
        self.skip_unrenamed_links(desired);
        Ok(())
    }

    /// Before Linux 6.2, udev cannot rename a link that is up (kernel commit bd039b5ea2a9 lifted that limit). So a new
    /// link is skipped until it has its final name.
    fn skip_unrenamed_links(&mut self, desired: &DesiredState<'_>) {
        let has_kernel_name =
            |link: &Link| link.name.strip_prefix("eth").is_some_and(|number| number.parse::<u32>().is_ok());
        let primary = desired.enis.iter().find(|eni| eni.role == EniRole::Primary);
        let node_renames =
            primary.and_then(|eni| self.links.get(&eni.eni.id)).is_some_and(|link| !has_kernel_name(link));
        let now = Instant::now();
        let seen = std::mem::take(&mut self.unrenamed_since);
        let unrenamed =
            self.links.values().filter(|link| node_renames && !link.is_up && has_kernel_name(link));
        self.unrenamed_since =
            unrenamed.map(|link| (link.index, seen.get(&link.index).copied().unwrap_or(now))).collect();
        let count = self.links.len();
        let since = &self.unrenamed_since;
        self.links
            .retain(|_, link| since.get(&link.index).is_none_or(|since| now - *since >= RENAME_TIMEOUT));
        self.awaits_rename = self.links.len() < count;
    }

    async fn set_up(
        &self,
        eni: &DesiredEni<'_>,
        link: &Link,
        mtu: u32,
        changes: &mut Changes,
    ) -> Result<(), Error> {
        if eni.role == EniRole::Foreign {
            return Ok(());
        }
        let (Some(subnet), Some(gateway)) = (eni.subnet, eni.gateway()) else { return Ok(()) };
        let netlink = &self.netlink;
        let metric = fallback_metric(eni.slot);
        changes.note(Part::Sysctl, sysctls::prepare_eni(&link.name)?);
        let has_ipv6 = self.has_ipv6 && mtu >= MIN_IPV6_MTU;
        if has_ipv6 {
            // The link has no IPv6 settings until its MTU is large enough: see `addrconf_notify()` in
            // net/ipv6/addrconf.c.
            if link.mtu < MIN_IPV6_MTU {
                netlink.bring_up(link, mtu).await?;
            }
            changes.note(Part::Sysctl, sysctls::prepare_eni_for_ipv6(&link.name)?);
        }
        changes.note(Part::Link, netlink.bring_up(link, mtu).await?);
        // The primary ENI gets the IPv6 default route too, since its own subnet may have no IPv6.
        if has_ipv6 {
            changes.note(Part::Route, netlink.ensure_default_route(link, IPV6_GATEWAY.into(), metric).await?);
        }
        if eni.role == EniRole::Pods {
            // Even loose reverse-path filtering drops packets that arrive on a link without an address
            // (`__fib_validate_source` in net/ipv4/fib_frontend.c).
            changes
                .note(Part::Address, netlink.ensure_address(link, eni.address, subnet.prefix_len()).await?);
            // Pods' packets need a route to reach `to_eni`, even while the primary ENI has no carrier.
            changes.note(Part::Route, netlink.ensure_default_route(link, gateway.into(), metric).await?);
        }
        Ok(())
    }

    /// Sets up the link's guard and its pacing, as far as the ENI needs them.
    fn limit(
        &mut self,
        eni: &DesiredEni<'_>,
        link: &Link,
        desired: &DesiredState<'_>,
        qdiscs: &[tc::Object],
    ) -> Result<Limiting, Error> {
        let mut limiting = Limiting::NONE;
        if eni.is_guarded && eni.subnet.is_some() {
            (limiting.guard, limiting.why_no_xdp) = self.guards.ensure(link.index);
        }
        let has_budget = desired.cards.get(&eni.slot.card).is_some_and(|card| card.egress_budget.is_some());
        if has_budget && eni.role != EniRole::Foreign {
            limiting.why_no_pacing = pacing::ensure(link.index, qdiscs).err();
            limiting.has_fq = limiting.why_no_pacing.is_none();
        } else {
            pacing::remove(link.index, qdiscs).context(format!("remove the qdisc of {}", link.name))?;
        }
        Ok(limiting)
    }
}
