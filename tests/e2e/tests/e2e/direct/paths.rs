//! The kinds of flow and of pod that the direct path serves.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use eniac_e2e::kube_proxy::Mode;
use eniac_e2e::policy::{Route, isolating, only, port};
use eniac_e2e::{Connection, Family, UdpFlow, eventually, quiet_period, receive, wait_timeout};
use serde_json::json;

use super::{DirectTestbed, Flows, LOCAL_SERVICE, PORT, REMOTE_SERVICE};
use crate::branches;
use crate::datapath::Testbed;

in_both_families! {
    no_packet_of_any_route_takes_the_stack_path_beside_iptables,
    no_packet_of_any_route_takes_the_stack_path_beside_nftables,
    policy_judges_the_endpoint_and_stops_open_flows,
    flows_that_would_look_the_same_stay_apart,
    a_port_is_reused_at_once_for_another_endpoint,
}

fn no_packet_takes_the_stack_path<A: Family>(mode: Mode) {
    let testbed = DirectTestbed::<A>::with(Testbed::plan(), mode);
    assert_eq!(testbed.exceptions(), [""; 0]);
    testbed.node.run("conntrack -F");
    for route in testbed.routes() {
        let is_translated = !A::IS_IPV6 && route.server.name == "internet";
        let source = if is_translated { &testbed.node } else { route.client }.address();
        let forwarded = testbed.forwarded_during(|| {
            let Flows(mut tcp, udp) = Flows::open(&route);
            assert_eq!([A::of(tcp.seen), A::of(udp.seen)], [source; 2]);
            tcp.upload(2);
            tcp.download(2);
            (0..100).for_each(|_| udp.exchange(1000));
            tcp.close();
        });
        assert_eq!(forwarded, 0, "to {}", route.dialled);
    }
    let family = if A::IS_IPV6 { "ipv6" } else { "ipv4" };
    let entries = testbed.node.run(&format!("conntrack -L -f {family}"));
    assert!(!entries.contains(&format!("port={PORT} ")), "{entries}");
    assert!(testbed.lab.status()["flow_cache"]["hits"].as_u64() > Some(500), "busy flows get cache entries");
    testbed.assert_nothing_dropped();
}

fn no_packet_of_any_route_takes_the_stack_path_beside_iptables<A: Family>() {
    no_packet_takes_the_stack_path::<A>(Mode::Iptables);
}

fn no_packet_of_any_route_takes_the_stack_path_beside_nftables<A: Family>() {
    no_packet_takes_the_stack_path::<A>(Mode::Nftables);
}

fn policy_judges_the_endpoint_and_stops_open_flows<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let [.., to_local_service, to_remote_service] = testbed.open_all();
    let to_peer = json!([{ "to": [only(testbed.peer.address())], "ports": port(PORT) }]);
    testbed.lab.apply_policies(&[isolating("web", json!([]), to_peer)]);
    to_local_service.0.assert_cut();
    to_local_service.1.assert_cut();
    let mut allowed = to_remote_service;
    assert_eq!(testbed.forwarded_during(|| allowed.exchange()), 0);
    drop((allowed, to_local_service));
    for (route, is_allowed) in testbed.routes().iter().zip([true, false, false, false, false, true]) {
        if is_allowed { testbed.await_direct(route) } else { route.assert_denied() }
    }

    testbed.lab.apply_policies(&[isolating("backend", json!([]), json!([]))]);
    for (route, is_allowed) in testbed.routes().iter().zip([true, true, true, false, false, true]) {
        if is_allowed { testbed.await_direct(route) } else { route.assert_denied() }
    }
}

/// A client uses one port for a Service and for its endpoint, in both orders.
fn flows_that_would_look_the_same_stay_apart<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let mut ports = 20_000..;
    for (number, server) in [(LOCAL_SERVICE, &testbed.backend), (REMOTE_SERVICE, &testbed.peer)] {
        let (listener, receiver) = (server.listen(PORT), server.udp(PORT));
        let addresses = [super::service::<A>(number), server.at(PORT)];
        for (addresses, port) in [addresses, [addresses[1], addresses[0]]].into_iter().zip(&mut ports) {
            let mut tcp = addresses.map(|to| Connection::through(&testbed.pod, port, to, &listener));
            assert_ne!(tcp[0].seen, tcp[1].seen);
            tcp.iter_mut().for_each(Connection::exchange);
            tcp.into_iter().for_each(Connection::close);

            // One socket stands for both flows, and accepts an answer only from the address that it is connected to.
            let client = testbed.pod.udp(port);
            let open = |to| UdpFlow::<A>::between(client.try_clone().unwrap(), to, &receiver).seen;
            let seen = addresses.map(open);
            assert!(seen[0] != seen[1] && addresses.map(open) == seen, "{seen:?}");
        }
    }
    testbed.assert_nothing_dropped();
}

fn a_port_is_reused_at_once_for_another_endpoint<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    for server in [&testbed.backend, &testbed.peer, &testbed.backend] {
        testbed.set_services(&[(LOCAL_SERVICE, &[server])]);
        let route = testbed.through(LOCAL_SERVICE, server);
        testbed.await_direct(&route);
        let listener = server.listen(PORT);
        for _ in 0..20 {
            Connection::through(&testbed.pod, 20_000, route.dialled, &listener).close();
        }
    }
    testbed.assert_nothing_dropped();
}

#[test]
fn a_striped_pods_flows_take_turns_on_its_lanes() {
    let plan = crate::cards::p4d().env("ENIAC_STRIPE_CIDRS=10.0.0.0/16");
    let testbed = DirectTestbed::<Ipv4Addr>::with(plan, Mode::Iptables);
    let loader = crate::cards::pod_with(&testbed.lab, "loader", "stripe=true");
    let route = Route::direct(&loader, &testbed.peer, PORT);
    let mut sources = BTreeSet::new();
    eventually("four new flows are direct", || {
        sources.clear();
        testbed.forwarded_during(|| sources.extend([(); 4].map(|()| *route.open_tcp().seen.ip()))) == 0
    });
    assert!(sources.len() == 4 && !sources.contains(&loader.address), "{sources:?}");

    // A lane that needs the stack path still gets its turn.
    let link = testbed.lab.eni_of(*sources.first().unwrap()).link;
    testbed.node.run(&format!(
        "tc qdisc add dev {link} clsact || true; tc filter add dev {link} ingress u32 match u32 0 0"
    ));
    eventually("a flow takes the stack path", || {
        testbed.forwarded_during(|| drop([(); 4].map(|()| route.open_tcp()))) > 0
    });
    assert_eq!(BTreeSet::from_iter([(); 4].map(|()| *route.open_tcp().seen.ip())), sources);
    testbed.assert_nothing_dropped();
}

#[test]
fn a_branch_pods_flows_keep_their_vlan_and_security_groups() {
    let testbed = DirectTestbed::<Ipv4Addr>::with(branches::plan("standard"), Mode::Iptables);
    let pod = branches::branch_pod(&testbed.lab, "database", "sg-closed");
    let through_service = Route { client: &pod, ..testbed.through(REMOTE_SERVICE, &testbed.peer) };
    testbed.await_direct(&through_service);
    testbed.await_direct(&Route::direct(&pod, &testbed.internet, PORT));
    assert_eq!(testbed.forwarded_during(|| Route::direct(&testbed.peer, &pod, 8080).open_tcp().close()), 0);
    Route::direct(&testbed.peer, &pod, 8081).assert_denied();
    branches::assert_no_misdirected_frames(&testbed.lab);
}

#[test]
fn a_host_port_answers_a_peer_to_which_the_pod_has_sent_first() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let pod = testbed.lab.try_add_pod("published", &["--port", "8000:8080/udp"]).unwrap();
    testbed.await_direct(&Route::direct(&pod, &testbed.peer, PORT + 1));
    let (server, client) = (pod.udp(PORT), testbed.peer.udp(5000));
    UdpFlow::through(server.try_clone().unwrap(), testbed.peer.at(5000), &client);
    drop(server);
    let server = pod.udp(PORT);
    eventually("the answer comes from the host port", || {
        client.send_to(b"ping", testbed.node.at(8000)).unwrap();
        server.send_to(b"pong", receive(&server, wait_timeout()).unwrap().1).unwrap();
        receive(&client, quiet_period()).is_some_and(|(_, source)| source == testbed.node.at(8000))
    });
}

#[test]
fn a_flow_to_a_service_stays_apart_from_its_endpoints_flow_to_the_client() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let (at_pod, at_backend) = (testbed.pod.udp(PORT), testbed.backend.udp(PORT));
    for dialled in [None, Some(super::service::<Ipv4Addr>(LOCAL_SERVICE)), None] {
        if let Some(service) = dialled {
            at_pod.send_to(b"ping", service).unwrap();
            assert_ne!(receive(&at_backend, wait_timeout()).unwrap().1, testbed.pod.at(PORT));
        } else {
            at_backend.send_to(b"ping", testbed.pod.at(PORT)).unwrap();
            assert_eq!(receive(&at_pod, wait_timeout()).unwrap().1, testbed.backend.at(PORT));
        }
    }
}

#[test]
fn a_new_connection_does_not_reset_one_that_only_conntrack_knows() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    for (number, server) in [(LOCAL_SERVICE, &testbed.backend), (REMOTE_SERVICE, &testbed.peer)] {
        let route = testbed.through(number, server);
        testbed.lab.kill_agent();
        testbed.await_stack(&route);
        // The flow cache, which would give the connection a record, outlasts the agent by 2 s.
        std::thread::sleep(std::time::Duration::from_secs(2));
        let mut old = Connection::through(&testbed.pod, 20_000, route.dialled, &server.listen(PORT));
        testbed.lab.start_agent(&[]);
        testbed.await_direct(&route);
        let new = Connection::through(&testbed.pod, 20_000, server.at(PORT), &server.listen(PORT));
        assert_ne!(old.seen, new.seen);
        old.exchange();
    }
}
