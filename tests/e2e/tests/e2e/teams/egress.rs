//! The address under which a team's pods reach the internet.

use eniac_e2e::teams::Team;
use eniac_e2e::{Connection, Lab, UdpFlow, eventually, under_traffic};

use super::{BLUE, RED, plan};
use crate::ipv6::ipv6_only;
use crate::loading::attach_modes;
use crate::upgrade::{other_object, other_release};

fn set_snat(lab: &Lab, team: Team, value: &str) {
    let (name, subnet, group) = (team.eniconfig(), team.subnet(), team.group());
    let object = format!(
        "kind: ENIConfig\nmetadata: {{name: {name}, annotations: {{eniac.io/snat: '{value}'}}}}\n\
         spec: {{subnet: {subnet}, securityGroups: [{group}]}}\n"
    );
    lab.write_manifest(&format!("eniconfig-{name}.yaml"), &object);
    eventually("the agent has the annotation", || {
        let status = lab.status();
        status["pools"].as_array().unwrap().iter().any(|pool| pool["team"] == name && pool["snat"] == value)
    });
}

#[test]
fn each_team_keeps_its_address_across_restarts_an_upgrade_and_a_rollback() {
    for mode in attach_modes() {
        let lab = plan().env(mode).up_with_teams(&[RED, BLUE]);
        let (node, internet) = (lab.node(), lab.host("internet"));
        let pods = [lab.add_team_pod(RED, "red"), lab.add_team_pod(BLUE, "blue"), lab.add_pod("other")];
        let expected = [RED.egress_address(), BLUE.egress_address(), node.address()];
        let check = || assert_eq!(pods.each_ref().map(|pod| pod.seen_by(&internet)), expected, "{mode}");
        check();
        let mut tcp = pods.each_ref().map(|pod| Connection::open(pod, &internet));
        let udp = [UdpFlow::open(&pods[0], &internet), UdpFlow::open(&pods[0], &pods[1])];
        under_traffic(&mut tcp, &udp, || {
            lab.restart_agent(&[]);
            check();
            lab.kill_agent();
            check();
            node.run(&other_release(&other_object()));
            check();
            std::fs::remove_file(lab.path("state_dirs").join("checkpoint.json")).unwrap();
            lab.start_agent(&[]);
            check();
        });
        assert_eq!(lab.add_team_pod(RED, "young").seen_by(&internet), RED.egress_address());
        lab.assert_vpc_dropped_nothing();
    }
}

#[test]
fn an_eniconfig_chooses_the_nodes_snat_or_ranges_to_translate() {
    let lab = plan().up_with_teams(&[RED, BLUE]);
    let [red, blue] = [(RED, "red"), (BLUE, "blue")].map(|(team, name)| lab.add_team_pod(team, name));
    let [node, internet, client, peer] = ["node1", "internet", "client", "peer"].map(|name| lab.host(name));
    // The client is reached as over a transit gateway, and not through the NAT gateway.
    let (own, translated) = (RED.egress_address(), node.address());
    for (snat, expected) in [
        ("node", [translated; 2]),
        ("198.51.100.0/24", [translated, red.address]),
        ("none", [own, red.address]),
    ] {
        set_snat(&lab, RED, snat);
        assert_eq!([&internet, &client].map(|far| red.seen_by(far)), expected, "{snat}");
        assert_eq!([&peer, &blue].map(|far| red.seen_by(far)), [red.address; 2], "{snat}");
        assert_eq!(blue.seen_by(&internet), BLUE.egress_address(), "{snat}");
        UdpFlow::open(&red, &internet).exchange(20_000);
    }
    assert_eq!(lab.map("team_snat").len(), 0);
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_changed_snat_annotation_leaves_translated_connections_open() {
    let lab = plan().up_with_teams(&[RED]);
    let (pod, internet) = (lab.add_team_pod(RED, "red"), lab.host("internet"));
    let mut untranslated = Connection::open(&pod, &internet);
    set_snat(&lab, RED, "node");
    let mut translated = Connection::open(&pod, &internet);
    untranslated.exchange();
    set_snat(&lab, RED, "none");
    translated.exchange();
    untranslated.exchange();
}

#[test]
fn an_ipv6_only_pods_ipv4_traffic_leaves_by_its_teams_nat_gateway() {
    let lab = ipv6_only(plan()).up_with_teams(&[RED]);
    let (pod, internet) = (lab.add_team_pod(RED, "red"), lab.host("internet"));
    assert_eq!(pod.seen_by(&internet), RED.egress_address());
    set_snat(&lab, RED, "node");
    assert_eq!(pod.seen_by(&internet), lab.node().address());
    assert_eq!(pod.seen_by(&lab.host("peer")), lab.enis_in(&RED.subnet())[0].addresses[0]);
    assert_eq!(lab.add_pod("other").seen_by(&internet), lab.node().address());
    lab.assert_vpc_dropped_nothing();
}
