//! The output of `eniac status --json`. Keys may be added, but are never removed or given another meaning.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::PathBuf;

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::ec2::BlockKind;
use crate::fault::Finding;
use crate::traffic::Counts;
use crate::{Branch, CardIndex, DeviceIndex, EniId, EniKind, GroupId, Mac, Problem, SubnetId};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: u32,
    /// Whether a pod would get an address now.
    pub ready: bool,
    pub problems: Vec<Problem>,
    /// Advice that does not block any pod.
    pub notices: Vec<Problem>,
    /// The details are absent while the agent is starting.
    #[serde(flatten)]
    pub details: Option<Details>,
}

impl Status {
    pub const VERSION: u32 = 1;
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Details {
    pub node: Node,
    pub network: Network,
    pub addresses: Addresses,
    /// The default pool, followed by the pool of each team that has an ENI or a pod on the node.
    #[serde(default)]
    pub pools: Vec<Pool>,
    pub cards: Vec<Card>,
    pub pcie_roots: Vec<PcieRoot>,
    /// The faults of the EFAs and ENIs. Each is also one of the status's `problems`.
    pub faults: Vec<Finding>,
    pub prefix_lists: Vec<PrefixList>,
    pub enis: Vec<Eni>,
    pub pods: Vec<Pod>,
    pub unavailable: Vec<Unavailable>,
    pub nat: Nat,
    pub flow_cache: FlowCache,
    pub direct_path: DirectPath,
    pub network_policy: NetworkPolicy,
    /// The traffic of all pods since the maps were created, by destination class.
    #[serde(default)]
    pub traffic: BTreeMap<String, Counts>,
    pub drops: BTreeMap<String, u64>,
    pub events: BTreeMap<String, u64>,
    pub repairs: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Node {
    pub instance_id: String,
    pub instance_type: String,
    pub zone: String,
    pub address: Ipv4Addr,
}

/// The subnets and security groups that new pods of the default pool get.
#[derive(Debug, Serialize, Deserialize)]
pub struct Network {
    pub eniconfig: Option<String>,
    pub subnets: Vec<SubnetId>,
    pub security_groups: Vec<GroupId>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pool {
    /// The name of the team's ENIConfig, or null for the default pool.
    pub team: Option<String>,
    pub subnets: Vec<SubnetId>,
    pub security_groups: Vec<GroupId>,
    /// The flows that get the node's SNAT: `node` for all, `none`, or those to a list of ranges.
    pub snat: String,
    pub enis: usize,
    pub pods: usize,
    pub free: usize,
    pub cooling: usize,
    /// The number of pods that are bound to the node, and have no address yet.
    pub pending: usize,
    /// Why those pods get no address, if they do not.
    pub problem: Option<Problem>,
}

/// `free`, `capacity` and `remaining` are for pods of the default pool. The other counts cover all pools.
#[derive(Debug, Serialize, Deserialize)]
pub struct Addresses {
    pub assigned: usize,
    pub free: usize,
    pub cooling: usize,
    /// The number of ADDs that wait for an address.
    pub waiting: usize,
    /// How many pod addresses the node's slots can hold, if no subnet runs out.
    pub capacity: usize,
    /// How many more pods can get an address. While something other than a cordon keeps the pool from growing, only
    /// the addresses that the node holds are counted.
    pub remaining: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Card {
    pub card: CardIndex,
    pub slots: u16,
    pub slots_used: usize,
    /// The number of slots, free or used, that the instance type and the settings allow for ENIs with pods.
    pub slots_allowed: u16,
    pub carries_ip: bool,
    pub pods: usize,
    pub reserved: bool,
    pub efa_device: Option<String>,
    pub numa_node: Option<u16>,
    pub pcie_root: Option<String>,
    /// The card's bandwidth group, named by the lowest index among the cards that share `ip_mbps`.
    pub group: CardIndex,
    /// The group's IP bandwidth in Mbit/s, or 0 if it is not known.
    pub ip_mbps: u32,
    pub egress: Budget,
    pub ingress: Budget,
}

/// A PCIe root that has an accelerator, an EFA or an ENA.
#[derive(Debug, Serialize, Deserialize)]
pub struct PcieRoot {
    pub name: String,
    pub numa_node: Option<u16>,
    pub cards: Vec<CardIndex>,
    pub devices: Vec<PciDevice>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PciDevice {
    /// `gpu`, `neuron`, `efa` or `ena`.
    pub kind: String,
    pub address: String,
    /// A GPU's UUID, an EFA's RDMA device or an ENA's link.
    pub name: Option<String>,
    pub card: Option<CardIndex>,
    /// The pods to which kubelet has given the device.
    pub pods: Vec<String>,
}

/// The answer to [`Request::EfaHolders`](crate::protocol::Request::EfaHolders).
#[derive(Debug, Serialize, Deserialize)]
pub struct EfaHolders {
    /// The pods to which kubelet has given each EFA, by the name of its RDMA device.
    pub pods_by_device: BTreeMap<String, Vec<String>>,
    /// Where the agent finds sysfs, which has the EFAs' counters.
    pub sysfs: PathBuf,
}

impl Default for EfaHolders {
    fn default() -> Self {
        Self { pods_by_device: BTreeMap::new(), sysfs: "/sys".into() }
    }
}

/// A managed prefix list that a setting names.
#[derive(Debug, Serialize, Deserialize)]
pub struct PrefixList {
    pub name: String,
    /// The number of ranges that were last read, or null if the list has never been read.
    pub ranges: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Budget {
    /// The budget, or null if there is no limit.
    pub bits_per_second: Option<u64>,
    /// Whether packets that exceed the budget are delayed before any are dropped.
    pub paced: bool,
    /// The packets dropped since the maps were created.
    pub dropped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Eni {
    pub id: EniId,
    pub card: CardIndex,
    pub device: DeviceIndex,
    #[serde(rename = "type")]
    pub kind: EniKind,
    pub mac: Mac,
    pub link: Option<String>,
    /// The name of the ENIConfig of a team's ENI.
    pub team: Option<String>,
    pub subnet: SubnetId,
    pub security_groups: Vec<GroupId>,
    pub address: Option<Ipv4Addr>,
    /// Secondary addresses as /32s, and prefixes.
    pub blocks: Vec<Ipv4Net>,
    pub ipv6_address: Option<Ipv6Addr>,
    pub ipv6_prefixes: Vec<Ipv6Net>,
    /// `serving` if the ENI takes new pods, or else the reason why it does not.
    pub state: String,
    pub pods: usize,
    pub free: usize,
    /// The same values as [`Pod::flow_cache`]. It is null unless eniac manages the ENI and its link has carrier.
    pub flow_cache: Option<String>,
    /// `off`, `xdp` or `tc`.
    pub guard: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pod {
    pub name: String,
    /// The first of `addresses`.
    pub address: IpAddr,
    pub addresses: Vec<IpAddr>,
    /// The egress-only address, with which the pod reaches the IP family that it lacks.
    pub egress_address: Option<IpAddr>,
    pub eni: Option<EniId>,
    /// The name of the ENIConfig of a team's pod.
    pub team: Option<String>,
    pub veth: String,
    pub container_id: String,
    /// `on` if the pod's flows are cached, or else the reason why they are not.
    pub flow_cache: String,
    /// The source addresses that a striped pod's new flows use in rotation.
    pub lanes: Option<Vec<Ipv4Addr>>,
    /// The branch ENI of a pod that has its own security groups. `eni` is then the trunk.
    pub branch: Option<Branch>,
    /// `ingress` and `egress`, if a network policy restricts the pod in that direction.
    pub network_policy: Vec<String>,
}

/// An offering that has failed recently. A field that is null matches any value.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Unavailable {
    pub card: Option<CardIndex>,
    pub subnet: Option<SubnetId>,
    pub kind: Option<BlockKind>,
    pub eni: Option<EniId>,
    /// Whether only a trunk is unavailable.
    pub trunk: bool,
    /// The name of a team's ENIConfig, if only that team is affected.
    pub team: Option<String>,
    pub code: String,
    pub message: String,
    pub until: jiff::Timestamp,
}

/// The usage of the NAT tables at the last sweep.
#[derive(Debug, Serialize, Deserialize)]
pub struct Nat {
    pub enabled: bool,
    pub pod_flows: u32,
    /// The records that cannot be evicted.
    pub pod_established: u32,
    pub pod_capacity: u32,
    pub host_flows: u32,
    pub host_established: u32,
    pub host_capacity: u32,
}

/// `entries` and `connections` are from the last sweep. The counters are packets since the maps were created.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct FlowCache {
    pub enabled: bool,
    pub entries: u32,
    pub capacity: u32,
    /// The number of connections that have been cached.
    pub connections: u32,
    pub connection_capacity: u32,
    pub hits: u64,
    pub misses: u64,
    pub learned: u64,
    pub not_cached: BTreeMap<String, u64>,
}

/// `opened` and `packets` count from when the maps were created, and `released` from when this agent started.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DirectPath {
    /// Whether new flows take the direct path, unless an exception covers them.
    pub enabled: bool,
    /// The Service ports whose endpoints eniac picks.
    pub service_ports: usize,
    pub exceptions: Vec<DirectException>,
    pub opened: u64,
    /// The packets that were forwarded by a direct flow's record, and so were neither hits nor misses of the cache.
    pub packets: u64,
    /// The open flows that were given to conntrack.
    pub released: u64,
}

/// Traffic that takes the stack path, because one of the node's rules could affect it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DirectException {
    pub traffic: String,
    pub rule: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct NetworkPolicy {
    /// `enforce`, `audit` or `off`. It is `off` while another program enforces network policy.
    pub mode: String,
    /// The number of policies in the cluster.
    pub policies: usize,
    /// The number of this node's pods that a policy restricts.
    pub pods: usize,
    /// The entries of the compiled rules, and how many the rules in use may have.
    pub entries: usize,
    pub capacity: usize,
    pub watches_all_pods: bool,
}
