//! One ADD, from the plugin's request to its reply. The methods are in the order in which they run.
//!
//! The plugin has created the veth before it asks, and configures the address only after the reply. So everything here
//! is in place before the pod can send or receive a packet.
//!
//! A lease's *key* is the IPv4 address under which ipam stores the lease. Even an IPv6-only pod has a key.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_ipam::Placement;
use eniac_model::annotations::CardSelector;
use eniac_model::link::LinkId;
use eniac_model::metrics::{Observation, Refusal};
use eniac_model::protocol::Response;
use eniac_model::veth::{VethOwner, nic_number};
use eniac_model::{PoolId, Problem, Sandbox};

use crate::demands::PoolDemands;
use crate::effect::{Effect, Operation, Registration};
use crate::endpoint::{AddStep, Endpoint, EndpointState, PendingAdd};
use crate::event::RequestId;
use crate::gpu_placement::CardChoice;
use crate::policy::namespace_of;
use crate::problems;
use crate::state::Core;

/// How long a pod waits for an address in the least loaded bandwidth group, on a node that spreads its pods over the
/// groups. Adding an ENI takes about half of this time.
const BEST_GROUP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a pod waits for an address on the card that suits its devices. It keeps that card for its whole life.
const BEST_CARD_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a striped pod waits for its lanes. A flow that has started never moves to a lane that comes later.
const LANES_TIMEOUT: Duration = Duration::from_secs(15);
/// How long the plugin may take to add a pod's routes once it has the addresses.
const WIRING_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the plugin may take to replace a veth. The timeout ends the wait if the plugin was killed.
const REWIRING_TIMEOUT: Duration = Duration::from_secs(30);

impl Core {
    /// The plugin announces a repeated ADD before it deletes the old veth, so that the sandbox keeps its address.
    pub(crate) fn begin_rewiring(&mut self, sandbox: &Sandbox) {
        self.abort_add(sandbox, problems::add_repeated());
        self.endpoints.set_state(sandbox, EndpointState::Rewiring { until: self.now + REWIRING_TIMEOUT });
    }

    pub(crate) fn begin_add(
        &mut self,
        request: RequestId,
        owner: VethOwner,
        veth: String,
        cards: CardSelector,
        interfaces: u16,
        uid: Option<String>,
    ) {
        self.abort_add(&owner.sandbox(), problems::add_repeated());
        // If a lease already names this veth or VLAN, the new sandbox has replaced the pod's previous sandbox, or the
        // VLAN's previous pod has gone. Listing the veths releases that lease.
        let is_vlan_taken = owner.branch.is_some_and(|new| {
            self.ipam
                .leases()
                .values()
                .filter_map(|lease| lease.branch)
                .any(|old| old.vlan == new.branch.vlan)
        });
        self.pass.needs_veth_list |= is_vlan_taken || self.ipam.address_of_veth(&veth).is_some();

        let span = tracing::error_span!("add", %request, pod = ?owner.pod, interface = ?owner.interface);
        tracing::debug!(parent: &span, container = ?owner.container_id, ?veth, "received");
        let cannot_stripe = owner.striped && self.cluster.effective.cards.stripe_cidrs.is_empty();
        let step = AddStep::FindVeth;
        let add =
            PendingAdd { request, step, cards, interfaces, uid, since: self.now, created_lease: false, span };
        self.endpoints.insert(Endpoint { owner, veth, link: None, state: EndpointState::Adding(add) });
        if cannot_stripe {
            self.refuse_add(request, Refusal::InvalidPod, problems::no_stripe_destinations());
        }
    }

    pub(crate) fn find_veths(&mut self) {
        let unknown = self.endpoints.pending_adds().filter(|(_, add)| add.step == AddStep::FindVeth);
        let veths: Vec<_> = unknown.map(|(endpoint, add)| (add.request, endpoint.veth.clone())).collect();
        if !veths.is_empty() {
            self.run(Operation::FindVeths(veths));
        }
    }

    pub(crate) fn on_veths_found(&mut self, veths: BTreeMap<RequestId, Result<Option<LinkId>, Problem>>) {
        for (request, found) in veths {
            let Some((endpoint, _)) = self.endpoints.pending_add(request) else { continue };
            match found.and_then(|link| link.ok_or_else(problems::veth_gone)) {
                Ok(link) => {
                    self.endpoints.set_link(&endpoint.owner.sandbox(), link);
                    self.endpoints.set_step(request, AddStep::Allocate);
                }
                Err(problem) => self.refuse_add(request, Refusal::NodeFault, problem),
            }
        }
    }

    /// Gives addresses to the waiting ADDs, oldest first, and counts the ADDs that still have no address.
    pub(crate) fn allocate(&mut self) {
        self.list_allocations();
        self.update_lane_cards();
        let mut demand = PoolDemands::default();
        for request in self.endpoints.waiting_for_address() {
            match self.allocate_one(request, &mut demand) {
                Ok(Some(key)) => {
                    self.endpoints.set_step(request, AddStep::Program(key));
                    self.pass.has_granted = true;
                }
                Ok(None) => {}
                Err((refusal, problem)) => self.refuse_add(request, refusal, problem),
            }
        }
        self.pass.demand = demand;
        self.pass.awaits_kubelet = self.has_add_awaiting_kubelet();
        if self.can_add_plain_pods() {
            self.run(Operation::SaveCheckpoint);
        }
    }

    /// Returns the key of the lease, or `None` if the ADD has to go on waiting.
    fn allocate_one(
        &mut self,
        request: RequestId,
        demands: &mut PoolDemands,
    ) -> Result<Option<Ipv4Addr>, (Refusal, Problem)> {
        let Some((endpoint, add)) = self.endpoints.pending_add(request) else { return Ok(None) };
        let lease = endpoint.owner.lease(&endpoint.veth);
        let needs_address = self.ipam.address_of(&lease.sandbox).is_none();
        if needs_address {
            problems::check_room_for_pod(self.ipam.leases().len(), self.host.has_ipv6)
                .map_err(|problem| (Refusal::NodeFault, problem))?;
        }
        let waited = self.now.since(add.since);
        let team = match self.team_of_add(&endpoint.owner) {
            Ok(team) => team,
            Err(problem) if waited >= self.settings.add_timeout => {
                let is_mistake = self.cluster.store.namespaces.mistake_of(namespace_of(&lease.pod)).is_some();
                return Err((if is_mistake { Refusal::InvalidPod } else { Refusal::NodeFault }, problem));
            }
            Err(_) => {
                self.pass.deferred.insert(request);
                return Ok(None);
            }
        };
        let pool = PoolId::of_team(team.as_deref());
        if let Some(branch) = endpoint.owner.branch {
            if let PoolId::Team(name) = pool {
                return Err((Refusal::InvalidPod, problems::branch_in_team(name)));
            }
            return match self.allocate_branch(request, branch, lease) {
                Ok(key) => Ok(Some(key)),
                Err(_) if waited < self.settings.add_timeout => Ok(None),
                Err(problem) => Err((Refusal::NodeFault, problem)),
            };
        }
        // The cards of a NUMA node may not be known yet. If they never are, the ADD is refused later in the pass.
        let Ok(mut cards) = self.topology.select_cards(&add.cards) else { return Ok(None) };
        let may_wait = |timeout: Duration| waited < timeout.min(self.settings.add_timeout / 2);
        if needs_address && self.is_placed_by_devices(&endpoint.owner, add) {
            match self.choose_cards(self.ipam.pool(pool), &lease.pod, add, cards, may_wait(BEST_CARD_TIMEOUT))
            {
                CardChoice::Take(chosen) => cards = chosen,
                choice => {
                    if let CardChoice::Grow(cards) = choice {
                        *demands.of(pool).placed.entry(cards).or_default() += 1;
                    }
                    self.pass.deferred.insert(request);
                    return Ok(None);
                }
            }
        }
        let is_striped = lease.striped;
        let waits_for_lanes = is_striped && may_wait(LANES_TIMEOUT);
        let placement = Placement { pool, cards: cards.as_ref(), can_wait: may_wait(BEST_GROUP_TIMEOUT) };
        let Some(grant) = self.ipam.grant(lease, placement, self.now) else {
            match cards {
                Some(cards) => *demands.of(pool).placed.entry(cards).or_default() += 1,
                None => demands.of(pool).waiting += 1,
            }
            return Ok(None);
        };
        if grant.is_new {
            tracing::debug!(parent: &add.span, address = %self.main_address_at(grant.address), "allocated");
            self.endpoints.mark_lease_created(request);
            if is_striped {
                self.update_lane_cards();
            }
        }
        if waits_for_lanes && self.ipam.awaits_lanes(grant.address, self.now) {
            return Ok(None);
        }
        Ok(Some(grant.address))
    }

    /// A plain IPv4 pod needs only its lease and one map entry. It gets its reply before the rest of the pass, whose
    /// cost grows with the number of pods.
    fn can_add_plain_pods(&self) -> bool {
        self.pass.has_granted
            && !self.policy_agent_reads_checkpoint()
            && self.health.why_adds_are_refused().is_none()
    }

    pub(crate) fn add_plain_pods(&mut self) {
        if self.can_add_plain_pods() {
            let keys = self.endpoints.being_programmed().into_iter().map(|(_, key)| key).collect();
            self.run(Operation::AddPods(keys));
        }
    }

    pub(crate) fn on_plain_pods_added(&mut self, keys: &[Ipv4Addr]) {
        for (request, key) in self.endpoints.being_programmed() {
            if keys.contains(&key) {
                self.on_programmed(request, key);
            }
        }
    }

    /// Continues an ADD after the attempt to write its lease to the checkpoint and the maps, which may have failed.
    /// The ADD stays at this step while the pod's network policy is not in the maps.
    pub(crate) fn on_programmed(&mut self, request: RequestId, key: Ipv4Addr) {
        let Some((endpoint, add)) = self.endpoints.pending_add(request) else { return };
        let address = self.main_address_at(key);
        let fault = || Some(problems::branch_fault(address, self.host.branch_faults.get(&key)?));
        if let Some(problem) = self.health.why_adds_are_refused().cloned().or_else(fault) {
            return self.finish_add(request, Err(problem));
        }
        if let Some(problem) = self.why_policy_is_missing(&endpoint.owner.pod, add.uid.as_deref()) {
            if self.now.since(add.since) >= self.settings.add_timeout {
                self.finish_add(request, Err(problem));
            }
            return;
        }
        if !self.registers_pods() || nic_number(&endpoint.owner.interface) > 0 {
            return self.finish_add(request, Ok(()));
        }
        tracing::debug!(parent: &add.span, "registering with the network policy agent or the API server");
        let (pod, span) = (endpoint.owner.pod.clone(), add.span.clone());
        self.emit(Effect::RegisterPod(Registration {
            request,
            pod,
            interfaces: add.interfaces,
            address,
            span,
        }));
        self.endpoints.set_step(request, AddStep::Register(key));
    }

    /// Whether the network policy agent must be told of each pod, or each pod is annotated with its address.
    pub(crate) fn registers_pods(&self) -> bool {
        self.settings.policy_agent_mode.is_some()
            || (self.settings.annotates_pods && self.settings.has_api_server())
    }

    pub(crate) fn on_pod_registered(&mut self, request: RequestId, result: Result<(), Problem>) {
        let Some((endpoint, _)) = self.endpoints.pending_add(request) else { return };
        let has_source_check =
            self.host.has_ipv6 || endpoint.owner.is_strict() || self.ipam.teams().next().is_some();
        match endpoint.link {
            // The network policy agent has just put its filters on the veth, possibly ahead of the source check.
            Some(link) if has_source_check && result.is_ok() => {
                self.run(Operation::MoveSourceCheck { request, veth: endpoint.veth.clone(), link });
            }
            _ => self.finish_add(request, result),
        }
    }

    pub(crate) fn finish_add(&mut self, request: RequestId, result: Result<(), Problem>) {
        let Some((endpoint, add)) = self.endpoints.pending_add(request) else { return };
        let (AddStep::Program(key) | AddStep::Register(key)) = add.step else { return };
        let sandbox = endpoint.owner.sandbox();
        if self.ipam.address_of(&sandbox) != Some(key) {
            return self.refuse_add(request, Refusal::NodeFault, problems::sandbox_removed());
        }
        let address = self.main_address_at(key);
        if let Err(problem) = result {
            // The pod never had the address. A cooldown after each of kubelet's retries would drain the pool.
            if add.created_lease {
                self.ipam.revoke(key);
                if add.step == AddStep::Register(key) {
                    self.unregister_pod(endpoint.owner.pod.clone(), address);
                }
            }
            return self.refuse_add(request, Refusal::NodeFault, problem);
        }
        tracing::info!(parent: &add.span, %address, "granted");
        let event =
            self.placement_event(&endpoint.owner, add, key).filter(|_| self.settings.has_api_server());
        self.observe(Observation::AddGranted(self.now.since(add.since)));
        self.effects.extend(event.map(Effect::CreatePodEvent));
        self.reply(request, Response::Addresses(self.addresses_at(key)));
        self.endpoints.set_state(&sandbox, EndpointState::Wiring { until: self.now + WIRING_TIMEOUT });
    }

    pub(crate) fn refuse_add(&mut self, request: RequestId, refusal: Refusal, problem: Problem) {
        let Some((_, add)) = self.endpoints.pending_add(request) else { return };
        tracing::warn!(parent: &add.span, "refused an address: {}", problem.cause);
        self.observe(Observation::AddRefused(refusal));
        self.reply(request, Response::Refused(problem));
        self.end_add(request);
    }

    /// Ends a sandbox's pending ADD, if it has one, because a later request or event has made the ADD obsolete. The
    /// metrics count no refusal.
    pub(crate) fn abort_add(&mut self, sandbox: &Sandbox, problem: Problem) {
        let Some(add) = self.endpoints.get(sandbox).and_then(Endpoint::pending_add) else { return };
        let request = add.request;
        tracing::debug!(parent: &add.span, "aborted: {}", problem.cause);
        self.reply(request, Response::Refused(problem));
        self.end_add(request);
    }

    pub(crate) fn cancel_add(&mut self, request: RequestId) {
        if let Some((_, add)) = self.endpoints.pending_add(request) {
            tracing::debug!(parent: &add.span, "the plugin has closed its connection");
            self.end_add(request);
        }
    }

    /// Ends an ADD that did not succeed. If the endpoint has a lease, it keeps the lease until its DEL, or until its
    /// veth is gone.
    fn end_add(&mut self, request: RequestId) {
        let Some((endpoint, _)) = self.endpoints.pending_add(request) else { return };
        let sandbox = endpoint.owner.sandbox();
        if self.ipam.address_of(&sandbox).is_some() {
            self.endpoints.set_state(&sandbox, EndpointState::Running);
        } else {
            self.endpoints.remove(&sandbox);
        }
    }
}
