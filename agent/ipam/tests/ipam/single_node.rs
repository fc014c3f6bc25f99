//! Helpers for tests with a single node.

use eniac_ipam::*;
use eniac_model::ec2::Action;
use eniac_model::{Limits, PoolConfig, Targets, Time};

use crate::model::node::{Call, Node};
use crate::model::{World, limits};

/// An instance type with one card of four slots, and nine pod addresses on each ENI.
pub fn small() -> Limits {
    limits(1, 4, 10)
}

/// The default settings with WARM_IP_TARGET set.
pub fn warm_ips(warm_ips: usize) -> PoolConfig {
    PoolConfig { targets: Targets { warm_ips, ..Targets::default() }, ..PoolConfig::default() }
}

/// Returns a world with one node, which has had 20 seconds to fill its pool.
pub fn booted(limits: Limits, config: PoolConfig) -> World {
    let mut world = World::new(limits, config, 1);
    world.run(20);
    world
}

impl World {
    pub fn node(&self) -> &Node {
        &self.nodes[0]
    }

    pub fn ipam(&self) -> &Ipam {
        &self.node().ipam
    }

    pub fn add(&mut self, pods: usize) {
        self.add_to(0, pods);
    }

    /// Adds pods whose Namespace chooses the ENIConfig `team`.
    pub fn add_to_team(&mut self, team: &'static str, pods: usize) {
        let numbers = (self.next_pod + 1..).take(pods);
        self.nodes[0].teams.extend(numbers.map(|pod| (pod, team)));
        self.add(pods);
    }

    /// Deletes a team's pods, including those that are waiting.
    pub fn remove_team(&mut self, team: &str) {
        let node = &mut self.nodes[0];
        for (pod, _) in node.teams.extract_if(.., |_, name| *name == team).collect::<Vec<_>>() {
            node.waiting.retain(|(waiting, _)| *waiting != pod);
            node.delete(pod, self.now);
        }
        self.reconcile(0);
    }

    /// Deletes pods, newest first.
    pub fn remove(&mut self, pods: usize) {
        for pod in self.node().pods.keys().rev().take(pods).copied().collect::<Vec<_>>() {
            self.nodes[0].delete(pod, self.now);
        }
        self.reconcile(0);
    }

    pub fn change(&mut self, edit: impl FnOnce(&mut PoolConfig)) {
        let mut config = self.ipam().config().clone();
        edit(&mut config);
        self.nodes[0].ipam.set_config(config);
        self.reconcile(0);
    }

    pub fn restart(&mut self) {
        self.nodes[0].restart(&mut self.cloud, self.now);
        self.reconcile(0);
    }

    /// Returns the number of pods that have an address, and the number of ADDs that were refused.
    pub fn served(&self) -> (usize, usize) {
        (self.node().pods.len(), self.node().refused)
    }

    /// The number of pod addresses that EC2 has assigned to the node.
    pub fn held(&self) -> usize {
        self.cloud.attached_to(0).map(|(nic, _)| nic.eni.pod_addresses().count()).sum()
    }

    /// Each attached ENI's slot, subnet and number of pod addresses.
    pub fn layout(&self) -> String {
        let enis = self.cloud.attached_to(0).map(|(nic, binding)| {
            format!("{} {} {}", binding.attachment.slot, nic.eni.subnet, nic.eni.pod_addresses().count())
        });
        let mut enis: Vec<_> = enis.collect();
        enis.sort();
        enis.join(", ")
    }

    pub fn calls_since(&self, since: Time) -> impl Iterator<Item = &Call> {
        self.node().calls.iter().filter(move |call| call.at >= since)
    }

    pub fn mutations_since(&self, since: Time) -> Vec<Action> {
        self.calls_since(since).map(|call| call.request.action()).filter(|action| action.mutates()).collect()
    }

    pub fn count(&self, action: Action) -> usize {
        self.node().calls.iter().filter(|call| call.request.action() == action).count()
    }

    pub fn failed_scopes(&self) -> Vec<Scope> {
        self.ipam().recent_failures(self.now).map(|(scope, _)| scope.clone()).collect()
    }

    /// Runs until the next call of `action` has taken effect.
    pub fn run_to(&mut self, action: Action) {
        let done = |world: &Self| {
            world
                .node()
                .calls
                .iter()
                .filter(|call| call.request.action() == action && !call.is_in_flight)
                .count()
        };
        let (before, start) = (done(self), self.now);
        while done(self) == before {
            assert!(self.now.since(start).as_secs() < 600, "the node never called {action}");
            self.run_ms(10);
        }
    }
}
