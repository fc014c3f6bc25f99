//! The event loop. It passes each message to the core, and carries out the effects that the core returns.
//!
//! The loop itself does only short work on the node. Anything slow runs beside it and reports back through the inbox.

use std::collections::{BTreeMap, HashMap};

use eniac_aws_node::LeaseWriter;
use eniac_config::Settings;
use eniac_core::{Core, Effect, Event, HealthCheck, Operation, Outcome, RequestId};
use eniac_datapath::Datapath;
use eniac_metrics::Metrics;
use eniac_model::cluster::{ClusterEvent, Object};
use eniac_model::protocol::{Request, Response};
use eniac_model::status::{EfaHolders, Status};
use eniac_model::{EniId, Problem};
use tokio::sync::{mpsc, oneshot};

use crate::checkpoint::Checkpoint;
use crate::clock::Clock;
use crate::cloud::Cloud;
use crate::cluster::ClusterWriters;
use crate::doctor::DoctorContext;
use crate::inbox::{Inbox, Message};
use crate::install::ConfigFile;
use crate::records::RecordTasks;
use crate::registration::Registrar;
use crate::{aws_node_servers, liveness};

/// The most messages that are taken from the inbox between two reconcile passes.
const MAX_BATCH: usize = 256;

pub struct EventLoop {
    pub core: Core,
    pub clock: Clock,
    pub settings: Settings,
    pub inbox: Inbox,
    /// The clients that are waiting for a reply.
    pub clients: HashMap<RequestId, oneshot::Sender<Response>>,
    /// The notices from the agent's start.
    pub notices: Vec<Problem>,
    pub metrics: Metrics,
    pub node: NodeState,
    pub tasks: Tasks,
}

/// The state on the node that the core's operations read and write.
pub struct NodeState {
    pub datapath: Datapath,
    pub checkpoint: Checkpoint,
    /// Keeps aws-node's checkpoints current, for a hand-back.
    pub aws_checkpoint: LeaseWriter,
    pub cni_config: ConfigFile,
}

/// The handles by which background work is started.
pub struct Tasks {
    pub cloud: Cloud,
    pub records: RecordTasks,
    pub registrar: Registrar,
    pub cluster: ClusterWriters,
}

impl EventLoop {
    /// Runs the loop, and never returns. `early` are the messages that arrived while the agent was starting.
    pub async fn run(mut self, early: Vec<Message>, mut messages: mpsc::UnboundedReceiver<Message>) {
        // A `Tick` lets the core run a reconcile pass. The first pass compares the checkpoint with the kernel, before
        // any request is looked at.
        self.step(Event::Tick).await;
        let mut batch = early;
        let mut has_dead_task = false;
        loop {
            if !has_dead_task && let Some(problem) = liveness::problem() {
                has_dead_task = true;
                self.step(Event::Checked(HealthCheck::Tasks, Err(problem))).await;
            }
            for message in batch.drain(..) {
                self.handle(message).await;
            }
            self.step(Event::Tick).await;
            let timeout = self.core.next_tick().since(self.clock.now());
            let _ = tokio::time::timeout(timeout, messages.recv_many(&mut batch, MAX_BATCH)).await;
        }
    }

    async fn handle(&mut self, message: Message) {
        match message {
            Message::Request(id, request, client) => {
                // The plugin asks about a branch in every ADD, before it asks for an address.
                if let (Request::Branch { .. }, Some(folder)) = (&request, &self.tasks.cluster.folder) {
                    folder.send_new_namespaces();
                }
                self.clients.insert(id, client);
                self.step(Event::Request(id, request)).await;
            }
            Message::Event(event) => {
                if let Event::RequestCancelled(id) = &event {
                    self.clients.remove(id);
                }
                self.step(event).await;
            }
            Message::Cluster(events) => {
                for event in events {
                    if let ClusterEvent::Applied(Object::Node(node)) = &event {
                        let live = self
                            .settings
                            .live(&node.annotations, Some(&self.core.effective_settings().cards));
                        self.step(Event::Settings(live)).await;
                    }
                    self.step(Event::Cluster(event)).await;
                }
            }
            Message::Scrape(client) => {
                let _ = client.send(self.status());
            }
            Message::Introspect(page, client) => {
                let _ = client.send(aws_node_servers::view(&self.core, &self.settings.node).page(page));
            }
        }
    }

    /// Passes `event` to the core, and then the outcome of each operation that the core asks for.
    async fn step(&mut self, event: Event) {
        let mut next = Some(event);
        while let Some(event) = next.take() {
            for effect in self.core.step(event, self.clock.now()) {
                next = self.carry_out(effect).await.map(Event::Done);
            }
        }
    }

    /// Returns an outcome only for an operation, which is short work that is done at once.
    async fn carry_out(&mut self, effect: Effect) -> Option<Outcome> {
        let Tasks { cloud, records, registrar, cluster } = &mut self.tasks;
        match effect {
            Effect::Run(operation) => return Some(self.run_operation(operation).await),
            Effect::Reply(id, response) => self.reply(id, response),
            Effect::ReplyWithStatus(id) => self.reply(id, Response::of_document(&self.status())),
            Effect::ReplyWithEfaHolders(id, pods_by_device) => {
                let sysfs = self.settings.flags.cards.sysfs.clone();
                self.reply(id, Response::of_document(&EfaHolders { pods_by_device, sysfs }));
            }
            Effect::RunDoctor(id) => {
                let client = self.clients.remove(&id)?;
                let context = DoctorContext::of_agent(&self.core, &self.settings);
                tokio::spawn(async move { client.send(Response::of_document(&context.examine().await)) });
            }
            Effect::RepairVeth(repair) => {
                if let Err(error) = self.node.datapath.repair_veth(&repair).await {
                    tracing::warn!(veth = repair.veth, "{error}");
                }
            }
            Effect::CallEc2(request) => cloud.call_ec2(request),
            Effect::ReadPrefixList(list) => cloud.read_prefix_list(list),
            Effect::ListAllocations => {
                let (socket, inbox) =
                    (self.settings.flags.cards.pod_resources_socket.clone(), self.inbox.clone());
                tokio::spawn(async move {
                    inbox.event(Event::AllocationsListed(eniac_kubelet::list_allocations(&socket).await));
                });
            }
            Effect::ReadImds => cloud.read_imds(),
            Effect::ReadImdsEnis(enis) => cloud.read_imds_enis(enis),
            Effect::FindSubnetCidr(subnet, eni) => cloud.find_subnet_cidr(subnet, eni),
            Effect::RegisterPod(registration) => registrar.register(registration),
            Effect::UnregisterPod { pod, address } => registrar.unregister(pod, address),
            Effect::Flush { ipv4, ipv6 } => records.flush(ipv4, ipv6),
            Effect::CleanUpAwsNode(scope) => {
                let inbox = self.inbox.clone();
                tokio::spawn(async move {
                    let result = eniac_aws_node::remove_rules(scope).await;
                    inbox.event(Event::AwsNodeCleanedUp(result.map_err(Problem::from)));
                });
            }
            Effect::RemovePolicyAgentFilters(veths) => {
                let report = self.inbox.reporter(HealthCheck::PolicyAgentFilters);
                tokio::task::spawn_blocking(move || {
                    let removed = eniac_aws_node::remove_policy_filters(&veths);
                    if let Ok(count @ 1..) = removed {
                        tracing::info!(
                            "took network policy over from AWS's agent, and removed {count} of its filters"
                        );
                    }
                    report(removed.map(drop).map_err(Problem::from));
                });
            }
            Effect::WatchOnDemand(kinds) => cluster.watch_on_demand(kinds),
            Effect::UpdateServices(update) => self.node.datapath.update_services(update),
            Effect::ReportPolicy(policy) => cluster.report_policy(policy),
            Effect::SaveCluster(objects) => cluster.save(objects),
            Effect::PublishNodeStatus(status) => cluster.publish_node_status(status),
            Effect::CreatePodEvent(event) => cluster.create_pod_event(event),
            Effect::PublishCniNode(features) => cluster.publish_cni_node(features),
            Effect::Observe(observation) => self.metrics.observe(observation),
        }
        None
    }

    async fn run_operation(&mut self, operation: Operation) -> Outcome {
        let NodeState { datapath, checkpoint, aws_checkpoint, cni_config } = &mut self.node;
        let core = &self.core;
        match operation {
            Operation::NameLinks(links) => {
                let named = links
                    .into_iter()
                    .filter_map(|(index, part)| Some((datapath.link_name(index)?, index, part)));
                Outcome::LinksNamed(named.collect())
            }
            Operation::ListLinks { expected } => {
                Outcome::LinksListed(datapath.list_links(&expected).await.map_err(Problem::from))
            }
            Operation::FlushPreviousPool(pool) => {
                let flushed =
                    tokio::task::block_in_place(|| datapath.nat().flush(|address| pool.is_unused(address)));
                Outcome::PreviousPoolFlushed(flushed.map_err(Problem::from))
            }
            Operation::FindVeths(veths) => {
                let mut found = BTreeMap::new();
                for (request, name) in veths {
                    found.insert(request, datapath.find_link(&name).await.map_err(Problem::from));
                }
                Outcome::VethsFound(found)
            }
            Operation::InspectHost => {
                Outcome::HostInspected(datapath.inspect_host().await.map_err(Problem::from))
            }
            Operation::ReconcileLinks => Outcome::LinksReconciled(
                datapath.reconcile(&core.desired_state()).await.map_err(Problem::from),
            ),
            Operation::SaveCheckpoint => {
                Outcome::CheckpointSaved(checkpoint.save(core.ipam().record(), self.clock.now()))
            }
            Operation::UpdatePolicy(update) => Outcome::PolicyUpdated(
                datapath.update_policy(&update, || core.desired_state()).await.map_err(Problem::from),
            ),
            Operation::AddPods(mut keys) => {
                // A write that fails here is repeated by `SyncMaps`, which reports the error.
                keys.retain(|key| {
                    core.desired_pod(*key).is_some_and(|pod| datapath.add_pod(&pod).unwrap_or(false))
                });
                Outcome::PodsAdded(keys)
            }
            Operation::SyncMaps => {
                Outcome::MapsSynced(datapath.sync_maps(&core.desired_state()).map_err(Problem::from))
            }
            Operation::WriteAwsCheckpoint => {
                let card_of = |eni: &EniId| {
                    Some(core.ipam().enis().find(|attached| attached.eni.id == *eni)?.slot().card)
                };
                Outcome::AwsCheckpointWritten(aws_checkpoint.write(core.ipam().leases(), card_of))
            }
            Operation::MoveSourceCheck { request, veth, link } => Outcome::SourceCheckMoved(
                request,
                datapath.move_source_check_to_front(&veth, link).map_err(Problem::from),
            ),
            Operation::ReconcileCniConfig { create } => {
                Outcome::CniConfigReconciled(cni_config.reconcile(&self.settings, create))
            }
        }
    }

    /// A client that has gone needs no reply.
    fn reply(&mut self, id: RequestId, response: Response) {
        if let Some(client) = self.clients.remove(&id) {
            let _ = client.send(response);
        }
    }

    fn status(&self) -> Status {
        let stats = self.node.datapath.stats(self.core.ipam().limits().cards.keys().copied());
        let notices = self.notices.iter().cloned().chain(self.tasks.registrar.notice());
        self.core.status(stats, notices.collect())
    }
}
