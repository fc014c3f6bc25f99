//! What pods need beyond their entries in the maps: the programs on their veths, a branch's gateway, and the flow
//! cache.

use std::collections::HashSet;

use eniac_common::{EniRole, LinkKind};
use eniac_linux::Error;
use eniac_model::datapath::{BranchFault, BranchFaults, DesiredEni, DesiredPod, DesiredState};
use eniac_model::link::LinkId;
use nix::net::if_::if_nametoindex;

use super::{Datapath, StrictRouting};
use crate::branches;
use crate::cache::Candidate;
use crate::programs::LinkRef;

impl Datapath {
    /// Adds one new pod to the maps, at a cost that grows with the number of pods only under network policy.
    ///
    /// Returns false for a pod that needs more than its own entry, and so needs [`Self::sync_maps`].
    pub fn add_pod(&mut self, pod: &DesiredPod<'_>) -> Result<bool, Error> {
        let is_plain = !self.has_ipv6 && pod.ipv6.is_none() && pod.branch.is_none() && !pod.is_striped;
        if !is_plain {
            return Ok(false);
        }
        if self.policy.is_on() || self.maps.has_teams() {
            let Some(LinkId { index, .. }) = pod.link else { return Ok(false) };
            if !self.programs.has_required(index) {
                self.programs.attach_required(LinkRef { index, name: pod.veth })?;
            }
        }
        if self.policy.is_on() {
            self.policy.add_link(pod)?;
            self.sync_fallback_rule();
        }
        self.maps.add_plain_pod(pod)
    }

    /// Moves the source check ahead of the filters that the network policy agent has just added to a veth.
    pub fn move_source_check_to_front(&self, name: &str, veth: LinkId) -> Result<(), Error> {
        self.programs.move_to_front(LinkRef { index: veth.index, name })
    }

    fn needs_source_check(&self, pod: &DesiredPod<'_>) -> bool {
        self.has_ipv6 || self.maps.has_teams() || pod.branch.is_some_and(|branch| branch.strict)
    }

    /// Attaches the programs to each veth that requires them. With `recheck`, it also checks and repairs the veths that
    /// have them already.
    pub(super) fn attach_required_programs(
        &mut self,
        pods: &[DesiredPod<'_>],
        has_policy: bool,
        recheck: bool,
    ) -> Result<BranchFaults, Error> {
        let mut faults = BranchFaults::new();
        let mut in_use = HashSet::new();
        for pod in pods.iter().filter(|pod| has_policy || self.needs_source_check(pod)) {
            let Some(LinkId { index, .. }) = pod.link else { continue };
            in_use.insert(index);
            if self.programs.has_required(index) && !recheck {
                continue;
            }
            // A missing veth is not a fault, since the pod's DEL is about to come.
            if let Err(error) = self.programs.attach_required(LinkRef { index, name: pod.veth })
                && if_nametoindex(pod.veth) == Ok(index)
            {
                faults.insert(pod.address, BranchFault::NoSourceCheck(error.into()));
            }
        }
        self.programs.retain_required(|index| in_use.contains(&index));
        if has_policy {
            let has_programs =
                |pod: &&DesiredPod<'_>| pod.link.is_some_and(|link| self.programs.has_required(link.index));
            self.policy.sync_links(pods.iter().filter(has_programs))?;
        }
        Ok(faults)
    }

    pub(super) async fn add_missing_routes(&self, pods: &[DesiredPod<'_>]) {
        for pod in pods.iter().filter(|pod| pod.lacks_route) {
            if let Some(veth) = pod.link {
                // This fails only if the veth has just gone.
                let _ = self.netlink.ensure_host_route(pod.address.into(), veth.index).await;
            }
        }
    }

    pub(super) async fn route_strict_pods(&mut self, desired: &DesiredState<'_>) -> Result<(), Error> {
        if !desired.strict_routing {
            if self.strict_routing != StrictRouting::Absent {
                branches::routing::remove(&self.netlink).await?;
                self.strict_routing = StrictRouting::Absent;
            }
            return Ok(());
        }
        let next_hop = |trunk: &DesiredEni<'_>| {
            let link = self.links.get(&trunk.eni.id).filter(|link| link.is_up)?;
            Some((link.index, trunk.gateway()?))
        };
        let next_hop = desired.trunk().and_then(next_hop);
        if self.strict_routing == StrictRouting::Absent {
            self.strict_routing = StrictRouting::Unknown;
        }
        let changes = branches::routing::ensure(&self.netlink, next_hop, self.has_ipv6).await?;
        let installed = StrictRouting::Installed { trunk: next_hop.map(|(index, _)| index) };
        if self.strict_routing == installed {
            self.repairs.add_repairs(changes, "strict pods");
        }
        self.strict_routing = installed;
        Ok(())
    }

    /// Returns the links that cached flows could use.
    pub(super) fn cache_candidates(&self, desired: &DesiredState<'_>) -> Vec<Candidate> {
        let enis = desired.enis.iter().filter(|eni| eni.role != EniRole::Foreign).filter_map(|eni| {
            let link = self.links.get(&eni.eni.id).filter(|link| link.has_carrier)?;
            Some(Candidate {
                name: link.name.clone(),
                address: eni.address,
                kind: LinkKind::Eni,
                opts_out: false,
                has_required_programs: false,
            })
        });
        let pods = desired.pods.iter().map(|pod| Candidate {
            name: pod.veth.into(),
            address: pod.address,
            kind: LinkKind::Pod,
            opts_out: pod.opts_out_of_cache,
            has_required_programs: self.policy.is_on() || self.needs_source_check(pod),
        });
        enis.chain(pods).collect()
    }
}
