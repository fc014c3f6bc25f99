//! Branches, cards and the operator's commands, with IPv6.

use eniac_e2e::{Connection, Datagrams, assert_mentions, eventually};
use serde_json::{Value, json};

use super::{alone, cached, dual, granted, granted_ipv6, reaches};
use crate::branches::{self, assert_well_formed, branch_pod};
use crate::cache::Cached;
use crate::cards::budgets::{assert_limited, flood};
use crate::cards::{p4d, pod_with};
use crate::datapath::services::{self, IPV6_CLUSTER_IP};

#[test]
fn a_branch_pod_has_its_branchs_address_and_groups() {
    for (mode, families, count) in
        [("strict", alone as fn(_) -> _, 1), ("standard", alone, 1), ("strict", dual, 2)]
    {
        let rig = Cached::under(families(branches::plan(mode)), services::ip6tables_rules);
        let [open, closed] = ["open", "closed"].map(|name| branch_pod(&rig.lab, name, &format!("sg-{name}")));
        let (address, branch) = (granted_ipv6(&open), rig.lab.eni_of(granted_ipv6(&open)));
        assert_eq!((&*branch.kind, granted(&open).len()), ("branch", count));
        assert!(reaches(&open, &rig.peer), "it has no way out by IPv4");
        let [open, closed, plain, peer, node] =
            [&*open, &closed, &rig.pod, &rig.peer, &rig.node].map(|it| it.ipv6());
        assert_eq!([&peer, &plain].map(|far| open.seen_by(far)), [address; 2]);
        assert!(reaches(&peer, &open) && !reaches(&peer, &closed));
        assert_eq!([&plain, &node].map(|local| reaches(local, &closed)), [mode == "standard"; 2], "{mode}");
        Connection::open(&node, &open).download(1);
        let listener = rig.backend.ipv6().listen(8080);
        Connection::through(&open, 0, IPV6_CLUSTER_IP.parse().unwrap(), &listener).upload(1);

        let mut connection = Connection::open(&open, &peer);
        rig.await_caching("open", "on");
        rig.warm(|| connection.exchange());
        rig.lab.restart_agent(&[]);
        connection.upload(3);
        assert_well_formed(&rig.lab);

        // What it was given is known from the pod, whatever the settings have become.
        rig.lab.restart_agent(&["ENABLE_IPv4=true", "ENABLE_IPv6=false"]);
        let pods = rig.lab.status()["pods"].take();
        let listed = pods.as_array().unwrap().iter().find(|pod| pod["name"] == "default/open").unwrap();
        assert_eq!(listed["addresses"].as_array().unwrap().len(), count);
        let losses = rig.node.run("eniac uninstall --hand-back --dry-run");
        assert_eq!(losses.contains("a branch's IPv6 is not handed back"), count == 1, "{losses}");
    }
}

#[test]
fn a_pod_goes_on_the_card_that_it_asks_for_behind_its_guard_and_budget() {
    for fault in ["xdp=true", "xdp=false"] {
        let lab = alone(p4d()).env("ENIAC_XDP_GUARD=true").env("ENIAC_CARD_BUDGETS=1=2M").fault(fault).up();
        let [pod, gone, other] = [("web", 1), ("gone", 1), ("other", 3)]
            .map(|(name, card)| pod_with(&lab, name, &format!("card={card}")));
        assert_eq!([&pod, &other].map(|pod| lab.card_of(granted_ipv6(pod))), [1, 3]);
        let peer = lab.host("peer").ipv6();
        lab.del_pod("gone");
        (0..10).for_each(|_| drop(peer.udp(0).send_to(b"stray", (granted_ipv6(&gone), 53))));
        eventually("the guard drops them", || lab.drops("unheld") == 10);

        let flow = Datagrams::open(&pod.ipv6(), &peer);
        assert_limited(flood(|bytes| flow.client.send(bytes), &flow.server));
        assert_limited(flood(|bytes| flow.server.send_to(bytes, flow.seen), &flow.client));
        Connection::open(&other.ipv6(), &peer).upload(10);
        lab.assert_vpc_dropped_nothing();
    }
}

#[test]
fn the_operators_commands_know_both_families() {
    let rig = cached(alone);
    let (lab, pod, peer) = (&rig.lab, rig.pod.ipv6(), rig.peer.ipv6());
    let ask = |command: &str| -> Value {
        serde_json::from_str(&rig.node.run(&format!("eniac {command} --json"))).unwrap()
    };
    let exit = |to: &dyn std::fmt::Display| {
        let exit = &ask(&format!("explain web {to}"))["exits"][0];
        (exit["eni"].as_str().unwrap().to_owned(), exit["source"].clone())
    };
    assert_eq!(exit(&peer.address()), (lab.eni_of(pod.address()).id, json!(pod.address())));
    assert_eq!(exit(&rig.peer.address()), (lab.primary().id, json!(rig.node.address())));
    assert_eq!(ask(&format!("explain web {}", rig.backend.ipv6().address()))["path"], "local-pod");

    let (mut connection, _translated) =
        (Connection::open(&pod, &peer), Connection::open(&rig.pod, &rig.internet));
    eventually("both directions are listed", || {
        // A slow connection is not cached.
        (0..40).for_each(|_| connection.exchange());
        let listed = ask("flows web --table cache")["cache"].clone();
        listed[1]["comes"]["source"]["address"] == json!(pod.address())
            || listed[0]["comes"]["source"]["address"] == json!(pod.address())
    });
    assert_eq!(ask("flows")["nat"][0]["pod"], "default/web");

    let listed = &lab.status()["pods"][0];
    assert_eq!(
        (&listed["address"], &listed["egress_address"]),
        (&json!(pod.address()), &json!(rig.pod.address()))
    );
    assert_mentions(&lab.scrape(), &["/80\"} 2\n", "awscni_assigned_ip_addresses 2\n"]);
    assert_mentions(&rig.node.run("eniac doctor"), &["sysctls"]);
    lab.kill_agent();
    rig.node.run("sysctl -w net.ipv6.conf.all.forwarding=0");
    assert_mentions(&rig.node.run("eniac doctor || true"), &["net/ipv6/conf/all/forwarding"]);
}
