//! Tests IPv6 prefixes and pods that have IPv6.

use eniac_model::ec2::Action;
use eniac_model::{Families, PoolConfig};

use crate::model::*;
use crate::single_node::*;

fn with_families(families: Families, config: PoolConfig) -> PoolConfig {
    PoolConfig { families, ..config }
}

/// The number of IPv6 prefixes on each attached ENI.
fn prefixes(world: &World) -> Vec<usize> {
    world.cloud.attached_to(0).map(|(nic, _)| nic.eni.ipv6_prefixes.len()).collect()
}

#[test]
fn one_prefix_serves_every_ipv6_only_pod() {
    for (config, layout, counts) in [
        (PoolConfig::default(), "0/0 node 0", vec![1]),
        (custom(&[PODS]), "0/0 node 0, 0/1 pods 0", vec![0, 1]),
    ] {
        let mut world = booted(small(), with_families(Families::Ipv6, config));
        let ready = world.now;
        world.add(500);
        world.run(200);
        assert_eq!((world.served(), world.layout(), prefixes(&world)), ((500, 0), layout.into(), counts));
        assert_eq!(world.mutations_since(ready), []);
    }
}

#[test]
fn each_eni_of_a_dual_stack_node_gets_one_prefix_and_only_the_primary_needs_a_call_for_it() {
    let mut world = booted(small(), with_families(Families::Dual, PoolConfig::default()));
    world.add(40);
    world.run(100);
    assert_eq!((world.served(), prefixes(&world)), ((36, 4), vec![1; 4]));
    assert_eq!(world.count(Action::AssignIpv6Addresses), 1);
}

#[test]
fn after_a_lost_reply_the_enis_are_listed_before_another_prefix_is_requested() {
    let mut world = World::new(small(), with_families(Families::Ipv6, PoolConfig::default()), 1);
    world.cloud.faults.lose_next.insert(Action::AssignIpv6Addresses);
    world.add(1);
    world.run(100);
    assert_eq!((world.served(), prefixes(&world)), ((1, 0), vec![1]));
}

#[test]
fn a_subnet_without_ipv6_is_skipped() {
    let mut world = World::new(small(), with_families(Families::Dual, custom(&[PODS, "second"])), 1);
    world.cloud.add_subnet("second", 24);
    world.cloud.net(PODS).subnet.ipv6_cidrs.clear();
    world.add(3);
    world.run(60);
    assert!(world.served() == (3, 0) && !world.layout().contains(PODS), "{}", world.layout());
}
