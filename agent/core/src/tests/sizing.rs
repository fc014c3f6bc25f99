//! How many addresses the node holds, and which EC2 calls it makes when nothing happens.

use crate::Event;
use eniac_model::cluster::{ClusterEvent, Object, Pod};
use eniac_model::{PoolConfig, Targets};

use super::model::{ADDRESSES_PER_ENI, NODE, Node, sandbox};

#[test]
fn a_node_shrinks_to_two_addresses_a_pod_and_then_changes_nothing_in_ec2() {
    let mut node = Node::new(PoolConfig::default());
    let mut pods: Vec<_> = (0..24).map(|pod| (node.add(&sandbox(pod, 0)).unwrap(), pod)).collect();
    pods.sort();
    for (_, pod) in pods.drain(8..) {
        node.del(&sandbox(pod, 0));
    }
    node.wait(180);
    assert!(node.ec2.pod_addresses().len() <= 16);

    node.ec2_calls.clear();
    let minutes = 60;
    for _ in 0..3 * minutes {
        node.wait(20);
        node.poll_imds();
    }
    assert!(node.ec2_calls.iter().all(|call| !call.action().mutates()), "{:?}", node.ec2_calls);
    assert!(node.ec2_calls.len() <= minutes, "{:?}", node.ec2_calls);
}

#[test]
fn addresses_are_fetched_ahead_for_pods_that_are_bound_but_not_started() {
    let mut node = Node::new(PoolConfig::default());
    for pod in 0..30 {
        let pod = Pod { name: sandbox(pod, 0).pod, node: NODE.into(), is_pending: true, ..Pod::default() };
        node.send(Event::Cluster(ClusterEvent::Applied(Object::Pod(pod))));
    }
    node.wait(10);
    assert!(node.core.ipam().default_pool().counts().free >= 30);
}

#[test]
fn a_warm_eni_target_fills_whole_enis() {
    let targets = Targets { warm_enis: Some(1), ..Targets::default() };
    let mut node = Node::new(PoolConfig { targets, ..PoolConfig::default() });
    assert_eq!(node.ec2.pod_addresses().len(), ADDRESSES_PER_ENI - 1);
    node.add(&sandbox(0, 0)).unwrap();
    node.wait(10);
    assert_eq!(node.ec2.pod_addresses().len(), 2 * (ADDRESSES_PER_ENI - 1));
}
