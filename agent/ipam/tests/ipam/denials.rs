//! Tests that one call that is denied or never answered does not delay the other calls.

use eniac_model::ec2::{Action, Batch, BlockKind, Failure};
use eniac_model::{PoolConfig, Time, tag};

use crate::model::*;
use crate::single_node::*;

#[test]
fn a_denied_creation_is_planned_again_with_the_corrected_setting() {
    let mut world = World::new(small(), custom(&[PODS]), 1);
    world.cloud.faults.requires_cluster_tag = true;
    world.run(10);
    assert_eq!(world.ipam().default_pool().counts().free, 0);
    world.change(|config| config.cluster = Some("ours".into()));
    world.restart();
    world.run(30);
    assert_eq!(world.ipam().default_pool().counts().free, 4);
}

#[test]
fn an_eni_that_may_not_be_deleted_does_not_block_the_deletion_of_other_enis() {
    let mut world = booted(small(), PoolConfig { sweep_leaks: true, ..warm_ips(9) });
    world.cloud.faults.requires_cluster_tag = true;
    let leaked =
        world.cloud.create_eni(&subnet(NODE), Batch { kind: BlockKind::Single, count: 1 }).expect("room");
    let nic = world.cloud.nic(&leaked);
    nic.eni.description = "aws-K8S-i-9".into();
    nic.created_at = Time(0);
    nic.is_created_by_agent = true;
    nic.eni.tags = [(tag::INSTANCE_ID.into(), "i-9".into())].into();
    world.restart();
    world.run_to(Action::DeleteNetworkInterface);
    for (warm_ips, enis) in [(18, 3), (9, 2)] {
        world.change(|config| {
            config.cluster = Some("ours".into());
            config.targets.warm_ips = warm_ips;
        });
        world.run(300);
        assert_eq!(world.cloud.nics.len(), enis);
    }
}

#[test]
fn pods_do_not_wait_for_ever_for_the_list_of_subnets() {
    let mut world = World::new(small(), warm_ips(18), 1);
    world.cloud.faults.failing.insert(Action::DescribeSubnets, Failure::Uncertain);
    world.run(50);
    assert_eq!(world.ipam().default_pool().counts().free, 0);
    world.run(70);
    assert_eq!(world.ipam().default_pool().counts().free, 18);

    // Without the list of subnets, ipam cannot tell which ENIs are needed, so it does not shrink the pool.
    world.change(|config| config.targets.warm_ips = 1);
    world.run(100);
    assert_eq!(world.ipam().default_pool().counts().free, 18);
    world.cloud.faults.failing.clear();
    world.run(200);
    assert_eq!(world.ipam().default_pool().counts().free, 1);
}
