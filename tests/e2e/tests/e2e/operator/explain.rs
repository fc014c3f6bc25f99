//! `eniac explain`, against the packets that really leave.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use eniac_e2e::{Connection, Host, Lab, Pod, Tap, assert_mentions, eventually};
use serde_json::Value;

use super::{items, run, text};
use crate::branches::{self, MODES, assert_well_formed, branch_pod};
use crate::cards::p4d;
use crate::datapath::Rig;
use crate::datapath::services::{self, CLUSTER_IP};

/// Opens enough connections to take every lane, and compares links and sources. Returns the explanation.
#[track_caller]
fn assert_agrees(lab: &Lab, pod: &Pod, far: &Host, path: &str) -> Value {
    let (destination, enis) = (far.address(), lab.enis());
    let ran = run(lab, &format!("eniac explain {} {destination} --json", pod.name));
    let said = ran.json();
    assert_eq!((ran.code, text(&said["path"])), (0, path), "{said:#}");

    let tap = Tap::open(&lab.node());
    let connections = [(); 8].map(|()| Connection::open(pod, far));
    let captured = tap.sent_to(destination);
    assert!(!captured.is_empty() || path == "node");
    let captured = captured.iter().filter_map(|(link, packet)| {
        let eni = enis.iter().find(|eni| eni.link == *link)?;
        Some((eni.id.clone(), eni.slot.unwrap(), link.clone(), *packet.source().ip()))
    });
    let foretold = items(&said["exits"]).map(|exit| {
        let slot = (exit["card"].as_u64().unwrap(), exit["device"].as_u64().unwrap());
        (text(&exit["eni"]).into(), slot, text(&exit["link"]).into(), text(&exit["source"]).parse().unwrap())
    });
    let foretold: BTreeSet<(String, _, String, Ipv4Addr)> = foretold.collect();
    assert_eq!(foretold, captured.collect(), "{said:#}");
    let sources: BTreeSet<_> = foretold.iter().map(|exit| exit.3).collect();
    let seen: BTreeSet<_> = connections.iter().map(|connection| *connection.seen.ip()).collect();
    assert_eq!(seen, if sources.is_empty() { [pod.address].into() } else { sources });
    said
}

#[test]
fn it_agrees_with_packets_in_the_vpc_translated_excluded_and_local() {
    let rig = Rig::from(Rig::plan().env("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS=203.0.113.0/24"));
    let (lab, pod) = (&rig.lab, &rig.pod);
    let neighbour = lab.add_pod("db");
    for (far, path) in [
        (&rig.peer, "vpc"),
        (&rig.internet, "translated"),
        (&rig.client, "excluded"),
        (&neighbour, "local-pod"),
        (&rig.node, "node"),
    ] {
        assert_agrees(lab, pod, far, path);
    }
    let shown = rig.node.run("eniac explain default/web 198.51.100.10:443");
    assert_mentions(
        &shown,
        &["translated", &lab.primary().id, &rig.node.address().to_string(), "outside the VPC"],
    );
    assert!(!shown.contains('\x1b'));
    assert_eq!(run(lab, &format!("eniac explain {} DB --json", pod.address)).json()["path"], "local-pod");

    lab.restart_agent(&["AWS_VPC_K8S_CNI_EXTERNALSNAT=true", "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS="]);
    lab.kill_agent();
    assert_agrees(lab, pod, &rig.client, "untranslated");
}

#[test]
fn it_agrees_with_a_striped_pods_packets() {
    let rig = Rig::from(p4d().env("ENIAC_STRIPE_CIDRS=203.0.113.0/24"));
    let lab = &rig.lab;
    let loader = lab.try_add_pod("loader", &["--annotation", "eniac.io/stripe=true"]).unwrap();
    eventually("it has its lanes", || items(&lab.status()["pods"]).any(|pod| pod["lanes"][3].is_string()));
    assert_eq!(items(&assert_agrees(lab, &loader, &rig.client, "striped")["exits"]).count(), 4);
    assert_agrees(lab, &loader, &rig.peer, "vpc");
    assert_agrees(lab, &rig.pod, &rig.client, "translated");
    assert_eq!(
        run(lab, "eniac explain loader 203.0.113.7 --protocol ICMP --json").json()["path"],
        "translated"
    );
}

#[test]
fn it_agrees_with_a_branch_pods_packets_in_both_modes() {
    for mode in MODES {
        let rig = Rig::from(branches::plan(mode));
        let (lab, is_strict) = (&rig.lab, mode == "strict");
        let pod = branch_pod(lab, "guarded", "sg-open");
        // The VPC takes the pod's address under this tag alone.
        let said = assert_agrees(lab, &pod, &rig.peer, "vpc");
        assert_eq!(said["exits"][0]["vlan"], lab.eni_of(pod.address).json["vlan"].as_u64().unwrap());
        assert_agrees(lab, &pod, &rig.client, if is_strict { "untranslated" } else { "translated" });
        assert_agrees(lab, &pod, &rig.node, if is_strict { "vpc" } else { "node" });
        assert_agrees(lab, &pod, &rig.pod, if is_strict { "vpc" } else { "local-pod" });
        assert_agrees(lab, &rig.pod, &pod, if is_strict { "vpc" } else { "local-pod" });
        assert_well_formed(lab);
    }
}

#[test]
fn it_names_drops_and_services_and_refuses_what_it_cannot_know() {
    let rig = Rig::new();
    let lab = &rig.lab;
    let gone = lab.add_pod("gone").at(9);
    lab.del_pod("gone");
    let assert_dropped = |to, reason: &str| {
        let ran = run(lab, &format!("eniac explain web {to} --json"));
        assert_eq!((ran.code, &ran.json()["drop_reason"]), (1, &reason.into()));
        rig.pod.udp(0).send_to(b"x", to).unwrap();
        eventually("the programs agree", || lab.drops(reason) == 1);
    };
    assert_dropped(gone, "no_pod");

    let backend = lab.add_pod("backend");
    rig.node.run(&services::iptables_rules(&backend, &rig.client));
    Connection::through(&rig.pod, 0, CLUSTER_IP.parse().unwrap(), &backend.listen(8080));
    let said = run(lab, &format!("eniac explain web {CLUSTER_IP} --json")).json();
    assert_eq!((text(&said["path"]), &said["endpoints"]), ("service", &serde_json::json!([backend.address])));

    lab.sim("link", &[&lab.eni_of(rig.pod.address).id, "down"]);
    lab.await_problem("has no carrier");
    assert_dropped(rig.peer.at(9), "eni_down");

    for (arguments, cause) in [
        ("nobody 10.0.0.1", "no pod of this node is \"nobody\""),
        ("web s3.amazonaws.com", "neither an address nor a pod"),
        ("web 10.0.0.0/8", "neither an address nor a pod"),
        ("web web", "the pod's own address"),
    ] {
        let ran = run(lab, &format!("eniac explain {arguments}"));
        assert_eq!((ran.code, ran.out.as_str()), (2, ""));
        assert_mentions(&ran.errors, &[cause, "fix:"]);
    }
}
