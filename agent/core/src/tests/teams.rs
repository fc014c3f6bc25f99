//! Which pool an ADD uses, and how it fails when that is not known.

use std::net::Ipv4Addr;

use eniac_model::cluster::{Availability, ClusterEvent, EniConfig, Kind, Object, Pod};
use eniac_model::team::SNAT_ANNOTATION;
use eniac_model::veth::VethOwner;
use eniac_model::{Network, PoolConfig, PoolId, Problem};

use super::model::{ADD_TIMEOUT, Node, namespace, sandbox};
use crate::Event;

/// Returns an ENIConfig whose one security group has the same name.
fn eniconfig(name: &str) -> Object {
    let (subnet, security_groups) = ("subnet-1".into(), vec![name.into()]);
    Object::EniConfig(EniConfig {
        name: name.into(),
        annotations: Default::default(),
        subnet,
        security_groups,
    })
}

fn pod(number: u8) -> VethOwner {
    VethOwner { pod: format!("team/pod{number}"), ..sandbox(number, 0) }
}

fn group_of(node: &Node, address: Ipv4Addr) -> String {
    let eni = node.ec2.attached().find(|eni| eni.pod_addresses().any(|own| own == address)).unwrap();
    eni.groups.first().unwrap().to_string()
}

fn node_with_team() -> Node {
    let mut node = Node::new(PoolConfig::default());
    node.apply(eniconfig("red-zone-a"));
    node.apply(namespace("team", Some("red-{zone}")));
    node
}

#[test]
fn a_pool_is_created_when_its_first_pod_is_bound() {
    let mut node = node_with_team();
    node.wait(60);
    assert_eq!(node.ec2.attached().count(), 1);
    node.apply(Object::Pod(Pod { name: "team/pod1".into(), is_pending: true, ..Pod::default() }));
    node.wait(10);
    let calls = node.ec2_calls.len();
    let address = node.add(&pod(1)).unwrap();
    assert_eq!(group_of(&node, address), "red-zone-a");
    assert!(node.ec2_calls.len() <= calls + 1 && node.ec2.attached().count() == 2);
}

#[test]
fn an_add_waits_for_its_namespace_and_then_for_its_eniconfig() {
    let mut node = Node::new(PoolConfig::default());
    node.begin_add(&pod(1));
    for object in [namespace("team", Some("red")), eniconfig("red")] {
        node.wait(10);
        assert_eq!((node.pending_adds.len(), node.address_of(&pod(1))), (1, None));
        node.apply(object);
    }
    node.wait(10);
    assert_eq!(group_of(&node, node.address_of(&pod(1)).unwrap()), "red");
}

#[test]
fn an_add_whose_network_stays_unknown_fails_with_the_cause_and_taints_nothing() {
    let cases = [
        (None, r#"eniac does not know Namespace "team""#),
        (Some("blue-{zone}"), r#"ENIConfig "blue-zone-a""#),
        (Some(" "), "is empty"),
    ];
    for (annotation, cause) in cases {
        let mut node = Node::new(PoolConfig::default());
        if annotation.is_some() {
            node.apply(namespace("team", annotation));
        }
        let start = node.now;
        let problem = node.add(&pod(1)).unwrap_err();
        assert!(problem.cause.contains(cause), "{problem}");
        assert!(node.now.since(start) >= ADD_TIMEOUT, "{problem}");
        node.wait(120);
        assert_eq!(node.availability, Some(Availability::Available), "{problem}");
        node.add(&sandbox(2, 0)).unwrap();
    }
}

#[test]
fn a_team_that_gets_no_slot_taints_nothing() {
    let mut node = Node::new(PoolConfig::default());
    for (number, team) in (1..).zip(["a", "b", "c", "d"]) {
        node.apply(eniconfig(team));
        node.apply(namespace("team", Some(team)));
        assert_eq!(node.add(&pod(number)).is_ok(), team != "d", "{team}");
    }
    assert!(node.refusals[0].cause.contains(r#"ENIConfig "d""#), "{}", node.refusals[0]);
    node.wait(120);
    assert_eq!(node.availability, Some(Availability::Available));
}

#[test]
fn a_changed_annotation_affects_only_new_pods() {
    let mut node = node_with_team();
    let first = node.add(&pod(1)).unwrap();
    node.apply(eniconfig("blue"));
    for (number, annotation, group) in [(2, Some("blue"), "blue"), (3, None, "sg-1")] {
        node.apply(namespace("team", annotation));
        let address = node.add(&pod(number)).unwrap();
        assert_eq!(group_of(&node, address), group);
        node.wait(300);
        // The runtime may repeat the ADD of a sandbox.
        assert_eq!(node.add(&pod(1)), Ok(first));
        assert_eq!(group_of(&node, first), "red-zone-a");
    }
}

#[test]
fn a_teams_eni_serves_no_other_pod_after_its_eniconfig_and_the_checkpoint_are_lost() {
    let mut node = node_with_team();
    let first = node.add(&pod(1)).unwrap();
    node.send(Event::Cluster(ClusterEvent::Deleted(Kind::EniConfig, "red-zone-a".into())));
    node.restart_without_checkpoint();
    node.wait(60);
    for number in 2..20 {
        let address = node.add(&sandbox(number, 0)).unwrap();
        assert_eq!(group_of(&node, address), "sg-1");
    }
    assert_eq!(group_of(&node, first), "red-zone-a");
}

#[test]
fn without_the_api_server_a_pod_of_an_unknown_namespace_does_not_start() {
    let mut node = node_with_team();
    node.api_outage = Some(Problem::new("the API server is down", "Start it."));
    node.restart();
    let problem = node.add(&pod(1)).unwrap_err();
    assert!(problem.cause.contains("the API server is down"), "{problem}");
}

#[test]
fn an_invalid_snat_annotation_stops_only_the_teams_new_pods() {
    let with_snat = |snat: &str| {
        let Object::EniConfig(config) = eniconfig("default") else { panic!("not an ENIConfig") };
        Object::EniConfig(EniConfig { annotations: [(SNAT_ANNOTATION.into(), snat.into())].into(), ..config })
    };
    // Custom networking uses the same ENIConfig.
    let mut node = Node::new(PoolConfig { network: Network::Unknown, ..PoolConfig::default() });
    node.apply(namespace("team", Some("default")));
    node.apply(with_snat("node"));
    node.add(&pod(1)).unwrap();
    node.apply(with_snat("nod"));
    let problem = node.add(&pod(2)).unwrap_err();
    assert!(problem.cause.contains("eniac.io/snat of ENIConfig \"default\" is invalid"), "{problem}");
    assert_eq!(node.core.snat_of(PoolId::Team("default")).to_string(), "node");
    node.add(&sandbox(3, 0)).unwrap();
}
