//! Compatibility with aws-node: removing its rules after a take-over, and keeping its checkpoints (the files in which
//! aws-node records each pod's address) current.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use eniac_model::aws_node::{CleanupReport, CleanupScope};
use eniac_model::{EniId, Problem};

use crate::effect::{Effect, Operation};
use crate::health::HealthCheck;
use crate::state::{CleanupState, Core};

impl Core {
    /// aws-node's rules are removed only once the eBPF programs serve every pod that relied on those rules.
    pub(crate) fn start_aws_node_cleanup(&mut self) {
        let is_set_up = |eni: Option<&EniId>| {
            eni.and_then(|eni| self.host.links.get(eni)).is_some_and(|link| link.is_set_up)
        };
        if self.progress.aws_node_cleanup != CleanupState::Due
            || self.health.why_adds_are_refused().is_some()
            || !self.host.branch_faults.is_empty()
            || !is_set_up(self.ipam.primary().map(|primary| &primary.eni.id))
            || !self.ipam.leases().values().all(|lease| is_set_up(lease.eni.as_ref()))
        {
            return;
        }
        let enis =
            self.ipam.enis().filter(|attached| !attached.is_primary() && self.ipam.configures(attached));
        let scope = CleanupScope {
            node_address: self.identity.address,
            enis: enis
                .flat_map(|attached| both_families(attached.eni.address, attached.eni.ipv6_address))
                .collect(),
            pods: self
                .ipam
                .leases()
                .iter()
                .flat_map(|(key, lease)| both_families(Some(*key), lease.ipv6))
                .collect(),
        };
        self.progress.aws_node_cleanup = CleanupState::Running;
        self.emit(Effect::CleanUpAwsNode(scope));
    }

    pub(crate) fn on_aws_node_cleaned_up(&mut self, result: Result<CleanupReport, Problem>) {
        self.progress.aws_node_cleanup = CleanupState::Unfinished;
        let Some(report) = self.health.record(HealthCheck::AwsNodeCleanup, result) else { return };
        if report.removed > 0 {
            tracing::info!("took the node over from aws-node, and removed {} of its rules", report.removed);
        }
        // `is_holding` means that netfilter still translates some connections, so a later cleanup has more to do.
        if !report.is_holding {
            self.progress.aws_node_cleanup = CleanupState::Done;
        }
    }

    pub(crate) fn retry_aws_node_cleanup(&mut self) {
        if self.progress.aws_node_cleanup == CleanupState::Unfinished {
            self.progress.aws_node_cleanup = CleanupState::Due;
        }
    }

    /// AWS's network policy agent counts a multi-NIC pod's interfaces in aws-node's checkpoints
    /// (`getInterfaceCountFromBackupFile` in its `pkg/ebpf/bpf_client.go`). On such a node an ADD must wait until those
    /// checkpoints are written.
    pub(crate) fn policy_agent_reads_checkpoint(&self) -> bool {
        self.settings.multi_nic && self.settings.policy_agent_mode.is_some()
    }

    /// Writes the leases to aws-node's checkpoints. If aws-node is then started without a hand-back, it gives no
    /// running pod's address to another pod.
    pub(crate) fn write_aws_checkpoint(&mut self) {
        // Without the kernel's list of veths, the leases may lack pods that aws-node's checkpoints still have.
        if !self.policy_agent_reads_checkpoint() && self.health.failure(HealthCheck::Veths).is_none() {
            self.run(Operation::WriteAwsCheckpoint);
        }
    }

    pub(crate) fn on_aws_checkpoint_written(&mut self, result: Result<(), Problem>) {
        let check = if self.policy_agent_reads_checkpoint() {
            HealthCheck::PolicyAgentCheckpoint
        } else {
            HealthCheck::AwsNodeCheckpoint
        };
        self.health.record(check, result);
    }
}

fn both_families(ipv4: Option<Ipv4Addr>, ipv6: Option<Ipv6Addr>) -> impl Iterator<Item = IpAddr> {
    ipv4.map(IpAddr::V4).into_iter().chain(ipv6.map(IpAddr::V6))
}
