//! Selects the endpoints of a Service's ports as kube-proxy does: see `CategorizeEndpoints` in Kubernetes's
//! pkg/proxy/topology.go.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use eniac_model::policy::PortProtocol;
use eniac_model::service::{Backends, EndpointSlice, Frontend, Port, Service, SliceEndpoint};

/// Where this node is. The zone is empty if the Node has no label for it.
#[derive(Debug)]
pub struct Place {
    pub node: String,
    pub zone: String,
}

type Endpoints<'a> = BTreeMap<SocketAddr, &'a SliceEndpoint>;

/// `place` is `None` while the Node is not known. kube-proxy then gets every Service whose endpoints depend on it.
pub fn frontends(
    service: &Service,
    slices: &[EndpointSlice],
    place: Option<&Place>,
) -> Vec<(Frontend, Backends)> {
    let ports = service.ports.iter().filter(|port| port.protocol != PortProtocol::Sctp);
    let pairs = ports.flat_map(|port| service.cluster_ips.iter().map(move |address| (*address, port)));
    let describe = |(address, port): (IpAddr, &Port)| {
        let endpoints = endpoints_of(slices, port, address.is_ipv6(), place);
        let serving =
            matching(&endpoints, |endpoint| port.protocol == PortProtocol::Udp && endpoint.is_serving);
        let for_new_flows = if service.has_session_affinity || service.has_other_proxy {
            Vec::new()
        } else {
            select(service.is_local, &endpoints, place)
        };
        (
            Frontend { address: SocketAddr::new(address, port.number), protocol: port.protocol },
            Backends { for_new_flows, serving },
        )
    };
    pairs.map(describe).collect()
}

/// An endpoint can be in two slices for a while. The copy that is on this node counts, and otherwise any.
pub fn endpoints_of<'a>(
    slices: &'a [EndpointSlice],
    port: &Port,
    is_ipv6: bool,
    place: Option<&Place>,
) -> Endpoints<'a> {
    let mut endpoints = Endpoints::new();
    for slice in slices {
        let targets =
            slice.ports.iter().filter(|target| target.name == port.name && target.protocol == port.protocol);
        for target in targets {
            for endpoint in slice.endpoints.iter().filter(|endpoint| endpoint.address.is_ipv6() == is_ipv6) {
                let known =
                    endpoints.entry(SocketAddr::new(endpoint.address, target.number)).or_insert(endpoint);
                if place.is_some_and(|place| *endpoint.node == place.node) {
                    *known = endpoint;
                }
            }
        }
    }
    endpoints
}

/// `is_local` says that only endpoints on this node count.
pub fn select(is_local: bool, endpoints: &Endpoints<'_>, place: Option<&Place>) -> Vec<SocketAddr> {
    let has_hints =
        endpoints.values().any(|endpoint| !endpoint.for_zones.is_empty() || !endpoint.for_nodes.is_empty());
    if place.is_none() && (is_local || has_hints) {
        return Vec::new();
    }
    let is_eligible =
        |endpoint: &SliceEndpoint| !is_local || place.is_some_and(|place| *endpoint.node == place.node);
    let hinted = place.filter(|_| !is_local).and_then(|place| {
        by_hint(endpoints, |endpoint| &endpoint.for_nodes, &place.node)
            .or_else(|| by_hint(endpoints, |endpoint| &endpoint.for_zones, &place.zone))
    });
    let ready =
        hinted.unwrap_or_else(|| matching(endpoints, |endpoint| endpoint.is_ready && is_eligible(endpoint)));
    if !ready.is_empty() {
        return ready;
    }
    matching(endpoints, |endpoint| endpoint.is_serving && endpoint.is_terminating && is_eligible(endpoint))
}

/// Returns the ready endpoints that have `name` among their hints. The hints count only if every ready endpoint has
/// some, and at least one has `name`.
fn by_hint(
    endpoints: &Endpoints<'_>,
    hints_of: fn(&SliceEndpoint) -> &[Box<str>],
    name: &str,
) -> Option<Vec<SocketAddr>> {
    let is_complete = endpoints.values().all(|endpoint| !endpoint.is_ready || !hints_of(endpoint).is_empty());
    let hinted = matching(endpoints, |endpoint| {
        endpoint.is_ready && hints_of(endpoint).iter().any(|hint| **hint == *name)
    });
    (is_complete && !hinted.is_empty()).then_some(hinted)
}

fn matching(endpoints: &Endpoints<'_>, is_wanted: impl Fn(&SliceEndpoint) -> bool) -> Vec<SocketAddr> {
    endpoints.iter().filter(|(_, endpoint)| is_wanted(endpoint)).map(|(address, _)| *address).collect()
}
