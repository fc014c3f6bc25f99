//! A node that is filled with pods and flows, and the resources that its agent then uses.

use std::fs;
use std::net::UdpSocket;
use std::ops::Range;
use std::thread;

use eniac_e2e::runtime::{Plugin, Sandbox, folder_on_disk, join_namespaces, sandboxes};
use eniac_e2e::{Lab, Plan, Pod, UdpFlow, eventually};
use tempfile::TempDir;

use crate::shared::interrupt;

/// The number of pods that send traffic. Each takes an entry in the kernel's neighbour table, whose default size of
/// 1,024 all namespaces share.
const ACTIVE_PODS: usize = 100;
const FLOWS_PER_POD: usize = 80;
const THREADS: usize = 8;

pub struct Node {
    pub lab: Lab,
    pub plugin: Plugin,
    /// A pod that uses the flow cache.
    pub cached: Pod,
    pub uncached: Pod,
    pods: Vec<Sandbox>,
    _state: TempDir,
}

impl Node {
    /// Starts a node with `count` pods and `spares` free addresses. `attach` is the value of `ENIAC_ATTACH`.
    pub fn with_pods(count: usize, spares: usize, attach: &str) -> Self {
        let (state, _) = folder_on_disk();
        let lab = (Plan::new("m5-metal-prefixes").set("node", 0, "max_pods = 4000"))
            .add("host", "name = 'internet'\naddress = '198.51.100.10'")
            .env(&format!("ENIAC_STATE_DIR={}", state.path().display()))
            .env(&format!("MINIMUM_IP_TARGET={}", count + spares))
            .env(&format!("ENIAC_ATTACH={attach}"))
            .env("IP_COOLDOWN_PERIOD=1")
            .env("ENIAC_NAT_ENTRIES=262144")
            .env("ENIAC_NAT_UDP_TIMEOUT=3600")
            .up();
        lab.node().run(
            "iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP
             sysctl net.netfilter.nf_conntrack_udp_timeout=3600 net.netfilter.nf_conntrack_udp_timeout_stream=3600",
        );
        let cached = lab.add_pod("cached");
        let uncached = lab.try_add_pod("uncached", &["--annotation", "eniac.io/flow-cache=false"]).unwrap();
        let plugin = Plugin::installed(&lab.path("cni_configs").join("05-eniac.conflist"));
        let node = Self { lab, plugin, cached, uncached, pods: sandboxes(2..count), _state: state };
        node.in_parallel(0..node.pods.len(), |index| {
            drop(node.plugin.add(&node.pods[index]).outcome.unwrap())
        });
        node.await_veth_programs();
        node
    }

    pub fn await_veth_programs(&self) {
        eniac_e2e::within(20 * eniac_e2e::wait_timeout(), "every veth has the programs", || {
            interrupt::check();
            thread::sleep(std::time::Duration::from_secs(1));
            self.lab.veth_programs_are_attached()
        });
    }

    /// Opens [`FLOWS_PER_POD`] translated flows for each pod of the node. TCP connections would need a descriptor each,
    /// so the flows are UDP *streams*: answered flows that stay in use, and so get the longer idle timeout.
    pub fn open_flows(&self) {
        let internet = self.lab.host("internet");
        let count = self.pod_count() * FLOWS_PER_POD;
        let servers: Vec<_> = (5000..5010).map(|port| (internet.udp(port), internet.at(port))).collect();
        let talk = || {
            for pod in &self.pods[..ACTIVE_PODS] {
                interrupt::check();
                pod.join();
                let open = |(port, (server, address)): (u16, &(UdpSocket, _))| {
                    UdpFlow::through(UdpSocket::bind(("0.0.0.0", port)).unwrap(), *address, server)
                };
                (10000..)
                    .zip(servers.iter().cycle())
                    .take(count / ACTIVE_PODS)
                    .for_each(|flow| drop(open(flow)));
            }
        };
        // A flow becomes a stream when it is used again after two seconds.
        for pause in [0, 3] {
            thread::sleep(std::time::Duration::from_secs(pause));
            thread::scope(|scope| scope.spawn(talk).join()).unwrap();
        }
        eventually("the agent has counted the flows", || self.flow_count() >= count as u64);
    }

    pub fn pod_count(&self) -> usize {
        self.lab.status()["pods"].as_array().unwrap().len()
    }

    pub fn flow_count(&self) -> u64 {
        self.lab.status()["nat"]["pod_flows"].as_u64().unwrap()
    }

    /// Does `work` for each number, on several threads in the node's namespaces.
    pub fn in_parallel(&self, numbers: Range<usize>, work: impl Fn(usize) + Sync) {
        let agent = self.agent();
        thread::scope(|scope| {
            for first in 0..THREADS {
                let numbers = numbers.clone().skip(first).step_by(THREADS);
                let work = &work;
                scope.spawn(move || {
                    join_namespaces(agent);
                    for number in numbers {
                        interrupt::check();
                        work(number);
                    }
                });
            }
        });
    }

    /// The agent's process ID.
    pub fn agent(&self) -> u64 {
        self.lab.state()["agents"]["node1"].as_u64().unwrap()
    }

    pub fn rss_mib(&self) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.agent())).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.agent())).unwrap().count()
    }
}
