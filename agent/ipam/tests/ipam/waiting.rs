//! Tests which ADDs wait for the pool, and which are refused at once.
//!
//! `World::served` returns the number of pods that have an address, and the number of refused ADDs.

use eniac_ipam::*;
use eniac_model::PoolConfig;
use eniac_model::ec2::{Action, Failure};

use crate::model::*;
use crate::single_node::*;

#[test]
fn adds_beyond_the_nodes_capacity_are_refused_at_once() {
    let mut world = booted(small(), PoolConfig::default());
    assert_eq!(world.ipam().default_pool().capacity(), 36);
    world.add(40);
    assert_eq!(world.served(), (4, 4));
    world.run(5);
    assert_eq!(world.served(), (36, 4));
}

#[test]
fn a_full_subnet_is_reported_and_recovered_from() {
    let mut world = World::new(p5(), custom(&[PODS]), 1);
    let taken = world.cloud.exhaust_subnet(PODS, 0);
    world.run(4);
    world.add(1);
    assert!(matches!(world.ipam().default_pool().shortage(), Some(Shortage::Subnets(_))));
    assert_eq!((world.ipam().default_pool().is_ready(), world.served()), (false, (0, 1)));
    world.cloud.net(PODS).free.extend(taken);
    world.run(10);
    assert!(world.ipam().default_pool().is_ready());
}

#[test]
fn the_last_addresses_of_a_subnet_are_found() {
    let mut world = booted(p5(), custom(&[PODS]));
    world.cloud.exhaust_subnet(PODS, 7);
    world.add(20);
    world.run(10);
    assert_eq!(world.served(), (11, 9));
}

#[test]
fn an_add_waits_for_an_address_to_cool() {
    let mut world = booted(limits(1, 1, 4), PoolConfig::default());
    world.add(3);
    world.remove(1);
    world.add(2);
    assert_eq!(world.served(), (2, 1));
    world.run(31);
    assert_eq!(world.served(), (3, 1));
}

#[test]
fn an_add_waits_out_a_throttle_or_an_outage() {
    for failure in [Failure::Throttled, Failure::Uncertain] {
        let mut world = booted(small(), warm_ips(1));
        world.cloud.faults.failing.insert(Action::AssignPrivateIpAddresses, failure);
        world.add(3);
        world.run(10);
        world.cloud.faults.failing.clear();
        world.run(15);
        assert_eq!(world.served(), (3, 0));
    }
}

#[test]
fn a_denial_of_new_enis_refuses_only_the_adds_that_need_one() {
    let mut world = booted(small(), PoolConfig::default());
    world.cloud.faults.failing.insert(Action::CreateNetworkInterface, Failure::Denied);
    world.add(12);
    world.run(2);
    assert_eq!(world.served(), (9, 3));
    assert!(matches!(
        world.ipam().default_pool().shortage(),
        Some(Shortage::Denied(Action::CreateNetworkInterface, _))
    ));
}

#[test]
fn an_add_waits_for_an_outdated_eni_to_cool_and_leave_its_slot() {
    let mut world = booted(limits(1, 2, 10), custom(&[PODS]));
    world.add(1);
    world.remove(1);
    world.change(|config| config.network = custom(&[NODE]).network);
    world.add(1);
    world.run(45);
    assert_eq!((world.layout().as_str(), world.served()), ("0/0 node 0, 0/1 node 5", (1, 0)));
}

#[test]
fn no_add_waits_for_a_slot_whose_eni_iam_forbids_detaching() {
    let mut world = booted(limits(1, 2, 10), custom(&[PODS]));
    world.cloud.faults.failing.insert(Action::DetachNetworkInterface, Failure::Denied);
    world.change(|config| config.network = custom(&[NODE]).network);
    world.add(1);
    world.run(1);
    assert_eq!(world.served(), (0, 1));
    assert!(matches!(
        world.ipam().default_pool().shortage(),
        Some(Shortage::Denied(Action::DetachNetworkInterface, _))
    ));
}

#[test]
fn an_add_waits_for_a_subnet_that_is_newer_than_the_list() {
    let mut world = booted(small(), custom(&[PODS]));
    world.cloud.add_subnet("new", 24);
    world.change(|config| config.network = custom(&["new"]).network);
    world.add(1);
    world.run(5);
    assert_eq!(world.served(), (1, 0));
    world.change(|config| config.network = custom(&["typo"]).network);
    world.add(1);
    world.run(1);
    assert_eq!(world.served(), (1, 1));
    assert_eq!(world.ipam().default_pool().shortage(), Some(&Shortage::SubnetMissing(subnet("typo"))));
}

#[test]
fn no_add_waits_for_an_eni_that_provisioning_will_not_attach() {
    let mut world = World::new(small(), custom(&[PODS]), 1);
    world.run_to(Action::CreateNetworkInterface);
    world.change(|config| config.provisioning = false);
    world.add(1);
    assert_eq!(world.served(), (0, 1));
}
