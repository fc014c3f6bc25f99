//! Which flows are translated, and for how long.

use std::net::SocketAddrV4;
use std::thread::sleep;
use std::time::Duration;

use eniac_e2e::wire::{ACK, FIN, Packet, RST, SYN, TCP, Wire};
use eniac_e2e::{Connection, Datagrams, Tap, eventually, moment, patience, receive, v4, within};
use serde_json::Value;

use super::Rig;

fn tcp_states(rig: &Rig) -> Vec<Value> {
    rig.lab
        .map("nat")
        .iter()
        .filter(|entry| entry["key"]["protocol"] == "Tcp")
        .map(|entry| entry["value"]["state"].clone())
        .collect()
}

#[test]
fn the_vpc_sees_the_pod_and_the_internet_sees_the_node() {
    let rig = Rig::new();
    rig.assert_pod_works();
    assert!(rig.pod.pings(rig.peer.address(), "") && rig.pod.pings(rig.internet.address(), ""));
    assert_eq!(rig.peer.seen_by(&rig.pod), rig.peer.address());
    assert_eq!(rig.node.seen_by(&rig.pod), rig.node.address());
    assert_eq!(rig.pod.seen_by(&rig.lab.add_pod("other")), rig.pod.address);
    assert_eq!(rig.node.seen_by(&rig.internet), rig.node.address());
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn settings_change_new_flows_and_spare_old_ones() {
    let rig = Rig::new();
    let (mut old_tcp, old_udp) =
        (Connection::open(&rig.pod, &rig.client), Datagrams::open(&rig.pod, &rig.client));
    assert_eq!(*old_tcp.seen.ip(), rig.node.address());

    rig.lab.restart_agent(&["AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS=192.168.0.0/16,203.0.113.0/24"]);
    assert_eq!(rig.pod.seen_by(&rig.client), rig.pod.address);
    assert_eq!(rig.pod.seen_by(&rig.internet), rig.node.address());

    rig.lab.restart_agent(&["AWS_VPC_K8S_CNI_EXTERNALSNAT=true"]);
    let (mut direct_tcp, direct_udp) =
        (Connection::open(&rig.pod, &rig.client), Datagrams::open(&rig.pod, &rig.client));
    assert_eq!(*direct_tcp.seen.ip(), rig.pod.address);

    rig.lab.restart_agent(&[]);
    assert_eq!(rig.pod.seen_by(&rig.client), rig.node.address());
    for (tcp, udp) in [(&mut old_tcp, &old_udp), (&mut direct_tcp, &direct_udp)] {
        tcp.exchange();
        udp.exchange(4);
    }
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_range_added_to_the_vpc_is_no_longer_translated() {
    let rig = Rig::new();
    let send = || rig.pod.udp(0).send_to(b"x", "100.64.0.7:9").unwrap();
    let dropped = |reason: &str| rig.lab.state()["dropped"][reason] == 1;
    send();
    eventually("it has gone to the internet", || dropped("no_route"));
    rig.lab.sim("vpc add-cidr", &["100.64.0.0/16"]);
    within(2 * patience(), "the agent has the range", || rig.lab.map("direct").len() == 2);
    let tap = Tap::open(&rig.node);
    send();
    eventually("it has stayed in the VPC", || dropped("no_owner"));
    let sent = tap.sent_to([100, 64, 0, 7].into());
    let sent: Vec<_> = sent.into_iter().map(|(link, packet)| (link, *packet.source().ip())).collect();
    assert_eq!(sent, [(rig.lab.eni_of(rig.pod.address).link, rig.pod.address)]);
    assert_eq!(rig.lab.events("mapping_opened"), 1);
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_mapping_follows_its_connection_and_nothing_else() {
    let rig = Rig::new();
    let mut wire = Wire::open(&rig.pod);
    let mut connection = Connection::open(&rig.pod, &rig.internet);
    let sequence = u32::from_be_bytes(wire.expect(TCP).payload()[4..8].try_into().unwrap());
    let server = v4(connection.server.local_addr().unwrap());
    for flags in [RST, FIN | ACK] {
        Wire::open(&rig.internet).send(&Packet::tcp(
            server,
            connection.seen,
            flags,
            sequence.wrapping_add(1 << 31),
        ));
    }
    assert_eq!(tcp_states(&rig), ["Established"]);
    connection.exchange();
    connection.close();
    eventually("the mapping is closed", || tcp_states(&rig) == ["Closed"]);

    let reset = Connection::open(&rig.pod, &rig.internet);
    socket2::SockRef::from(&reset.server).set_linger(Some(Duration::ZERO)).unwrap();
    drop(reset.server);
    eventually("the reset mapping is swept", || {
        rig.lab.map("nat").len() == 1 && rig.lab.map("nat_index").len() == 1
    });
    assert_eq!(tcp_states(&rig), ["Closed"]);
}

#[test]
fn a_full_table_refuses_pods_new_flows_and_spares_all_others() {
    let rig = Rig::from(Rig::plan().env("ENIAC_NAT_ENTRIES=32"));
    let mut quiet = Connection::open(&rig.pod, &rig.internet);
    let (listener, target, mut open) = (rig.internet.listen(443), rig.internet.at(443), Vec::new());
    // No record of an open connection is evicted, and each pod is too modest for its share to run out first.
    let pods = rig.lab.add_pods(0..8);
    for pod in pods.iter().cycle().take(28) {
        open.push(Connection::through(pod, 0, target, &listener));
    }
    for name in ["x", "y", "z"] {
        open.push(Connection::through(&rig.lab.add_pod(name), 0, target, &listener));
    }
    assert!(rig.lab.add_pod("late").dial(0, target, moment()).is_err());
    assert!(rig.lab.drops("nat_table_full") >= 1);
    assert_eq!(rig.lab.map("nat_index").len(), 32);
    open.iter_mut().for_each(Connection::exchange);
    quiet.exchange();
    assert_eq!(rig.node.seen_by(&rig.internet), rig.node.address());
    assert_eq!(rig.pod.seen_by(&rig.peer), rig.pod.address);
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn the_nodes_flows_go_out_when_its_own_table_is_full() {
    let rig = Rig::from(Rig::plan().env("ENIAC_HOST_NAT_ENTRIES=16"));
    let (listener, target) = (rig.internet.listen(443), rig.internet.at(443));
    let mut open: Vec<_> =
        (20000..20020).map(|port| Connection::through(&rig.node, port, target, &listener)).collect();
    assert!(open.iter().map(|it| it.seen.port()).eq(20000..20020));
    assert!(rig.lab.events("host_flow_untracked") >= 4);
    open.iter_mut().for_each(Connection::exchange);
    rig.assert_pod_works();
}

#[test]
fn an_expired_flow_gets_no_replies_and_can_be_reopened_during_a_sweep() {
    let rig = Rig::from(Rig::plan().env("ENIAC_NAT_UDP_TIMEOUT=2"));
    let (server, target) = (rig.internet.udp(53), rig.internet.at(53));
    let flows: Vec<_> =
        (20000..20400).map(|port| Datagrams::through(rig.pod.udp(port), target, &server)).collect();
    sleep(Duration::from_secs(4));
    server.send_to(b"late", flows[0].seen).unwrap();
    assert_eq!(receive(&flows[0].client, moment()), None);

    // Longer than the sweep's period, so that one runs while the same tuples are being reopened.
    for flow in flows {
        Datagrams::through(flow.client, target, &server).exchange(4);
        sleep(Duration::from_millis(15));
    }
    eventually("all are swept", || rig.lab.map("nat").is_empty() && rig.lab.map("nat_index").is_empty());
}

#[test]
fn a_tuple_that_is_reopened_between_the_sweeps_look_and_its_removal_gets_its_replies() {
    // With its own port, the new flow has the very key that the sweep has marked.
    let rig = Rig::from(Rig::plan().env("AWS_VPC_K8S_CNI_RANDOMIZESNAT=none"));
    assert!(rig.pod.pings(rig.peer.address(), "") && rig.node.pings(rig.internet.address(), ""));
    rig.internet.run("iptables -A INPUT -p tcp -j DROP");
    rig.lab.kill_agent();
    let (own, outside, far) = (rig.pod.at(20000), rig.node.at(20000), rig.internet.address());
    let (sender, target) = (Wire::open(&rig.pod), |port| SocketAddrV4::new(far, port));
    // So many keep one sweep busy for hundreds of reopenings.
    for port in 1..=40_000 {
        sender.send(&Packet::tcp(own, target(port), SYN, 1));
        sender.send(&Packet::tcp(own, target(port), RST, 2));
    }
    // A reset mapping lasts 10 s. A setting that shortened this would shorten the new flows' lives too.
    sleep(Duration::from_secs(13));

    let counted = || rig.lab.status()["nat"]["pod_flows"].as_u64().unwrap();
    let reopened: Vec<_> = std::thread::scope(|scope| {
        let first_sweep = scope.spawn(|| {
            rig.lab.start_agent(&[]);
            eventually("the sweep has ended", || counted() > 0);
        });
        let reopen = |port: &u16| {
            sender.send(&Packet::tcp(own, target(*port), SYN, 1000));
            sleep(Duration::from_micros(100));
        };
        (1..=20_000).take_while(|port| *port == 1 || !first_sweep.is_finished()).inspect(reopen).collect()
    });
    // A busy kernel may drop some of such a burst.
    assert!(rig.lab.events("mapping_opened") > 30_000 && counted() < 30_000, "there was no great sweep");
    let (server, mut inside) = (Wire::open(&rig.internet), Wire::open(&rig.pod));
    for port in reopened {
        server.send(&Packet::segment(target(port), outside, SYN | ACK, [7, 1001], &[]));
        assert_eq!(inside.expect(TCP).source(), target(port));
    }
}
