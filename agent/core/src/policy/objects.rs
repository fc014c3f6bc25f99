//! The policies, namespaces and peers that the agent has received.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use eniac_model::Problem;
use eniac_model::cluster::{ClusterEvent, Kind, Object};
use eniac_model::policy::{Labels, Policy, PolicyKind};

use super::peers::Peers;

/// One version of a policy.
#[derive(Clone, Debug)]
pub struct Revision {
    /// No other version of any policy has this number.
    pub number: u64,
    pub policy: Arc<Policy>,
}

#[derive(Debug, Default)]
pub struct PolicyObjects {
    policies: BTreeMap<(PolicyKind, String), Revision>,
    last_revision: u64,
    /// The old and the new version of each policy that has changed since the last compilation.
    pub changed_policies: Vec<Arc<Policy>>,
    /// The namespaces whose labels have changed since the last compilation.
    pub changed_namespaces: BTreeSet<String>,
    pub peers: Peers,
    /// The kinds of which all objects have been received at least once.
    pub listed: BTreeSet<Kind>,
    pub outages: BTreeMap<Kind, Problem>,
    /// Whether `listed` has grown since the last compilation.
    pub has_new_list: bool,
}

impl PolicyObjects {
    /// Applies an event that is about policy, and returns any other event.
    pub fn apply(&mut self, event: ClusterEvent) -> Option<ClusterEvent> {
        match event {
            ClusterEvent::Applied(Object::Policy(policy)) => {
                self.replace_policy((policy.kind, policy.name.clone()), Some(policy));
            }
            ClusterEvent::Deleted(Kind::Policy(kind), name) => self.replace_policy((kind, name), None),
            ClusterEvent::Applied(Object::Namespace(namespace)) => {
                self.peers.set_namespace(&namespace.name, Some(namespace.labels));
                self.changed_namespaces.insert(namespace.name);
            }
            // A namespace is deleted after its pods.
            ClusterEvent::Deleted(Kind::Namespace, name) => {
                self.peers.set_namespace(&name, None);
                self.changed_namespaces.insert(name);
            }
            ClusterEvent::Applied(Object::PeerPod(pod)) => self.peers.set_pod(&pod.name, Some(pod.identity)),
            ClusterEvent::Deleted(Kind::PeerPod, name) => self.peers.set_pod(&name, None),
            ClusterEvent::Applied(Object::PeerNode(node)) => {
                self.peers.set_node(&node.name, Some(node.identity))
            }
            ClusterEvent::Deleted(Kind::PeerNode, name) => self.peers.set_node(&name, None),
            ClusterEvent::Outage(kind, Some(problem)) if kind.is_for_policy() => {
                self.outages.insert(kind, problem);
            }
            ClusterEvent::Outage(kind, None) if kind.is_for_policy() => {
                self.outages.remove(&kind);
                self.has_new_list |= self.listed.insert(kind);
            }
            ClusterEvent::Outage(Kind::Pod, None) => {
                self.has_new_list |= self.listed.insert(Kind::Pod);
                return Some(event);
            }
            other => return Some(other),
        }
        None
    }

    fn replace_policy(&mut self, key: (PolicyKind, String), policy: Option<Arc<Policy>>) {
        let old = match &policy {
            Some(policy) => {
                self.last_revision += 1;
                self.policies.insert(key, Revision { number: self.last_revision, policy: Arc::clone(policy) })
            }
            None => self.policies.remove(&key),
        };
        self.changed_policies.extend(old.map(|old| old.policy).into_iter().chain(policy));
    }

    pub fn has_changes(&self) -> bool {
        self.has_new_list
            || !self.changed_policies.is_empty()
            || !self.changed_namespaces.is_empty()
            || self.peers.has_changes()
    }

    /// Forgets which objects have changed.
    pub fn clear_changes(&mut self) {
        self.has_new_list = false;
        self.changed_policies.clear();
        self.changed_namespaces.clear();
    }

    pub fn policies(&self) -> impl ExactSizeIterator<Item = &Arc<Policy>> {
        self.policies.values().map(|revision| &revision.policy)
    }

    /// Returns the policies that select some pods of a namespace, in no particular order.
    pub fn policies_of<'a>(
        &'a self,
        namespace: &str,
        labels: &'a Labels,
    ) -> impl Iterator<Item = &'a Revision> {
        // `0` is the character after `/`, so this is the range of the names that start with `namespace/`.
        let own =
            (PolicyKind::Network, format!("{namespace}/"))..(PolicyKind::Network, format!("{namespace}0"));
        let cluster_wide = (PolicyKind::Cluster, String::new())..;
        let revisions = self.policies.range(own).chain(self.policies.range(cluster_wide));
        revisions
            .map(|(_, revision)| revision)
            .filter(|revision| revision.policy.subject.namespaces.matches(labels))
    }
}
