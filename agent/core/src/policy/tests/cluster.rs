//! A cluster's objects, the watches that deliver them to one compiler, and what the policies say about a connection.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use eniac_model::Time;
use eniac_model::cluster::{ClusterEvent, Kind, Object};
use eniac_model::datapath::{PolicyAction, PreviousPolicy};
use eniac_model::policy::{
    Action, Identity, Labels, NAMESPACE_NAME_LABEL, Namespace, Peer, PeerSelector, PodSelector, Policy,
    PolicyDirection, PolicyKind, PolicyMode, PortSelector, Rule, Tier,
};

use super::maps::Maps;
use crate::policy::PolicyObjects;
use crate::policy::compiler::Compiler;
use crate::policy::peers::namespace_of;
use crate::policy::subject::LocalPod;

pub const NAMESPACES: [&str; 2] = ["default", "other"];

/// A new version of an object, or `None` if the object is deleted.
#[derive(Clone, Debug)]
pub enum Change {
    Policy((PolicyKind, String), Option<Policy>),
    Namespace(String, Labels),
    LocalPod(String, Option<Identity>),
    RemotePod(String, Option<Identity>),
    Node(String, Option<Identity>),
}

/// One direction of a connection between a local pod and a peer.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub direction: PolicyDirection,
    pub pod: IpAddr,
    pub peer: IpAddr,
    pub protocol: u8,
    pub port: u16,
}

#[derive(Default)]
pub struct Objects {
    policies: BTreeMap<(PolicyKind, String), Policy>,
    namespaces: BTreeMap<String, Labels>,
    pub local_pods: BTreeMap<String, Identity>,
    remote_pods: BTreeMap<String, Identity>,
    nodes: BTreeMap<String, Identity>,
}

pub struct Cluster {
    pub objects: Objects,
    pub compiler: Compiler,
    pub maps: Maps,
    received: PolicyObjects,
    /// The kinds whose watches have delivered their lists.
    watched: BTreeSet<Kind>,
    max_entries: usize,
    now: Time,
}

pub fn identity(labels: Labels, addresses: impl IntoIterator<Item = IpAddr>) -> Identity {
    Identity { labels, addresses: addresses.into_iter().collect(), ..Identity::default() }
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl Cluster {
    pub fn new(max_entries: usize) -> Self {
        let namespaces = NAMESPACES.map(|name| (name.into(), Labels::default())).into();
        Self {
            objects: Objects { namespaces, ..Objects::default() },
            compiler: Compiler::new(PreviousPolicy::default(), true, max_entries),
            maps: Maps::default(),
            received: PolicyObjects::default(),
            watched: BTreeSet::new(),
            max_entries,
            now: Time(0),
        }
    }

    /// Replaces the agent. The maps stay.
    pub fn restart(&mut self) {
        self.compiler = Compiler::new(self.maps.control, true, self.max_entries);
        self.received = PolicyObjects::default();
        self.watched.clear();
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.change(Change::Policy((policy.kind, policy.name.clone()), Some(policy)));
    }

    pub fn change(&mut self, change: Change) {
        let objects = &mut self.objects;
        let (kind, name) = match change {
            Change::LocalPod(name, pod) => return set(&mut objects.local_pods, name, pod),
            Change::Policy(key, policy) => {
                set(&mut objects.policies, key.clone(), policy);
                (Kind::Policy(key.0), key.1)
            }
            Change::Namespace(name, labels) => {
                objects.namespaces.insert(name.clone(), labels);
                (Kind::Namespace, name)
            }
            Change::RemotePod(name, pod) => {
                set(&mut objects.remote_pods, name.clone(), pod);
                (Kind::PeerPod, name)
            }
            Change::Node(name, node) => {
                set(&mut objects.nodes, name.clone(), node);
                (Kind::PeerNode, name)
            }
        };
        if self.watched.contains(&kind) {
            let object = objects.of_kind(kind).remove(&name);
            self.received.apply(object.map_or(ClusterEvent::Deleted(kind, name), ClusterEvent::Applied));
        }
    }

    /// Compiles once, without starting the watches that the compiler asks for.
    pub fn compile(&mut self) {
        self.compile_checking(&|_| ());
    }

    fn compile_checking(&mut self, check: &impl Fn(&Maps)) {
        let pods = self.objects.local_pods.iter().map(|(name, identity)| {
            (
                name.as_str(),
                LocalPod {
                    object: Some(identity),
                    addresses: identity.addresses.to_vec(),
                    ..LocalPod::default()
                },
            )
        });
        if let Some(update) =
            self.compiler.compile(PolicyMode::Enforce, &mut self.received, || pods.collect(), self.now)
        {
            self.maps.update(&update, check);
        }
    }

    pub fn settle(&mut self) {
        self.settle_checking(|_| ());
    }

    /// Compiles, and starts or stops one watch at a time, until the compiler has all the objects that it asks for.
    pub fn settle_checking(&mut self, check: impl Fn(&Maps)) {
        loop {
            self.compile_checking(&check);
            let mut wanted = self.compiler.watched_kinds();
            wanted.extend(PolicyKind::ALL.map(Kind::Policy).into_iter().chain([Kind::Pod, Kind::Namespace]));
            let Some(kind) = wanted.symmetric_difference(&self.watched).next().copied() else { return };
            let is_stopped = self.watched.remove(&kind);
            for (name, object) in self.objects.of_kind(kind) {
                self.received.apply(if is_stopped {
                    ClusterEvent::Deleted(kind, name)
                } else {
                    ClusterEvent::Applied(object)
                });
            }
            if !is_stopped {
                self.watched.insert(kind);
                self.received.apply(ClusterEvent::Outage(kind, None));
            }
        }
    }

    pub fn advance(&mut self, duration: Duration) {
        self.now = self.now + duration;
    }

    pub fn wait(&mut self, duration: Duration) {
        for _ in 0..duration.as_secs() {
            self.advance(Duration::from_secs(1));
            self.settle();
        }
    }
}

impl Objects {
    fn of_kind(&self, kind: Kind) -> BTreeMap<String, Object> {
        let peers = |peers: &BTreeMap<String, Identity>, wrap: fn(Peer) -> Object| {
            let peers = peers.clone().into_iter();
            peers.map(|(name, identity)| (name.clone(), wrap(Peer { name, identity }))).collect()
        };
        match kind {
            Kind::Policy(kind) => {
                let policies = self.policies.values().filter(|policy| policy.kind == kind);
                policies
                    .map(|policy| (policy.name.clone(), Object::Policy(Arc::new(policy.clone()))))
                    .collect()
            }
            Kind::Namespace => {
                let namespaces = self.namespaces.clone().into_iter();
                namespaces
                    .map(|(name, labels)| {
                        (
                            name.clone(),
                            Object::Namespace(Namespace { name, labels, eniconfig: Default::default() }),
                        )
                    })
                    .collect()
            }
            Kind::PeerPod => peers(&self.remote_pods, Object::PeerPod),
            Kind::PeerNode => peers(&self.nodes, Object::PeerNode),
            Kind::Node | Kind::EniConfig | Kind::Pod | Kind::Service | Kind::EndpointSlice => BTreeMap::new(),
        }
    }

    fn pod_at(&self, address: IpAddr) -> Option<(&String, &Identity)> {
        self.local_pods.iter().chain(&self.remote_pods).find(|(_, pod)| pod.addresses.contains(&address))
    }

    fn selects(&self, selector: &PodSelector, address: IpAddr) -> bool {
        self.pod_at(address).is_some_and(|(name, pod)| {
            let namespace = namespace_of(name);
            let labels = self.namespaces[namespace].iter().chain([(NAMESPACE_NAME_LABEL, namespace)]);
            selector.pods.matches(&pod.labels) && selector.namespaces.matches(&labels.collect())
        })
    }

    fn matches(&self, rule: &Rule, probe: &Probe) -> bool {
        let has_peer = |peer: &PeerSelector| match peer {
            PeerSelector::Pods(selector) => self.selects(selector, probe.peer),
            PeerSelector::Nodes(selector) => self
                .nodes
                .values()
                .any(|node| node.addresses.contains(&probe.peer) && selector.matches(&node.labels)),
            PeerSelector::Block { range, except } => {
                range.contains(&probe.peer) && !except.iter().any(|range| range.contains(&probe.peer))
            }
        };
        let server = if probe.direction == PolicyDirection::Ingress { probe.pod } else { probe.peer };
        let has_port = |port: &PortSelector| match port {
            PortSelector::Range(protocol, range) => {
                *protocol as u8 == probe.protocol && range.contains(&probe.port)
            }
            PortSelector::Named(protocol, name) => {
                self.pod_at(server).iter().flat_map(|(_, pod)| &pod.ports).any(|port| {
                    (&port.name, port.protocol as u8, port.number) == (name, probe.protocol, probe.port)
                        && protocol.is_none_or(|protocol| protocol == port.protocol)
                })
            }
        };
        rule.peers.as_ref().is_none_or(|peers| peers.iter().any(has_peer))
            && rule.ports.as_ref().is_none_or(|ports| ports.iter().any(has_port))
    }

    /// Evaluates the tiers one after another.
    pub fn decide(&self, probe: &Probe) -> PolicyAction {
        let mut policies: Vec<_> = self.policies.values().collect();
        policies.retain(|policy| {
            policy.rules(probe.direction).is_some() && self.selects(&policy.subject, probe.pod)
        });
        policies.sort_by_key(|policy| (policy.priority, &policy.name, policy.kind));
        for tier in [Tier::Admin, Tier::NetworkPolicy, Tier::Baseline] {
            let policies: Vec<_> = policies.iter().filter(|policy| policy.tier == tier).collect();
            let mut rules =
                policies.iter().flat_map(|policy| policy.rules(probe.direction).unwrap_or_default());
            match rules.find(|rule| self.matches(rule, probe)).map(|rule| rule.action) {
                Some(Action::Allow) => return PolicyAction::Allow,
                Some(Action::Deny) => return PolicyAction::Deny,
                None if tier == Tier::NetworkPolicy && !policies.is_empty() => return PolicyAction::Deny,
                Some(Action::Pass) | None => {}
            }
        }
        PolicyAction::Allow
    }
}
