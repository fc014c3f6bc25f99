//! One pod's flows over several cards. The host `client` stands in for S3 behind a gateway endpoint.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;

use eniac_e2e::wire::{ICMP, Wire};
use eniac_e2e::{
    Connection, Host, Lab, Plan, Pod, UdpFlow, assert_mentions, eventually, receive, under_traffic,
    wait_timeout,
};

use super::{p4d, p5, pod_with};
use crate::cache::CacheTestbed;
use crate::datapath::services::CLUSTER_IP;

fn striping(plan: Plan) -> Plan {
    plan.env("ENIAC_STRIPE_CIDRS=203.0.113.0/24, 10.0.0.0/16")
}

/// Adds a striped pod, which stands for a job that loads data from S3.
fn loader(lab: &Lab) -> Pod {
    pod_with(lab, "loader", "stripe=true")
}

pub fn connections(count: usize, pod: &Host, far: &Host) -> Vec<Connection> {
    let listener = far.listen(0);
    let address = far.at(listener.local_addr().unwrap().port());
    (0..count).map(|_| Connection::through(pod, 0, address, &listener)).collect()
}

/// Counts the connections from each card. Each must come from the primary address of an ENI in the pods' subnet.
#[track_caller]
pub fn by_card<'a>(lab: &Lab, connections: impl IntoIterator<Item = &'a Connection>) -> Vec<(u64, usize)> {
    let enis = lab.enis_in("subnet-pod");
    let mut counts = BTreeMap::new();
    for connection in connections {
        let eni = enis.iter().find(|eni| eni.addresses[0] == *connection.seen.ip()).expect("not from a lane");
        *counts.entry(eni.slot.unwrap().0).or_default() += 1;
    }
    counts.into_iter().collect()
}

#[test]
fn a_pod_with_one_interface_uses_every_group_of_a_p5_through_restarts() {
    let lab = striping(p5()).up();
    let pod = loader(&lab);
    let far = lab.host("client");
    assert_eq!(pod.run("ip -4 -o address show scope global | wc -l").trim(), "1");
    let mut tcp = connections(64, &pod, &far);
    let evenly = |each| [1, 4, 8, 12, 16, 20, 24, 28].map(|card| (card, each));
    assert_eq!(by_card(&lab, &tcp), evenly(8));
    assert_eq!(lab.status()["pods"][0]["lanes"].as_array().unwrap().len(), 8);
    assert_mentions(&lab.node().run("eniac status"), &["STRIPED", &tcp[0].seen.ip().to_string()]);
    tcp[..8].iter_mut().for_each(|connection| connection.download(5));

    let udp = [(); 8].map(|()| UdpFlow::open(&pod, &far));
    under_traffic(&mut tcp, &udp, || {
        lab.restart_agent(&[]);
        lab.kill_agent();
        std::fs::remove_file(lab.path("state_dirs").join("checkpoint.json")).unwrap();
        assert_eq!(by_card(&lab, &connections(8, &pod, &far)), evenly(1), "with no agent");
        lab.start_agent(&[]);
    });
    assert_eq!(by_card(&lab, &connections(8, &pod, &far)), evenly(1));
    lab.assert_vpc_dropped_nothing();
    assert_mentions(&lab.node().run("eniac uninstall --hand-back --dry-run"), &["striped connections: "]);
}

#[test]
fn a_flow_keeps_its_card_and_its_order_as_it_enters_the_cache() {
    let testbed = CacheTestbed::from(striping(p4d()));
    let pod = loader(&testbed.lab);
    testbed.await_caching("loader", "on");
    let mut tcp = connections(4, &pod, &testbed.client);
    let flow = UdpFlow::open(&pod, &testbed.peer);
    assert_eq!(by_card(&testbed.lab, &tcp).len(), 4);
    assert_ne!(*flow.seen.ip(), pod.address);
    let burst = || {
        for number in 0..20u8 {
            let _ = flow.client.send(&[number]);
        }
        for number in 0..20 {
            assert_eq!(receive(&flow.server, wait_timeout()), Some((vec![number], flow.seen)));
        }
    };
    eventually("the flow is cached", || testbed.misses_of(&mut || burst()) <= 8);
    testbed.await_cached(|| tcp.iter_mut().for_each(Connection::exchange));
    tcp.iter_mut().for_each(|connection| connection.upload(2));
    flow.exchange(20_000);

    // An error about a striped answer leaves by the flow's lane, and quotes the answer as it was sent.
    let mut wire = Wire::open(&testbed.peer);
    let UdpFlow { client, server, seen } = flow;
    drop(client);
    server.send_to(b"late", seen).unwrap();
    let error = wire.expect(ICMP);
    assert_eq!((error.source().ip(), error.quote().destination()), (seen.ip(), seen));
    testbed.assert_nothing_dropped();
}

#[test]
fn service_local_and_inbound_flows_are_not_striped() {
    for cache in ["true", "false"] {
        let lab = striping(p4d()).env(&format!("ENIAC_FLOW_CACHE={cache}")).up();
        let pod = loader(&lab);
        let plain = lab.add_pod("plain");
        let node = lab.node();
        let peer = lab.host("peer");
        // One Service has an address that is itself in a striped range.
        for service in [CLUSTER_IP, "10.0.200.1:80"].map(|text| text.parse::<SocketAddrV4>().unwrap()) {
            let address = service.ip();
            let endpoint = peer.at(8080);
            node.run(&format!("iptables -t nat -A PREROUTING -d {address} -j DNAT --to {}", endpoint.ip()));
            let service = SocketAddrV4::new(*address, 8080);
            assert_eq!(*Connection::through(&pod, 0, service, &peer.listen(8080)).seen.ip(), pod.address);
            assert_eq!(*UdpFlow::through(pod.udp(0), service, &peer.udp(8080)).seen.ip(), pod.address);
        }
        assert_eq!([&plain, &node].map(|local| pod.seen_by(local)), [pod.address; 2]);
        assert_eq!(
            (plain.seen_by(&peer), pod.seen_by(&lab.host("internet"))),
            (plain.address, node.address())
        );
        assert_eq!(node.seen_by(&peer), node.address());

        Connection::open(&peer, &pod);
        let inbound = UdpFlow::open(&peer, &pod);
        inbound.server.connect(inbound.seen).unwrap();
        inbound.exchange(4);
        assert_eq!(lab.events("flow_striped"), 0);
        assert_ne!(*Connection::open(&pod, &peer).seen.ip(), pod.address);
        lab.assert_vpc_dropped_nothing();
    }
}

#[test]
fn a_lane_and_the_nodes_own_socket_on_its_address_do_not_share_a_port() {
    let lab = striping(p4d()).env("AWS_VPC_K8S_CNI_RANDOMIZESNAT=none").up();
    let pod = loader(&lab);
    let peer = lab.host("peer");
    let server = peer.udp(53);
    let flow = UdpFlow::through(pod.udp(40_000), peer.at(53), &server);
    assert_eq!(flow.seen.port(), 40_000);
    let socket = lab.node().enter(|| std::net::UdpSocket::bind(flow.seen)).unwrap();
    let own = UdpFlow::through(socket, peer.at(53), &server);
    assert!(own.seen.ip() == flow.seen.ip() && own.seen != flow.seen);
    [flow, own].iter().for_each(|it| it.exchange(4));
}

#[test]
fn pods_of_one_connection_each_take_different_lanes() {
    let lab = striping(p4d()).up();
    let pods = ["a", "b", "c", "d"].map(|name| pod_with(&lab, name, "stripe=true"));
    let firsts = pods.each_ref().map(|pod| Connection::open(pod, &lab.host("client")));
    assert_eq!(by_card(&lab, &firsts).len(), 4);
}

#[test]
fn a_card_that_fails_breaks_only_its_own_flows() {
    let lab = striping(p4d()).up();
    let pod = loader(&lab);
    let far = lab.host("client");
    // The second round fails the pod's own ENI. Even then, only the striped flows of that ENI's lane may break.
    for failing in [2, lab.card_of(pod.address)] {
        let all = connections(8, &pod, &far);
        let (lost, mut others): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|it| lab.card_of(*it.seen.ip()) == failing);
        let eni = lab.eni_of(*lost[0].seen.ip());
        let udp =
            (0..4).map(|_| UdpFlow::open(&pod, &far)).find(|it| it.seen.ip() == lost[0].seen.ip()).unwrap();
        under_traffic(&mut others, &[], || {
            lab.sim("link", &[&eni.id, "down"]);
            lab.await_problem("no carrier");
        });
        assert_mentions(&lab.status()["notices"].to_string(), &[&format!("has no lane on card {failing}")]);
        // The same sockets move to another lane. This also covers a new socket that happens to get the same ports.
        assert_ne!(
            UdpFlow::through(udp.client, far.at(udp.server.local_addr().unwrap().port()), &udp.server)
                .seen
                .ip(),
            udp.seen.ip()
        );
        let cards: Vec<_> = by_card(&lab, &connections(6, &pod, &far));
        assert_eq!(cards, (0..4).filter(|card| *card != failing).map(|card| (card, 2)).collect::<Vec<_>>());

        lab.sim("link", &[&eni.id, "up"]);
        eventually("the ENI is a lane again", || {
            lab.status()["pods"][0]["lanes"].as_array().unwrap().len() == 4
        });
    }
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_pods_numa_node_or_cards_limit_its_lanes_even_after_the_checkpoint_is_lost() {
    // With a prefix, the second pod shares the first pod's ENI.
    let lab = striping(p5()).env("ENABLE_PREFIX_DELEGATION=true").up();
    let far = lab.host("client");
    let add = |name, selection: &str| {
        lab.try_add_pod(
            name,
            &["--annotation=eniac.io/stripe=true", &format!("--annotation=eniac.io/{selection}")],
        )
        .unwrap()
    };
    let [on_node_1, on_two_cards] = [add("numa", "numa-node=1"), add("cards", "card=16,24")];
    assert_eq!(lab.eni_of(on_node_1.address).id, lab.eni_of(on_two_cards.address).id);
    for _ in 0..2 {
        assert_eq!(by_card(&lab, &connections(8, &on_node_1, &far)), [(16, 2), (20, 2), (24, 2), (28, 2)]);
        assert_eq!(by_card(&lab, &connections(8, &on_two_cards, &far)), [(16, 4), (24, 4)]);
        assert_mentions(&lab.node().run("eniac explain numa 203.0.113.7:443"), &["striped over 4 lanes"]);
        assert_mentions(&lab.node().run("eniac explain cards 203.0.113.7:443"), &["striped over 2 lanes"]);
        lab.kill_agent();
        std::fs::remove_file(lab.path("state_dirs").join("checkpoint.json")).unwrap();
        lab.start_agent(&[]);
    }
}
