//! Which flows are translated, and for how long.

use std::thread::sleep;
use std::time::Duration;

use eniac_e2e::wire::{ACK, FIN, Packet, RST, TCP, Wire};
use eniac_e2e::{Connection, Datagrams, eventually, moment, patience, receive, v4, within};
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
    send();
    eventually("it has stayed in the VPC", || dropped("no_owner"));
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
    let (_sink, target) = (rig.internet.udp(9), rig.internet.at(9));
    for port in 20000..20100 {
        rig.pod.udp(port).send_to(b"x", target).unwrap();
    }
    assert_eq!(rig.lab.drops("nat_table_full"), 100 - 31);
    assert_eq!(rig.lab.map("nat_index").len(), 32);
    quiet.exchange();
    assert_eq!(rig.node.seen_by(&rig.internet), rig.node.address());
    assert_eq!(rig.pod.seen_by(&rig.peer), rig.pod.address);
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn the_nodes_flows_go_out_when_its_own_table_is_full() {
    let rig = Rig::from(Rig::plan().env("ENIAC_HOST_NAT_ENTRIES=16"));
    let (server, target) = (rig.internet.udp(53), rig.internet.at(53));
    for port in 20000..20020 {
        assert_eq!(Datagrams::through(rig.node.udp(port), target, &server).seen.port(), port);
    }
    assert_eq!(rig.lab.events("host_flow_untracked"), 4);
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
