//! Measures one agent against a real API server that has 50,000 pods and 5,000 network policies, for
//! `cargo xtask bench policy`. Needs root, and prints one line of JSON.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

mod objects;

use std::ops::Range;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use eniac_e2e::runtime::{self, Plugin, median_ms, sandboxes};
use eniac_e2e::{Family, Host, receive};
use eniac_kubernetes::{Api, Cluster, HostAgent, PORT, eventually};
use serde_json::json;

use crate::objects::{NAMESPACES, NODE, NODES};

const REMOTE_PODS: usize = 50_000;
const POLICIES: usize = 5000;
/// The number of ADDs that are timed, without policies and again with them.
const ADDS: usize = 51;
const LABEL_CHANGES: usize = 40;

fn step<T>(what: &str, work: impl FnOnce() -> T) -> T {
    eprintln!("    {what}");
    work()
}

fn main() {
    let cluster = step("Starting the cluster", || Cluster::bare("iptables"));
    let api = Api::start(&cluster);
    let peer = cluster.host("peer");
    step(&format!("Creating {REMOTE_PODS} pods"), || {
        api.for_each(0..NODES, |number| api.create("/api/v1/nodes", &objects::node(number)));
        api.for_each(0..NAMESPACES, |number| objects::create_namespace(&api, number));
        api.for_each(0..REMOTE_PODS, |number| {
            objects::create_remote_pod(&api, number, objects::address(number))
        });
        objects::create_remote_pod(&api, REMOTE_PODS, peer.address());
    });

    let settings = [
        &format!("MY_NODE_NAME={NODE}"),
        "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG=false",
        "MINIMUM_IP_TARGET=110",
    ];
    let start_agent = || HostAgent::start(&cluster, &settings);
    let status = || {
        serde_json::from_str::<serde_json::Value>(&cluster.node().run("eniac status --json || echo null"))
            .unwrap()
    };
    let agent = start_agent();
    eventually("the pool is warm", || status()["addresses"]["free"].as_u64() >= Some(2 * ADDS as u64 + 1));
    api.create("/api/v1/namespaces/default/pods", &objects::local_pod("server", 0));
    let server = cluster.add_pod("server");
    let without = step("Timing ADDs without policies", || time_adds(&cluster, &api, &agent, 0..ADDS));
    let rss_without = agent.memory_mib("VmRSS");
    assert_eq!(status()["network_policy"]["watches_all_pods"], false);

    step(&format!("Creating {POLICIES} policies"), || {
        api.for_each(0..POLICIES, |number| objects::create_policy(&api, number))
    });
    let probe = Probe::new(&peer, &server);
    eventually("every pod has its policy", || {
        let policy = &status()["network_policy"];
        policy["policies"] == POLICIES && policy["pods"] == ADDS + 1 && !probe.arrives()
    });
    let with = step("Timing ADDs with policies", || time_adds(&cluster, &api, &agent, ADDS..2 * ADDS));
    let mut changes = step("Timing label changes", || time_label_changes(&api, &probe));
    changes.sort_by(f64::total_cmp);
    let entries = status()["network_policy"]["entries"].clone();
    let peak = agent.memory_mib("VmHWM");

    drop(agent);
    let started = Instant::now();
    let agent = step("Restarting the agent", start_agent);
    eventually("the new agent has every pod's policy", || {
        status()["network_policy"]["entries"].as_u64() > Some(0)
    });
    let figures = json!({
        "pods": REMOTE_PODS, "policies": POLICIES, "rule_entries": entries,
        "label_change_seconds": changes.last(), "label_change_median_seconds": changes[changes.len() / 2],
        "rss_mib": peak.max(agent.memory_mib("VmHWM")), "rss_without_policies_mib": rss_without,
        "add_ms": with, "add_without_policies_ms": without, "add_vs_none": with / without,
        "restart_seconds": started.elapsed().as_secs_f64(),
    });
    println!("{figures}");
}

/// Returns the median time of an ADD, in milliseconds. Each Pod is bound shortly before, as kubelet needs it to be.
fn time_adds(cluster: &Cluster, api: &Api, agent: &HostAgent, numbers: Range<usize>) -> f64 {
    let conflist = cluster.path("cni_configs").join("05-eniac.conflist");
    let plugin = Plugin::installed(&conflist);
    let add = |sandbox: &runtime::Sandbox| {
        api.create(
            "/api/v1/namespaces/default/pods",
            &objects::local_pod(&format!("pod{}", sandbox.number), sandbox.number),
        );
        sleep(Duration::from_millis(300));
        let on_node = || {
            runtime::join_namespaces(agent.id().into());
            plugin.add(sandbox)
        };
        let add = thread::scope(|scope| scope.spawn(on_node).join()).unwrap();
        add.outcome.as_ref().unwrap();
        add
    };
    // The sandboxes stay until the benchmark ends.
    median_ms(&sandboxes(numbers).leak().iter().map(add).collect::<Vec<_>>())
}

/// Sends datagrams from the host that stands for a remote pod to a local pod.
struct Probe {
    client: Host,
    server: std::net::UdpSocket,
    address: std::net::SocketAddrV4,
}

impl Probe {
    fn new(client: &Host, server: &Host) -> Self {
        Self { client: client.clone(), server: server.udp(PORT), address: server.address().at(PORT) }
    }

    fn arrives(&self) -> bool {
        self.client.udp(4000).send_to(b"ping", self.address).unwrap();
        receive(&self.server, Duration::from_millis(10)).is_some()
    }
}

/// Returns the seconds from each request to change a remote pod's label until its datagrams are treated accordingly.
fn time_label_changes(api: &Api, probe: &Probe) -> Vec<f64> {
    let change = |number: usize| {
        let is_allowed = number.is_multiple_of(2);
        sleep(Duration::from_millis(500));
        let start = Instant::now();
        objects::set_access(api, REMOTE_PODS, is_allowed);
        // Three probes in a row rule out a datagram that was only late.
        while !(0..3).all(|_| probe.arrives() == is_allowed) {
            assert!(start.elapsed() < Duration::from_secs(120), "the change has no effect");
        }
        start.elapsed().as_secs_f64()
    };
    (0..LABEL_CHANGES).map(change).collect()
}
