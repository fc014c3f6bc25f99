//! Tests how many addresses the pool holds, and how many EC2 calls they cost.
//!
//! `World::layout` lists each ENI as its slot, its subnet and its number of pod addresses. `World::held` is the total
//! of those addresses, and `World::served` counts the granted and the refused ADDs.

use eniac_ipam::*;
use eniac_model::{Limits, PoolConfig, Targets};

use crate::model::*;
use crate::single_node::*;

fn with_targets(targets: Targets) -> PoolConfig {
    PoolConfig { targets, ..PoolConfig::default() }
}

#[test]
fn the_warm_ip_target_counts_for_the_whole_node() {
    let mut world = booted(limits(4, 1, 10), warm_ips(3));
    assert_eq!(world.layout(), "0/0 node 3");
    world.add(17);
    world.run(10);
    assert_eq!(world.layout(), "0/0 node 9, 1/0 node 9, 2/0 node 2");
    world.remove(17);
    world.run(90);
    assert_eq!(world.layout(), "0/0 node 3");
}

#[test]
fn the_minimum_ip_target_is_a_floor_under_the_warm_target() {
    let mut world =
        booted(small(), with_targets(Targets { minimum_ips: 12, warm_ips: 2, ..Targets::default() }));
    for (pods, held) in [(0, 12), (10, 12), (1, 13)] {
        world.add(pods);
        world.run(10);
        assert_eq!(world.held(), held);
    }
    world.remove(11);
    world.run(90);
    assert_eq!(world.held(), 12);
}

#[test]
fn the_warm_eni_target_adds_whole_enis_and_waits_before_it_gives_one_back() {
    let mut world = booted(small(), with_targets(Targets { warm_enis: Some(1), ..Targets::default() }));
    assert_eq!(world.layout(), "0/0 node 9");
    world.add(1);
    world.run(100);
    world.remove(1);
    world.run(55);
    assert_eq!(world.layout(), "0/0 node 9, 0/1 node 9");
    world.run(15);
    assert_eq!(world.layout(), "0/0 node 9");
}

#[test]
fn the_warm_prefix_target_adds_whole_prefixes_and_waits_before_it_gives_one_back() {
    let config =
        PoolConfig { prefixes: true, ..with_targets(Targets { warm_prefixes: 1, ..Targets::default() }) };
    let mut world = booted(small(), config);
    assert_eq!(world.held(), 16);
    world.add(1);
    world.run(100);
    world.remove(1);
    world.run(55);
    assert_eq!(world.held(), 32);
    world.run(15);
    assert_eq!(world.held(), 16);
}

#[test]
fn prefixes_need_nitro() {
    let world = booted(Limits { is_nitro: false, ..small() }, PoolConfig { prefixes: true, ..warm_ips(3) });
    assert_eq!(world.held(), 3);
}

#[test]
fn huge_targets_fill_the_node_and_no_more() {
    let none = Targets::default();
    let huge = usize::MAX;
    for (targets, prefixes, held) in [
        (Targets { warm_ips: huge, ..none }, false, 36),
        (Targets { minimum_ips: huge, ..none }, false, 36),
        (Targets { warm_enis: Some(huge), ..none }, false, 36),
        (Targets { warm_prefixes: huge, ..none }, true, 576),
    ] {
        let mut world = booted(small(), PoolConfig { prefixes, ..with_targets(targets) });
        world.add(2);
        assert_eq!((world.held(), world.served()), (held, (2, 0)));
    }
}

#[test]
fn max_eni_limits_each_card() {
    let world = booted(limits(2, 4, 10), PoolConfig { max_enis_per_card: Some(2), ..warm_ips(99) });
    assert_eq!(world.layout(), "0/0 node 9, 0/1 node 9, 1/1 node 9, 1/2 node 9");
    assert_eq!(world.ipam().default_pool().shortage(), Some(&Shortage::NoSlot));
}

#[test]
fn max_pods_limits_the_warm_addresses_but_refuses_no_pod() {
    let mut world = booted(small(), PoolConfig { max_pods: Some(5), ..warm_ips(20) });
    assert_eq!(world.held(), 5);
    world.add(7);
    world.run(5);
    assert_eq!((world.held(), world.served()), (7, (7, 0)));
}

#[test]
fn a_cooling_address_is_not_free() {
    let mut world = booted(small(), warm_ips(2));
    world.add(1);
    world.remove(1);
    world.run(29);
    assert_eq!(world.ipam().default_pool().counts(), Counts { assigned: 0, free: 2, cooling: 1 });
    world.run(2);
    assert_eq!(world.ipam().default_pool().counts(), Counts { assigned: 0, free: 3, cooling: 0 });
}

#[test]
fn a_flush_does_not_count_for_a_later_lease_of_the_address() {
    let mut world = booted(small(), warm_ips(2));
    world.add(1);
    let now = world.now;
    let ipam = &mut world.nodes[0].ipam;
    let (address, lease) = ipam.leases().clone().pop_first().expect("a lease");
    ipam.release(&lease.sandbox, now);
    let later = now + ipam.config().cooldown;
    assert_eq!(ipam.take_cooled(later), [address]);
    ipam.adopt(address, lease.clone(), later);
    ipam.release(&lease.sandbox, later);
    ipam.finish_flush(&[address], true, later);
    assert_eq!(ipam.default_pool().counts().cooling, 1);
}

#[test]
fn without_targets_spares_rise_in_a_burst_and_fall_after_it() {
    let mut world = booted(p5(), custom(&[PODS]));
    assert_eq!(world.held(), 4);
    world.add(8);
    world.run(5);
    assert_eq!(world.held(), 8 + 16);
    world.run(90);
    assert_eq!(world.held(), 8 + 4);
}

#[test]
fn addresses_are_assigned_in_advance_for_expected_pods() {
    let mut world = booted(p5(), custom(&[PODS]));
    world.nodes[0].expected = 60;
    world.run(90);
    assert_eq!(world.held(), 64);
    world.add(60);
    assert_eq!(world.served(), (60, 0));
}

#[test]
fn a_hundred_adds_take_four_seconds_and_twelve_calls_at_most() {
    for (seed, gap_ms) in (0..32).map(|seed| (seed, seed % 16)) {
        let mut world = World::new(p5(), custom(&[PODS]), seed);
        world.run(20);
        let start = world.now;
        for _ in 0..100 {
            world.add(1);
            world.run_ms(gap_ms);
        }
        world.run(10);
        assert_eq!(world.served(), (100, 0));
        let took = world.node().last_grant.since(start);
        let calls = world.mutations_since(start);
        assert!(took.as_millis() <= 4000 && calls.len() <= 12, "{gap_ms} ms apart: {took:?}, {calls:?}");
    }
}

#[test]
fn an_idle_node_changes_nothing() {
    let mut world = booted(p5(), custom(&[PODS]));
    let start = world.now;
    world.run(2 * 3600);
    assert_eq!(world.mutations_since(start), []);
}

#[test]
fn slow_churn_makes_no_calls() {
    for prefixes in [false, true] {
        let mut world = booted(small(), PoolConfig { prefixes, ..PoolConfig::default() });
        world.add(8);
        world.run(120);
        let start = world.now;
        for _ in 0..10 {
            world.add(1);
            world.run(45);
            world.remove(1);
            world.run(45);
        }
        assert_eq!(world.mutations_since(start), []);
    }
}

#[test]
fn a_cordoned_node_gets_its_first_addresses_and_then_neither_grows_nor_shrinks() {
    let mut world = booted(small(), PoolConfig { cordoned: true, ..warm_ips(3) });
    assert_eq!(world.held(), 3);
    world.add(3);
    world.run(10);
    assert_eq!((world.held(), world.ipam().default_pool().shortage()), (3, Some(&Shortage::Cordoned)));

    world.change(|config| config.cordoned = false);
    world.add(9);
    world.run(10);
    assert_eq!(world.layout(), "0/0 node 9, 0/1 node 6");

    world.change(|config| config.cordoned = true);
    world.remove(12);
    world.run(120);
    assert_eq!(world.layout(), "0/0 node 9, 0/1 node 6");
    world.change(|config| config.cordoned = false);
    world.run(90);
    assert_eq!(world.layout(), "0/0 node 3");
}
