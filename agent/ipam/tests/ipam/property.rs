//! Runs a random sequence of pods, faults, settings and restarts. The faults then stop, and the pool must converge.
//!
//! Set `PROPTEST_CASES` to run more cases, and `PROPTEST_RNG_SEED` to run different cases.

use std::time::Duration;

use eniac_ipam::*;
use eniac_model::ec2::{Action, Failure};
use eniac_model::{
    CardIndex, CardLimits, Cards, EniId, EniKind, Families, Network, PlacementPolicy, PoolConfig, PoolId,
    Slot, Targets, tag,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::model::cloud::Faults;
use crate::model::*;

/// The name of a third subnet, which is tagged for subnet discovery.
const SPARE: &str = "spare";
const TEAMS: [&str; 3] = ["red", "green", "blue"];
const ACTIONS: [Action; 11] = [
    Action::DescribeNetworkInterfaces,
    Action::DescribeSubnets,
    Action::CreateNetworkInterface,
    Action::AttachNetworkInterface,
    Action::ModifyNetworkInterfaceAttribute,
    Action::CreateTags,
    Action::AssignPrivateIpAddresses,
    Action::AssignIpv6Addresses,
    Action::UnassignPrivateIpAddresses,
    Action::DetachNetworkInterface,
    Action::DeleteNetworkInterface,
];

#[derive(Clone, Debug)]
enum Step {
    Add(usize),
    Delete(usize),
    /// Sets the number of pods that are scheduled to the node and have not started.
    Expect(usize),
    /// Waits for this many milliseconds.
    Wait(u64),
    Restart,
    RefreshEnis,
    Network(Network),
    Targets(Targets),
    Prefixes(bool),
    Provisioning(bool),
    Faults(Faults),
    /// Leaves only this many free addresses in the subnet.
    ExhaustSubnet(&'static str, usize),
    /// Toggles whether the subnet is too fragmented to have a free /28.
    Fragment(&'static str),
    Place(PlacementPolicy),
    /// Makes this card, or no card, the reserved card.
    Reserve(Option<u16>),
    AddStriped,
    AddToTeam(&'static str, usize),
    RemoveTeam(&'static str),
    /// Changes or deletes a team's ENIConfig.
    EniConfig(&'static str, Option<Network>),
}

fn custom_network() -> impl Strategy<Value = Network> {
    let subnets = prop::sample::subsequence(vec![PODS, SPARE, NODE], 1..=2);
    (subnets, prop::sample::subsequence(vec!["pods", "node"], 0..=2)).prop_map(|(names, with)| {
        Network::Custom { subnets: names.into_iter().map(subnet).collect(), groups: groups(&with) }
    })
}

fn network() -> impl Strategy<Value = Network> {
    let node = any::<bool>().prop_map(|discovery| Network::Node { discovery });
    prop_oneof![6 => custom_network(), 4 => node, 1 => Just(Network::Unknown)]
}

fn targets() -> impl Strategy<Value = Targets> {
    let maybe = |max: usize| prop_oneof![2 => Just(0), 1 => 0..=max];
    (maybe(8), maybe(20), maybe(2), prop::option::of(0..3usize)).prop_map(
        |(warm_ips, minimum_ips, warm_prefixes, warm_enis)| Targets {
            warm_ips,
            minimum_ips,
            warm_prefixes,
            warm_enis,
        },
    )
}

fn faults() -> impl Strategy<Value = Faults> {
    let rate = || prop_oneof![Just(0), 0..60u8];
    let failure = prop::sample::select(vec![Failure::Denied, Failure::Throttled, Failure::Uncertain]);
    let failing = prop::collection::btree_map(prop::sample::select(&ACTIONS[..]), failure, 0..3);
    let cards = prop::collection::btree_set(0..4u16, 0..2);
    (0..=30_000u64, 0..5000u64, [rate(), rate(), rate(), rate(), rate()], failing, cards).prop_map(
        |(lag_ms, not_found_ms, [lost, failed, empty, partial, linkless], failing, refusing_cards)| Faults {
            lag_ms,
            not_found_ms,
            lost,
            failed,
            empty,
            partial,
            linkless,
            failing,
            refusing_cards,
            ..Faults::default()
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let net = || prop::sample::select(vec![NODE, PODS, SPARE]);
    prop_oneof![
        6 => (1..10usize).prop_map(Step::Add),
        5 => (1..12usize).prop_map(Step::Delete),
        1 => (0..12usize).prop_map(Step::Expect),
        8 => (0..1500u64).prop_map(Step::Wait),
        8 => (0..45_000u64).prop_map(Step::Wait),
        1 => (0..400_000u64).prop_map(Step::Wait),
        3 => Just(Step::Restart),
        3 => Just(Step::RefreshEnis),
        4 => network().prop_map(Step::Network),
        2 => targets().prop_map(Step::Targets),
        1 => any::<bool>().prop_map(Step::Prefixes),
        1 => prop::bool::weighted(0.8).prop_map(Step::Provisioning),
        4 => faults().prop_map(Step::Faults),
        1 => (net(), 0..20usize).prop_map(|(net, left)| Step::ExhaustSubnet(net, left)),
        1 => net().prop_map(Step::Fragment),
        2 => prop::sample::select(vec![PlacementPolicy::Packed, PlacementPolicy::Spread, PlacementPolicy::Gpu])
            .prop_map(Step::Place),
        1 => prop::option::of(0..3u16).prop_map(Step::Reserve),
        1 => Just(Step::AddStriped),
    ]
}

/// The teams' networks may equal each other's and the default pool's, so only an ENI's tag tells its pool.
fn step_with_teams() -> impl Strategy<Value = Step> {
    let team = || prop::sample::select(&TEAMS[..]);
    prop_oneof![
        30 => step(),
        8 => (team(), 1..8usize).prop_map(|(team, pods)| Step::AddToTeam(team, pods)),
        2 => team().prop_map(Step::RemoveTeam),
        2 => (team(), prop::option::weighted(0.8, custom_network()))
            .prop_map(|(team, network)| Step::EniConfig(team, network)),
    ]
}

/// Builds a node with four cards of three slots. The last card carries no IP, and the others have ENIs that the agent
/// did not create.
fn world(seed: u64, config: PoolConfig) -> World {
    let mut limits = limits(4, 3, 7);
    limits
        .cards
        .insert(CardIndex(3), CardLimits { slots: 3, carries_ip: false, group: CardIndex(3), ip_mbps: 0 });
    let mut world = World::new(limits, config, seed);
    let cloud = &mut world.cloud;
    cloud.add_subnet(SPARE, 22).tags.insert(tag::SUBNET_ROLE.into(), "1".into());
    cloud.add_subnet("foreign", 26);
    cloud.add_attached_eni(0, Slot::new(1, 0), NODE, 0, |nic| {
        nic.eni.kind = EniKind::EfaOnly;
        nic.eni.address = None;
        nic.is_off_limits = true;
    });
    cloud.add_attached_eni(0, Slot::new(2, 0), "foreign", 2, |nic| nic.is_off_limits = true);
    cloud.add_attached_eni(0, Slot::new(2, 1), PODS, 2, |nic| {
        nic.eni.tags.insert(tag::NO_MANAGE.into(), "true".into());
        nic.is_off_limits = true;
    });
    if seed.is_multiple_of(2) {
        cloud.add_attached_eni(0, Slot::new(1, 1), PODS, 1, |nic| {
            nic.eni.kind = EniKind::Trunk;
            nic.eni.groups = groups(&["pods"]);
        });
    }
    world.nodes[0].add_timeout = None;
    world.min_sleep = Duration::from_millis(seed % 3 * 1000);
    world
}

fn run_steps(seed: u64, config: PoolConfig, steps: Vec<Step>) {
    let mut world = world(seed, config);
    let mut taken_addresses = Vec::new();
    for step in steps {
        match step {
            Step::Add(pods) => world.add(pods),
            Step::Delete(pods) => {
                for pod in world.cloud.random.choose_multiple(world.nodes[0].pods.keys().copied(), pods) {
                    world.nodes[0].delete(pod, world.now);
                }
            }
            Step::Expect(pods) => world.nodes[0].expected = pods,
            Step::Wait(milliseconds) => world.run_ms(milliseconds),
            Step::Restart => world.restart(),
            Step::RefreshEnis => world.nodes[0].ipam.refresh_enis(),
            Step::Network(network) => world.change(|config| config.network = network),
            Step::Targets(targets) => world.change(|config| config.targets = targets),
            Step::Prefixes(on) => world.change(|config| config.prefixes = on),
            Step::Provisioning(on) => world.change(|config| config.provisioning = on),
            Step::Faults(faults) => world.cloud.faults = faults,
            Step::ExhaustSubnet(net, left) => {
                taken_addresses.push((net, world.cloud.exhaust_subnet(net, left)))
            }
            Step::Fragment(net) => world.cloud.net(net).is_fragmented ^= true,
            Step::Place(placement) => world.change(|config| config.placement = placement),
            Step::Reserve(card) => {
                world.change(|config| config.reserved = card.map(CardIndex).into_iter().collect())
            }
            Step::AddStriped => world.add_striped(),
            Step::AddToTeam(team, pods) => world.add_to_team(team, pods),
            Step::RemoveTeam(team) => world.remove_team(team),
            Step::EniConfig(team, network) => world.change(|config| {
                config.eniconfigs.remove(team);
                config.eniconfigs.extend(network.map(|network| (team.into(), network)));
            }),
        }
        world.reconcile(0);
    }

    world.cloud.faults = Faults::default();
    for (net, taken) in taken_addresses {
        world.cloud.net(net).free.extend(taken);
    }
    world.nodes[0].expected = 0;
    world.change(|config| {
        config.provisioning = true;
        if config.network == Network::Unknown {
            config.network = custom(&[PODS]).network;
        }
    });
    world.min_sleep = Duration::from_secs(10);
    run_until_converged(&mut world);

    // The pool meets its warm targets exactly only if no pod is spread over bandwidth groups or striped.
    world.change(|config| {
        config.placement = PlacementPolicy::Packed;
        config.reserved = Cards::new();
    });
    for pod in std::mem::take(&mut world.nodes[0].striped) {
        if world.nodes[0].pods.contains_key(&pod) {
            world.nodes[0].delete(pod, world.now);
        }
    }
    run_until_converged(&mut world);
    assert!(world.cloud.nics.values().all(|nic| nic.binding.is_some()), "an ENI was leaked");
    if !world.node().teams.is_empty() {
        check_slots_are_shared(&world);
        for team in TEAMS {
            world.remove_team(team);
        }
        run_until_converged(&mut world);
    }
    assert_eq!(world.ipam().teams().count(), 0, "an idle pool was not given back");
    assert!(world.cloud.nics.values().all(|nic| PoolId::of_tags(&nic.eni.tags) == PoolId::Default));
    if world.ipam().config().families.has_ipv4() { check_converged(&world) } else { check_ipv6_only(&world) }
}

fn run_until_converged(world: &mut World) {
    // This is long enough for the backoff of a card that refused an ENI to expire.
    world.run(2100);
    let idle_since = world.now;
    world.run(300);
    assert_eq!(world.mutations_since(idle_since), [], "the pool has not converged");
    assert!(world.calls_since(idle_since).count() <= 5, "an idle node reads too often");
}

/// Asserts that no team keeps an ENI without a pod, and that a pod waits only if its pool can get no further slot.
fn check_slots_are_shared(world: &World) {
    let (cloud, node, config) = (&world.cloud, world.node(), world.ipam().config());
    let has_pod = |id: &EniId| world.ipam().leases().values().any(|lease| lease.eni.as_ref() == Some(id));
    let idle: Vec<_> = (cloud.attached_to(0).map(|(nic, _)| nic))
        .filter(|nic| nic.is_created_by_agent && !has_pod(&nic.eni.id))
        .map(|nic| PoolId::of_tags(&nic.eni.tags))
        .collect();
    for team in TEAMS.map(PoolId::Team) {
        let has_pods = node.pods.keys().any(|pod| node.pool_of(*pod) == team);
        // A team that has pods keeps its ENIs while its ENIConfig is missing.
        let is_missing = team.team().is_some_and(|name| !config.eniconfigs.contains_key(name));
        let most = if has_pods && is_missing { usize::MAX } else { usize::from(has_pods) };
        assert!(idle.iter().filter(|pool| **pool == team).count() <= most, "{team} keeps idle ENIs");
    }
    let max = usize::from(config.max_enis_per_card.unwrap_or(3));
    let used =
        |card| cloud.attached_to(0).filter(|(_, binding)| binding.attachment.slot.card.0 == card).count();
    let free_slots: usize = (0..3).map(|card| max.saturating_sub(used(card))).sum();
    let default_has_room = world.ipam().default_pool().counts().free > 0
        || cloud.attached_to(0).any(|(nic, binding)| {
            PoolId::of_tags(&nic.eni.tags) == PoolId::Default
                && node.is_eligible(nic, binding, cloud)
                && nic.eni.blocks.len() < 6
        });
    for pool in node.waiting.iter().map(|(pod, _)| node.pool_of(*pod)) {
        if pool.team().is_none_or(|team| config.eniconfigs.contains_key(team)) {
            // The default pool may keep one slot, or one ENI, for its next pod.
            let kept_slots = usize::from(pool != PoolId::Default && !default_has_room);
            assert!(
                free_slots <= kept_slots,
                "a pod of {pool} waits though a slot is free: {}",
                world.layout()
            );
            assert!(
                idle.is_empty() || (idle == [PoolId::Default] && pool != PoolId::Default),
                "a pod of {pool} waits though ENIs of {idle:?} are idle"
            );
        }
    }
}

/// Asserts that ipam agrees with EC2, and that the number of free addresses meets the warm targets. An ENI of the
/// test's node takes 6 blocks, and an idle pool without targets keeps 2 to 8 addresses free.
fn check_converged(world: &World) {
    let cloud = &world.cloud;
    let node = world.node();
    let config = world.ipam().config();
    let is_used = |address| node.pods.values().any(|used| *used == address);
    let mut free = 0;
    let mut can_grow = false;
    let mut spare_blocks = Vec::new();
    let mut spare_enis = Vec::new();
    for (nic, binding) in cloud.attached_to(0) {
        let known =
            world.ipam().enis().find(|attached| attached.eni.id == nic.eni.id).expect("every ENI is known");
        assert_eq!(known.eni, nic.eni);
        let idle = nic.eni.blocks.iter().filter(|block| !cloud::addresses(**block).any(is_used));
        let idle: Vec<_> = idle.map(|block| cloud::addresses(*block).count()).collect();
        let is_empty = nic.is_created_by_agent && idle.len() == nic.eni.blocks.len();
        assert!(
            !nic.is_created_by_agent
                || (binding.attachment.delete_on_termination && binding.has_link(world.now))
        );
        if node.is_eligible(nic, binding, cloud) {
            free += nic.eni.pod_addresses().filter(|address| !is_used(*address)).count();
            can_grow |= nic.eni.blocks.len() < 6;
            if is_empty {
                spare_enis.push(idle.iter().sum::<usize>());
            }
            spare_blocks.extend(idle);
        } else if nic.is_created_by_agent || binding.attachment.slot == Slot::PRIMARY {
            assert!(idle.is_empty() && !is_empty, "outdated {} was not drained", nic.eni.id);
        }
    }
    assert_eq!(world.ipam().default_pool().counts(), Counts { assigned: node.pods.len(), free, cooling: 0 });

    for card in 0..3 {
        let here = || cloud.attached_to(0).filter(|(_, binding)| binding.attachment.slot.card.0 == card);
        let max = config.max_enis_per_card.unwrap_or(3).into();
        assert!(
            here().count() <= max || here().all(|(nic, _)| !nic.is_created_by_agent),
            "MAX_ENI was exceeded"
        );
        can_grow |= here().count() < max;
    }
    let Targets { warm_ips, minimum_ips, warm_prefixes, warm_enis } = config.targets;
    let exactly = |free| (free, free);
    let ((min, max), spares) = match warm_enis {
        _ if warm_ips + minimum_ips > 0 => {
            (exactly(warm_ips.max(minimum_ips.saturating_sub(node.pods.len()))), spare_blocks)
        }
        _ if config.prefixes && warm_prefixes > 0 => (exactly(16 * warm_prefixes), spare_blocks),
        Some(enis) if !config.prefixes => (exactly((6 * enis).max(1)), spare_enis),
        _ => ((2, 8), spare_blocks),
    };
    assert!(node.waiting.is_empty() || (free == 0 && !can_grow), "pods wait though there is capacity");
    assert!(free >= min || !can_grow, "{free} addresses are free, but the minimum is {min}");
    assert!(
        free <= max || spares.iter().all(|size| free < max + size),
        "{free} addresses are free, but the maximum is {max}"
    );
}

fn check_ipv6_only(world: &World) {
    let cloud = &world.cloud;
    let node = world.node();
    let is_used = |id: &EniId| world.ipam().leases().values().any(|lease| lease.eni.as_ref() == Some(id));
    let eligible =
        cloud.attached_to(0).filter(|(nic, binding)| node.is_eligible(nic, binding, cloud)).count();
    let idle =
        cloud.attached_to(0).filter(|(nic, _)| nic.is_created_by_agent && !is_used(&nic.eni.id)).count();
    assert!(idle == 0 || eligible == 1, "{idle} ENIs are idle, and {eligible} are eligible");
    assert!(eligible == 0 || node.waiting.is_empty(), "pods wait though there is capacity");
    assert!(
        cloud.attached_to(0).all(|(nic, _)| !nic.is_created_by_agent || nic.eni.blocks.is_empty()),
        "IPv4 addresses were taken"
    );
}

fn proptest_settings() -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 192;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

prop_compose! {
    fn pool_config()(
        (network, targets, prefixes, sweep_leaks) in (network(), targets(), any::<bool>(), any::<bool>()),
        max_enis_per_card in prop::option::weighted(0.2, 2..=3u16),
        cooldown in prop::sample::select(vec![0, 5, 30]).prop_map(Duration::from_secs),
        families in prop::sample::select(&[Families::Ipv4, Families::Ipv4, Families::Ipv4, Families::Ipv4, Families::Dual, Families::Ipv6][..]),
    ) -> PoolConfig {
        PoolConfig { network, targets, prefixes, sweep_leaks, max_enis_per_card, cooldown, families, ..PoolConfig::default() }
    }
}

proptest! {
    #![proptest_config(proptest_settings())]

    #[test]
    fn the_pool_is_safe_under_faults_and_converges_after_them(
        seed: u64,
        config in pool_config(),
        steps in prop::collection::vec(step(), 0..80),
    ) {
        run_steps(seed, config, steps);
    }

    #[test]
    fn several_pools_are_safe_under_faults_and_share_the_slots_after_them(
        seed: u64,
        config in pool_config(),
        networks in prop::collection::vec(custom_network(), TEAMS.len()),
        steps in prop::collection::vec(step_with_teams(), 0..80),
    ) {
        let eniconfigs = TEAMS.into_iter().map(String::from).zip(networks).collect();
        run_steps(seed, PoolConfig { eniconfigs, team_count: TEAMS.len(), ..config }, steps);
    }
}
