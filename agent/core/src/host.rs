//! What the core knows of the node's links, as the datapath last reported them.

use std::collections::BTreeMap;

use eniac_model::EniId;
use eniac_model::datapath::{BranchFaults, EniRole, LinkReport, NatUsage};
use eniac_model::settings::CardRules;
use ipnet::Ipv4Net;

/// Everything that decides how the ENIs' links are set up. The links are reconciled when this changes.
#[derive(Debug, PartialEq, Eq)]
pub struct LinkInputs {
    /// Each ENI that has an IP address, with its role and the range of its subnet.
    pub enis: Vec<(EniId, EniRole, Option<Ipv4Net>)>,
    pub cards: CardRules,
}

#[derive(Default)]
pub struct Host {
    /// Whether the node has had IPv6 since it booted.
    pub has_ipv6: bool,
    /// The state of each ENI's link. The map is empty until the links have been reconciled once.
    pub links: BTreeMap<EniId, LinkReport>,
    /// The inputs with which the links were last reconciled, or `None` if the links must be reconciled again.
    pub reconciled_for: Option<LinkInputs>,
    /// Whether a new link is waiting for udev to rename it.
    pub awaits_rename: bool,
    pub branch_faults: BranchFaults,
    pub nat_usage: NatUsage,
    /// See [`HostReport::policy_enforcer`](eniac_model::datapath::HostReport::policy_enforcer).
    pub policy_enforcer: Option<String>,
}

impl Host {
    pub fn is_eni_link(&self, index: u32) -> bool {
        self.links.values().any(|link| link.index == index)
    }
}
