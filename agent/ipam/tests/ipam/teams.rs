//! Tests the teams' pools, and how they share a node's slots with the default pool.

use eniac_ipam::*;
use eniac_model::{CardIndex, Families, Limits, Network, PlacementPolicy, PoolConfig, PoolId, tag};

use crate::model::*;
use crate::single_node::{small, warm_ips};

const TEAMS: [&str; 4] = ["red", "green", "blue", "pink"];

/// Returns a booted world in which each of `TEAMS` has a subnet, a security group and an ENIConfig of its own name.
fn with_teams(limits: Limits, config: PoolConfig) -> World {
    let network = |team| Network::Custom { subnets: vec![subnet(team)], groups: groups(&[team]) };
    let eniconfigs = TEAMS.into_iter().map(|team| (team.into(), network(team))).collect();
    let mut world = World::new(limits, PoolConfig { eniconfigs, team_count: TEAMS.len(), ..config }, 1);
    for team in TEAMS {
        world.cloud.add_subnet(team, 22);
    }
    world.run(20);
    world
}

impl World {
    fn team(&self, name: &'static str) -> Pool<'_> {
        self.ipam().pool(PoolId::Team(name))
    }

    /// The number of ENIs of each of `TEAMS`.
    fn team_enis(&self) -> [usize; 4] {
        TEAMS.map(|team| self.cloud.attached_to(0).filter(|(nic, _)| nic.eni.subnet == subnet(team)).count())
    }
}

#[test]
fn a_pool_is_created_for_its_first_pod_and_given_back_when_idle() {
    let mut world = with_teams(small(), PoolConfig::default());
    let (layout, enis) = (world.layout(), world.cloud.nics.len());
    assert_eq!(world.ipam().teams().count(), 0);

    world.add_to_team("red", 3);
    world.run(10);
    assert_eq!((world.served(), world.team_enis()), ((3, 0), [1, 0, 0, 0]));
    let eni = &world.team("red").own_enis().next().unwrap().eni;
    assert_eq!(eni.groups, groups(&["red"]));
    // After a hand-back, aws-node must not give this ENI's addresses to other pods.
    assert_eq!(eni.tags[tag::NO_MANAGE], "true");

    world.remove_team("red");
    world.run(120);
    assert_eq!((world.layout(), world.cloud.nics.len(), world.ipam().teams().count()), (layout, enis, 0));
}

#[test]
fn a_node_without_team_pods_makes_the_same_calls_as_one_in_a_cluster_without_teams() {
    let calls = |has_teams: bool, limits: Limits, config: PoolConfig| {
        let mut world = with_teams(limits, config.clone());
        if !has_teams {
            let limits = world.cloud.limits.clone();
            world = World::new(limits, config, 1);
            world.run(20);
        }
        for pods in [5, 25, 1] {
            world.add(pods);
            world.run(45);
            world.remove(pods - 1);
            world.restart();
            world.run(400);
        }
        world.node().calls.iter().map(|call| (call.at, call.request.clone())).collect::<Vec<_>>()
    };
    let spread = PoolConfig { placement: PlacementPolicy::Spread, ..custom(&[PODS]) };
    for (limits, config) in [(small(), PoolConfig::default()), (small(), warm_ips(3)), (p5(), spread)] {
        assert_eq!(calls(true, limits.clone(), config.clone()), calls(false, limits, config));
    }
}

#[test]
fn on_three_slots_a_third_team_starts_once_another_has_left() {
    let mut world = with_teams(limits(1, 3, 10), PoolConfig::default());
    world.add_to_team("red", 2);
    world.add_to_team("green", 2);
    world.run(20);
    world.add_to_team("blue", 1);
    assert_eq!(world.served(), (4, 1), "the ADD is refused at once");

    world.remove_team("red");
    world.add_to_team("blue", 1);
    world.run(59);
    assert_eq!((world.served(), world.team_enis()), ((3, 1), [0, 1, 1, 0]));
}

#[test]
fn a_warm_eni_gives_way_to_a_waiting_pod_and_returns_later() {
    let mut config = PoolConfig::default();
    config.targets.warm_enis = Some(3);
    let mut world = with_teams(limits(1, 3, 10), config);
    world.run(60);
    assert_eq!(world.held(), 27);

    world.add_to_team("red", 1);
    world.run(30);
    assert_eq!((world.served(), world.team_enis()), ((1, 0), [1, 0, 0, 0]));
    let since = world.now;
    world.run(600);
    assert_eq!(world.mutations_since(since), []);

    world.remove_team("red");
    world.run(180);
    assert_eq!((world.held(), world.team_enis()), (27, [0; 4]));
}

#[test]
fn a_team_cannot_take_the_last_slot_that_the_default_pool_needs() {
    // With custom networking, the primary ENI takes no pods.
    let mut world = with_teams(limits(1, 3, 10), custom(&[PODS]));
    world.add_to_team("red", 30);
    world.run(120);
    assert_eq!((world.served(), world.team_enis()), ((9, 21), [1, 0, 0, 0]));
    world.add(9);
    world.run(10);
    assert_eq!(world.served(), (18, 21));

    // Without it, the default pool needs a further slot once the primary ENI is full.
    let mut world = with_teams(limits(1, 2, 10), warm_ips(1));
    world.add(12);
    world.add_to_team("red", 1);
    world.run(120);
    assert_eq!((world.served(), world.team_enis()), ((12, 1), [0; 4]));
}

#[test]
fn teams_that_wait_together_get_equal_numbers_of_slots() {
    let mut world = with_teams(limits(1, 7, 10), PoolConfig::default());
    world.nodes[0].add_timeout = None;
    world.nodes[0].waiting.extend((1000..1150).map(|pod| (pod, world.now)));
    world.nodes[0].teams.extend((1000..1150).map(|pod| (pod, TEAMS[(pod as usize - 1000) / 50])));
    world.reconcile(0);
    world.run(120);
    assert_eq!((world.node().pods.len(), world.team_enis()), (54, [2, 2, 2, 0]));
}

#[test]
fn a_team_that_spreads_its_pods_leaves_slots_for_the_other_teams() {
    let config = PoolConfig { placement: PlacementPolicy::Spread, ..PoolConfig::default() };
    let mut world = with_teams(limits(8, 2, 10), config);
    world.add(8);
    world.run(60);
    for team in TEAMS {
        world.add_to_team(team, 8);
        world.run(60);
    }
    assert_eq!(world.served(), (40, 0));
    assert!(world.team_enis()[0] > 1, "{}", world.layout());
}

#[test]
fn prefixes_extra_subnets_ipv6_and_card_selectors_work_within_a_pool() {
    let config = PoolConfig { prefixes: true, families: Families::Dual, ..PoolConfig::default() };
    let mut world = with_teams(limits(2, 4, 3), config);
    let network = Network::Custom { subnets: vec![subnet("red"), subnet("pink")], groups: groups(&["red"]) };
    world.change(|config| drop(config.eniconfigs.insert("red".into(), network)));
    world.add_to_team("red", 20);
    world.run(30);
    assert_eq!((world.served(), world.team_enis()), ((20, 0), [1, 0, 0, 0]));
    assert!(world.ipam().leases().values().all(|lease| lease.ipv6.is_some()));

    world.cloud.exhaust_subnet("red", 0);
    world.nodes[0].add_timeout = None;
    world.add_to_team("red", 20);
    world.run(60);
    assert_eq!((world.served(), world.team_enis()), ((40, 0), [1, 0, 0, 1]));

    let pod = world.next_pod + 1;
    world.nodes[0].placed.insert(pod, [CardIndex(1)].into());
    world.add_to_team("green", 1);
    world.run(30);
    let cards: Vec<_> = world.team("green").own_enis().map(|attached| attached.slot().card).collect();
    assert_eq!((world.served(), cards), ((41, 0), vec![CardIndex(1)]));
}

#[test]
fn a_team_without_a_usable_eniconfig_gets_nothing_and_holds_up_no_other_pool() {
    let mut world = with_teams(small(), PoolConfig::default());
    world.nodes[0].add_timeout = None;
    world.cloud.net("green").subnet.zone = "zone-b".into();
    world.change(|config| drop(config.eniconfigs.remove("red")));
    world.restart();
    for team in ["red", "green", "blue"] {
        world.add_to_team(team, 1);
    }
    world.add(12);
    world.run(60);
    assert_eq!((world.node().pods.len(), world.team_enis()), (13, [0, 0, 1, 0]));
    assert_eq!(world.team("red").shortage(), Some(&Shortage::NoNetwork));
    let other_zone = Shortage::SubnetInOtherZone { subnet: subnet("green"), zone: "zone-b".into() };
    assert_eq!(world.team("green").shortage(), Some(&other_zone));
    assert_eq!(world.ipam().default_pool().shortage(), None);
}

#[test]
fn a_denial_of_a_teams_eni_does_not_delay_the_default_pool() {
    let mut world = with_teams(small(), warm_ips(1));
    world.cloud.faults.denies_teams = true;
    world.add_to_team("red", 1);
    world.run(5);
    assert_eq!(world.served(), (0, 1));

    let since = world.now;
    world.add(12);
    world.run(20);
    assert_eq!(world.served(), (12, 1));
    assert!(world.node().last_grant.since(since).as_secs() < 8);
}
