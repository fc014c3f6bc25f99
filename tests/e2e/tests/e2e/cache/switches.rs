//! Turning the cache off, for a node or for a pod.

use std::fs;

use eniac_e2e::{Connection, eventually};

use super::Cached;
use crate::datapath::Rig;

impl Cached {
    /// Gives the object in a manifest these annotations, in place of any that it has.
    fn annotate(&self, file: &str, annotations: &str) {
        let text = fs::read_to_string(self.lab.path("manifests").join(file)).unwrap();
        let kept: Vec<_> = text.lines().filter(|line| !line.starts_with("  annotations: {")).collect();
        let metadata = format!("metadata:\n  annotations: {{{annotations}}}\n");
        self.lab.write_manifest(file, &kept.join("\n").replacen("metadata:\n", &metadata, 1));
    }

    #[track_caller]
    fn assert_uncached(&self, connection: &mut Connection) {
        assert!(self.misses_of(&mut || connection.exchange()) >= 80);
        eventually("no entry is left", || self.lab.map("flows").is_empty());
    }
}

#[test]
fn the_cache_goes_off_and_on_under_a_live_connection() {
    let rig = Cached::new();
    let mut connection = Connection::open(&rig.pod, &rig.internet);
    rig.warm(|| connection.exchange());

    rig.lab.restart_agent(&["ENIAC_FLOW_CACHE=false"]);
    rig.assert_uncached(&mut connection);
    rig.annotate("node.yaml", r#"eniac.io/flow-cache: "true""#);
    rig.warm(|| connection.exchange());
    rig.annotate("node.yaml", "");
    rig.await_caching("web", "off");
    rig.assert_uncached(&mut connection);

    // It is followed to its end, after which the programs have nothing left to do.
    let mode = || rig.lab.map("cache_control")[0]["value"]["mode"].clone();
    assert_eq!(mode(), "Draining");
    connection.close();
    eventually("the cache has drained", || mode() == "Off");
    rig.assert_nothing_dropped();
}

#[test]
fn a_node_that_never_caches_is_left_as_it_was() {
    let rig = Rig::from(Rig::plan().env("ENIAC_FLOW_CACHE=false").env("ENIAC_ATTACH=clsact"));
    rig.node.run("iptables -A FORWARD -m conntrack --ctstate INVALID -j DROP");
    rig.assert_pod_works();
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!(rig.node.run("sysctl -n net.netfilter.nf_conntrack_tcp_be_liberal"), "0\n");
    assert!(!rig.node.run(&format!("tc qdisc show dev {}", rig.pod.veth)).contains("clsact"));
    assert_eq!(rig.lab.status()["flow_cache"]["misses"], 0);
}

#[test]
fn a_pod_opts_out_when_it_starts_or_later() {
    let rig = Cached::new();
    let shy = rig.lab.try_add_pod("shy", &["--annotation", "eniac.io/flow-cache=false"]).unwrap();
    // The wish outlasts the agent even where it cannot see the Pod.
    fs::remove_file(rig.lab.path("manifests").join("pod-shy.yaml")).unwrap();
    rig.lab.restart_agent(&[]);
    rig.await_caching("shy", "opted-out");
    let mut connections = [Connection::open(&shy, &rig.peer), Connection::open(&rig.pod, &shy)];
    rig.assert_never_cached(|| connections.iter_mut().for_each(Connection::exchange));
    assert!(rig.lab.map("flows").is_empty());

    let mut connection = Connection::open(&rig.pod, &rig.peer);
    rig.warm(|| connection.exchange());
    rig.annotate("pod-web.yaml", "eniac.io/flow-cache: false");
    rig.await_caching("web", "opted-out");
    rig.assert_uncached(&mut connection);
    rig.annotate("pod-web.yaml", "");
    rig.warm(|| connection.exchange());
}

#[test]
fn the_cache_lapses_without_the_agent_and_loses_no_packet() {
    let rig = Cached::new();
    let flow = eniac_e2e::Datagrams::open(&rig.pod, &rig.internet);
    rig.warm(|| flow.exchange(4));
    rig.lab.kill_agent();
    eventually("it has lapsed", || rig.misses_of(&mut || flow.exchange(4)) == 80);
    rig.assert_never_cached(|| flow.exchange(4));
    rig.lab.start_agent(&[]);
    rig.warm(|| flow.exchange(4));
}
