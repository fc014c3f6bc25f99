//! Policy holds for every kind of pod.

use std::net::{Ipv4Addr, UdpSocket};

use eniac_e2e::policy::Route;
use eniac_e2e::{Family, Host, UdpFlow, eventually, quiet_period, receive};

use super::third_party_links::links_with_programs;
use super::{CLOSED, SERVED, deny_all, only_served_port};
use crate::branches::{self, MODES};
use crate::cache::CacheTestbed;
use crate::cards::nics::MULTI_NIC;
use crate::cards::p4d;
use crate::datapath::Testbed;

#[track_caller]
fn assert_only_served_port<A: Family>(client: &Host<A>, server: &Host<A>) {
    Route::direct(client, server, SERVED).assert_allowed();
    Route::direct(client, server, CLOSED).assert_denied();
}

#[test]
fn a_branch_pod_has_its_policy_in_each_mode() {
    for mode in MODES {
        let testbed = CacheTestbed::from(branches::plan(mode));
        let lab = &testbed.lab;
        branches::branch_pod(lab, "first", "sg-open");
        lab.apply_policies(&[only_served_port("guarded"), only_served_port("web")]);
        let pod = lab.add_app("guarded", &["--security-groups", "sg-open"]);
        for other in [&testbed.peer, &testbed.backend, &testbed.pod] {
            assert_only_served_port(&pod, other);
            assert_only_served_port(other, &pod);
        }
        assert_only_served_port(&pod, &testbed.node);
        let second = lab.add_app("guarded2", &["--security-groups", "sg-open", "--label", "app=guarded"]);
        assert_only_served_port(&pod, &second);
        Route { client: &pod, dialled: testbed.service(), server: &testbed.backend, port: SERVED }
            .assert_allowed();
        testbed.node.run(&format!(
            "iptables -t nat -A KUBE-SERVICES -d 172.20.0.12 -j DNAT --to-destination {}",
            pod.address
        ));
        for (port, is_allowed) in [(SERVED, true), (CLOSED, false)] {
            let dialled = Ipv4Addr::new(172, 20, 0, 12).at(port);
            Route { client: &testbed.pod, dialled, server: &pod, port }.assert_is(is_allowed);
        }
        Route::direct(&testbed.node, &pod, CLOSED).assert_allowed();

        let mut connection = Route::direct(&testbed.peer, &pod, SERVED).open_tcp();
        testbed.await_cached(|| connection.exchange());
        lab.apply_policies(&[deny_all("guarded")]);
        connection.assert_cut();
        branches::assert_no_misdirected_frames(lab);
        lab.restart_agent(&["AWS_VPC_K8S_CNI_VETHPREFIX=new"]);
        assert_eq!(links_with_programs(lab), Vec::<u64>::new(), "a veth is taken for a tunnel");
    }
}

#[test]
fn a_striped_pod_has_its_policy_on_every_lane() {
    let testbed = CacheTestbed::from(p4d().env("ENIAC_STRIPE_CIDRS=203.0.113.0/24"));
    let lab = &testbed.lab;
    lab.apply_policies(&[only_served_port("loader")]);
    let pod = lab.add_app("loader", &["--annotation", "eniac.io/stripe=true"]);
    let route = Route::direct(&pod, &testbed.client, SERVED);
    let mut connections = Vec::new();
    eventually("the connections use four lanes", || {
        connections.push(route.open_tcp());
        let lanes: std::collections::BTreeSet<_> = connections.iter().map(|it| *it.seen.ip()).collect();
        lanes.iter().filter(|lane| **lane != pod.address).count() == 4
    });
    assert_only_served_port(&pod, &testbed.client);
    lab.apply_policies(&[deny_all("loader")]);
    connections.iter().rev().take(4).for_each(|connection| connection.assert_cut());
}

#[test]
fn a_multi_nic_pod_has_its_policy_on_every_interface() {
    let Testbed { lab, peer, .. } = &Testbed::from(p4d().env("ENABLE_MULTI_NIC=true"));
    lab.apply_policies(&[only_served_port("trainer")]);
    let pod = lab.add_app("trainer", &["--annotation", MULTI_NIC]);
    let listed = pod.result["ips"].as_array().unwrap();
    assert_eq!(listed.len(), 4);
    for entry in listed {
        let address: Ipv4Addr = entry["address"].as_str().unwrap().trim_end_matches("/32").parse().unwrap();
        let bound = |port| pod.enter(|| UdpSocket::bind((address, port))).unwrap();
        UdpFlow::through(bound(0), peer.at(SERVED), &peer.udp(SERVED));
        UdpFlow::through(peer.udp(0), address.at(SERVED), &bound(SERVED));
        let [inside, outside] = [bound(CLOSED), peer.udp(CLOSED)];
        inside.send_to(b"ping", peer.at(CLOSED)).unwrap();
        outside.send_to(b"ping", address.at(CLOSED)).unwrap();
        assert_eq!([inside, outside].map(|socket| receive(&socket, quiet_period())), [None, None]);
    }
}

#[test]
fn an_egress_only_address_has_the_pods_policy() {
    let testbed = Testbed::from(crate::ipv6::ipv6_only(Testbed::plan()));
    testbed.lab.apply_policies(&[only_served_port("web")]);
    assert_only_served_port(&testbed.pod, &testbed.internet);

    let testbed = Testbed::from(Testbed::plan().with_ipv6().env("ENABLE_V6_EGRESS=true"));
    testbed.lab.apply_policies(&[only_served_port("web")]);
    assert_only_served_port(&testbed.pod.ipv6(), &testbed.internet.ipv6());
}
