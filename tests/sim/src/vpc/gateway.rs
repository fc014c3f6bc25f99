//! The internet gateway: an ordinary Linux router between the switch and the internet's hosts.
//! It also answers pings to the subnets' routers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use super::{GATEWAY, GATEWAY_MAC, GATEWAY_PORT, JUMBO_MTU, ROUTER6, machines, make_router};
use crate::cloud::{Cloud, Faults};
use crate::lab::Lab;
use crate::os::netns::Netns;
use crate::os::tools;
use crate::scenario::Host;

/// The source of its ICMPv6 errors.
const GATEWAY6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0xffff, 0, 0, 0, 0, 1);
const LEAST_IPV6_MTU: u32 = 1280;

pub struct Gateway {
    namespace: Netns,
    /// Each internet host, and the device that leads to it.
    hosts: Vec<(Host, String)>,
    ipv6: bool,
    /// The path's MTU, and whether a packet above it draws an ICMP error.
    path: Option<(u32, bool)>,
}

impl Gateway {
    pub fn build(lab: &Lab, switch: &Netns, cloud: &Cloud, routers: &[Ipv4Addr]) -> Result<Self> {
        let namespace = lab.create_namespace("_gateway")?;
        make_router(&namespace)?;
        // A test must get every ICMP error that it provokes.
        namespace.sysctls(&[("ipv4/icmp_ratemask", 0), ("ipv4/icmp_ratelimit", 0)])?;
        let ipv6 = cloud.ipv6_cidr.is_some();
        if ipv6 {
            namespace.enable_ipv6()?;
            namespace.sysctls(&[("ipv6/conf/all/forwarding", 1), ("ipv6/icmp/ratelimit", 0)])?;
        }

        let mut lines = vec![
            format!(
                "link add vpc0 address {GATEWAY_MAC} mtu {JUMBO_MTU} type veth \
                 peer name {GATEWAY_PORT} index 1000 mtu {JUMBO_MTU} netns {}",
                switch.0
            ),
            "link set vpc0 arp off up".into(),
        ];
        lines.extend(routers.iter().map(|router| format!("address add {router}/32 dev lo")));
        lines.extend(ipv6.then(|| format!("address add {GATEWAY6}/128 dev lo nodad")));
        let outside: Vec<_> = cloud.hosts.iter().filter(|host| host.is_on_internet()).collect();
        let mut hosts = Vec::new();
        for (serial, host) in outside.iter().enumerate() {
            let (device, far) = (format!("inet{serial}"), lab.namespace(&host.name).0);
            lines.push(format!(
                "link add {device} mtu {JUMBO_MTU} type veth peer name eth0 mtu 1500 netns {far}"
            ));
            lines.push(format!("link set {device} up"));
            lines.extend(ipv6.then(|| format!("address add {ROUTER6}/64 dev {device} nodad")));
            hosts.push(((*host).clone(), device));
        }
        namespace.ip(&lines)?;
        for host in outside {
            let far = lab.namespace(&host.name);
            far.ip(&machines::setup_internet_host(host.address))?;
            host.ipv6_address
                .map_or(Ok(()), |address| far.ip6(&machines::setup_internet_host_ipv6(address)))?;
        }
        Ok(Self { namespace, hosts, ipv6, path: None })
    }

    pub fn follow(&mut self, faults: &Faults) -> Result<()> {
        let path = Some((faults.internet_mtu, faults.icmp_too_big));
        if self.path == path {
            return Ok(());
        }
        self.limit(GATEWAY.into(), faults.internet_mtu, faults.icmp_too_big)?;
        if self.ipv6 {
            self.limit(GATEWAY6.into(), faults.internet_mtu.max(LEAST_IPV6_MTU), faults.icmp_too_big)?;
        }
        self.path = path;
        Ok(())
    }

    /// Sets the path in the family of `own`.
    fn limit(&self, own: IpAddr, mtu: u32, tells: bool) -> Result<()> {
        let (family, everywhere, too_big) = match own {
            IpAddr::V4(_) => ("ip", "0.0.0.0/0", "icmp type destination-unreachable icmp code 4"),
            IpAddr::V6(_) => ("ip6", "::/0", "icmpv6 type packet-too-big"),
        };
        let route =
            |to: &str, device: &str| format!("route replace {to} dev {device} src {own} mtu lock {mtu}");
        let mut routes = vec![route(everywhere, "vpc0")];
        for (host, device) in &self.hosts {
            let address =
                if own.is_ipv4() { Some(host.address.into()) } else { host.ipv6_address.map(IpAddr::V6) };
            routes.extend(address.map(|address| route(&address.to_string(), device)));
        }
        let mut rules = vec![
            format!("add table {family} gateway"),
            format!("add chain {family} gateway output {{ type filter hook output priority 0; }}"),
            format!("flush chain {family} gateway output"),
        ];
        rules.extend((!tells).then(|| format!("add rule {family} gateway output {too_big} drop")));
        self.namespace.within(|| tools::ip(&routes).and_then(|()| tools::nft(&rules)))
    }
}
