//! Others' filters, qdiscs and programs on the links that a cached flow would skip.

use std::thread::sleep;
use std::time::Instant;

use eniac_e2e::{Connection, Datagrams, Host, Pod, assert_mentions, eventually, moment};

use super::{Cached, PAST_A_LEASE, answers_arriving, requests_arriving};
use crate::datapath::Rig;
use crate::loading::{has_tcx, modes};

/// Classic BPF that drops every packet, where AWS's network policy agent puts its programs.
const DENY: &str = "priority 1 handle 1 bpf da bytecode '1,6 0 0 2'";
/// The same, but it leaves the verdict to the next filter.
const WATCH: &str = "priority 1 handle 1 bpf da bytecode '1,6 0 0 4294967295'";

fn add_filter(node: &Host, link: &str, hook: &str, filter: &str) {
    node.run(&format!("tc qdisc add dev {link} clsact || true; tc filter add dev {link} {hook} {filter}"));
}

/// Returns once the agent has had a moment to wake, and well before a lease would have ended by itself.
fn add_filter_under_a_lease(rig: &Cached, flow: &Datagrams, (link, hook): (&str, &str), filter: &str) {
    rig.warm(|| flow.exchange(4));
    sleep(PAST_A_LEASE);
    flow.exchange(4);
    add_filter(&rig.node, link, hook, filter);
    sleep(moment() / 2);
}

#[test]
fn a_filter_that_comes_after_the_programs_sees_every_packet() {
    for mode in modes() {
        let rig = Cached::from(Rig::plan().env(mode));
        let (veth, flow) = (&rig.pod.veth, Datagrams::open(&rig.pod, &rig.peer));
        for (hook, arriving) in [("ingress", requests_arriving as fn(&_) -> _), ("egress", answers_arriving)]
        {
            add_filter_under_a_lease(&rig, &flow, (veth, hook), DENY);
            assert_eq!(arriving(&flow), 0, "{mode}: the filter on {hook} is passed by");
            rig.await_caching("web", "foreign-filter");
            // As a policy agent does, this leaves the qdisc.
            rig.node.run(&format!("tc filter del dev {veth} {hook} priority 1"));
            rig.await_caching("web", "on");
        }
    }
}

#[test]
fn a_filter_that_comes_before_the_programs_sees_every_packet() {
    for mode in modes() {
        let rig = Cached::from(Rig::plan().env(mode));
        let pod = rig.lab.add_pod("watched");
        rig.lab.kill_agent();
        add_filter(&rig.node, &pod.veth, "egress", WATCH);
        // This one has had the programs, and no agent saw the filter come.
        add_filter(&rig.node, &rig.backend.veth, "ingress", WATCH);
        rig.lab.start_agent(&[]);
        rig.await_caching("watched", "foreign-filter");
        rig.await_caching("web", "on");
        let mut connections = [&pod, &rig.backend].map(|to| Connection::open(&rig.pod, to));
        rig.assert_never_cached(|| connections.iter_mut().for_each(Connection::exchange));
        assert!(rig.lab.map("flows").is_empty() && rig.not_cached("link_excluded") > 0, "{mode}");
    }
}

#[test]
fn a_filter_on_an_enis_ingress_sees_every_packet() {
    let rig = Cached::new();
    let (link, flow) = (rig.lab.eni_of(rig.pod.address).link, Datagrams::open(&rig.pod, &rig.peer));
    add_filter_under_a_lease(
        &rig,
        &flow,
        (&link, "ingress"),
        "priority 100 protocol ip bpf da bytecode '1,6 0 0 2'",
    );
    assert_eq!(answers_arriving(&flow), 0);
    eventually("the status says so", || rig.lab.status()["notices"].to_string().contains(&link));

    // Hits leave through the egress hook, so a filter there costs nothing.
    rig.node.run(&format!("tc filter del dev {link} ingress priority 100"));
    add_filter(&rig.node, &link, "egress", WATCH);
    rig.warm(|| flow.exchange(4));
    rig.node.run(&format!("tc filter replace dev {link} egress {DENY}"));
    assert_eq!(requests_arriving(&flow), 0);
}

#[test]
fn a_tcx_program_is_noticed_though_the_kernel_announces_none() {
    let rig = Cached::new();
    let flow = Datagrams::open(&rig.pod, &rig.peer);
    rig.warm(|| flow.exchange(4));
    let attached = rig.node.enter(|| eniac_e2e::tcx::deny_ingress(&rig.pod.veth));
    assert_eq!(attached.is_ok(), has_tcx(), "{attached:?}");
    rig.await_caching("web", if attached.is_ok() { "foreign-filter" } else { "on" });
    assert_eq!(requests_arriving(&flow), if attached.is_ok() { 0 } else { 20 });
}

/// Every packet of a connection that is old enough to be cached must pass the plugin's token bucket.
#[track_caller]
fn assert_limited(rig: &Cached, pod: &Pod, directions: &[&str]) {
    let mut connection = Connection::open(pod, &rig.peer);
    rig.assert_never_cached(|| connection.exchange());
    let shaped = || {
        let qdiscs: serde_json::Value = serde_json::from_str(&rig.node.run("tc -s -j qdisc show")).unwrap();
        let buckets = qdiscs.as_array().unwrap().iter().filter(|qdisc| qdisc["kind"] == "tbf");
        buckets.map(|qdisc| qdisc["bytes"].as_u64().unwrap()).collect::<Vec<_>>()
    };
    let (before, began) = (shaped(), Instant::now());
    connection.upload(2);
    connection.download(2);
    let passed: Vec<_> = shaped().iter().zip(before).map(|(after, before)| after - before).collect();
    assert_eq!(passed.len(), directions.len());
    assert!(passed.iter().all(|bytes| *bytes > 2_000_000), "{passed:?} in {:?}", began.elapsed());
}

#[test]
fn the_bandwidth_plugins_limits_hold_when_the_runtime_runs_it() {
    for mode in modes() {
        let rig = Cached::from(Rig::plan().env(mode).env("ENABLE_BANDWIDTH_PLUGIN=true"));
        let limits = ["ingress", "egress"].map(|way| format!("kubernetes.io/{way}-bandwidth=100M"));
        let pod =
            rig.lab.try_add_pod("slow", &["--annotation", &limits[0], "--annotation", &limits[1]]).unwrap();
        assert_limited(&rig, &pod, &["ingress", "egress"]);
        // So the plugin finds the veth bare, however long the chain takes.
        rig.await_caching("slow", "opted-out");
    }
}

#[test]
fn the_bandwidth_plugins_limits_hold_when_it_comes_after_the_programs() {
    for mode in modes() {
        let rig = Cached::from(Rig::plan().env(mode));
        let limit = |directions: &[&str]| {
            let mut config = serde_json::json!({
                "cniVersion": "1.0.0", "name": "eniac", "type": "bandwidth", "prevResult": rig.pod.result,
            });
            for direction in directions {
                config[format!("{direction}Rate")] = 100_000_000.into();
                config[format!("{direction}Burst")] = 8_000_000.into();
            }
            let netns = rig.pod.netns();
            let call =
                format!("CNI_COMMAND=ADD CNI_CONTAINERID=web CNI_IFNAME=eth0 CNI_PATH=/ CNI_NETNS={netns}");
            rig.node.run(&format!("echo '{config}' | {call} /usr/lib/cni/bandwidth || true"))
        };
        let mut cached = Connection::open(&rig.pod, &rig.peer);
        rig.warm(|| cached.exchange());
        assert_mentions(&limit(&["ingress"]), &["interfaces"]);
        assert!(rig.misses_of(&mut || cached.exchange()) >= 80);
        assert_limited(&rig, &rig.pod, &["ingress"]);

        // An egress limit needs the place of a clsact qdisc, and there is time to give it that.
        let veth = &rig.pod.veth;
        rig.node.run(&format!("tc qdisc del dev {veth} clsact || true"));
        assert_mentions(&limit(&["egress"]), &["interfaces"]);
        assert_limited(&rig, &rig.pod, &["ingress", "egress"]);
    }
}
