//! Packets through the programs.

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

/// One pod on a secondary ENI, and those it talks to.
pub struct Rig {
    pub pod: Pod,
    pub node: Host,
    pub peer: Host,
    pub client: Host,
    pub internet: Host,
    pub lab: Lab,
}

impl Rig {
    pub fn plan() -> Plan {
        Plan::new("m5-routed-client")
    }

    pub fn new() -> Self {
        Self::from(Self::plan())
    }

    pub fn from(plan: Plan) -> Self {
        let lab = plan.up();
        let [peer, client, internet] = ["peer", "client", "internet"].map(|name| lab.host(name));
        let pod = lab.add_pod("web");
        let node = lab.node();
        let by_clsact = node.run("ls /sys/fs/bpf/eniac/current/links").is_empty();
        if by_clsact {
            lab.await_settled_veths();
        }
        Self { pod, node, peer, client, internet, lab }
    }

    /// The two things that every pod relies on.
    #[track_caller]
    pub fn assert_pod_works(&self) {
        assert_eq!(self.pod.seen_by(&self.peer), self.pod.address);
        assert_eq!(self.pod.seen_by(&self.internet), self.node.address());
    }
}
