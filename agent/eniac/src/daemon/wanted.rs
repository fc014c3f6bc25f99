//! From `ipam`'s state to the kernel's, and the links' state back.

use eniac_common::{Card, Direct, EniRole};
use eniac_ipam::{EniId, Held, Ipam, Link, Time};
use eniac_kernel::{Wanted, WantedEni, WantedPod};
use ipnet::Ipv4Net;

use super::Daemon;
use super::report::{Concern, kernel_problem};

/// All about the ENIs that bears on how their links are set up.
pub type Layout = Vec<(EniId, EniRole, Option<Ipv4Net>)>;

impl Daemon {
    pub(super) async fn converge_links(&mut self, now: Time) {
        let layout: Layout =
            enis(&self.ipam).map(|eni| (eni.held.eni.id.clone(), eni.role, eni.subnet)).collect();
        // With the ENIs unknown, an empty wanted state would cut off the pods that the pinned maps still serve.
        if self.ipam.primary().is_none() || self.converged.as_ref() == Some(&layout) {
            return;
        }
        let wanted = wanted(&self.ipam, self);
        let mut unknown: Vec<_> =
            wanted.enis.iter().filter(|eni| eni.subnet.is_none() && eni.role != EniRole::Foreign).collect();
        unknown.dedup_by_key(|eni| &eni.held.eni.subnet);
        for eni in unknown.into_iter().map(|eni| &eni.held.eni) {
            self.background.find_subnet_cidr(eni.subnet.clone(), eni.mac);
        }
        let reports = self.kernel.converge(&wanted).await;
        let Some(reports) = self.concerns.note_kernel(Concern::Links, reports) else { return };
        self.converged = Some(layout);
        for id in self.ipam.enis().map(|held| held.eni.id.clone()).collect::<Vec<_>>() {
            let link = reports
                .get(&id)
                .map_or(Link::Absent, |report| if report.is_ready { Link::Ready } else { Link::Down });
            self.ipam.set_link(&id, link, now);
        }
        // Pods' packets are routed to the primary first, whichever ENI they belong to.
        let primary = self.ipam.primary().and_then(|primary| reports.get(&primary.eni.id));
        let error = primary.and_then(|report| report.error.as_ref());
        self.concerns.note(Concern::Links, error.map_or(Ok(()), |error| Err(kernel_problem(error))));
        self.links = reports;
    }

    pub(super) fn sync_maps(&mut self) {
        // Before the links are known, every pod would be written as having no ENI.
        if !self.links.is_empty() {
            let wanted = wanted(&self.ipam, self);
            self.concerns.note_kernel(Concern::Maps, self.kernel.sync_maps(&wanted));
        }
    }
}

/// The result borrows `ipam` alone, so that the daemon can go on to act on it.
fn wanted<'a>(ipam: &'a Ipam, daemon: &Daemon) -> Wanted<'a> {
    let Daemon { settings, identity, imds, cluster, added_uncached, .. } = daemon;
    let excluded = settings.excluded_cidrs.iter().map(|cidr| (*cidr, Direct::Excluded));
    let cards = ipam.limits().cards.iter().map(|(index, limits)| {
        let on_card = || ipam.enis().filter(|held| held.slot().card == *index);
        let card = Card {
            slots: limits.slots.into(),
            slots_used: on_card().count() as u32,
            pods: on_card()
                .filter(|held| held.eni.address.is_some())
                .map(|held| ipam.pods_on(&held.eni.id) as u32)
                .sum(),
            carries_ip: limits.carries_ip,
            has_efa: on_card().any(|held| held.eni.kind.is_efa()),
            _pad: [0; 2],
        };
        (*index, card)
    });
    let pods = ipam.leases().iter().map(|(address, lease)| WantedPod {
        address: *address,
        name: &lease.pod,
        veth: &lease.veth,
        eni: lease.eni.as_ref(),
        opts_out_of_cache: (cluster.opts_out_of_cache(&lease.pod))
            .unwrap_or_else(|| added_uncached.contains(&lease.sandbox)),
    });
    Wanted {
        node_address: identity.address,
        mtu: settings.eni_mtu,
        snat: settings.snat,
        flow_cache: daemon.intent.flow_cache,
        direct: excluded.chain(imds.vpc_cidrs.iter().map(|cidr| (*cidr, Direct::Vpc))).collect(),
        cards: cards.collect(),
        enis: enis(ipam).collect(),
        pods: pods.collect(),
    }
}

fn enis(ipam: &Ipam) -> impl Iterator<Item = WantedEni<'_>> {
    let role = |held: &Held| match (held.is_primary(), ipam.configures(held)) {
        (true, _) => EniRole::Primary,
        (false, true) => EniRole::Pods,
        (false, false) => EniRole::Foreign,
    };
    ipam.enis().filter_map(move |held| {
        Some(WantedEni {
            address: held.eni.address?,
            role: role(held),
            subnet: ipam.subnet_cidr(&held.eni.subnet),
            held,
        })
    })
}
