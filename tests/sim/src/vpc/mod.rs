//! Builds the VPC's data plane, and keeps it in sync with the cloud.
//!
//! The *switch* is a network namespace whose nftables rules forward frames between *ports*. A port is the
//! switch's end of a veth that leads to an ENI or a host. A *machine* is the node or host at the other end.
//! One more veth leads to the internet gateway.

mod arp;
mod firewall;
mod gateway;
mod keys;
mod links;
mod machines;
mod neighbours;
mod nft;
mod rules;
mod shaper;
mod topology;
mod udev;
mod vlans;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::thread::sleep;

use anyhow::Result;
pub use arp::ArpRequest;
use gateway::{InternetGateway, configure_as_router};
use links::{INTERNET_GATEWAY_PORT, JUMBO_MTU};
use neighbours::NeighbourResponder;
use topology::{Port, Setup, Topology};

use crate::cloud::{Cloud, Eni, Faults};
use crate::lab::Lab;
use crate::os::netns::Netns;
use crate::os::tools;
use crate::scenario::{INTERNET_GATEWAY, Subnet};

pub struct Vpc {
    lab: Lab,
    switch: Netns,
    gateway: InternetGateway,
    neighbours: NeighbourResponder,
    /// The topology that the kernel currently has.
    applied: Topology,
    /// The name of each device that was up before udev could rename it, by MAC.
    kept_names: BTreeMap<String, String>,
}

impl Vpc {
    /// Returns the name that the ENI's device has on its node.
    pub fn link_name(&self, eni: &Eni) -> Option<String> {
        let name = eni.link()?;
        Some(self.kept_names.get(&eni.mac).cloned().unwrap_or(name))
    }

    /// Creates the namespaces of the VPC, its nodes and its hosts, and connects them.
    pub fn build(lab: &Lab, cloud: &Cloud) -> Result<Self> {
        let ipv6 = cloud.ipv6_cidr.is_some();
        for instance in &cloud.instances {
            machines::boot_node(&lab.create_namespace(&instance.node)?, ipv6)?;
        }
        for host in &cloud.hosts {
            let namespace = lab.create_namespace(&host.name)?;
            if ipv6 {
                namespace.enable_ipv6()?;
            }
        }
        let switch = lab.create_namespace("_vpc")?;
        configure_as_router(&switch)?;
        switch.sysctls(&[("ipv4/conf/all/proxy_arp", 1)])?;

        let gateway_addresses: Vec<_> =
            cloud.subnets.iter().map(Subnet::gateway).chain([INTERNET_GATEWAY]).collect();
        let gateway = InternetGateway::build(lab, &switch, cloud, &gateway_addresses)?;
        switch.within(|| {
            tools::nft(&rules::base(&gateway_addresses, ipv6))?;
            // Proxy ARP answers only for an address that is routed through another device (arp_fwd_proxy() in
            // net/ipv4/arp.c), so the switch needs a default route.
            tools::ip(&[
                format!("link set {INTERNET_GATEWAY_PORT} up"),
                format!("route add default dev {INTERNET_GATEWAY_PORT}"),
            ])
        })?;
        let neighbours = NeighbourResponder::default();
        if ipv6 {
            neighbours.serve(&switch)?;
        }
        let mut vpc = Self {
            lab: lab.clone(),
            switch,
            gateway,
            neighbours,
            applied: Topology::default(),
            kept_names: BTreeMap::new(),
        };
        vpc.check_kernel_support(&cloud.faults)?;
        vpc.sync(cloud)?;
        Ok(vpc)
    }

    pub fn switch(&self) -> &Netns {
        &self.switch
    }

    /// The number of dropped packets, by reason.
    pub fn dropped(&self) -> Result<BTreeMap<String, u64>> {
        let mut dropped = self.switch.within(rules::dropped)?;
        for (reason, count) in self.neighbours.dropped() {
            *dropped.entry(reason.into()).or_default() += count;
        }
        Ok(dropped)
    }

    /// Fails if the faults need a feature that this kernel lacks.
    pub fn check_kernel_support(&self, faults: &Faults) -> Result<()> {
        if faults.vlan_devices { self.switch.within(vlans::check_kernel) } else { Ok(()) }
    }

    pub fn arp_request(&self, address: Ipv4Addr) -> Result<ArpRequest> {
        ArpRequest::new(&self.switch, &self.applied, address)
    }

    /// Reconciles the kernel with the cloud. The changes are in effect when this function returns.
    pub fn sync(&mut self, cloud: &Cloud) -> Result<()> {
        self.gateway.sync(&cloud.faults)?;
        self.apply(Topology::of(cloud))
    }

    /// Gives the node a new network namespace, with new devices for its ENIs.
    pub fn recreate_node_network(&mut self, cloud: &Cloud, node: &str) -> Result<()> {
        let mut unplugged = Topology::of(cloud);
        unplugged.ports.retain(|_, port| port.machine != node);
        self.apply(unplugged)?;
        self.lab.namespace(node).remove()?;
        machines::boot_node(&self.lab.create_namespace(node)?, cloud.ipv6_cidr.is_some())?;
        self.sync(cloud)
    }

    /// Changes the kernel from `self.applied` to `topology`.
    fn apply(&mut self, topology: Topology) -> Result<()> {
        if topology == self.applied {
            return Ok(());
        }
        let old = &self.applied;
        let added: Vec<_> =
            topology.ports.iter().filter(|(name, _)| !old.ports.contains_key(*name)).collect();
        let old_shapers = old.shapers();
        let shapers = topology.shapers();
        self.switch.within(|| {
            let mut veths: Vec<_> =
                added.iter().flat_map(|(name, port)| create_device_commands(name, port)).collect();
            veths.extend(shapers.difference(&old_shapers).flat_map(|shaper| shaper.create_commands()));
            tools::ip(&veths)?;
            let needing_rate = shapers
                .iter()
                .filter(|shaper| old.group_mbps != topology.group_mbps || !old_shapers.contains(shaper));
            tools::tc(
                &needing_rate
                    .flat_map(|shaper| shaper.rate_commands(topology.group_mbps))
                    .collect::<Vec<_>>(),
            )?;
            for (name, port) in &added {
                if let Some(vlan) = port.vlan() {
                    vlan.attach_programs(name)?;
                }
                tools::sysctl(&format!("ipv4/neigh/{name}/proxy_delay"), 0)?;
            }
            tools::nft(&rules::update_commands(old, &topology))
        })?;

        self.neighbours.sync(&topology);

        // A device is moved into its machine last, so that it works as soon as it appears there.
        let mut links = Vec::new();
        // Reverse order deletes branches first, because deleting a trunk also deletes its VLAN devices.
        let removed = old.ports.keys().rev().filter(|name| !topology.ports.contains_key(*name));
        links.extend(removed.map(|name| format!("link del {name}")));
        links
            .extend(old_shapers.difference(&shapers).map(|shaper| format!("link del {}", shaper.node_end())));
        for (name, port) in &topology.ports {
            if old.ports.get(name).is_some_and(|before| before.carrier) != port.carrier {
                links.push(format!("link set {name} {}", if port.carrier { "up" } else { "down" }));
            }
        }
        let with_carrier = added.iter().filter(|(_, port)| port.carrier);
        let awaited_devices: Vec<_> =
            with_carrier.filter_map(|(name, port)| end_set_up_first(name, port)).collect();
        let mut setups = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        let mut hot_plugged = Vec::new();
        for (name, port) in added.into_iter().filter(|(_, port)| port.vlan().is_none()) {
            let machine = self.lab.namespace(&port.machine);
            self.kept_names.remove(&port.mac);
            if port.setup == Setup::Unconfigured {
                let earlier_devices = hot_plugged.iter().filter(|(other, _)| *other == machine).count();
                let kernel_name = machine.within(|| udev::kernel_name(earlier_devices))?;
                links.push(format!("link set {} name {kernel_name}", port.link));
                links.push(format!("link set {kernel_name} netns {}", machine.0));
                hot_plugged.push((machine, name.clone()));
                continue;
            }
            links.push(format!("link set {} netns {}", port.link, machine.0));
            let (lines, ipv6_lines) = setups.entry(machine).or_default();
            lines.extend(machines::setup(port));
            ipv6_lines.extend(machines::setup_ipv6(port));
        }
        self.applied = topology;
        self.switch.ip(&links)?;
        setups.iter().try_for_each(|(machine, (lines, ipv6_lines))| {
            machine.ip(lines).and_then(|()| machine.ip6(ipv6_lines))
        })?;
        if !hot_plugged.is_empty() {
            sleep(self.applied.rename_delay);
        }
        for (machine, name) in hot_plugged {
            let port = &self.applied.ports[&name];
            if let Some(kept) = machine.within(|| udev::rename(port))? {
                self.kept_names.insert(port.mac.clone(), kept);
            }
        }
        self.switch.within(|| tools::wait_until_up(&awaited_devices))
    }
}

/// The end of the port's veth that is brought up before its peer, and so briefly drops packets (see
/// `tools::wait_until_up`). Returns `None` unless the simulator brings up both ends.
fn end_set_up_first(name: &str, port: &Port) -> Option<String> {
    match port.vlan() {
        Some(vlan) => (!vlan.is_kernel_device).then(|| vlans::tagger(name)),
        None => (port.setup != Setup::Unconfigured).then(|| name.into()),
    }
}

fn create_device_commands(name: &str, port: &Port) -> Vec<String> {
    port.vlan().map_or_else(
        || vec![create_veth_command(name, port)],
        |vlan| vlan.create_commands(name, &port.segment.gateway_mac),
    )
}

fn create_veth_command(name: &str, port: &Port) -> String {
    let Port { link, mac, segment, .. } = port;
    let gateway_mac = &segment.gateway_mac;
    // To simulate `xdp=false`: a veth refuses XDP when it has fewer receive queues than its peer has transmit
    // queues (veth_xdp_set() in drivers/net/veth.c).
    let (tx_queues, rx_queues) = if port.xdp { ("", "") } else { ("numtxqueues 2", "numrxqueues 1") };
    format!(
        "link add {name} address {gateway_mac} mtu {JUMBO_MTU} {tx_queues} type veth \
         peer name {link} address {mac} mtu 1500 {rx_queues}"
    )
}
