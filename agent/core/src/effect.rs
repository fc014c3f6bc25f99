//! The outputs of the core: the work that it asks the daemon to do.

use std::collections::BTreeMap;
use std::collections::{BTreeSet, HashSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use eniac_model::aws_node::CleanupScope;
use eniac_model::cluster::{ClusterSnapshot, CniNodeFeatures, Kind, NodeStatus, PodEvent};
use eniac_model::datapath::{Part, PolicyUpdate, VethRepair};
use eniac_model::destinations::PrefixList;
use eniac_model::link::LinkId;
use eniac_model::metrics::Observation;
use eniac_model::policy::Policy;
use eniac_model::protocol::Response;
use eniac_model::service::ServiceUpdate;
use eniac_model::{EGRESS_RANGE, EniId, Mac, SubnetId, ec2, is_ipv6_egress};
use ipnet::Ipv6Net;
use tracing::Span;

use crate::event::RequestId;

/// EC2 delegates IPv6 prefixes of this length.
const IPV6_PREFIX_LEN: u8 = 80;

/// One piece of work for the daemon. The daemon carries out, in order, the effects that one call of
/// [`Core::step`](crate::Core::step) returns.
#[derive(Debug)]
pub enum Effect {
    /// An operation is always a step's last effect. Its [`Outcome`](crate::Outcome) must be the next event.
    Run(Operation),
    Reply(RequestId, Response),
    /// Reply with [`Core::status`](crate::Core::status), which needs the datapath's counters.
    ReplyWithStatus(RequestId),
    /// Replies with the pods that hold each EFA, by the name of its RDMA device.
    ReplyWithEfaHolders(RequestId, BTreeMap<String, Vec<String>>),
    /// Run the checks of `eniac doctor` that need the agent's IAM role, and reply with their report.
    RunDoctor(RequestId),
    RepairVeth(VethRepair),
    CallEc2(ec2::Request),
    ReadPrefixList(PrefixList),
    /// Ask kubelet which devices each pod has.
    ListAllocations,
    ReadImds,
    ReadImdsEnis(Vec<(EniId, Mac)>),
    /// Ask IMDS for the range of a subnet, by the MAC of an ENI in it.
    FindSubnetCidr(SubnetId, Mac),
    RegisterPod(Registration),
    /// Tell the network policy agent that a pod has gone, and clear the pod's address annotation.
    UnregisterPod {
        pod: String,
        address: IpAddr,
    },
    /// Remove the connection records and conntrack entries of addresses whose cooldown has ended.
    Flush {
        ipv4: Vec<Ipv4Addr>,
        ipv6: Vec<Ipv6Addr>,
    },
    CleanUpAwsNode(CleanupScope),
    /// Remove the filters of AWS's network policy agent from these veths.
    RemovePolicyAgentFilters(Vec<String>),
    /// Watch exactly these of the kinds that network policy needs only at times.
    WatchOnDemand(BTreeSet<Kind>),
    /// Change the endpoints among which the direct path picks.
    UpdateServices(ServiceUpdate),
    /// Report the parts of a policy that eniac cannot enforce as written.
    ReportPolicy(Arc<Policy>),
    /// Store these objects in `cluster.json`, for a start during an outage of the API server.
    SaveCluster(ClusterSnapshot),
    PublishNodeStatus(NodeStatus),
    CreatePodEvent(PodEvent),
    /// Update the node's CNINode object, which tells the resource controller to provide branch ENIs.
    PublishCniNode(CniNodeFeatures),
    /// Record a value in the metrics.
    Observe(Observation),
}

/// Short work on the node itself, which the core waits for.
///
/// An operation that needs the whole desired state or ipam's record borrows it from the core, so that neither is copied.
#[derive(Debug)]
pub enum Operation {
    /// Find the name of each link that has drifted. Each entry is an ifindex and the kind of kernel object that
    /// changed.
    NameLinks(Vec<(u32, Part)>),
    /// List every link with its routes. `expected` are the veths that the leases name.
    ListLinks {
        expected: Vec<String>,
    },
    /// Flush the addresses that earlier pods may have had, after the checkpoint was lost.
    FlushPreviousPool(PreviousPool),
    /// Look up the veths of these ADDs by name.
    FindVeths(Vec<(RequestId, String)>),
    /// Read the node's own addresses, and look for another program that enforces network policy.
    InspectHost,
    /// Bring every link and map to [`Core::desired_state`](crate::Core::desired_state).
    ReconcileLinks,
    SaveCheckpoint,
    /// Change the maps of network policy. An update that turns policy on also needs the desired state.
    UpdatePolicy(PolicyUpdate),
    /// Add [`Core::desired_pod`](crate::Core::desired_pod) of each address to the maps, and change nothing else.
    AddPods(Vec<Ipv4Addr>),
    /// Bring the maps to [`Core::desired_state`](crate::Core::desired_state).
    SyncMaps,
    /// Write the leases to aws-node's checkpoints.
    WriteAwsCheckpoint,
    /// Put a veth's source check ahead of the filters that the network policy agent has just added.
    MoveSourceCheck {
        request: RequestId,
        veth: String,
        link: LinkId,
    },
    /// Keep the CNI config up to date. If there is none, write it only with `create`.
    ReconcileCniConfig {
        create: bool,
    },
}

/// The request to tell the network policy agent of a pod, and to annotate the pod with its address.
#[derive(Debug)]
pub struct Registration {
    pub request: RequestId,
    pub pod: String,
    /// How many interfaces the pod has.
    pub interfaces: u16,
    pub address: IpAddr,
    pub span: Span,
}

/// The addresses that pods on a node with IPv6 may have had under an agent whose checkpoint is lost.
#[derive(Debug)]
pub struct PreviousPool {
    /// The pool as the maps showed it. Each IPv6 entry is the first address of a /80 prefix.
    pub(crate) prefixes: Vec<IpAddr>,
    pub(crate) in_use: HashSet<IpAddr>,
}

impl PreviousPool {
    /// Whether an earlier pod may have had the address, and no pod has it now.
    pub fn is_unused(&self, address: IpAddr) -> bool {
        let was_in_pool = match address {
            IpAddr::V4(address) => EGRESS_RANGE.contains(&address),
            IpAddr::V6(address) => {
                let prefix = Ipv6Net::new_assert(address, IPV6_PREFIX_LEN).network();
                is_ipv6_egress(address) || self.prefixes.contains(&prefix.into())
            }
        };
        was_in_pool && !self.in_use.contains(&address)
    }
}
