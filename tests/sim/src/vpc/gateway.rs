//! The internet gateway: an ordinary Linux router between the switch and the internet's hosts.
//! It also answers pings to the subnets' routers.

use std::net::Ipv4Addr;

use anyhow::Result;

use super::{GATEWAY, GATEWAY_MAC, GATEWAY_PORT, JUMBO_MTU, machines, make_router};
use crate::cloud::{Cloud, Faults};
use crate::lab::Lab;
use crate::os::netns::Netns;
use crate::os::tools;

pub struct Gateway {
    namespace: Netns,
    /// Each internet host's address, and the device that leads to it.
    hosts: Vec<(Ipv4Addr, String)>,
    /// The path's MTU, and whether a packet above it draws an ICMP error.
    path: Option<(u32, bool)>,
}

impl Gateway {
    pub fn build(lab: &Lab, switch: &Netns, cloud: &Cloud, routers: &[Ipv4Addr]) -> Result<Self> {
        let namespace = lab.create_namespace("_gateway")?;
        make_router(&namespace)?;
        // A test must get every ICMP error that it provokes.
        namespace.sysctls(&[("ipv4/icmp_ratemask", 0), ("ipv4/icmp_ratelimit", 0)])?;

        let mut lines = vec![
            format!(
                "link add vpc0 address {GATEWAY_MAC} mtu {JUMBO_MTU} type veth \
                 peer name {GATEWAY_PORT} index 1000 mtu {JUMBO_MTU} netns {}",
                switch.0
            ),
            "link set vpc0 arp off up".into(),
        ];
        lines.extend(routers.iter().map(|router| format!("address add {router}/32 dev lo")));
        let outside: Vec<_> = cloud.hosts.iter().filter(|host| host.is_on_internet()).collect();
        let mut hosts = Vec::new();
        for (serial, host) in outside.iter().enumerate() {
            let (device, far) = (format!("inet{serial}"), lab.namespace(&host.name).0);
            lines.push(format!(
                "link add {device} mtu {JUMBO_MTU} type veth peer name eth0 mtu 1500 netns {far}"
            ));
            lines.push(format!("link set {device} up"));
            hosts.push((host.address, device));
        }
        namespace.ip(&lines)?;
        for host in outside {
            lab.namespace(&host.name).ip(&machines::setup_internet_host(host.address))?;
        }
        Ok(Self { namespace, hosts, path: None })
    }

    pub fn follow(&mut self, faults: &Faults) -> Result<()> {
        let path = Some((faults.internet_mtu, faults.icmp_too_big));
        if self.path == path {
            return Ok(());
        }
        let options = format!("src {GATEWAY} mtu lock {}", faults.internet_mtu);
        let mut routes = vec![format!("route replace default dev vpc0 {options}")];
        routes.extend(
            self.hosts.iter().map(|(host, device)| format!("route replace {host} dev {device} {options}")),
        );
        let mut rules = vec![
            "add table ip gateway".into(),
            "add chain ip gateway output { type filter hook output priority 0; }".into(),
            "flush chain ip gateway output".into(),
        ];
        if !faults.icmp_too_big {
            rules
                .push("add rule ip gateway output icmp type destination-unreachable icmp code 4 drop".into());
        }
        self.namespace.within(|| tools::ip(&routes).and_then(|()| tools::nft(&rules)))?;
        self.path = path;
        Ok(())
    }
}
