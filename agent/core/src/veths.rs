//! Comparing the endpoints with the veths and routes in the kernel. Where they differ, the kernel is right.
//!
//! A veth with an alias and a route is a complete record of a lease, so a lost checkpoint is rebuilt from the veths. A
//! lease without a veth belongs to a pod that has gone.
//!
//! A lease's *key* is the IPv4 address under which ipam stores the lease.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};

use eniac_model::datapath::{DriftEvent, Part};
use eniac_model::link::RoutedLink;
use eniac_model::veth::{self, UNKNOWN_CONTAINER, VethOwner};
use eniac_model::{Lease, Problem};

use crate::effect::{Operation, PreviousPool};
use crate::endpoint::{Endpoint, EndpointState};
use crate::health::HealthCheck;
use crate::problems;
use crate::state::{Core, Stage};

impl Core {
    pub(crate) fn list_veths(&mut self) {
        if std::mem::take(&mut self.pass.needs_veth_list) {
            let expected = self.ipam.leases().values().map(|lease| lease.veth.clone()).collect();
            self.run(Operation::ListLinks { expected });
        }
    }

    pub(crate) fn on_links_listed(&mut self, links: Result<Vec<RoutedLink>, Problem>) {
        let check =
            if self.progress.has_listed_veths { HealthCheck::Veths } else { HealthCheck::FirstVethList };
        let Some(links) = self.health.record(check, links) else {
            if !self.progress.has_listed_veths {
                // The checkpoint may lack running pods. A full pass would remove them from the maps, and could give
                // their addresses to other pods or back to EC2.
                self.pass.stages = [Stage::FindVeths, Stage::Reply, Stage::Report].into();
                self.pass.needs_veth_list = true;
            }
            return;
        };
        if !self.progress.has_listed_veths {
            self.progress.has_listed_veths = true;
            // Anything may have changed while no agent was running. The debounce interval starts only now, so that
            // requests that have waited for the agent are served before every veth is checked.
            self.repairs.add(DriftEvent::Unknown);
        }
        self.endpoints.expire(self.now);
        for link in &links {
            if let Some(owner) = self.owner_of(link) {
                self.adopt_veth(link, owner);
            }
        }
        self.release_leases_without_veth(&links);
        self.flush_previous_pool();
    }

    /// Returns the sandbox that owns a pod's veth, or `None` for any other link. A veth that another plugin created is
    /// recognised by its name, or its address could be granted twice.
    fn owner_of(&self, link: &RoutedLink) -> Option<VethOwner> {
        let by_name =
            || veth::is_name(&self.settings.veth_prefix, &link.name).then(|| VethOwner::unknown(&link.name));
        link.alias.as_deref().and_then(VethOwner::from_alias).or_else(by_name)
    }

    /// Makes the lease and the endpoint match a veth that exists in the kernel.
    fn adopt_veth(&mut self, link: &RoutedLink, owner: VethOwner) {
        let sandbox = owner.sandbox();
        if let Some(key) = self.lease_key_of(link, &owner) {
            let holder = self.ipam.leases().get(&key).map(|lease| lease.sandbox.clone());
            if holder.as_ref() != Some(&sandbox) {
                self.ipam.adopt(key, Lease { ipv6: link.ipv6, ..owner.lease(&link.name) }, self.now);
                tracing::info!(pod = ?owner.pod, address = %self.main_address_at(key), veth = ?link.name, "rebuilt a lease from the pod's veth");
                if let Some(displaced) = holder {
                    self.abort_add(&displaced, problems::sandbox_removed());
                    self.endpoints.remove(&displaced);
                }
            }
        }
        let Some(key) = self.ipam.address_of(&sandbox) else { return };
        match self.endpoints.get(&sandbox).map(|endpoint| endpoint.state.clone()) {
            // The request has the pod's full name, which an alias may cut short.
            Some(EndpointState::Adding(_)) => self.endpoints.set_link(&sandbox, link.id),
            state => {
                let state = state.unwrap_or(EndpointState::Running);
                self.endpoints.insert(Endpoint {
                    owner,
                    veth: link.name.clone(),
                    link: Some(link.id),
                    state,
                });
            }
        }
        // The veth may have lost a route while no agent was running.
        let routed = [link.address.map(IpAddr::V4), link.ipv6.map(IpAddr::V6)];
        if self.addresses_at(key).listed.iter().any(|address| !routed.contains(&Some(*address))) {
            self.repairs.add(DriftEvent::OnLink(link.id.index, Part::Route));
        }
    }

    /// Returns the key of the lease that the veth's routes show, or `None` if the veth has no routes yet.
    fn lease_key_of(&self, link: &RoutedLink, owner: &VethOwner) -> Option<Ipv4Addr> {
        // A strict branch pod of aws-node's has no route in the main table until eniac gives it one.
        let is_wired = link.ipv6.is_some() || owner.container_id == UNKNOWN_CONTAINER;
        let of_branch = owner.branch.filter(|_| is_wired).map(|branch| branch.address);
        link.address.or(of_branch).or_else(|| self.ipam.key_for(link.ipv6?))
    }

    fn release_leases_without_veth(&mut self, links: &[RoutedLink]) {
        let aliases: HashMap<_, _> =
            links.iter().map(|link| (link.name.as_str(), link.alias.as_deref())).collect();
        let is_gone = |endpoint: &&Endpoint| {
            let alias = aliases.get(endpoint.veth.as_str()).copied();
            // A new veth has no alias at first. A veth with another alias belongs to the pod's next sandbox.
            if matches!(endpoint.state, EndpointState::Rewiring { .. }) && alias.flatten().is_none() {
                return false;
            }
            alias.is_none_or(|alias| {
                !VethOwner::of_link(&endpoint.veth, alias).is_same_sandbox(&endpoint.owner)
            })
        };
        let with_lease = self.ipam.leases().values().filter_map(|lease| self.endpoints.get(&lease.sandbox));
        let gone: Vec<_> = with_lease.filter(is_gone).map(|endpoint| endpoint.owner.clone()).collect();
        for owner in gone {
            if let Some(address) = self.remove_endpoint(&owner.sandbox(), "") {
                tracing::info!(pod = ?owner.pod, %address, "released the address, since the pod's veth is gone");
            }
        }
    }

    /// If the checkpoint is lost, so is the list of cooling addresses. So every address that no pod holds is flushed.
    fn flush_previous_pool(&mut self) {
        for address in &self.progress.previous_pool {
            if let IpAddr::V4(address) = address {
                self.ipam.require_flush(*address);
            }
        }
        if !self.host.has_ipv6 || self.progress.previous_pool.is_empty() {
            return self.progress.previous_pool.clear();
        }
        // There are too many IPv6 addresses and node-local egress addresses to flush one by one.
        let leases = self.ipam.leases().iter();
        let in_use =
            leases.flat_map(|(key, lease)| [Some(IpAddr::V4(*key)), lease.ipv6.map(IpAddr::V6)]).flatten();
        let pool = PreviousPool { prefixes: self.progress.previous_pool.clone(), in_use: in_use.collect() };
        self.run(Operation::FlushPreviousPool(pool));
    }

    /// After a failure, the next resync tries again.
    pub(crate) fn on_previous_pool_flushed(&mut self, result: Result<(), Problem>) {
        if self.health.record(HealthCheck::Veths, result).is_some() {
            self.progress.previous_pool.clear();
        }
    }
}
