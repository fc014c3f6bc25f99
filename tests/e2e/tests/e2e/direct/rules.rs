//! Which traffic the agent takes each kind of rule to concern. The real tools write the rules.

use std::net::Ipv4Addr;

use eniac_e2e::kube_proxy::Mode;
use eniac_e2e::wait_timeout;

use super::DirectTestbed;
use crate::datapath::Testbed;

/// Each case is a rule for the chain `CASE`, and the traffic of its exception, if it has one.
const IPTABLES_CASES: &[(&str, Option<&str>)] = &[
    ("-j DROP", Some("all IPv4 flows")),
    ("-m conntrack --ctstate INVALID -j DROP", Some("all IPv4 flows")),
    ("-s 10.1.0.0/16 -d 10.2.3.4 -j ACCEPT", Some("IPv4 flows from 10.1.0.0/16 to 10.2.3.4/32")),
    ("! -d 10.0.0.0/9 -j DROP", Some("IPv4 flows to outside 10.0.0.0/9")),
    ("-p tcp --dport 25 -j REJECT", Some("IPv4 TCP to port 25")),
    ("-p tcp ! --dport 25 -j DROP", Some("all IPv4 TCP")),
    ("-p udp --sport 100:200 -j DROP", Some("IPv4 UDP from ports 100-200")),
    ("-p tcp -m multiport --dports 443,80 -j DROP", Some("IPv4 TCP to ports 80-443")),
    ("-i eni+ -d 169.254.169.254 -j DROP", Some("IPv4 flows to 169.254.169.254/32")),
    ("! -i docker0 -j DROP", Some("all IPv4 flows")),
    ("-m mark ! --mark 1 -j DROP", Some("all IPv4 flows")),
    ("-i docker0 -j DROP", None),
    ("-o wg+ -j DROP", None),
    ("-p icmp -s 10.1.1.1 -d 10.2.0.0/16 -j DROP", Some("IPv4 flows to 10.2.0.0/16")),
    ("-p gre -j DROP", None),
    ("-m mark --mark 0x80/0x80 -j DROP", None),
    ("-m addrtype --dst-type LOCAL -j DROP", None),
    ("-j RETURN", None),
];

const NFTABLES_CASES: &[(&str, Option<&str>)] = &[
    ("counter", Some("all flows")),
    ("ip6 saddr 2001:db8::/33 drop", Some("IPv6 flows from 2001:db8::/33")),
    ("ip daddr != 10.0.0.0/8 drop", Some("IPv4 flows to outside 10.0.0.0/8")),
    ("ip daddr { 10.1.1.1, 10.2.2.2 } drop", Some("all IPv4 flows")),
    ("tcp dport { 22, 80 } drop", Some("TCP to ports 22-80")),
    ("udp dport 1000-2000 drop", Some("UDP to ports 1000-2000")),
    ("tcp sport >= 1024 meta mark set 1", Some("TCP from ports 1024-65535")),
    ("meta mark set 1 tcp dport 22 drop", Some("all flows")),
    ("tcp dport vmap { 22 : drop }", Some("all TCP")),
    ("iifname \"tailscale0\" accept", None),
    ("fib daddr type local drop", None),
    ("meta l4proto sctp drop", None),
];

/// Returns the traffic of a case's exceptions. Each case is followed by a rule whose port is the case's number, which
/// shows that the agent has read the case.
fn await_traffic(testbed: &DirectTestbed, number: usize) -> Vec<String> {
    let marker = format!("to port {number}");
    let deadline = std::time::Instant::now() + wait_timeout();
    loop {
        let exceptions = testbed.exceptions();
        let mut traffic: Vec<_> =
            exceptions.iter().map(|it| it.split_once(": ").unwrap().0.to_owned()).collect();
        if traffic.pop().is_some_and(|last| last.ends_with(&marker)) {
            return traffic;
        }
        assert!(std::time::Instant::now() < deadline, "{exceptions:?}");
    }
}

fn iptables_rules_are_read(mode: Mode) {
    let testbed = DirectTestbed::<Ipv4Addr>::with(Testbed::plan(), mode);
    let iptables = testbed.iptables();
    testbed.node.run(&format!("{iptables} -N CASE; {iptables} -A FORWARD -j CASE"));
    for (number, (rule, expected)) in (1..).zip(IPTABLES_CASES) {
        testbed.node.run(&format!(
            "{iptables} -F CASE; {iptables} -A CASE {rule}; {iptables} -A CASE -p udp --dport {number} -j DROP"
        ));
        assert_eq!(await_traffic(&testbed, number), expected.as_slice(), "{rule}");
    }
    testbed.node.run(&format!("{iptables} -F CASE; {iptables} -P FORWARD DROP"));
    eniac_e2e::eventually("the policy is an exception", || {
        testbed.exceptions().concat().starts_with("all IPv4 flows: the policy DROP of the chain FORWARD")
    });
}

#[test]
fn the_rules_of_iptables_are_read() {
    iptables_rules_are_read(Mode::Iptables);
}

#[test]
fn the_rules_of_legacy_iptables_are_read() {
    iptables_rules_are_read(Mode::LegacyIptables);
}

#[test]
fn the_rules_of_nftables_are_read() {
    let testbed = DirectTestbed::<Ipv4Addr>::with(Testbed::plan(), Mode::Nftables);
    testbed.node.run(
        "nft 'table inet cases { chain case { }; chain through { type filter hook forward priority 0; jump case; }; }'",
    );
    for (number, (rule, expected)) in (1..).zip(NFTABLES_CASES) {
        let add = "add rule inet cases case";
        testbed
            .node
            .run(&format!("nft 'flush chain inet cases case; {add} {rule}; {add} udp dport {number} drop'"));
        assert_eq!(await_traffic(&testbed, number), expected.as_slice(), "{rule}");
    }
}
