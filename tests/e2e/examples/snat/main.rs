//! Counts the connections and queries that fail under eniac's SNAT and under netfilter's, for
//! `cargo xtask bench snat`. Needs root, takes the seconds that each load runs, and prints one line of JSON. With
//! the second argument `one-pod`, it runs only the last load.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

#[path = "../shared/load.rs"]
mod load;
#[path = "../shared/mod.rs"]
mod shared;

use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_e2e::kube_proxy::Mode;
use eniac_e2e::snat::{PortMode, Translator};
use eniac_e2e::{Plan, eventually};
use load::{Kind, Outcome};
use shared::{interrupt, step};

const PODS: usize = 8;
const PER_SECOND: u32 = 4000;
/// The rate of the last load, which one pod sends under eniac alone.
const ONE_POD_PER_SECOND: u32 = 10_000;
/// Each load's name, its kind of flow, and whether the agent is killed before the load starts.
const LOADS: [(&str, Kind, bool); 4] = [
    ("tcp", Kind::Tcp, false),
    ("dns", Kind::Dns, false),
    ("tcp_agent_killed", Kind::Tcp, true),
    ("dns_agent_killed", Kind::Dns, true),
];

fn main() {
    let seconds: u64 =
        std::env::args().nth(1).and_then(|word| word.parse().ok()).expect("this takes a number of seconds");
    interrupt::defer();
    let mut figures = shared::machine();
    if std::env::args().nth(2).as_deref() != Some("one-pod") {
        compare_with_netfilter(seconds, &mut figures);
    }
    let one_pod = step("one_pod", || measure_one_pod(Duration::from_secs(seconds)));
    figures["one_pod_rate"] = (one_pod.attempts as f64 / seconds as f64).into();
    figures["one_pod_failures"] = one_pod.failures.into();
    figures["seconds_each"] = seconds.into();
    println!("{figures}");
}

fn compare_with_netfilter(seconds: u64, figures: &mut serde_json::Value) {
    let mut extra_failures = 0;
    let mut lowest_rate = f64::INFINITY;
    for (name, kind, is_agent_killed) in LOADS {
        // The two labs run at the same time, so that whatever else the machine does affects both.
        let [eniac, netfilter] = step(name, || {
            std::thread::scope(|scope| {
                let run = |translator| {
                    scope.spawn(move || {
                        measure(translator, kind, is_agent_killed, Duration::from_secs(seconds))
                    })
                };
                let runs = [Translator::Eniac, Translator::Netfilter].map(run);
                runs.map(|run| run.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })
        });
        for (translator, outcome) in [("eniac", &eniac), ("netfilter", &netfilter)] {
            figures[format!("{name}_{translator}_attempts")] = outcome.attempts.into();
            figures[format!("{name}_{translator}_failures")] = outcome.failures.into();
            lowest_rate = lowest_rate.min(outcome.attempts as f64 / seconds as f64);
        }
        extra_failures += eniac.failures.saturating_sub(netfilter.failures);
    }
    figures["lowest_rate"] = lowest_rate.into();
    figures["extra_failures"] = extra_failures.into();
}

fn measure(translator: Translator, kind: Kind, is_agent_killed: bool, length: Duration) -> Outcome {
    let lab = translator.lab::<Ipv4Addr>(Plan::new("m5-routed-client"), PortMode::Prng);
    // A namespace cannot raise conntrack's size. With TIME_WAIT at 120 s it would overflow on both nodes, and hide
    // what the translators do. eniac's own records keep their default timeouts.
    lab.node().run("sysctl net.netfilter.nf_conntrack_tcp_timeout_time_wait=30");
    let pods = lab.add_pods(0..PODS);
    let internet = lab.host("internet");
    lab.await_veth_programs();
    pods.iter().for_each(|pod| assert_eq!(pod.seen_by(&internet), lab.node().address()));
    if is_agent_killed {
        lab.kill_agent();
    }
    let outcome = internet.enter(|| load::run(kind, &pods, internet.address(), PER_SECOND, length));
    lab.assert_vpc_dropped_nothing();
    outcome
}

/// The node has its default settings and kube-proxy's rules, and all connections must take the direct path.
fn measure_one_pod(length: Duration) -> Outcome {
    let lab = Plan::new("m5-routed-client").up();
    let rules = Mode::Iptables.rules(false, &[], true);
    lab.node().run(&format!("{} <<END\n{rules}END", Mode::Iptables.loader(false)));
    let pods = lab.add_pods(0..1);
    let internet = lab.host("internet");
    let opened = || lab.status()["direct_path"]["opened"].as_u64().unwrap();
    eventually("the pod's flows are direct", || {
        assert_eq!(pods[0].seen_by(&internet), lab.node().address());
        opened() > 0
    });
    let outcome =
        internet.enter(|| load::run(Kind::Tcp, &pods, internet.address(), ONE_POD_PER_SECOND, length));
    assert!(
        opened() >= u64::from(outcome.attempts - outcome.failures),
        "only {} flows were direct",
        opened()
    );
    lab.assert_vpc_dropped_nothing();
    outcome
}
