//! The core's entry point: which method handles each event, and the stages of a reconcile pass.
//!
//! An event only records what has happened. The next [`Event::Tick`] starts a reconcile pass, which acts on all events
//! since the last pass. So a burst of pods shares one write of the checkpoint.

use std::time::Duration;

use eniac_model::Time;
use eniac_model::metrics::Observation;
use eniac_model::protocol::{Request, Response};

use crate::allocations::MIN_LIST_INTERVAL;
use crate::effect::{Effect, Operation};
use crate::endpoint::AddStep;
use crate::event::{Event, Outcome, RequestId};
use crate::health::HealthCheck;
use crate::state::{Core, Question, Stage};

/// How often the kernel is compared with the desired state when no event has come.
const RESYNC_INTERVAL: Duration = Duration::from_secs(10);
/// The eBPF programs learn the MAC address of a branch's gateway from ARP but raise no event, so the core polls for
/// that address at this interval. The core also polls while it waits for udev to rename a link.
const LINK_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// How often an ADD that waits for its network policy is checked for its timeout.
const POLICY_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How often the first listing of the veths is retried. No pod gets an address until that listing succeeds.
const FIRST_LIST_RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// The stages of a reconcile pass. In this order, the checkpoint records each lease before its pod gets the address,
/// and each change before EC2 is asked for it. No pod starts before it is in the maps.
const STAGES: [Stage; 14] = [
    Stage::ListVeths,
    Stage::FindVeths,
    Stage::ReconcileLinks,
    Stage::Allocate,
    Stage::SyncPolicy,
    Stage::AddPlainPods,
    Stage::PlanPool,
    Stage::SyncMaps,
    Stage::WritePolicyAgentCheckpoint,
    Stage::Reply,
    Stage::WriteAwsCheckpoint,
    Stage::StartBackgroundWork,
    Stage::ReconcileCniConfig,
    Stage::Report,
];

impl Core {
    /// If the last effect is [`Effect::Run`], the next event must be that operation's [`Event::Done`].
    pub fn step(&mut self, event: Event, now: Time) -> Vec<Effect> {
        self.now = now;
        self.handle(event);
        while !matches!(self.effects.last(), Some(Effect::Run(_)))
            && let Some(stage) = self.pass.stages.pop_front()
        {
            self.run_stage(stage);
        }
        std::mem::take(&mut self.effects)
    }

    /// Returns when the core needs an [`Event::Tick`] if no other event comes.
    pub fn next_tick(&self) -> Time {
        let others = self.repairs.next_due(self.now).into_iter().chain(self.next_policy_sync());
        others.fold(self.pass.next_pass, Time::min)
    }

    fn handle(&mut self, event: Event) {
        if self.needs_pass(&event) {
            self.pass.next_pass = self.now;
        }
        match event {
            Event::Tick => self.tick(),
            Event::Done(outcome) => self.handle_outcome(outcome),
            Event::Request(id, request) => self.handle_request(id, request),
            Event::RequestCancelled(id) => {
                self.queries.retain(|query| query.request != id);
                self.cancel_add(id);
            }
            Event::Cluster(event) => self.cluster.has_changed |= self.cluster.store.apply(event),
            Event::Settings(live_settings) => {
                self.cluster.live_settings = live_settings;
                self.cluster.has_changed = true;
            }
            Event::Host(event) => self.on_host_event(event),
            Event::Devices(devices) => self.on_devices_changed(devices),
            Event::GpuIdentities(identities) => {
                self.topology.gpu_identities = identities;
                self.update_topology();
            }
            Event::DeviceCounters(counters) => self.faults.record_counters(&counters, self.now),
            Event::AllocationsListed(result) => {
                self.allocations.finish_list(result, self.now);
                self.update_topology();
            }
            Event::PrefixListRead(list, result) => {
                self.prefix_lists.finish_read(&list, result, self.settings.prefix_list_refresh, self.now);
                self.update_ranges();
            }
            Event::Ec2(request, result) => self.on_ec2_result(request, result),
            Event::Imds(snapshot) => self.on_imds_snapshot(snapshot),
            Event::ImdsEni(eni, view) => self.ipam.compare_with_imds(&eni, view),
            Event::SubnetCidr(subnet, cidr) => self.ipam.set_subnet_cidr(subnet, cidr),
            Event::PodRegistered(id, result) => self.on_pod_registered(id, result),
            Event::Flushed(addresses, result) => self.on_flushed(&addresses, result),
            Event::Swept(result) => {
                if let Some(usage) = self.health.record(HealthCheck::Sweep, result) {
                    self.host.nat_usage = usage;
                }
            }
            Event::AwsNodeCleanedUp(result) => self.on_aws_node_cleaned_up(result),
            Event::Checked(check, result) => {
                if check == HealthCheck::ResourceController && result.is_err() {
                    self.observe(Observation::ControllerError);
                }
                self.health.record(check, result);
            }
        }
    }

    /// The cost of a pass grows with the number of pods, so a read-only request starts no pass.
    fn needs_pass(&self, event: &Event) -> bool {
        match event {
            Event::Tick | Event::Done(_) | Event::DeviceCounters(_) => false,
            Event::Request(_, request) => {
                matches!(request, Request::Add { .. } | Request::Del { .. } | Request::Collect)
            }
            Event::Host(event) => self.needs_reconciling(event),
            // A large cluster's pods change all the time. Unless an ADD waits, only network policy needs to know.
            Event::Cluster(event) if event.is_for_policy() => self.endpoints.pending_adds().next().is_some(),
            Event::Cluster(event) => !event.is_for_services(),
            _ => true,
        }
    }

    fn handle_request(&mut self, id: RequestId, request: Request) {
        let response = match request {
            Request::Add { owner, veth, cards, interfaces, uid } => {
                return self.begin_add(id, owner, veth, cards, interfaces.unwrap_or(1), uid);
            }
            Request::Del { owner } => return self.del(id, &owner),
            Request::Collect => {
                self.pass.needs_veth_list = true;
                return self.pass.removals.push(id);
            }
            Request::Annotations { pod, uid } => return self.add_query(id, pod, uid, Question::Annotations),
            Request::Branch { pod, uid, annotation } => {
                return self.add_query(id, pod, uid, Question::Branch { annotation });
            }
            Request::Status if self.is_pass_due() => return self.pass.status_requests.push(id),
            Request::Status => return self.emit(Effect::ReplyWithStatus(id)),
            Request::EfaHolders => return self.emit(Effect::ReplyWithEfaHolders(id, self.efa_holders())),
            Request::Examine => return self.emit(Effect::RunDoctor(id)),
            Request::Service { query } => self
                .look_up_service(&query)
                .map_or_else(Response::Refused, |found| Response::of_document(&found)),
            Request::Rewire { owner } => {
                self.begin_rewiring(&owner.sandbox());
                Response::Done
            }
            Request::Nics { cards, pod } => {
                self.cards_for_nics(&pod, &cards).map_or_else(Response::Refused, Response::Nics)
            }
            Request::Check { owner } => match self.ipam.address_of(&owner.sandbox()) {
                Some(key) => Response::Addresses(self.addresses_at(key)),
                None => Response::Done,
            },
            Request::Ready => self.why_adds_would_fail().map_or(Response::Done, Response::Refused),
            Request::Serving => self.why_not_serving().map_or(Response::Done, Response::Refused),
            Request::Live => {
                self.health.failure(HealthCheck::Tasks).cloned().map_or(Response::Done, Response::Refused)
            }
        };
        self.reply(id, response);
    }

    fn is_pass_due(&self) -> bool {
        self.now >= self.pass.next_pass
    }

    fn tick(&mut self) {
        self.apply_cluster_changes();
        if let Some(update) = self.cluster.store.take_service_update(&self.settings) {
            self.emit(Effect::UpdateServices(update));
        }
        self.answer_queries();
        let drifted_veths = self.take_due_drift();
        if self.is_pass_due() {
            self.begin_pass();
        } else if self.next_policy_sync().is_some_and(|due| self.now >= due) {
            self.sync_policy_without_pass();
        }
        if !drifted_veths.is_empty() {
            self.run(Operation::NameLinks(drifted_veths));
        }
    }

    /// While the programs do no work for network policy, the next update may turn that on, which affects every veth
    /// and so needs a whole pass.
    fn sync_policy_without_pass(&mut self) {
        if self.policy.compiler.is_on() && self.health.failure(HealthCheck::Policy).is_none() {
            self.pass.stages = [Stage::SyncPolicy].into();
        } else {
            self.begin_pass();
        }
    }

    fn begin_pass(&mut self) {
        self.pass.stages = STAGES.into();
        self.pass.has_granted = false;
        self.pass.deferred.clear();
        if self.now >= self.pass.next_resync {
            self.pass.next_resync = self.now + RESYNC_INTERVAL;
            self.pass.needs_veth_list = true;
            self.host.reconciled_for = None;
            self.progress.has_cni_config = false;
            self.retry_aws_node_cleanup();
            self.policy.has_replaced_aws_filters &=
                self.health.failure(HealthCheck::PolicyAgentFilters).is_none();
            self.resync_pool();
        }
    }

    /// A stage may end by asking for an operation. [`Self::handle_outcome`] takes its result before the next stage runs.
    fn run_stage(&mut self, stage: Stage) {
        let is_saved = self.health.failure(HealthCheck::Checkpoint).is_none();
        match stage {
            Stage::ListVeths => self.list_veths(),
            Stage::FindVeths => self.find_veths(),
            Stage::ReconcileLinks => self.begin_link_reconciliation(),
            Stage::Allocate => self.allocate(),
            Stage::SyncPolicy => self.sync_policy(),
            Stage::AddPlainPods => self.add_plain_pods(),
            // No link is set up until the exclusions are known, so ipam would take every ENI for dead and replace it.
            Stage::PlanPool if self.ipam.knows_its_enis() && !self.prefix_lists.knows_exclusions() => {}
            Stage::PlanPool => {
                self.announce_demand();
                self.pass.planned_calls = self.ipam.plan(self.now);
                self.run(Operation::SaveCheckpoint);
            }
            // Before the links are known, every pod would be written to the maps as having no ENI.
            Stage::SyncMaps if is_saved && !self.host.links.is_empty() => self.run(Operation::SyncMaps),
            Stage::WritePolicyAgentCheckpoint if is_saved && self.policy_agent_reads_checkpoint() => {
                self.run(Operation::WriteAwsCheckpoint);
            }
            Stage::SyncMaps | Stage::WritePolicyAgentCheckpoint => {}
            Stage::Reply => {
                for (id, key) in self.endpoints.being_programmed() {
                    self.on_programmed(id, key);
                }
                for id in std::mem::take(&mut self.pass.removals) {
                    self.reply(id, Response::Done);
                }
                self.start_ec2_calls();
                self.refuse_adds_that_cannot_be_served();
            }
            Stage::WriteAwsCheckpoint => self.write_aws_checkpoint(),
            Stage::StartBackgroundWork => {
                self.start_aws_node_cleanup();
                self.replace_aws_filters();
                self.publish_cni_node();
                self.start_flush();
                self.list_allocations();
                self.effects
                    .extend(self.prefix_lists.begin_reads(self.now).into_iter().map(Effect::ReadPrefixList));
            }
            Stage::ReconcileCniConfig => self.reconcile_cni_config(),
            Stage::Report => {
                self.observe_start();
                self.check_for_faults();
                self.publish_node_status();
                self.log_new_problems();
                for id in std::mem::take(&mut self.pass.status_requests) {
                    self.emit(Effect::ReplyWithStatus(id));
                }
                self.schedule_next_pass();
            }
        }
    }

    fn handle_outcome(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::LinksNamed(links) => self.repair_veths(links),
            Outcome::LinksListed(links) => self.on_links_listed(links),
            Outcome::PreviousPoolFlushed(result) => self.on_previous_pool_flushed(result),
            Outcome::VethsFound(veths) => self.on_veths_found(veths),
            Outcome::HostInspected(report) => self.on_host_inspected(report),
            Outcome::LinksReconciled(report) => self.on_links_reconciled(report),
            Outcome::CheckpointSaved(result) => {
                self.health.record(HealthCheck::Checkpoint, result);
            }
            Outcome::PolicyUpdated(result) => self.on_policy_updated(result),
            Outcome::PodsAdded(keys) => self.on_plain_pods_added(&keys),
            Outcome::MapsSynced(result) => {
                if let Some(faults) = self.health.record(HealthCheck::Maps, result) {
                    self.host.branch_faults = faults;
                }
            }
            Outcome::AwsCheckpointWritten(result) => self.on_aws_checkpoint_written(result),
            Outcome::SourceCheckMoved(id, result) => self.finish_add(id, result),
            Outcome::CniConfigReconciled(result) => self.on_cni_config_reconciled(result),
        }
    }

    fn schedule_next_pass(&mut self) {
        if !self.progress.has_listed_veths {
            self.pass.next_pass = self.now + FIRST_LIST_RETRY_INTERVAL;
            return;
        }
        let awaits_gateway = self
            .endpoints
            .pending_adds()
            .any(|(endpoint, add)| add.step == AddStep::Allocate && endpoint.owner.branch.is_some());
        self.pass.next_pass = self.ipam.next_wake(self.now);
        if !self.endpoints.being_programmed().is_empty() {
            self.pass.next_pass = self.pass.next_pass.min(self.now + POLICY_POLL_INTERVAL);
        }
        if self.pass.awaits_kubelet {
            self.pass.next_pass = self.pass.next_pass.min(self.now + MIN_LIST_INTERVAL);
        }
        if awaits_gateway || self.host.awaits_rename {
            self.pass.next_pass = self.pass.next_pass.min(self.now + LINK_POLL_INTERVAL);
        }
    }
}
