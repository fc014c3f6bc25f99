//! How soon each fault of an EFA or an ENI is reported, and to which pods.

use eniac_model::PoolConfig;
use eniac_model::fault::{Fault, FaultCondition};
use eniac_model::hardware::{DeviceCounters, Devices, EfaDriver};

use super::model::{Node, sandbox};
use crate::Event;

/// The time within which a fault must show and clear, less the daemon's 2 s between samples and 2 s between writes.
const DEADLINE_SECONDS: u64 = 11;

/// A node whose pod 0 has GPU 2, the EFA of card 4 and an address on that card. Pod 1 has the same on card 6.
struct Scene {
    node: Node,
    healthy: Devices,
    errors: u64,
}

impl Scene {
    fn new() -> Self {
        let mut node = Node::with_gpus(0..8, PoolConfig::default());
        for (pod, gpu) in [(0, 2), (1, 3)] {
            node.kubelet.give_gpu(pod, gpu);
            node.kubelet.give_efa(pod, 2 * gpu);
            node.add(&sandbox(pod, 0)).unwrap();
        }
        let mut scene = Self { healthy: node.core.topology.devices.clone(), node, errors: 0 };
        scene.run(None, 40);
        scene
    }

    /// Runs the node while card 4 has a fault, or while it has none.
    fn run(&mut self, fault: Option<Fault>, seconds: u64) {
        let address = self.node.address_of(&sandbox(0, 0)).unwrap();
        let eni = self.node.core.ipam().leases()[&address].eni.clone().unwrap();
        let mut devices = self.healthy.clone();
        match fault {
            Some(Fault::EfaDriverMissing) => {
                (devices.efas, devices.efa_driver) = (Default::default(), EfaDriver::Missing)
            }
            Some(Fault::EfaDeviceMissing) => {
                devices.efas.retain(|_, efa| efa.name != "efa4");
                devices.efa_driver =
                    EfaDriver::Loaded(devices.efas.values().map(|efa| efa.pci.address.clone()).collect());
            }
            Some(Fault::EfaPortDown) => {
                devices.efas.values_mut().for_each(|efa| efa.is_port_down = efa.name == "efa4")
            }
            _ => {}
        }
        self.node.host.enis_without_carrier =
            (fault == Some(Fault::EniDown)).then(|| eni.clone()).into_iter().collect();
        self.node.send(Event::Devices(devices));
        for _ in 0..seconds {
            self.errors += 5000;
            let counter = |counted, name: &str| {
                [(name.into(), if fault == Some(counted) { self.errors } else { 0 })].into()
            };
            let link = self.node.core.host.links[&eni].name.clone();
            self.node.send(Event::DeviceCounters(DeviceCounters {
                efas: [("efa4".into(), counter(Fault::EfaErrors, "unresponsive_remote_events"))].into(),
                unresponsive_efas: (fault == Some(Fault::EfaUnresponsive))
                    .then(|| "efa4".into())
                    .into_iter()
                    .collect(),
                enas: [(link, counter(Fault::AllowanceExceeded, "pps_allowance_exceeded"))].into(),
            }));
            self.node.wait(1);
        }
    }

    fn reported(&self) -> Vec<(FaultCondition, Fault, Option<u16>)> {
        let findings = self
            .node
            .conditions
            .iter()
            .flat_map(|(condition, findings)| findings.iter().map(move |finding| (condition, finding)));
        findings
            .map(|(condition, finding)| (*condition, finding.fault, finding.card.map(|card| card.0)))
            .collect()
    }

    fn take_events(&mut self) -> Vec<(String, &'static str)> {
        self.node.pod_events.drain(..).map(|event| (event.pod, event.reason)).collect()
    }
}

#[test]
fn each_fault_reaches_its_condition_and_its_pods_once_and_clears_in_time() {
    for fault in Fault::ALL {
        let mut scene = Scene::new();
        assert_eq!((scene.node.conditions.len(), scene.reported()), (3, vec![]));
        let (card, pods) = if fault == Fault::EfaDriverMissing { (None, 0..2) } else { (Some(4), 0..1) };
        let events = |reason| pods.clone().map(|pod| (sandbox(pod, 0).pod, reason)).collect::<Vec<_>>();

        scene.run(Some(fault), DEADLINE_SECONDS);
        assert_eq!(scene.reported(), [(fault.condition(), fault, card)]);
        assert_eq!(scene.take_events(), events(fault.reason()));
        scene.run(Some(fault), 120);
        assert!(scene.take_events().is_empty() && scene.node.core.is_ready(), "{fault:?}");

        if fault.condition() == FaultCondition::NetworkDegraded {
            scene.run(None, 55);
            assert_eq!(scene.reported().len(), 1, "a scrape every 30 s could miss {fault:?}");
        }
        scene.run(None, DEADLINE_SECONDS);
        assert_eq!(scene.reported(), []);
        assert_eq!(scene.take_events(), events("NetworkFaultEnded"));
    }
}

#[test]
fn a_restarted_agent_does_not_clear_a_condition_before_it_could_find_the_fault_again() {
    let mut scene = Scene::new();
    scene.run(Some(Fault::EniDown), DEADLINE_SECONDS);
    scene.node.restart();
    for _ in 0..60 {
        scene.node.wait(1);
        assert_ne!(scene.node.conditions.get(&FaultCondition::EniUnavailable), Some(&Vec::new()));
    }
    assert_eq!(scene.reported().len(), 1);
}

#[test]
fn an_efa_in_a_pods_network_namespace_is_not_missing() {
    let mut scene = Scene::new();
    scene.healthy.efas.retain(|_, efa| efa.name != "efa4");
    scene.node.kubelet.allocations.clear();
    scene.run(None, 60);
    assert_eq!(scene.reported(), []);

    scene.run(Some(Fault::EfaDeviceMissing), DEADLINE_SECONDS);
    assert_eq!(scene.reported(), [(FaultCondition::EfaUnavailable, Fault::EfaDeviceMissing, Some(4))]);
}
