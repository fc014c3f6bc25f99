use std::net::{IpAddr, SocketAddr};

use eniac_model::policy::PortProtocol;
use eniac_model::service::{Backends, Port, SliceEndpoint};

use super::*;

fn port(number: u16) -> Port {
    Port { name: "dns".into(), protocol: PortProtocol::Udp, number, node_port: Some(30053) }
}

fn service(name: &str) -> Service {
    Service {
        name: name.into(),
        cluster_ips: vec![[172, 20, 0, 10].into()],
        ports: vec![port(53)],
        ..Service::default()
    }
}

/// Builds the endpoint 10.0.0.`host` from words such as `ready`, `on=here`, `zone=a` and `node=here`.
fn endpoint(host: u8, words: &str) -> SliceEndpoint {
    let has = |word| words.split(' ').any(|other| other == word);
    let values = |key| words.split(' ').filter_map(move |word| word.strip_prefix(key)).map(Box::from);
    SliceEndpoint {
        address: [10, 0, 0, host].into(),
        is_ready: has("ready"),
        is_serving: has("ready") || has("serving"),
        is_terminating: has("terminating"),
        node: values("on=").next().unwrap_or_default(),
        for_zones: values("zone=").collect(),
        for_nodes: values("node=").collect(),
    }
}

fn slice(name: &str, service: &str, endpoints: &[&str]) -> EndpointSlice {
    let endpoints = (1..).zip(endpoints).map(|(host, words)| endpoint(host, words)).collect();
    EndpointSlice { name: name.into(), service: service.into(), ports: vec![port(5353)], endpoints }
}

fn hosts(endpoints: &[SocketAddr]) -> Vec<u8> {
    let host = |endpoint: &SocketAddr| match endpoint.ip() {
        IpAddr::V4(address) if endpoint.port() == 5353 => address.octets()[3],
        _ => panic!("{endpoint}"),
    };
    endpoints.iter().map(host).collect()
}

fn backends(service: &Service, slices: &[EndpointSlice]) -> Backends {
    let place = Place { node: "here".into(), zone: "a".into() };
    selection::frontends(service, slices, Some(&place)).remove(0).1
}

#[test]
fn new_flows_get_the_endpoints_that_kube_proxy_would_choose_from() {
    for (is_local, endpoints, expected) in [
        (false, &["ready", "", "serving terminating", "ready"][..], &[1, 4][..]),
        (false, &["", "serving terminating", "terminating"], &[2]),
        (false, &["", "terminating"], &[]),
        (true, &["ready on=there", "ready on=here", "serving terminating on=here"], &[2]),
        (true, &["ready on=there", "serving terminating on=here"], &[2]),
        (true, &["ready on=there zone=a"], &[]),
        (false, &["ready zone=a", "ready zone=b", "ready zone=b zone=a", ""], &[1, 3]),
        (false, &["ready zone=a", "ready"], &[1, 2]),
        (false, &["ready zone=b", "ready zone=c", "zone=a"], &[1, 2]),
        (false, &["ready zone=a node=there", "ready zone=a node=here"], &[2]),
        (false, &["ready zone=a node=there", "ready zone=b node=far"], &[1]),
        (false, &["serving terminating zone=a", "serving terminating zone=b"], &[1, 2]),
    ] {
        let backends =
            backends(&Service { is_local, ..service("n/dns") }, &[slice("n/1", "n/dns", endpoints)]);
        assert_eq!(hosts(&backends.for_new_flows), expected, "{endpoints:?}");
    }
}

#[test]
fn an_endpoint_counts_once_and_only_for_its_own_port_and_family() {
    let mut other_port = slice("n/3", "n/dns", &["", "", "ready"]);
    other_port.ports[0].protocol = PortProtocol::Tcp;
    let mut other_family = slice("n/4", "n/dns", &["ready"]);
    other_family.endpoints[0].address = "fd00::1".parse().unwrap();
    let slices = [
        slice("n/1", "n/dns", &["ready"]),
        slice("n/2", "n/dns", &["ready", "ready"]),
        other_port,
        other_family,
    ];
    assert_eq!(hosts(&backends(&service("n/dns"), &slices).for_new_flows), [1, 2]);
}

#[test]
fn open_udp_flows_keep_any_serving_endpoint_even_if_new_flows_go_to_kube_proxy() {
    let slices = [slice("n/1", "n/dns", &["ready", "serving terminating", "terminating"])];
    let backends = backends(&Service { has_session_affinity: true, ..service("n/dns") }, &slices);
    assert_eq!((hosts(&backends.for_new_flows), hosts(&backends.serving)), (vec![], vec![1, 2]));
}

#[test]
fn without_the_node_only_services_that_do_not_depend_on_it_are_served() {
    for (is_local, words, count) in [(false, "ready", 1), (true, "ready", 0), (false, "ready zone=a", 0)] {
        let frontends = selection::frontends(
            &Service { is_local, ..service("n/dns") },
            &[slice("n/1", "n/dns", &[words])],
            None,
        );
        assert_eq!(frontends[0].1.for_new_flows.len(), count, "{words}");
    }
}

/// Returns the hosts of each changed frontend, with `None` for a frontend that is gone.
fn changes(store: &mut ServiceStore) -> Vec<Option<Vec<u8>>> {
    match store.take_update(None, true) {
        Some(ServiceUpdate::Changes(changes)) => {
            changes.into_iter().map(|(_, backends)| Some(hosts(&backends?.for_new_flows))).collect()
        }
        other => panic!("{other:?}"),
    }
}

#[test]
fn nothing_is_published_before_both_lists_or_during_an_outage() {
    let mut store = ServiceStore::default();
    store.apply(ClusterEvent::Applied(Object::Service(service("n/dns"))));
    store.apply(ClusterEvent::Outage(Kind::Service, None));
    store.apply(ClusterEvent::Applied(Object::EndpointSlice(slice("n/1", "n/dns", &["ready"]))));
    assert_eq!(store.take_update(None, true), None);
    store.apply(ClusterEvent::Outage(Kind::EndpointSlice, None));
    assert_eq!(changes(&mut store), [Some(vec![1])]);
    assert_eq!(store.take_update(None, true), None);

    store.apply(ClusterEvent::Outage(Kind::EndpointSlice, Some(Problem::new("forbidden", "Allow it."))));
    assert_eq!(store.take_update(None, true), Some(ServiceUpdate::Stale));
    store.apply(ClusterEvent::Deleted(Kind::EndpointSlice, "n/1".into()));
    assert_eq!(store.take_update(None, true), None);
    assert!(store.notice().is_some_and(|notice| notice.cause.ends_with("forbidden")));
    store.apply(ClusterEvent::Outage(Kind::EndpointSlice, None));
    assert_eq!(changes(&mut store), [Some(vec![])]);
}

#[test]
fn an_address_that_passes_to_another_service_is_not_removed() {
    let mut store = ServiceStore::default();
    for kind in [Kind::Service, Kind::EndpointSlice] {
        store.apply(ClusterEvent::Outage(kind, None));
    }
    store.apply(ClusterEvent::Applied(Object::Service(service("n/old"))));
    changes(&mut store);
    store.apply(ClusterEvent::Deleted(Kind::Service, "n/old".into()));
    store.apply(ClusterEvent::Applied(Object::Service(service("n/new"))));
    store.apply(ClusterEvent::Applied(Object::EndpointSlice(slice("n/1", "n/new", &["ready"]))));
    assert_eq!(changes(&mut store), [Some(vec![1])]);
    store.apply(ClusterEvent::Deleted(Kind::Service, "n/new".into()));
    assert_eq!(changes(&mut store), [None]);
}

fn store_with(service: Service, slices: Vec<EndpointSlice>) -> ServiceStore {
    let mut store = ServiceStore::default();
    let objects = slices.into_iter().map(Object::EndpointSlice).chain([Object::Service(service)]);
    objects.for_each(|object| store.apply(ClusterEvent::Applied(object)));
    store.take_update(Some(&Node { name: "here".into(), ..Node::default() }), false);
    store
}

fn destination(address: [u8; 4], port: u16, is_node: bool) -> ServiceQuery {
    ServiceQuery::Destination { address: address.into(), port: Some((PortProtocol::Udp, port)), is_node }
}

#[test]
fn a_lookup_says_why_a_port_has_no_endpoints() {
    let with = |words| vec![slice("n/1", "n/dns", &[words])];
    let without_port = EndpointSlice { ports: Vec::new(), ..slice("n/1", "n/dns", &["ready"]) };
    for (is_local, slices, words) in [
        (false, vec![], "has no endpoints"),
        (false, vec![without_port], "none has the targetPort of its port 53"),
        (false, with(""), "none is ready"),
        (true, with("ready on=there"), "no ready endpoint on this node"),
    ] {
        let store = store_with(Service { is_local, ..service("n/dns") }, slices);
        let mut found = store.look_up(&ServiceQuery::Name("n/dns".into())).unwrap().unwrap();
        assert!(found.frontends.remove(0).endpoints.unwrap_err().cause.ends_with(words), "{words}");
    }
}

#[test]
fn a_lookup_finds_a_service_by_each_of_its_addresses_and_by_no_other() {
    let external_ips = vec![[192, 0, 2, 1].into()];
    let service = Service { is_local: true, has_session_affinity: true, external_ips, ..service("n/dns") };
    let store = store_with(service, vec![slice("n/1", "n/dns", &["ready on=here", "ready on=there"])]);
    for (query, endpoints) in [
        (destination([172, 20, 0, 10], 54, false), Some(1)),
        (destination([192, 0, 2, 1], 53, false), Some(2)),
        (destination([10, 0, 0, 9], 30053, true), Some(2)),
        (destination([192, 0, 2, 1], 54, false), None),
        (destination([10, 0, 0, 9], 30053, false), None),
        (ServiceQuery::Name("other/dns".into()), None),
    ] {
        let found = store.look_up(&query).unwrap();
        assert_eq!(
            found.map(|found| found.frontends[0].endpoints.clone().unwrap().len()),
            endpoints,
            "{query:?}"
        );
    }
}

#[test]
fn a_lookup_says_where_the_endpoints_are_not_known() {
    let node_port = destination([10, 0, 0, 9], 30053, true);
    let mut stale = store_with(service("n/dns"), Vec::new());
    stale.apply(ClusterEvent::Outage(Kind::Service, Some(Problem::new("forbidden", "Allow it."))));
    for (store, words) in [
        (ServiceStore::default(), "has not read"),
        (stale, "out of date: forbidden"),
        (store_with(Service { has_other_proxy: true, ..service("n/dns") }, Vec::new()), "another program"),
        (
            store_with(Service { is_externally_local: true, ..service("n/dns") }, Vec::new()),
            "externalTrafficPolicy Local",
        ),
        (
            store_with(Service { has_source_ranges: true, ..service("n/dns") }, Vec::new()),
            "loadBalancerSourceRanges",
        ),
    ] {
        let problem = store.look_up(&node_port).map_or_else(Some, |found| found?.doubt);
        assert!(problem.unwrap().cause.contains(words), "{words}");
    }
}

#[test]
fn of_services_that_share_a_cluster_ip_a_lookup_finds_the_one_with_the_port() {
    let mut store = store_with(service("n/dns"), Vec::new());
    store.apply(ClusterEvent::Applied(Object::Service(Service {
        ports: vec![port(54)],
        ..service("n/other")
    })));
    let name = |port| store.look_up(&destination([172, 20, 0, 10], port, false)).unwrap().unwrap().name;
    assert_eq!([name(53), name(54)], ["n/dns", "n/other"]);
}
