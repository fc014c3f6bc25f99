//! The keys by which a connection is found.

use crate::Address;

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// Any protocol without a variant, such as ESP. The flow's `remote_port` holds its number.
    Other = 0,
    /// ICMP or ICMPv6. The flow's `local_port` holds the query's identifier.
    Icmp = 1,
    Tcp = 6,
    Udp = 17,
    Gre = 47,
    Sctp = 132,
}

impl Protocol {
    /// Whether the header starts with a source port and a destination port.
    #[inline(always)]
    pub fn has_ports(self) -> bool {
        matches!(self, Self::Tcp | Self::Udp | Self::Sctp)
    }

    /// Whether translation can tell two flows to one destination apart, by a port or an identifier.
    #[inline(always)]
    pub fn has_local_port(self) -> bool {
        !matches!(self, Self::Other | Self::Gre)
    }
}

/// Both directions of a flow, named from this node's side.
///
/// It is aligned so that a program copies it in five words, which fit its registers.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub protocol: Protocol,
    pub local: Address,
    pub remote: Address,
    pub local_port: u16,
    pub remote_port: u16,
}

impl Flow {
    /// The same flow, named from its other end.
    pub fn reversed(&self) -> Self {
        let Self { protocol, local, remote, local_port, remote_port } = *self;
        Self { protocol, local: remote, remote: local, local_port: remote_port, remote_port: local_port }
    }

    /// The protocol's number in the IP header. ICMPv6 has that of ICMP.
    pub fn protocol_number(&self) -> u32 {
        if self.protocol == Protocol::Other { self.remote_port.into() } else { self.protocol as u32 }
    }
}

/// A value of `nat_index`: the parts of a flow that the outside sees differently from the flow's owner.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outside {
    pub local: Address,
    pub local_port: u16,
    /// 0 if the owner sees the real remote port.
    pub remote_port: u16,
}

impl Outside {
    /// The entry that leads from the flow `inside` to the flow `outside`.
    #[inline(always)]
    pub fn between(inside: &Flow, outside: &Flow) -> Self {
        let remote_port = if inside.remote_port == outside.remote_port { 0 } else { outside.remote_port };
        Self { local: outside.local, local_port: outside.local_port, remote_port }
    }

    /// The key of the record of `inside`.
    #[inline(always)]
    pub fn flow(&self, inside: &Flow) -> Flow {
        let remote_port = if self.remote_port == 0 { inside.remote_port } else { self.remote_port };
        Flow { local: self.local, local_port: self.local_port, remote_port, ..*inside }
    }

    /// Whether this entry of the flow `inside` leads to the record at `outside`.
    #[inline(always)]
    pub fn leads_to(&self, inside: &Flow, outside: &Flow) -> bool {
        let remote_port = if self.remote_port == 0 { inside.remote_port } else { self.remote_port };
        self.local_port == outside.local_port
            && remote_port == outside.remote_port
            && self.local.is(&outside.local)
    }
}
