//! Finds the policies that apply to one direction of a pod.

use std::hash::{Hash, Hasher};

use eniac_model::cluster::Kind;
use eniac_model::policy::{
    Identity, Labels, NamedPort, PeerSelector, Policy, PolicyDirection, PortSelector, Rule, Tier,
};

use super::objects::{PolicyObjects, Revision};

/// Everything from which a rule set is compiled. Pods with equal selections share one rule set.
#[derive(Clone, Debug)]
pub struct Selection {
    pub direction: PolicyDirection,
    /// The policies, in the order of evaluation.
    revisions: Vec<Revision>,
    /// The pod's own ports that the ingress rules name.
    pub ports: Vec<NamedPort>,
}

impl Selection {
    /// Returns `None` if no policy applies.
    pub fn find(
        objects: &PolicyObjects,
        namespace: &str,
        namespace_labels: &Labels,
        pod: &Identity,
        direction: PolicyDirection,
    ) -> Option<Self> {
        let applies = |revision: &&Revision| {
            revision.policy.rules(direction).is_some() && revision.policy.subject.pods.matches(&pod.labels)
        };
        let mut revisions: Vec<_> =
            objects.policies_of(namespace, namespace_labels).filter(applies).cloned().collect();
        // A NetworkPolicy decides every connection that the Admin tier leaves open, so the Baseline tier is not
        // reached.
        if revisions.iter().any(|revision| revision.policy.tier == Tier::NetworkPolicy) {
            revisions.retain(|revision| revision.policy.tier != Tier::Baseline);
        }
        // The API leaves the order of equal priorities open. The name makes it the same on every node.
        revisions.sort_by_cached_key(|Revision { policy, .. }| {
            (policy.tier, policy.priority, policy.name.clone(), policy.kind)
        });
        let mut selection = Self { direction, revisions, ports: Vec::new() };
        if direction == PolicyDirection::Ingress {
            let is_named = |port: &&NamedPort| selection.port_names().any(|name| name == port.name);
            selection.ports = pod.ports.iter().filter(is_named).cloned().collect();
        }
        (!selection.revisions.is_empty()).then_some(selection)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.revisions.iter().map(|revision| &*revision.policy)
    }

    /// Returns the rules in the order of evaluation.
    pub fn rules(&self) -> impl Iterator<Item = (&Policy, &Rule)> {
        self.policies().flat_map(|policy| {
            policy.rules(self.direction).unwrap_or_default().iter().map(move |rule| (policy, rule))
        })
    }

    fn port_names(&self) -> impl Iterator<Item = &str> {
        let ports = self.rules().flat_map(|(_, rule)| rule.ports.iter().flatten());
        ports.filter_map(
            |port| if let PortSelector::Named(_, name) = port { Some(name.as_str()) } else { None },
        )
    }

    /// Returns the kinds of peer whose objects are needed to compile the rules.
    pub fn needed_kinds(&self) -> Vec<Kind> {
        let peers = || self.rules().flat_map(|(_, rule)| rule.peers.iter().flatten());
        let names_peers_ports =
            self.direction == PolicyDirection::Egress && self.port_names().next().is_some();
        let mut kinds = Vec::new();
        if names_peers_ports || peers().any(|peer| matches!(peer, PeerSelector::Pods(_))) {
            kinds.push(Kind::PeerPod);
        }
        if peers().any(|peer| matches!(peer, PeerSelector::Nodes(_))) {
            kinds.push(Kind::PeerNode);
        }
        kinds
    }

    fn revision_numbers(&self) -> impl Iterator<Item = u64> {
        self.revisions.iter().map(|revision| revision.number)
    }
}

impl PartialEq for Selection {
    fn eq(&self, other: &Self) -> bool {
        self.direction == other.direction
            && self.ports == other.ports
            && self.revision_numbers().eq(other.revision_numbers())
    }
}

impl Eq for Selection {}

impl Hash for Selection {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.direction.hash(hasher);
        self.revision_numbers().for_each(|number| number.hash(hasher));
    }
}
