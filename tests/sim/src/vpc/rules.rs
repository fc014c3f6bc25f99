//! The VPC's switch, as nftables rules at each port's ingress.
//!
//! Frames go from port to port and never meet an IP stack, so the VPC leaves TTL alone
//! and passes fragments as they are. Only ARP requests go up, to be answered by the kernel's proxy ARP,
//! and neighbour solicitations, for `neighbours`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde_json::Value;

use super::keys::{Family, Key};
use super::plan::{Plan, Port, Role};
use super::shaper::Shaper;
use super::{GATEWAY_MAC, GATEWAY_PORT, firewall, vlans};
use crate::os::tools;
use crate::scenario::VPC_RANGE;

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
pub fn base(routers: &[Ipv4Addr], ipv6: bool) -> Vec<String> {
    let mut lines = vec![
        format!("add table {TABLE}"),
        format!("add set {TABLE} cidrs {{ type ipv4_addr; flags interval; }}"),
    ];
    lines.extend(Key::all(ipv6).map(|key| {
        format!("add map {TABLE} {} {{ type {} : verdict; }}", key.set("deliver"), key.data_type())
    }));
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
    lines.push(chain("from_gateway", &[ingress(GATEWAY_PORT)]));
    if ipv6 {
        lines.extend(base_ipv6());
    }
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
            "ip daddr @public ip daddr vmap @deliver".into(),
            "ip saddr @routers ip daddr vmap @deliver".into(),
            format!("ip daddr @cidrs {}", count_and_drop("no_public_address")),
            count_and_drop("no_route"),
        ],
    ));
    lines
}

/// Nothing is translated, so every address of the VPC is as good as a public one.
fn base_ipv6() -> [String; 2] {
    let deliver = || Family::Ipv6.keys().iter().map(|key| key.look_up("daddr", "vmap", "deliver"));
    let unowned = format!("ip6 daddr {VPC_RANGE} {}", count_and_drop("no_owner"));
    let outward = [unowned.clone(), format!("ip6 saddr {VPC_RANGE} goto to_gateway")];
    let inward = deliver().map(|rule| format!("ip6 daddr {VPC_RANGE} {rule}"));
    // The gateway's own multicast is no packet of the lab's.
    let rest = [unowned, "ip6 daddr ff00::/8 drop".into()];
    [
        chain("switch", &deliver().chain(outward).collect::<Vec<_>>()),
        chain("from_gateway", &inward.chain(rest).collect::<Vec<_>>()),
    ]
}

fn add_sets(name: &str, ipv6: bool) -> impl Iterator<Item = String> {
    Key::all(ipv6)
        .map(move |key| format!("add set {TABLE} {} {{ type {}; }}", key.set(name), key.data_type()))
}

/// One transaction that leads from `old` to `new`. It touches only what differs, so traffic never meets a gap.
pub fn change(old: &Plan, new: &Plan) -> Vec<String> {
    let (before, after) = (elements(old), elements(new));
    let mut lines = Vec::new();
    let (old_shapers, shapers) = (old.shapers(), new.shapers());
    lines.extend(shapers.difference(&old_shapers).flat_map(|shaper| add_shaper(*shaper)));
    let groups = new.members.keys().filter(|set| !old.members.contains_key(*set));
    lines.extend(groups.flat_map(|set| add_sets(set, new.ipv6)));
    for (name, port) in &new.ports {
        match old.ports.get(name) {
            None => lines.extend(add_port(name, port, new.ipv6)),
            Some(before) if before.shaper != port.shaper || before.firewall != port.firewall => {
                lines.extend(["from", "to"].map(|side| format!("flush chain {TABLE} {side}_{name}")));
            }
            Some(_) => continue,
        }
        let earlier = old.ports.get(name).and_then(|before| before.firewall.as_ref());
        lines.extend(firewall::change(name, earlier, port.firewall.as_ref(), new.ipv6));
        lines.extend(port_rules(name, port, new.ipv6));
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
        lines.extend(delete_port(name, port, new.ipv6));
    }
    lines
        .extend(old_shapers.difference(&shapers).flat_map(|shaper| delete_chains(&format!("group{shaper}"))));
    for shaper in shapers.iter().filter(|shaper| exits(old, **shaper) != exits(new, **shaper)) {
        lines.push(format!("flush chain {TABLE} to_group{shaper}"));
        lines.push(chain(&format!("to_group{shaper}"), &exits(new, *shaper)));
    }
    lines
}

fn add_port(name: &str, port: &Port, ipv6: bool) -> Vec<String> {
    let mut lines: Vec<_> = add_sets(&format!("own_{name}"), ipv6).collect();
    lines.push(chain(&format!("from_{name}"), &[ingress(name)]));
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

fn delete_port(name: &str, port: &Port, ipv6: bool) -> Vec<String> {
    let mut lines = delete_chains(name);
    lines.extend(Key::all(ipv6).map(|key| format!("delete set {TABLE} {}", key.set(&format!("own_{name}")))));
    lines.extend(firewall::change(name, port.firewall.as_ref(), None, ipv6));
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

fn port_rules(name: &str, port: &Port, ipv6: bool) -> [String; 2] {
    let Port { mac, segment, .. } = port;
    let (cidr, router, router_mac) = (segment.cidr, segment.router, &segment.router_mac);
    let spoofed = count_and_drop("source_check");
    let (onward, device) = match port.shaper {
        Some(shaper) => (format!(r#"fwd to "{}""#, shaper.node_end()), shaper.vpc_end()),
        None => ("goto switch".into(), name.into()),
    };
    let mut from = Vec::new();
    from.extend((port.role == Role::Trunk).then(|| format!("vlan id vmap @vlans_{name}")));
    let noise = count_and_drop("not_ipv4");
    let solicitation = "meta protocol ip6 icmpv6 type nd-neighbor-solicit";
    from.push(format!("ether type != {{ ip, arp{} }} goto foreign", if ipv6 { ", ip6" } else { "" }));
    if ipv6 {
        from.extend([
            // A probe for a duplicate address claims no source.
            format!("ip6 saddr :: ip6 daddr ff02::/16 {noise}"),
            format!("{solicitation} ether saddr {mac} accept"),
            format!("{solicitation} {spoofed}"),
            format!("ip6 daddr {{ ff00::/8, fe80::/10 }} {noise}"),
        ]);
    }
    from.push(format!("ether saddr != {mac} {spoofed}"));
    let guard = |family: Family, side| {
        let chain = family.name(&format!("{side}_{name}"));
        port.firewall.as_ref().map(|_| format!("meta protocol {} jump {chain}", family.header()))
    };
    for family in Family::all(ipv6) {
        let foreign = family.keys().iter().map(|key| key.look_up("saddr", "!=", &format!("own_{name}")));
        let packet = format!("meta protocol {}", family.header());
        from.push(format!("{} {spoofed}", foreign.collect::<Vec<_>>().join(" ")));
        from.push(format!("{packet} ether daddr != {router_mac} {}", count_and_drop("wrong_router_mac")));
        from.extend(guard(family, "egress"));
        from.push(format!("{packet} {onward}"));
    }
    from.extend([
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
    let to: Vec<_> =
        Family::all(ipv6).filter_map(|family| guard(family, "ingress")).chain([deliver]).collect();
    [chain(&format!("to_{name}"), &to), chain(&format!("from_{name}"), &from)]
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Element {
    set: String,
    key: String,
    value: String,
}

fn elements(plan: &Plan) -> BTreeSet<Element> {
    let member = |set: &str, key: String| Element { set: set.into(), key, value: String::new() };
    let held = |set: &str, unit: &IpNet| member(&Key::of(*unit).set(set), unit.addr().to_string());
    let mut elements = BTreeSet::new();
    elements.extend(plan.cidrs.iter().map(|cidr| member("cidrs", cidr.to_string())));
    elements.extend(plan.public.iter().map(|address| member("public", address.to_string())));
    for (set, addresses) in &plan.members {
        elements.extend(addresses.iter().map(|unit| held(set, unit)));
    }
    for (name, port) in &plan.ports {
        elements.extend(port.vlan().map(|vlan| Element {
            value: format!(" : goto untag_{name}"),
            ..member(&format!("vlans_{}", vlan.trunk), vlan.id.to_string())
        }));
        for unit in &port.owned {
            elements.insert(held(&format!("own_{name}"), unit));
            elements.extend(unit.addr().is_ipv4().then(|| held("assigned", unit)));
            elements.insert(Element { value: format!(" : goto to_{name}"), ..held("deliver", unit) });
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
