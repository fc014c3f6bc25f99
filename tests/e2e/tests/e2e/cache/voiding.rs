//! How soon a cached flow follows a change.

use std::thread::sleep;
use std::time::{Duration, Instant};

use eniac_e2e::{Connection, Datagrams, eventually};

use super::{Cached, answers_arriving, octets_in, requests_arriving};
use crate::datapath::Rig;

/// Sends without a pause until 2 s after `change`, so that nothing lapses by being idle.
fn send_for_two_seconds_after(flow: &Datagrams, change: impl FnOnce()) {
    flow.exchange(4);
    change();
    let deadline = Instant::now() + Duration::from_secs(2);
    while Instant::now() < deadline {
        let _ = flow.client.send(b"ping");
        sleep(Duration::from_millis(20));
    }
    while eniac_e2e::receive(&flow.server, Duration::from_millis(1)).is_some() {}
}

#[test]
fn a_new_rule_or_route_holds_within_two_seconds() {
    let rig = Cached::new();
    let (peer, flow) = (rig.peer.address(), Datagrams::open(&rig.pod, &rig.peer));
    for (change, undo) in [
        (format!("iptables -I FORWARD -d {peer} -j DROP"), "iptables -D FORWARD 1".to_owned()),
        (format!("ip route add blackhole {peer}"), format!("ip route del {peer}")),
    ] {
        rig.warm(|| flow.exchange(4));
        send_for_two_seconds_after(&flow, || drop(rig.node.run(&change)));
        assert_eq!(requests_arriving(&flow), 0, "{change}");
        rig.node.run(&undo);
    }

    rig.warm(|| flow.exchange(4));
    let detour = format!("ip route add {peer} via {} dev {} onlink", rig.backend.address, rig.backend.veth);
    send_for_two_seconds_after(&flow, || drop(rig.node.run(&detour)));
    let mut wire = eniac_e2e::wire::Wire::open(&rig.backend);
    assert_eq!(requests_arriving(&flow), 0);
    assert_eq!(*wire.expect(eniac_e2e::wire::UDP).destination().ip(), peer);
}

#[test]
fn entries_go_with_their_pod_and_their_eni() {
    let rig = Cached::new();
    let mut connections = [&*rig.backend, &rig.peer, &rig.internet].map(|to| Connection::open(&rig.pod, to));
    rig.warm(|| connections.iter_mut().for_each(Connection::exchange));
    let sources = || {
        let flows = rig.lab.map("flows");
        let mut sources: Vec<_> = flows.iter().map(|entry| octets_in(&entry["key"]["source"])).collect();
        sources.retain(|source| *source != rig.pod.address);
        sources.sort();
        assert_eq!(flows.len(), 2 * sources.len());
        sources
    };
    let generation = || rig.lab.map("cache_control")[0]["value"]["generation"].as_u64().unwrap();
    assert_eq!(sources(), [rig.backend.address, rig.peer.address(), rig.internet.address()]);

    // An idle connection's entries would stay for a day. They are void at once, and then removed.
    let before = generation();
    rig.lab.del_pod("backend");
    assert!(generation() > before);
    eventually("the pod's are gone", || rig.lab.map("flows").len() == 4);
    assert_eq!(sources(), [rig.peer.address(), rig.internet.address()]);

    rig.lab.sim("link", &[&rig.lab.eni_of(rig.pod.address).id, "down"]);
    eventually("the ENI's are gone", || rig.lab.map("flows").len() == 2);
    assert_eq!(sources(), [rig.internet.address()]);
    rig.warm(|| connections[2].exchange());
}

#[test]
fn a_cached_flow_keeps_its_mapping_and_goes_with_it() {
    let rig = Cached::from(Rig::plan().env("ENIAC_NAT_TCP_TIMEOUT=4").env("ENIAC_NAT_UDP_TIMEOUT=4"));
    let (mut tcp, udp) =
        (Connection::open(&rig.pod, &rig.internet), Datagrams::open(&rig.pod, &rig.internet));
    let mut exchange = || {
        tcp.exchange();
        udp.exchange(4);
    };
    rig.warm(&mut exchange);
    let until = Instant::now() + Duration::from_secs(6);
    while Instant::now() < until {
        exchange();
        sleep(Duration::from_millis(50));
    }
    assert_eq!(rig.lab.events("mapping_opened"), 2);

    // The mapping counts every packet of the last lease as seen.
    let flows = rig.lab.map("flows");
    let lease_end = |protocol: &serde_json::Value| {
        let ends = flows.iter().filter(|entry| entry["key"]["protocol"] == *protocol);
        ends.map(|entry| entry["value"]["expires_ns"].as_u64().unwrap() / 1_000_000_000).max()
    };
    for mapping in rig.lab.map("nat") {
        assert!(
            mapping["value"]["last_seen"].as_u64() >= lease_end(&mapping["key"]["protocol"]),
            "{mapping}"
        );
    }

    eventually("the mappings have expired", || rig.lab.map("nat").is_empty());
    assert!(rig.lab.map("flows").is_empty());
    assert_eq!(answers_arriving(&udp), 0);
}
