//! Implements the VPC's switch as nftables rules on the ingress hook of each *port*, the switch's device for
//! an ENI or a host.
//!
//! Frames are forwarded from port to port without entering an IP stack, so the VPC does not change the TTL or
//! reassemble fragments. Only ARP requests are passed up, for the kernel's proxy ARP to answer, and neighbour
//! solicitations, for `neighbours` to answer.
//!
//! A packet enters the chain `from_PORT`, which runs the source check and the egress rules of the security
//! groups. The chain `switch` looks up its destination, and `to_PORT` runs the ingress rules and delivers it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use serde_json::Value;

use super::keys::{Family, Key};
use super::links::{INTERNET_GATEWAY_MAC, INTERNET_GATEWAY_PORT};
use super::nft::{TABLE, chain, count_and_drop, delete_chain};
use super::shaper::Shaper;
use super::topology::{Port, Role, Topology};
use super::{firewall, vlans};
use crate::os::tools;
use crate::scenario::VPC_RANGE;

/// The names of the counters of dropped packets, which `eniac-sim state` prints.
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

fn ingress_hook(device: &str) -> String {
    format!(r#"type filter hook ingress device "{device}" priority 0; policy drop;"#)
}

/// The commands that create the sets and chains that do not depend on the ports. `gateway_addresses` are the
/// addresses that the internet gateway's namespace answers for.
pub fn base(gateway_addresses: &[Ipv4Addr], ipv6: bool) -> Vec<String> {
    // `cidrs` holds the VPC's ranges, and `deliver` maps each address to the chain of its port. `assigned`
    // holds the IPv4 addresses of all ports, `public` the addresses that may reach the internet, and
    // `routers` the gateway addresses. `behind_nat` holds the subnets that have a NAT gateway. The chain
    // `foreign` drops frames of an unsupported EtherType.
    let mut lines = vec![
        format!("add table {TABLE}"),
        format!("add set {TABLE} cidrs {{ type ipv4_addr; flags interval; }}"),
        format!("add set {TABLE} behind_nat {{ type ipv4_addr; flags interval; }}"),
    ];
    lines.extend(Key::all(ipv6).map(|key| {
        format!("add map {TABLE} {} {{ type {} : verdict; }}", key.set_name("deliver"), key.data_type())
    }));
    lines.extend(
        ["assigned", "public", "routers"].map(|set| format!("add set {TABLE} {set} {{ type ipv4_addr; }}")),
    );
    lines.extend(
        gateway_addresses.iter().map(|gateway| format!("add element {TABLE} routers {{ {gateway} }}")),
    );
    lines.extend(DROP_REASONS.map(|reason| format!("add counter {TABLE} {reason}")));
    lines.push(chain(
        "to_gateway",
        &[format!(r#"ether daddr set {INTERNET_GATEWAY_MAC} fwd to "{INTERNET_GATEWAY_PORT}""#)],
    ));
    lines.push(chain(
        "foreign",
        &[
            format!("ether type {{ 8021q, 8021ad }} {}", count_and_drop("unknown_vlan")),
            count_and_drop("not_ipv4"),
        ],
    ));
    lines.push(chain("from_gateway", &[ingress_hook(INTERNET_GATEWAY_PORT)]));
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
            "ip saddr @behind_nat goto to_gateway".into(),
            count_and_drop("no_public_address"),
        ],
    ));
    lines.push(chain(
        "from_gateway",
        &[
            "ip daddr @public ip daddr vmap @deliver".into(),
            "ip daddr @behind_nat ip daddr vmap @deliver".into(),
            "ip saddr @routers ip daddr vmap @deliver".into(),
            format!("ip daddr @cidrs {}", count_and_drop("no_public_address")),
            count_and_drop("no_route"),
        ],
    ));
    lines
}

/// The IPv6 rules. IPv6 has no NAT, so every address of the VPC may reach the internet.
fn base_ipv6() -> [String; 2] {
    let deliver = || Family::Ipv6.keys().iter().map(|key| key.look_up("daddr", "vmap", "deliver"));
    let drop_unowned = format!("ip6 daddr {VPC_RANGE} {}", count_and_drop("no_owner"));
    let outward = [drop_unowned.clone(), format!("ip6 saddr {VPC_RANGE} goto to_gateway")];
    let inward = deliver().map(|rule| format!("ip6 daddr {VPC_RANGE} {rule}"));
    // The internet gateway's own multicast is not test traffic, so it is dropped without being counted.
    let rest = [drop_unowned, "ip6 daddr ff00::/8 drop".into()];
    [
        chain("switch", &deliver().chain(outward).collect::<Vec<_>>()),
        chain("from_gateway", &inward.chain(rest).collect::<Vec<_>>()),
    ]
}

fn add_sets(name: &str, ipv6: bool) -> impl Iterator<Item = String> {
    Key::all(ipv6)
        .map(move |key| format!("add set {TABLE} {} {{ type {}; }}", key.set_name(name), key.data_type()))
}

/// The commands, for one transaction, that change the rules from `old` to `new`. They touch only what
/// differs, so other traffic is never interrupted.
pub fn update_commands(old: &Topology, new: &Topology) -> Vec<String> {
    let before = elements(old);
    let after = elements(new);
    let mut lines = Vec::new();
    let old_shapers = old.shapers();
    let shapers = new.shapers();
    lines.extend(shapers.difference(&old_shapers).flat_map(|shaper| add_shaper(*shaper)));
    let groups = new.group_members.keys().filter(|set| !old.group_members.contains_key(*set));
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
        lines.extend(firewall::update_commands(name, earlier, port.firewall.as_ref(), new.ipv6));
        lines.extend(port_rules(name, port, new.ipv6));
    }
    lines.extend(
        before
            .difference(&after)
            .map(|element| format!("delete element {TABLE} {} {{ {} }}", element.set, element.key)),
    );
    lines.extend(after.difference(&before).map(|element| {
        format!("add element {TABLE} {} {{ {}{} }}", element.set, element.key, element.value)
    }));
    for (name, port) in old.ports.iter().filter(|(name, _)| !new.ports.contains_key(*name)) {
        lines.extend(delete_port(name, port, new.ipv6));
    }
    lines
        .extend(old_shapers.difference(&shapers).flat_map(|shaper| delete_chains(&format!("group{shaper}"))));
    for shaper in
        shapers.iter().filter(|shaper| shaper_exit_rules(old, **shaper) != shaper_exit_rules(new, **shaper))
    {
        lines.push(format!("flush chain {TABLE} to_group{shaper}"));
        lines.push(chain(&format!("to_group{shaper}"), &shaper_exit_rules(new, *shaper)));
    }
    lines
}

fn add_port(name: &str, port: &Port, ipv6: bool) -> Vec<String> {
    let mut lines: Vec<_> = add_sets(&format!("own_{name}"), ipv6).collect();
    lines.push(chain(&format!("from_{name}"), &[ingress_hook(name)]));
    match &port.role {
        Role::Plain => {}
        Role::Trunk => lines.push(format!("add map {TABLE} vlans_{name} {{ typeof vlan id : verdict; }}")),
        Role::Branch(vlan) => {
            let forward = format!(r#"fwd to "{}""#, vlans::tagger(name));
            lines.push(chain(
                &format!("untag_{name}"),
                &[if vlan.is_kernel_device { "accept".into() } else { forward }],
            ));
        }
    }
    lines
}

fn delete_port(name: &str, port: &Port, ipv6: bool) -> Vec<String> {
    let mut lines = delete_chains(name);
    lines.extend(
        Key::all(ipv6).map(|key| format!("delete set {TABLE} {}", key.set_name(&format!("own_{name}")))),
    );
    lines.extend(firewall::update_commands(name, port.firewall.as_ref(), None, ipv6));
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

fn add_shaper(shaper: Shaper) -> [String; 2] {
    [
        chain(&format!("from_group{shaper}"), &[ingress_hook(&shaper.vpc_end()), "goto switch".into()]),
        chain(&format!("to_group{shaper}"), &[ingress_hook(&shaper.node_end())]),
    ]
}

/// The rules that forward a frame from a shaper (a bandwidth group's rate limiter) to the port that has the
/// frame's destination MAC.
fn shaper_exit_rules(topology: &Topology, shaper: Shaper) -> Vec<String> {
    let ports = topology.ports.iter().filter(|(_, port)| port.shaper == Some(shaper));
    ports.map(|(name, port)| format!(r#"ether daddr {} fwd to "{name}""#, port.mac)).collect()
}

/// The port's two chains: `to_PORT` for packets to its ENI or host, and `from_PORT` for packets from there.
fn port_rules(name: &str, port: &Port, ipv6: bool) -> [String; 2] {
    let Port { mac, segment, .. } = port;
    let cidr = segment.cidr;
    let gateway = segment.gateway;
    let gateway_mac = &segment.gateway_mac;
    let drop_spoofed = count_and_drop("source_check");
    let (forward, device) = match port.shaper {
        Some(shaper) => (format!(r#"fwd to "{}""#, shaper.node_end()), shaper.vpc_end()),
        None => ("goto switch".into(), name.into()),
    };
    let mut from = Vec::new();
    if port.role == Role::Trunk {
        from.push(format!("vlan id vmap @vlans_{name}"));
    }
    let drop_not_ipv4 = count_and_drop("not_ipv4");
    let solicitation = "meta protocol ip6 icmpv6 type nd-neighbor-solicit";
    from.push(format!("ether type != {{ ip, arp{} }} goto foreign", if ipv6 { ", ip6" } else { "" }));
    if ipv6 {
        from.extend([
            // A probe for duplicate addresses has no source address, so it does not count as spoofed.
            format!("ip6 saddr :: ip6 daddr ff02::/16 {drop_not_ipv4}"),
            format!("{solicitation} ether saddr {mac} accept"),
            format!("{solicitation} {drop_spoofed}"),
            format!("ip6 daddr {{ ff00::/8, fe80::/10 }} {drop_not_ipv4}"),
        ]);
    }
    from.push(format!("ether saddr != {mac} {drop_spoofed}"));
    let jump_to_firewall = |family: Family, side| {
        let chain = family.name(&format!("{side}_{name}"));
        port.firewall.as_ref().map(|_| format!("meta protocol {} jump {chain}", family.header()))
    };
    for family in Family::all(ipv6) {
        let not_owned = family.keys().iter().map(|key| key.look_up("saddr", "!=", &format!("own_{name}")));
        let packet = format!("meta protocol {}", family.header());
        from.push(format!("{} {drop_spoofed}", not_owned.collect::<Vec<_>>().join(" ")));
        from.push(format!("{packet} ether daddr != {gateway_mac} {}", count_and_drop("wrong_router_mac")));
        if let Some(jump) = jump_to_firewall(family, "egress") {
            from.push(jump);
        }
        from.push(format!("{packet} {forward}"));
    }
    from.extend([
        format!("arp saddr ether != {mac} {drop_spoofed}"),
        // A probe for duplicate addresses has no source address, so it does not count as spoofed.
        format!("arp saddr ip 0.0.0.0 {}", count_and_drop("arp_unanswered")),
        format!("arp saddr ip != @own_{name} {drop_spoofed}"),
        format!("arp operation request arp daddr ip {gateway} accept"),
        format!(
            "arp operation request arp daddr ip {cidr} arp daddr ip @assigned arp daddr ip != @own_{name} accept"
        ),
    ]);
    // Accept a branch's ARP replies, so that the socket of `eniac-sim arp` receives them.
    if port.vlan().is_some() {
        from.push(format!("ether daddr {gateway_mac} arp operation reply arp daddr ether {gateway_mac} arp daddr ip {gateway} accept"));
    }
    from.push(count_and_drop("arp_unanswered"));
    let deliver = format!(r#"ether saddr set {gateway_mac} ether daddr set {mac} fwd to "{device}""#);
    let to: Vec<_> =
        Family::all(ipv6).filter_map(|family| jump_to_firewall(family, "ingress")).chain([deliver]).collect();
    [chain(&format!("to_{name}"), &to), chain(&format!("from_{name}"), &from)]
}

/// An element of an nftables set or map. `value` is empty for a set.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Element {
    set: String,
    key: String,
    value: String,
}

fn elements(topology: &Topology) -> BTreeSet<Element> {
    let member = |set: &str, key: String| Element { set: set.into(), key, value: String::new() };
    let address_element = |set: &str, destination: &IpNet| {
        member(&Key::of(*destination).set_name(set), destination.addr().to_string())
    };
    let mut elements = BTreeSet::new();
    elements.extend(topology.cidrs.iter().map(|cidr| member("cidrs", cidr.to_string())));
    elements.extend(topology.behind_nat.iter().map(|cidr| member("behind_nat", cidr.to_string())));
    elements.extend(topology.public.iter().map(|address| member("public", address.to_string())));
    for (set, addresses) in &topology.group_members {
        elements.extend(addresses.iter().map(|destination| address_element(set, destination)));
    }
    for (name, port) in &topology.ports {
        if let Some(vlan) = port.vlan() {
            elements.insert(Element {
                value: format!(" : goto untag_{name}"),
                ..member(&format!("vlans_{}", vlan.trunk), vlan.id.to_string())
            });
        }
        for destination in &port.owned {
            elements.insert(address_element(&format!("own_{name}"), destination));
            if destination.addr().is_ipv4() {
                elements.insert(address_element("assigned", destination));
            }
            elements.insert(Element {
                value: format!(" : goto to_{name}"),
                ..address_element("deliver", destination)
            });
        }
    }
    elements
}

/// The number of dropped packets, by reason. Call this function in the switch's namespace.
pub fn dropped() -> Result<BTreeMap<String, u64>> {
    let listing: Value = serde_json::from_str(&tools::run("nft", &["--json", "list", "counters"], "")?)?;
    let entries = listing["nftables"].as_array().context("nft listed no counters")?;
    let counters = entries.iter().filter_map(|entry| entry.get("counter"));
    Ok(counters
        .filter_map(|counter| Some((counter["name"].as_str()?.into(), counter["packets"].as_u64()?)))
        .collect())
}
