//! Tests how a node coexists with other nodes and with aws-node: it makes few EC2 calls, and keeps its tags and ENIs
//! compatible. One test covers the change from single addresses to prefixes on a full node.

use eniac_model::ec2::{Action, Failure, Request};
use eniac_model::{Eni, Families, ImdsView, Network, PoolConfig, tag};

use crate::model::*;
use crate::single_node::*;

#[test]
fn an_idle_node_makes_at_most_one_call_in_ten_minutes() {
    let mut world = booted(small(), PoolConfig::default());
    let idle_since = world.now;
    world.run(6 * 3600);
    let calls: Vec<_> = world.calls_since(idle_since).collect();
    assert!(calls.windows(2).all(|pair| pair[1].at.since(pair[0].at).as_secs() >= 600));
    let count = |kind: fn(&Request) -> bool| calls.iter().filter(|call| kind(&call.request)).count();
    assert!(
        count(|request| matches!(request, Request::ListLeaked { .. })) >= 4
            && count(|request| *request == Request::DescribeEnis) >= 20
    );
}

#[test]
fn a_disagreement_with_imds_triggers_one_listing_and_its_confirmation() {
    let mut world = booted(small(), PoolConfig::default());
    world.run(100);
    let since = world.now;
    let Eni { id, blocks, groups, .. } = world.ipam().primary().unwrap().eni.clone();
    let same = ImdsView { blocks, groups };
    for (view, listings) in [(same.clone(), 0), (ImdsView { blocks: [].into(), ..same }, 2)] {
        for _ in 0..10 {
            world.nodes[0].ipam.compare_with_imds(&id, view.clone());
            world.run(21);
        }
        assert_eq!(world.calls_since(since).count(), listings);
    }
}

#[test]
fn an_enis_creation_tag_has_the_time_of_the_accepted_call_and_not_of_the_first_throttled_call() {
    let mut world = World::new(small(), custom(&[PODS]), 1);
    world.cloud.faults.failing.insert(Action::CreateNetworkInterface, Failure::Throttled);
    world.run(400);
    let recovered = world.now;
    world.cloud.faults.failing.clear();
    world.run(30);
    assert!(world.cloud.nics.values().find(|nic| nic.is_created_by_agent).unwrap().created_at >= recovered);
}

#[test]
fn a_freed_single_address_makes_room_for_a_prefix_on_a_full_node() {
    let mut world = booted(limits(1, 2, 10), PoolConfig::default());
    world.add(18);
    world.run(60);
    world.change(|config| config.prefixes = true);
    world.remove(1);
    world.add(8);
    world.run(60);
    assert_eq!(world.served(), (25, 0));
}

#[test]
fn an_eni_with_an_ipv6_prefix_gets_the_address_that_aws_node_needs() {
    let mut world = booted(small(), PoolConfig { families: Families::Ipv6, ..custom(&[PODS]) });
    world.run(1000);
    assert!(
        world.cloud.nics.values().find(|nic| nic.is_created_by_agent).unwrap().eni.ipv6_address.is_some()
    );
    assert_eq!(world.count(Action::AssignIpv6Addresses), 1);
}

#[test]
fn a_subnets_tags_mean_what_they_mean_to_aws_node() {
    let subnets_with = |network, name, tags: &[(&str, &str)]| {
        let mut world = World::new(small(), PoolConfig { network, ..PoolConfig::default() }, 1);
        world
            .cloud
            .net(name)
            .subnet
            .tags
            .extend(tags.iter().map(|(key, value)| ((*key).into(), (*value).into())));
        world.run(20);
        world.ipam().default_pool().pod_subnets().to_vec()
    };
    let cluster_tags = [(tag::SUBNET_ROLE, "1"), ("cni.networking.k8s.aws/cluster/any", "shared")];
    assert!(subnets_with(Network::Node { discovery: true }, PODS, &cluster_tags).contains(&subnet(PODS)));
    assert_eq!(subnets_with(Network::Node { discovery: false }, NODE, &[(tag::SUBNET_ROLE, "0")]), []);
}
