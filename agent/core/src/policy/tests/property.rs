//! Makes random changes to a cluster. After each, the maps must decide as the policies do, and no write in between may
//! give a connection a verdict that it has neither before nor after the change.

use std::net::IpAddr;
use std::time::Duration;

use eniac_model::policy::{
    Action, Identity, Labels, NamedPort, Operator, PeerSelector, PodSelector, Policy, PolicyDirection,
    PolicyKind, PortProtocol, PortSelector, Requirement, Rule, Selector, Tier,
};
use ipnet::IpNet;
use proptest::collection::{btree_map, btree_set, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::cluster::{Change, Cluster, NAMESPACES, Probe, identity};
use crate::policy::MAX_RULE_ENTRIES;

const KEYS: &[&str] = &["app", "tier"];
const VALUES: &[&str] = &["a", "b"];
const PORTS: &[u16] = &[79, 80, 96];
const PORT_NAMES: &[&str] = &["http", "dns"];
const PROTOCOLS: &[PortProtocol] = &[PortProtocol::Tcp, PortProtocol::Sctp];
const RANGES: &[&str] =
    &["0.0.0.0/0", "10.0.0.0/29", "10.0.0.0/30", "10.0.0.4/30", "10.0.0.3/32", "::/0", "fd00::2/127"];
/// Members 0 and 1 are local pods, 2 to 4 are remote pods, and 5 is a node. Address 6 belongs to nothing.
const MEMBERS: u8 = 7;

#[derive(Clone, Debug)]
enum Step {
    Change(Change),
    /// Changes that one compilation sees together.
    Batch(Vec<Change>),
    Wait(u64),
    Restart,
}

fn addresses(member: u8) -> [IpAddr; 2] {
    [[10, 0, 0, member].into(), [0xfd00, 0, 0, 0, 0, 0, 0, member.into()].into()]
}

fn labels() -> impl Strategy<Value = Labels> {
    btree_map(select(KEYS), select(VALUES), 0..=2).prop_map(Labels::from_iter)
}

fn selector() -> impl Strategy<Value = Selector> {
    let values = || btree_set(select(VALUES).prop_map(String::from), 1..=2);
    let operator = prop_oneof![
        values().prop_map(Operator::In),
        values().prop_map(Operator::NotIn),
        Just(Operator::Exists),
        Just(Operator::DoesNotExist),
    ];
    btree_set(
        (select(KEYS), operator).prop_map(|(key, operator)| Requirement { key: key.into(), operator }),
        0..=1,
    )
    .prop_map(Selector)
}

fn pod_selector() -> impl Strategy<Value = PodSelector> {
    (selector(), selector()).prop_map(|(namespaces, pods)| PodSelector { namespaces, pods })
}

fn rule() -> impl Strategy<Value = Rule> {
    let range = || select(RANGES).prop_map(|range| range.parse::<IpNet>().unwrap());
    let block = (range(), vec(range(), 0..3)).prop_map(|(range, mut except)| {
        except.retain(|inner| range.contains(inner) && *inner != range);
        PeerSelector::Block { range, except }
    });
    let peer = prop_oneof![2 => pod_selector().prop_map(PeerSelector::Pods), 2 => block, 1 => selector().prop_map(PeerSelector::Nodes)];
    let port = prop_oneof![
        (select(PROTOCOLS), select(PORTS), select(PORTS))
            .prop_map(|(protocol, a, b)| PortSelector::Range(protocol, a.min(b)..=a.max(b))),
        (option::of(select(PROTOCOLS)), select(PORT_NAMES))
            .prop_map(|(protocol, name)| PortSelector::Named(protocol, name.into())),
    ];
    let action = select(&[Action::Allow, Action::Deny, Action::Pass][..]);
    (action, option::weighted(0.8, vec(peer, 1..3)), option::of(vec(port, 1..3)))
        .prop_map(|(action, peers, ports)| Rule { name: "rule".into(), action, peers, ports })
}

fn policy_change() -> impl Strategy<Value = Change> {
    let rules = || option::weighted(0.7, vec(rule(), 0..4));
    let spec = (select(&[Tier::Admin, Tier::Baseline][..]), 0..2u16, pod_selector(), rules(), rules());
    (select(&PolicyKind::ALL[..]), select(&NAMESPACES[..]), option::weighted(0.8, spec)).prop_map(
        |(kind, namespace, spec)| {
            let name = if kind == PolicyKind::Network {
                format!("{namespace}/policy")
            } else {
                namespace.to_owned()
            };
            let policy = spec.map(|(tier, priority, subject, ingress, egress)| {
                let (uid, unsupported) = Default::default();
                let mut policy = Policy {
                    kind,
                    name: name.clone(),
                    uid,
                    tier,
                    priority,
                    subject,
                    ingress,
                    egress,
                    unsupported,
                };
                if kind == PolicyKind::Network {
                    policy.tier = Tier::NetworkPolicy;
                    policy.subject.namespaces = Selector::of_namespace(namespace);
                    policy
                        .ingress
                        .iter_mut()
                        .chain(&mut policy.egress)
                        .flatten()
                        .for_each(|rule| rule.action = Action::Allow);
                }
                policy
            });
            Change::Policy((kind, name), policy)
        },
    )
}

fn member_change() -> impl Strategy<Value = Change> {
    let ports = btree_map(select(PORT_NAMES), (select(PROTOCOLS), select(PORTS)), 0..=2);
    (0..MEMBERS - 1, option::weighted(0.9, (labels(), ports))).prop_map(|(member, object)| {
        let object = object.map(|(labels, ports)| {
            let ports = ports.into_iter().map(|(name, (protocol, number))| NamedPort {
                name: name.into(),
                protocol,
                number,
            });
            Identity { ports: ports.collect(), ..identity(labels, addresses(member)) }
        });
        let name = format!("{}/pod{member}", NAMESPACES[usize::from(member % 2)]);
        match member {
            0 | 1 => Change::LocalPod(name, object),
            2..=4 => Change::RemotePod(name, object),
            _ => Change::Node("node".into(), object),
        }
    })
}

fn change() -> impl Strategy<Value = Change> {
    let namespace =
        (select(&NAMESPACES[..]), labels()).prop_map(|(name, labels)| Change::Namespace(name.into(), labels));
    prop_oneof![4 => policy_change(), 4 => member_change(), 1 => namespace]
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => change().prop_map(Step::Change),
        1 => vec(change(), 2..6).prop_map(Step::Batch),
        2 => select(&[3, 6, 61][..]).prop_map(Step::Wait),
        1 => Just(Step::Restart),
    ]
}

fn probes(cluster: &Cluster) -> Vec<Probe> {
    let mut probes = Vec::new();
    for pod in cluster.objects.local_pods.values().flat_map(|pod| pod.addresses.to_vec()) {
        for peer in (0..MEMBERS).flat_map(addresses).filter(|peer| peer.is_ipv4() == pod.is_ipv4()) {
            for (protocol, port) in [(1, 0), (6, 79), (6, 80), (6, 95), (6, 96), (6, 97), (132, 80)] {
                probes.extend(PolicyDirection::ALL.map(|direction| Probe {
                    direction,
                    pod,
                    peer,
                    protocol,
                    port,
                }));
            }
        }
    }
    probes
}

fn run(members: Vec<Change>, steps: Vec<Step>) {
    let mut cluster = Cluster::new(MAX_RULE_ENTRIES);
    for step in [Step::Batch(members)].into_iter().chain(steps) {
        // A batch may pass through the state that any subset of its changes gives. So may a change of labels, which
        // changes both what selects a pod and which rules match it as a peer.
        let is_one_change =
            !matches!(step, Step::Batch(_) | Step::Change(Change::LocalPod(..) | Change::Namespace(..)));
        match step {
            Step::Change(change) => cluster.change(change),
            Step::Batch(changes) => changes.into_iter().for_each(|change| cluster.change(change)),
            Step::Wait(seconds) => cluster.advance(Duration::from_secs(seconds)),
            Step::Restart => cluster.restart(),
        }
        let wanted: Vec<_> =
            probes(&cluster).into_iter().map(|probe| (probe, cluster.objects.decide(&probe))).collect();
        let mut unchanged = wanted.clone();
        unchanged.retain(|(probe, action)| is_one_change && cluster.maps.decide(probe) == *action);
        cluster.settle_checking(|maps| {
            for (probe, action) in &unchanged {
                assert_eq!(maps.decide(probe), *action, "during the update, {probe:?}");
            }
        });
        for (probe, action) in &wanted {
            assert_eq!(cluster.maps.decide(probe), *action, "{probe:?}");
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_maps_follow_every_change_without_a_wrong_verdict_between(
        members in vec(member_change(), 12),
        steps in vec(step(), 1..25),
    ) {
        run(members, steps);
    }
}
