//! The node's outbound IPsec policies. The kernel checks them before eniac translates a packet, so the programs
//! check the translated form themselves.

use crate::Address;

/// If the node has more policies than this for its own addresses, the last entry covers all that is left.
pub const MAX_IPSEC_POLICIES: usize = 1024;

/// A value of `ipsec_policies`. The first that matches a packet decides.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpsecPolicy {
    pub source: Address,
    pub source_mask: Address,
    pub destination: Address,
    pub destination_mask: Address,
    pub source_port: u16,
    pub source_port_mask: u16,
    pub destination_port: u16,
    pub destination_port_mask: u16,
    pub mark: u32,
    pub mark_mask: u32,
    /// 0 for any link.
    pub ifindex: u32,
    /// IP's number for it, or 0 for any.
    pub protocol: u8,
    pub is_ipv6: bool,
    /// The policy lets its packets leave in the clear.
    pub is_bypass: bool,
    pub _pad: u8,
}

/// A packet as a policy's selector sees it. The ports of ICMP are its type and its code.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct IpsecSubject {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub mark: u32,
    pub ifindex: u32,
    pub protocol: u8,
    pub is_ipv6: bool,
    /// False if the programs do not read what the protocol has in place of ports, such as GRE's key.
    pub has_ports: bool,
}

#[inline(always)]
fn masked_difference(address: &Address, network: &Address, mask: &Address) -> u32 {
    let (address, network, mask) = (address.words(), network.words(), mask.words());
    (0..4).fold(0, |difference, word| difference | (address[word] ^ network[word]) & mask[word])
}

impl IpsecPolicy {
    /// Where the ports are not known, a policy that protects matches and a bypass does not.
    #[inline(always)]
    pub fn matches(&self, packet: &IpsecSubject) -> bool {
        let ports_match = match packet.has_ports {
            true => {
                (packet.source_port ^ self.source_port) & self.source_port_mask
                    | (packet.destination_port ^ self.destination_port) & self.destination_port_mask
                    == 0
            }
            false => !self.is_bypass || self.source_port_mask | self.destination_port_mask == 0,
        };
        self.is_ipv6 == packet.is_ipv6
            && self.covers_source(&packet.source)
            && masked_difference(&packet.destination, &self.destination, &self.destination_mask) == 0
            && (self.protocol == 0 || self.protocol == packet.protocol)
            && (self.ifindex == 0 || self.ifindex == packet.ifindex)
            && packet.mark & self.mark_mask == self.mark
            && ports_match
    }

    #[inline(always)]
    pub fn covers_source(&self, address: &Address) -> bool {
        masked_difference(address, &self.source, &self.source_mask) == 0
    }
}

/// The one entry of `ipsec_control`: the part of `ipsec_policies` that is in force.
///
/// The agent writes a new list into the half that is not, and then changes this one word.
#[repr(C, align(4))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpsecControl {
    pub first: u16,
    pub count: u16,
}
