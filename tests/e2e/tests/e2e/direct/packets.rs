//! Packets of direct flows that need more than a rewrite: they are too large, have no TTL left, or are ICMP errors.

use std::io::ErrorKind;
use std::net::SocketAddr;

use eniac_e2e::wire::{ICMP, ICMPV6, Packet, UDP, Wire};
use eniac_e2e::{Family, receive_any, wait_timeout};

use super::{DirectTestbed, Flows, LOCAL_SERVICE, PORT, REMOTE_SERVICE, service};

in_both_families! {
    the_node_is_one_hop_and_says_so_in_the_clients_terms,
    a_closed_port_refuses_the_client,
    fragments_reach_the_flows_endpoint_and_come_back,
    a_smaller_mtu_is_found_by_open_and_new_connections,
    another_pod_cannot_send_on_a_flow,
}

fn the_node_is_one_hop_and_says_so_in_the_clients_terms<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let (icmp, time_exceeded) = if A::IS_IPV6 { (ICMPV6, 3) } else { (ICMP, 11) };
    let mut at_client = Wire::open(&testbed.pod);
    for (port, route) in
        (20_000..).zip([testbed.to(&testbed.backend), testbed.through(LOCAL_SERVICE, &testbed.backend)])
    {
        let _server = testbed.backend.udp(PORT);
        let mut at_server = Wire::open(&testbed.backend);
        let datagram = Packet::udp(testbed.pod.at(port), route.dialled, b"probe");
        let forwarded = testbed.forwarded_during(|| {
            at_client.send(&datagram.clone().with_ttl(2));
            let arrived = at_server.expect(UDP);
            assert!(arrived.ttl() == 1 && arrived.has_valid_checksums());
        });
        assert_eq!(forwarded, 0);
        // The first datagram belongs to the open flow, and the second would open one.
        for datagram in [datagram, Packet::udp(testbed.pod.at(port + 100), route.dialled, b"probe")] {
            at_client.send(&datagram.clone().with_ttl(1));
            let is_error = |packet: &Packet| packet.payload()[0] == time_exceeded;
            let error = std::iter::repeat_with(|| at_client.expect(icmp)).find(is_error).unwrap();
            assert!(error.has_valid_checksums());
            assert_eq!(error.quote().ends(), datagram.ends());
        }
    }
}

fn a_closed_port_refuses_the_client<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    for route in testbed.routes() {
        let tcp = route.client.dial(0, route.dialled, wait_timeout()).unwrap_err();
        let client = route.client.udp(0);
        client.connect(route.dialled.into()).unwrap();
        client.send(b"ping").unwrap();
        let udp = client.recv(&mut [0; 4]).unwrap_err();
        assert_eq!([tcp.kind(), udp.kind()], [ErrorKind::ConnectionRefused; 2], "{}", route.dialled);
    }
    // The error about an answer travels the other way.
    for (number, server) in [(LOCAL_SERVICE, &testbed.backend), (REMOTE_SERVICE, &testbed.peer)] {
        let flow = testbed.through(number, server).open_udp();
        drop(flow.client);
        flow.server.connect(flow.seen.into()).unwrap();
        flow.server.send(b"late").unwrap();
        assert_eq!(flow.server.recv(&mut [0; 4]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    testbed.assert_nothing_dropped();
}

fn fragments_reach_the_flows_endpoint_and_come_back<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    // The simulated internet has a smaller MTU, which `snat::fragments` covers.
    for route in testbed.routes().iter().filter(|route| route.server.name != "internet") {
        let flow = route.open_udp();
        for bytes in [20_000, 100, 20_000, 60_000, 100] {
            flow.exchange(bytes);
        }
        // A flow may also begin with a fragmented datagram.
        let client = route.client.udp(0);
        for bytes in [20_000, 100] {
            client.send_to(&vec![7; bytes], route.dialled.into()).unwrap();
            let (request, seen) = receive_any(&flow.server, wait_timeout()).unwrap();
            flow.server.send_to(&request, seen).unwrap();
            let expected: SocketAddr = route.dialled.into();
            assert_eq!(receive_any(&client, wait_timeout()), Some((vec![7; bytes], expected)));
        }
    }
    testbed.assert_nothing_dropped();
}

fn a_smaller_mtu_is_found_by_open_and_new_connections<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let route = testbed.through(REMOTE_SERVICE, &testbed.peer);
    let mut open = route.open_tcp();
    open.upload(1);
    let (ip, peer) = (if A::IS_IPV6 { "ip -6" } else { "ip" }, testbed.peer.address());
    let hop = testbed.node.run(&format!("{ip} route get {peer} | grep -o 'via [^ ]* dev [^ ]*'"));
    testbed.node.run(&format!("{ip} route add {peer} {} mtu lock 1400", hop.trim()));
    let learned = format!("{ip} route get {} | grep -q 'mtu 1400'", A::of(service::<A>(REMOTE_SERVICE)));
    eniac_e2e::eventually("the pod has learned the MTU", || {
        open.upload(1);
        testbed.pod.succeeds(&learned)
    });
    testbed.pod.run(&format!("{ip} route flush cache"));
    route.open_tcp().upload(1);
    assert!(testbed.pod.succeeds(&learned));
}

fn another_pod_cannot_send_on_a_flow<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let forger = Wire::open(&testbed.backend);
    for route in [testbed.to(&testbed.peer), testbed.through(REMOTE_SERVICE, &testbed.peer)] {
        let Flows(_, flow) = Flows::open(&route);
        let client = testbed.pod.at(flow.client.local_addr().unwrap().port());
        for source in [client, testbed.pod.at(20_000)] {
            forger.send(&Packet::udp(source, route.dialled, b"forged"));
        }
        assert_eq!(receive_any(&flow.server, eniac_e2e::quiet_period()), None);
        flow.exchange(100);
    }
}
