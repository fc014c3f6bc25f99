//! Flows that a pod did not open, and flows that are older than the programs.

use eniac_e2e::wire::{ACK, FIN, Packet, TCP, Wire};
use eniac_e2e::{Connection, Datagrams, Lab, Plan, eventually, patience, receive};

use super::Rig;

#[test]
fn answers_to_a_client_outside_leave_untranslated_by_the_pods_eni() {
    let rig = Rig::new();
    assert_eq!(rig.client.seen_by(&rig.pod), rig.client.address());
    assert!(rig.client.pings(rig.pod.address, ""));

    let mut wire = Wire::open(&rig.client);
    let late_fin = Packet::tcp(rig.pod.at(80), rig.client.at(40000), FIN | ACK, 7);
    Wire::open(&rig.pod).send(&late_fin);
    assert_eq!(wire.expect(TCP).source(), rig.pod.at(80));
    assert_eq!(rig.lab.events("mapping_opened"), 0);
    rig.lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_stray_packet_does_not_make_a_pods_connection_inbound() {
    let rig = Rig::new();
    let listener = rig.client.listen(443);
    let mut wire = Wire::open(&rig.pod);
    Wire::open(&rig.client).send(&Packet::tcp(rig.client.at(443), rig.pod.at(20000), ACK, 7));
    wire.expect(TCP);
    assert_eq!(
        *Connection::through(&rig.pod, 20000, rig.client.at(443), &listener).seen.ip(),
        rig.node.address()
    );
}

#[test]
fn a_finished_mapping_does_not_catch_an_inbound_connection_on_its_tuple() {
    let rig = Rig::new();
    Connection::through(&rig.pod, 20000, rig.client.at(443), &rig.client.listen(443)).close();
    eventually("the mapping is closed", || rig.lab.map("nat")[0]["value"]["state"] == "Closed");
    let inbound = Connection::through(&rig.client, 443, rig.pod.at(20000), &rig.pod.listen(20000));
    assert_eq!(inbound.seen, rig.client.at(443));
}

#[test]
fn flows_older_than_the_programs_go_on() {
    // Pods on the primary work without the programs, under another CNI's SNAT rule.
    let lab: Lab = Plan::new("m5-routed-client").env("AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=false").up();
    let (pod, node, client, internet) =
        (lab.add_pod("web"), lab.node(), lab.host("client"), lab.host("internet"));
    lab.kill_agent();
    let rule = "POSTROUTING ! -d 10.0.0.0/16 -j MASQUERADE --random-fully";
    node.run(&format!(
        "rm -r /sys/fs/bpf/eniac; tc qdisc del dev {} clsact || true; iptables -t nat -A {rule}",
        lab.primary().link
    ));
    eventually("the programs are gone", || !still_translates(&lab));
    let (mut outbound, outbound_udp) = (Connection::open(&pod, &internet), Datagrams::open(&pod, &internet));
    let (mut inbound, inbound_udp) = (Connection::open(&client, &pod), Datagrams::open(&client, &pod));

    lab.start_agent(&[]);
    node.run(&format!(
        "iptables -t nat -D {rule}; iptables -t nat -A POSTROUTING -d 192.0.2.99 -j MASQUERADE"
    ));
    let reserved: Vec<_> =
        lab.map("host_nat").iter().map(|entry| entry["key"]["local_port"].clone()).collect();
    assert!(
        reserved.contains(&outbound.seen.port().into())
            && reserved.contains(&outbound_udp.seen.port().into())
    );
    // The pod speaks first, so only conntrack can have told who began.
    inbound_udp.server.send_to(b"push", inbound_udp.seen).unwrap();
    assert_eq!(receive(&inbound_udp.client, patience()).unwrap().0, b"push");
    outbound.exchange();
    outbound_udp.exchange(4);
    inbound.exchange();
    assert_eq!(lab.events("mapping_opened"), 0);
}

/// A tcx link goes a moment after its pin. Until then it translates what netfilter has left alone.
fn still_translates(lab: &Lab) -> bool {
    let mut wire = Wire::open(&lab.host("client"));
    let (pod, client) = (lab.host("web"), lab.host("client"));
    lab.node().run("iptables -t nat -I POSTROUTING -p udp --dport 9 -j ACCEPT");
    pod.udp(0).send_to(b"x", client.at(9)).unwrap();
    *wire.expect(eniac_e2e::wire::UDP).source().ip() != pod.address()
}
