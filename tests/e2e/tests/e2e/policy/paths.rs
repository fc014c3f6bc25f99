//! Every path to and from a pod.

use std::net::{Ipv4Addr, Ipv6Addr};

use eniac_e2e::policy::{Route, app, isolating, only, port};
use eniac_e2e::{Family, Plan, eventually, quiet_period, receive_any, wait_timeout};
use serde_json::json;

use super::{CLOSED, SERVED, assert_no_problems, deny_all, endpoint, only_served_port};
use crate::cache::CacheTestbed;
use crate::datapath::Testbed;
use crate::datapath::services::{
    self, CLUSTER_IP, EXTERNAL_SERVICE, IPV6_CLUSTER_IP, IPV6_EXTERNAL_SERVICE, NODE_PORT,
};
use crate::ipv6;
use crate::loading::attach_modes;

const HOST_PORT: u16 = 8000;

fn ingress_holds_on_every_path<A: Family>(testbed: &CacheTestbed) {
    let lab = &testbed.lab;
    let [web, backend, node, peer, client] =
        ["web", "backend", "node1", "peer", "client"].map(|name| lab.host(name).with_family::<A>());
    let to_backend = |client, dialled| Route { client, dialled, server: &backend, port: SERVED };
    let service = endpoint::<A>(CLUSTER_IP, IPV6_CLUSTER_IP);
    let from_pod =
        [backend.at(SERVED), service, node.at(NODE_PORT), node.at(HOST_PORT)].map(|to| to_backend(&web, to));
    let from_vpc = [backend.at(SERVED), node.at(HOST_PORT)].map(|to| to_backend(&peer, to));
    let from_outside = [to_backend(&client, backend.at(SERVED))];
    let hairpin = [service, node.at(HOST_PORT)].map(|to| to_backend(&backend, to));
    // kube-proxy masquerades a NodePort's client, which the pod then sees under the node's address.
    let masqueraded = [to_backend(&peer, node.at(NODE_PORT))];
    let groups = [
        (json!({ "podSelector": app("web") }), &from_pod[..]),
        (only(peer.address()), &from_vpc),
        (only(client.address()), &from_outside),
        (json!({ "podSelector": app("backend") }), &hairpin),
        (only(node.address()), &masqueraded),
    ];
    for (allowed_peer, routes) in &groups {
        let others: Vec<_> =
            groups.iter().map(|(peer, _)| peer).filter(|peer| *peer != allowed_peer).collect();
        for (peers, is_allowed) in [(vec![allowed_peer], true), (others, false)] {
            let ingress = json!([{ "from": peers, "ports": port(SERVED) }]);
            // Only a hairpin needs an egress rule. Replies need none.
            lab.apply_policies(&[isolating(
                "backend",
                ingress,
                json!([{ "to": [{ "podSelector": app("backend") }] }]),
            )]);
            routes.iter().for_each(|route| route.assert_is(is_allowed));
        }
    }
    lab.apply_policies(&[deny_all("backend")]);
    [backend.at(SERVED), service].into_iter().for_each(|to| to_backend(&node, to).assert_allowed());
    assert!(node.pings(backend.address(), ""));
}

fn egress_holds_on_every_path<A: Family>(testbed: &CacheTestbed) {
    let lab = &testbed.lab;
    let [web, backend, node, peer, internet] =
        ["web", "backend", "node1", "peer", "internet"].map(|name| lab.host(name).with_family::<A>());
    let groups = [
        (&backend, vec![endpoint::<A>(CLUSTER_IP, IPV6_CLUSTER_IP), node.at(NODE_PORT), node.at(HOST_PORT)]),
        (&internet, vec![endpoint::<A>(EXTERNAL_SERVICE, IPV6_EXTERNAL_SERVICE)]),
        (&peer, vec![]),
        (&node, vec![]),
    ];
    for (server, translated) in &groups {
        let others = groups.iter().filter(|(other, _)| other.name != server.name);
        let others: Vec<_> = others.map(|(other, _)| only(other.address())).collect();
        for (peers, is_allowed) in [(vec![only(server.address())], true), (others, false)] {
            lab.apply_policies(&[isolating(
                "web",
                json!([]),
                json!([{ "to": peers, "ports": port(SERVED) }]),
            )]);
            for dialled in translated.iter().copied().chain([server.at(SERVED)]) {
                Route { client: &web, dialled, server, port: SERVED }.assert_is(is_allowed);
            }
        }
    }
    lab.apply_policies(&[only_served_port("web")]);
    groups.iter().for_each(|(server, _)| Route::direct(&web, server, CLOSED).assert_denied());
}

fn testbed_for<A: Family>(plan: Plan) -> CacheTestbed {
    if A::IS_IPV6 {
        CacheTestbed::under(ipv6::ipv6_only(plan), services::ip6tables_rules)
    } else {
        CacheTestbed::from(plan)
    }
}

#[test]
fn ingress_rules_hold_on_every_ipv4_path() {
    for mode in attach_modes() {
        let testbed = testbed_for::<Ipv4Addr>(Testbed::plan().env(mode));
        ingress_holds_on_every_path::<Ipv4Addr>(&testbed);
        assert_no_problems(&testbed);
    }
}

#[test]
fn egress_rules_hold_on_every_ipv4_path() {
    let testbed = CacheTestbed::under(Testbed::plan(), services::nftables_rules);
    egress_holds_on_every_path::<Ipv4Addr>(&testbed);
    assert_no_problems(&testbed);
}

#[test]
fn rules_hold_on_every_ipv6_path() {
    let testbed = testbed_for::<Ipv6Addr>(Testbed::plan());
    ingress_holds_on_every_path::<Ipv6Addr>(&testbed);
    egress_holds_on_every_path::<Ipv6Addr>(&testbed);
}

#[test]
fn a_service_whose_endpoint_is_the_node_is_judged_by_the_endpoint() {
    let testbed = CacheTestbed::new();
    let node = &testbed.node;
    for protocol in ["tcp", "udp"] {
        node.run(&format!(
            "iptables -t nat -A KUBE-SERVICES -d 172.20.0.1 -p {protocol} -j DNAT --to-destination {}",
            node.at(SERVED)
        ));
    }
    let dialled = "172.20.0.1:443".parse().unwrap();
    let route = Route { client: &testbed.pod, dialled, server: node, port: SERVED };
    testbed.lab.apply_policies(&[isolating("web", json!([]), json!([{ "to": [only(*dialled.ip())] }]))]);
    route.assert_denied();
    testbed.lab.apply_policies(&[only_served_port("web")]);
    route.assert_allowed();
    // Later connections must not make the programs forget an earlier one's endpoint.
    let mut connection = route.open_tcp();
    let _receiver = node.udp(SERVED);
    testbed.pod.enter(|| {
        for port in 10_000..20_000 {
            std::net::UdpSocket::bind(("0.0.0.0", port)).unwrap().send_to(b"ping", dialled).unwrap();
        }
    });
    testbed.lab.apply_policies(&[only_served_port("web")]);
    connection.exchange();
    testbed.lab.apply_policies(&[deny_all("web")]);
    connection.assert_cut();
}

fn fragments_and_errors_follow_their_connection<A: Family>() {
    let testbed = testbed_for::<A>(Testbed::plan());
    let lab = &testbed.lab;
    lab.apply_policies(&[only_served_port("web"), only_served_port("backend")]);
    let web = testbed.pod.with_family::<A>();
    for name in ["backend", "peer", "internet", "node1"] {
        let other = lab.host(name).with_family::<A>();
        // The path to the internet has a smaller MTU, which the pod must learn from an ICMP error.
        eventually("a large datagram arrives", || {
            let server = other.udp(SERVED);
            web.udp(0).send_to(&[0; 20_000], other.at(SERVED).into()).unwrap();
            receive_any(&server, quiet_period()).is_some()
        });
        let mut connection = Route::direct(&web, &other, SERVED).open_tcp();
        connection.upload(2);
        connection.download(2);
        connection.close();
        Route::direct(&web, &other, SERVED).open_udp().exchange(20_000);
        if name != "internet" {
            Route::direct(&other, &web, SERVED).open_udp().exchange(20_000);
        }

        // Nothing listens now, so the answer is an ICMP error.
        let socket = web.udp(0);
        socket.connect(other.at(SERVED).into()).unwrap();
        socket.send(b"ping").unwrap();
        assert_eq!(
            socket.recv(&mut [0]).unwrap_err().kind(),
            std::io::ErrorKind::ConnectionRefused,
            "{name}"
        );

        let [closed, open] = [CLOSED, SERVED].map(|port| other.udp(port));
        for port in [CLOSED, SERVED] {
            web.udp(0).send_to(&[0; 20_000], other.at(port).into()).unwrap();
        }
        assert!(receive_any(&open, wait_timeout()).is_some());
        assert_eq!(receive_any(&closed, quiet_period()), None, "{name}");
    }
    assert!(!web.pings(lab.host("peer").with_family::<A>().address(), ""));
}

#[test]
fn ipv4_fragments_and_errors_follow_their_connection() {
    fragments_and_errors_follow_their_connection::<Ipv4Addr>();
}

#[test]
fn ipv6_fragments_and_errors_follow_their_connection() {
    fragments_and_errors_follow_their_connection::<Ipv6Addr>();
}
