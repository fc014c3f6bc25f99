//! The flow cache. A netfilter counter, not the agent's own report, shows whether a packet took the stack path.

mod batches;
mod closing;
mod conntrack;
pub mod crafted;
mod differential;
mod fidelity;
mod hot_flows;
mod invalidation;
mod neighbours;
mod paths;
mod switches;

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::ops::Deref;
use std::thread::sleep;
use std::time::Duration;

use eniac_e2e::{Connection, Host, Plan, Pod, UdpFlow, eventually, quiet_period, receive};

use crate::datapath::Testbed;
use crate::datapath::services::{self, CLUSTER_IP};

/// This is longer than a cache entry's lifetime, so the next packet takes the stack path.
const PAST_CACHE_EXPIRY: Duration = Duration::from_millis(1100);

/// A testbed with two pods that the cache serves, and kube-proxy's rules. [`CLUSTER_IP`] leads to the backend's port
/// 8080.
pub struct CacheTestbed {
    pub backend: Pod,
    testbed: Testbed,
}

impl Deref for CacheTestbed {
    type Target = Testbed;

    fn deref(&self) -> &Testbed {
        &self.testbed
    }
}

impl CacheTestbed {
    pub fn new() -> Self {
        Self::from(Testbed::plan())
    }

    pub fn from(plan: Plan) -> Self {
        Self::under(plan, services::iptables_rules)
    }

    /// `rules` returns the script that installs kube-proxy's rules, given the backend and the internet host.
    pub fn under(plan: Plan, rules: fn(&Pod, &Host) -> String) -> Self {
        let testbed = Testbed::from(plan);
        let backend = testbed.lab.add_app("backend", &["--port", "8000:8080", "--port", "8000:8080/udp"]);
        testbed.node.run(&rules(&backend, &testbed.internet));
        testbed.node.run(
            "nft 'table inet tally { chain through { type filter hook forward priority -10; counter; }; }'",
        );
        let cached = Self { backend, testbed };
        cached.await_caching("web", "on");
        cached.await_caching("backend", "on");
        cached
    }

    pub fn service(&self) -> SocketAddrV4 {
        CLUSTER_IP.parse().unwrap()
    }

    /// Opens a connection from the pod, through the Service, to the backend.
    #[track_caller]
    pub fn call_service(&self, from_port: u16, listener: &TcpListener) -> Connection {
        Connection::through(&self.pod, from_port, self.service(), listener)
    }

    /// Waits until the status shows `state`, such as `on` or `opted-out`, as the pod's `flow_cache`.
    #[track_caller]
    pub fn await_caching(&self, pod: &str, state: &str) {
        eventually(&format!("the cache is {state} for {pod}"), || {
            let status = self.lab.status();
            let name = format!("default/{pod}");
            status["pods"]
                .as_array()
                .unwrap()
                .iter()
                .any(|it| it["name"] == *name && it["flow_cache"] == state)
        });
    }

    /// How many packets the node's stack has forwarded.
    pub fn forwarded(&self) -> u64 {
        number_after("counter packets ", &self.node.run("nft list chain inet tally through"))
    }

    /// Calls `exchange` 40 times, and returns how many packets took the stack path. An uncached flow with one packet
    /// each way gives 80. A cached flow gives a few, since its entries expire each second.
    pub fn misses_of(&self, exchange: &mut impl FnMut()) -> u64 {
        let before = self.forwarded();
        for _ in 0..40 {
            exchange();
        }
        self.forwarded() - before
    }

    /// Keeps a flow going until it is cached, and leaves it with an entry that has not expired.
    #[track_caller]
    pub fn await_cached(&self, mut exchange: impl FnMut()) {
        eventually("the flow is cached", || self.misses_of(&mut exchange) <= 8);
        exchange();
    }

    /// Keeps a flow going for longer than any flow takes to be cached. `exchange` sends at least one packet each way.
    #[track_caller]
    pub fn assert_never_cached(&self, mut exchange: impl FnMut()) {
        for _ in 0..8 {
            exchange();
            sleep(Duration::from_millis(450));
        }
        assert!(self.misses_of(&mut exchange) >= 80, "the flow is cached");
    }

    /// How many packets the agent reports as not cached for `reason`.
    pub fn not_cached(&self, reason: &str) -> u64 {
        self.lab.status()["flow_cache"]["not_cached"][reason].as_u64().unwrap()
    }

    /// Conntrack's state and remaining seconds for the connection that was opened from this port.
    pub fn tracked(&self, from_port: u16) -> Option<(String, u64)> {
        let listed = self.node.run(&format!("conntrack -L -p tcp --sport {from_port}"));
        let words: Vec<_> = listed.split_whitespace().collect();
        Some((words.get(3)?.to_string(), words[2].parse().unwrap()))
    }

    /// Asserts that neither kube-proxy's rule against INVALID packets nor the VPC has dropped anything.
    #[track_caller]
    pub fn assert_nothing_dropped(&self) {
        let rule = self.node.run("nft list ruleset | grep -i 'invalid.*drop'");
        assert_eq!(number_after("counter packets ", &rule), 0, "{rule}");
        self.lab.assert_vpc_dropped_nothing();
    }
}

fn octets_in(json: &serde_json::Value) -> Ipv4Addr {
    serde_json::from_value::<[u8; 4]>(json.clone()).unwrap().into()
}

fn number_after(label: &str, text: &str) -> u64 {
    text.split_once(label).unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

/// How many of 20 datagrams arrive.
fn arrivals(send: impl Fn() -> std::io::Result<usize>, receiver: &UdpSocket) -> usize {
    // An ICMP error about one datagram makes the next send fail.
    for _ in 0..20 {
        let _ = send();
    }
    std::iter::from_fn(|| receive(receiver, quiet_period())).count()
}

fn requests_arriving(flow: &UdpFlow) -> usize {
    arrivals(|| flow.client.send(b"ping"), &flow.server)
}

fn answers_arriving(flow: &UdpFlow) -> usize {
    arrivals(|| flow.server.send_to(b"pong", flow.seen), &flow.client)
}
