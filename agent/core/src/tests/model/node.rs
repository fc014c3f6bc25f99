//! Drives the core as the daemon's event loop does, and sends it the plugin's requests.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use crate::{Core, Effect, Event, RequestId};
use eniac_ipam::Record;
use eniac_model::aws_node::CleanupReport;
use eniac_model::cluster::{self, Availability, ClusterEvent, Kind, Object, PodEvent};
use eniac_model::datapath::{PreviousPolicy, VethRepair};
use eniac_model::fault::{FaultCondition, Finding};
use eniac_model::hardware::Allocations;
use eniac_model::policy::{Namespace, PolicyKind};
use eniac_model::protocol::{Request, Response};
use eniac_model::settings::LiveSettings;
use eniac_model::team::{ENICONFIG_ANNOTATION, EniConfigChoice};
use eniac_model::veth::VethOwner;
use eniac_model::{PlacementPolicy, PoolConfig, Problem, Time, ec2};

use super::ec2::{Ec2, SUBNET};
use super::host::{Fault, Host, Veth};
use super::machine::{GPU_NODE_CARDS, Kubelet};
use super::startup::{NODE, imds_snapshot, startup};

const START: Time = Time(1_800_000_000_000);
const EC2_LATENCY: Duration = Duration::from_millis(300);
/// How long a flush or a write to the API server takes.
const TASK_LATENCY: Duration = Duration::from_millis(10);
/// Veths get their ifindexes above those of the ENIs' links.
const FIRST_VETH_INDEX: u32 = 100;

/// Work that the core has started, and that ends later.
enum Task {
    Ec2(ec2::Request),
    Flush(Vec<Ipv4Addr>),
    Register(RequestId),
    ListAllocations(Result<Allocations, Problem>),
}

/// The most recent use of one address by a sandbox.
struct Use {
    container_id: String,
    /// When the sandbox lost its veth. Losing the checkpoint clears this time, since the cooldown is lost too.
    ended: Option<Time>,
    is_flushed: bool,
}

pub struct Node {
    pub now: Time,
    pub core: Core,
    pub ec2: Ec2,
    pub host: Host,
    /// The veth of each ADD that has no reply yet.
    pub pending_adds: BTreeMap<RequestId, String>,
    pub refusals: Vec<Problem>,
    pub ec2_calls: Vec<ec2::Request>,
    pub repairs: Vec<VethRepair>,
    pub availability: Option<Availability>,
    /// What the watches report when the agent starts, in place of their lists.
    pub api_outage: Option<Problem>,
    pub kubelet: Kubelet,
    /// How long each operation on the host takes.
    pub operation_time: Duration,
    /// The findings behind each Node condition, as last published.
    pub conditions: BTreeMap<FaultCondition, Vec<Finding>>,
    pub pod_events: Vec<PodEvent>,
    settings: LiveSettings,
    cards: u16,
    replies: BTreeMap<RequestId, Response>,
    /// The requests that the agent has received and not answered.
    unanswered: BTreeSet<RequestId>,
    tasks: BTreeMap<(Time, u64), Task>,
    uses: BTreeMap<Ipv4Addr, Use>,
    /// A counter that numbers the requests and the tasks.
    serial: u64,
}

/// Returns the owner of a pod's veth. kubelet gives each `attempt` to start the pod a new container id.
pub fn sandbox(pod: u8, attempt: u8) -> VethOwner {
    VethOwner {
        container_id: format!("container-{pod}-{attempt}"),
        interface: "eth0".into(),
        pod: format!("default/pod{pod}"),
        ..VethOwner::default()
    }
}

/// Returns a Namespace, with the given value in the annotation that chooses an ENIConfig.
pub fn namespace(name: &str, eniconfig: Option<&str>) -> Object {
    let annotations = eniconfig.map(|name| (ENICONFIG_ANNOTATION.into(), name.into())).into_iter().collect();
    let eniconfig = EniConfigChoice::read(name, &annotations, &BTreeMap::new());
    Object::Namespace(Namespace { name: name.into(), labels: Default::default(), eniconfig })
}

/// All sandboxes of a pod have a veth of the same name.
fn veth_name(owner: &VethOwner) -> String {
    owner.pod.replace("default/", "eni-")
}

impl Node {
    /// Returns a node whose agent has had time to fill its pool.
    pub fn new(pool: PoolConfig) -> Self {
        Self::launch(LiveSettings { pool, ..LiveSettings::default() }, 1, Ec2::new())
    }

    /// Returns a node with four GPUs and eight cards, of which `efa_cards` have an EFA. It has the placement `gpu`, and
    /// stripes to all destinations.
    pub fn with_gpus(efa_cards: impl IntoIterator<Item = u16>, pool: PoolConfig) -> Self {
        let mut ec2 = Ec2::new();
        efa_cards.into_iter().for_each(|card| ec2.attach_efa(card));
        let mut settings = LiveSettings {
            pool: PoolConfig { placement: PlacementPolicy::Gpu, ..pool },
            ..LiveSettings::default()
        };
        settings.cards.stripe_cidrs.ranges = vec![Default::default()];
        Self::launch(settings, GPU_NODE_CARDS, ec2)
    }

    fn launch(settings: LiveSettings, cards: u16, ec2: Ec2) -> Self {
        let mut node = Self {
            now: START,
            core: Core::new(
                startup(&settings, cards, &ec2, Record::default(), PreviousPolicy::default()),
                START,
            ),
            ec2,
            host: Host::default(),
            pending_adds: BTreeMap::new(),
            refusals: Vec::new(),
            ec2_calls: Vec::new(),
            repairs: Vec::new(),
            availability: None,
            api_outage: None,
            kubelet: Kubelet::new(),
            operation_time: Duration::ZERO,
            conditions: BTreeMap::new(),
            pod_events: Vec::new(),
            settings,
            cards,
            replies: BTreeMap::new(),
            unanswered: BTreeSet::new(),
            tasks: BTreeMap::new(),
            uses: BTreeMap::new(),
            serial: 0,
        };
        node.restart();
        node.wait(10);
        node
    }

    /// Kills the agent and starts it again. A plugin that was waiting fails, and removes its veth.
    pub fn restart(&mut self) {
        for veth in std::mem::take(&mut self.pending_adds).into_values() {
            self.remove_veth(&veth);
        }
        self.unanswered.clear();
        // An EC2 call that was sent still takes effect.
        for task in std::mem::take(&mut self.tasks).into_values() {
            if let Task::Ec2(request) = task {
                let _ = self.ec2.call(&request);
            }
        }
        let mut startup = startup(
            &self.settings,
            self.cards,
            &self.ec2,
            self.host.checkpoint.clone(),
            self.host.policy.control,
        );
        if startup.record == Record::default() {
            startup.previous_pool = self.ec2.pod_addresses().into_iter().map(IpAddr::V4).collect();
        }
        let node = cluster::Node { name: NODE.into(), ..cluster::Node::default() };
        startup.cluster.apply(ClusterEvent::Applied(Object::Node(node)));
        // cluster.json has the Namespace `default` in any case.
        let remembered = [("default".into(), EniConfigChoice::None)].into();
        startup.cluster.apply(ClusterEvent::RememberedNamespaces(remembered));
        if self.api_outage.is_none() {
            startup.cluster.apply(ClusterEvent::Applied(namespace("default", None)));
        }
        for kind in PolicyKind::ALL.map(Kind::Policy).into_iter().chain([Kind::Pod, Kind::Namespace]) {
            startup.cluster.apply(ClusterEvent::Outage(kind, self.api_outage.clone()));
        }
        self.core = Core::new(startup, self.now);
        self.step(Event::Tick);
    }

    pub fn restart_without_checkpoint(&mut self) {
        self.host.checkpoint = Record::default();
        self.host.saved_leases.clear();
        self.uses.values_mut().for_each(|used| used.ended = None);
        self.restart();
    }

    pub fn wait(&mut self, seconds: u64) {
        self.wait_for(Duration::from_secs(seconds));
    }

    pub fn wait_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            let next_task = self.tasks.keys().next().map(|(due, _)| *due);
            let next_tick = self.core.next_tick().max(self.now + Duration::from_millis(1));
            let next = next_task.map_or(next_tick, |due| due.min(next_tick));
            self.now = next.min(end);
            if next > end {
                return;
            }
            while let Some(entry) = self.tasks.first_entry().filter(|entry| entry.key().0 <= next) {
                let task = entry.remove();
                self.finish(task);
            }
            self.step(Event::Tick);
        }
    }

    /// Starts an ADD as the plugin does. It replaces any veth of the pod, and asks for an address afterwards.
    pub fn begin_add(&mut self, owner: &VethOwner) {
        let veth = veth_name(owner);
        self.kill_plugin(owner);
        if self.host.veths.get(&veth).is_some_and(|old| old.owner.is_same_sandbox(owner)) {
            self.ask(Request::Rewire { owner: owner.clone() });
        }
        self.remove_veth(&veth);
        let id = self.new_request();
        let index = FIRST_VETH_INDEX + id.0 as u32;
        self.host.veths.insert(veth.clone(), Veth { owner: owner.clone(), index, address: None });
        self.pending_adds.insert(id, veth.clone());
        let cards = owner.lane_cards.clone();
        self.send(Event::Request(
            id,
            Request::Add { owner: owner.clone(), veth, cards, interfaces: None, uid: None },
        ));
    }

    /// Runs an ADD until it has its reply.
    pub fn add(&mut self, owner: &VethOwner) -> Result<Ipv4Addr, Problem> {
        let deadline = self.now + 2 * super::startup::ADD_TIMEOUT;
        self.begin_add(owner);
        while !self.pending_adds.is_empty() {
            assert!(self.now < deadline, "the ADD of {} got no reply", owner.pod);
            self.wait_for(TASK_LATENCY);
        }
        self.address_of(owner).ok_or_else(|| self.refusals.last().expect("the ADD was refused").clone())
    }

    pub fn address_of(&self, owner: &VethOwner) -> Option<Ipv4Addr> {
        self.host.veths.get(&veth_name(owner))?.address
    }

    /// Kills the plugin process that is adding a sandbox of this pod, if there is one. The sandbox's veth stays.
    pub fn kill_plugin(&mut self, owner: &VethOwner) {
        let veth = veth_name(owner);
        if let Some(id) = self.pending_adds.iter().find(|(_, name)| **name == veth).map(|(id, _)| *id) {
            self.pending_adds.remove(&id);
            self.unanswered.remove(&id);
            self.send(Event::RequestCancelled(id));
        }
    }

    pub fn del(&mut self, owner: &VethOwner) {
        self.destroy_sandbox(owner);
        assert_eq!(self.ask(Request::Del { owner: owner.clone() }), Response::Done);
    }

    /// Removes a sandbox's network namespace, and so its veth, without a DEL.
    pub fn destroy_sandbox(&mut self, owner: &VethOwner) {
        let veth = veth_name(owner);
        if self.host.veths.get(&veth).is_some_and(|veth| veth.owner.is_same_sandbox(owner)) {
            self.kill_plugin(owner);
            self.remove_veth(&veth);
        }
    }

    /// Sends a request that the agent must answer without waiting.
    pub fn ask(&mut self, request: Request) -> Response {
        let id = self.new_request();
        self.send(Event::Request(id, request));
        self.replies.remove(&id).expect("the request is answered at once")
    }

    pub fn poll_imds(&mut self) {
        self.send(Event::Imds(Ok(imds_snapshot(&self.ec2))));
    }

    /// Delivers a new or changed Kubernetes object.
    pub fn apply(&mut self, object: Object) {
        self.send(Event::Cluster(ClusterEvent::Applied(object)));
    }

    /// Sends a batch of one event.
    pub fn send(&mut self, event: Event) {
        self.step(event);
        self.step(Event::Tick);
    }

    fn new_request(&mut self) -> RequestId {
        self.serial += 1;
        self.unanswered.insert(RequestId(self.serial));
        RequestId(self.serial)
    }

    fn remove_veth(&mut self, name: &str) {
        let address = self.host.veths.remove(name).and_then(|veth| veth.address);
        // After a lost checkpoint, the agent cannot know of a pod that goes before its lease is saved again.
        let address = address.filter(|address| self.host.saved_leases.contains_key(address));
        if let Some(used) = address.and_then(|address| self.uses.get_mut(&address)) {
            used.ended = Some(self.now);
        }
    }

    fn step(&mut self, event: Event) {
        let mut next = Some(event);
        let mut results = Vec::new();
        while let Some(event) = next.take() {
            for effect in self.core.step(event, self.now) {
                assert!(next.is_none(), "an operation must be the last effect of its step");
                match effect {
                    Effect::Run(operation) => {
                        self.now = self.now + self.operation_time;
                        next = Some(Event::Done(self.host.run(operation, &self.core, &self.ec2)));
                    }
                    effect => results.extend(self.carry_out(effect)),
                }
            }
        }
        self.check_invariants();
        results.into_iter().for_each(|event| self.step(event));
    }

    /// Returns the effect's result, if the model produces the result without a delay.
    fn carry_out(&mut self, effect: Effect) -> Option<Event> {
        match effect {
            Effect::Reply(id, response) => self.on_reply(id, response),
            Effect::CallEc2(request) => {
                let is_saved = self.host.checkpoint == *self.core.ipam().record();
                // After a successful save, an ADD that is refused in the same pass may still change the record.
                let can_save = self.host.check(Fault::Checkpoint).is_ok();
                assert!(
                    is_saved || can_save || !request.action().mutates(),
                    "{request} is not in the checkpoint"
                );
                self.ec2_calls.push(request.clone());
                self.start(EC2_LATENCY, Task::Ec2(request));
            }
            Effect::Flush { ipv4, .. } => self.start(TASK_LATENCY, Task::Flush(ipv4)),
            Effect::RegisterPod(registration) => {
                self.start(TASK_LATENCY, Task::Register(registration.request))
            }
            Effect::RepairVeth(repair) => self.repairs.push(repair),
            Effect::PublishNodeStatus(status) => {
                (self.availability, self.conditions) = (status.availability, status.faults)
            }
            Effect::CreatePodEvent(event) => self.pod_events.push(event),
            Effect::ListAllocations => {
                let result = self.kubelet.failure.clone().map_or(Ok(self.kubelet.allocations.clone()), Err);
                self.start(self.kubelet.latency, Task::ListAllocations(result));
            }
            Effect::FindSubnetCidr(subnet, _) if self.core.ipam().subnet_cidr(&subnet).is_none() => {
                return Some(Event::SubnetCidr(subnet, SUBNET));
            }
            Effect::CleanUpAwsNode(_) => {
                return Some(Event::AwsNodeCleanedUp(Ok(CleanupReport { removed: 0, is_holding: false })));
            }
            _ => {}
        }
        None
    }

    fn start(&mut self, latency: Duration, task: Task) {
        self.serial += 1;
        self.tasks.insert((self.now + latency, self.serial), task);
    }

    fn finish(&mut self, task: Task) {
        let event = match task {
            Task::Ec2(request) => {
                let result = self.ec2.call(&request);
                Event::Ec2(request, result)
            }
            Task::ListAllocations(result) => Event::AllocationsListed(result),
            Task::Register(request) => Event::PodRegistered(request, Ok(())),
            Task::Flush(addresses) => {
                let result = self.host.check(Fault::Flush);
                for address in addresses.iter().filter(|_| result.is_ok()) {
                    assert!(!self.is_routed(*address), "{address} was flushed while a pod has it");
                    self.uses.entry(*address).and_modify(|used| used.is_flushed = true);
                }
                Event::Flushed(addresses, result)
            }
        };
        self.step(event);
    }

    fn on_reply(&mut self, id: RequestId, response: Response) {
        assert!(self.unanswered.remove(&id), "request {id} was answered twice, or after its client had gone");
        match (self.pending_adds.remove(&id), response) {
            (Some(veth), Response::Addresses(addresses)) => {
                let [IpAddr::V4(address)] = addresses.listed[..] else {
                    panic!("{addresses:?} is not one address")
                };
                self.check_grant(&veth, address);
                let veth = self.host.veths.get_mut(&veth).expect("a pending ADD has a veth");
                veth.address = Some(address);
                let container_id = veth.owner.container_id.clone();
                self.uses.insert(address, Use { container_id, ended: None, is_flushed: false });
            }
            (Some(veth), Response::Refused(problem)) => {
                self.remove_veth(&veth);
                self.refusals.push(problem);
            }
            (Some(_), response) => panic!("an ADD got {response:?}"),
            (None, response) => {
                self.replies.insert(id, response);
            }
        }
    }

    fn is_routed(&self, address: Ipv4Addr) -> bool {
        self.host.veths.values().any(|veth| veth.address == Some(address))
    }

    fn check_grant(&self, veth: &str, address: Ipv4Addr) {
        let owner = &self.host.veths[veth].owner;
        assert!(!self.is_routed(address), "{address} was granted while another pod has it");
        let saved = self.host.saved_leases.get(&address).map(|lease| &lease.sandbox);
        assert_eq!(saved, Some(&owner.sandbox()), "{address} was granted before the checkpoint had it");
        if let Some(used) = self.uses.get(&address).filter(|used| used.container_id != owner.container_id) {
            assert!(used.is_flushed, "{address} was granted with its last pod's connections");
            let has_cooled =
                used.ended.is_none_or(|ended| self.now.since(ended) >= self.settings.pool.cooldown);
            assert!(has_cooled, "{address} was granted during its cooldown");
        }
    }

    fn check_invariants(&self) {
        let in_ec2 = self.ec2.pod_addresses();
        for (name, veth) in &self.host.veths {
            let Some(address) = veth.address else { continue };
            assert_eq!(self.host.pods_map.get(&address), Some(name), "the running {name} is not in the maps");
            assert!(in_ec2.contains(&address), "EC2 has taken {address} from the running {name}");
        }
        let (ipam, endpoints) = (self.core.ipam(), self.core.endpoints());
        for lease in ipam.leases().values() {
            assert!(endpoints.get(&lease.sandbox).is_some(), "{lease:?} has no endpoint");
        }
        for (sandbox, endpoint) in endpoints.iter() {
            let has_lease = ipam.address_of(sandbox).is_some();
            assert!(has_lease || endpoint.pending_add().is_some(), "{endpoint:?} has no lease");
        }
    }
}
