//! Reading the node's links and the programs' counters. Nothing here changes the kernel.

use std::net::IpAddr;
use std::sync::Arc;

use eniac_common::DropReason;
use eniac_linux::Error;
use eniac_model::datapath::{DatapathStats, HostReport, PreviousRanges};
use eniac_model::link::{LinkId, RoutedLink};
use eniac_model::{CardIndex, Problem};
use nix::net::if_::if_indextoname;

use super::Datapath;
use crate::ipsec::notices::ipsec_notices;
use crate::nat::NatTables;
use crate::traffic::TrafficMaps;
use crate::{limiting, policy};

impl Datapath {
    /// Whether the node has had IPv6 since it booted. If so, every pod's veth requires the programs.
    pub fn has_ipv6(&self) -> bool {
        self.has_ipv6
    }

    pub fn nat(&self) -> Arc<NatTables> {
        Arc::clone(&self.nat)
    }

    pub fn traffic(&self) -> Arc<TrafficMaps> {
        Arc::clone(&self.traffic)
    }

    /// Returns the pool as the previous agent left it in the maps. Call it before the first reconciliation.
    pub fn previous_pool(&self) -> Result<Vec<IpAddr>, Error> {
        self.maps.pool()
    }

    /// Returns the striped and the excluded ranges as the previous agent left them in the maps.
    pub fn previous_ranges(&self) -> Result<PreviousRanges, Error> {
        self.maps.ranges()
    }

    pub async fn inspect_host(&self) -> Result<HostReport, Error> {
        Ok(HostReport {
            addresses: self.netlink.addresses().await?,
            policy_enforcer: policy::find_other_enforcer().map_err(Problem::from),
        })
    }

    /// Lists every link. A link that is named in `expected` is missing from the list only if it does not exist.
    pub async fn list_links(&self, expected: &[String]) -> Result<Vec<RoutedLink>, Error> {
        self.netlink.routed_links(expected).await
    }

    pub async fn find_link(&self, name: &str) -> Result<Option<LinkId>, Error> {
        Ok(self.netlink.link_named(name).await?.map(|link| link.with_routes(&[]).id))
    }

    pub fn link_name(&self, index: u32) -> Option<String> {
        if_indextoname(index).ok()?.into_string().ok()
    }

    /// A map that cannot be read is logged, and its part of the result is left empty.
    pub fn stats(&self, cards: impl Iterator<Item = CardIndex>) -> DatapathStats {
        let mut stats = DatapathStats { repairs: self.repairs.by_label(), ..DatapathStats::default() };
        let is_eni = |name: &str| self.links.values().any(|link| link.name == name);
        let traffic = self.traffic.totals().map(|totals| stats.traffic = totals);
        for outcome in
            [traffic, self.maps.add_stats(&mut stats, cards), self.cache.add_stats(&mut stats, is_eni)]
        {
            if let Err(error) = outcome {
                tracing::warn!("{error}");
            }
        }
        if let Some(direct) = &self.direct {
            direct.add_stats(&mut stats);
        }
        let limited = self
            .limiting
            .iter()
            .filter_map(|(id, limiting)| Some((self.links.get(id)?.name.as_str(), limiting)));
        stats.notices.extend(limiting::notices(limited));
        let ipsec_drops = stats.drops.get(DropReason::IpsecPolicy.label()).copied().unwrap_or(0);
        stats.notices.extend(ipsec_notices(&self.ipsec.report(), ipsec_drops));
        stats
    }
}
