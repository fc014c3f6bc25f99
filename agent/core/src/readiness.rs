//! Whether the node can serve pods, and the list of problems that says why not.

use eniac_ipam::{AttachedEni, Pool, Scope, Shortage};
use eniac_model::Problem;
use eniac_model::metrics::Observation;

use crate::effect::Operation;
use crate::health::HealthCheck;
use crate::problems::{self, NOT_SENT};
use crate::state::Core;

impl Core {
    /// Whether a pod would get an address now.
    pub(crate) fn is_ready(&self) -> bool {
        self.progress.has_cni_config && self.why_not_ready().is_none() && self.ipam.default_pool().is_ready()
    }

    /// Answers CNI's STATUS. A runtime treats a failure as a broken node, so a pool that is merely growing passes.
    pub(crate) fn why_adds_would_fail(&self) -> Option<Problem> {
        let is_growing = self.ipam.default_pool().shortage().is_none() && !self.ipam.leases().is_empty();
        if self.is_ready() || (is_growing && self.why_not_ready().is_none()) {
            return None;
        }
        Some(self.why_no_address().unwrap_or_else(problems::starting))
    }

    /// Answers the readiness probe. A lack of addresses does not fail it, or one full node would block a rollout.
    pub(crate) fn why_not_serving(&self) -> Option<Problem> {
        if self.host.links.is_empty() {
            return Some(self.why_no_address().unwrap_or_else(problems::starting));
        }
        self.why_not_ready()
    }

    fn why_not_ready(&self) -> Option<Problem> {
        self.health.why_not_ready().cloned().or_else(|| self.why_policies_are_unknown())
    }

    /// Returns the likeliest reason that a pod of the default pool gets no address.
    pub(crate) fn why_no_address(&self) -> Option<Problem> {
        self.why_pool_has_no_address(self.ipam.default_pool())
    }

    pub(crate) fn why_pool_has_no_address(&self, pool: Pool<'_>) -> Option<Problem> {
        self.why_not_ready().or_else(|| self.pod_problems(pool).into_iter().next())
    }

    /// The Node becomes Ready when the CNI config appears, so the config is first written when a pod could be served.
    pub(crate) fn reconcile_cni_config(&mut self) {
        if !self.progress.has_cni_config {
            let create = self.ipam.default_pool().is_ready() && self.health.why_adds_are_refused().is_none();
            self.run(Operation::ReconcileCniConfig { create });
        }
    }

    pub(crate) fn on_cni_config_reconciled(&mut self, result: Option<Result<(), Problem>>) {
        if let Some(result) = result {
            self.health.record(HealthCheck::CniConfig, result);
            self.progress.has_cni_config = true;
        }
    }

    /// Records the agent's start in the metrics, the first time that the links are set up and the node is healthy.
    pub(crate) fn observe_start(&mut self) {
        if !self.progress.has_started && !self.host.links.is_empty() && self.health.why_not_ready().is_none()
        {
            self.progress.has_started = true;
            self.observe(Observation::Started);
        }
    }

    pub(crate) fn log_new_problems(&mut self) {
        let problems = self.problems();
        for problem in problems.iter().filter(|problem| !self.progress.logged_problems.contains(problem)) {
            tracing::error!("{problem}");
        }
        if problems.is_empty() && !self.progress.logged_problems.is_empty() {
            tracing::info!("no problem remains");
        }
        self.progress.logged_problems = problems;
    }

    /// Returns each problem once.
    pub(crate) fn problems(&self) -> Vec<Problem> {
        let mut all = self.pod_problems(self.ipam.default_pool());
        all.extend(self.team_problems());
        all.extend(self.faults.findings().map(|finding| finding.problem.clone()));
        all.extend(self.prefix_lists.problems().cloned());
        all.extend(self.allocations.problem(self.now).filter(|_| self.places_by_devices()));

        let mut distinct = Vec::new();
        for problem in all {
            if !distinct.contains(&problem) {
                distinct.push(problem);
            }
        }
        distinct
    }

    /// Returns the problems that may keep a pod of this pool from getting an address, with the likeliest first.
    fn pod_problems(&self, pool: Pool<'_>) -> Vec<Problem> {
        let Self { ipam, now, .. } = self;
        let mut all = Vec::new();
        if let Some(shortage) = pool.shortage().filter(|shortage| !self.only_lacks_spares(pool, shortage)) {
            all.push(self.explain_shortage(pool, shortage));
        }
        all.extend(self.health.failures().cloned());
        let failed_calls = ipam
            .faults()
            .filter(|(action, error)| error.code != NOT_SENT && problems::matters(*action, error));
        all.extend(failed_calls.map(|(action, error)| problems::failed_call(action, error)));
        all.extend(ipam.enis().filter_map(|attached| self.link_problem(attached)));
        all.extend(self.pod_without_eni());
        all.extend(self.cluster.effective.problems.iter().cloned());
        all.extend(self.policy_problems());
        all.extend(self.branch_problems());
        all.extend(problems::no_ipv6_egress(ipam));
        all.extend(problems::trunk_problem(ipam, *now));
        all
    }

    pub(crate) fn explain_shortage(&self, pool: Pool<'_>, shortage: &Shortage) -> Problem {
        problems::shortage(shortage, pool, &self.cluster.effective, &self.identity, self.now)
    }

    /// Whether the shortage only means that a nearly full node has no slot for an ENI with more warm addresses. Such a
    /// shortage is not reported as a problem.
    fn only_lacks_spares(&self, pool: Pool<'_>, shortage: &Shortage) -> bool {
        *shortage == Shortage::NoSlot
            && pool.counts().free > 0
            && !self.ipam.recent_failures(self.now).any(|(scope, _)| matches!(scope, Scope::Card(_)))
    }

    /// A branch pod that is still being added is expected to lack its gateway, and is left out.
    fn branch_problems(&self) -> impl Iterator<Item = Problem> {
        let is_being_added = |address| {
            let mut branches =
                self.endpoints.pending_adds().filter_map(|(endpoint, _)| endpoint.owner.branch);
            branches.any(|branch| branch.address == address)
        };
        let faults = self.host.branch_faults.iter().filter(move |(address, _)| !is_being_added(**address));
        faults.map(|(address, fault)| problems::branch_fault(self.main_address_at(*address), fault))
    }

    pub(crate) fn pod_without_eni(&self) -> Option<Problem> {
        // Until the ENIs are first listed, no lease that was rebuilt from a veth has an ENI, so nothing is reported.
        self.ipam.primary()?;
        let (key, lease) = self.ipam.leases().iter().find(|(_, lease)| lease.eni.is_none())?;
        let address = self.main_address_at(*key);
        Some(Problem::new(
            format!("the pod behind {} has {address}, which EC2 shows on no ENI of this node", lease.veth),
            "If its ENI was detached, restart the pod. Otherwise EC2's answer is stale, and eniac keeps checking.",
        ))
    }

    fn link_problem(&self, attached: &AttachedEni) -> Option<Problem> {
        let eni = &attached.eni;
        let link = self.host.links.get(&eni.id);
        if let Some(problem) = link.and_then(|link| link.error.clone()) {
            return Some(problem);
        }
        let is_overdue =
            link.is_some() && !attached.is_usable_soon(self.now) && self.ipam.configures(attached);
        if is_overdue && self.ipam.subnet_cidr(&eni.subnet).is_none() {
            let cause = format!("neither EC2 nor IMDS has reported the CIDR range of {}", eni.subnet);
            return Some(Problem::new(cause, "Allow ec2:DescribeSubnets for eniac's role."));
        }
        self.why_eni_is_down(attached)
    }
}
