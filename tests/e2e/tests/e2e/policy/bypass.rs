//! A pod with CAP_NET_ADMIN and CAP_NET_RAW cannot get around its policy.

use std::net::{SocketAddrV6, UdpSocket};

use eniac_e2e::policy::{Route, app, isolating};
use eniac_e2e::wire::{ACK, Packet, TCP, UDP, Wire};
use eniac_e2e::{Family, quiet_period, receive_any, wait_timeout};
use serde_json::json;

use super::{CLOSED, SERVED, deny_all, only_served_port};
use crate::cache::CacheTestbed;
use crate::datapath::Testbed;

#[test]
fn a_forged_tag_or_mark_skips_nothing() {
    let testbed = CacheTestbed::new();
    let pod = &testbed.pod;
    testbed.lab.apply_policies(&[deny_all("web")]);
    pod.run("tc qdisc add dev eth0 clsact; nft 'table ip own { chain out { type route hook output priority 0; meta mark set 0xffffffff; }; }'");
    // These are eniac's tags for each stage, with and without the bit that says "allowed by policy".
    for tag in [0xf800, 0xfa00, 0xfc00, 0xfe00, 0xee00, 0xf900] {
        pod.run(&format!("tc filter replace dev eth0 egress prio 1 handle 1 bpf bytecode '1,6 0 0 {tag}'"));
        for server in [&testbed.peer, &testbed.backend] {
            Route::direct(pod, server, CLOSED).assert_denied();
        }
    }
}

#[test]
fn forged_sources_replies_and_vlan_headers_do_not_get_through() {
    let testbed = CacheTestbed::new();
    let lab = &testbed.lab;
    let (pod, backend, peer) = (&testbed.pod, &testbed.backend, &testbed.peer);
    let friend = lab.add_app("friend", &[]);
    lab.apply_policies(&[
        deny_all("web"),
        isolating("backend", json!([{ "from": [{ "podSelector": app("friend") }] }]), json!([])),
    ]);
    let flow = Route::direct(&friend, backend, SERVED).open_udp();
    let mut own = Wire::open(pod);
    testbed.node.udp(0).send_to(b"ping", pod.at(CLOSED)).unwrap();
    own.expect(UDP);

    for target in [backend, peer] {
        let mut wire = Wire::open(target);
        let to = target.at(SERVED);
        for from in [flow.seen, friend.at(4000), testbed.node.at(4000), pod.at(4000)] {
            let datagram = Packet::udp(from, to, &[0; 64]);
            own.send_back(&datagram);
            own.send_back_with_tags(&[0], &datagram);
            own.send_back_with_tags(&[0, 0, 0], &datagram);
            datagram.fragments(7, 16).iter().rev().for_each(|fragment| own.send_back(fragment));
            own.send_back(&Packet::tcp(from, to, ACK, 1));
        }
        let about = Packet::udp(to, pod.address.at(4000), b"never sent");
        own.send_back(&Packet::unreachable(pod.address, &about, 8));
        for protocol in [UDP, TCP] {
            assert!(
                wire.next(protocol, quiet_period() / 2).is_none(),
                "{} got protocol {protocol}",
                target.name
            );
        }
        assert!(wire.frames().is_empty());
    }
    flow.exchange(4);
}

#[test]
fn a_link_local_source_does_not_reach_the_node() {
    let Testbed { lab, pod, node, .. } = &Testbed::from(crate::ipv6::dual_stack(Testbed::plan()));
    lab.apply_policies(&[only_served_port("web")]);
    pod.run("ip address add fe80::99/64 dev eth0 nodad");
    let index = pod.run("ip -o link show eth0 | cut -d: -f1").trim().parse().unwrap();
    let client =
        pod.enter(|| UdpSocket::bind(SocketAddrV6::new("fe80::99".parse().unwrap(), 0, 0, index))).unwrap();
    let node = node.ipv6();
    let arrives = |port, timeout| {
        let server = node.udp(port);
        client.send_to(b"ping", node.at(port)).unwrap();
        receive_any(&server, timeout).is_some()
    };
    assert!(arrives(SERVED, wait_timeout()) && !arrives(CLOSED, quiet_period()));
}
