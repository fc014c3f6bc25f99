//! Keeps the cluster's Services and EndpointSlices, and computes each Service port's endpoints for the direct path.

mod lookup;
mod selection;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use eniac_model::Problem;
use eniac_model::cluster::{ClusterEvent, Kind, Node, Object};
use eniac_model::service::{EndpointSlice, Frontend, Service, ServiceUpdate};
use eniac_model::service_lookup::{ServiceDescription, ServiceQuery};

use self::selection::Place;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

#[derive(Debug, Default)]
pub(crate) struct ServiceStore {
    services: HashMap<String, Service>,
    /// The slices of each Service, which need not exist yet.
    slices: HashMap<String, Vec<EndpointSlice>>,
    service_of_slice: HashMap<String, String>,
    /// The Services whose frontends must be computed again.
    changed: BTreeSet<String>,
    /// The frontends of each Service as of the last update.
    published: HashMap<String, Vec<Frontend>>,
    /// This node's name and zone as of the last update.
    place: Option<Place>,
    /// For each kind that the API server has been asked for, why its objects may be out of date.
    outages: BTreeMap<Kind, Option<Problem>>,
    /// Whether the last update said that the Services are current, or `None` before the first update.
    is_current: Option<bool>,
}

impl ServiceStore {
    pub fn apply(&mut self, event: ClusterEvent) {
        match event {
            ClusterEvent::Applied(Object::Service(service)) => {
                self.changed.insert(service.name.clone());
                self.services.insert(service.name.clone(), service);
            }
            ClusterEvent::Deleted(Kind::Service, name) => {
                self.services.remove(&name);
                self.changed.insert(name);
            }
            ClusterEvent::Applied(Object::EndpointSlice(slice)) => {
                self.remove_slice(&slice.name);
                self.changed.insert(slice.service.clone());
                self.service_of_slice.insert(slice.name.clone(), slice.service.clone());
                self.slices.entry(slice.service.clone()).or_insert_with(|| Vec::with_capacity(1)).push(slice);
            }
            ClusterEvent::Deleted(Kind::EndpointSlice, name) => self.remove_slice(&name),
            ClusterEvent::Outage(kind, problem) => _ = self.outages.insert(kind, problem),
            _ => {}
        }
    }

    fn remove_slice(&mut self, name: &str) {
        let Some(service) = self.service_of_slice.remove(name) else { return };
        if let Some(slices) = self.slices.get_mut(&service) {
            slices.retain(|slice| slice.name != name);
            if slices.is_empty() {
                self.slices.remove(&service);
            }
        }
        self.changed.insert(service);
    }

    /// Returns what has changed since the last call. `must_be_listed` says that the objects come from an API server, and
    /// so are incomplete until it has listed both kinds.
    pub fn take_update(&mut self, node: Option<&Node>, must_be_listed: bool) -> Option<ServiceUpdate> {
        if self.outage().is_some() {
            return (self.is_current.replace(false) != Some(false)).then_some(ServiceUpdate::Stale);
        }
        if must_be_listed && self.outages.len() < 2 {
            return None;
        }
        let place =
            node.map(|node| (node.name.as_str(), node.labels.get(ZONE_LABEL).map_or("", String::as_str)));
        if place != self.place.as_ref().map(|place| (place.node.as_str(), place.zone.as_str())) {
            self.place = place.map(|(node, zone)| Place { node: node.into(), zone: zone.into() });
            self.changed.extend(self.services.keys().cloned());
        }
        if self.is_current.replace(true) == Some(true) && self.changed.is_empty() {
            return None;
        }
        // One Service may have taken over the address of another, so all removals come first.
        let changed = std::mem::take(&mut self.changed);
        let former = changed.iter().filter_map(|name| self.published.remove(name)).flatten();
        let mut changes: BTreeMap<_, _> = former.map(|frontend| (frontend, None)).collect();
        for service in changed.iter().filter_map(|name| self.services.get(name)) {
            let frontends = selection::frontends(service, self.slices_of(service), self.place.as_ref());
            self.published
                .insert(service.name.clone(), frontends.iter().map(|(frontend, _)| *frontend).collect());
            changes.extend(frontends.into_iter().map(|(frontend, backends)| (frontend, Some(backends))));
        }
        Some(ServiceUpdate::Changes(changes.into_iter().collect()))
    }

    fn slices_of(&self, service: &Service) -> &[EndpointSlice] {
        self.slices.get(&service.name).map_or(&[], Vec::as_slice)
    }

    pub fn look_up(&self, query: &ServiceQuery) -> Result<Option<ServiceDescription>, Problem> {
        if let Some(Problem { cause, fix, .. }) = self.outage() {
            return Err(Problem::new(
                format!("the agent's Services may be out of date: {cause}"),
                fix.clone(),
            ));
        }
        let Some(place) = self.place.as_ref().filter(|_| self.is_current == Some(true)) else {
            return Err(Problem::new(
                "the agent has not read the cluster's Services and its own Node",
                "Try again. If this persists, `eniac status` says why.",
            ));
        };
        let found = lookup::find(self.services.values(), query);
        Ok(found.map(|found| lookup::describe(&found, self.slices_of(found.service), place)))
    }

    fn outage(&self) -> Option<&Problem> {
        self.outages.values().flatten().next()
    }

    /// Pods still reach their Services during an outage, so it is a notice and not a problem.
    pub fn notice(&self) -> Option<Problem> {
        self.outage().map(|Problem { cause, fix, .. }| {
            Problem::new(
                format!("pods' flows to Services go to kube-proxy and not the direct path: {cause}"),
                fix.clone(),
            )
        })
    }
}
