//! Services and EndpointSlices, cut down to what the direct path and `eniac explain` use, and what the core computes from them.

use std::net::{IpAddr, SocketAddr};

use crate::policy::PortProtocol;

/// A Service that has a ClusterIP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// `namespace/name`.
    pub name: String,
    pub cluster_ips: Vec<IpAddr>,
    /// The `externalIPs`, and the addresses of the Service's load balancer that kube-proxy intercepts.
    pub external_ips: Vec<IpAddr>,
    pub ports: Vec<Port>,
    /// Whether `internalTrafficPolicy` is `Local`.
    pub is_local: bool,
    /// Whether `externalTrafficPolicy` is `Local`.
    pub is_externally_local: bool,
    /// Whether `loadBalancerSourceRanges` limits the clients of the load balancer's addresses.
    pub has_source_ranges: bool,
    pub has_session_affinity: bool,
    /// Whether a label hands the Service to another program than kube-proxy.
    pub has_other_proxy: bool,
}

/// A port of a Service, or the port of an EndpointSlice that has the same name and protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    pub protocol: PortProtocol,
    pub number: u16,
    pub node_port: Option<u16>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndpointSlice {
    /// `namespace/name`, of the slice and of its Service.
    pub name: String,
    pub service: String,
    pub ports: Vec<Port>,
    pub endpoints: Vec<SliceEndpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SliceEndpoint {
    pub address: IpAddr,
    pub is_ready: bool,
    pub is_serving: bool,
    pub is_terminating: bool,
    /// The endpoint's node, which is empty if it has none.
    pub node: Box<str>,
    /// The hints by which a Service's traffic distribution is applied.
    pub for_zones: Box<[Box<str>]>,
    pub for_nodes: Box<[Box<str>]>,
}

/// One address and port of a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frontend {
    pub address: SocketAddr,
    pub protocol: PortProtocol,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Backends {
    /// The endpoints among which new flows are spread. If there are none, new flows go to kube-proxy.
    pub for_new_flows: Vec<SocketAddr>,
    /// The endpoints that keep their open UDP flows. The list is empty for TCP.
    pub serving: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ServiceUpdate {
    /// The frontends that have changed, with `None` for each that is gone. Together with the earlier updates, they
    /// describe every Service.
    Changes(Vec<(Frontend, Option<Backends>)>),
    /// Changes of the Services may go unnoticed until the next update.
    Stale,
}
