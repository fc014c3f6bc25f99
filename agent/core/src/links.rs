//! Reconciling the ENIs' links, and telling ipam which ENIs can carry pods.

use eniac_ipam::Link;
use eniac_model::Problem;
use eniac_model::datapath::{EniRole, HostReport, LinksReport};

use crate::effect::{Effect, Operation};
use crate::health::HealthCheck;
use crate::host::LinkInputs;
use crate::state::Core;

impl Core {
    pub(crate) fn begin_link_reconciliation(&mut self) {
        // While the ENIs are unknown, an empty desired state would cut off the pods that the pinned maps still serve.
        let knows_enough = self.ipam.knows_its_enis() && self.prefix_lists.knows_exclusions();
        if knows_enough && self.host.reconciled_for != Some(self.link_inputs()) {
            self.run(Operation::InspectHost);
        }
    }

    fn link_inputs(&self) -> LinkInputs {
        let with_ip = self.ipam.enis().filter(|attached| attached.eni.address.is_some());
        let enis = with_ip.map(|attached| {
            (attached.eni.id.clone(), self.role_of(attached), self.ipam.subnet_cidr(&attached.eni.subnet))
        });
        LinkInputs { enis: enis.collect(), cards: self.cluster.effective.cards.clone() }
    }

    pub(crate) fn on_host_inspected(&mut self, report: Result<HostReport, Problem>) {
        let Some(report) = self.health.record(HealthCheck::Links, report) else { return };
        self.update_topology();
        // Reading legacy iptables fails if a table changes meanwhile. The last finding then stands until the next
        // resync.
        match report.policy_enforcer {
            Ok(enforcer) => self.host.policy_enforcer = enforcer,
            Err(problem) => tracing::debug!("{problem}"),
        }
        self.ipam.set_host_addresses(report.addresses);
        self.find_unknown_subnets();
        self.run(Operation::ReconcileLinks);
    }

    /// An ENI cannot be set up without the range of its subnet. So if EC2 has not listed the subnet, its range is
    /// requested from IMDS.
    fn find_unknown_subnets(&mut self) {
        let ours = self.ipam.enis().filter(|attached| self.role_of(attached) != EniRole::Foreign);
        let unknown = ours
            .map(|attached| &attached.eni)
            .filter(|eni| eni.address.is_some() && self.ipam.subnet_cidr(&eni.subnet).is_none());
        let mut subnets: Vec<_> = unknown.map(|eni| (eni.subnet.clone(), eni.mac)).collect();
        subnets.dedup_by(|one, other| one.0 == other.0);
        for (subnet, mac) in subnets {
            self.emit(Effect::FindSubnetCidr(subnet, mac));
        }
    }

    pub(crate) fn on_links_reconciled(&mut self, report: Result<LinksReport, Problem>) {
        let Some(report) = self.health.record(HealthCheck::Links, report) else { return };
        self.host.awaits_rename = report.awaits_rename;
        self.host.reconciled_for = if report.awaits_rename { None } else { Some(self.link_inputs()) };
        self.host.branch_faults = report.branch_faults;
        for eni in self.ipam.enis().map(|attached| attached.eni.id.clone()).collect::<Vec<_>>() {
            let state = match report.links.get(&eni) {
                None => Link::Absent,
                Some(link) if link.is_ready => Link::Ready,
                Some(_) => Link::Down,
            };
            self.ipam.set_link(&eni, state, self.now);
        }
        // Every pod's packets are routed to the primary ENI first, so a failure there stops all new pods.
        let primary = self.ipam.primary().and_then(|primary| report.links.get(&primary.eni.id));
        if let Some(problem) = primary.and_then(|link| link.error.clone()) {
            self.health.record::<()>(HealthCheck::Links, Err(problem));
        }
        self.host.links = report.links;
        self.update_topology();
    }
}
