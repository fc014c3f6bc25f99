//! What eniac reads of a real PCI tree and of kubelet's socket, and where it then puts pods and their flows.

use eniac_e2e::{Connection, Lab, Plan, Pod, assert_mentions, eventually};
use serde_json::{Value, json};

use super::striping::{by_card, connections};
use super::{p4d, p5};
use crate::datapath::Testbed;

fn placing(plan: Plan) -> Lab {
    plan.env("ENIAC_PLACEMENT=gpu").env("ENIAC_STRIPE_CIDRS=203.0.113.0/24").up()
}

fn striped(lab: &Lab, name: &str, devices: &[&str]) -> Pod {
    lab.try_add_pod(name, &[devices, &["--annotation=eniac.io/stripe=true"]].concat()).unwrap()
}

fn cards_beside(lab: &Lab, gpu: usize) -> Vec<u64> {
    serde_json::from_value(lab.state()["gpus"]["node1"][gpu]["cards"].take()).unwrap()
}

#[test]
fn the_roots_of_a_p4d_are_in_the_status_the_map_and_the_metrics() {
    let lab = placing(p4d());
    let pod = lab.try_add_pod("trainer", &["--gpus=5", "--efas=2"]).unwrap();
    let link = lab.eni_of(pod.address).json["link"].clone();
    let uuid = |gpu: usize| lab.state()["gpus"]["node1"][gpu]["uuid"].clone();
    let device = |kind, address, name: Value, card: Value, pods: &[&str]| json!({ "kind": kind, "address": address, "name": name, "card": card, "pods": pods });
    let devices = [
        device("ena", "0000:90:01.0", link, 2.into(), &[]),
        device("efa", "0000:90:1b.0", "rdmap144s27".into(), 2.into(), &["default/trainer"]),
        device("gpu", "0000:90:1c.0", uuid(4), Value::Null, &[]),
        device("gpu", "0000:90:1d.0", uuid(5), Value::Null, &["default/trainer"]),
    ];
    let status = lab.status();
    assert_eq!(
        status["pcie_roots"][2],
        json!({ "name": "pci0000:90", "numa_node": 1, "cards": [2], "devices": devices })
    );
    assert_eq!(status["cards"][2]["pcie_root"], "pci0000:90");
    let in_map = lab.map("cards").into_iter().find(|card| card["key"] == 2).unwrap();
    assert_eq!(
        json!([in_map["value"]["pcie_root"], in_map["value"]["accelerators"]]),
        json!(["pci0000:90", 2])
    );
    assert_mentions(
        &lab.node().run("eniac status | tr -s ' '"),
        &["pci0000:90 1 2 2 gpu, 1 efa, 1 ena default/trainer"],
    );
    assert_mentions(
        &lab.scrape(),
        &[
            r#"eniac_pci_device_info{address="0000:90:1b.0",kind="efa",name="rdmap144s27",card="2",pcie_root="pci0000:90",numa_node="1"} 1"#,
            r#"eniac_card_pcie_root_info{card="2",pcie_root="pci0000:90"} 1"#,
        ],
    );
}

#[test]
fn pods_and_their_flows_stay_beside_their_gpus_and_other_pods_keep_away() {
    let lab = placing(p5());
    let far = lab.host("client");
    let mut busy = Vec::new();
    for gpu in [6, 1, 3, 0] {
        let pod = striped(&lab, &format!("gpu{gpu}"), &[&format!("--gpus={gpu}")]);
        let card = lab.card_of(pod.address);
        assert!(cards_beside(&lab, gpu).contains(&card), "GPU {gpu} got card {card}");
        assert_eq!(by_card(&lab, &connections(4, &pod, &far)), [(card, 4)]);
        busy.extend(cards_beside(&lab, gpu));
    }
    let loader = striped(&lab, "loader", &[]);
    assert!(!busy.contains(&lab.card_of(loader.address)));
    let assert_keeps_away = || {
        let used = by_card(&lab, &connections(8, &loader, &far));
        assert!(used.len() == 4 && used.iter().all(|(card, _)| !busy.contains(card)), "{used:?}");
    };
    assert_keeps_away();
    lab.restart_agent(&[]);
    eventually("the loader has its lanes", || {
        lab.status()["pods"].as_array().unwrap().iter().any(|pod| pod["lanes"][3].is_string())
    });
    assert_keeps_away();
    lab.assert_vpc_dropped_nothing();
}

#[test]
fn a_pod_starts_when_kubelets_socket_is_absent_slow_or_refusing_and_the_status_says_so() {
    let lab = placing(p4d());
    for (fault, words) in
        [("absent", "cannot be reached at"), ("slow", "too slow"), ("refuse", "rejected by rate limit")]
    {
        lab.fault(&format!("pod-resources={fault}"));
        let pod = lab.try_add_pod(fault, &["--gpus=7"]).unwrap();
        Connection::open(&pod, &lab.host("peer")).exchange();
        assert_mentions(&lab.await_problem(words).0, &["kubelet's PodResources API"]);
        lab.fault("pod-resources=ok");
        eventually("the problem ends", || lab.status()["problems"] == json!([]));
    }
}

#[test]
fn neuron_devices_are_in_the_topology_and_their_pod_is_placed_beside_its_efa() {
    let interfaces = r#"[{ cards = "0", device = 0 }, { cards = "1-7", device = 0, type = "efa-only" }]"#;
    let lab = placing(Testbed::plan().set(
        "node",
        0,
        &format!("type = \"trn1.32xlarge\"\ninterfaces = {interfaces}"),
    ));
    assert_eq!(lab.scrape().matches(r#"kind="neuron""#).count(), 16);
    let pod = lab.try_add_pod("trainer", &["--gpus=15", "--efas=7"]).unwrap();
    assert!(cards_beside(&lab, 15).contains(&lab.card_of(pod.address)));
}

#[test]
fn on_a_gb200_a_pod_gets_a_card_with_ip_beside_its_gpu_and_keeps_off_the_nic_of_another_pods_efa() {
    let interfaces =
        r#"[{ cards = "0", device = 0 }, { cards = "1,3,5,7,9,11,13,15", device = 0, type = "efa-only" }]"#;
    let lab = placing(Testbed::plan().set(
        "node",
        0,
        &format!("type = \"p6e-gb200.36xlarge\"\ninterfaces = {interfaces}"),
    ));
    let card_of_pod = |name, devices: &[&str]| lab.card_of(lab.try_add_pod(name, devices).unwrap().address);
    assert_eq!(card_of_pod("web", &[]), 0);
    assert_eq!(card_of_pod("first", &["--gpus=2", "--efas=11"]), 10);
    assert_eq!(card_of_pod("second", &["--gpus=2"]), 10);
    assert_eq!(lab.status()["problems"], json!([]));
}
