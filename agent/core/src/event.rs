//! The inputs of the core: the events that the daemon passes to it, and the results of its operations.

use std::collections::BTreeMap;
use std::fmt;
use std::net::Ipv4Addr;

use eniac_model::aws_node::CleanupReport;
use eniac_model::cluster::ClusterEvent;
use eniac_model::datapath::{BranchFaults, HostEvent, HostReport, LinksReport, NatUsage, Part};
use eniac_model::destinations::{PrefixList, PrefixListError};
use eniac_model::hardware::{Allocations, DeviceCounters, Devices, GpuIdentities};
use eniac_model::link::{LinkId, RoutedLink};
use eniac_model::protocol::Request;
use eniac_model::settings::LiveSettings;
use eniac_model::{EniId, ImdsSnapshot, ImdsView, Problem, SubnetId, ec2};
use ipnet::Ipv4Net;

use crate::health::HealthCheck;

/// Names one request at the agent's socket. A later request has a larger id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

impl fmt::Display for RequestId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

#[derive(Debug)]
pub enum Event {
    /// A batch of events has ended, or the time of [`Core::next_tick`](crate::Core::next_tick) has come.
    Tick,
    /// The result of the [`Operation`](crate::Operation) that the core has just asked for.
    Done(Outcome),
    Request(RequestId, Request),
    /// The client has closed its connection, and needs no reply.
    RequestCancelled(RequestId),
    Cluster(ClusterEvent),
    /// The Node's annotations have been read again.
    Settings(LiveSettings),
    Host(HostEvent),
    /// The devices in sysfs have changed.
    Devices(Devices),
    GpuIdentities(GpuIdentities),
    DeviceCounters(DeviceCounters),
    AllocationsListed(Result<Allocations, Problem>),
    PrefixListRead(PrefixList, Result<Vec<Ipv4Net>, PrefixListError>),
    Ec2(ec2::Request, Result<ec2::Reply, ec2::CallError>),
    Imds(Result<ImdsSnapshot, Problem>),
    ImdsEni(EniId, ImdsView),
    SubnetCidr(SubnetId, Ipv4Net),
    /// The result of telling the network policy agent of this ADD's pod, or of annotating the pod with its address.
    PodRegistered(RequestId, Result<(), Problem>),
    Flushed(Vec<Ipv4Addr>, Result<(), Problem>),
    /// A sweep of the NAT tables has ended. Its result says how full they are.
    Swept(Result<NatUsage, Problem>),
    AwsNodeCleanedUp(Result<CleanupReport, Problem>),
    /// The latest result of a job that runs beside the event loop.
    Checked(HealthCheck, Result<(), Problem>),
}

/// The result of an [`Operation`](crate::Operation). The variants are in the same order as the operations.
#[derive(Debug)]
pub enum Outcome {
    /// Each link's name and ifindex, with the kind of kernel object that drifted. A link that has gone is left out.
    LinksNamed(Vec<(String, u32, Part)>),
    LinksListed(Result<Vec<RoutedLink>, Problem>),
    PreviousPoolFlushed(Result<(), Problem>),
    /// The value is `None` for a veth that does not exist.
    VethsFound(BTreeMap<RequestId, Result<Option<LinkId>, Problem>>),
    HostInspected(Result<HostReport, Problem>),
    LinksReconciled(Result<LinksReport, Problem>),
    CheckpointSaved(Result<(), Problem>),
    PolicyUpdated(Result<(), Problem>),
    /// The addresses of the pods that are in the maps now. Any other requested pod needs
    /// [`Operation::SyncMaps`](crate::Operation::SyncMaps).
    PodsAdded(Vec<Ipv4Addr>),
    MapsSynced(Result<BranchFaults, Problem>),
    AwsCheckpointWritten(Result<(), Problem>),
    SourceCheckMoved(RequestId, Result<(), Problem>),
    /// `None` means that the config does not exist and was not to be created.
    CniConfigReconciled(Option<Result<(), Problem>>),
}
