//! The core's state. The other modules each add the methods for one job.

use std::collections::{BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};

use eniac_ipam::{Instance, Ipam, Record};
use eniac_model::cluster::{CniNodeFeatures, Kind, NodeStatus};
use eniac_model::datapath::{NatUsage, PreviousPolicy, PreviousRanges};
use eniac_model::hardware::Devices;
use eniac_model::metrics::Observation;
use eniac_model::protocol::{Addresses, Response};
use eniac_model::settings::{LiveSettings, NodeSettings};
use eniac_model::veth::VethOwner;
use eniac_model::{Identity, ImdsSnapshot, Limits, Problem, Time, ec2, is_ipv6_egress};

use crate::allocations::AllocationTracker;
use crate::availability::AvailabilityTracker;
use crate::cluster::{ClusterStore, EffectiveSettings};
use crate::demands::PoolDemands;
use crate::effect::{Effect, Operation};
use crate::endpoint::{Endpoint, EndpointState, Endpoints};
use crate::event::RequestId;
use crate::faults::FaultTracker;
use crate::health::Health;
use crate::host::Host;
use crate::policy::{Compiler, MAX_RULE_ENTRIES};
use crate::prefix_lists::PrefixLists;
use crate::repair_queue::RepairQueue;
use crate::topology::Topology;

/// What the daemon has found out before the core starts.
pub struct Startup {
    pub settings: NodeSettings,
    pub live_settings: LiveSettings,
    pub cluster: ClusterStore,
    pub identity: Identity,
    pub imds: ImdsSnapshot,
    pub limits: Limits,
    /// ipam's record from the checkpoint.
    pub record: Record,
    /// The pool as the maps show it, if the checkpoint is lost. Each IPv6 entry is the first address of a /80 prefix.
    pub previous_pool: Vec<IpAddr>,
    pub has_ipv6: bool,
    pub nat_usage: NatUsage,
    pub previous_policy: PreviousPolicy,
    pub previous_ranges: PreviousRanges,
    pub devices: Devices,
    /// The seed of the random jitter.
    pub seed: u64,
}

/// All of the agent's state. A *step* is one call of [`Core::step`], which handles one event.
pub struct Core {
    pub(crate) settings: NodeSettings,
    pub(crate) identity: Identity,
    pub(crate) cluster: ClusterState,
    pub(crate) ipam: Ipam,
    pub(crate) endpoints: Endpoints,
    /// The plugin's questions that wait for a Pod object or for the resource controller.
    pub(crate) queries: Vec<PodQuery>,
    pub(crate) imds: ImdsState,
    pub(crate) host: Host,
    pub(crate) topology: Topology,
    pub(crate) allocations: AllocationTracker,
    pub(crate) faults: FaultTracker,
    pub(crate) prefix_lists: PrefixLists,
    pub(crate) policy: NetworkPolicy,
    pub(crate) repairs: RepairQueue,
    pub(crate) health: Health,
    pub(crate) availability: AvailabilityTracker,
    pub(crate) progress: Progress,
    pub(crate) pass: Pass,
    /// The time of the current step.
    pub(crate) now: Time,
    /// The effects of the current step.
    pub(crate) effects: Vec<Effect>,
}

pub(crate) struct ClusterState {
    pub store: ClusterStore,
    pub live_settings: LiveSettings,
    /// The result of combining `live_settings` with the objects in `store`.
    pub effective: EffectiveSettings,
    /// Whether `effective` must be computed again.
    pub has_changed: bool,
    /// What was last published in the CNINode object, which the resource controller reads.
    pub cni_node: Option<CniNodeFeatures>,
    /// What was last published in the Node object.
    pub node_status: NodeStatus,
}

pub(crate) struct ImdsState {
    pub snapshot: ImdsSnapshot,
    /// The position of the secondary ENI that is next to be compared with IMDS.
    pub next_eni: usize,
}

/// A question that the plugin has asked about a pod before it creates the pod's veth.
pub(crate) struct PodQuery {
    pub request: RequestId,
    pub pod: String,
    pub uid: Option<String>,
    pub since: Time,
    pub question: Question,
}

pub(crate) enum Question {
    /// What are the pod's annotations? Multus and CRI-O do not pass them to the plugin.
    Annotations,
    /// Is the pod to have a branch ENI? `annotation` is the resource controller's `pod-eni` annotation, as the runtime
    /// passed it.
    Branch { annotation: Option<String> },
}

/// The progress of the jobs that span several reconcile passes.
pub(crate) struct Progress {
    /// Whether the CNI config has been checked since the last resync.
    pub has_cni_config: bool,
    pub has_listed_veths: bool,
    pub has_started: bool,
    pub is_flushing: bool,
    pub aws_node_cleanup: CleanupState,
    /// See [`Startup::previous_pool`]. The list is emptied once its unused addresses are being flushed.
    pub previous_pool: Vec<IpAddr>,
    /// The problems that have been logged and are not solved yet.
    pub logged_problems: Vec<Problem>,
}

/// The removal of aws-node's rules after a take-over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CleanupState {
    Due,
    Running,
    /// The cleanup is repeated after the next resync.
    Unfinished,
    Done,
}

/// The schedule of the reconcile passes, and the state of the running pass.
#[derive(Default)]
pub(crate) struct Pass {
    /// The stages that are still to run. This is empty between passes.
    pub stages: VecDeque<Stage>,
    pub next_pass: Time,
    pub next_resync: Time,
    /// Whether the next pass must compare the leases with the veths.
    pub needs_veth_list: bool,
    /// Whether any ADD has got its address in this pass.
    pub has_granted: bool,
    /// The ADDs that have got no address in this pass.
    pub demand: PoolDemands,
    /// The ADDs that wait for their Namespace, for kubelet or for a better card, although an address may be free.
    pub deferred: BTreeSet<RequestId>,
    /// Whether an ADD was waiting for kubelet when this pass allocated addresses. Its timeout may have ended since.
    pub awaits_kubelet: bool,
    /// The EC2 calls that are made once the checkpoint has been written.
    pub planned_calls: Vec<ec2::Request>,
    /// The CNI DEL and GC requests that are answered once their pods have been removed from the maps.
    pub removals: Vec<RequestId>,
    /// The requests for the status that came while a pass was due. They are answered at its end, so that a status
    /// shows nothing that the checkpoint and the maps still lack.
    pub status_requests: Vec<RequestId>,
}

/// `step.rs` gives the order of the stages, and what each does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Stage {
    ListVeths,
    FindVeths,
    ReconcileLinks,
    Allocate,
    SyncPolicy,
    AddPlainPods,
    PlanPool,
    SyncMaps,
    WritePolicyAgentCheckpoint,
    Reply,
    WriteAwsCheckpoint,
    StartBackgroundWork,
    ReconcileCniConfig,
    Report,
}

pub(crate) struct NetworkPolicy {
    pub compiler: Compiler,
    /// The earliest time for the next compilation outside a reconcile pass.
    pub not_before: Time,
    /// The kinds that the daemon has been asked to watch on demand.
    pub watched: BTreeSet<Kind>,
    /// Whether the filters of AWS's network policy agent have been removed, or are being removed.
    pub has_replaced_aws_filters: bool,
}

impl NetworkPolicy {
    pub fn new(settings: &NodeSettings, previous: PreviousPolicy) -> Self {
        Self {
            compiler: Compiler::new(previous, settings.has_api_server(), MAX_RULE_ENTRIES),
            not_before: Time::default(),
            watched: BTreeSet::new(),
            has_replaced_aws_filters: false,
        }
    }
}

impl Core {
    pub fn new(startup: Startup, now: Time) -> Self {
        let Startup { settings, live_settings, cluster: store, identity, .. } = startup;
        let effective = store.effective_settings(&settings, &live_settings);
        let instance = Instance { id: identity.instance_id.clone(), zone: identity.zone.clone() };
        let ipam =
            Ipam::new(instance, startup.limits, effective.pool.clone(), startup.record, startup.seed, now);
        let mut endpoints = Endpoints::default();
        for (address, lease) in ipam.leases() {
            let owner = VethOwner::of_lease(*address, lease);
            endpoints.insert(Endpoint {
                owner,
                veth: lease.veth.clone(),
                link: None,
                state: EndpointState::Running,
            });
        }
        Self {
            availability: AvailabilityTracker::new(settings.add_timeout),
            policy: NetworkPolicy::new(&settings, startup.previous_policy),
            settings,
            identity,
            cluster: ClusterState {
                store,
                live_settings,
                effective,
                has_changed: true,
                cni_node: None,
                node_status: NodeStatus::default(),
            },
            ipam,
            endpoints,
            queries: Vec::new(),
            imds: ImdsState { snapshot: startup.imds, next_eni: 0 },
            host: Host { has_ipv6: startup.has_ipv6, nat_usage: startup.nat_usage, ..Host::default() },
            topology: Topology { devices: startup.devices, ..Topology::default() },
            allocations: AllocationTracker::default(),
            faults: FaultTracker::default(),
            prefix_lists: PrefixLists::new(startup.previous_ranges, startup.seed),
            repairs: RepairQueue::default(),
            health: Health::default(),
            progress: Progress {
                has_cni_config: false,
                has_listed_veths: false,
                has_started: false,
                is_flushing: false,
                aws_node_cleanup: CleanupState::Due,
                previous_pool: startup.previous_pool,
                logged_problems: Vec::new(),
            },
            pass: Pass::default(),
            now,
            effects: Vec::new(),
        }
    }

    pub fn ipam(&self) -> &Ipam {
        &self.ipam
    }

    pub fn endpoints(&self) -> &Endpoints {
        &self.endpoints
    }

    pub fn cluster(&self) -> &ClusterStore {
        &self.cluster.store
    }

    pub fn effective_settings(&self) -> &EffectiveSettings {
        &self.cluster.effective
    }

    pub(crate) fn emit(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    /// Asks the daemon to run an operation. The current step must emit no effect after this call.
    pub(crate) fn run(&mut self, operation: Operation) {
        self.emit(Effect::Run(operation));
    }

    pub(crate) fn reply(&mut self, request: RequestId, response: Response) {
        self.emit(Effect::Reply(request, response));
    }

    pub(crate) fn observe(&mut self, observation: Observation) {
        self.emit(Effect::Observe(observation));
    }

    /// Returns the addresses of the pod whose lease has the key `key`. Every lease has an IPv4 key, even that of a pod
    /// with IPv6 alone.
    pub(crate) fn addresses_at(&self, key: Ipv4Addr) -> Addresses {
        let lease = self.ipam.leases().get(&key);
        let Some((lease, ipv6)) = lease.and_then(|lease| Some((lease, lease.ipv6?))) else {
            return Addresses { listed: vec![key.into()], egress: None };
        };
        if is_ipv6_egress(ipv6) {
            Addresses { listed: vec![key.into()], egress: Some(ipv6.into()) }
        } else if lease.main_address(key).is_ipv6() {
            let has_ipv4_egress = self.settings.stack.egress || self.settings.stack.families.has_ipv4();
            Addresses { listed: vec![ipv6.into()], egress: has_ipv4_egress.then_some(key.into()) }
        } else {
            Addresses { listed: vec![key.into(), ipv6.into()], egress: None }
        }
    }

    /// Returns the address by which Kubernetes and the network policy agent know the pod whose lease has the key `key`.
    pub(crate) fn main_address_at(&self, key: Ipv4Addr) -> IpAddr {
        self.addresses_at(key).listed.first().copied().unwrap_or(key.into())
    }
}
