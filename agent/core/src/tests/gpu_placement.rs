//! Where the placement `gpu` puts addresses and lanes. `model/machine.rs` describes the node.

use std::time::Duration;

use eniac_model::annotations::CardSelector;
use eniac_model::cluster::{ClusterEvent, Object, Pod};
use eniac_model::hardware::{GpuIdentity, NumaNode};
use eniac_model::veth::VethOwner;
use eniac_model::{CardIndex, PoolConfig, Problem, Targets};

use super::model::{NODE, Node, sandbox};
use crate::Event;

fn node() -> Node {
    Node::with_gpus(0..8, PoolConfig::default())
}

fn reserving(cards: &[u16]) -> Node {
    Node::with_gpus(
        0..8,
        PoolConfig { reserved: cards.iter().copied().map(CardIndex).collect(), ..PoolConfig::default() },
    )
}

fn striped(pod: u8) -> VethOwner {
    VethOwner { striped: true, ..sandbox(pod, 0) }
}

impl Node {
    /// Adds a pod, and returns the card of its address.
    fn place(&mut self, owner: &VethOwner) -> u16 {
        let address = self.add(owner).unwrap();
        let ipam = self.core.ipam();
        ipam.card_of(&ipam.leases()[&address]).unwrap().0
    }

    fn lane_cards(&self, pod: u8) -> Vec<u16> {
        let address = self.address_of(&sandbox(pod, 0)).unwrap();
        self.core.ipam().lanes()[&address].iter().map(|lane| lane.slot().card.0).collect()
    }

    #[track_caller]
    fn assert_only_event(&self, pod: u8, words: &str) {
        let [event] = &self.pod_events[..] else { panic!("{:?}", self.pod_events) };
        assert!(
            event.pod == sandbox(pod, 0).pod && event.is_warning && event.message.contains(words),
            "{event:?}"
        );
    }
}

#[test]
fn each_pod_gets_an_address_under_its_gpu_even_if_no_efa_shows_where_the_cards_are() {
    for efa_cards in [0..8, 0..0] {
        let mut node = Node::with_gpus(efa_cards, PoolConfig::default());
        for (pod, gpu) in [(0, 3), (1, 0), (2, 2), (3, 1)] {
            node.kubelet.give_gpu(pod, gpu);
            assert_eq!(node.place(&sandbox(pod, 0)) / 2, gpu);
        }
        assert_eq!(node.pod_events, []);
    }
}

#[test]
fn a_gpu_is_recognised_by_each_name_that_plugins_and_drivers_give_it() {
    let mut node = node();
    let address = node.core.topology.devices.accelerators[2].pci.address.clone();
    node.send(Event::GpuIdentities([(address, GpuIdentity { uuid: "GPU-6d0a".into(), minor: 7 })].into()));
    let names = [
        ("nvidia.com/gpu", "GPU-6d0a"),
        ("nvidia.com/gpu.shared", "GPU-6d0a::3"),
        ("gpu.nvidia.com", "gpu-7"),
        ("gpu.nvidia.com", "gpu-7-mig-19-0-1"),
        ("other.example", "pci-0000-20-1f-0"),
    ];
    for (pod, (resource, id)) in (0..).zip(names) {
        node.kubelet.give(pod, resource, id);
        assert_eq!(node.place(&sandbox(pod, 0)) / 2, 2, "{id}");
    }
}

#[test]
fn an_accelerator_that_is_not_recognised_is_placed_by_its_efa_or_its_numa_node() {
    let mut node = node();
    node.kubelet.give(0, "aws.amazon.com/neuron", "5");
    node.kubelet.give_efa(0, 7);
    assert_eq!(node.place(&sandbox(0, 0)) / 2, 3);

    node.kubelet.give(1, "nvidia.com/mig-1g.5gb", "MIG-1");
    node.kubelet.allocations.get_mut("default/pod1").unwrap()[0].numa_node = Some(NumaNode(1));
    assert_eq!(node.place(&sandbox(1, 0)) / 2, 2);
    assert_eq!(node.pod_events, []);
}

#[test]
fn pods_that_share_a_root_get_different_cards_and_keep_off_each_others_efas() {
    let mut node = node();
    node.kubelet.give_gpu(0, 1);
    node.kubelet.give_gpu(1, 1);
    node.kubelet.give_efa(1, 2);
    assert_eq!([node.place(&striped(0)), node.place(&striped(1))], [3, 2]);
    assert_eq!([node.lane_cards(0), node.lane_cards(1)], [vec![3], vec![2, 3]]);
}

#[test]
fn other_pods_and_their_lanes_keep_off_the_cards_of_gpu_pods_while_those_run() {
    let mut node = node();
    assert_eq!(node.place(&striped(9)), 0);
    assert_eq!(node.lane_cards(9).len(), 8);
    for gpu in [0, 2] {
        node.kubelet.give_gpu(gpu as u8, gpu);
        node.place(&sandbox(gpu as u8, 0));
    }
    assert_eq!(node.lane_cards(9), [2, 3, 6, 7]);
    for pod in 10..50 {
        assert!([2, 3].contains(&node.place(&sandbox(pod, 0))));
    }
    assert_eq!(node.pod_events, []);

    node.del(&sandbox(2, 0));
    node.kubelet.allocations.remove("default/pod2");
    node.wait(6);
    assert_eq!(node.lane_cards(9), [2, 3, 4, 5, 6, 7]);
}

#[test]
fn a_pod_whose_root_has_no_usable_card_starts_on_its_numa_node_or_anywhere_with_an_event() {
    for (reserved, cards) in [(&[4, 5][..], 6..8), (&[4, 5, 6, 7], 0..4)] {
        let mut node = reserving(reserved);
        node.kubelet.give_gpu(0, 2);
        assert!(cards.contains(&node.place(&sandbox(0, 0))));
        node.assert_only_event(0, "its devices are beside cards 4-5: the pod cannot have an address on cards 4-5, because it is reserved");
    }
}

#[test]
fn a_pod_without_devices_starts_with_an_event_when_every_card_is_busy() {
    let mut node = node();
    (0..4).for_each(|gpu| node.kubelet.give_gpu(0, gpu));
    (0..7).for_each(|card| node.kubelet.give_efa(0, card));
    assert_eq!(node.place(&striped(1)), 7);
    assert_eq!(node.lane_cards(1), [7]);
    node.assert_only_event(1, "a pod with accelerators uses");
}

#[test]
fn a_pods_own_selection_limits_its_address_and_its_lanes_even_after_a_lost_checkpoint() {
    let mut node = node();
    node.kubelet.give_gpu(0, 0);
    let lane_cards = CardSelector { cards: None, numa_node: Some(1) };
    assert!(node.place(&VethOwner { lane_cards, ..striped(0) }) >= 4);
    assert_eq!(node.lane_cards(0), [4, 5, 6, 7]);
    node.restart_without_checkpoint();
    node.wait(10);
    assert_eq!(node.lane_cards(0), [4, 5, 6, 7]);
    assert_eq!(node.pod_events, []);
}

#[test]
fn an_add_waits_less_than_a_second_for_a_kubelet_that_fails_or_is_slow() {
    let refusal = Problem::new("kubelet refuses", "");
    for (failure, latency, words) in
        [(Some(refusal), 2, "kubelet refuses"), (None, 3000, "too slow"), (None, 900, "too slow")]
    {
        let mut node = node();
        node.kubelet.give_gpu(0, 3);
        (node.kubelet.failure, node.kubelet.latency) = (failure, Duration::from_millis(latency));
        let began = node.now;
        node.add(&sandbox(0, 0)).unwrap();
        assert!(node.now.since(began) < Duration::from_millis(900));
        node.assert_only_event(0, words);
        for _ in 0..20 {
            let status = node.core.status(Default::default(), Vec::new());
            assert!(status.ready && status.problems[0].cause.contains(words), "{:?}", status.problems);
            node.wait(1);
        }

        (node.kubelet.failure, node.kubelet.latency) = (None, Duration::from_millis(2));
        node.wait(10);
        assert_eq!(node.core.problems(), []);
    }
}

#[test]
fn a_new_pod_is_not_placed_by_the_devices_of_an_earlier_pod_of_its_name() {
    let mut node = node();
    node.kubelet.give_gpu(0, 1);
    node.place(&sandbox(0, 0));
    node.del(&sandbox(0, 0));
    node.kubelet.allocations.clear();
    node.kubelet.give_gpu(0, 3);
    assert_eq!(node.place(&sandbox(0, 1)) / 2, 3);
}

#[test]
fn one_refusal_from_kubelet_does_not_misplace_a_pod() {
    let mut node = node();
    node.kubelet.give_gpu(0, 3);
    node.kubelet.failure = Some(Problem::new("too many requests", ""));
    node.begin_add(&sandbox(0, 0));
    node.wait_for(Duration::from_millis(100));
    node.kubelet.failure = None;
    node.wait(1);
    let address = node.address_of(&sandbox(0, 0)).unwrap();
    assert_eq!(node.core.ipam().card_of(&node.core.ipam().leases()[&address]).unwrap().0 / 2, 3);
}

#[test]
fn a_pod_whose_claims_kubelet_does_not_list_gets_an_event() {
    let mut node = node();
    let pod = Pod { name: "default/pod0".into(), has_claims: true, ..Pod::default() };
    node.send(Event::Cluster(ClusterEvent::Applied(Object::Pod(Pod { node: NODE.into(), ..pod }))));
    node.place(&sandbox(0, 0));
    node.assert_only_event(0, "KubeletPodResourcesDynamicResources");
}

#[test]
fn the_warm_addresses_are_where_pods_without_devices_go() {
    let targets = Targets { warm_ips: 6, ..Targets::default() };
    let mut node = Node::with_gpus(0..8, PoolConfig { targets, ..PoolConfig::default() });
    node.kubelet.give_gpu(0, 0);
    node.place(&sandbox(0, 0));
    node.wait(300);
    let calls = node.ec2_calls.len();
    node.wait(200);
    assert!(node.ec2_calls[calls..].iter().all(|call| !call.action().mutates()));

    let began = node.now;
    assert!((1..=6).all(|pod| node.place(&sandbox(pod, 0)) == 2));
    assert!(node.now.since(began) < Duration::from_millis(500), "{:?}", node.now.since(began));
}

#[test]
fn an_add_does_not_wait_longer_if_kubelets_timeout_ends_during_a_pass() {
    for milliseconds in 1..=10 {
        let mut node = node();
        node.kubelet.latency = Duration::from_secs(3);
        node.operation_time = Duration::from_millis(milliseconds);
        node.begin_add(&sandbox(0, 0));
        node.wait(1);
        assert!(node.address_of(&sandbox(0, 0)).is_some(), "with operations of {milliseconds} ms");
    }
}
