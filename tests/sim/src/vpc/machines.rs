//! The network settings that a node's or host's own OS would make.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::plan::{Port, Setup};
use super::{GATEWAY, JUMBO_MTU};
use crate::os::netns::Netns;

/// The least helpful settings that a distribution ships, whatever the namespace inherited from the host.
pub fn boot_node(node: &Netns) -> Result<()> {
    node.sysctls(&[("ipv4/ip_forward", 0)])?;
    for scope in ["all", "default"] {
        let settings = [
            ("rp_filter", 1),
            ("forwarding", 0),
            ("accept_local", 0),
            ("arp_announce", 0),
            ("arp_ignore", 0),
            ("ignore_routes_with_linkdown", 0),
            ("proxy_arp", 0),
            ("route_localnet", 0),
        ];
        let names = settings.map(|(name, value)| (format!("ipv4/conf/{scope}/{name}"), value));
        node.sysctls(&names.each_ref().map(|(name, value)| (name.as_str(), *value)))?;
    }
    Ok(())
}

/// The `ip` commands that bring up a port's device in its machine.
pub fn setup(port: &Port) -> Vec<String> {
    let (link, cidr, router) = (&port.link, port.segment.cidr, port.segment.router);
    let length = cidr.prefix_len();
    let by_dhcp = |address, metric: u32| {
        vec![
            format!("link set {link} mtu {JUMBO_MTU} up"),
            format!("address add {address}/{length} dev {link} metric {metric}"),
            format!("route append default via {router} dev {link} proto dhcp src {address} metric {metric}"),
        ]
    };
    match port.setup {
        Setup::Untouched => Vec::new(),
        Setup::Primary(address) => by_dhcp(address, 512),
        Setup::Secondary { address, card, device } => {
            // The numbering of systemd-networkd on EKS's AL2023.
            let (metric, table) = (512 + 100 * card + device, 10_000 + 100 * card + device);
            let mut lines = by_dhcp(address, metric);
            lines.extend([
                format!("route add {cidr} dev {link} table {table}"),
                format!("route add default via {router} dev {link} table {table}"),
                format!("rule add from {address} lookup {table} priority 32765"),
            ]);
            lines
        }
        Setup::Host(address) => vec![
            format!("link set {link} name eth0"),
            format!("link set eth0 mtu {JUMBO_MTU} up"),
            format!("address add {address}/{length} dev eth0"),
            format!("route add default via {router} dev eth0 onlink"),
        ],
    }
}

pub fn setup_internet_host(address: Ipv4Addr) -> [String; 3] {
    [
        "link set eth0 up".into(),
        format!("address add {address}/32 dev eth0"),
        format!("route add default via {GATEWAY} dev eth0 onlink"),
    ]
}
