//! Tests lost replies, stale reads, restarts and throttling, one at a time.
//!
//! A *read* is a listing of the ENIs. To *release* a block is to unassign it in EC2. `World::held` counts the pod
//! addresses that EC2 has assigned to the node, and `World::served` counts the granted and the refused ADDs.

use std::collections::BTreeSet;

use eniac_model::ec2::Action::{
    self, AssignPrivateIpAddresses as Assign, AttachNetworkInterface as Attach,
    CreateNetworkInterface as Create, DescribeNetworkInterfaces as Describe,
    ModifyNetworkInterfaceAttribute as Modify, UnassignPrivateIpAddresses as Unassign,
};
use eniac_model::ec2::{Batch, BlockKind, Failure, Request};
use eniac_model::{Eni, ImdsView, PoolConfig};

use crate::model::*;
use crate::single_node::*;

/// Lists the ENIs twice a second. Each listing shows a random moment of the last 30 seconds.
fn read_stale(world: &mut World, seconds: u64, check: impl Fn(&World)) {
    world.cloud.faults.lag_ms = 30_000;
    for _ in 0..2 * seconds {
        world.nodes[0].ipam.refresh_enis();
        world.reconcile(0);
        world.run_ms(500);
        check(world);
    }
}

#[test]
fn a_crash_or_a_lost_reply_at_any_call_allocates_nothing_twice() {
    for seed in 0..80 {
        let action = [Create, Attach, Modify, Assign][seed % 4];
        let crashes = seed % 8 < 4;
        let mut world = World::new(small(), warm_ips(12), seed as u64);
        world.cloud.faults.lose_next.insert(action);
        world.run_to(action);
        if crashes {
            world.restart();
        }
        world.run(10);
        assert_eq!(
            (world.layout().as_str(), world.cloud.nics.len()),
            ("0/0 node 9, 0/1 node 3", 2),
            "{action}"
        );
        assert_eq!(world.ipam().default_pool().counts().free, 12);
    }
}

#[test]
fn a_block_that_ec2_assigns_again_during_an_unanswered_release_is_kept() {
    let mut world = booted(small(), warm_ips(2));
    world.cloud.faults.lose_next.insert(Unassign);
    world.change(|config| config.targets.warm_ips = 1);
    world.run_to(Unassign);
    world.cloud.faults.failing.insert(Unassign, Failure::Throttled);
    world.add(2);
    world.run(5);
    world.cloud.faults.failing.clear();
    world.run(60);
    assert_eq!((world.held(), world.served()), (3, (2, 0)));
}

#[test]
fn an_unanswered_release_of_many_blocks_is_confirmed_by_one_read() {
    let mut world = booted(limits(1, 1, 50), warm_ips(49));
    world.cloud.faults.lose_next.insert(Unassign);
    world.change(|config| config.targets.warm_ips = 1);
    world.run_to(Unassign);
    world.run(5);
    world.add(49);
    world.run(5);
    assert_eq!(world.served(), (49, 0));
}

#[test]
fn an_unanswered_release_that_no_read_confirms_does_not_keep_the_eni_from_growing() {
    let mut world = booted(limits(1, 1, 50), warm_ips(49));
    world.cloud.faults.lose_next.insert(Unassign);
    world.change(|config| config.targets.warm_ips = 1);
    world.run_to(Unassign);
    world.cloud.faults.failing.insert(Describe, Failure::Throttled);
    world.add(49);
    world.run(40);
    assert_eq!(world.served(), (49, 0));
}

#[test]
fn a_stale_read_does_not_revive_a_block_that_went_to_a_new_eni() {
    let mut world = booted(small(), warm_ips(9));
    world.change(|config| config.targets.warm_ips = 1);
    world.run_to(Unassign);
    world.run(1);
    world.cloud.faults.failing.extend([(Attach, Failure::Throttled), (Assign, Failure::Throttled)]);
    world.change(|config| config.targets.warm_ips = 18);
    world.run_to(Create);
    read_stale(&mut world, 20, |world| assert_eq!(world.ipam().default_pool().counts().free, 1));
}

#[test]
fn a_stale_read_does_not_revive_an_eni() {
    let mut world = booted(small(), warm_ips(18));
    world.change(|config| config.targets.warm_ips = 9);
    world.run_to(Action::DetachNetworkInterface);
    world.restart();
    read_stale(&mut world, 40, |world| assert_eq!(world.ipam().enis().count(), 1));
}

#[test]
fn a_stale_listing_does_not_hide_the_blocks_that_an_earlier_listing_found() {
    let mut world = booted(small(), warm_ips(1));
    world.run(100);
    world.cloud.faults.lose_next.insert(Assign);
    world.change(|config| config.targets.warm_ips = 5);
    world.run(2);
    read_stale(&mut world, 30, |world| {
        assert_eq!((world.ipam().default_pool().counts().free, world.held()), (5, 5))
    });
}

#[test]
fn an_unanswered_change_of_groups_keeps_pods_off_the_eni() {
    let mut world = booted(small(), custom(&[NODE]));
    world.cloud.faults.lose_next.insert(Modify);
    world.change(|config| config.network = PoolConfig::default().network);
    world.run_to(Modify);
    world.change(|config| config.network = custom(&[NODE]).network);
    world.add(1);
    world.run(10);
    assert_eq!(world.served(), (1, 0));
}

#[test]
fn groups_fixed_by_hand_are_detected_while_changing_them_is_denied() {
    let mut world = booted(limits(1, 2, 10), warm_ips(18));
    world.cloud.faults.failing.insert(Modify, Failure::Denied);
    for (eni, free) in world.cloud.nics.keys().cloned().collect::<Vec<_>>().into_iter().zip([9, 18]) {
        world.cloud.nic(&eni).eni.groups = groups(&["new"]);
        world.cloud.record_history(0, world.now);
        let Eni { blocks, groups, .. } = world.cloud.nic(&eni).eni.clone();
        world.nodes[0].ipam.compare_with_imds(&eni, ImdsView { blocks, groups });
        world.run(130);
        assert_eq!(world.ipam().default_pool().counts().free, free);
    }
}

#[test]
fn a_partial_assignment_is_completed_by_a_second_call() {
    let mut world = World::new(small(), warm_ips(8), 1);
    world.cloud.faults.partial = 100;
    world.run_to(Assign);
    world.cloud.faults.partial = 0;
    world.run(2);
    assert_eq!((world.held(), world.count(Assign)), (8, 2));
}

#[test]
fn incomplete_replies_are_retried_with_backoff() {
    for (empty, partial) in [(100, 0), (0, 100)] {
        let mut world = World::new(small(), warm_ips(1), 1);
        world.cloud.faults.empty = empty;
        world.cloud.faults.partial = partial;
        world.run(120);
        assert!(world.count(Describe) < 35, "{} reads", world.count(Describe));
    }
}

#[test]
fn an_eni_that_is_not_visible_yet_is_attached_once_it_is() {
    let mut world = World::new(small(), custom(&[PODS]), 1);
    world.cloud.faults.not_found_ms = 3000;
    world.run(12);
    assert_eq!((world.ipam().default_pool().counts().free, world.count(Create)), (4, 1));
}

#[test]
fn an_unwanted_eni_that_is_not_visible_yet_is_deleted_once_it_is() {
    let mut world = World::new(small(), custom(&[PODS]), 1);
    world.cloud.faults.not_found_ms = 3000;
    world.run_to(Create);
    world.change(|config| config.network = PoolConfig::default().network);
    world.run(15);
    assert_eq!(world.cloud.nics.len(), 1);
}

#[test]
fn a_client_token_that_returns_a_deleted_eni_is_abandoned() {
    let mut world = World::new(small(), custom(&[PODS]), 1);
    world.cloud.faults.lose_next.insert(Create);
    world.run_to(Create);
    let made = world.cloud.nics.keys().next_back().expect("an ENI").clone();
    world.cloud.delete(&made);
    world.restart();
    world.run(120);
    assert_eq!(world.layout(), "0/0 node 0, 0/1 pods 4");
}

#[test]
fn the_leak_cleanup_skips_enis_that_this_node_is_still_adding() {
    for stuck in [Create, Attach] {
        let mut world = World::new(small(), custom(&[PODS]), 1);
        world.cloud.faults.lose_next.insert(Create);
        world.run_to(Create);
        world.cloud.faults.failing.insert(stuck, Failure::Throttled);
        world.run(4500);
        world.cloud.faults.failing.clear();
        world.run(20);
        assert_eq!((world.held(), world.count(Action::DeleteNetworkInterface)), (4, 0), "{stuck}");
    }
}

/// The "sweep" is the periodic cleanup of leaked ENIs.
#[test]
fn another_nodes_sweep_deletes_the_eni_of_a_node_that_ended_between_detach_and_delete() {
    let mut world = World::fleet(2, small(), warm_ips(18), 1);
    let batch = Batch { kind: BlockKind::Single, count: 1 };
    let foreign = world.cloud.create_eni(&subnet(NODE), batch).expect("room");
    world.run(20);
    world.change(|config| config.targets.warm_ips = 9);
    world.run_to(Action::DetachNetworkInterface);
    world.terminate(0);
    let detached = |world: &World| {
        let nics = world.cloud.nics.values();
        nics.filter(|nic| nic.binding.is_none()).map(|nic| nic.eni.id.clone()).collect::<Vec<_>>()
    };
    world.run(10);
    assert_eq!(detached(&world).len(), 2);
    world.run(4500);
    let deletions = world.nodes[1].calls.iter().filter(|call| matches!(call.request, Request::Delete { .. }));
    assert_eq!((detached(&world), deletions.count()), (vec![foreign], 1));
}

#[test]
fn an_eni_whose_link_never_comes_is_replaced_and_then_deleted() {
    let mut world = World::new(small(), custom(&[PODS]), 1);
    world.cloud.faults.linkless = 100;
    world.run_to(Attach);
    world.cloud.faults.linkless = 0;
    world.add(1);
    world.run(20);
    assert_eq!(world.served(), (1, 0));
    world.run(300);
    assert_eq!((world.layout().as_str(), world.cloud.nics.len()), ("0/0 node 0, 0/2 pods 5", 2));
}

#[test]
fn a_restarted_agent_serves_from_the_checkpoint_while_ec2_is_down() {
    let mut world = booted(small(), custom(&[PODS]));
    world.add(2);
    world.cloud.faults.failed = 100;
    world.restart();
    world.add(2);
    assert_eq!(world.served(), (4, 0));
}

#[test]
fn a_fleet_on_one_throttle_spreads_its_retries_and_serves_meanwhile() {
    let mut world = World::fleet(150, p5(), custom(&[PODS]), 1);
    world.run(10);
    let warm: Vec<_> = (0..150).filter(|node| world.nodes[*node].ready_at.is_some()).collect();
    assert!((50..150).contains(&warm.len()));
    for node in warm {
        world.add_to(node, 2);
        assert_eq!(world.nodes[node].pods.len(), 2);
    }
    world.run(30);
    assert!(world.nodes.iter().all(|node| node.ready_at.is_some()));

    let mut retries = Vec::new();
    for node in &world.nodes {
        let attaches: Vec<_> = node.calls.iter().filter(|call| call.request.action() == Attach).collect();
        assert!(attaches.len() <= 8 && attaches.last().is_some_and(|call| call.failure.is_none()));
        retries.extend(attaches.iter().skip(1).map(|call| call.at.0 / 100));
    }
    let tenths: BTreeSet<_> = retries.iter().collect();
    let busiest = tenths.iter().map(|tenth| retries.iter().filter(|at| at == tenth).count()).max();
    assert!(busiest.is_some_and(|calls| calls <= 15), "{busiest:?} retries in a tenth of a second");
}

#[test]
fn a_released_block_that_a_lost_assignment_brings_back_is_not_leaked() {
    let mut world = booted(small(), warm_ips(5));
    world.cloud.exhaust_subnet(NODE, 0);
    world.change(|config| config.targets.warm_ips = 2);
    world.run(35);
    // The three addresses that were just released are the only free addresses in the subnet.
    world.cloud.faults.lose_next.insert(Assign);
    world.change(|config| config.targets.warm_ips = 5);
    world.run(300);
    assert_eq!((world.held(), world.ipam().default_pool().counts().free), (5, 5));
}
