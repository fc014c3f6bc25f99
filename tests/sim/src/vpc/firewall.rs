//! An ENI's security groups, as two chains for each family that its port's rules jump to.
//! They return what they allow.
//!
//! The kernel's conntrack does not run at a device's ingress, so each port remembers in sets of its own
//! what it has let through. A packet whose reverse is there is an answer.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::keys::Family;
use super::rules::{TABLE, chain, count_and_drop, delete_chain};
use crate::cloud::{Cloud, Eni, Instance};
use crate::scenario::{Ports, Rule, SecurityGroup};

/// Where a family's packets have what the rules look at.
struct Layout {
    protocol: &'static str,
    icmp: &'static str,
    errors: &'static str,
    later_fragment: &'static str,
    /// The offsets in bits of the source, the destination and the protocol. They are raw, as nft has no names
    /// for those that an ICMP error quotes.
    fields: [u32; 3],
    address_bits: u32,
}

const IPV4: Layout = Layout {
    protocol: "ip protocol",
    icmp: "icmp",
    errors: "destination-unreachable, time-exceeded",
    later_fragment: "ip frag-off & 0x1fff != 0",
    fields: [96, 128, 72],
    address_bits: 32,
};

const IPV6: Layout = Layout {
    protocol: "meta l4proto",
    icmp: "icmpv6",
    errors: "destination-unreachable, packet-too-big, time-exceeded, parameter-problem",
    later_fragment: "frag frag-off != 0",
    fields: [64, 192, 48],
    address_bits: 128,
};

const ICMP_HEADER_BITS: u32 = 64;
const CHAINS: [&str; 4] = ["ingress", "egress", "new", "known"];
const SETS: [&str; 3] = ["flows", "pings", "pairs"];

const PING_SECONDS: u32 = 30;
const PAIR_SECONDS: u32 = 600;

impl Layout {
    fn of(family: Family) -> &'static Self {
        if family == Family::Ipv4 { &IPV4 } else { &IPV6 }
    }

    /// The key of a packet, and of the one that it would answer: their addresses, and then `rest`.
    fn keys(&self, rest: &str) -> [String; 2] {
        let ([source, destination, _], bits) = (self.fields, self.address_bits);
        [(source, destination), (destination, source)]
            .map(|(a, b)| format!("@nh,{a},{bits} . @nh,{b},{bits} . {rest}"))
    }

    /// Addresses and the echo's identifier.
    fn pings(&self) -> [String; 2] {
        self.keys("@th,32,16")
    }

    /// Addresses and protocol.
    fn pairs(&self) -> [String; 2] {
        self.keys(&format!("@nh,{},8", self.fields[2]))
    }

    fn quoted_pair(&self) -> String {
        let [source, destination, protocol] = self.fields.map(|offset| ICMP_HEADER_BITS + offset);
        let bits = self.address_bits;
        format!("@th,{source},{bits} . @th,{destination},{bits} . @th,{protocol},8")
    }
}

#[derive(PartialEq)]
pub struct Firewall {
    /// The rules of all its groups. None allows everything.
    ingress: Option<Vec<Rule>>,
    egress: Option<Vec<Rule>>,
    tcp_seconds: u32,
    udp_seconds: u32,
    udp_stream_seconds: u32,
}

impl Firewall {
    /// None if it is open both ways, which AWS does not track either.
    pub fn of(cloud: &Cloud, eni: &Eni, instance: &Instance) -> Option<Self> {
        let groups = || cloud.groups.iter().filter(|group| eni.groups.contains(&group.id));
        let gather = |rules: fn(&SecurityGroup) -> Option<Vec<Rule>>| {
            groups().map(rules).collect::<Option<Vec<_>>>().map(|lists| lists.concat())
        };
        let (ingress, egress) = (gather(|group| group.ingress.clone()), gather(|group| group.egress.clone()));
        (ingress.is_some() || egress.is_some()).then(|| Self {
            ingress,
            egress,
            tcp_seconds: eni.tracking.tcp_established.unwrap_or(instance.limits.tcp_tracking),
            udp_seconds: eni.tracking.udp.unwrap_or(30),
            udp_stream_seconds: eni.tracking.udp_stream.unwrap_or(180),
        })
    }

    fn chains(&self, port: &str, family: Family) -> [String; 4] {
        let layout @ Layout { protocol, icmp, errors, later_fragment, .. } = Layout::of(family);
        let [ingress, egress, new, known] = CHAINS.map(|name| name_of(name, port, family));
        let [flows, pings, pairs] = SETS.map(|name| name_of(name, port, family));
        let ip = family.header();
        let [flow, flow_reversed] = [("s", "d"), ("d", "s")]
            .map(|(a, b)| format!("{ip} {a}addr . {ip} {b}addr . {protocol} . th {a}port . th {b}port"));
        let ([ping, ping_reversed], [pair, pair_reversed]) = (layout.pings(), layout.pairs());

        let note = |key: &str, seconds| format!("update @{flows} {{ {key} timeout {seconds}s }}");
        let note_pair = format!("update @{pairs} {{ {pair} timeout {PAIR_SECONDS}s }}");
        let opens = [
            note_pair.clone(),
            format!("{protocol} tcp {}", note(&flow, self.tcp_seconds)),
            format!("{protocol} udp {}", note(&flow, self.udp_seconds)),
            format!(
                "{protocol} {icmp} {icmp} type echo-request update @{pings} {{ {ping} timeout {PING_SECONDS}s }}"
            ),
        ];
        let both = |seconds| format!("{} {}", note(&flow, seconds), note(&flow_reversed, seconds));
        let continues = [
            note_pair,
            format!("{protocol} tcp {}", both(self.tcp_seconds)),
            format!("{protocol} udp {}", both(self.udp_stream_seconds)),
        ];
        let answers = [
            // It shows no ports, and is of no use without the first.
            format!("{later_fragment} return"),
            format!("{protocol} tcp tcp flags & (syn | ack) != syn {flow_reversed} @{flows} goto {known}"),
            format!("{protocol} udp {flow_reversed} @{flows} goto {known}"),
            format!("{protocol} {icmp} {icmp} type echo-reply {ping_reversed} @{pings} return"),
            format!("{protocol} {icmp} {icmp} type {{ {errors} }} {} @{pairs} return", layout.quoted_pair()),
            format!("{protocol} != {{ tcp, udp, {icmp} }} {pair_reversed} @{pairs} goto {known}"),
        ];
        let guard = |rules: &Option<Vec<Rule>>, far_end| {
            let matches = match rules {
                Some(rules) => rules.iter().flat_map(|rule| matching(rule, far_end, family)).collect(),
                None => vec![String::new()],
            };
            let allowed = matches.iter().map(|matched| format!("{matched} goto {new}"));
            answers
                .iter()
                .cloned()
                .chain(allowed)
                .chain([count_and_drop("security_group")])
                .collect::<Vec<_>>()
        };
        [
            chain(&new, &opens),
            chain(&known, &continues),
            chain(&ingress, &guard(&self.ingress, "saddr")),
            chain(&egress, &guard(&self.egress, "daddr")),
        ]
    }
}

/// No rule of the port may jump to `old` any more. Flows that it remembers outlast a change of groups.
pub fn change(port: &str, old: Option<&Firewall>, new: Option<&Firewall>, ipv6: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for family in Family::all(ipv6) {
        let chains = CHAINS.map(|name| name_of(name, port, family));
        let sets = SETS.map(|name| name_of(name, port, family));
        match (old, new) {
            (None, None) => {}
            (None, Some(_)) => {
                let (layout, address) = (Layout::of(family), family.keys()[0].data_type());
                let keys = [
                    format!("type {address} . {address} . inet_proto . inet_service . inet_service"),
                    format!("typeof {}", layout.pings()[0]),
                    format!("typeof {}", layout.pairs()[0]),
                ];
                let add = |(set, key)| format!("add set {TABLE} {set} {{ {key}; flags dynamic, timeout; }}");
                lines.extend(sets.iter().zip(keys).map(add));
            }
            (Some(_), Some(_)) => lines.extend(chains.map(|name| format!("flush chain {TABLE} {name}"))),
            (Some(_), None) => {
                lines.extend(chains.iter().flat_map(|name| delete_chain(name)));
                lines.extend(sets.map(|name| format!("delete set {TABLE} {name}")));
            }
        }
        lines.extend(new.into_iter().flat_map(|firewall| firewall.chains(port, family)));
    }
    lines
}

fn name_of(part: &str, port: &str, family: Family) -> String {
    family.name(&format!("{part}_{port}"))
}

/// The addresses in each group that a rule names, by the name of its set.
pub fn members(cloud: &Cloud) -> BTreeMap<String, BTreeSet<IpNet>> {
    let rules = cloud.groups.iter().flat_map(SecurityGroup::rules);
    let named: BTreeSet<_> = rules.filter_map(|rule| rule.group.as_ref()).collect();
    let addresses = |group| {
        let enis = cloud.enis.iter().filter(|eni| eni.groups.contains(group));
        enis.flat_map(|eni| cloud.propagation.carried_by(eni)).collect()
    };
    named.into_iter().map(|group| (set_of(group), addresses(group))).collect()
}

fn set_of(group: &str) -> String {
    format!("in_{group}")
}

/// The alternatives by which a packet of this family fits the rule.
fn matching(rule: &Rule, far_end: &str, family: Family) -> Vec<String> {
    let cidr = rule.cidr.filter(|cidr| Family::of(*cidr) == family);
    let mut ends = Vec::from_iter(cidr.map(|cidr| format!("{} {far_end} {cidr}", family.header())));
    if let Some(group) = &rule.group {
        ends.extend(family.keys().iter().map(|key| key.look_up(far_end, "==", &set_of(group))));
    }
    let protocol =
        rule.protocol.map(|protocol| format!("{} {}", Layout::of(family).protocol, protocol as u8));
    let ports = rule.ports.map(|Ports { first, last }| format!("th dport >= {first} th dport <= {last}"));
    let (protocol, ports) = (protocol.unwrap_or_default(), ports.unwrap_or_default());
    ends.iter().map(|end| format!("{end} {protocol} {ports}")).collect()
}
