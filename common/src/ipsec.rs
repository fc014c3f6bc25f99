//! The node's outbound IPsec policies. The kernel checks them before eniac translates a packet, so the programs check
//! the translated packet themselves. A *bypass* is an IPsec policy that lets its packets leave unencrypted.

use crate::Address;

/// If the node has more IPsec policies than this for its own addresses, the last entry covers all the remaining ones.
pub const MAX_IPSEC_POLICIES: usize = 1024;

/// The agent's copy of one IPsec policy. This is the value of the map `ipsec_policies`, in which the first entry that
/// matches a packet applies.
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
    /// The outgoing link, or 0 for any link.
    pub ifindex: u32,
    /// The IP protocol number, or 0 for any protocol.
    pub protocol: u8,
    pub is_ipv6: bool,
    /// The IPsec policy lets its packets leave unencrypted.
    pub is_bypass: bool,
    pub _pad: u8,
}

/// The fields of a packet that an IPsec policy's selector matches. For ICMP, the ports are the type and the code.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct IpsecPacket {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub mark: u32,
    pub ifindex: u32,
    pub protocol: u8,
    pub is_ipv6: bool,
    /// False if the protocol has something in place of ports that the programs do not read, such as GRE's key.
    pub has_ports: bool,
}

impl IpsecPolicy {
    /// If the packet's ports are not known, this errs towards dropping it: an IPsec policy that encrypts matches, and a
    /// bypass that depends on ports does not.
    #[inline(always)]
    pub fn matches(&self, packet: &IpsecPacket) -> bool {
        let ports_match = if packet.has_ports {
            (packet.source_port ^ self.source_port) & self.source_port_mask
                | (packet.destination_port ^ self.destination_port) & self.destination_port_mask
                == 0
        } else {
            !self.is_bypass || self.source_port_mask | self.destination_port_mask == 0
        };
        self.is_ipv6 == packet.is_ipv6
            && self.covers_source(&packet.source)
            && packet.destination.is_in(&self.destination, &self.destination_mask)
            && (self.protocol == 0 || self.protocol == packet.protocol)
            && (self.ifindex == 0 || self.ifindex == packet.ifindex)
            && packet.mark & self.mark_mask == self.mark
            && ports_match
    }

    #[inline(always)]
    pub fn covers_source(&self, address: &Address) -> bool {
        address.is_in(&self.source, &self.source_mask)
    }
}

/// Which entries of `ipsec_policies` are in force. This is the only entry of the map `ipsec_control`.
///
/// `ipsec_policies` has two halves. The agent writes a new list into the half that is not in force, then changes
/// `first` and `count` together, empties the other half, and then changes `copied`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpsecControl {
    pub first: u16,
    pub count: u16,
    /// The version of the kernel's list from which the entries were copied.
    pub copied: XfrmVersion,
}

/// Identifies one state of the kernel's list of outbound IPsec policies (xfrm is the kernel's IPsec framework). An
/// IPsec policy that has been changed counts as the newest.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XfrmVersion {
    /// The number of outbound IPsec policies.
    pub policies: u32,
    pub newest_index: u32,
    /// The low 32 bits of the time, in seconds, at which the newest IPsec policy was added.
    pub newest_added_at: u32,
}

/// `xfrm_selector` of `linux/xfrm.h`. The ports are in network order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct XfrmSelector {
    pub destination: Address,
    pub source: Address,
    pub destination_port: u16,
    pub destination_port_mask: u16,
    pub source_port: u16,
    pub source_port_mask: u16,
    pub family: u16,
    pub destination_prefix: u8,
    pub source_prefix: u8,
    pub protocol: u8,
    pub _pad: [u8; 3],
    pub ifindex: u32,
    pub user: u32,
}

impl XfrmSelector {
    pub fn from_bytes(bytes: [u8; size_of::<Self>()]) -> Self {
        // SAFETY: the struct has only integers and no padding, so any bytes are valid in it.
        unsafe { core::mem::transmute(bytes) }
    }
}

/// An outbound IPsec policy in the kernel's form. The agent reads it by netlink, and the programs read it from the
/// kernel's memory.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct XfrmPolicy {
    pub selector: XfrmSelector,
    /// The packet mark to match, and its mask.
    pub mark: [u32; 2],
    pub priority: u32,
    pub interface_id: u32,
    /// The kernel's `type`: main policy or sub-policy.
    pub kind: u8,
    pub action: u8,
    /// The number of transforms, such as ESP, that the IPsec policy requires.
    pub templates: u8,
}

impl XfrmPolicy {
    pub const OUTBOUND: u32 = 1;
    const ACTION_ALLOW: u8 = 0;
    const KIND_SUB: u8 = 1;
    const AF_INET6: u16 = 10;

    #[inline(always)]
    fn is_bypass(&self) -> bool {
        self.action == Self::ACTION_ALLOW && self.templates == 0
    }

    /// An IPsec policy with an interface id applies only to an xfrm link. A bypass in a sub-policy is ignored too,
    /// because it cannot exempt a packet from a main policy.
    #[inline(always)]
    pub fn applies_to_enis(&self) -> bool {
        self.interface_id == 0 && !(self.is_bypass() && self.kind == Self::KIND_SUB)
    }

    /// Of the IPsec policies that match, the one with the lowest rank applies. At equal priority, encryption ranks
    /// before bypass.
    #[inline(always)]
    pub fn rank(&self) -> u64 {
        u64::from(self.priority) << 1 | u64::from(self.is_bypass())
    }

    #[inline(always)]
    pub fn convert(&self, into: &mut IpsecPolicy) {
        let selector = &self.selector;
        into.is_ipv6 = selector.family == Self::AF_INET6;
        let ipv4 = |address: &Address| Address::v4(address.words()[0].to_ne_bytes());
        // An IPv4 address is stored as `::ffff:a.b.c.d`, so its mask is 96 bits longer.
        let mapped_bits = if into.is_ipv6 { 0 } else { 96 };
        into.source = if into.is_ipv6 { selector.source } else { ipv4(&selector.source) };
        into.destination = if into.is_ipv6 { selector.destination } else { ipv4(&selector.destination) };
        write_mask(mapped_bits + u32::from(selector.source_prefix), &mut into.source_mask);
        write_mask(mapped_bits + u32::from(selector.destination_prefix), &mut into.destination_mask);
        into.source_port = u16::from_be(selector.source_port);
        into.source_port_mask = u16::from_be(selector.source_port_mask);
        into.destination_port = u16::from_be(selector.destination_port);
        into.destination_port_mask = u16::from_be(selector.destination_port_mask);
        [into.mark, into.mark_mask] = self.mark;
        into.ifindex = selector.ifindex;
        into.protocol = selector.protocol;
        into.is_bypass = self.is_bypass();
    }
}

/// Writes the netmask of a prefix of `prefix` bits.
#[inline(never)]
fn write_mask(prefix: u32, mask: &mut Address) {
    let half = |bits: u32| (!u64::MAX.checked_shr(bits).unwrap_or(0)).to_be();
    let high = half(prefix);
    let low = half(prefix.saturating_sub(64));
    // SAFETY: both types are 16 bytes without padding, and any bytes are valid in either.
    *mask = unsafe { core::mem::transmute::<[u64; 2], Address>([high, low]) };
}

/// Where the running kernel keeps its IPsec policies, as byte offsets that the agent takes from the kernel's BTF.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct XfrmLayout {
    /// 0 if the programs cannot read the kernel's memory. They then rely only on the agent's copy of the IPsec
    /// policies, in the map `ipsec_policies`.
    pub is_known: u32,
    /// The offset of the device pointer in `sk_buff`.
    pub device: u32,
    /// The offset of the network namespace pointer in `net_device`.
    pub namespace: u32,
    /// The offset in `net` of the head of the list of all IPsec policies, which has the newest first.
    pub list: u32,
    /// The offset in `net` of the number of outbound IPsec policies.
    pub outbound_count: u32,
    /// The offset of the node that links an IPsec policy into that list, in `xfrm_policy`. All the offsets below are in
    /// `xfrm_policy` too.
    pub list_node: u32,
    pub is_dead: u32,
    pub index: u32,
    pub added_at: u32,
    pub selector: u32,
    pub mark: u32,
    pub priority: u32,
    pub interface_id: u32,
    pub kind: u32,
    pub action: u32,
    pub templates: u32,
}
