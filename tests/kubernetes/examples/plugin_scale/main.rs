//! Times `kubectl eniac status` against a real API server with 1,000 further nodes, for
//! `cargo xtask bench visibility`. Needs root, and prints one line of JSON.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

mod kubelet;

use std::time::Instant;

use eniac_kubernetes::{Api, Cluster, NODES, eventually};
use serde_json::json;

use crate::kubelet::Behaviour;

const SIMULATED_NODES: usize = 1000;
const RUNS: usize = 5;

fn behaviour(number: usize) -> Behaviour {
    match number % 40 {
        0 => Behaviour::CommandHangs,
        20 => Behaviour::KubeletHangs,
        _ => Behaviour::Answers,
    }
}

fn main() {
    eprintln!("    Starting the cluster");
    let cluster = Cluster::with_eniac("iptables", &[]);
    let peer = cluster.host("peer");
    // Each simulated agent gives the status of the real p5.
    let status = cluster.node().run("eniac status --json");
    let status_bytes = status.len();
    kubelet::start(&peer, status);

    eprintln!("    Adding {SIMULATED_NODES} nodes");
    let (api, address) = (Api::start(&cluster), peer.address());
    api.for_each(0..SIMULATED_NODES, |number| {
        let labels = json!({ "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64" });
        let node = json!({
            "metadata": { "name": format!("simulated{number}"), "labels": labels },
            "status": {
                "addresses": [{ "type": "InternalIP", "address": address }],
                "daemonEndpoints": { "kubeletEndpoint": { "Port": behaviour(number).port() } },
                "capacity": { "cpu": "8", "memory": "8Gi", "pods": "10" },
            },
        });
        api.create("/api/v1/nodes", &node);
    });
    eventually("the DaemonSet has a pod on every node", || {
        std::thread::sleep(std::time::Duration::from_secs(5));
        let pods = cluster.kubectl(&[
            "get",
            "pods",
            "-n=kube-system",
            "--field-selector=spec.nodeName!=",
            "-o=name",
        ]);
        pods.lines().count() >= SIMULATED_NODES + NODES.len()
    });

    let seconds = [(); RUNS].map(|()| time_status(&cluster));
    let figures = json!({
        "status_seconds": seconds.into_iter().reduce(f64::max),
        "status_fastest_seconds": seconds.into_iter().reduce(f64::min),
        "status_nodes": SIMULATED_NODES + NODES.len(),
        "status_bytes_per_node": status_bytes,
    });
    println!("{figures}");
}

/// Also checks that exactly the hanging nodes have no answer, and that they come first.
fn time_status(cluster: &Cluster) -> f64 {
    let start = Instant::now();
    let output = cluster.plugin_command("status").output().unwrap();
    let seconds = start.elapsed().as_secs_f64();
    let text = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<_> = text.lines().skip(1).take_while(|line| !line.is_empty()).collect();
    assert_eq!(rows.len(), SIMULATED_NODES + NODES.len());
    for (position, row) in rows.iter().enumerate() {
        let cells: Vec<_> = row.split_whitespace().collect();
        let number = cells[0].strip_prefix("simulated").map(|number| number.parse().unwrap());
        let hangs = number.is_some_and(|number| behaviour(number) != Behaviour::Answers);
        let state = if hangs { "no-answer" } else { "ready" };
        assert!(cells[1] == state && hangs == (position < SIMULATED_NODES / 20), "{row}");
    }
    seconds
}
