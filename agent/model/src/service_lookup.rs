//! What `eniac explain` asks the agent about a Service, and the agent's answer.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::Problem;
use crate::policy::PortProtocol;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServiceQuery {
    /// Finds the Service of this `namespace/name`.
    Name(String),
    /// Finds the Service with this ClusterIP, or the one that kube-proxy serves at this address and port.
    Destination {
        address: IpAddr,
        port: Option<(PortProtocol, u16)>,
        /// Whether the address is a node's, and so has the NodePorts.
        is_node: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceDescription {
    /// `namespace/name`.
    pub name: String,
    /// Each port at each ClusterIP. For a NodePort or an external address, only the port that it leads to is listed.
    pub frontends: Vec<FrontendDescription>,
    /// Whether the Service was found by a NodePort or an external address.
    pub is_external: bool,
    /// Whether a network policy of the cluster could deny ingress to an endpoint on another node.
    pub may_deny_ingress: bool,
    /// The program that enforces network policy, if that is not eniac.
    pub other_enforcer: Option<String>,
    /// Why the endpoints in `frontends` may not be the ones that a flow gets.
    pub doubt: Option<Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrontendDescription {
    pub address: SocketAddr,
    pub protocol: PortProtocol,
    /// The port's name, which may be empty.
    pub name: String,
    /// The endpoints among which this node spreads new flows, or why there are none.
    pub endpoints: Result<Vec<ChosenEndpoint>, Problem>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ChosenEndpoint {
    pub address: SocketAddr,
    /// The endpoint's node, which is empty if it has none.
    pub node: String,
}
