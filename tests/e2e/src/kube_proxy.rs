//! Writes the rules that kube-proxy has for ClusterIP Services, and the manifests from which the agent reads the same
//! Services. The suite `kubernetes` runs the real kube-proxy.

use std::fmt::Write;
use std::net::SocketAddr;

use serde_json::{Value, json};

use crate::policy::list_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The mode `iptables`, with the nftables backend.
    Iptables,
    LegacyIptables,
    Nftables,
}

/// One port of a Service. All of a cluster's Services must be of one IP family.
#[derive(Clone, Debug)]
pub struct ServicePort {
    /// `tcp` or `udp`.
    pub protocol: &'static str,
    pub address: SocketAddr,
    /// All endpoints must have the same port.
    pub endpoints: Vec<SocketAddr>,
}

impl ServicePort {
    pub fn tcp_and_udp(address: SocketAddr, endpoints: &[SocketAddr]) -> [Self; 2] {
        ["tcp", "udp"].map(|protocol| Self { protocol, address, endpoints: endpoints.into() })
    }
}

/// Returns a Service and an EndpointSlice for each port.
pub fn manifests(ports: &[ServicePort]) -> String {
    let objects = |(number, port): (usize, &ServicePort)| {
        let name = format!("service{number}");
        let protocol = port.protocol.to_uppercase();
        let spec = json!({
            "clusterIP": port.address.ip(),
            "ports": [{ "protocol": protocol, "port": port.address.port() }],
        });
        let endpoints: Value = port.endpoints.iter().map(|to| json!({ "addresses": [to.ip()] })).collect();
        let slice = json!({
            "kind": "EndpointSlice",
            "metadata": { "name": name, "labels": { "kubernetes.io/service-name": name } },
            "ports": [{ "protocol": protocol, "port": port.endpoints.first().map(SocketAddr::port) }],
            "endpoints": endpoints,
        });
        [json!({ "kind": "Service", "metadata": { "name": name }, "spec": spec }), slice]
    };
    list_of(&ports.iter().enumerate().flat_map(objects).collect::<Vec<_>>())
}

impl Mode {
    /// Returns the command that reads [`Self::rules`] from its standard input.
    pub fn loader(self, is_ipv6: bool) -> String {
        let iptables = if is_ipv6 { "ip6tables" } else { "iptables" };
        match self {
            Self::Iptables => format!("{iptables}-nft-restore --noflush"),
            Self::LegacyIptables => format!("{iptables}-legacy-restore --noflush"),
            Self::Nftables => "nft -f -".into(),
        }
    }

    /// `is_first` adds the jumps from iptables' built-in chains, which must be added only once.
    pub fn rules(self, is_ipv6: bool, ports: &[ServicePort], is_first: bool) -> String {
        match self {
            Self::Iptables | Self::LegacyIptables => iptables_rules(is_ipv6, ports, is_first),
            Self::Nftables => nftables_rules(is_ipv6, ports),
        }
    }
}

const FILTER_CHAINS: &str = "\
:KUBE-EXTERNAL-SERVICES - [0:0]
:KUBE-FIREWALL - [0:0]
:KUBE-FORWARD - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-PROXY-FIREWALL - [0:0]
:KUBE-SERVICES - [0:0]
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
";
const FILTER_JUMPS: &str = "\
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
";
const IPV4_FIREWALL: &str = "-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP\n";
const NAT_CHAINS: &str = "\
:KUBE-MARK-MASQ - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-SERVICES - [0:0]
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
";
/// kube-proxy inserts its jumps at the start of each chain, so they come before aws-node's.
const NAT_JUMPS: &str = "\
-I PREROUTING -j KUBE-SERVICES
-I OUTPUT -j KUBE-SERVICES
-I POSTROUTING -j KUBE-POSTROUTING
";

fn iptables_rules(is_ipv6: bool, ports: &[ServicePort], is_first: bool) -> String {
    let (mut filter, mut nat) = (String::from(FILTER_CHAINS), String::from(NAT_CHAINS));
    if is_first {
        filter += FILTER_JUMPS;
        nat += NAT_JUMPS;
    }
    if !is_ipv6 {
        filter += IPV4_FIREWALL;
    }
    for (number, ServicePort { protocol, address, endpoints }) in ports.iter().enumerate() {
        let selector = format!("-d {} -p {protocol} -m {protocol} --dport {}", address.ip(), address.port());
        if endpoints.is_empty() {
            writeln!(filter, "-A KUBE-SERVICES {selector} -j REJECT").unwrap();
            continue;
        }
        writeln!(nat, ":KUBE-SVC-{number} - [0:0]\n-A KUBE-SERVICES {selector} -j KUBE-SVC-{number}")
            .unwrap();
        for (index, endpoint) in endpoints.iter().enumerate() {
            let chain = format!("KUBE-SEP-{number}-{index}");
            let chance = match endpoints.len() - index {
                1 => String::new(),
                left => format!("-m statistic --mode random --probability {}", 1.0 / left as f64),
            };
            writeln!(
                nat,
                ":{chain} - [0:0]
-A KUBE-SVC-{number} {chance} -j {chain}
-A {chain} -s {} -j KUBE-MARK-MASQ
-A {chain} -p {protocol} -m {protocol} -j DNAT --to-destination {endpoint}",
                endpoint.ip()
            )
            .unwrap();
        }
    }
    format!(
        "*filter\n{filter}COMMIT\n*nat\n{nat}-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS\nCOMMIT\n"
    )
}

fn nftables_rules(is_ipv6: bool, ports: &[ServicePort]) -> String {
    let (ip, address_type) = if is_ipv6 { ("ip6", "ipv6_addr") } else { ("ip", "ipv4_addr") };
    let map = format!("{{ type {address_type} . inet_proto . inet_service : verdict; }}");
    let key = format!("{ip} daddr . meta l4proto . th dport");
    let mut text = format!(
        "add table {ip} kube-proxy
delete table {ip} kube-proxy
table {ip} kube-proxy {{
  set cluster-ips {{ type {address_type}; }}
  map service-ips {map}
  map no-endpoint-services {map}
  map firewall-ips {map}
  chain reject-chain {{ reject; }}
  chain mark-for-masquerade {{ meta mark set mark | 0x4000; }}
  chain masquerading {{ mark & 0x4000 == 0 return; meta mark set mark ^ 0x4000; masquerade fully-random; }}
  chain firewall-check {{ {key} vmap @firewall-ips; }}
  chain service-endpoints-check {{ {key} vmap @no-endpoint-services; }}
  chain cluster-ips-check {{ {ip} daddr @cluster-ips reject; }}
  chain services {{ {key} vmap @service-ips; }}
  chain filter-prerouting {{ type filter hook prerouting priority -110; ct state new jump firewall-check; }}
  chain filter-forward {{
    type filter hook forward priority 0
    ct state new jump service-endpoints-check
    ct state new jump cluster-ips-check
  }}
  chain nat-prerouting {{ type nat hook prerouting priority -100; jump services; }}
  chain nat-output {{ type nat hook output priority -100; jump services; }}
  chain nat-postrouting {{ type nat hook postrouting priority 100; jump masquerading; }}
}}
"
    );
    let mut add = |kind: &str, rest: String| writeln!(text, "add {kind} {ip} kube-proxy {rest}").unwrap();
    for (number, ServicePort { protocol, address, endpoints }) in ports.iter().enumerate() {
        let key = format!("{} . {protocol} . {}", address.ip(), address.port());
        add("element", format!("cluster-ips {{ {} }}", address.ip()));
        if endpoints.is_empty() {
            add("element", format!("no-endpoint-services {{ {key} : goto reject-chain }}"));
            continue;
        }
        let mut choices = Vec::new();
        for (index, endpoint) in endpoints.iter().enumerate() {
            let chain = format!("endpoint-{number}-{index}");
            add("chain", chain.clone());
            add("rule", format!("{chain} {ip} saddr {} jump mark-for-masquerade", endpoint.ip()));
            add("rule", format!("{chain} meta l4proto {protocol} dnat to {endpoint}"));
            choices.push(format!("{index} : goto {chain}"));
        }
        let choice = format!("numgen random mod {} vmap {{ {} }}", choices.len(), choices.join(", "));
        add("chain", format!("service-{number}"));
        add("rule", format!("service-{number} {choice}"));
        add("element", format!("service-ips {{ {key} : goto service-{number} }}"));
    }
    text
}
