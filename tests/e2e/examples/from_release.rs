//! Upgrades a node that runs an earlier release, under traffic, for `cargo xtask release-check`. Needs root, and
//! takes a folder with that release's `eniac` and `eniac-cni` and with today's `eniac-sim`.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use eniac_e2e::snat::{DEFAULT_SYSCTLS, conntrack_sysctls};
use eniac_e2e::{
    Connection, Lab, Plan, UdpFlow, eventually, exchange_round, receive, repeat_during, wait_timeout,
};

const SERVICE: &str = "172.20.0.10";
/// The traffic runs for this time, which is longer than any flow takes to be cached.
const WARM_UP: Duration = Duration::from_secs(5);
const MAX_NEW_CONNECTIONS: usize = 4000;

fn main() {
    let release = PathBuf::from(std::env::args_os().nth(1).expect("this takes the release's folder"));
    for attach in ["auto", "clsact"] {
        let plan =
            Plan::new("m5-routed-client").env("ENABLE_V6_EGRESS=true").env(&format!("ENIAC_ATTACH={attach}"));
        let count = upgrade(&plan.up_without_agent(), &release);
        println!("With ENIAC_ATTACH={attach}, all {count} connections outlasted the upgrade.");
    }
}

/// Starts the agent in the folder `release`, opens connections, and replaces that agent with the current build. Returns
/// how many TCP connections there were.
fn upgrade(lab: &Lab, release: &Path) -> usize {
    // The simulator runs the programs in its own folder.
    assert!(
        Command::new(release.join("eniac-sim"))
            .args(["agent", "start", &lab.name])
            .status()
            .unwrap()
            .success()
    );
    let [pod, backend] = ["web", "backend"].map(|name| lab.add_pod(name));
    let [node, peer, client, internet] = ["node1", "peer", "client", "internet"].map(|name| lab.host(name));
    node.run(&format!(
        "for iptables in iptables ip6tables; do $iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP; done
         iptables -t nat -A PREROUTING -d {SERVICE} -j DNAT --to {}",
        backend.address
    ));
    // The earlier release's flow cache raises some conntrack sysctls. The upgrade must restore their defaults.
    eventually("the release has relaxed conntrack", || conntrack_sysctls(&node) != DEFAULT_SYSCTLS);
    sleep(Duration::from_secs(2));

    let service = backend.listen(8080);
    let open_on_every_path = || {
        let paths =
            [(&*pod, &internet), (&pod, &peer), (&pod, &backend), (&client, &pod), (&node, &internet)];
        let through_service =
            Connection::through(&pod, 0, format!("{SERVICE}:8080").parse().unwrap(), &service);
        paths.into_iter().map(|(from, to)| Connection::open(from, to)).chain([through_service]).collect()
    };
    let [mut idle, mut once_busy, mut busy]: [Vec<Connection>; 3] = [(); 3].map(|()| open_on_every_path());
    let mut ipv6 = Connection::<Ipv6Addr>::open(&pod.ipv6(), &internet.ipv6());
    let outbound = UdpFlow::open(&pod, &internet);
    let inbound = UdpFlow::<Ipv4Addr>::open(&client, &pod);
    // The flow cache carries the `once_busy` connections past conntrack, whose state for them becomes outdated. They
    // then stay idle during the upgrade.
    repeat_during([|| transfer(&mut once_busy)], Duration::ZERO, || sleep(WARM_UP));

    let listener = internet.listen(443);
    let address = internet.at(443);
    let mut opened = Vec::new();
    let keep_opening = || {
        if opened.len() < MAX_NEW_CONNECTIONS {
            opened.push(Connection::through(&pod, 0, address, &listener));
        }
    };
    let rounds: [Box<dyn FnMut() + Send>; 6] = [
        Box::new(|| transfer(&mut busy)),
        Box::new(|| ipv6.upload(1)),
        Box::new(keep_opening),
        Box::new(exchange_round(&pod, &internet)),
        Box::new(exchange_round(&client, &pod)),
        Box::new(exchange_round(&node, &internet)),
    ];
    repeat_during(rounds, Duration::from_millis(3), || {
        sleep(WARM_UP);
        lab.sim("agent stop", &[]);
        convert_maps_without_sys_admin(lab);
        lab.start_agent(&[]);
        sleep(WARM_UP);
    });

    assert_eq!(
        node.run("cd /sys/fs/bpf/eniac; echo *"),
        format!("current v{}\n", eniac_common::LAYOUT_VERSION)
    );
    assert_eq!(conntrack_sysctls(&node), DEFAULT_SYSCTLS);
    for flow in [&outbound, &inbound] {
        flow.server.send_to(b"push", flow.seen).unwrap();
        assert!(
            receive(&flow.client, wait_timeout()).is_some(),
            "the idle UDP flow from {} broke",
            flow.seen
        );
    }
    [&mut idle, &mut once_busy, &mut busy].into_iter().for_each(|connections| transfer(connections));
    opened.iter_mut().for_each(Connection::exchange);
    let all: Vec<_> = [idle, once_busy, busy, opened].into_iter().flatten().collect();
    let count = all.len() + 1;
    all.into_iter().for_each(Connection::close);
    ipv6.close();
    lab.assert_vpc_dropped_nothing();
    assert_eq!(lab.add_pod("new").seen_by(&internet), node.address());
    count
}

/// Runs the current agent until it is ready. As under the chart, it cannot ask the kernel for the old maps' types.
fn convert_maps_without_sys_admin(lab: &Lab) {
    let mut command = lab.node().command();
    command
        .args("setpriv --bounding-set -sys_admin eniac run --manifests".split(' '))
        .arg(lab.path("manifests"));
    let mut agent = command.stdout(Stdio::null()).spawn().unwrap();
    eventually("the agent is ready", || {
        assert_eq!(agent.try_wait().unwrap(), None, "the agent has exited");
        lab.node().succeeds("eniac probe ready")
    });
    agent.kill().and_then(|()| agent.wait()).unwrap();
}

fn transfer(connections: &mut [Connection]) {
    for connection in connections {
        connection.upload(2);
        connection.download(2);
    }
}
