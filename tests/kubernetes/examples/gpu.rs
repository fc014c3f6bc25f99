//! Measures the placement `gpu` and the reports of faults on a real cluster, for `cargo xtask bench gpu`. Needs root, and
//! prints one line of JSON.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

#[path = "../../e2e/examples/shared/mod.rs"]
mod shared;
#[expect(dead_code, reason = "the benchmark of the cards uses the rest")]
#[path = "../../e2e/examples/cards/transfer.rs"]
mod transfer;

use std::time::Instant;

use eniac_e2e::{Host, Plan};
use eniac_kubernetes::gpu_node::{Allocator, FAULTS};
use eniac_kubernetes::{Cluster, NODES, Pod, eventually};
use serde_json::{Value, json};

use crate::shared::{interrupt, step};
use crate::transfer::Direction::Download;
use crate::transfer::MEASURED;

const GROUP_MBPS: f64 = 200.0;
const CONNECTIONS_PER_POD: usize = 8;

fn main() {
    interrupt::defer();
    let mut figures = shared::machine();
    let cluster = step("Starting the cluster", Cluster::with_gpus);
    cluster.fault(&format!("group-mbps={GROUP_MBPS}"));
    for (name, allocator) in [("plugin", Allocator::DevicePlugin), ("dra", Allocator::Dra)] {
        step(&format!("Pods with GPUs from {allocator:?}"), || {
            measure_placement(&cluster, name, allocator, &mut figures)
        });
    }
    step("Faults", || measure_faults(&cluster, &mut figures));
    drop(cluster);
    step("ADDs without kubelet", || measure_add_delay(&mut figures));
    println!("{figures}");
}

/// Returns the Mbit/s of each pod with a GPU, while those pods and `others` download at once.
fn download(cluster: &Cluster, with_gpus: &[Pod], others: &[Pod]) -> Vec<f64> {
    let pods: Vec<&Host> = with_gpus.iter().chain(others).map(|pod| &**pod).collect();
    let by_source = transfer::run(cluster, &pods, CONNECTIONS_PER_POD, Download, MEASURED).0;
    // A striped pod with one lane has the address of its own ENI.
    with_gpus
        .iter()
        .map(|pod| by_source.get(&cluster.eni_of(pod.address).addresses[0]).copied().unwrap_or(0.0))
        .collect()
}

fn measure_placement(cluster: &Cluster, name: &str, allocator: Allocator, figures: &mut Value) {
    let pods = cluster.start_gpu_pods(name, allocator);
    figures[format!("{name}_beside_gpu")] =
        pods.iter().filter(|pod| cluster.is_beside_its_gpu(pod, allocator)).count().into();
    let total: f64 = download(cluster, &pods, &[]).iter().sum();
    figures[format!("{name}_vs_group")] = (total / GROUP_MBPS).into();

    let (running, stopped) = pods.split_at(4);
    for pod in stopped {
        cluster.kubectl(&["delete", "pod", &pod.name]);
    }
    let alone = download(cluster, running, &[]);
    let mut loader = Pod::manifest(&format!("{name}-striped"), NODES[0]);
    loader["metadata"]["annotations"] = json!({ "eniac.io/stripe": "true" });
    let others = cluster.start_pods([Pod::manifest(&format!("{name}-plain"), NODES[0]), loader]);
    let disturbed = download(cluster, running, &others);
    let losses = alone.iter().zip(disturbed).map(|(alone, disturbed)| 1.0 - disturbed / alone);
    figures[format!("{name}_slowdown")] = losses.fold(f64::MIN, f64::max).into();
    cluster.kubectl(&["delete", "pods", "--all"]);
}

fn seconds_until(what: &str, condition: impl FnMut() -> bool) -> f64 {
    let start = Instant::now();
    eventually(what, condition);
    start.elapsed().as_secs_f64()
}

fn measure_faults(cluster: &Cluster, figures: &mut Value) {
    let victim = cluster.start_fault_victim();
    let has_alert = || {
        cluster.scrape().lines().any(|line| line.starts_with("eniac_card_faults{") && line.ends_with(" 1"))
    };
    let (mut to_report, mut to_clear) = (0.0, 0.0);
    for (ended, fault) in (1..).zip(&FAULTS) {
        cluster.set_fault(fault, &victim, true);
        let reported = seconds_until("the fault is reported", || {
            has_alert()
                && !cluster.true_conditions().is_empty()
                && !cluster.pod_events(fault.reason).is_empty()
        });
        cluster.set_fault(fault, &victim, false);
        let cleared = seconds_until("the fault clears", || {
            !has_alert()
                && cluster.true_conditions().is_empty()
                && cluster.pod_events("NetworkFaultEnded").len() == ended
        });
        figures[fault.label] = format!("{reported:.1} s, {cleared:.1} s").into();
        (to_report, to_clear) = (reported.max(to_report), cleared.max(to_clear));
    }
    figures["report_seconds"] = to_report.into();
    figures["clear_seconds"] = to_clear.into();
}

/// A real kubelet cannot be made slow, so this uses the simulated one.
fn measure_add_delay(figures: &mut Value) {
    let lab = Plan::new("p5-card0-full").env("ENIAC_PLACEMENT=gpu").env("MINIMUM_IP_TARGET=40").up();
    eventually("the pool is warm", || lab.status()["addresses"]["free"].as_u64() >= Some(40));
    let mut longest = 0.0;
    for state in ["ok", "absent", "slow", "refuse"] {
        lab.fault(&format!("pod-resources={state}"));
        let time_add = |gpu| {
            let start = Instant::now();
            lab.try_add_pod(&format!("{state}{gpu}"), &[&format!("--gpus={gpu}")]).unwrap();
            start.elapsed().as_secs_f64()
        };
        let seconds = (0..8).map(time_add).fold(0.0, f64::max);
        figures[format!("add_seconds_{state}")] = seconds.into();
        longest = seconds.max(longest);
    }
    figures["add_seconds"] = longest.into();
}
