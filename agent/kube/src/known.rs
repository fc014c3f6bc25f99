//! What a watch remembers of its objects, so that it can report what has changed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use eniac_model::Problem;
use eniac_model::cluster::{ClusterEvent, Object};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher::Event;

use crate::slim::{ResourceKind, Slim};

pub enum Known<K: ResourceKind> {
    /// The objects. The changes of a list are reported together, once the list is complete.
    Objects { writer: Box<Writer<Slim<K>>>, store: Store<Slim<K>> },
    /// Only each object's name, with the number of the last list that had it. Each object is reported as it arrives.
    /// A store of all pods in a large cluster would take more memory than the rest of the agent.
    Names { listed_in: HashMap<Box<str>, u32>, list: u32 },
}

impl<K: ResourceKind> Known<K> {
    pub fn new() -> Self {
        if K::IS_NUMEROUS {
            return Self::Names { listed_in: HashMap::new(), list: 0 };
        }
        let writer = Writer::default();
        Self::Objects { store: writer.as_reader(), writer: Box::new(writer) }
    }

    pub fn objects(&self) -> Vec<Arc<Slim<K>>> {
        if let Self::Objects { store, .. } = self { store.state() } else { Vec::new() }
    }

    /// Applies a watch event, and returns the changes. `node_name` is this node's.
    pub fn apply(&mut self, event: &Event<Slim<K>>, node_name: &str) -> Vec<ClusterEvent> {
        match self {
            Self::Objects { writer, store } => apply_to_store(writer, store, event),
            Self::Names { listed_in, list } => apply_to_names(listed_in, list, event, node_name),
        }
    }
}

fn apply_to_store<K: ResourceKind>(
    writer: &mut Writer<Slim<K>>,
    store: &Store<Slim<K>>,
    event: &Event<Slim<K>>,
) -> Vec<ClusterEvent> {
    let affected = || match event {
        Event::Init | Event::InitApply(_) => Vec::new(),
        Event::InitDone => store.state(),
        Event::Apply(object) | Event::Delete(object) => {
            Vec::from_iter(store.get(&ObjectRef::from_obj(object)))
        }
    };
    let before = affected();
    writer.apply_watcher_event(event);
    changes_between(&before, &affected())
}

fn apply_to_names<K: ResourceKind>(
    listed_in: &mut HashMap<Box<str>, u32>,
    list: &mut u32,
    event: &Event<Slim<K>>,
    node_name: &str,
) -> Vec<ClusterEvent> {
    let deleted = |name: Box<str>| ClusterEvent::Deleted(K::KIND, name.into());
    let (key, peer) = match event {
        Event::Init => {
            *list += 1;
            return Vec::new();
        }
        Event::InitDone => {
            return listed_in.extract_if(|_, last| last != list).map(|(name, _)| deleted(name)).collect();
        }
        Event::InitApply(slim) | Event::Apply(slim) => (slim.key(), as_peer(slim, node_name)),
        Event::Delete(slim) => (slim.key(), None),
    };
    match peer {
        Some(peer) => {
            listed_in.insert(key.into(), *list);
            vec![ClusterEvent::Applied(peer)]
        }
        None => Vec::from_iter(listed_in.remove_entry(key.as_str()).map(|(name, _)| deleted(name))),
    }
}

/// The core knows this node's own pods by their leases.
fn as_peer<K>(slim: &Slim<K>, node_name: &str) -> Option<Object> {
    match slim.object.as_ref().ok()?.clone()? {
        Object::Pod(pod) if pod.node == node_name || pod.identity.addresses.is_empty() => None,
        Object::Pod(pod) => Some(Object::PeerPod(pod.into())),
        other => Some(other),
    }
}

/// An invalid object is reported as a problem, and its last valid contents stay in force.
fn changes_between<K: ResourceKind>(before: &[Arc<Slim<K>>], after: &[Arc<Slim<K>>]) -> Vec<ClusterEvent> {
    let unreadable = |key: &str, fault: &str| {
        Problem::new(
            format!("the {} {key:?} cannot be used: {fault}", K::KIND.name()),
            "Correct it. Until then eniac uses its last valid contents.",
        )
    };
    let mut pairs = BTreeMap::<_, [Option<_>; 2]>::new();
    for (side, objects) in [before, after].into_iter().enumerate() {
        for slim in objects {
            pairs.entry(slim.key()).or_default()[side] = Some(&slim.object);
        }
    }
    let mut changes = Vec::new();
    for (key, [old, new]) in pairs.into_iter().filter(|(_, [old, new])| old != new) {
        if let Some(Err(fault)) = old {
            changes.push(ClusterEvent::ProblemSolved(unreadable(&key, fault)));
        }
        changes.push(match new {
            Some(Ok(Some(object))) => ClusterEvent::Applied(object.clone()),
            Some(Err(fault)) => ClusterEvent::ProblemFound(unreadable(&key, fault)),
            Some(Ok(None)) | None => ClusterEvent::Deleted(K::KIND, key),
        });
    }
    changes
}
