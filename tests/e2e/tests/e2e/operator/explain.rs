//! Compares `eniac explain` with the packets that really leave.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use eniac_e2e::{Connection, Host, Lab, Pod, Tap, assert_mentions, eventually};
use serde_json::Value;

use super::{items, run, text};
use crate::branches::{self, MODES, assert_no_misdirected_frames, branch_pod};
use crate::cards::p4d;
use crate::datapath::Testbed;
use crate::datapath::services::{self, CLUSTER_IP};

/// Asserts that `eniac explain` predicts the links and source addresses of the pod's packets to the far end. It
/// opens enough connections to use every lane. Returns the command's JSON output.
#[track_caller]
fn assert_agrees(lab: &Lab, pod: &Pod, far: &Host, path: &str) -> Value {
    let destination = far.address();
    let enis = lab.enis();
    let result = run(lab, &format!("eniac explain {} {destination} --json", pod.name));
    let explanation = result.json();
    assert_eq!((result.code, text(&explanation["path"])), (0, path), "{explanation:#}");

    let tap = Tap::open(&lab.node());
    let connections = [(); 8].map(|()| Connection::open(pod, far));
    let captured = tap.sent_to(destination);
    // A direct packet to a pod passes no link of the node on its way out.
    assert!(
        !captured.is_empty()
            || path == "node"
            || (path == "local-pod" && lab.status()["direct_path"]["opened"] != 0)
    );
    let captured = captured.iter().filter_map(|(link, packet)| {
        let eni = enis.iter().find(|eni| eni.link == *link)?;
        Some((eni.id.clone(), eni.slot.unwrap(), link.clone(), *packet.source().ip()))
    });
    let predicted = items(&explanation["exits"]).map(|exit| {
        let slot = (exit["card"].as_u64().unwrap(), exit["device"].as_u64().unwrap());
        (text(&exit["eni"]).into(), slot, text(&exit["link"]).into(), text(&exit["source"]).parse().unwrap())
    });
    let predicted: BTreeSet<(String, _, String, Ipv4Addr)> = predicted.collect();
    assert_eq!(predicted, captured.collect(), "{explanation:#}");
    let sources: BTreeSet<_> = predicted.iter().map(|exit| exit.3).collect();
    let seen: BTreeSet<_> = connections.iter().map(|connection| *connection.seen.ip()).collect();
    assert_eq!(seen, if sources.is_empty() { [pod.address].into() } else { sources });
    explanation
}

#[test]
fn explain_agrees_with_vpc_translated_excluded_and_local_packets() {
    let testbed = Testbed::from(Testbed::plan().env("AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS=203.0.113.0/24"));
    let lab = &testbed.lab;
    let pod = &testbed.pod;
    let neighbour = lab.add_pod("db");
    for (far, path) in [
        (&testbed.peer, "vpc"),
        (&testbed.internet, "translated"),
        (&testbed.client, "excluded"),
        (&neighbour, "local-pod"),
        (&testbed.node, "node"),
    ] {
        assert_agrees(lab, pod, far, path);
    }
    let shown = testbed.node.run("eniac explain default/web 198.51.100.10:443");
    assert_mentions(
        &shown,
        &["translated", &lab.primary().id, &testbed.node.address().to_string(), "outside the VPC"],
    );
    assert!(!shown.contains('\x1b'));
    assert_eq!(run(lab, &format!("eniac explain {} DB --json", pod.address)).json()["path"], "local-pod");

    lab.restart_agent(&["AWS_VPC_K8S_CNI_EXTERNALSNAT=true", "AWS_VPC_K8S_CNI_EXCLUDE_SNAT_CIDRS="]);
    lab.kill_agent();
    assert_agrees(lab, pod, &testbed.client, "untranslated");
}

#[test]
fn explain_agrees_with_a_striped_pods_packets() {
    let testbed = Testbed::from(p4d().env("ENIAC_STRIPE_CIDRS=203.0.113.0/24"));
    let lab = &testbed.lab;
    let loader = lab.try_add_pod("loader", &["--annotation", "eniac.io/stripe=true"]).unwrap();
    eventually("the pod has its lanes", || {
        items(&lab.status()["pods"]).any(|pod| pod["lanes"][3].is_string())
    });
    assert_eq!(items(&assert_agrees(lab, &loader, &testbed.client, "striped")["exits"]).count(), 4);
    assert_agrees(lab, &loader, &testbed.peer, "vpc");
    assert_agrees(lab, &testbed.pod, &testbed.client, "translated");
    assert_eq!(
        run(lab, "eniac explain loader 203.0.113.7 --protocol ICMP --json").json()["path"],
        "translated"
    );
}

#[test]
fn explain_agrees_with_a_branch_pods_packets_in_both_modes() {
    for mode in MODES {
        let testbed = Testbed::from(branches::plan(mode));
        let lab = &testbed.lab;
        let is_strict = mode == "strict";
        let pod = branch_pod(lab, "guarded", "sg-open");
        // The VPC accepts the pod's address only with this VLAN tag.
        let explanation = assert_agrees(lab, &pod, &testbed.peer, "vpc");
        assert_eq!(explanation["exits"][0]["vlan"], lab.eni_of(pod.address).json["vlan"].as_u64().unwrap());
        assert_agrees(lab, &pod, &testbed.client, if is_strict { "untranslated" } else { "translated" });
        assert_agrees(lab, &pod, &testbed.node, if is_strict { "vpc" } else { "node" });
        assert_agrees(lab, &pod, &testbed.pod, if is_strict { "vpc" } else { "local-pod" });
        assert_agrees(lab, &testbed.pod, &pod, if is_strict { "vpc" } else { "local-pod" });
        assert_no_misdirected_frames(lab);
    }
}

#[test]
fn explain_names_drops_and_services_and_refuses_what_it_cannot_know() {
    let testbed = Testbed::new();
    let lab = &testbed.lab;
    let gone = lab.add_pod("gone").at(9);
    lab.del_pod("gone");
    let assert_dropped = |to, reason: &str| {
        let result = run(lab, &format!("eniac explain web {to} --json"));
        assert_eq!((result.code, &result.json()["drop_reason"]), (1, &reason.into()));
        testbed.pod.udp(0).send_to(b"x", to).unwrap();
        eventually("the programs agree", || lab.drops(reason) == 1);
    };
    assert_dropped(gone, "no_pod");

    let backend = lab.add_pod("backend");
    testbed.node.run(&services::iptables_rules(&backend, &testbed.client));
    Connection::through(&testbed.pod, 0, CLUSTER_IP.parse().unwrap(), &backend.listen(8080));
    let explanation = run(lab, &format!("eniac explain web {CLUSTER_IP} --json")).json();
    assert_eq!(
        (text(&explanation["path"]), &explanation["endpoints"], text(&explanation["outcome"])),
        ("service", &serde_json::json!([backend.address]), "unknown")
    );

    lab.sim("link", &[&lab.eni_of(testbed.pod.address).id, "down"]);
    lab.await_problem("has no carrier");
    assert_dropped(testbed.peer.at(9), "eni_down");

    for (arguments, cause) in [
        ("nobody 10.0.0.1", "no pod of this node is \"nobody\""),
        ("web s3.amazonaws.com", "neither an address nor a pod"),
        ("web svc/nothing", "nor a Service"),
        ("web 10.0.0.0/8", "neither an address nor a pod"),
        ("web web", "the pod's own address"),
    ] {
        let result = run(lab, &format!("eniac explain {arguments}"));
        assert_eq!((result.code, result.out.as_str()), (2, ""));
        assert_mentions(&result.errors, &[cause, "fix:"]);
    }
}
