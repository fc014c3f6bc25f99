//! Squaring the leases with the veths and routes in the kernel, which is the one that carries the packets.

use std::collections::HashSet;

use eniac_cni::veth::{self, Claim};
use eniac_ipam::{Lease, Sandbox, Time};
use eniac_kernel::{Error, PodLink};

use super::Daemon;
use super::adds::sandbox;
use super::report::Concern;

impl Daemon {
    pub(super) async fn reconcile_pods(&mut self, now: Time) {
        let outcome = self.compare_pods(now).await;
        self.concerns.note_kernel(Concern::Pods, outcome);
    }

    async fn compare_pods(&mut self, now: Time) -> Result<(), Error> {
        let links = self.kernel.pod_links().await?;
        let wired: Vec<_> =
            links.iter().filter_map(|link| Some((link.address, self.lease_shown_by(link)?))).collect();
        for (address, lease) in wired.iter().filter_map(|(address, lease)| Some(((*address)?, lease))) {
            if self.ipam.leases().get(&address).is_none_or(|known| known.sandbox != lease.sandbox) {
                tracing::info!(pod = ?lease.pod, %address, veth = ?lease.veth, "found in the kernel");
                self.ipam.adopt(address, lease.clone(), now);
            }
        }

        for (link, claim) in
            links.iter().filter_map(|link| Some((link, Claim::from_alias(link.alias.as_deref()?)?)))
        {
            self.added_uncached.extend(claim.uncached.then(|| sandbox(&claim)));
            self.namespaces
                .extend(link.peer_netns.filter(|_| claim.striped).map(|netns| (sandbox(&claim), netns)));
        }

        for address in self.former_pool.drain(..) {
            self.ipam.require_scrub(address);
        }

        let live: HashSet<_> = wired.iter().map(|(_, lease)| &lease.sandbox).collect();
        let is_known = |it: &Sandbox| live.contains(it) || self.ipam.address_of(it).is_some();
        self.added_uncached.retain(is_known);
        self.namespaces.retain(|it, _| is_known(it));
        for lease in self
            .ipam
            .leases()
            .values()
            .filter(|lease| !live.contains(&lease.sandbox))
            .cloned()
            .collect::<Vec<_>>()
        {
            let link = self.kernel.pod_link(&lease.veth).await?;
            if link.is_none_or(|link| owner(&link) != lease.sandbox)
                && let Some(address) = self.release(&lease.sandbox, &lease.pod, now)
            {
                tracing::info!(pod = ?lease.pod, %address, "released, since its veth is gone");
            }
        }
        Ok(())
    }

    /// A veth that another plugin made counts too, or its address could be given twice.
    fn lease_shown_by(&self, link: &PodLink) -> Option<Lease> {
        let claim = link.alias.as_deref().and_then(Claim::from_alias);
        let is_pods = claim.is_some() || veth::is_name(&self.settings.veth_prefix, &link.name);
        let Claim { pod, striped, .. } = claim.unwrap_or_default();
        is_pods.then(|| Lease { sandbox: owner(link), pod, veth: link.name.clone(), eni: None, striped })
    }
}

fn owner(link: &PodLink) -> Sandbox {
    match link.alias.as_deref().and_then(Claim::from_alias) {
        Some(claim) => sandbox(&claim),
        // No runtime's id has brackets.
        None => Sandbox { container_id: "(unknown)".into(), interface: link.name.clone() },
    }
}
