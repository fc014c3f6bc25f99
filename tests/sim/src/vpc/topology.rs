//! Derives the VPC's desired topology from the cloud: its ports, and the addresses that each port owns.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::firewall::{self, Firewall};
use super::shaper::Shaper;
use super::vlans::Vlan;
use crate::cloud::{Cloud, Eni, host_net, mac};
use crate::scenario::{Host, INTERNET_GATEWAY, InterfaceKind, Subnet};

#[derive(Default, PartialEq)]
pub struct Topology {
    /// The ports, by the name of their device in the switch.
    pub ports: BTreeMap<String, Port>,
    pub cidrs: BTreeSet<Ipv4Net>,
    pub ipv6: bool,
    /// The IPv4 addresses that may reach the internet, as if they had a public address: the nodes' primary
    /// addresses.
    pub public: BTreeSet<Ipv4Addr>,
    /// The subnets that reach the internet through a NAT gateway.
    pub behind_nat: BTreeSet<Ipv4Net>,
    /// The addresses of every security group that a rule refers to, by the name of the group's nftables set.
    pub group_members: BTreeMap<String, BTreeSet<IpNet>>,
    /// The rate of every shaper, in Mbit/s.
    pub group_mbps: u32,
    /// How long udev takes to rename a new device.
    pub rename_delay: Duration,
}

/// An ENI's or a host's connection to the VPC.
#[derive(PartialEq)]
pub struct Port {
    /// The node or host that the port leads to.
    pub machine: String,
    /// The name of the device in the machine.
    pub link: String,
    /// The MAC of the device in the machine.
    pub mac: String,
    pub segment: Segment,
    /// The destinations that the port owns: single addresses of both families, and /80s.
    pub owned: BTreeSet<IpNet>,
    pub carrier: bool,
    pub setup: Setup,
    /// The IPv6 address that the machine's OS adds, if the OS configures the device.
    pub ipv6_address: Option<Ipv6Addr>,
    pub shaper: Option<Shaper>,
    /// Whether the device accepts a native XDP program. A change has no effect on an existing device.
    pub xdp: bool,
    pub role: Role,
    pub firewall: Option<Firewall>,
}

#[derive(PartialEq)]
pub enum Role {
    Plain,
    Trunk,
    /// A branch ENI. It has no device of its own in the machine, so its `link` is the trunk's link.
    Branch(Vlan),
}

impl Port {
    pub fn vlan(&self) -> Option<&Vlan> {
        match &self.role {
            Role::Branch(vlan) => Some(vlan),
            Role::Plain | Role::Trunk => None,
        }
    }
}

/// The subnet and gateway of a port, which decide what the machine can resolve by ARP and neighbour
/// discovery.
#[derive(PartialEq)]
pub struct Segment {
    pub cidr: Ipv4Net,
    pub ipv6_cidr: Option<Ipv6Net>,
    pub gateway: Ipv4Addr,
    pub gateway_mac: String,
}

/// How the machine's OS configures the device.
#[derive(Clone, Copy, PartialEq)]
pub enum Setup {
    /// The device is left down and without addresses, like a hot-attached ENI.
    Unconfigured,
    Primary(Ipv4Addr),
    Secondary {
        address: Ipv4Addr,
        card: u32,
        device: u32,
    },
    Host(Ipv4Addr),
}

impl Topology {
    pub fn of(cloud: &Cloud) -> Self {
        let hosts = (1..).zip(&cloud.hosts).filter(|(_, host)| !host.is_on_internet());
        let hosts = hosts.map(|(serial, host)| (format!("host{serial}"), host_port(cloud, serial, host)));
        let primaries = cloud.instances.iter().filter_map(|instance| cloud.primary_of(&instance.id));
        let enis =
            cloud.enis.iter().filter_map(|eni| eni_port(cloud, eni).or_else(|| branch_port(cloud, eni)));
        Self {
            ports: enis.chain(hosts).collect(),
            cidrs: cloud.cidrs.iter().copied().collect(),
            ipv6: cloud.ipv6_cidr.is_some(),
            public: primaries.filter_map(|eni| eni.addresses.first().copied()).collect(),
            behind_nat: cloud
                .subnets
                .iter()
                .filter_map(|subnet| subnet.nat_gateway.and(Some(subnet.cidr)))
                .collect(),
            group_members: firewall::group_members(cloud),
            group_mbps: cloud.faults.group_mbps,
            rename_delay: cloud.faults.rename_delay,
        }
    }

    pub fn shapers(&self) -> BTreeSet<Shaper> {
        self.ports.values().filter_map(|port| port.shaper).collect()
    }
}

fn eni_port(cloud: &Cloud, eni: &Eni) -> Option<(String, Port)> {
    let link = eni.link()?;
    let attachment = eni.attachment.as_ref()?;
    let address = *eni.addresses.first()?;
    let setup = if attachment.is_primary() {
        Setup::Primary(address)
    } else if attachment.configured {
        Setup::Secondary { address, card: attachment.card, device: attachment.device }
    } else {
        Setup::Unconfigured
    };
    let instance = cloud.instances.iter().position(|instance| instance.id == attachment.instance_id)?;
    let group = cloud.instances[instance].limits.group_of(attachment.card);
    let port = Port {
        machine: attachment.node.clone(),
        link,
        mac: eni.mac.clone(),
        segment: Segment::of(&eni.subnet),
        owned: cloud.propagation.forwarded_to(eni),
        carrier: attachment.carrier,
        setup,
        ipv6_address: eni.ipv6.addresses.first().copied(),
        shaper: (cloud.faults.group_mbps > 0).then_some(Shaper { instance, group }),
        xdp: cloud.faults.xdp,
        role: if eni.kind == InterfaceKind::Trunk { Role::Trunk } else { Role::Plain },
        firewall: Firewall::of(cloud, eni, &cloud.instances[instance]),
    };
    // The port is named after the attachment, so that attaching an ENI again always creates a new device.
    // Only the last 10 characters of the ID are used, because a device's name can have at most 15.
    let id_suffix = attachment.id.get(attachment.id.len().saturating_sub(10)..)?;
    Some((format!("port{id_suffix}"), port))
}

/// The name and port of a branch. The name sorts after the trunk's name, which `Vpc::apply` relies on. It
/// also depends on `vlan-devices`, so changing that fault recreates the device.
fn branch_port(cloud: &Cloud, eni: &Eni) -> Option<(String, Port)> {
    let association = eni.association.as_ref()?;
    let (trunk, trunk_port) =
        eni_port(cloud, cloud.enis.iter().find(|trunk| trunk.id == association.trunk)?)?;
    let instance = cloud.instances.iter().find(|instance| instance.node == trunk_port.machine)?;
    let is_kernel_device = cloud.faults.vlan_devices;
    let port = Port {
        mac: eni.mac.clone(),
        segment: Segment::of(&eni.subnet),
        owned: cloud.propagation.forwarded_to(eni),
        setup: Setup::Unconfigured,
        ipv6_address: None,
        role: Role::Branch(Vlan { trunk, id: association.vlan, is_kernel_device }),
        firewall: Firewall::of(cloud, eni, instance),
        ..trunk_port
    };
    Some((format!("{}{}", if is_kernel_device { "vlan" } else { "veth" }, eni.serial), port))
}

fn host_port(cloud: &Cloud, serial: u32, host: &Host) -> Port {
    let subnet = cloud.subnets.iter().find(|subnet| Some(&subnet.id) == host.subnet.as_ref());
    Port {
        machine: host.name.clone(),
        link: format!("guest{serial}"),
        // 0xb0 is the second byte of every host's MAC.
        mac: mac(0xb0, serial),
        segment: subnet.map_or_else(|| Segment::new(INTERNET_GATEWAY.into(), INTERNET_GATEWAY), Segment::of),
        owned: [host_net(host.address)].into_iter().chain(host.ipv6_address.map(host_net)).collect(),
        carrier: true,
        setup: Setup::Host(host.address),
        ipv6_address: host.ipv6_address,
        shaper: None,
        xdp: true,
        role: Role::Plain,
        firewall: None,
    }
}

impl Segment {
    fn of(subnet: &Subnet) -> Self {
        Self { ipv6_cidr: subnet.ipv6_cidr, ..Self::new(subnet.cidr, subnet.gateway()) }
    }

    /// Each subnet's gateway has its own MAC, so a frame built for one ENI is not valid on an ENI in another
    /// subnet. 0xa0 is the second byte of every such MAC.
    fn new(cidr: Ipv4Net, gateway: Ipv4Addr) -> Self {
        Self { cidr, ipv6_cidr: None, gateway, gateway_mac: mac(0xa0, gateway.to_bits()) }
    }
}
