//! The changes that bring the maps of network policy up to date.

use std::net::IpAddr;

use eniac_common::{ClusterPolicies, Decision, PolicyMode, PolicyPod, RuleKey};
use ipnet::IpNet;

/// What the maps held when the agent started.
#[derive(Clone, Copy, Debug, Default)]
pub struct PreviousPolicy {
    pub mode: PolicyMode,
    pub cluster: ClusterPolicies,
    /// The first id that no earlier agent has used.
    pub next_id: u32,
}

#[derive(Debug)]
pub enum PolicyUpdate {
    /// No policy applies to any pod, so the programs are to do no work for policy, and its maps are to be empty.
    Off(ClusterPolicies),
    /// The previous agent's rules stay in force, in this mode.
    KeepPrevious(PolicyMode),
    Apply(PolicyChanges),
}

/// The datapath applies the fields in this order. After each single write, every pod has either its whole old policy
/// or its whole new policy.
#[derive(Debug, Default)]
pub struct PolicyChanges {
    pub mode: PolicyMode,
    /// An id above every id in these changes.
    pub next_id: u32,
    /// The peer table that `peers` belong to. Every id below it is from an earlier agent or an abandoned attempt.
    pub peer_table: u32,
    pub names: Vec<(u32, RuleLabel)>,
    pub rules: Vec<(RulePrefix, Decision)>,
    /// The new class of each range, or `None` if its entry is to be removed.
    pub peers: Vec<(IpNet, Option<u32>)>,
    /// The policy of every address of a pod that a policy selects, if any of that has changed. A direction that is
    /// closed is written before anything else, because its former rules are no longer kept up to date.
    pub pods: Option<Vec<(IpAddr, PolicyPod)>>,
    pub removed_rules: Vec<RulePrefix>,
    pub removed_names: Vec<u32>,
    /// Whether to remove the entries whose ids are below `peer_table`.
    pub removes_earlier_tables: bool,
}

impl PolicyChanges {
    pub fn is_empty(&self) -> bool {
        !self.changes_verdicts()
            && !self.removes_earlier_tables
            && self.names.is_empty()
            && self.rules.is_empty()
            && self.removed_rules.is_empty()
            && self.removed_names.is_empty()
    }

    /// Whether any connection could get another verdict.
    pub fn changes_verdicts(&self) -> bool {
        self.pods.is_some() || !self.peers.is_empty()
    }
}

/// An entry's key in the map `policy_rules`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RulePrefix {
    pub key: RuleKey,
    pub length: u32,
}

/// How `eniac explain` and `eniac monitor` name a rule.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuleLabel {
    pub policy: String,
    pub rule: String,
}
