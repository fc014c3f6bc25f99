//! The VPC's switch, as nftables rules at each port's ingress.
//!
//! Frames go from port to port and never meet an IP stack, so the VPC leaves TTL alone
//! and passes fragments as they are. Only ARP requests go up, to be answered by the kernel's proxy ARP.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use serde_json::Value;

use super::plan::{Plan, Port, Role};
use super::shaper::Shaper;
use super::{GATEWAY_MAC, GATEWAY_PORT, firewall, vlans};
use crate::os::tools;

pub const TABLE: &str = "netdev vpc";

const DROP_REASONS: [&str; 9] = [
    "source_check",
    "no_public_address",
    "no_owner",
    "no_route",
    "wrong_router_mac",
    "arp_unanswered",
    "not_ipv4",
    "unknown_vlan",
    "security_group",
];

pub fn count_and_drop(reason: &str) -> String {
    format!("counter name {reason} drop")
}

pub fn chain(name: &str, rules: &[String]) -> String {
    format!("table {TABLE} {{\n chain {name} {{\n  {}\n }}\n}}", rules.join("\n  "))
}

fn ingress(device: &str) -> String {
    format!(r#"type filter hook ingress device "{device}" priority 0; policy drop;"#)
}

/// What does not depend on the ports. `routers` are the addresses that the gateway namespace answers for.
pub fn base(routers: &[Ipv4Addr]) -> Vec<String> {
    let mut lines = vec![
        format!("add table {TABLE}"),
        format!("add map {TABLE} deliver {{ type ipv4_addr : verdict; }}"),
        format!("add set {TABLE} cidrs {{ type ipv4_addr; flags interval; }}"),
    ];
    lines.extend(
        ["assigned", "public", "routers"].map(|set| format!("add set {TABLE} {set} {{ type ipv4_addr; }}")),
    );
    lines.extend(routers.iter().map(|router| format!("add element {TABLE} routers {{ {router} }}")));
    lines.extend(DROP_REASONS.map(|reason| format!("add counter {TABLE} {reason}")));
    lines.push(chain("to_gateway", &[format!(r#"ether daddr set {GATEWAY_MAC} fwd to "{GATEWAY_PORT}""#)]));
    lines.push(chain(
        "foreign",
        &[
            format!("ether type {{ 8021q, 8021ad }} {}", count_and_drop("unknown_vlan")),
            count_and_drop("not_ipv4"),
        ],
    ));
    lines.push(chain(
        "switch",
        &[
            "ip daddr vmap @deliver".into(),
            "ip daddr @routers goto to_gateway".into(),
            format!("ip daddr @cidrs {}", count_and_drop("no_owner")),
            "ip saddr @public goto to_gateway".into(),
            count_and_drop("no_public_address"),
        ],
    ));
    lines.push(chain(
        "from_gateway",
        &[
            ingress(GATEWAY_PORT),
            "ip daddr @public ip daddr vmap @deliver".into(),
            "ip saddr @routers ip daddr vmap @deliver".into(),
            format!("ip daddr @cidrs {}", count_and_drop("no_public_address")),
            count_and_drop("no_route"),
        ],
    ));
    lines
}

/// One transaction that leads from `old` to `new`. It touches only what differs, so traffic never meets a gap.
pub fn change(old: &Plan, new: &Plan) -> Vec<String> {
    let (before, after) = (elements(old), elements(new));
    let mut lines = Vec::new();
    let (old_shapers, shapers) = (old.shapers(), new.shapers());
    lines.extend(shapers.difference(&old_shapers).flat_map(|shaper| add_shaper(*shaper)));
    let groups = new.members.keys().filter(|set| !old.members.contains_key(*set));
    lines.extend(groups.map(|set| format!("add set {TABLE} {set} {{ type ipv4_addr; }}")));
    for (name, port) in &new.ports {
        match old.ports.get(name) {
            None => lines.extend(add_port(name, port)),
            Some(before) if before.shaper != port.shaper || before.firewall != port.firewall => {
                lines.extend(["from", "to"].map(|side| format!("flush chain {TABLE} {side}_{name}")));
            }
            Some(_) => continue,
        }
        let earlier = old.ports.get(name).and_then(|before| before.firewall.as_ref());
        lines.extend(firewall::change(name, earlier, port.firewall.as_ref()));
        lines.extend(port_rules(name, port));
    }
    lines.extend(
        before.difference(&after).map(|e| format!("delete element {TABLE} {} {{ {} }}", e.set, e.key)),
    );
    lines.extend(
        after
            .difference(&before)
            .map(|e| format!("add element {TABLE} {} {{ {}{} }}", e.set, e.key, e.value)),
    );
    for (name, port) in old.ports.iter().filter(|(name, _)| !new.ports.contains_key(*name)) {
        lines.extend(delete_port(name, port));
    }
    lines
        .extend(old_shapers.difference(&shapers).flat_map(|shaper| delete_chains(&format!("group{shaper}"))));
    for shaper in shapers.iter().filter(|shaper| exits(old, **shaper) != exits(new, **shaper)) {
        lines.push(format!("flush chain {TABLE} to_group{shaper}"));
        lines.push(chain(&format!("to_group{shaper}"), &exits(new, *shaper)));
    }
    lines
}

fn add_port(name: &str, port: &Port) -> Vec<String> {
    let mut lines = vec![
        format!("add set {TABLE} own_{name} {{ type ipv4_addr; }}"),
        chain(&format!("from_{name}"), &[ingress(name)]),
    ];
    match &port.role {
        Role::Plain => {}
        Role::Trunk => lines.push(format!("add map {TABLE} vlans_{name} {{ typeof vlan id : verdict; }}")),
        Role::Branch(vlan) => {
            let onward = format!(r#"fwd to "{}""#, vlans::tagger(name));
            lines.push(chain(
                &format!("untag_{name}"),
                &[if vlan.by_kernel { "accept".into() } else { onward }],
            ));
        }
    }
    lines
}

fn delete_port(name: &str, port: &Port) -> Vec<String> {
    let mut lines = delete_chains(name);
    lines.push(format!("delete set {TABLE} own_{name}"));
    lines.extend(firewall::change(name, port.firewall.as_ref(), None));
    match port.role {
        Role::Plain => {}
        Role::Trunk => lines.push(format!("delete map {TABLE} vlans_{name}")),
        Role::Branch(_) => lines.extend(delete_chain(&format!("untag_{name}"))),
    }
    lines
}

fn delete_chains(name: &str) -> Vec<String> {
    ["from", "to"].iter().flat_map(|side| delete_chain(&format!("{side}_{name}"))).collect()
}

pub fn delete_chain(name: &str) -> [String; 2] {
    ["flush", "delete"].map(|verb| format!("{verb} chain {TABLE} {name}"))
}

fn add_shaper(shaper: Shaper) -> [String; 2] {
    [
        chain(&format!("from_group{shaper}"), &[ingress(&shaper.vpc_end()), "goto switch".into()]),
        chain(&format!("to_group{shaper}"), &[ingress(&shaper.node_end())]),
    ]
}

/// The rules that take a frame from a shaper to its port.
fn exits(plan: &Plan, shaper: Shaper) -> Vec<String> {
    let ports = plan.ports.iter().filter(|(_, port)| port.shaper == Some(shaper));
    ports.map(|(name, port)| format!(r#"ether daddr {} fwd to "{name}""#, port.mac)).collect()
}

fn port_rules(name: &str, port: &Port) -> [String; 2] {
    let Port { mac, segment, .. } = port;
    let (cidr, router, router_mac) = (segment.cidr, segment.router, &segment.router_mac);
    let spoofed = count_and_drop("source_check");
    let (onward, device) = match port.shaper {
        Some(shaper) => (format!(r#"fwd to "{}""#, shaper.node_end()), shaper.vpc_end()),
        None => ("goto switch".into(), name.into()),
    };
    let mut from = Vec::new();
    from.extend((port.role == Role::Trunk).then(|| format!("vlan id vmap @vlans_{name}")));
    from.extend([
        "ether type != { ip, arp } goto foreign".into(),
        format!("ether saddr != {mac} {spoofed}"),
        format!("ip saddr != @own_{name} {spoofed}"),
        format!("meta protocol ip ether daddr != {router_mac} {}", count_and_drop("wrong_router_mac")),
    ]);
    let guard = |side| port.firewall.as_ref().map(|_| format!("meta protocol ip jump {side}_{name}"));
    from.extend(guard("egress"));
    from.extend([
        format!("meta protocol ip {onward}"),
        format!("arp saddr ether != {mac} {spoofed}"),
        // A probe for a duplicate address claims no source.
        format!("arp saddr ip 0.0.0.0 {}", count_and_drop("arp_unanswered")),
        format!("arp saddr ip != @own_{name} {spoofed}"),
        format!("arp operation request arp daddr ip {router} accept"),
        format!(
            "arp operation request arp daddr ip {cidr} arp daddr ip @assigned arp daddr ip != @own_{name} accept"
        ),
    ]);
    // For the socket of `eniac-sim arp`.
    from.extend(port.vlan().map(|_| {
        format!("ether daddr {router_mac} arp operation reply arp daddr ether {router_mac} arp daddr ip {router} accept")
    }));
    from.push(count_and_drop("arp_unanswered"));
    let deliver = format!(r#"ether saddr set {router_mac} ether daddr set {mac} fwd to "{device}""#);
    let to: Vec<_> = guard("ingress").into_iter().chain([deliver]).collect();
    [chain(&format!("to_{name}"), &to), chain(&format!("from_{name}"), &from)]
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Element {
    set: String,
    key: String,
    value: String,
}

/// Prefixes are listed address by address: hash sets, unlike interval sets, stay exact while they change.
fn elements(plan: &Plan) -> BTreeSet<Element> {
    let member = |set: &str, key: String| Element { set: set.into(), key, value: String::new() };
    let mut elements = BTreeSet::new();
    elements.extend(plan.cidrs.iter().map(|cidr| member("cidrs", cidr.to_string())));
    elements.extend(plan.public.iter().map(|address| member("public", address.to_string())));
    for (set, addresses) in &plan.members {
        elements.extend(addresses.iter().map(|address| member(set, address.to_string())));
    }
    for (name, port) in &plan.ports {
        elements.extend(port.vlan().map(|vlan| Element {
            value: format!(" : goto untag_{name}"),
            ..member(&format!("vlans_{}", vlan.trunk), vlan.id.to_string())
        }));
        for address in &port.owned {
            elements.insert(member(&format!("own_{name}"), address.to_string()));
            elements.insert(member("assigned", address.to_string()));
            elements.insert(Element {
                value: format!(" : goto to_{name}"),
                ..member("deliver", address.to_string())
            });
        }
    }
    elements
}

/// Packets dropped, by reason. Call it in the switch's namespace.
pub fn dropped() -> Result<BTreeMap<String, u64>> {
    let listing: Value = serde_json::from_str(&tools::run("nft", &["--json", "list", "counters"], "")?)?;
    let entries = listing["nftables"].as_array().context("nft listed no counters")?;
    let counters = entries.iter().filter_map(|entry| entry.get("counter"));
    Ok(counters
        .filter_map(|counter| Some((counter["name"].as_str()?.into(), counter["packets"].as_u64()?)))
        .collect())
}
