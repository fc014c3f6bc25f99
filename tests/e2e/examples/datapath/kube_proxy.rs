//! The rules that kube-proxy writes in its iptables mode, for a small cluster.

use std::net::{Ipv4Addr, SocketAddrV4};

use crate::case::{self, Case, LANES, PEER};
use crate::namespace::Namespace;

/// Services that get no traffic. The measured one stands in their middle.
const OTHER_SERVICES: u8 = 24;

const FILTER: &str = "\
*filter
:KUBE-EXTERNAL-SERVICES - [0:0]
:KUBE-FIREWALL - [0:0]
:KUBE-FORWARD - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-PROXY-FIREWALL - [0:0]
:KUBE-SERVICES - [0:0]
-A INPUT -m conntrack --ctstate NEW -j KUBE-PROXY-FIREWALL
-A INPUT -j KUBE-NODEPORTS
-A INPUT -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-A INPUT -j KUBE-FIREWALL
-A FORWARD -m conntrack --ctstate NEW -j KUBE-PROXY-FIREWALL
-A FORWARD -j KUBE-FORWARD
-A FORWARD -m conntrack --ctstate NEW -j KUBE-SERVICES
-A FORWARD -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-A OUTPUT -m conntrack --ctstate NEW -j KUBE-PROXY-FIREWALL
-A OUTPUT -m conntrack --ctstate NEW -j KUBE-SERVICES
-A OUTPUT -j KUBE-FIREWALL
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
";

/// kube-proxy puts its jumps first, so before aws-node's.
const NAT: &str = "\
*nat
:KUBE-MARK-MASQ - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-SERVICES - [0:0]
-I PREROUTING -j KUBE-SERVICES
-I OUTPUT -j KUBE-SERVICES
-I POSTROUTING -j KUBE-POSTROUTING
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
";

struct ServicePort {
    protocol: &'static str,
    address: SocketAddrV4,
    endpoint: SocketAddrV4,
}

pub fn install(node: &Namespace) {
    let services: String =
        service_ports().iter().enumerate().map(|(number, port)| rules(number, port)).collect();
    node.run(&format!(
        "iptables-nft-restore --noflush <<END
{FILTER}{NAT}{services}-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
COMMIT
END"
    ));
}

/// How many packets the rule against INVALID ones has dropped.
pub fn invalid_drops(node: &Namespace) -> u64 {
    let rule = node.run("iptables-nft --list KUBE-FORWARD 1 --verbose --exact --numeric");
    rule.split_whitespace().next().unwrap().parse().unwrap()
}

fn service_ports() -> Vec<ServicePort> {
    let other = |number| ServicePort {
        protocol: "tcp",
        address: SocketAddrV4::new(Ipv4Addr::new(172, 20, 1, number), 443),
        endpoint: SocketAddrV4::new(Ipv4Addr::new(10, 0, 65, number), 8443),
    };
    let measured = |lane| {
        let endpoint = SocketAddrV4::new(PEER, Case::Service.server_port(lane));
        ["tcp", "udp"].map(|protocol| ServicePort { protocol, address: case::service(lane), endpoint })
    };
    let mut ports: Vec<_> = (1..=OTHER_SERVICES).map(other).collect();
    let middle = ports.len() / 2;
    ports.splice(middle..middle, (0..LANES).flat_map(measured));
    ports
}

fn rules(number: usize, ServicePort { protocol, address, endpoint }: &ServicePort) -> String {
    format!(
        ":KUBE-SVC-{number} - [0:0]
:KUBE-SEP-{number} - [0:0]
-A KUBE-SERVICES -d {} -p {protocol} -m {protocol} --dport {} -j KUBE-SVC-{number}
-A KUBE-SVC-{number} -j KUBE-SEP-{number}
-A KUBE-SEP-{number} -s {} -j KUBE-MARK-MASQ
-A KUBE-SEP-{number} -p {protocol} -m {protocol} -j DNAT --to-destination {endpoint}
",
        address.ip(),
        address.port(),
        endpoint.ip()
    )
}
