//! When network policy is compiled and written to the maps, and when a new pod must wait for that.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use eniac_ipam::Ipam;
use eniac_model::cluster::{Kind, Pod};
use eniac_model::policy::{PolicyKind, PolicyMode};
use eniac_model::settings::ObjectSource;
use eniac_model::{Problem, Time};

use crate::effect::{Effect, Operation};
use crate::endpoint::Endpoints;
use crate::health::HealthCheck;
use crate::policy::{LocalPod, namespace_of};
use crate::policy_report::cannot_apply;
use crate::state::Core;

/// The least time between two compilations that no pod waits for. A large cluster has many changes a second.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_DELAY: Duration = Duration::from_secs(1);

impl Core {
    /// Returns the mode in which eniac itself applies network policy.
    pub(crate) fn policy_mode(&self) -> PolicyMode {
        let has_source = self.settings.object_source != ObjectSource::Nowhere;
        if has_source && self.other_enforcer().is_none() {
            self.settings.network_policy
        } else {
            PolicyMode::Off
        }
    }

    /// Returns when network policy has work to do, if it has any.
    pub(crate) fn next_policy_sync(&self) -> Option<Time> {
        // Before the links are reconciled, the agent has not looked for another program that enforces policy.
        if self.host.links.is_empty() {
            return None;
        }
        let has_failed = self.health.failure(HealthCheck::Policy).is_some();
        let due = if has_failed || self.cluster.store.policy.has_changes() {
            Some(self.policy.not_before)
        } else {
            self.policy.compiler.next_cleanup()
        };
        due.map(|due| due.max(self.policy.not_before))
    }

    pub(crate) fn sync_policy(&mut self) {
        let is_backing_off =
            self.health.failure(HealthCheck::Policy).is_some() && self.now < self.policy.not_before;
        if self.host.links.is_empty() || is_backing_off {
            return;
        }
        self.policy.not_before = self.now + MIN_INTERVAL;
        let mode = self.policy_mode();
        if mode != PolicyMode::Off {
            self.report_unsupported_policies();
        }
        // A file that cannot be read may hold a policy that the previous agent enforced.
        let lacks_files = mode != PolicyMode::Off && self.unreadable_manifest().is_some();
        let mut objects = std::mem::take(&mut self.cluster.store.policy);
        let Self { policy, ipam, cluster, endpoints, .. } = self;
        let update = if lacks_files && policy.compiler.keeps_previous_rules() {
            objects.clear_changes();
            policy.compiler.keep_previous(mode)
        } else {
            policy.compiler.compile(
                mode,
                &mut objects,
                || local_pods(ipam, endpoints, cluster.store.pods()),
                self.now,
            )
        };
        self.cluster.store.policy = objects;

        let watched = self.policy.compiler.watched_kinds();
        if watched != self.policy.watched {
            self.policy.watched.clone_from(&watched);
            self.emit(Effect::WatchOnDemand(watched));
        }
        if let Some(update) = update {
            self.run(Operation::UpdatePolicy(update));
        }
    }

    pub(crate) fn on_policy_updated(&mut self, result: Result<(), Problem>) {
        if self.health.record(HealthCheck::Policy, result).is_none() {
            self.policy.compiler.on_failure(&mut self.cluster.store.policy);
            self.policy.not_before = self.now + RETRY_DELAY;
        }
    }

    fn report_unsupported_policies(&mut self) {
        let objects = &self.cluster.store.policy;
        let changed = objects.changed_policies.iter().filter(|policy| !policy.unsupported.is_empty());
        let current = changed.filter(|policy| objects.policies().any(|other| Arc::ptr_eq(other, policy)));
        self.effects.extend(current.cloned().map(Effect::ReportPolicy));
    }

    /// Returns the problem of a manifest that may hold a policy, and that this agent has never been able to read.
    fn unreadable_manifest(&self) -> Option<&Problem> {
        let outages = &self.cluster.store.policy.outages;
        outages.get(&Kind::Policy(PolicyKind::Network)).filter(|_| !self.settings.has_api_server())
    }

    /// Returns why no pod may start, if some of the cluster's policies are not known.
    pub(crate) fn why_policies_are_unknown(&self) -> Option<Problem> {
        if self.policy_mode() != PolicyMode::Enforce {
            return None;
        }
        let compiler = &self.policy.compiler;
        match compiler.unlisted_policies(&self.cluster.store.policy) {
            Some(kind) => (!compiler.previously_had_no_policies()).then(|| self.awaited_list(kind)),
            None => self.unreadable_manifest().map(cannot_apply),
        }
    }

    /// Returns why a pod must not start yet, if its policy is not in the maps.
    pub(crate) fn why_policy_is_missing(&self, pod: &str, uid: Option<&str>) -> Option<Problem> {
        if self.policy_mode() != PolicyMode::Enforce {
            return None;
        }
        let compiler = &self.policy.compiler;
        let objects = &self.cluster.store.policy;
        if compiler.unlisted_policies(objects).is_some() || self.unreadable_manifest().is_some() {
            return self.why_policies_are_unknown();
        }
        if objects.policies().len() == 0 {
            return None;
        }
        if let Some(kind) = compiler.awaited_kind(objects, Some(pod)) {
            return Some(self.awaited_list(kind));
        }
        // A sandbox that Kubernetes did not start has no policy.
        let subject = compiler.subject(pod)?;
        let (labels, _) = objects.peers.namespace(namespace_of(pod));
        let may_be_peer = self.policy.watched.contains(&Kind::PeerPod);
        let may_be_selected = may_be_peer || objects.policies_of(namespace_of(pod), &labels).next().is_some();
        if !subject.is_up_to_date() {
            Some(self.awaited_object(Kind::Namespace, namespace_of(pod)))
        } else if may_be_selected && self.cluster.store.pod(pod, uid).is_none() {
            Some(self.awaited_object(Kind::Pod, pod))
        } else {
            None
        }
    }

    /// Removes the filters that AWS's network policy agent left, once eniac enforces the policy of every pod.
    pub(crate) fn replace_aws_filters(&mut self) {
        if self.policy.has_replaced_aws_filters
            || self.policy_mode() != PolicyMode::Enforce
            || self.settings.policy_agent_mode.is_some()
            || self.host.links.is_empty()
            || self.health.why_adds_are_refused().is_some()
            || !self.host.branch_faults.is_empty()
        {
            return;
        }
        let compiler = &self.policy.compiler;
        let objects = &self.cluster.store.policy;
        let is_compiled = objects.policies().len() == 0
            || (compiler.awaited_kind(objects, None).is_none()
                && compiler.subjects().all(|(_, subject)| subject.is_up_to_date()));
        if is_compiled
            && compiler.unlisted_policies(objects).is_none()
            && self.unreadable_manifest().is_none()
        {
            self.policy.has_replaced_aws_filters = true;
            let veths = self.ipam.leases().values().map(|lease| lease.veth.clone()).collect();
            self.emit(Effect::RemovePolicyAgentFilters(veths));
        }
    }
}

/// Returns the pods that have an address, and those that are about to ask for one. Compiling the policy of the latter
/// early keeps that work out of their ADDs.
fn local_pods<'a>(
    ipam: &'a Ipam,
    endpoints: &Endpoints,
    objects: &'a BTreeMap<String, Pod>,
) -> BTreeMap<&'a str, LocalPod<'a>> {
    let pending = objects.values().filter(|pod| pod.is_pending);
    let mut pods: BTreeMap<_, _> = pending
        .map(|pod| (pod.name.as_str(), LocalPod { object: Some(&pod.identity), ..LocalPod::default() }))
        .collect();
    for (key, lease) in ipam.leases() {
        let main_address = lease.main_address(*key);
        // A lease that was rebuilt from a veth may have no name, or only the start of a long name.
        let object = objects.get(&lease.pod).or_else(|| {
            objects.values().find(|pod| {
                pod.name.starts_with(&lease.pod) && pod.identity.addresses.contains(&main_address)
            })
        });
        let name = object.map_or(&lease.pod, |pod| &pod.name);
        if name.is_empty() {
            continue;
        }
        let pod = pods.entry(name.as_str()).or_default();
        pod.object = object.map(|pod| &pod.identity);
        pod.is_being_added |=
            endpoints.get(&lease.sandbox).is_some_and(|endpoint| endpoint.pending_add().is_some());
        for address in [IpAddr::V4(*key)].into_iter().chain(lease.ipv6.map(IpAddr::V6)) {
            if is_egress_only(address) {
                pod.egress_addresses.push(address);
            } else {
                pod.addresses.push(address);
            }
        }
    }
    pods
}

fn is_egress_only(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => eniac_model::EGRESS_RANGE.contains(&address),
        IpAddr::V6(address) => eniac_model::is_ipv6_egress(address),
    }
}
