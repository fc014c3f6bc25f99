//! The state that the kernel should be in. The types borrow their data from `eniac-core`, which rebuilds them for each
//! change.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use eniac_common::{DestinationClass, Direct, EniRole, PortRange, Timeouts};
use ipnet::{IpNet, Ipv4Net};

use crate::hardware::Location;
use crate::link::LinkId;
use crate::{Branch, CardIndex, CardLimits, Eni, EniId, EniKind, PoolId, Slot};

#[derive(Debug)]
pub struct DesiredState<'a> {
    pub node_address: Ipv4Addr,
    pub node_ipv6_address: Option<Ipv6Addr>,
    /// The MTU of the ENIs' links.
    pub mtu: u32,
    pub snat: Snat,
    pub flow_cache: bool,
    /// The ranges that pods reach without SNAT.
    pub direct: Vec<(Ipv4Net, Direct)>,
    /// The destinations to which striped pods' flows are spread over the cards.
    pub striped: &'a [Ipv4Net],
    pub destination_classes: DestinationClasses,
    pub cards: BTreeMap<CardIndex, DesiredCard<'a>>,
    /// The ENIs that have an IP address.
    pub enis: Vec<DesiredEni<'a>>,
    pub pods: Vec<DesiredPod<'a>>,
    /// The addresses in the ENIs' blocks that are configured on the node's own links.
    pub host_addresses: BTreeSet<Ipv4Addr>,
    /// Whether the node has a strict branch pod, or its next branch pod will be strict.
    pub strict_routing: bool,
    /// Whether pods that have no IPv4 address in the VPC may reach IPv4 destinations, translated to the node's address.
    pub ipv4_egress: bool,
    /// The node's IPv6 address, if IPv4 pods may reach IPv6 destinations translated to it.
    pub ipv6_egress: Option<Ipv6Addr>,
    /// The teams that have an ENI, each with the destinations for which its pods get the node's SNAT.
    pub teams: BTreeMap<PoolId<'a>, &'a [Ipv4Net]>,
}

impl DesiredState<'_> {
    /// The addresses to which a pod's address may be translated.
    pub fn translated_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let lanes = self.enis.iter().filter(|eni| eni.role != EniRole::Foreign).map(|eni| eni.address);
        lanes.chain([self.node_address]).map(IpAddr::V4).chain(self.ipv6_egress.map(IpAddr::V6))
    }

    pub fn trunk(&self) -> Option<&DesiredEni<'_>> {
        self.enis.iter().find(|eni| eni.eni.kind == EniKind::Trunk && eni.role != EniRole::Foreign)
    }
}

/// The ranges by which pods' traffic is counted. An address in none of them is outside the VPC.
#[derive(Debug)]
pub struct DestinationClasses {
    pub ranges: BTreeMap<IpNet, DestinationClass>,
    /// Whether the VPC's subnets have been listed. Until then, the ranges that an earlier agent knew are kept.
    pub is_complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Snat {
    pub enabled: bool,
    /// Whether a translated flow keeps its source port where that port is free.
    pub keep_port: bool,
    /// The ports that translated flows are given.
    pub ports: PortRange,
    /// The NodePort range, which translated flows never get.
    pub node_ports: PortRange,
    pub timeouts: Timeouts,
}

#[derive(Debug)]
pub struct DesiredCard<'a> {
    pub limits: CardLimits,
    pub slots_used: usize,
    pub pods: usize,
    pub has_efa: bool,
    pub is_reserved: bool,
    pub efa_device: Option<&'a str>,
    pub location: Location,
    /// The number of accelerators under the card's PCIe root.
    pub accelerators: usize,
    /// The egress and ingress budgets are in bits a second.
    pub egress_budget: Option<u64>,
    pub ingress_budget: Option<u64>,
}

#[derive(Debug)]
pub struct DesiredEni<'a> {
    pub eni: &'a Eni,
    pub slot: Slot,
    pub role: EniRole,
    /// Whether the ENI's secondary addresses and prefixes belong to the pods' pool.
    pub serves_pods: bool,
    pub address: Ipv4Addr,
    /// The CIDR of the ENI's subnet. The ENI cannot be set up until the CIDR is known.
    pub subnet: Option<Ipv4Net>,
    pub is_guarded: bool,
}

impl DesiredEni<'_> {
    /// The gateway has the second address of each subnet ("Subnet CIDR blocks" in the Amazon VPC User Guide).
    pub fn gateway(&self) -> Option<Ipv4Addr> {
        self.subnet.map(|subnet| Ipv4Addr::from_bits(subnet.network().to_bits().wrapping_add(1)))
    }
}

#[derive(Debug)]
pub struct DesiredPod<'a> {
    pub address: Ipv4Addr,
    pub ipv6: Option<Ipv6Addr>,
    /// `namespace/name`.
    pub name: &'a str,
    pub veth: &'a str,
    /// `None` while EC2 shows the address on no ENI.
    pub eni: Option<&'a EniId>,
    /// The pool of that ENI.
    pub pool: PoolId<'a>,
    pub opts_out_of_cache: bool,
    pub is_striped: bool,
    /// The ENIs over which a striped pod's new flows are spread.
    pub lanes: Vec<&'a EniId>,
    pub branch: Option<Branch>,
    /// The veth's ifindex and peer namespace. This is `None` until the veth has been found.
    pub link: Option<LinkId>,
    /// Whether the main table lacks a route to the pod. aws-node adds none for a strict branch pod.
    pub lacks_route: bool,
}
