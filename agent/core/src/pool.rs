//! Connects ipam to the rest of the core. It passes ipam the number of waiting pods and what IMDS shows, starts ipam's
//! EC2 calls, and flushes the addresses whose cooldown has ended.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use eniac_ipam::TrunkState;
use eniac_model::ec2::{CallError, Failure, Reply, Request};
use eniac_model::metrics::Observation;
use eniac_model::{ImdsSnapshot, PoolId, Problem};

use crate::effect::Effect;
use crate::health::HealthCheck;
use crate::pool_drift::PoolSnapshot;
use crate::problems::NOT_SENT;
use crate::state::Core;

/// Reading one ENI takes three requests, and IMDS shares its packet allowance with the node's DNS ("Access instance
/// metadata for an EC2 instance" in the EC2 User Guide).
const MAX_ENIS_PER_POLL: usize = 4;

impl Core {
    pub(crate) fn resync_pool(&mut self) {
        if self.pod_without_eni().is_some() {
            self.ipam.refresh_enis();
        }
        if matches!(self.ipam.trunk_state(self.now), TrunkState::LeftToController(_)) {
            self.emit(Effect::ReadImds);
        }
    }

    /// Tells ipam how many pods need an address. These are the waiting ADDs, and the pods that are scheduled to the
    /// node but have no lease yet.
    pub(crate) fn announce_demand(&mut self) {
        let mut demands = std::mem::take(&mut self.pass.demand);
        let mut expected: BTreeSet<_> = self.cluster.store.pending_pods().collect();
        for lease in self.ipam.leases().values() {
            expected.remove(&lease.pod);
        }
        for team in expected.into_iter().filter_map(|pod| self.team_of_new_pod(pod).ok()) {
            demands.of(PoolId::of_team(team.as_deref())).expected += 1;
        }
        demands.default.warm_cards = self.cards_for_warm_pool();
        if self.availability.is_starved {
            demands.default.waiting = demands.default.waiting.max(1);
        }
        self.ipam.set_demand(demands.default);
        self.ipam.set_team_demand(demands.teams);
    }

    /// A call that changes EC2 is made only if the checkpoint records it. Otherwise a crash could leak its result.
    pub(crate) fn start_ec2_calls(&mut self) {
        for call in std::mem::take(&mut self.pass.planned_calls) {
            match self.health.failure(HealthCheck::Checkpoint) {
                Some(problem) if call.action().mutates() => {
                    let message = problem.cause.clone();
                    let error = CallError { failure: Failure::Throttled, code: NOT_SENT.into(), message };
                    self.ipam.finish(call, Err(error), self.now);
                }
                _ => self.emit(Effect::CallEc2(call)),
            }
        }
    }

    pub(crate) fn on_ec2_result(&mut self, request: Request, result: Result<Reply, CallError>) {
        if request != Request::DescribeEnis || result.is_err() {
            return self.ipam.finish(request, result, self.now);
        }
        let before = PoolSnapshot::of(&self.ipam);
        self.ipam.finish(request, result, self.now);
        self.observe(Observation::PoolDrift(before.drift_to(&PoolSnapshot::of(&self.ipam))));
    }

    /// IMDS shows what other programs have changed on the ENIs, so that an idle node does not have to poll EC2.
    pub(crate) fn on_imds_snapshot(&mut self, snapshot: Result<ImdsSnapshot, Problem>) {
        let Some(snapshot) = self.health.record(HealthCheck::Imds, snapshot) else { return };
        let is_new = |mac| {
            !self.imds.snapshot.macs.contains(mac)
                && self.ipam.enis().all(|attached| attached.eni.mac != *mac)
        };
        if snapshot.macs.iter().any(is_new) {
            self.ipam.refresh_enis();
        }
        self.imds.snapshot = snapshot;

        // The primary ENI is read every time, since pods may inherit its security groups. The other ENIs are read in
        // rotation.
        let with_ip = self.ipam.enis().filter(|attached| attached.eni.address.is_some());
        let (primary, mut others): (Vec<_>, Vec<_>) = with_ip.partition(|attached| attached.is_primary());
        let first = self.imds.next_eni % others.len().max(1);
        others.rotate_left(first);
        self.imds.next_eni = first + MAX_ENIS_PER_POLL - 1;
        let enis = primary.into_iter().chain(others).take(MAX_ENIS_PER_POLL);
        let enis = enis.map(|attached| (attached.eni.id.clone(), attached.eni.mac)).collect();
        self.emit(Effect::ReadImdsEnis(enis));
    }

    /// Only one flush runs at a time, since each reads the whole of conntrack.
    pub(crate) fn start_flush(&mut self) {
        if self.progress.is_flushing {
            return;
        }
        let ipv4 = self.ipam.take_cooled(self.now);
        if !ipv4.is_empty() {
            self.progress.is_flushing = true;
            self.emit(Effect::Flush { ipv6: self.ipam.cooling_ipv6(&ipv4), ipv4 });
        }
    }

    pub(crate) fn on_flushed(&mut self, addresses: &[Ipv4Addr], result: Result<(), Problem>) {
        let succeeded = self.health.record(HealthCheck::Flush, result).is_some();
        self.ipam.finish_flush(addresses, succeeded, self.now);
        self.progress.is_flushing = false;
    }
}
