//! Tests which ENIs, cards and subnets serve pods, and how that changes with the settings.
//!
//! `World::layout` lists each ENI as its slot, its subnet and its number of pod addresses. `World::held` is the total
//! of those addresses, and `World::served` counts the granted and the refused ADDs.

use eniac_ipam::*;
use eniac_model::ec2::{Action, Batch, BlockKind};
use eniac_model::{CardIndex, CardLimits, EniKind, Network, PoolConfig, Slot, Tags, Time, tag};

use crate::model::*;
use crate::single_node::*;

fn tags(pairs: &[(&str, &str)]) -> Tags {
    pairs.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect()
}

#[test]
fn tags_decide_whether_an_eni_is_managed() {
    for (pairs, manage_untagged, is_managed) in [
        (&[][..], true, true),
        (&[], false, false),
        (&[(tag::INSTANCE_ID, "i-0")], false, true),
        (&[(tag::INSTANCE_ID, "i-other")], false, false),
        (&[(tag::NO_MANAGE, "false")], false, true),
        (&[(tag::NO_MANAGE, "true"), (tag::INSTANCE_ID, "i-0")], true, false),
    ] {
        let mut world = World::new(limits(1, 2, 10), PoolConfig { manage_untagged, ..warm_ips(99) }, 1);
        world.cloud.add_attached_eni(0, Slot::new(0, 1), NODE, 2, |nic| {
            nic.eni.tags = tags(pairs);
            nic.is_off_limits = !is_managed;
        });
        world.run(10);
        assert_eq!(world.ipam().default_pool().counts().free, if is_managed { 18 } else { 9 }, "{pairs:?}");
    }
}

#[test]
fn discovery_follows_the_subnets_tags() {
    let role = (tag::SUBNET_ROLE, "1");
    for (pairs, zone, discovery, chosen) in [
        (&[role][..], ZONE, true, "big"),
        (&[role], ZONE, false, NODE),
        (&[role], "zone-b", true, NODE),
        (&[], ZONE, true, NODE),
        (&[(tag::SUBNET_ROLE, "0")], ZONE, true, NODE),
        (&[role, ("cni.networking.k8s.aws/cluster/ours", "shared")], ZONE, true, "big"),
        (&[role, ("cni.networking.k8s.aws/cluster/theirs", "shared")], ZONE, true, NODE),
    ] {
        let config =
            PoolConfig { network: Network::Node { discovery }, cluster: Some("ours".into()), ..warm_ips(10) };
        let mut world = World::new(small(), config, 1);
        let big = world.cloud.add_subnet("big", 20);
        big.tags = tags(pairs);
        big.zone = zone.into();
        world.run(10);
        assert_eq!(world.layout(), format!("0/0 node 9, 0/1 {chosen} 1"), "{pairs:?}");
    }
}

#[test]
fn an_excluded_node_subnet_serves_no_pod() {
    let mut world = World::new(small(), PoolConfig::default(), 1);
    world.cloud.net(NODE).subnet.tags = tags(&[(tag::SUBNET_ROLE, "0")]);
    world.run(5);
    assert_eq!(
        (world.held(), world.ipam().default_pool().shortage()),
        (0, Some(&Shortage::NoSubnetDiscovered))
    );
}

#[test]
fn a_subnet_tagged_while_the_others_are_full_is_soon_found() {
    let mut world = World::new(small(), warm_ips(2), 1);
    world.cloud.exhaust_subnet(NODE, 0);
    world.run(5);
    world.cloud.add_subnet("new", 24).tags = tags(&[(tag::SUBNET_ROLE, "1")]);
    world.run(70);
    assert_eq!(world.layout(), "0/0 node 0, 0/1 new 2");
}

#[test]
fn without_provisioning_pods_get_only_existing_addresses() {
    let mut world = World::new(small(), PoolConfig { provisioning: false, ..PoolConfig::default() }, 1);
    world.cloud.add_attached_eni(0, Slot::new(0, 1), NODE, 3, |_| {});
    world.run(5);
    world.add(4);
    assert_eq!(
        (world.served(), world.ipam().default_pool().shortage()),
        ((3, 1), Some(&Shortage::ProvisioningOff))
    );
    world.run(600);
    assert_eq!(world.mutations_since(START), []);
}

#[test]
fn cards_without_ip_are_skipped_and_those_with_efa_only_come_last() {
    let mut limits = limits(4, 2, 10);
    limits
        .cards
        .insert(CardIndex(1), CardLimits { slots: 2, carries_ip: false, group: CardIndex(1), ip_mbps: 0 });
    let mut world = World::new(limits, PoolConfig { targets: warm_ips(20).targets, ..custom(&[PODS]) }, 1);
    for slot in [Slot::new(0, 1), Slot::new(2, 0)] {
        world.cloud.add_attached_eni(0, slot, NODE, 0, |nic| {
            nic.eni.kind = EniKind::EfaOnly;
            nic.eni.address = None;
            nic.is_off_limits = true;
        });
    }
    world.run(10);
    assert_eq!(world.layout(), "0/0 node 0, 0/1 node 0, 2/0 node 0, 2/1 pods 2, 3/0 pods 9, 3/1 pods 9");
}

#[test]
fn an_eligible_trunk_is_used_before_a_new_eni() {
    let mut world = World::new(p5(), custom(&[PODS]), 1);
    world.cloud.add_attached_eni(0, Slot::new(4, 1), PODS, 0, |nic| {
        nic.eni.kind = EniKind::Trunk;
        nic.eni.groups = groups(&["pods"]);
    });
    world.run(10);
    assert_eq!(world.layout(), "0/0 node 0, 4/1 pods 4");
}

#[test]
fn a_card_that_refuses_an_eni_is_skipped_and_the_eni_goes_to_the_next_card() {
    let mut world = World::new(p5(), custom(&[PODS]), 1);
    world.cloud.faults.refusing_cards.insert(0);
    world.run(4);
    assert_eq!(world.layout(), "0/0 node 0, 1/1 pods 4");
    assert_eq!(world.failed_scopes(), [Scope::Card(CardIndex(0))]);
    assert_eq!(world.count(Action::CreateNetworkInterface), 1);
    world.run(180);
    assert_eq!(world.failed_scopes(), []);
}

#[test]
fn single_addresses_serve_where_no_prefix_is_free() {
    let mut world = World::new(small(), PoolConfig { prefixes: true, ..warm_ips(3) }, 1);
    world.cloud.net(NODE).is_fragmented = true;
    world.run(2);
    assert_eq!(
        (world.held(), world.failed_scopes()),
        (3, vec![Scope::Blocks(subnet(NODE), BlockKind::Prefix)])
    );
    world.cloud.net(NODE).is_fragmented = false;
    world.run(10);
    world.add(1);
    world.run(2);
    assert_eq!(world.held(), 3 + 16);
}

#[test]
fn the_next_subnet_is_used_when_the_first_is_full() {
    let mut world = World::new(p5(), custom(&[PODS, "extra"]), 1);
    world.cloud.add_subnet("extra", 24);
    world.cloud.exhaust_subnet(PODS, 0);
    world.run(5);
    assert_eq!(world.layout(), "0/0 node 0, 0/1 extra 4");
    assert_eq!(world.failed_scopes(), [Scope::Blocks(subnet(PODS), BlockKind::Single)]);
}

#[test]
fn turning_custom_networking_on_and_off_keeps_old_pods_and_releases_unused_addresses() {
    let mut world = booted(small(), warm_ips(2));
    world.add(3);
    world.run(5);
    world.change(|config| config.network = custom(&[PODS]).network);
    world.add(1);
    world.run(10);
    assert_eq!((world.layout().as_str(), world.served()), ("0/0 node 3, 0/1 pods 3", (4, 0)));
    world.change(|config| config.network = PoolConfig::default().network);
    world.run(10);
    assert_eq!(world.layout(), "0/0 node 5, 0/1 pods 1");
    world.remove(1);
    world.run(45);
    assert_eq!((world.layout().as_str(), world.cloud.nics.len()), ("0/0 node 5", 1));
}

#[test]
fn an_unknown_eniconfig_grants_nothing_and_gives_nothing_back() {
    let mut world = booted(small(), custom(&[PODS]));
    world.change(|config| config.network = Network::Unknown);
    world.add(1);
    world.run(600);
    assert_eq!((world.held(), world.served()), (4, (0, 1)));
}

#[test]
fn new_security_groups_on_the_primary_eni_are_set_on_the_existing_enis() {
    let mut world = booted(small(), warm_ips(12));
    let primary = world.ipam().primary().expect("a primary").eni.id.clone();
    world.cloud.nic(&primary).eni.groups = groups(&["new"]);
    world.cloud.record_history(0, world.now);
    let start = world.now;
    world.run(70);
    assert_eq!(world.mutations_since(start), [Action::ModifyNetworkInterfaceAttribute]);
    assert!(world.cloud.nics.values().all(|nic| nic.eni.groups == groups(&["new"])));
}

#[test]
fn the_leak_cleanup_deletes_only_this_clusters_old_detached_enis() {
    for sweep_leaks in [true, false] {
        let config = PoolConfig { cluster: Some("ours".into()), sweep_leaks, ..PoolConfig::default() };
        let mut world = World::new(small(), config, 1);
        let enis = [
            ("aws-K8S-i-9", "ours", Time(0)),
            ("aws-K8S-i-9", "ours", Time(START.0 + 200_000)),
            ("aws-K8S-i-9", "theirs", Time(0)),
            ("a database", "ours", Time(0)),
        ]
        .map(|(description, cluster, created_at)| {
            let id = world
                .cloud
                .create_eni(&subnet(NODE), Batch { kind: BlockKind::Single, count: 1 })
                .expect("room");
            let nic = world.cloud.nic(&id);
            nic.eni.description = description.into();
            nic.created_at = created_at;
            nic.is_created_by_agent = true;
            nic.eni.tags = tags(&[(tag::INSTANCE_ID, "i-9"), (tag::CLUSTER, cluster)]);
            id
        });
        world.run(450);
        assert_eq!(enis.map(|id| world.cloud.nics.contains_key(&id)), [!sweep_leaks, true, true, true]);
    }
}
