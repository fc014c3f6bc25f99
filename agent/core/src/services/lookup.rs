//! Describes one Service for `eniac explain`, with the cause if a port has no endpoints.

use std::net::{IpAddr, SocketAddr};

use eniac_model::Problem;
use eniac_model::service::{EndpointSlice, Port, Service};
use eniac_model::service_lookup::{ChosenEndpoint, FrontendDescription, ServiceDescription, ServiceQuery};

use super::selection::{Place, endpoints_of, select};

/// A Service that a query has found.
pub struct Found<'a> {
    pub service: &'a Service,
    /// The port that the query's NodePort or external address leads to.
    external_port: Option<&'a Port>,
}

pub fn find<'a>(
    mut services: impl Iterator<Item = &'a Service> + Clone,
    query: &ServiceQuery,
) -> Option<Found<'a>> {
    let by_cluster_ip = |service| Found { service, external_port: None };
    match query {
        ServiceQuery::Name(name) => services.find(|service| service.name == *name).map(by_cluster_ip),
        ServiceQuery::Destination { address, port, is_node } => {
            // Manifests, unlike an API server, may give one ClusterIP to several Services.
            let has_port = |service: &&Service| {
                service.ports.iter().any(|own| Some((own.protocol, own.number)) == *port)
            };
            let owner =
                services.clone().filter(|service| service.cluster_ips.contains(address)).max_by_key(has_port);
            owner.map(by_cluster_ip).or_else(|| {
                let (protocol, number) = (*port)?;
                services.find_map(|service| {
                    let is_dialled = |port: &&Port| {
                        (*is_node && port.node_port == Some(number))
                            || (port.number == number && service.external_ips.contains(address))
                    };
                    let port =
                        service.ports.iter().filter(|port| port.protocol == protocol).find(is_dialled)?;
                    Some(Found { service, external_port: Some(port) })
                })
            })
        }
    }
}

/// Returns why eniac cannot know which endpoints the flow may get.
fn doubt(Found { service, external_port }: &Found<'_>) -> Option<Problem> {
    let name = &service.name;
    if service.has_other_proxy {
        return Some(Problem::new(
            format!(
                "the Service {name} has the label service.kubernetes.io/service-proxy-name, so another program chooses its endpoints"
            ),
            "Give one of its endpoints as the destination.",
        ));
    }
    let feature = match external_port {
        Some(_) if service.is_externally_local => "the externalTrafficPolicy Local",
        Some(_) if service.has_source_ranges => "loadBalancerSourceRanges",
        _ => return None,
    };
    Some(Problem::new(
        format!(
            "the Service {name} has {feature}, and eniac does not know how kube-proxy applies that to a pod"
        ),
        format!("Give svc/{name} as the destination, to see what its ClusterIP does."),
    ))
}

pub fn describe(found: &Found<'_>, slices: &[EndpointSlice], place: &Place) -> ServiceDescription {
    let Found { service, external_port } = *found;
    let name = &service.name;
    // `internalTrafficPolicy` applies only to the ClusterIPs.
    let is_local = service.is_local && external_port.is_none();
    let ports = service.ports.iter().filter(|port| external_port.is_none_or(|dialled| dialled == *port));
    let pairs = ports.flat_map(|port| service.cluster_ips.iter().map(move |address| (*address, port)));
    let frontend = |(address, port): (IpAddr, &Port)| FrontendDescription {
        address: SocketAddr::new(address, port.number),
        protocol: port.protocol,
        name: port.name.clone(),
        endpoints: choose(slices, port, address.is_ipv6(), is_local, place)
            .map_err(|cause| cause.explain(name, port)),
    };
    ServiceDescription {
        name: name.clone(),
        frontends: pairs.map(frontend).collect(),
        is_external: external_port.is_some(),
        may_deny_ingress: false,
        other_enforcer: None,
        doubt: doubt(found),
    }
}

/// Why a port has no endpoints for new flows.
enum NoEndpoints {
    NoPods,
    NoTargetPort,
    NoneReady,
    NoneOnThisNode,
}

fn choose(
    slices: &[EndpointSlice],
    port: &Port,
    is_ipv6: bool,
    is_local: bool,
    place: &Place,
) -> Result<Vec<ChosenEndpoint>, NoEndpoints> {
    let endpoints = endpoints_of(slices, port, is_ipv6, Some(place));
    let chosen = select(is_local, &endpoints, Some(place));
    let mut for_any_port = slices.iter().flat_map(|slice| &slice.endpoints);
    if !chosen.is_empty() {
        let with_node = |address| ChosenEndpoint { address, node: endpoints[&address].node.to_string() };
        Ok(chosen.into_iter().map(with_node).collect())
    } else if endpoints.values().any(|endpoint| endpoint.is_ready) {
        Err(NoEndpoints::NoneOnThisNode)
    } else if !endpoints.is_empty() {
        Err(NoEndpoints::NoneReady)
    } else if for_any_port.any(|endpoint| endpoint.address.is_ipv6() == is_ipv6) {
        Err(NoEndpoints::NoTargetPort)
    } else {
        Err(NoEndpoints::NoPods)
    }
}

impl NoEndpoints {
    fn explain(self, service: &str, port: &Port) -> Problem {
        match self {
            Self::NoPods => Problem::new(
                format!("the Service {service} has no endpoints"),
                "Check that its selector matches the labels of running pods in its namespace.",
            ),
            Self::NoTargetPort => Problem::new(
                format!(
                    "the Service {service} has endpoints, but none has the targetPort of its port {}",
                    port.number
                ),
                "Set the targetPort to a number, or to the name of a containerPort that the pods have.",
            ),
            Self::NoneReady => Problem::new(
                format!("the Service {service} has endpoints, but none is ready"),
                "Check the readiness probes of its pods with `kubectl describe pod`.",
            ),
            Self::NoneOnThisNode => Problem::new(
                format!(
                    "the Service {service} has the internalTrafficPolicy Local, and no ready endpoint on this node"
                ),
                "Run one of its pods on this node, or set internalTrafficPolicy to Cluster.",
            ),
        }
    }
}
