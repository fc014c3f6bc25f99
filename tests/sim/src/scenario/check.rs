//! Validates a scenario beyond its syntax. `cloud::launch` validates the nodes' ENI layouts.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail, ensure};
use ipnet::Ipv4Net;

use super::pairs::check_variable;
use super::{Host, INTERNET_GATEWAY, Rule, Scenario};

pub fn check(scenario: &Scenario) -> Result<()> {
    check_network(scenario)?;
    ensure!(!scenario.nodes.is_empty(), "there is no node; add a [[node]] with a name, type and subnet");

    let machines =
        scenario.nodes.iter().map(|node| &node.name).chain(scenario.hosts.iter().map(|host| &host.name));
    check_names("node or host", machines)?;
    check_names("eniconfig", scenario.eniconfigs.iter().map(|config| &config.name))?;
    check_names("security group", scenario.security_groups.iter().map(|group| &group.id))?;
    check_names("instance type", scenario.instance_types.iter().map(|declared| &declared.name))?;
    let nat_gateways: BTreeSet<_> = scenario.subnets.iter().filter_map(|subnet| subnet.nat_gateway).collect();
    if let Some(address) =
        nat_gateways.iter().find(|address| scenario.vpc.cidrs.iter().any(|cidr| cidr.contains(*address)))
    {
        bail!("the nat_gateway {address} is in the VPC; give its public address, such as 203.0.113.1");
    }
    check_unique("host address", scenario.hosts.iter().map(|host| host.address).chain(nat_gateways))?;

    for node in &scenario.nodes {
        for (name, value) in &node.env {
            check_variable(name, value).with_context(|| format!("node {}", node.name))?;
        }
    }
    for group in &scenario.security_groups {
        group.rules().try_for_each(Rule::check).with_context(|| format!("security group {}", group.id))?;
    }
    for host in &scenario.hosts {
        check_host(scenario, host).with_context(|| format!("host {}", host.name))?;
    }
    for declared in &scenario.instance_types {
        ensure!(
            declared.addresses_per_interface > 0
                && declared.cards.iter().all(|card| (1..=255).contains(&card.slots)),
            "instance type {} has no capacity; give it addresses_per_interface above 0 and cards of 1 to 255 slots",
            declared.name
        );
    }
    Ok(())
}

/// Allows only simple characters, because names become parts of paths and of `ip -batch` lines.
pub fn check_name(what: &str, name: &str) -> Result<()> {
    ensure!(
        name.len() <= 64
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
        "{name:?} cannot name a {what}; use up to 64 letters, digits, '-', '_' and '.', starting with a letter or digit"
    );
    Ok(())
}

pub fn check_vpc_cidr(cidr: Ipv4Net, others: &[Ipv4Net]) -> Result<()> {
    check_cidr(cidr)?;
    if let Some(other) = others.iter().find(|other| overlap(cidr, **other)) {
        bail!("{cidr} overlaps the VPC's {other}; choose another range");
    }
    ensure!(
        !is_special(cidr.addr()) && !cidr.contains(&INTERNET_GATEWAY),
        "{cidr} is reserved; choose a private range"
    );
    Ok(())
}

fn check_network(scenario: &Scenario) -> Result<()> {
    let cidrs = &scenario.vpc.cidrs;
    ensure!(!cidrs.is_empty(), r#"the VPC has no range; set cidrs = ["10.0.0.0/16"] under [vpc]"#);
    check_name("VPC", &scenario.vpc.id)?;
    for (index, cidr) in cidrs.iter().enumerate() {
        check_vpc_cidr(*cidr, &cidrs[..index])?;
    }
    check_names("subnet", scenario.subnets.iter().map(|subnet| &subnet.id))?;
    for (index, subnet) in scenario.subnets.iter().enumerate() {
        let id = &subnet.id;
        let cidr = subnet.cidr;
        check_cidr(cidr).with_context(|| format!("subnet {id}"))?;
        check_name("zone", &subnet.zone)?;
        ensure!(
            cidrs.iter().any(|range| range.contains(&cidr)),
            "subnet {id} ({cidr}) is outside the VPC; move it, or add its range to the VPC's cidrs"
        );
        if let Some(other) = scenario.subnets[..index].iter().find(|other| overlap(cidr, other.cidr)) {
            bail!("subnet {id} ({cidr}) overlaps {} ({}); move one of them", other.id, other.cidr);
        }
    }
    Ok(())
}

fn check_cidr(cidr: Ipv4Net) -> Result<()> {
    ensure!(cidr == cidr.trunc(), "{cidr} has host bits set; write {}", cidr.trunc());
    ensure!((16..=28).contains(&cidr.prefix_len()), "AWS refuses the size of {cidr}; use /16 to /28");
    Ok(())
}

fn check_host(scenario: &Scenario, host: &Host) -> Result<()> {
    let address = host.address;
    let Some(id) = &host.subnet else {
        ensure!(
            !scenario.vpc.cidrs.iter().any(|cidr| cidr.contains(&address)),
            "{address} is inside the VPC; name its subnet, or choose an address outside"
        );
        ensure!(
            !is_special(address) && address != INTERNET_GATEWAY,
            "{address} is reserved; choose another, such as 198.51.100.10"
        );
        return Ok(());
    };
    ensure!(!host.routed, "a routed host is outside the VPC; remove either `routed` or `subnet`");
    let subnet = scenario.subnet(id).with_context(|| format!("there is no subnet {id}; add a [[subnet]]"))?;
    ensure!(
        subnet.can_assign(address),
        "{address} is not usable in {id}; choose one in {}, other than the first four and the last",
        subnet.cidr
    );
    Ok(())
}

fn check_names<'a>(what: &str, names: impl Iterator<Item = &'a String> + Clone) -> Result<()> {
    names.clone().try_for_each(|name| check_name(what, name))?;
    check_unique(what, names)
}

fn check_unique<T: Ord + Display>(what: &str, items: impl Iterator<Item = T>) -> Result<()> {
    let mut seen = BTreeSet::new();
    for item in items {
        ensure!(!seen.contains(&item), "the {what} {item} appears twice; change one");
        seen.insert(item);
    }
    Ok(())
}

/// Whether Linux would refuse to route the address as ordinary unicast.
fn is_special(address: Ipv4Addr) -> bool {
    !(1..224).contains(&address.octets()[0]) || address.is_loopback() || address.is_link_local()
}

fn overlap(a: Ipv4Net, b: Ipv4Net) -> bool {
    a.contains(&b) || b.contains(&a)
}
