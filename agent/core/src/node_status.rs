//! Applies changes of the Node and the ENIConfigs, and publishes the node's faults and whether it can give another pod
//! an address.

use eniac_model::cluster::NodeStatus;
use eniac_model::{HOST_NETWORK_PODS, PoolConfig, Problem};

use crate::availability::Supply;
use crate::effect::Effect;
use crate::health::HealthCheck;
use crate::state::Core;

impl Core {
    /// Recomputes the settings once for a whole batch of events, so that ipam never gets a half-applied change.
    pub(crate) fn apply_cluster_changes(&mut self) {
        if !std::mem::take(&mut self.cluster.has_changed) {
            return;
        }
        self.cluster.effective =
            self.cluster.store.effective_settings(&self.settings, &self.cluster.live_settings);
        self.ipam.set_config(PoolConfig {
            placement: self.placement_in_force(),
            ..self.cluster.effective.pool.clone()
        });
        self.update_ranges();
        if self.settings.has_api_server()
            && let Some(snapshot) =
                self.cluster.store.snapshot(self.ipam.leases().values().map(|lease| &lease.pod))
        {
            self.emit(Effect::SaveCluster(snapshot));
        }
    }

    /// Recomputes the striped and the excluded ranges after the settings or a prefix list have changed.
    pub(crate) fn update_ranges(&mut self) {
        let result = self
            .prefix_lists
            .update(&self.cluster.effective.cards.stripe_cidrs, &self.settings.excluded_cidrs);
        self.health.record(HealthCheck::SnatExclusions, result);
    }

    pub(crate) fn publish_node_status(&mut self) {
        if !self.settings.has_api_server() {
            return;
        }
        if self.ipam.default_pool().counts().free > 0 {
            self.availability.is_starved = false;
        }
        let capacity =
            if self.host.links.is_empty() { None } else { Some(self.ipam.default_pool().present_capacity()) };
        if self.availability.observe(self.supply(), capacity, self.now) {
            let problem = self.why_no_address().unwrap_or_else(|| {
                Problem::new(
                    "the pool has received no new address for a long time",
                    "Run `eniac status` on the node.",
                )
            });
            self.availability.mark_unavailable(problem, self.now);
        }
        let status =
            NodeStatus { faults: self.faults.conditions.clone(), ..self.availability.status().clone() };
        if status != self.cluster.node_status {
            self.cluster.node_status = status.clone();
            self.emit(Effect::PublishNodeStatus(status));
        }
    }

    fn supply(&self) -> Supply {
        let is_starved = self.availability.is_starved;
        if self.health.why_not_ready().is_some() {
            Supply::Blocked
        } else if !is_starved && (self.is_ready() || self.has_addresses_for_max_pods()) {
            Supply::Free
        } else if self.pass.has_granted {
            Supply::Flowing
        } else if self.expects_address() {
            Supply::Expected
        } else {
            Supply::Blocked
        }
    }

    /// Once the node has addresses for `maxPods` pods, kubelet itself admits no further pod. Tainting the node as out
    /// of addresses would only block preemption and DaemonSet updates.
    fn has_addresses_for_max_pods(&self) -> bool {
        let addresses = self.ipam.leases().len() + self.ipam.default_pool().cooling_ends().len();
        self.ipam.config().max_pods.is_some_and(|max_pods| addresses + HOST_NETWORK_PODS >= max_pods)
    }

    /// Whether an ADD that came now would be kept waiting, and not refused.
    fn expects_address(&self) -> bool {
        let deadline = self.now + self.settings.add_timeout;
        self.ipam.default_pool().expected_addresses(self.now) > 0
            || self.ipam.default_pool().cooling_ends().first().is_some_and(|end| *end < deadline)
    }
}
