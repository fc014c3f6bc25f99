//! What the datapath finds when it reads or changes the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use eniac_common::Guard;
use ipnet::Ipv4Net;

use crate::hardware::PciDevice;
use crate::status::{DirectPath, FlowCache};
use crate::traffic::Counts;
use crate::{CardIndex, EniId, Problem};

/// The facts about the node that the desired state depends on.
#[derive(Clone, Debug)]
pub struct HostReport {
    /// The IPv4 addresses of the node's own links.
    pub addresses: BTreeSet<Ipv4Addr>,
    /// Another program that enforces network policy on the node, followed by what shows that it does.
    pub policy_enforcer: Result<Option<String>, Problem>,
}

/// The destination ranges that an earlier agent left in the maps.
#[derive(Clone, Debug, Default)]
pub struct PreviousRanges {
    pub striped: Vec<Ipv4Net>,
    pub excluded: Vec<Ipv4Net>,
}

/// The result of reconciling every ENI's link.
#[derive(Clone, Debug, Default)]
pub struct LinksReport {
    /// An ENI that has no link has no entry.
    pub links: BTreeMap<EniId, LinkReport>,
    /// Whether a new link was skipped because udev has not renamed it yet.
    pub awaits_rename: bool,
    pub branch_faults: BranchFaults,
}

#[derive(Clone, Debug)]
pub struct LinkReport {
    pub name: String,
    pub index: u32,
    /// Whether the eBPF programs are attached to the link, and its gateway is in their maps.
    pub is_set_up: bool,
    /// Whether the link is set up and has carrier.
    pub is_ready: bool,
    pub error: Option<Problem>,
    pub guard: Guard,
    pub pci: Option<PciDevice>,
}

/// The faults of pods, by the pod's IPv4 address.
pub type BranchFaults = BTreeMap<Ipv4Addr, BranchFault>;

/// Why a branch pod, or a pod that needs the source check, cannot be relied on.
#[derive(Clone, Debug)]
pub enum BranchFault {
    /// The gateway has not answered ARP on the branch's VLAN.
    NoGateway,
    /// The ARP request could not be sent, for this reason.
    CannotSendArp(String),
    /// The programs that enforce strict mode or network policy, or check the IPv6 source address, are not on the pod's
    /// veth.
    NoSourceCheck(Problem),
}

/// How full the tables of connection records were at the last sweep.
#[derive(Clone, Copy, Debug, Default)]
pub struct NatUsage {
    pub pods: TableUsage,
    pub host: TableUsage,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TableUsage {
    pub flows: u32,
    /// The records that cannot be evicted.
    pub established: u32,
    pub capacity: u32,
}

/// The datapath's part of the status. Packet counts are totals since the maps were created.
#[derive(Debug, Default)]
pub struct DatapathStats {
    pub flow_cache: FlowCache,
    pub direct_path: DirectPath,
    /// For each link's name, `on` if its flows are cached, or else the reason why they are not.
    pub link_caching: BTreeMap<String, &'static str>,
    pub cards: BTreeMap<CardIndex, CardStats>,
    /// The traffic of all pods, by the label of its destination class.
    pub traffic: BTreeMap<String, Counts>,
    pub drops: BTreeMap<String, u64>,
    pub events: BTreeMap<String, u64>,
    /// The repairs since this agent started, by the kind of kernel object ([`Part`](super::Part)).
    pub repairs: BTreeMap<String, u64>,
    pub notices: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct CardStats {
    pub is_paced: bool,
    /// The packets that were dropped for exceeding the card's budget.
    pub egress_drops: u64,
    pub ingress_drops: u64,
}
