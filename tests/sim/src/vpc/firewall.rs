//! An ENI's security groups, as two chains that its port's rules jump to. They return what they allow.
//!
//! The kernel's conntrack does not run at a device's ingress, so each port remembers in sets of its own
//! what it has let through. A packet whose reverse is there is an answer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use super::rules::{TABLE, chain, count_and_drop, delete_chain};
use crate::cloud::{Cloud, Eni, Instance};
use crate::scenario::{Ports, Rule, SecurityGroup};

const FLOW: &str = "ip saddr . ip daddr . ip protocol . th sport . th dport";
const FLOW_REVERSED: &str = "ip daddr . ip saddr . ip protocol . th dport . th sport";
/// Addresses and the echo's identifier.
const PING: &str = "@nh,96,32 . @nh,128,32 . @th,32,16";
const PING_REVERSED: &str = "@nh,128,32 . @nh,96,32 . @th,32,16";
/// Addresses and protocol. They are raw, as nft has no names for those that an ICMP error quotes.
const PAIR: &str = "@nh,96,32 . @nh,128,32 . @nh,72,8";
const PAIR_REVERSED: &str = "@nh,128,32 . @nh,96,32 . @nh,72,8";
const PAIR_QUOTED: &str = "@th,160,32 . @th,192,32 . @th,136,8";

const PING_SECONDS: u32 = 30;
const PAIR_SECONDS: u32 = 600;

#[derive(PartialEq)]
pub struct Firewall {
    /// The matches of all its groups' rules. An empty one matches everything.
    ingress: Vec<String>,
    egress: Vec<String>,
    tcp_seconds: u32,
    udp_seconds: u32,
    udp_stream_seconds: u32,
}

impl Firewall {
    /// None if it is open both ways, which AWS does not track either.
    pub fn of(cloud: &Cloud, eni: &Eni, instance: &Instance) -> Option<Self> {
        let groups = || cloud.groups.iter().filter(|group| eni.groups.contains(&group.id));
        let matches = |rules: fn(&SecurityGroup) -> Option<&Vec<Rule>>, far_end| {
            let lists: Option<Vec<_>> = groups().map(rules).collect();
            lists.map(|lists| lists.into_iter().flatten().map(|rule| matching(rule, far_end)).collect())
        };
        let ingress = matches(|group| group.ingress.as_ref(), "saddr");
        let egress = matches(|group| group.egress.as_ref(), "daddr");
        let everything = || vec![String::new()];
        (ingress.is_some() || egress.is_some()).then(|| Self {
            ingress: ingress.unwrap_or_else(everything),
            egress: egress.unwrap_or_else(everything),
            tcp_seconds: eni.tracking.tcp_established.unwrap_or(instance.limits.tcp_tracking),
            udp_seconds: eni.tracking.udp.unwrap_or(30),
            udp_stream_seconds: eni.tracking.udp_stream.unwrap_or(180),
        })
    }

    fn chains(&self, port: &str) -> [String; 4] {
        let flow = |key, seconds| format!("update @flows_{port} {{ {key} timeout {seconds}s }}");
        let pair = format!("update @pairs_{port} {{ {PAIR} timeout {PAIR_SECONDS}s }}");
        let refused = count_and_drop("security_group");
        let opens = [
            pair.clone(),
            format!("ip protocol tcp {}", flow(FLOW, self.tcp_seconds)),
            format!("ip protocol udp {}", flow(FLOW, self.udp_seconds)),
            format!(
                "ip protocol icmp icmp type echo-request update @pings_{port} {{ {PING} timeout {PING_SECONDS}s }}"
            ),
        ];
        let both = |seconds| format!("{} {}", flow(FLOW, seconds), flow(FLOW_REVERSED, seconds));
        let continues = [
            pair,
            format!("ip protocol tcp {}", both(self.tcp_seconds)),
            format!("ip protocol udp {}", both(self.udp_stream_seconds)),
        ];
        let answers = [
            // It shows no ports, and is of no use without the first.
            "ip frag-off & 0x1fff != 0 return".into(),
            format!(
                "ip protocol tcp tcp flags & (syn | ack) != syn {FLOW_REVERSED} @flows_{port} goto known_{port}"
            ),
            format!("ip protocol udp {FLOW_REVERSED} @flows_{port} goto known_{port}"),
            format!("ip protocol icmp icmp type echo-reply {PING_REVERSED} @pings_{port} return"),
            format!(
                "ip protocol icmp icmp type {{ destination-unreachable, time-exceeded }} {PAIR_QUOTED} @pairs_{port} return"
            ),
            format!("ip protocol != {{ tcp, udp, icmp }} {PAIR_REVERSED} @pairs_{port} goto known_{port}"),
        ];
        let guard = |matches: &[String]| {
            let allowed = matches.iter().map(|matched| format!("{matched} goto new_{port}"));
            answers.iter().cloned().chain(allowed).chain([refused.clone()]).collect::<Vec<_>>()
        };
        [
            chain(&format!("new_{port}"), &opens),
            chain(&format!("known_{port}"), &continues),
            chain(&format!("ingress_{port}"), &guard(&self.ingress)),
            chain(&format!("egress_{port}"), &guard(&self.egress)),
        ]
    }
}

/// No rule of the port may jump to `old` any more. Flows that it remembers outlast a change of groups.
pub fn change(port: &str, old: Option<&Firewall>, new: Option<&Firewall>) -> Vec<String> {
    let chains = ["ingress", "egress", "new", "known"].map(|name| format!("{name}_{port}"));
    let sets = [
        ("flows", "type ipv4_addr . ipv4_addr . inet_proto . inet_service . inet_service".into()),
        ("pings", format!("typeof {PING}")),
        ("pairs", format!("typeof {PAIR}")),
    ];
    let mut lines = Vec::new();
    match (old, new) {
        (None, None) => {}
        (None, Some(_)) => lines.extend(sets.map(|(name, key)| {
            format!("add set {TABLE} {name}_{port} {{ {key}; flags dynamic, timeout; }}")
        })),
        (Some(_), Some(_)) => lines.extend(chains.map(|name| format!("flush chain {TABLE} {name}"))),
        (Some(_), None) => {
            lines.extend(chains.iter().flat_map(|name| delete_chain(name)));
            lines.extend(sets.map(|(name, _)| format!("delete set {TABLE} {name}_{port}")));
        }
    }
    lines.extend(new.into_iter().flat_map(|firewall| firewall.chains(port)));
    lines
}

/// The addresses in each group that a rule names, by the name of its set.
pub fn members(cloud: &Cloud) -> BTreeMap<String, BTreeSet<Ipv4Addr>> {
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

fn matching(rule: &Rule, far_end: &str) -> String {
    let parts = [
        rule.cidr.map(|cidr| format!("ip {far_end} {cidr}")),
        rule.group.as_ref().map(|group| format!("ip {far_end} @{}", set_of(group))),
        rule.protocol.map(|protocol| format!("ip protocol {}", protocol as u8)),
        rule.ports.map(|Ports { first, last }| format!("th dport >= {first} th dport <= {last}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
