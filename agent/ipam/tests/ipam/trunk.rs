//! Tests whether eniac or the resource controller attaches the trunk, and in which slot.

use eniac_ipam::*;
use eniac_model::ec2::Action;
use eniac_model::{EniKind, Limits, PoolConfig, Slot, Trunking};

use crate::model::*;
use crate::single_node::*;

/// Custom networking, where eniac creates the trunk only if the resource controller cannot.
fn trunking() -> PoolConfig {
    PoolConfig { trunking: Trunking::ByControllerOrOwn, ..custom(&[PODS]) }
}

impl World {
    fn trunk_slots(&self) -> Vec<Slot> {
        let trunks = self.cloud.attached_to(0).filter(|(nic, _)| nic.eni.kind == EniKind::Trunk);
        trunks.map(|(_, binding)| binding.attachment.slot).collect()
    }
}

#[test]
fn the_controllers_device_index_is_kept_free_on_every_card_until_its_trunk_comes() {
    let mut world = booted(limits(3, 3, 3), trunking());
    world.add(20);
    world.run(60);
    assert_eq!(world.ipam().trunk_state(world.now), TrunkState::LeftToController(Slot::new(0, 2)));
    assert_eq!(world.layout(), "0/0 node 0, 0/1 pods 2, 1/0 pods 2, 1/1 pods 2, 2/0 pods 2, 2/1 pods 2");

    world.cloud.add_attached_eni(0, Slot::new(0, 2), PODS, 0, |nic| {
        nic.eni.kind = EniKind::Trunk;
        nic.eni.groups = groups(&["pods"]);
    });
    world.nodes[0].ipam.refresh_enis();
    world.run(130);
    assert_eq!((world.trunk_slots(), world.ipam().default_pool().capacity()), (vec![Slot::new(0, 2)], 16));
}

#[test]
fn on_request_eniac_attaches_the_trunk_where_the_controller_could_not() {
    let efa = |nic: &mut cloud::Nic| {
        nic.eni.kind = EniKind::EfaOnly;
        nic.eni.address = None;
    };
    for (limits, taken, slot) in [
        (p5(), Some(Slot::new(0, 1)), Slot::new(1, 1)),
        // Card 0 has a free slot, but the controller counts a device index that another card uses as taken.
        (p5(), Some(Slot::new(7, 1)), Slot::new(0, 1)),
    ] {
        let mut world = World::new(limits, trunking(), 1);
        if let Some(slot) = taken {
            world.cloud.add_attached_eni(0, slot, NODE, 0, efa);
        }
        world.add(3);
        world.run(600);
        assert_eq!((world.trunk_slots(), world.served()), (vec![slot], (3, 0)));
    }
}

#[test]
fn a_crash_or_a_lost_reply_never_makes_a_second_trunk() {
    for action in [Action::CreateNetworkInterface, Action::AttachNetworkInterface] {
        for is_crash in [false, true] {
            let mut world = World::new(p5(), PoolConfig { trunking: Trunking::Own, ..trunking() }, 1);
            world.cloud.faults.lag_ms = 20_000;
            world.cloud.faults.lose_next.insert(action);
            world.run_to(action);
            if is_crash {
                world.restart();
            }
            world.run(600);
            let trunks = world.cloud.nics.values().filter(|nic| nic.eni.kind == EniKind::Trunk);
            assert_eq!((trunks.count(), world.trunk_slots().len()), (1, 1), "{action}");
        }
    }
}

#[test]
fn the_slot_stays_free_for_a_late_controller_while_pods_go_to_other_cards() {
    let mut world = booted(p5(), trunking());
    world.add(3);
    world.run(3600);
    assert_eq!(world.ipam().trunk_state(world.now), TrunkState::LeftToController(Slot::new(0, 1)));
    assert_eq!((world.trunk_slots(), world.served()), (vec![], (3, 0)));
}

#[test]
fn no_trunk_is_created_by_default_or_on_a_type_that_takes_none() {
    for (limits, trunking, state) in [
        (p5(), Trunking::AdoptOnly, TrunkState::NotAllowed),
        (limits(1, 1, 10), Trunking::ByController, TrunkState::NotAllowed),
        (Limits { takes_trunk: false, ..small() }, Trunking::ByControllerOrOwn, TrunkState::Unsupported),
    ] {
        let mut world = booted(limits, PoolConfig { trunking, ..PoolConfig::default() });
        world.run(1000);
        assert_eq!((world.ipam().trunk_state(world.now), world.cloud.nics.len()), (state, 1));
    }
}

#[test]
fn plain_pods_are_served_when_every_card_refuses_the_trunk() {
    for limits in [limits(1, 2, 10), p5()] {
        let mut world = World::new(limits, PoolConfig { trunking: Trunking::Own, ..trunking() }, 1);
        world.cloud.faults.refuses_trunks = true;
        world.add(5);
        world.run(1000);
        assert_eq!((world.served(), world.cloud.nics.len()), ((5, 0), 2));
        assert!(matches!(world.ipam().trunk_state(world.now), TrunkState::Refused(_)));
    }
}

#[test]
fn eniac_deletes_its_trunk_if_the_controllers_trunk_takes_the_slot() {
    let mut world = World::new(p5(), PoolConfig { trunking: Trunking::Own, ..trunking() }, 1);
    world.run_to(Action::CreateNetworkInterface);
    world.cloud.add_attached_eni(0, Slot::new(0, 1), PODS, 0, |nic| nic.eni.kind = EniKind::Trunk);
    world.run(600);
    assert_eq!(world.cloud.nics.values().filter(|nic| nic.eni.kind == EniKind::Trunk).count(), 1);
}
