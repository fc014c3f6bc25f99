//! Compares a node of 2,500 pods with one of 250, for `cargo xtask bench scale`. Needs root, and prints one line of
//! JSON. The nodes alternate, so that a busy machine slows both equally.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

mod node;
mod repairs;
#[path = "../shared/mod.rs"]
#[expect(dead_code, reason = "this benchmark does not use `tcp_socket`")]
mod shared;

use std::thread;
use std::time::{Duration, Instant};

use eniac_e2e::runtime::{median_ms, sandboxes};
use eniac_e2e::{Connection, Pod, stopwatch, unshare_descriptors};
use serde_json::{Value, json};

use self::node::Node;
use self::shared::{interrupt, step};

/// The numbers of pods on the small node and on the large node. Every pair in this file has that order.
const PODS: [usize; 2] = [250, 2500];
/// The number of ADDs that are timed on each node.
const ADDS: usize = 101;
/// The number of pods that [`churn`] starts and deletes after its warm-up.
const STARTS: usize = 10_000;
/// The number of pod starts after which the agent's buffers have stopped growing.
const WARM_UP: usize = 1000;
/// Short-lived pods are numbered from here, so that their names differ from those of the other pods.
const FIRST_SHORT_LIVED: usize = 1_000_000;

fn main() {
    interrupt::defer();
    let mut figures = shared::machine();
    let nodes = PODS
        .map(|count| step(&format!("Starting {count} pods"), || Node::with_pods(count, 2 * ADDS, "auto")));
    step("Opening flows", || nodes.iter().for_each(Node::open_flows));
    figures["pods"] = json!(nodes.each_ref().map(Node::pod_count));
    figures["flows"] = json!(nodes.each_ref().map(Node::flow_count));
    let mut compare = |key: &str, unit: &str, [small, large]: [f64; 2]| {
        figures[format!("{key}_{unit}")] = json!([small, large].map(|value| (value * 100.0).round() / 100.0));
        figures[format!("{key}_ratio")] = json!(large / small);
        eprintln!("      {small:.2} and {large:.2} {unit}");
    };
    compare("cached_packet", "us", step("Timing cached packets", || packets(&nodes, |node| &node.cached)));
    compare("stack_packet", "us", step("Timing the stack path", || packets(&nodes, |node| &node.uncached)));
    compare("add", "ms", step("Timing ADDs", || adds(&nodes, Deletions::Afterwards)));
    compare("churning_add", "ms", step("Timing ADDs amid DELs", || adds(&nodes, Deletions::AfterEach)));
    compare("rss", "mib", nodes.each_ref().map(Node::rss_mib));
    compare("maps", "mib", nodes.each_ref().map(|node| node.lab.maps_mib()));
    compare("restart", "seconds", step("Timing restarts", || restarts(&nodes)));
    let repairs =
        step("Timing repairs", || repairs::slowest(&nodes[1], &Node::with_pods(PODS[0], 2, "clsact")));
    figures["repair_seconds"] = json!(repairs.values().copied().fold(0.0, f64::max));
    figures["repair_seconds_by_part"] = json!(repairs);
    step("Taking the labs down", || drop(nodes));
    step(&format!("Starting and deleting {STARTS} pods"), || churn(&mut figures));
    println!("{figures}");
}

fn medians(rounds: impl Iterator<Item = [f64; 2]>) -> [f64; 2] {
    let rounds: Vec<_> = rounds.collect();
    [0, 1].map(|side| {
        let mut samples: Vec<_> = rounds.iter().map(|round| round[side]).collect();
        samples.sort_by(f64::total_cmp);
        samples[samples.len() / 2]
    })
}

/// The CPU time of a translated request and its reply.
fn packets(nodes: &[Node; 2], pod: impl Fn(&Node) -> &Pod) -> [f64; 2] {
    const EXCHANGES: u32 = 100;
    let mut connections =
        nodes.each_ref().map(|node| Connection::open(pod(node), &node.lab.host("internet")));
    // A connection is cached once it is a second old.
    thread::sleep(Duration::from_secs(2));
    let sample = |connection: &mut Connection| {
        let time = stopwatch::cpu_time(|| (0..EXCHANGES).for_each(|_| connection.exchange()));
        (time / EXCHANGES).as_secs_f64() * 1e6
    };
    stopwatch::on_one_cpu(|| medians((0..1001).map(|_| connections.each_mut().map(sample))))
}

/// When the timed pods are deleted: after all ADDs, or each after its own ADD.
#[derive(Clone, Copy, PartialEq)]
enum Deletions {
    Afterwards,
    AfterEach,
}

/// The median time of an ADD on each node, in milliseconds.
fn adds(nodes: &[Node; 2], deletions: Deletions) -> [f64; 2] {
    let agents = nodes.each_ref().map(Node::agent);
    let measure = || {
        // Starting a process with thousands of open descriptors would add the same time to both sides.
        unshare_descriptors(3);
        let sandboxes = sandboxes(FIRST_SHORT_LIVED..FIRST_SHORT_LIVED + 2 * ADDS);
        let mut adds = [Vec::new(), Vec::new()];
        let alternating = || {
            sandboxes
                .iter()
                .zip([0, 1].into_iter().cycle())
                .inspect(|pair| eniac_e2e::runtime::join_namespaces(agents[pair.1]))
        };
        for (sandbox, side) in alternating() {
            let add = nodes[side].plugin.add(sandbox);
            add.outcome.as_ref().unwrap();
            adds[side].push(add);
            if deletions == Deletions::AfterEach {
                nodes[side].plugin.del(sandbox);
            }
            // The pause lets the node finish with this pod before the other node is measured.
            thread::sleep(Duration::from_millis(50));
        }
        if deletions == Deletions::Afterwards {
            alternating().for_each(|(sandbox, side)| nodes[side].plugin.del(sandbox));
        }
        adds.map(|adds| median_ms(&adds))
    };
    thread::scope(|scope| scope.spawn(measure).join()).unwrap()
}

/// The time from the start of the agent's process until it can serve a pod.
fn restarts(nodes: &[Node; 2]) -> [f64; 2] {
    let restart = |node: &Node| {
        node.lab.kill_agent();
        let start = Instant::now();
        node.lab.start_agent(&[]);
        let time = start.elapsed();
        node.await_veth_programs();
        time.as_secs_f64()
    };
    medians((0..3).map(|_| nodes.each_ref().map(restart)))
}

/// Starts and deletes many pods, and records the agent's file descriptors and memory before and afterwards.
fn churn(figures: &mut Value) {
    let node = Node::with_pods(PODS[0], 1000, "auto");
    let [before, after] = [0..WARM_UP, WARM_UP..WARM_UP + STARTS].map(|numbers| {
        node.in_parallel(numbers, |number| {
            let sandbox = &sandboxes(FIRST_SHORT_LIVED + number..FIRST_SHORT_LIVED + number + 1)[0];
            node.plugin.add(sandbox).outcome.unwrap();
            node.plugin.del(sandbox);
        });
        node.await_veth_programs();
        // Take the minimum of several samples, because each of the agent's periodic jobs opens a socket or two.
        let sample = |_| {
            thread::sleep(Duration::from_millis(300));
            node.descriptors()
        };
        ((0..10).map(sample).min().unwrap(), node.rss_mib())
    });
    figures["churn_descriptors"] = json!([before.0, after.0]);
    figures["churn_rss_mib"] = json!([before.1, after.1].map(|value| (value * 10.0).round() / 10.0));
    figures["churn_new_descriptors"] = json!(after.0 as i64 - before.0 as i64);
    figures["churn_rss_ratio"] = json!(after.1 / before.1);
}
