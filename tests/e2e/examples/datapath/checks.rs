//! Checks that each contender (a setup under comparison) is set up as its name says, and that each case (a kind of
//! destination) takes the intended path.

use std::time::Instant;

use eniac_e2e::eventually;
use eniac_e2e::stopwatch;

use crate::contender::Contender;
use crate::flow::Workload;
use crate::name::Name;
use crate::namespace::Namespace;
use crate::{far, interrupt, kube_proxy, policy};

/// The fraction of a long-lived flow's packets that must be cache hits, and of short flows' packets that must take the
/// direct path.
const MIN_HIT_SHARE: f64 = 0.97;

pub fn await_cache(contender: &Contender) {
    let Some(lab) = contender.agent() else { return };
    lab.await_ready();
    if matches!(contender.name, Name::Policy(_)) {
        policy::assert_is_enforced(contender, lab);
    }
    let name = contender.name;
    let Some(pods) = name.kind_and_pods().1.filter(|_| name.bypasses_stack()) else { return };
    let service_ports = kube_proxy::service_ports(name).len();
    eventually(&format!("{name} has admitted all pods and read all Services"), || {
        interrupt::check();
        let status = lab.status();
        status["pods"].as_array().unwrap().iter().filter(|pod| pod["flow_cache"] == "on").count() == pods
            && status["direct_path"]["service_ports"] == service_ports
    });
}

/// Asserts that every link on the path has the same MTU, qdisc and offloads.
pub fn assert_links_alike(contenders: &[Contender]) {
    let mut first = None;
    for Contender { name, pod, far, node } in contenders {
        let mut links = vec![(&pod.namespace, "eth0"), (far, far::SECONDARY)];
        if let Some(node) = node {
            links.push((far, far::PRIMARY));
            links.extend(node.links.iter().map(|link| (&node.namespace, link.as_str())));
        }
        for (namespace, link) in links {
            let json = namespace.link(link);
            let offloads = namespace.run(&format!("ethtool --show-features {link}"));
            let traits =
                format!("{} {} {}", json["mtu"], json["qdisc"], offloads.split_once('\n').unwrap().1);
            assert_eq!(*first.get_or_insert(traits.clone()), traits, "{link} of {name} is unlike the others");
        }
    }
}

/// Runs `send`, which sends at least `packets` packets. Asserts that they reach the namespace `far` only by its link
/// `port`, or do not reach it if `port` is `None`.
pub fn assert_leaves_by(what: &str, far: &Namespace, port: Option<&str>, packets: u64, send: impl FnOnce()) {
    let received = || {
        let links = far.links();
        [far::PRIMARY, far::SECONDARY].map(|port| {
            let link = links.iter().find(|link| link["ifname"] == port);
            link.map_or(0, |link| link["stats64"]["rx"]["packets"].as_u64().unwrap())
        })
    };
    let before = received();
    send();
    for ((name, before), after) in [far::PRIMARY, far::SECONDARY].into_iter().zip(before).zip(received()) {
        // ARP and other flows' delayed ACKs may use either port.
        let count = after - before;
        let is_right = if port == Some(name) { count >= packets } else { count < packets / 2 };
        assert!(is_right, "{what} should leave by {port:?}, but {name} carried {count} packets");
    }
}

/// Asserts that the thread's CPU time covers at least 90% of the time that `work` takes. Some kernels charge softirq
/// time to no thread, and RPS moves softirqs to another CPU. Either would leave the node's work out of the measurement.
pub fn assert_clock_sees_all(what: &str, mut work: impl FnMut()) {
    // Even on a busy machine, one of many short tries is undisturbed.
    let sees_all = (0..100).any(|_| {
        let start = Instant::now();
        stopwatch::cpu_time(&mut work) >= start.elapsed().mul_f64(0.9)
    });
    assert!(
        sees_all,
        "the thread's CPU time misses part of {what}; is CONFIG_IRQ_TIME_ACCOUNTING or RPS on?"
    );
}

/// The flow cache's hits, the direct path's packets and the measured pod's packets so far.
pub struct Tally<'a> {
    contender: &'a Contender,
    hits: u64,
    direct: u64,
    packets: u64,
}

impl<'a> Tally<'a> {
    pub fn of(contender: &'a Contender) -> Option<Self> {
        let status = contender.agent()?.status();
        let hits = status["flow_cache"]["hits"].as_u64().unwrap();
        let direct = status["direct_path"]["packets"].as_u64().unwrap();
        Some(Self { contender, hits, direct, packets: contender.pod.namespace.ip_packets() })
    }

    /// Asserts that nearly all packets since this snapshot have skipped the network stack, or that none ever has if the
    /// cache is off.
    pub fn assert_hits(&self, workload: Workload) {
        let name = self.contender.name;
        let now = Self::of(self.contender).unwrap();
        let skipped = if workload.is_long_lived() { now.hits - self.hits } else { now.direct - self.direct };
        let packets = now.packets - self.packets;
        if name.bypasses_stack() {
            assert!(
                skipped as f64 >= MIN_HIT_SHARE * packets as f64,
                "only {skipped} of {name}'s {packets} packets of {workload} skipped the network stack"
            );
        } else {
            assert_eq!((now.hits, now.direct), (0, 0), "{name} skipped the network stack with the cache off");
        }
    }
}
