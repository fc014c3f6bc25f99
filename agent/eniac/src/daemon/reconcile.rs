//! Squaring the leases with the veths and routes in the kernel, which is the one that carries the packets.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use eniac_cni::veth::{self, Claim, UNKNOWN_CONTAINER};
use eniac_ipam::{Sandbox, Time};
use eniac_kernel::{Error, PodLink};

use super::Daemon;
use super::adds::{lease, sandbox};
use super::report::Concern;

impl Daemon {
    pub(super) async fn reconcile_pods(&mut self, now: Time) {
        let outcome = self.compare_pods(now).await;
        self.concerns.note_kernel(Concern::Pods, outcome);
    }

    async fn compare_pods(&mut self, now: Time) -> Result<(), Error> {
        let links = self.kernel.pod_links().await?;
        let claims: Vec<_> =
            links.iter().filter(|link| self.is_pods(link)).map(|link| (link, claim_on(link))).collect();
        let wired: Vec<_> =
            claims.iter().map(|(link, claim)| (address_of(link, claim), lease(claim, &link.name))).collect();
        for (address, lease) in wired.iter().filter_map(|(address, lease)| Some(((*address)?, lease))) {
            if self.ipam.leases().get(&address).is_none_or(|known| known.sandbox != lease.sandbox) {
                tracing::info!(pod = ?lease.pod, %address, veth = ?lease.veth, "found in the kernel");
                self.ipam.adopt(address, lease.clone(), now);
            }
        }

        for (link, claim) in &claims {
            self.added_uncached.extend(claim.uncached.then(|| sandbox(claim)));
            self.veths.extend((claim.striped || claim.branch.is_some()).then(|| (sandbox(claim), link.veth)));
        }

        for address in self.former_pool.drain(..) {
            self.ipam.require_scrub(address);
        }

        let live: HashSet<_> = wired.iter().map(|(_, lease)| &lease.sandbox).collect();
        let is_known = |it: &Sandbox| live.contains(it) || self.ipam.address_of(it).is_some();
        self.added_uncached.retain(is_known);
        self.veths.retain(|it, _| is_known(it));
        for lease in self
            .ipam
            .leases()
            .values()
            .filter(|lease| !live.contains(&lease.sandbox))
            .cloned()
            .collect::<Vec<_>>()
        {
            let link = self.kernel.pod_link(&lease.veth).await?;
            if link.is_none_or(|link| sandbox(&claim_on(&link)) != lease.sandbox)
                && let Some(address) = self.release(&lease.sandbox, &lease.pod, now)
            {
                tracing::info!(pod = ?lease.pod, %address, "released, since its veth is gone");
            }
        }
        Ok(())
    }

    /// A veth that another plugin made counts too, or its address could be given twice.
    fn is_pods(&self, link: &PodLink) -> bool {
        link.alias.as_deref().and_then(Claim::from_alias).is_some()
            || veth::is_name(&self.settings.veth_prefix, &link.name)
    }
}

fn claim_on(link: &PodLink) -> Claim {
    link.alias.as_deref().and_then(Claim::from_alias).unwrap_or_else(|| Claim::unknown(&link.name))
}

/// One of aws-node's strict pods has no route in the main table until eniac gives it one.
fn address_of(link: &PodLink, claim: &Claim) -> Option<Ipv4Addr> {
    link.address
        .or(claim.branch.filter(|_| claim.container_id == UNKNOWN_CONTAINER).map(|branch| branch.address))
}
