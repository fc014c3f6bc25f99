//! Builds the internet gateway, an ordinary Linux router between the switch (the namespace that forwards the
//! VPC's frames) and the internet hosts. It also answers pings to the subnets' gateway addresses, and does the
//! translation of the NAT gateways.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use anyhow::Result;

use super::links::{INTERNET_GATEWAY_MAC, INTERNET_GATEWAY_PORT, JUMBO_MTU, LINK_LOCAL_GATEWAY};
use super::machines;
use crate::cloud::{Cloud, Faults};
use crate::lab::Lab;
use crate::os::netns::Netns;
use crate::os::tools;
use crate::scenario::{Host, INTERNET_GATEWAY, Subnet};

/// The source address of the internet gateway's ICMPv6 errors.
const INTERNET_GATEWAY6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1);
const MIN_IPV6_MTU: u32 = 1280;

pub struct InternetGateway {
    namespace: Netns,
    /// Each internet host, and the device that leads to it.
    hosts: Vec<(Host, String)>,
    ipv6: bool,
    /// The applied MTU of the internet path, and whether a larger packet gets an ICMP error.
    path: Option<(u32, bool)>,
}

impl InternetGateway {
    pub fn build(lab: &Lab, switch: &Netns, cloud: &Cloud, gateway_addresses: &[Ipv4Addr]) -> Result<Self> {
        let namespace = lab.create_namespace("_gateway")?;
        configure_as_router(&namespace)?;
        // Turn off ICMP rate limits, because a test must receive every ICMP error that it causes.
        namespace.sysctls(&[("ipv4/icmp_ratemask", 0), ("ipv4/icmp_ratelimit", 0)])?;
        let ipv6 = cloud.ipv6_cidr.is_some();
        if ipv6 {
            namespace.enable_ipv6()?;
            namespace.sysctls(&[("ipv6/conf/all/forwarding", 1), ("ipv6/icmp/ratelimit", 0)])?;
        }

        let mut lines = vec![
            format!(
                "link add vpc0 address {INTERNET_GATEWAY_MAC} mtu {JUMBO_MTU} type veth \
                 peer name {INTERNET_GATEWAY_PORT} index 1000 mtu {JUMBO_MTU} netns {}",
                switch.0
            ),
            "link set vpc0 arp off up".into(),
        ];
        lines.extend(gateway_addresses.iter().map(|address| format!("address add {address}/32 dev lo")));
        if ipv6 {
            lines.push(format!("address add {INTERNET_GATEWAY6}/128 dev lo nodad"));
        }
        let internet_hosts: Vec<_> = cloud.hosts.iter().filter(|host| host.is_on_internet()).collect();
        let mut hosts = Vec::new();
        for (serial, host) in internet_hosts.iter().enumerate() {
            let device = format!("inet{serial}");
            let host_namespace = lab.namespace(&host.name).0;
            lines.push(format!(
                "link add {device} mtu {JUMBO_MTU} type veth peer name eth0 mtu 1500 netns {host_namespace}"
            ));
            lines.push(format!("link set {device} up"));
            if ipv6 {
                lines.push(format!("address add {LINK_LOCAL_GATEWAY}/64 dev {device} nodad"));
            }
            hosts.push(((*host).clone(), device));
        }
        namespace.ip(&lines)?;
        let nat_rules: Vec<_> = cloud.subnets.iter().flat_map(nat_gateway_rules).collect();
        if !nat_rules.is_empty() {
            namespace.within(|| tools::nft(&nat_rules))?;
        }
        for host in internet_hosts {
            let host_namespace = lab.namespace(&host.name);
            host_namespace.ip(&machines::setup_internet_host(host.address))?;
            if let Some(address) = host.ipv6_address {
                host_namespace.ip6(&machines::setup_internet_host_ipv6(address))?;
            }
        }
        Ok(Self { namespace, hosts, ipv6, path: None })
    }

    pub fn sync(&mut self, faults: &Faults) -> Result<()> {
        let path = Some((faults.internet_mtu, faults.icmp_too_big));
        if self.path == path {
            return Ok(());
        }
        self.set_path_mtu(INTERNET_GATEWAY.into(), faults.internet_mtu, faults.icmp_too_big)?;
        if self.ipv6 {
            self.set_path_mtu(
                INTERNET_GATEWAY6.into(),
                faults.internet_mtu.max(MIN_IPV6_MTU),
                faults.icmp_too_big,
            )?;
        }
        self.path = path;
        Ok(())
    }

    /// Sets the path MTU for the family of `source`, which is the gateway's own address.
    fn set_path_mtu(&self, source: IpAddr, mtu: u32, sends_too_big: bool) -> Result<()> {
        let (family, default_route, too_big) = match source {
            IpAddr::V4(_) => ("ip", "0.0.0.0/0", "icmp type destination-unreachable icmp code 4"),
            IpAddr::V6(_) => ("ip6", "::/0", "icmpv6 type packet-too-big"),
        };
        let route =
            |to: &str, device: &str| format!("route replace {to} dev {device} src {source} mtu lock {mtu}");
        let mut routes = vec![route(default_route, "vpc0")];
        for (host, device) in &self.hosts {
            let address =
                if source.is_ipv4() { Some(host.address.into()) } else { host.ipv6_address.map(IpAddr::V6) };
            if let Some(address) = address {
                routes.push(route(&address.to_string(), device));
            }
        }
        let mut rules = vec![
            format!("add table {family} gateway"),
            format!("add chain {family} gateway output {{ type filter hook output priority 0; }}"),
            format!("flush chain {family} gateway output"),
        ];
        if !sends_too_big {
            rules.push(format!("add rule {family} gateway output {too_big} drop"));
        }
        self.namespace.within(|| tools::ip(&routes).and_then(|()| tools::nft(&rules)))
    }
}

/// A NAT gateway translates what its subnet sends to the internet, and lets nothing but the replies back in.
fn nat_gateway_rules(Subnet { cidr, nat_gateway, .. }: &Subnet) -> Vec<String> {
    let Some(address) = nat_gateway else { return Vec::new() };
    vec![
        "add table ip nat_gateways".into(),
        "add chain ip nat_gateways outbound { type nat hook postrouting priority srcnat; }".into(),
        "add chain ip nat_gateways inbound { type filter hook forward priority filter; }".into(),
        format!("add rule ip nat_gateways outbound ip saddr {cidr} oifname != vpc0 snat to {address}"),
        format!(
            "add rule ip nat_gateways inbound ip daddr {cidr} ct state != {{ established, related }} drop"
        ),
    ]
}

/// Turns forwarding on. Turns off redirects, IPv6, and the reverse-path and ARP filters, so that the
/// namespace sends and drops only what the lab intends.
pub fn configure_as_router(namespace: &Netns) -> Result<()> {
    namespace.sysctls(&[
        ("ipv4/ip_forward", 1),
        ("ipv4/conf/default/forwarding", 1),
        ("ipv4/conf/all/rp_filter", 0),
        ("ipv4/conf/default/rp_filter", 0),
        ("ipv4/conf/all/arp_ignore", 0),
        ("ipv4/conf/default/arp_ignore", 0),
        ("ipv4/conf/all/send_redirects", 0),
        ("ipv4/conf/default/send_redirects", 0),
    ])?;
    if Path::new("/proc/sys/net/ipv6").exists() {
        namespace.sysctls(&[("ipv6/conf/default/disable_ipv6", 1)])?;
    }
    Ok(())
}
