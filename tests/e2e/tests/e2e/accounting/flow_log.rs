//! Tests `eniac flows --follow`.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;
use std::time::Duration;

use eniac_common::MAX_LOGGED_FLOWS;
use eniac_e2e::kube_proxy::Mode;
use eniac_e2e::policy::{Route, isolating};
use eniac_e2e::{Capture, Connection, Family, Lab, UdpFlow, assert_mentions, eventually, repeat_during};
use serde_json::{Value, json};

use super::assert_within_one_percent;
use crate::datapath::Testbed;
use crate::direct::DirectTestbed;
use crate::operator::monitor::Monitor;
use crate::upgrade::{other_object, other_release};

in_both_families! {
    a_direct_connection_is_logged_as_it_opens_and_ends,
    a_connection_through_the_stack_is_logged_as_it_opens_and_ends,
}

const TABLE: &str = "/sys/fs/bpf/eniac/current/temporary/flow_log_table";
/// This keeps the peer from answering with ICMP errors.
const DROP_UDP: &str =
    "nft 'table ip quiet { chain input { type filter hook input priority 0; meta l4proto udp drop; }; }'";

fn follow(lab: &Lab, arguments: &str) -> Monitor {
    Monitor::of_command(lab, &format!("flows --follow {arguments}"), "Following")
}

/// Skips lines until one is an `event` of a connection whose end at the pod has this port.
fn await_event(log: &Monitor, event: &str, port: u16) -> Value {
    std::iter::repeat_with(|| log.event())
        .find(|line| line["event"] == event && line["local"]["port"] == port)
        .unwrap()
}

fn end(address: impl Into<SocketAddr>) -> Value {
    let address = address.into();
    json!({ "address": address.ip(), "port": address.port() })
}

fn a_direct_connection_is_logged_as_it_opens_and_ends<A: Family>() {
    assert_routes_are_logged(&DirectTestbed::<A>::new(), "direct");
}

fn a_connection_through_the_stack_is_logged_as_it_opens_and_ends<A: Family>() {
    let testbed = DirectTestbed::<A>::unready(Testbed::plan().env("ENIAC_DIRECT_PATH=off"), Mode::Nftables);
    testbed.lab.await_veth_programs();
    assert_routes_are_logged(&testbed, "stack");
}

fn assert_routes_are_logged<A: Family>(testbed: &DirectTestbed<A>, path: &str) {
    let log = follow(&testbed.lab, "web --json");
    let capture = Capture::start(&testbed.pod);
    let facts = [
        ("egress", "same_zone", None, None),
        ("ingress", "same_zone", None, None),
        ("egress", "outside", None, None),
        ("egress", "same_node", Some("default/backend"), None),
        ("egress", "same_node", Some("default/backend"), Some("default/service0")),
        ("egress", "same_zone", None, Some("default/service2")),
    ];
    for (route, (direction, class, peer_pod, service)) in testbed.routes().iter().zip(facts) {
        let mut tcp = route.open_tcp();
        let [client, server] = [&tcp.client, &tcp.server].map(|socket| socket.local_addr().unwrap());
        let (local, peer) = if direction == "egress" { (client, server) } else { (server, client) };
        let opened = await_event(&log, "open", local.port());
        let expected = json!({
            "pod": "default/web",
            "direction": direction,
            "protocol": "tcp",
            "local": end(local),
            "peer": end(peer),
            "peer_pod": peer_pod,
            "translation": (client != tcp.seen.into()).then(|| end(tcp.seen)),
            "destination": class,
            "card": (class != "same_node").then_some(0),
            "path": path,
            "verdict": "forwarded",
        });
        for (key, value) in expected.as_object().unwrap() {
            assert_eq!(&opened[key], value, "{key} in {opened}");
        }
        // The agent watches Services only for the direct path.
        let mut dialled = service.map(|_| end(route.dialled));
        if let Some(dialled) = &mut dialled {
            dialled["name"] = json!(service.filter(|_| path == "direct"));
        }
        assert_eq!(opened["service"], json!(dialled), "{opened}");

        tcp.upload(1);
        tcp.download(2);
        tcp.close();
        let ended = await_event(&log, "end", local.port());
        assert!(ended["ending"] == "closed" && ended["duration_seconds"].as_f64() > Some(0.0), "{ended}");
        for (key, captured) in ["sent_bytes", "received_bytes"].into_iter().zip(capture.take().bytes) {
            assert_within_one_percent(&format!("{key} in {ended}"), ended[key].as_u64().unwrap(), captured);
        }
    }
}

#[test]
fn short_connections_are_all_logged_even_when_they_reuse_a_port() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let log = follow(&testbed.lab, "--json --port 8080");
    let listener = testbed.peer.listen(8080);
    let ports = (0..1000).map(|number| 20_000 + number % 400);
    ports.for_each(|port| Connection::through(&testbed.pod, port, testbed.peer.at(8080), &listener).close());
    let lines: Vec<_> = (0..2000).map(|_| log.event()).collect();
    let count = |event: &str| lines.iter().filter(|line| line["event"] == event).count();
    assert_eq!([count("open"), count("end")], [1000; 2]);
}

#[test]
fn the_filters_select_by_namespace_pod_address_port_and_verdict() {
    let Testbed { lab, pod, peer, internet, .. } = Testbed::new();
    let locked = lab.add_app("locked", &[]);
    let other = lab.try_add_pod("other", &["--namespace=shop"]).unwrap();
    lab.apply_policies(&[isolating("locked", json!([]), json!([]))]);
    lab.await_veth_programs();
    let filters = [
        ("--namespace shop", 1003),
        ("locked", 1002),
        ("--address 198.51.100.0/24", 1001),
        ("--port 1003", 1003),
        ("--verdict denied", 1002),
        ("web --address 10.0.64.10 --verdict forwarded,dropped", 1000),
    ];
    let logs = filters.map(|(filter, _)| follow(&lab, &format!("--json --seconds 4 {filter}")));
    let as_text = follow(&lab, "--verdict denied");
    for (port, (from, to)) in
        (1000..).zip([(&pod, &peer), (&pod, &internet), (&locked, &peer), (&other, &peer)])
    {
        from.udp(0).send_to(b"ping", to.at(port)).unwrap();
    }
    for (log, (filter, port)) in logs.iter().zip(filters) {
        let ports: BTreeSet<_> = log.remaining_events().map(|line| line["peer"]["port"].as_u64()).collect();
        assert_eq!(ports, [Some(port)].into(), "{filter}");
    }
    assert_mentions(
        &as_text.line(),
        &["open", "default/locked:", "> 10.0.64.10:1002 udp", "denied", "default/locked"],
    );
}

#[test]
fn a_connection_that_a_new_policy_cuts_is_reported_as_dropping() {
    let Testbed { lab, pod, peer, .. } = Testbed::new();
    lab.await_veth_programs();
    let log = follow(&lab, "--json");
    let connection = Route::direct(&pod, &peer, 8080).open_tcp();
    let port = connection.seen.port();
    await_event(&log, "open", port);
    lab.apply_policies(&[isolating("web", json!([]), json!([]))]);
    connection.assert_cut();
    assert_eq!(await_event(&log, "drop", port)["verdict"], "denied");
    lab.del_pod("web");
    let ended = await_event(&log, "end", port);
    assert_eq!(json!([ended["pod"], ended["ending"]]), json!(["default/web", "pod-deleted"]));
}

#[test]
fn nothing_is_logged_or_allocated_without_a_reader() {
    let Testbed { lab, pod, peer, node, .. } = Testbed::new();
    let logs_a_flow = || {
        let before = lab.events("flow_logged");
        UdpFlow::open(&pod, &peer);
        lab.events("flow_logged") > before
    };
    let has_table = || node.succeeds(&format!("[ -e {TABLE} ]"));
    assert!(!logs_a_flow() && !has_table());
    let [first, second] = [(); 2].map(|()| follow(&lab, ""));
    // Dropping a reader kills it, so that it cannot clean up.
    drop(first);
    assert!(logs_a_flow() && has_table());
    drop(second);
    eventually("the programs stop logging", || !logs_a_flow());
    eventually("the agent removes the table", || !has_table());
    node.run("eniac flows --follow --seconds 1");
    assert!(!has_table());
}

#[test]
fn a_slow_reader_is_told_how_many_lines_it_lost() {
    const FLOWS: u64 = 45_000;
    let Testbed { lab, pod, peer, node, .. } = Testbed::new();
    lab.await_veth_programs();
    let mut command = node.command();
    command.args("eniac flows --follow --json --remote".split(' '));
    let mut reader =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    BufReader::new(reader.stderr.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let before = lab.events("flow_logged");
    peer.run(DROP_UDP);
    let (socket, address) = (pod.udp(0), peer.address());
    for port in 1..=FLOWS {
        socket.send_to(b"x", (address, port as u16)).unwrap();
    }
    assert_eq!(lab.events("flow_logged") - before, FLOWS);
    // The queue overflows at the next poll of the table.
    std::thread::sleep(4 * eniac_e2e::quiet_period());

    let (mut opened, mut lost) = (0, 0);
    for line in BufReader::new(reader.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap)
        .filter(|line| !line.is_empty())
    {
        let line: Value = serde_json::from_str(&line).unwrap();
        opened += u64::from(line["event"] == "open");
        lost += ["lines", "connections"].iter().filter_map(|key| line[key].as_u64()).sum::<u64>();
        if opened + lost >= FLOWS {
            break;
        }
    }
    assert!(lost > 0 && opened + lost == FLOWS, "{opened} lines arrived, and {lost} were lost");
    assert!(reader.wait().unwrap().success());
}

#[test]
fn a_flow_that_finds_the_table_full_is_lost_once() {
    let Testbed { lab, pod, peer, .. } = Testbed::new();
    lab.await_veth_programs();
    let log = follow(&lab, "--json --verdict denied");
    peer.run(DROP_UDP);
    let (sockets, address) = ([(); 3].map(|()| pod.udp(0)), peer.address());
    let flows = sockets.iter().flat_map(|socket| (1..=u16::MAX).map(move |port| (socket, port)));
    for (socket, port) in flows.take(MAX_LOGGED_FLOWS as usize) {
        socket.send_to(b"x", (address, port)).unwrap();
    }
    let (before, surplus) = (lab.events("flow_logged"), pod.udp(0));
    for _ in 0..100 {
        surplus.send_to(b"x", (address, 9)).unwrap();
    }
    assert_eq!((lab.events("flow_logged") - before, log.event()["connections"].take()), (1, 1.into()));
}

#[test]
fn a_reader_outlasts_the_agents_restart_and_says_when_an_upgrade_ends_it() {
    let Testbed { lab, pod, peer, node, .. } = Testbed::new();
    let mut log = follow(&lab, "--json");
    let other = follow(&lab, "--json");
    // Larger NAT tables replace the folder of pins, and with it the flow log's table.
    for settings in [&[][..], &["ENIAC_NAT_ENTRIES=3000000"]] {
        lab.restart_agent(settings);
        let mut connection = Connection::open(&pod, &peer);
        let port = connection.seen.port();
        repeat_during([|| connection.exchange()], Duration::from_millis(20), || {
            [&log, &other].map(|log| await_event(log, "open", port))
        });
    }
    lab.kill_agent();
    node.run(&other_release(&other_object()));
    assert_mentions(&log.failure(), &["another release"]);
}
