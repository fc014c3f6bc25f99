//! What `eniac-core`, which makes the decisions, asks of `eniac-datapath`, which changes the kernel, and what the
//! datapath reports back.

mod desired;
mod drift;
mod policy;
mod reports;

pub use desired::{DesiredCard, DesiredEni, DesiredPod, DesiredState, DestinationClasses, Snat};
pub use drift::{DriftEvent, HostEvent, Part, VethRepair};
pub use eniac_common::{
    ClusterPolicies, Decision, Direct, EniRole, Guard, MAX_POLICY_RULES, PolicyAction, PolicyPod, PortRange,
    RuleKey, RuleSet, Timeouts,
};
pub use policy::{PolicyChanges, PolicyUpdate, PreviousPolicy, RuleLabel, RulePrefix};
pub use reports::{
    BranchFault, BranchFaults, CardStats, DatapathStats, HostReport, LinkReport, LinksReport, NatUsage,
    PreviousRanges, TableUsage,
};

/// How the programs are attached to a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachMode {
    Tcx,
    Clsact,
}

impl AttachMode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcx => "tcx",
            Self::Clsact => "clsact",
        }
    }
}
