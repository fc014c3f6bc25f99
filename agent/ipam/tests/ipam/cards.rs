//! Tests pods that need specific cards, the spreading of pods over bandwidth groups, reserved cards and lanes.

use std::collections::BTreeSet;

use eniac_ipam::*;
use eniac_model::ec2::{Action, Failure};
use eniac_model::{CardIndex, Cards, EniKind, PlacementPolicy, PoolConfig, Slot};

use crate::model::*;
use crate::single_node::*;

fn cards(indices: impl IntoIterator<Item = u16>) -> Cards {
    indices.into_iter().map(CardIndex).collect()
}

impl World {
    /// Adds a pod that needs an address on one of the cards `on`.
    fn add_on(&mut self, on: Cards) {
        let pod = self.next_pod + 1;
        self.nodes[0].placed.insert(pod, on);
        self.add(1);
    }

    pub fn add_striped(&mut self) {
        let pod = self.next_pod + 1;
        self.nodes[0].striped.insert(pod);
        self.add(1);
    }

    /// The card of each pod according to the model of EC2, oldest pod first.
    fn cards_of_pods(&self) -> Vec<u16> {
        let card = |address: &std::net::Ipv4Addr| {
            let mut enis = self.cloud.attached_to(0);
            let (_, binding) =
                enis.find(|(nic, _)| nic.eni.pod_addresses().any(|other| other == *address)).expect("an ENI");
            binding.attachment.slot.card.0
        };
        self.node().pods.values().map(card).collect()
    }

    fn cards_with_created_enis(&self) -> BTreeSet<u16> {
        self.cloud
            .attached_to(0)
            .filter(|(nic, _)| nic.is_created_by_agent)
            .map(|(_, binding)| binding.attachment.slot.card.0)
            .collect()
    }

    /// The card of each of the striped pod's lanes.
    fn lanes(&self) -> Vec<u16> {
        let (_, lanes) = self.ipam().lanes().pop_first().expect("a striped pod");
        lanes.iter().map(|lane| lane.slot().card.0).collect()
    }

    /// Gives the pool time to adjust, and asserts that it then changes nothing in EC2 for ten minutes.
    #[track_caller]
    fn assert_converges(&mut self) {
        self.run(200);
        let idle_since = self.now;
        self.run(600);
        assert_eq!(self.mutations_since(idle_since), []);
    }
}

#[test]
fn spread_pods_go_to_the_least_loaded_group_from_the_first_moment() {
    for prefixes in [false, true] {
        let mut world = World::new(
            p5(),
            PoolConfig { placement: PlacementPolicy::Spread, prefixes, ..custom(&[PODS]) },
            1,
        );
        world.add(24);
        world.run(20);
        let loads = |world: &World| {
            [0, 1, 2, 3, 4, 5, 6, 7]
                .map(|group| world.cards_of_pods().iter().filter(|card| **card / 4 == group).count())
        };
        assert_eq!(loads(&world), [3; 8]);

        let pods_in_group_5 =
            world.node().pods.keys().zip(world.cards_of_pods()).filter(|(_, card)| card / 4 == 5);
        for pod in pods_in_group_5.map(|(pod, _)| *pod).collect::<Vec<_>>() {
            world.nodes[0].delete(pod, world.now);
        }
        world.assert_converges();
        world.add(3);
        world.run(5);
        assert_eq!((loads(&world), world.cards_with_created_enis().len()), ([3; 8], 8));
    }
}

#[test]
fn a_spread_pod_takes_a_warm_address_at_once_while_ec2_fails() {
    let mut world = booted(p5(), PoolConfig { placement: PlacementPolicy::Spread, ..custom(&[PODS]) });
    world.cloud.faults.failing.insert(Action::AssignPrivateIpAddresses, Failure::Uncertain);
    for _ in 0..4 {
        world.add_on(cards([4]));
    }
    world.run(2);
    world.add(14);
    assert_eq!(world.served(), (16, 0));
}

#[test]
fn a_pod_gets_the_card_that_it_asks_for_and_the_eni_is_deleted_after_the_pod() {
    let mut world = booted(p5(), PoolConfig { network: custom(&[PODS]).network, ..warm_ips(1) });
    world.add_on(cards([17]));
    world.add_on(cards(24..32));
    world.add(1);
    world.run(5);
    assert_eq!(world.cards_of_pods(), [17, 24, 0]);
    world.remove(3);
    world.assert_converges();
    assert_eq!(world.cards_with_created_enis(), [0].into());
}

#[test]
fn the_reason_why_a_card_has_no_address_is_reported() {
    let mut world = World::new(limits(5, 1, 2), PoolConfig { reserved: cards([1]), ..warm_ips(1) }, 1);
    world.cloud.faults.refusing_cards.insert(2);
    world.add_on(cards([0]));
    world.add_on(cards([2]));
    world.run(20);
    world.cloud.exhaust_subnet(NODE, 0);
    world.add_on(cards([4]));
    world.run(3);
    let obstacle = |card| world.ipam().default_pool().card_obstacle(CardIndex(card), world.now);
    assert_eq!(
        [obstacle(0), obstacle(1), obstacle(3), obstacle(5)],
        [Some(CardObstacle::Full), Some(CardObstacle::Reserved), None, Some(CardObstacle::NoSuchCard)]
    );
    assert!(matches!(
        (obstacle(2), obstacle(4)),
        (Some(CardObstacle::Refused(_)), Some(CardObstacle::Pool(Shortage::Subnets(_))))
    ));
}

#[test]
fn a_card_that_becomes_reserved_keeps_its_pods_and_then_empties() {
    let mut world = booted(limits(4, 1, 4), PoolConfig { reserved: cards([1]), ..warm_ips(1) });
    world.add(5);
    world.run(10);
    world.change(|config| config.reserved = cards([1, 2]));
    world.add(1);
    world.run(10);
    assert_eq!(world.cards_of_pods(), [0, 0, 0, 2, 2, 3]);
    world.remove(3);
    world.assert_converges();
    assert_eq!((world.cards_with_created_enis(), world.ipam().default_pool().capacity()), ([3].into(), 6));
}

#[test]
fn a_striped_pod_has_a_lane_in_each_group_for_as_long_as_it_lives() {
    let mut world =
        booted(p5(), PoolConfig { reserved: cards(4..=8), network: custom(&[PODS]).network, ..warm_ips(1) });
    world.cloud.faults.refusing_cards.insert(12);
    world.add_striped();
    let pod = world.node().pods[&1];
    assert!(world.ipam().awaits_lanes(pod, world.now));
    world.run(10);
    assert!(!world.ipam().awaits_lanes(pod, world.now));
    world.restart();
    world.assert_converges();
    assert_eq!(world.lanes(), [0, 9, 13, 16, 20, 24, 28]);

    // A lane on a newly reserved card keeps its existing flows, so its ENI stays.
    world.change(|config| config.reserved.extend(cards(28..32)));
    world.assert_converges();
    assert_eq!((world.lanes().len(), world.cards_with_created_enis().len()), (6, 7));
    world.remove(1);
    world.assert_converges();
    assert_eq!(world.cards_with_created_enis().len(), 1);
}

#[test]
fn lanes_are_in_the_pods_own_subnet() {
    let mut world = booted(limits(3, 3, 4), custom(&[PODS]));
    world.add_striped();
    world.run(10);
    world.change(|config| *config = PoolConfig { placement: PlacementPolicy::Spread, ..custom(&[NODE]) });
    world.assert_converges();
    let (_, lanes) = world.ipam().lanes().pop_first().unwrap();
    let subnets: Vec<_> = lanes.iter().map(|lane| lane.eni.subnet.0.as_str()).collect();
    assert_eq!(subnets, [PODS; 3]);
}

#[test]
fn a_multi_nic_pod_gets_aws_nodes_cards_and_one_in_each_other_group() {
    let mut world = World::new(p5(), custom(&[PODS]), 1);
    for card in (1..32).filter(|card| ![5, 6].contains(card)) {
        world.cloud.add_attached_eni(0, Slot::new(card, 0), NODE, 0, |nic| {
            nic.eni.kind = EniKind::EfaOnly;
            nic.eni.address = None;
        });
    }
    world.change(|config| config.reserved = cards(12..32));
    world.run(10);
    assert_eq!(
        world.ipam().default_pool().cards_for_each_nic(&cards(0..32), world.now),
        [cards([0]), cards([5]), cards([6]), cards(8..12)]
    );
}

#[test]
fn an_eni_that_a_card_refuses_goes_elsewhere_only_if_the_pool_needs_it() {
    for placement in [PlacementPolicy::Packed, PlacementPolicy::Spread, PlacementPolicy::Gpu] {
        let mut world = World::new(limits(4, 15, 50), PoolConfig { placement, ..custom(&[PODS]) }, 1);
        world.cloud.faults.refusing_cards.extend(1..4);
        world.add_striped();
        world.run(2000);
        assert_eq!((world.cloud.nics.len(), world.lanes()), (2, vec![0]));
        assert_eq!(world.ipam().cards_without_lane(world.now), cards(1..4));
    }
}

#[test]
fn a_card_with_a_dead_link_gets_a_new_eni_only_when_no_other_has_a_slot() {
    let config = PoolConfig { targets: warm_ips(1).targets, ..custom(&[PODS]) };
    let mut world = booted(limits(2, 3, 2), config);
    assert_eq!(world.layout(), "0/0 node 0, 0/1 pods 1");
    let dead = world.cloud.nics.keys().next_back().expect("an ENI").clone();
    world.cloud.nic(&dead).binding.as_mut().expect("an attached ENI").link_at = None;
    for _ in 0..4 {
        world.add(1);
        world.run(10);
    }
    assert_eq!(world.cards_of_pods(), [1, 1, 1, 0]);
}
