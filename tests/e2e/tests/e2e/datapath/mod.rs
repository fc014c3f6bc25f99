//! Tests how the eBPF programs route and translate packets, and defines the testbed that most tests use.

mod checksums;
mod fragments;
mod icmp;
mod inbound;
mod ports;
mod routing;
pub mod services;
mod translation;
mod udev;

use eniac_e2e::{Host, Lab, Plan, Pod};

/// A lab with one pod on a secondary ENI, and the hosts that the pod talks to: `peer` in the VPC, `client` outside
/// the VPC with a route to pod addresses, and `internet`, which only the node's address can reach.
pub struct Testbed {
    pub pod: Pod,
    pub node: Host,
    pub peer: Host,
    pub client: Host,
    pub internet: Host,
    pub lab: Lab,
}

impl Testbed {
    pub fn plan() -> Plan {
        Plan::new("m5-routed-client")
    }

    pub fn new() -> Self {
        Self::from(Self::plan())
    }

    pub fn from(plan: Plan) -> Self {
        let lab = plan.up();
        let [peer, client, internet] = ["peer", "client", "internet"].map(|name| lab.host(name));
        let pod = lab.add_app("web", &[]);
        let node = lab.node();
        let by_clsact = node.run("ls /sys/fs/bpf/eniac/current/links").is_empty();
        if by_clsact {
            lab.await_veth_programs();
        }
        Self { pod, node, peer, client, internet, lab }
    }

    /// Asserts that the VPC sees the pod's address, and that the internet sees the node's.
    #[track_caller]
    pub fn assert_pod_works(&self) {
        assert_eq!(self.pod.seen_by(&self.peer), self.pod.address);
        assert_eq!(self.pod.seen_by(&self.internet), self.node.address());
    }
}
