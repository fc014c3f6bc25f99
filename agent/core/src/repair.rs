//! Deciding what to repair after something else has changed the node's links, routes, filters or sysctls.
//!
//! A `Part` is the kind of kernel object that changed. A `key` is the IPv4 address under which ipam stores a pod's
//! lease.

use std::net::Ipv4Addr;

use eniac_model::datapath::{DriftEvent, HostEvent, Part, VethRepair};

use crate::effect::Effect;
use crate::endpoint::EndpointState;
use crate::state::Core;

impl Core {
    /// Most link events are about pods' veths, and need no reconcile pass.
    pub(crate) fn needs_reconciling(&self, event: &HostEvent) -> bool {
        match event {
            HostEvent::LinkChanged(mac) => self.ipam.enis().any(|attached| attached.eni.mac == *mac),
            HostEvent::ThirdPartyLinkChanged => true,
            HostEvent::Drift(_) => false,
        }
    }

    pub(crate) fn on_host_event(&mut self, event: HostEvent) {
        if self.needs_reconciling(&event) {
            self.host.reconciled_for = None;
        }
        if let HostEvent::Drift(events) = event {
            events.into_iter().for_each(|event| self.repairs.add(event));
        }
    }

    /// Schedules a reconcile pass for drift on an ENI or on the node. Returns the drift on other links, which may be
    /// pods' veths. Veths are repaired one by one, so that the cost does not grow with the number of pods.
    pub(crate) fn take_due_drift(&mut self) -> Vec<(u32, Part)> {
        let mut on_veths = Vec::new();
        for event in self.repairs.take_due(self.now) {
            match event {
                DriftEvent::OnLink(index, part) if !self.host.is_eni_link(index) => {
                    on_veths.push((index, part))
                }
                // Reconciling an ENI replaces its filters, and that must not start another reconciliation.
                DriftEvent::NewFilter(index) if self.host.is_eni_link(index) => {}
                DriftEvent::NewFilter(index) => on_veths.push((index, Part::Filter)),
                DriftEvent::OnLink(..) | DriftEvent::OnNode => {
                    self.host.reconciled_for = None;
                    self.pass.next_pass = self.now;
                }
                DriftEvent::Unknown => {
                    self.repair_what_a_resync_misses();
                    self.pass.next_resync = self.now;
                    self.pass.next_pass = self.now;
                }
            }
        }
        on_veths
    }

    /// A resync finds a missing route to a pod's own address. It checks neither sysctls nor the routes to egress
    /// addresses, with which pods reach the IP family that they lack.
    fn repair_what_a_resync_misses(&mut self) {
        for key in self.ipam.leases().keys().copied().collect::<Vec<_>>() {
            if self.addresses_at(key).egress.is_some() && !self.is_being_wired(key) {
                self.repair_veth(key, Part::Route);
            }
            self.repair_veth(key, Part::Sysctl);
        }
    }

    pub(crate) fn repair_veths(&mut self, links: Vec<(String, u32, Part)>) {
        for (name, index, part) in links {
            let Some(key) = self.ipam.address_of_veth(&name) else { continue };
            if matches!(part, Part::Link | Part::Route) && self.is_being_wired(key) {
                self.repairs.add(DriftEvent::OnLink(index, part));
            } else {
                self.repair_veth(key, part);
            }
        }
    }

    fn repair_veth(&mut self, key: Ipv4Addr, part: Part) {
        let Some(lease) = self.ipam.leases().get(&key) else { return };
        let addresses = self.addresses_at(key).all().collect();
        let repair = VethRepair { veth: lease.veth.clone(), sandbox: lease.sandbox.clone(), part, addresses };
        self.emit(Effect::RepairVeth(repair));
    }

    /// Whether the plugin may still be adding the pod's routes. It routes none of a multi-NIC pod's addresses until it
    /// has them all, so every interface of the pod is checked.
    fn is_being_wired(&self, key: Ipv4Addr) -> bool {
        let Some(lease) = self.ipam.leases().get(&key) else { return false };
        self.endpoints.of_container(&lease.sandbox.container_id).any(|(_, endpoint)| match endpoint.state {
            EndpointState::Adding(_) => true,
            EndpointState::Wiring { until } => self.now < until,
            EndpointState::Running | EndpointState::Rewiring { .. } => false,
        })
    }
}
