//! Gives a node the Services of a small or a large cluster.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};

use eniac_e2e::Lab;
use eniac_e2e::kube_proxy::{Mode, ServicePort, manifests};

use crate::case::{self, Case, PEER, PORTS_PER_CASE, Version};
use crate::name::Name;
use crate::namespace::Namespace;

/// The numbers of Services that get no traffic. The measured Service's rules are in the middle of theirs.
const FEW_SERVICES: u32 = 24;
const MANY_SERVICES: u32 = 5000;

pub fn other_services(name: Name) -> u32 {
    match name {
        Name::Services(_) | Name::Iptables(_) | Name::Nftables(_) => MANY_SERVICES,
        _ => FEW_SERVICES,
    }
}

fn mode(name: Name) -> Mode {
    if matches!(name, Name::Nftables(_)) { Mode::Nftables } else { Mode::Iptables }
}

pub fn install(name: Name, lab: &Lab, node: &Namespace) {
    let is_ipv6 = name.version() == Version::V6;
    let ports = service_ports(name);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, mode(name).rules(is_ipv6, &ports, true)).unwrap();
    node.run(&format!("{} <{}", mode(name).loader(is_ipv6), file.path().display()));
    lab.write_manifest("services.json", &manifests(&ports));
}

/// How many packets kube-proxy's rule for the conntrack state INVALID has dropped. The mode `nftables` has no such rule.
pub fn invalid_drops(name: Name, node: &Namespace) -> Option<u64> {
    let iptables = name.version().pick("iptables-nft", "ip6tables-nft");
    (mode(name) == Mode::Iptables).then(|| {
        let rule = node.run(&format!("{iptables} --list KUBE-FORWARD 1 --verbose --exact --numeric"));
        rule.split_whitespace().next().unwrap().parse().unwrap()
    })
}

pub fn service_ports(name: Name) -> Vec<ServicePort> {
    let version = name.version();
    let nth = |first: Ipv4Addr, number| version.of(Ipv4Addr::from_bits(first.to_bits() + number));
    let other = |number| ServicePort {
        protocol: "tcp",
        address: SocketAddr::new(nth(Ipv4Addr::new(172, 20, 1, 0), number), 443),
        endpoints: vec![SocketAddr::new(nth(Ipv4Addr::new(10, 0, 65, 0), number), 8443)],
    };
    let measured = |port_index| {
        let endpoint = SocketAddr::new(version.of(PEER), Case::Service.server_port(port_index));
        ServicePort::tcp_and_udp(case::service(version, port_index), &[endpoint])
    };
    let mut ports: Vec<_> = (1..=other_services(name)).map(other).collect();
    let middle = ports.len() / 2;
    ports.splice(middle..middle, (0..PORTS_PER_CASE).flat_map(measured));
    ports
}
