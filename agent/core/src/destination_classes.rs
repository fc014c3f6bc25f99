//! Sorts address ranges into the classes by which pods' traffic is counted.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use eniac_model::datapath::DestinationClasses;
use eniac_model::traffic::DestinationClass::{self, OtherZone, PrivateNetwork, SameZone};
use ipnet::{IpNet, Ipv6Net};

use crate::state::Core;

/// The ranges whose class is the same in every VPC.
const FIXED_RANGES: [(IpNet, DestinationClass); 8] = [
    (ipv4(10, 0, 8), PrivateNetwork),
    (ipv4(100, 64, 10), PrivateNetwork),
    (ipv4(172, 16, 12), PrivateNetwork),
    (ipv4(192, 168, 16), PrivateNetwork),
    (ipv4(198, 18, 15), PrivateNetwork),
    (ipv6(0xfc00, 0, 7), PrivateNetwork),
    // The instance's host answers at these addresses, for IMDS, DNS and time.
    (ipv4(169, 254, 16), SameZone),
    (ipv6(0xfd00, 0xec2, 32), SameZone),
];
/// The usual prefix lengths of a subnet's and of a VPC's IPv6 range.
const SUBNET_IPV6_LENGTH: u8 = 64;
const VPC_IPV6_LENGTH: u8 = 56;

const fn ipv4(first: u8, second: u8, length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(first, second, 0, 0)), length)
}

const fn ipv6(first: u16, second: u16, length: u8) -> IpNet {
    IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(first, second, 0, 0, 0, 0, 0, 0)), length)
}

impl Core {
    /// The longest prefix decides, so a subnet of the node's zone overrides the VPC's range. Without the list of
    /// subnets, only the subnets of the node's own ENIs are known to be in its zone.
    pub(crate) fn destination_classes(&self) -> DestinationClasses {
        let mut ranges = BTreeMap::from(FIXED_RANGES);
        ranges.extend(self.imds.snapshot.vpc_cidrs.iter().map(|cidr| (IpNet::V4(*cidr), OtherZone)));
        // The VPC's resolver is answered by the instance's host too.
        let resolvers = self.imds.snapshot.vpc_cidrs.iter().filter_map(|cidr| cidr.hosts().nth(1));
        ranges.extend(resolvers.map(|resolver| (IpAddr::V4(resolver).into(), SameZone)));
        let Some(subnets) = self.ipam.vpc_subnets() else {
            let own = self.ipam.enis().filter_map(|attached| self.ipam.subnet_cidr(&attached.eni.subnet));
            ranges.extend(own.map(|cidr| (IpNet::V4(cidr), SameZone)));
            let prefixes =
                self.ipam.enis().flat_map(|attached| &attached.eni.ipv6_prefixes).map(Ipv6Net::network);
            for address in prefixes.chain(self.ipam.node_ipv6_address()) {
                let around = |(length, class)| (IpNet::new_assert(address.into(), length).trunc(), class);
                ranges.extend([(SUBNET_IPV6_LENGTH, SameZone), (VPC_IPV6_LENGTH, OtherZone)].map(around));
            }
            return DestinationClasses { ranges, is_complete: false };
        };
        for subnet in subnets {
            let class = if subnet.zone == self.identity.zone { SameZone } else { OtherZone };
            for cidr in &subnet.ipv6_cidrs {
                // The list lacks the subnets that have only IPv6.
                let usual_vpc_range = IpNet::new_assert(cidr.network().into(), VPC_IPV6_LENGTH).trunc();
                ranges.entry(usual_vpc_range).or_insert(OtherZone);
                ranges.insert(IpNet::V6(*cidr), class);
            }
            if class == SameZone {
                ranges.insert(IpNet::V4(subnet.cidr), class);
            }
        }
        DestinationClasses { ranges, is_complete: true }
    }
}
