//! Tests of the compiler, against a model of the maps and a direct evaluation of the policies.

mod cluster;
pub mod maps;
mod property;

use std::net::IpAddr;
use std::time::Duration;

use eniac_model::cluster::Kind;
use eniac_model::datapath::PolicyAction::{Allow, Deny};
use eniac_model::policy::PolicyDirection::Ingress;
use eniac_model::policy::{
    Action, PeerSelector, PodSelector, Policy, PolicyKind, PortProtocol, PortSelector, Requirement, Rule,
    Selector, Tier,
};

use self::cluster::{Change, Cluster, Probe, identity};
use super::MAX_RULE_ENTRIES;

fn app(name: &str) -> PodSelector {
    PodSelector { pods: Selector([Requirement::equals("app", name)].into()), ..PodSelector::default() }
}

/// A NetworkPolicy in the namespace `default`, which lets `peer` reach these TCP ports of the pods of the app `name`.
pub fn allowing(name: &str, peer: Option<PeerSelector>, ports: impl IntoIterator<Item = u16>) -> Policy {
    let ports = ports.into_iter().map(|port| PortSelector::Range(PortProtocol::Tcp, port..=port));
    let rule = Rule {
        name: "ingress[0]".into(),
        action: Action::Allow,
        peers: peer.map(|peer| vec![peer]),
        ports: Some(ports.collect()),
    };
    Policy {
        kind: PolicyKind::Network,
        name: format!("default/{name}"),
        uid: String::new(),
        tier: Tier::NetworkPolicy,
        priority: 0,
        subject: PodSelector { namespaces: Selector::of_namespace("default"), ..app(name) },
        ingress: Some(vec![rule]),
        egress: None,
        unsupported: Vec::new(),
    }
}

fn address(last: u8) -> IpAddr {
    [10, 0, 0, last].into()
}

/// A cluster with the local pods `web` (address 1) and `db` (2), and the remote pod `client` (9).
fn small_cluster(max_entries: usize) -> Cluster {
    let mut cluster = Cluster::new(max_entries);
    let pod = |name, last| Some(identity([("app", name)].into_iter().collect(), [address(last)]));
    cluster.change(Change::LocalPod("default/web".into(), pod("web", 1)));
    cluster.change(Change::LocalPod("default/db".into(), pod("db", 2)));
    cluster.change(Change::RemotePod("default/client".into(), pod("client", 9)));
    cluster
}

fn from_client(server: u8, port: u16) -> Probe {
    Probe {
        direction: Ingress,
        pod: address(server),
        peer: address(9),
        protocol: PortProtocol::Tcp as u8,
        port,
    }
}

#[test]
fn a_cluster_without_policies_has_no_entries_and_no_watch() {
    let mut cluster = small_cluster(MAX_RULE_ENTRIES);
    cluster.settle();
    assert!(!cluster.compiler.is_on() && cluster.compiler.watched_kinds().is_empty());
    assert!(cluster.maps.is_empty());
}

#[test]
fn all_pods_are_watched_only_while_a_local_pod_needs_them() {
    let mut cluster = small_cluster(MAX_RULE_ENTRIES);
    let watches_pods = |cluster: &Cluster| cluster.compiler.watched_kinds().contains(&Kind::PeerPod);
    cluster.set_policy(allowing("elsewhere", Some(PeerSelector::Pods(app("client"))), [80]));
    cluster.set_policy(allowing("db", None, [80]));
    cluster.settle();
    assert!(!watches_pods(&cluster));

    cluster.set_policy(allowing("web", Some(PeerSelector::Pods(app("client"))), [80]));
    cluster.settle();
    assert!(watches_pods(&cluster));

    cluster.change(Change::LocalPod("default/web".into(), None));
    cluster.wait(Duration::from_secs(70));
    assert!(!watches_pods(&cluster));
}

#[test]
fn a_pod_keeps_its_rules_until_the_peers_of_its_new_rules_are_listed() {
    let mut cluster = small_cluster(MAX_RULE_ENTRIES);
    cluster.set_policy(allowing("web", None, [80]));
    cluster.settle();
    cluster.set_policy(allowing("web", Some(PeerSelector::Pods(app("client"))), [80, 81]));
    cluster.compile();
    assert_eq!([80, 81].map(|port| cluster.maps.decide(&from_client(1, port))), [Allow, Deny]);
    cluster.settle();
    assert_eq!([80, 81].map(|port| cluster.maps.decide(&from_client(1, port))), [Allow, Allow]);
}

#[test]
fn a_policy_that_does_not_fit_closes_its_pod_and_no_other() {
    let mut cluster = small_cluster(100);
    cluster.set_policy(allowing("db", None, [80]));
    cluster.set_policy(allowing("web", None, (1..=150).map(|number| 2 * number)));
    cluster.settle();
    assert_eq!([1, 2].map(|pod| cluster.maps.decide(&from_client(pod, 80))), [Deny, Allow]);
    assert!(cluster.maps.rule_count() <= 100);

    cluster.set_policy(allowing("web", None, [80]));
    cluster.settle();
    assert_eq!(cluster.maps.decide(&from_client(1, 80)), Allow);
}

#[test]
fn a_reused_address_inherits_no_permission() {
    let mut cluster = small_cluster(MAX_RULE_ENTRIES);
    cluster.set_policy(allowing("web", Some(PeerSelector::Pods(app("client"))), [80]));
    cluster.settle();
    assert_eq!(cluster.maps.decide(&from_client(1, 80)), Allow);

    // The object of the deleted `client` is still there when the newer pod appears with its address.
    let mut newer = identity([("app", "other")].into_iter().collect(), [address(9)]);
    newer.created = 1;
    cluster.change(Change::RemotePod("default/another".into(), Some(newer)));
    cluster.settle();
    assert_eq!(cluster.maps.decide(&from_client(1, 80)), Deny);
}

#[test]
fn entries_that_nothing_uses_are_removed() {
    let mut cluster = small_cluster(MAX_RULE_ENTRIES);
    for port in 1..=20 {
        cluster.set_policy(allowing("web", Some(PeerSelector::Pods(app("client"))), [port]));
        cluster.settle();
    }
    cluster.restart();
    cluster.wait(Duration::from_secs(20));
    assert_eq!((cluster.maps.rule_count(), cluster.maps.name_count()), (1, 2));

    cluster.change(Change::Policy((PolicyKind::Network, "default/web".into()), None));
    cluster.settle();
    assert!(cluster.maps.is_empty());
}
