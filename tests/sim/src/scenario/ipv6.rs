//! Whether a lab has IPv6, and the ranges and addresses that follow from its scenario.

use std::net::Ipv6Addr;

use anyhow::{Context, Result};
use ipnet::Ipv6Net;

use super::{Scenario, is_true};

pub const VPC_RANGE: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 0xdb8, 0, 0xa00, 0, 0, 0, 0), 56);
const ROUTED: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, 0);
const INTERNET: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 2, 0, 0, 0, 0, 0);
const SWITCHES: [&str; 2] = ["ENABLE_IPv6", "ENABLE_V6_EGRESS"];

/// `env` is what every node gets beside its own.
pub(super) fn number(scenario: &mut Scenario, env: &[(String, String)]) -> Result<()> {
    let own = scenario.nodes.iter().flat_map(|node| &node.env);
    let mut variables = own.chain(env.iter().map(|(name, value)| (name, value)));
    let asked = variables.any(|(name, value)| SWITCHES.contains(&name.as_str()) && is_true(value));
    if !scenario.vpc.ipv6.unwrap_or(asked) {
        return Ok(());
    }
    scenario.vpc.ipv6_cidr = Some(VPC_RANGE);
    let mut ranges = VPC_RANGE.subnets(64)?;
    for subnet in &mut scenario.subnets {
        let range = ranges.next();
        if subnet.ipv6 != Some(false) {
            let full = || format!("the VPC has no /64 left for {}; give it ipv6 = false", subnet.id);
            subnet.ipv6_cidr = Some(range.with_context(full)?);
        }
    }
    for host in &mut scenario.hosts {
        let subnet = scenario.subnets.iter().find(|subnet| Some(&subnet.id) == host.subnet.as_ref());
        let network = match subnet {
            Some(subnet) => subnet.ipv6_cidr.map(|range| range.network()),
            None => Some(if host.routed { ROUTED } else { INTERNET }),
        };
        // It ends in the IPv4 address, so that it is unique and a test can tell it from the scenario.
        host.ipv6_address =
            network.map(|network| network | Ipv6Addr::from_bits(host.address.to_bits().into()));
    }
    Ok(())
}
