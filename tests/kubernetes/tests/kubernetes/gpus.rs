//! Placement by the devices that a real kubelet allocates, and the faults that reach the API server and the alerts.
//! `cargo xtask bench gpu` measures the rates and the delays.

use std::fs;
use std::process::Command;

use eniac_e2e::Connection;
use eniac_kubernetes::gpu_node::{Allocator, FAULTS, Victim};
use eniac_kubernetes::{Cluster, NODES, Pod, checkout, eventually, stdout_of};
use serde_json::{Value, json};

#[test]
fn eight_pods_land_beside_their_gpus_from_a_device_plugin_and_from_a_dra_driver() {
    let cluster = Cluster::with_gpus();
    for (prefix, allocator) in [("plugin", Allocator::DevicePlugin), ("dra", Allocator::Dra)] {
        cluster.kubectl(&["delete", "pods", "--all"]);
        for pod in cluster.start_gpu_pods(prefix, allocator) {
            assert!(cluster.is_beside_its_gpu(&pod, allocator), "{}", pod.name);
            let source = *Connection::open(&pod, &cluster.host("store")).seen.ip();
            assert_eq!(cluster.card_of(source), cluster.card_of(pod.address));
        }
    }
    assert_eq!(cluster.pod_events("SuboptimalPlacement"), [Value::Null; 0]);

    // Every card is busy now.
    cluster.start_pods([Pod::manifest("web", NODES[0])]);
    eventually("the pod has an Event", || {
        cluster.kubectl(&["describe", "pod", "web"]).contains("SuboptimalPlacement")
    });
}

/// Asserts that the shipped rules fire exactly these alerts for a scrape of the p5.
#[track_caller]
fn assert_alerts(scrape: &str, alerts: &[&str]) {
    let series =
        scrape.lines().filter(|line| line.starts_with("eniac_")).filter_map(|line| line.rsplit_once(' '));
    let expected =
        alerts.iter().map(|alert| json!({ "labels": format!("{{alertname=\"{alert}\"}}"), "value": 1 }));
    let firing = r#"count by (alertname) (ALERTS{alertstate="firing"})"#;
    let test = json!({
        "input_series": Value::from_iter(series.map(|(series, value)| json!({ "series": series, "values": value }))),
        "interval": "1m",
        "promql_expr_test": [{ "expr": firing, "eval_time": "0m", "exp_samples": Value::from_iter(expected) }],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        json!({ "rule_files": [checkout("deploy/chart/monitoring/alerts.yaml")], "tests": [test] })
            .to_string(),
    )
    .unwrap();
    stdout_of(
        Command::new(checkout("target/tools/promtool/promtool")).args(["test", "rules"]).arg(file.path()),
    );
}

#[test]
fn each_fault_sets_a_condition_an_event_and_an_alert_and_all_clear() {
    let cluster = Cluster::with_gpus();
    let victim = cluster.start_fault_victim();
    let uid = cluster.get(&["pod", Victim::NAME])["metadata"]["uid"].take();
    for (ended, fault) in (1..).zip(&FAULTS) {
        cluster.set_fault(fault, &victim, true);
        let mut scrape = String::new();
        eventually(&format!("{} is reported", fault.label), || {
            scrape = cluster.scrape();
            cluster.true_conditions() == [(fault.condition.into(), fault.reason.into())]
                && scrape.lines().any(|line| line.starts_with("eniac_card_faults{") && line.ends_with(" 1"))
        });
        cluster.set_fault(fault, &victim, false);
        assert_alerts(&scrape, &[fault.alert]);
        assert_eq!(cluster.get(&["node", NODES[0]])["spec"]["taints"], Value::Null);

        eventually(&format!("{} clears", fault.label), || {
            cluster.true_conditions().is_empty() && cluster.pod_events("NetworkFaultEnded").len() == ended
        });
        let [event] = &cluster.pod_events(fault.reason)[..] else {
            panic!("{} has no Event, or several", fault.label)
        };
        assert_eq!([&event["involvedObject"]["uid"], &event["type"]], [&uid, &json!("Warning")]);
        eventually("the metric clears", || {
            scrape = cluster.scrape();
            scrape
                .lines()
                .filter(|line| line.starts_with("eniac_card_faults{"))
                .all(|line| line.ends_with(" 0"))
        });
        assert_alerts(&scrape, &[]);
    }
}
