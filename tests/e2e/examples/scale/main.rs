//! Sets a node of 2,500 pods beside one of 250, for `cargo xtask bench scale`. Needs root, and prints one line of
//! JSON. The two take turns, so that a busy moment costs both the same.
#![expect(clippy::unwrap_used, reason = "like the rig, it reports failure by panicking")]

mod node;
mod repairs;
#[path = "../shared/mod.rs"]
#[expect(dead_code, reason = "it needs no socket of its own making")]
mod shared;

use std::thread;
use std::time::{Duration, Instant};

use eniac_e2e::runtime::{median_ms, sandboxes};
use eniac_e2e::{Connection, Pod, own_descriptors, stopwatch};
use serde_json::{Value, json};

use self::node::Node;
use self::shared::{interrupt, step};

const PODS: [usize; 2] = [250, 2500];
const ADDS: usize = 101;
const STARTS: usize = 10_000;
/// The starts after which the agent's buffers have their sizes.
const WARM_UP: usize = 1000;
/// The numbers of the pods that only pass through.
const PASSING: usize = 1_000_000;

fn main() {
    interrupt::defer();
    let mut figures = shared::machine();
    let nodes = PODS
        .map(|count| step(&format!("Starting {count} pods"), || Node::with_pods(count, 2 * ADDS, "auto")));
    step("Opening flows", || nodes.iter().for_each(Node::open_flows));
    figures["pods"] = json!(nodes.each_ref().map(Node::pod_count));
    figures["flows"] = json!(nodes.each_ref().map(Node::flow_count));
    let mut compare = |key: &str, unit: &str, [small, large]: [f64; 2]| {
        figures[format!("{key}_{unit}")] = json!([small, large].map(|it| (it * 100.0).round() / 100.0));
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
    // The cache takes a connection once it is a second old.
    thread::sleep(Duration::from_secs(2));
    let sample = |connection: &mut Connection| {
        let time = stopwatch::cpu_time(|| (0..EXCHANGES).for_each(|_| connection.exchange()));
        (time / EXCHANGES).as_secs_f64() * 1e6
    };
    stopwatch::on_one_cpu(|| medians((0..1001).map(|_| connections.each_mut().map(sample))))
}

#[derive(Clone, Copy, PartialEq)]
enum Deletions {
    Afterwards,
    AfterEach,
}

fn adds(nodes: &[Node; 2], deletions: Deletions) -> [f64; 2] {
    let agents = nodes.each_ref().map(Node::agent);
    let measure = || {
        // Starting a process with thousands of them would add the same time to both sides.
        own_descriptors(3);
        let (sandboxes, mut adds) = (sandboxes(PASSING..PASSING + 2 * ADDS), [Vec::new(), Vec::new()]);
        let turns =
            || sandboxes.iter().zip([0, 1].into_iter().cycle()).inspect(|turn| node::join(agents[turn.1]));
        for (sandbox, side) in turns() {
            let add = nodes[side].plugin.add(sandbox);
            add.outcome.as_ref().unwrap();
            adds[side].push(add);
            if deletions == Deletions::AfterEach {
                nodes[side].plugin.del(sandbox);
            }
            // So that the node has done with this pod before the other's turn.
            thread::sleep(Duration::from_millis(50));
        }
        if deletions == Deletions::Afterwards {
            turns().for_each(|(sandbox, side)| nodes[side].plugin.del(sandbox));
        }
        adds.map(|adds| median_ms(&adds))
    };
    thread::scope(|scope| scope.spawn(measure).join()).unwrap()
}

/// From the start of the process until it can serve a pod.
fn restarts(nodes: &[Node; 2]) -> [f64; 2] {
    let restart = |node: &Node| {
        node.lab.kill_agent();
        let start = Instant::now();
        node.lab.start_agent(&[]);
        let time = start.elapsed();
        node.await_settled();
        time.as_secs_f64()
    };
    medians((0..3).map(|_| nodes.each_ref().map(restart)))
}

fn churn(figures: &mut Value) {
    let node = Node::with_pods(PODS[0], 1000, "auto");
    let [before, after] = [0..WARM_UP, WARM_UP..WARM_UP + STARTS].map(|numbers| {
        node.in_parallel(numbers, |number| {
            let sandbox = &sandboxes(PASSING + number..PASSING + number + 1)[0];
            node.plugin.add(sandbox).outcome.unwrap();
            node.plugin.del(sandbox);
        });
        node.await_settled();
        // The least of several looks, since each of the agent's periodic jobs opens a socket or two.
        let look = |_| {
            thread::sleep(Duration::from_millis(300));
            node.descriptors()
        };
        ((0..10).map(look).min().unwrap(), node.rss_mib())
    });
    figures["churn_descriptors"] = json!([before.0, after.0]);
    figures["churn_rss_mib"] = json!([before.1, after.1].map(|it| (it * 10.0).round() / 10.0));
    figures["churn_new_descriptors"] = json!(after.0 as i64 - before.0 as i64);
    figures["churn_rss_ratio"] = json!(after.1 / before.1);
}
