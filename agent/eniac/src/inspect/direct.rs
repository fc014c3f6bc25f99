//! Predicts whether a new flow takes the direct path, for `eniac explain`.

use std::net::{IpAddr, SocketAddr};

use eniac_common::{Flow, Protocol};
use eniac_datapath::live::{DirectView, ServiceView};

use super::Node;
use super::trace::{Path, Trace};

/// The client's port is not known, so this port from Linux's ephemeral range stands for it.
const CLIENT_PORT: u16 = 49152;

pub struct NewFlow<'a> {
    pub client: IpAddr,
    /// The port is 0 if none was given.
    pub server: SocketAddr,
    pub protocol: Protocol,
    pub trace: &'a Trace,
    pub service: Option<&'a ServiceView>,
}

/// Returns why the flow takes the stack path, or `None` if it takes the direct path.
pub fn obstacle(view: &DirectView, node: &Node, flow: &NewFlow<'_>) -> Option<String> {
    let pod_at = |address| node.pods.get(&address);
    let entry_of = |address: IpAddr| node.tables.pods.get(&address.into());
    let ends = [flow.client, flow.server.ip()];
    if !view.is_enabled {
        return Some("the direct path is off".into());
    }
    if !matches!(flow.protocol, Protocol::Tcp | Protocol::Udp) {
        return Some("only TCP and UDP take the direct path".into());
    }
    if matches!(flow.trace.path, Path::Node | Path::OtherLink)
        || ends.iter().any(|end| node.has_address(*end))
    {
        return Some("the direct path forwards only between pods and ENIs".into());
    }
    if ends.into_iter().filter_map(entry_of).any(|entry| entry.branch.strict_veth != 0) {
        return Some("strict mode needs the network stack".into());
    }
    if matches!(ends.map(entry_of), [Some(client), Some(server)] if client.pool != server.pool) {
        return Some("traffic between two pools of one node needs the network stack".into());
    }
    if let Some(obstacle) = rule_obstacle(view, flow).or_else(|| service_obstacle(flow)) {
        return Some(obstacle);
    }
    if view.has_ipsec_policies && matches!(flow.trace.path, Path::Translated | Path::Striped) {
        return Some("an IPsec policy of the node could cover its translated packets".into());
    }
    if !view.is_open {
        return Some(
            "the agent is not running, or is reading the node's rules. `eniac status` says which".into(),
        );
    }
    let Some(usable) = &node.tables.cached_links else {
        return Some("the direct path needs the flow cache, which is off. `eniac status` says why".into());
    };
    let veths = ends.into_iter().filter_map(|end| pod_at(end)?.veth);
    let is_exit = |index: &&u32| flow.trace.exits.iter().any(|exit| exit.link == node.link(**index));
    let own_eni = entry_of(flow.server.ip()).filter(|_| flow.trace.path == Path::Inbound);
    let enis = node.tables.enis.keys().filter(is_exit).copied().chain(own_eni.map(|pod| pod.eni_ifindex));
    veths.chain(enis).find(|index| !usable.contains(index)).map(|index| {
        format!(
            "the link {} has a tc filter, a qdisc or a setting that needs the network stack. `eniac status` names it",
            node.link(index)
        )
    })
}

fn rule_obstacle(view: &DirectView, flow: &NewFlow<'_>) -> Option<String> {
    let endpoints = flow.service.into_iter().flat_map(|service| &service.endpoints);
    let exception = [&flow.server].into_iter().chain(endpoints).find_map(|server| {
        let sent = Flow {
            protocol: flow.protocol,
            local: flow.client.into(),
            remote: server.ip().into(),
            local_port: CLIENT_PORT,
            remote_port: server.port(),
        };
        view.exception_for(&sent, flow.service.is_some())
    })?;
    Some(format!("{} could affect {}", exception.rule, exception.traffic))
}

fn service_obstacle(flow: &NewFlow<'_>) -> Option<String> {
    match flow.service {
        Some(service) if service.is_backed_off => {
            Some("a recent flow got an endpoint that needs the network stack, such as the client itself or an address outside the VPC".into())
        }
        Some(service) if !service.endpoints.is_empty() => None,
        None if flow.trace.path != Path::Service => None,
        _ => Some(
            "eniac serves only ClusterIPs that have endpoints and no session affinity, and only while it can watch them"
                .into(),
        ),
    }
}
