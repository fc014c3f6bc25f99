//! A pod of this node, with the policies that apply to it.

use std::net::IpAddr;
use std::sync::Arc;

use eniac_model::cluster::Kind;
use eniac_model::policy::{Identity, Labels, PolicyDirection};

use super::objects::PolicyObjects;
use super::peers::namespace_of;
use super::selection::Selection;

/// What the core knows of a pod that runs on this node or is about to.
#[derive(Clone, Debug, Default)]
pub struct LocalPod<'a> {
    /// `None` if the Pod object is not known.
    pub object: Option<&'a Identity>,
    /// The addresses by which other pods know the pod.
    pub addresses: Vec<IpAddr>,
    /// The addresses that the pod only sends from.
    pub egress_addresses: Vec<IpAddr>,
    pub is_being_added: bool,
}

/// What applies to one direction of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Restriction {
    None,
    Rules(Arc<Selection>),
    /// A policy may select the pod, but the pod's labels are not known. Everything is denied.
    UnknownLabels,
}

/// The restrictions of ingress and of egress.
pub type Restrictions = [Restriction; 2];

#[derive(Debug, Default)]
pub struct Subject {
    /// The Pod object as last seen. It stays in force if the object is deleted before the sandbox.
    object: Option<Identity>,
    pub addresses: Vec<IpAddr>,
    pub egress_addresses: Vec<IpAddr>,
    /// What the policies say now. This is `None` while the pod's namespace is not known.
    pub wanted: Option<Restrictions>,
    /// The kinds of peer that `wanted` needs.
    pub needed_kinds: Vec<Kind>,
    /// What the maps enforce. It lags behind `wanted` until the peers that `wanted` needs have been listed.
    pub enforced: Option<Restrictions>,
}

impl Subject {
    /// Brings the subject up to date, and registers the pod as a peer. `needs_namespace_object` is false if a namespace
    /// may have no object.
    pub fn update(
        &mut self,
        name: &str,
        pod: LocalPod<'_>,
        objects: &mut PolicyObjects,
        needs_namespace_object: bool,
    ) {
        let has_new_object =
            pod.object.is_some() && pod.object != self.object.as_ref() && !self.is_of_earlier_pod(&pod);
        if has_new_object {
            self.object = pod.object.cloned();
        }
        if has_new_object || pod.addresses != self.addresses {
            let addresses = pod.addresses.as_slice().into();
            // A pod whose object is not known is still a member of its namespace.
            let identity = Identity { addresses, ..self.object.clone().unwrap_or_default() };
            objects.peers.set_local_pod(name, Some(identity));
        }
        self.addresses = pod.addresses;
        self.egress_addresses = pod.egress_addresses;

        let namespace = namespace_of(name);
        let must_select =
            self.wanted.is_none() || has_new_object || objects.changed_namespaces.contains(namespace);
        if !must_select && objects.changed_policies.is_empty() {
            return;
        }
        let (labels, has_object) = objects.peers.namespace(namespace);
        if needs_namespace_object && !has_object {
            self.wanted = None;
        } else if must_select
            || objects.changed_policies.iter().any(|policy| policy.subject.namespaces.matches(&labels))
        {
            let wanted =
                PolicyDirection::ALL.map(|direction| self.select(objects, namespace, &labels, direction));
            self.needed_kinds =
                selections_in(&wanted).flat_map(|selection| selection.needed_kinds()).collect();
            self.wanted = Some(wanted);
        }
    }

    /// Whether the sandbox belongs to a pod that was deleted by force, and `pod.object` to a new pod of the same name.
    fn is_of_earlier_pod(&self, pod: &LocalPod<'_>) -> bool {
        let Some((old, new)) = self.object.as_ref().zip(pod.object) else { return false };
        old.created != new.created
            && !pod.is_being_added
            && !pod.addresses.is_empty()
            && !pod.addresses.iter().any(|address| new.addresses.contains(address))
    }

    fn select(
        &self,
        objects: &PolicyObjects,
        namespace: &str,
        labels: &Labels,
        direction: PolicyDirection,
    ) -> Restriction {
        let Some(object) = &self.object else {
            let may_apply = objects
                .policies_of(namespace, labels)
                .any(|revision| revision.policy.rules(direction).is_some());
            return if may_apply { Restriction::UnknownLabels } else { Restriction::None };
        };
        Selection::find(objects, namespace, labels, object, direction)
            .map_or(Restriction::None, |selection| Restriction::Rules(Arc::new(selection)))
    }

    /// Whether the maps enforce what the policies say now.
    pub fn is_up_to_date(&self) -> bool {
        self.wanted.is_some() && self.wanted == self.enforced
    }

    pub fn is_restricted(&self) -> bool {
        self.enforced.iter().flatten().any(|restriction| *restriction != Restriction::None)
    }

    pub fn has_unknown_labels(&self) -> bool {
        self.enforced.iter().flatten().any(|restriction| *restriction == Restriction::UnknownLabels)
    }

    /// Returns the selections that the maps enforce.
    pub fn selections(&self) -> impl Iterator<Item = &Arc<Selection>> {
        self.enforced.iter().flat_map(selections_in)
    }
}

fn selections_in(restrictions: &Restrictions) -> impl Iterator<Item = &Arc<Selection>> {
    restrictions.iter().filter_map(|restriction| match restriction {
        Restriction::Rules(selection) => Some(selection),
        Restriction::None | Restriction::UnknownLabels => None,
    })
}
