//! What happens to new and open flows when something appears on the node that could affect them.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use eniac_e2e::kube_proxy::Mode;
use eniac_e2e::{Family, assert_mentions, eventually, quiet_period, receive_any, repeat_during};

use super::{DirectTestbed, Flows, REMOTE_SERVICE};
use crate::datapath::Testbed;

in_both_families! {
    a_drop_rule_of_iptables_stops_its_flows_and_no_others,
    a_drop_rule_of_legacy_iptables_stops_its_flows_and_no_others,
    a_drop_rule_of_nftables_stops_its_flows_and_no_others,
    a_blackhole_route_stops_its_flows_and_no_others,
    an_ip_rule_stops_its_flows_and_no_others,
    an_ipsec_policy_stops_its_flows_and_no_others,
    open_flows_move_to_the_stack_path_without_losing_a_packet,
}

/// `script` returns a command that blocks traffic to the peer, and one that unblocks it.
fn blocking_the_peer_stops_its_flows<A: Family>(
    mode: Mode,
    script: impl Fn(&DirectTestbed<A>) -> [String; 2],
) {
    let testbed = DirectTestbed::<A>::with(Testbed::plan(), mode);
    let [to_peer, _, to_internet, to_backend, to_local_service, to_remote_service] = testbed.open_all();
    let mut others = [to_internet, to_backend, to_local_service];
    let blocked = [to_peer, to_remote_service];
    // One of the flows is busy enough to have cache entries.
    (0..100).for_each(|_| blocked[1].1.exchange(100));
    let [block, unblock] = script(&testbed);

    repeat_during([|| others.iter_mut().for_each(Flows::exchange)], Duration::from_millis(1), || {
        testbed.node.run(&block);
        let began = Instant::now();
        let mut last_arrival = Duration::ZERO;
        eventually("the open flows have stopped", || {
            let arrives = |Flows(_, udp): &&Flows<A>| {
                // An ICMP error about one datagram makes the next send fail.
                let _ = udp.client.send(b"ping").or_else(|_| udp.client.send(b"ping"));
                receive_any(&udp.server, quiet_period()).inspect(|_| last_arrival = began.elapsed()).is_some()
            };
            blocked.iter().filter(arrives).count() == 0
        });
        println!("the last datagram arrived {last_arrival:?} after `{block}`");
    });
    for Flows(tcp, _) in &blocked {
        std::io::Write::write_all(&mut &tcp.client, b"lost").unwrap();
        tcp.server.set_read_timeout(Some(quiet_period())).unwrap();
        assert!(tcp.server.peek(&mut [0]).is_err(), "the connection goes on");
    }
    // Any IPsec policy sends the translated flow, which is the first, to the stack path.
    let direct = &mut others[usize::from(block.starts_with("ip xfrm"))..];
    assert_eq!(testbed.forwarded_during(|| direct.iter_mut().for_each(Flows::exchange)), 0);
    drop((blocked, others));
    for route in [testbed.to(&testbed.peer), testbed.through(REMOTE_SERVICE, &testbed.peer)] {
        assert!(!route.connects(), "{}", route.dialled);
    }
    testbed.await_direct(&testbed.to(&testbed.backend));

    testbed.node.run(&unblock);
    testbed.await_all_direct();
}

fn iptables_rule<A: Family>(testbed: &DirectTestbed<A>) -> [String; 2] {
    ["-I", "-D"]
        .map(|verb| format!("{} {verb} FORWARD -d {} -j DROP", testbed.iptables(), testbed.peer.address()))
}

fn a_drop_rule_of_iptables_stops_its_flows_and_no_others<A: Family>() {
    blocking_the_peer_stops_its_flows::<A>(Mode::Iptables, iptables_rule);
}

fn a_drop_rule_of_legacy_iptables_stops_its_flows_and_no_others<A: Family>() {
    blocking_the_peer_stops_its_flows::<A>(Mode::LegacyIptables, iptables_rule);
}

fn a_drop_rule_of_nftables_stops_its_flows_and_no_others<A: Family>() {
    blocking_the_peer_stops_its_flows::<A>(Mode::Nftables, |testbed| {
        let rule = format!("{} daddr {} drop", if A::IS_IPV6 { "ip6" } else { "ip" }, testbed.peer.address());
        [
            format!(
                "nft 'table inet firewall {{ chain out {{ type filter hook forward priority 5; {rule}; }}; }}'"
            ),
            "nft delete table inet firewall".into(),
        ]
    });
}

fn ip<A: Family>() -> &'static str {
    if A::IS_IPV6 { "ip -6" } else { "ip" }
}

fn a_blackhole_route_stops_its_flows_and_no_others<A: Family>() {
    blocking_the_peer_stops_its_flows::<A>(Mode::Iptables, |testbed| {
        ["add", "del"].map(|verb| format!("{} route {verb} blackhole {}", ip::<A>(), testbed.peer.address()))
    });
}

fn an_ip_rule_stops_its_flows_and_no_others<A: Family>() {
    blocking_the_peer_stops_its_flows::<A>(Mode::Iptables, |testbed| {
        let rule = format!("iif {} to {} blackhole priority 5", testbed.veth, testbed.peer.address());
        ["add", "del"].map(|verb| format!("{} rule {verb} {rule}", ip::<A>()))
    });
}

fn an_ipsec_policy_stops_its_flows_and_no_others<A: Family>() {
    blocking_the_peer_stops_its_flows::<A>(Mode::Iptables, |testbed| {
        let selector = format!("src {} dst {}", testbed.pod.address(), testbed.peer.address());
        [format!("ip xfrm policy add {selector} dir out action block"), "ip xfrm policy flush".into()]
    });
}

/// Runs `change` while flows on every route are busy, and then waits until all of their packets take the stack path.
/// Each flow checks that its server still sees the same source.
pub fn move_to_stack<A: Family>(testbed: &DirectTestbed<A>, change: impl FnOnce()) {
    let mut busy = testbed.open_all();
    let mut idle = testbed.routes().map(|route| route.open_tcp());
    assert_eq!(testbed.forwarded_during(|| busy.iter_mut().for_each(Flows::exchange)), 0);
    repeat_during([|| busy.iter_mut().for_each(Flows::exchange)], Duration::from_micros(200), || {
        change();
        eventually("conntrack has every connection", || {
            let family = if A::IS_IPV6 { "ipv6" } else { "ipv4" };
            let entries = testbed.node.run(&format!("conntrack -L -f {family} -p tcp --state ESTABLISHED"));
            let has_entry = |port| entries.contains(&format!("sport={port} "));
            idle.iter().all(|connection| has_entry(connection.client.local_addr().unwrap().port()))
        });
    });
    for connection in &mut idle {
        // The server speaks first, which conntrack would take for a new connection if it had no entry.
        assert!(testbed.forwarded_during(|| connection.download(1)) > 0, "{}", connection.seen);
    }
    idle.into_iter().for_each(eniac_e2e::Connection::close);
    for Flows(mut tcp, udp) in busy {
        udp.exchange(100);
        tcp.upload(1);
        tcp.close();
    }
    testbed.assert_nothing_dropped();
}

fn open_flows_move_to_the_stack_path_without_losing_a_packet<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    move_to_stack(&testbed, || {
        testbed
            .node
            .run(&format!("{} -t mangle -A FORWARD -m comment --comment accounting", testbed.iptables()));
    });
    let rule = "rule 1 of the chain FORWARD in the table ip";
    assert_mentions(&testbed.node.run("eniac status"), &[rule]);
    let explanation = testbed.node.run(&format!("eniac explain web {}", testbed.peer.address()));
    assert_mentions(&explanation, &["takes the stack path", rule]);
    assert!(testbed.lab.status()["direct_path"]["released"].as_u64() >= Some(18));
}

#[test]
fn a_qdisc_on_a_pods_veth_costs_only_that_pod_the_direct_path() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let mut open = Flows::open(&testbed.through(REMOTE_SERVICE, &testbed.peer));
    let veth = &testbed.veth;
    testbed.node.run(&format!("tc qdisc add dev {veth} root tbf rate 1gbit burst 1mb latency 50ms"));
    eventually("the open flows take the stack path", || {
        testbed.forwarded_during(|| open.1.exchange(100)) == 2
            && testbed.forwarded_during(|| open.0.exchange()) >= 2
    });
    testbed.await_stack(&testbed.to(&testbed.internet));
    testbed.await_direct(&eniac_e2e::policy::Route::direct(&testbed.backend, &testbed.internet, super::PORT));
    assert_mentions(&testbed.node.run("eniac explain web 198.51.100.10"), &["takes the stack path", veth]);
    testbed.assert_nothing_dropped();
}

#[test]
fn a_connection_to_a_service_survives_a_route_to_another_router() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let route = testbed.through(REMOTE_SERVICE, &testbed.peer);
    let mut connections = [(); 50].map(|()| route.open_tcp());
    let hop = testbed.node.run("ip route show default | head -n 1 | grep -o 'via [^ ]* dev [^ ]*'");
    let [_, gateway, _, link] = hop.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{hop}") };
    let released = || testbed.lab.status()["direct_path"]["released"].as_u64().unwrap();
    repeat_during(
        [|| connections.iter_mut().for_each(eniac_e2e::Connection::exchange)],
        Duration::ZERO,
        || {
            // The other router is the gateway under another address.
            testbed.node.run(&format!(
                "mac=$(ip neighbour show {gateway} dev {link} | cut -d ' ' -f 3)
             ip neighbour add 192.0.2.99 lladdr $mac dev {link} nud permanent
             ip route add {} via 192.0.2.99 dev {link} onlink",
                testbed.peer.address()
            ));
            eventually("conntrack has every connection", || released() >= 50);
        },
    );
    connections.into_iter().for_each(eniac_e2e::Connection::close);
}

#[test]
fn turning_the_flow_cache_off_moves_open_flows_to_the_stack_path() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    move_to_stack(&testbed, || testbed.lab.annotate("flow-cache", "false"));
}

#[test]
fn a_pod_that_opts_out_keeps_its_flows() {
    for attach in ["ENIAC_ATTACH=auto", "ENIAC_ATTACH=clsact"] {
        let testbed = DirectTestbed::<Ipv4Addr>::with(Testbed::plan().env(attach), Mode::Iptables);
        move_to_stack(&testbed, || {
            let pod = std::fs::read_to_string(testbed.lab.path("manifests").join("pod-web.yaml")).unwrap();
            let lines: Vec<_> = pod.lines().filter(|line| !line.starts_with("  annotations: {")).collect();
            let annotated = "metadata:\n  annotations: {eniac.io/flow-cache: false}\n";
            testbed
                .lab
                .write_manifest("pod-web.yaml", &lines.join("\n").replacen("metadata:\n", annotated, 1));
        });
    }
}
