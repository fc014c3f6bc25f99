//! The keys by which a connection record is found.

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

    /// Whether the protocol has a port or an identifier by which SNAT can distinguish two flows to one destination.
    #[inline(always)]
    pub fn has_local_port(self) -> bool {
        !matches!(self, Self::Other | Self::Gre)
    }
}

/// The 5-tuple of a flow, which is the same for both directions: `local` is the end on this node.
///
/// It is aligned so that a program copies it as five 64-bit words, which fit in registers.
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
    /// Returns the flow with its local and remote ends swapped.
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        let Self { protocol, local, remote, local_port, remote_port } = *self;
        Self { protocol, local: remote, remote: local, local_port: remote_port, remote_port: local_port }
    }

    /// Returns the protocol's number in the IP header. For ICMPv6 it returns the number of ICMP.
    pub fn protocol_number(&self) -> u32 {
        if self.protocol == Protocol::Other { self.remote_port.into() } else { self.protocol as u32 }
    }
}

/// Whether a connection belongs to a pod or to the node, which selects the table that has its record.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// The record is in `nat`.
    Pod = 0,
    /// The record is in `host_nat`. The node owns its sockets' flows and those that netfilter masquerades.
    Host = 1,
}

impl Owner {
    pub const ALL: [Self; 2] = [Self::Pod, Self::Host];

    #[inline(always)]
    pub fn other(self) -> Self {
        if self == Self::Pod { Self::Host } else { Self::Pod }
    }
}

/// The parts of a translated flow that differ on the wire. This is the value of the map `nat_index`.
///
/// That map, the *index*, is keyed by the *inside* flow, which the pod or the node sees. Its value turns that into the
/// *outside* flow, which is on the wire and is the key of the [`Connection`](crate::Connection).
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outside {
    pub local: Address,
    pub local_port: u16,
    /// The remote port on the wire, or 0 if it is the same as in the inside flow.
    pub remote_port: u16,
    /// The remote address of the record's key if the entry is for the dialled flow of a direct flow. Otherwise zero.
    pub remote: Address,
}

impl Outside {
    /// Returns the index entry that maps a dialled flow to the key of its record.
    #[inline(always)]
    pub fn of_dialled(key: &Flow) -> Self {
        Self {
            local: key.local,
            local_port: key.local_port,
            remote_port: key.remote_port,
            remote: key.remote,
        }
    }

    #[inline(always)]
    pub fn is_of_dialled(&self) -> bool {
        !self.remote.is(&Address::NONE)
    }

    /// Returns the index entry that maps the flow `inside` to the flow `outside`.
    #[inline(always)]
    pub fn between(inside: &Flow, outside: &Flow) -> Self {
        let remote_port = if inside.remote_port == outside.remote_port { 0 } else { outside.remote_port };
        Self { local: outside.local, local_port: outside.local_port, remote_port, remote: Address::NONE }
    }

    /// Returns the outside flow of `inside`, which is the key of its connection record.
    #[inline(always)]
    pub fn flow(&self, inside: &Flow) -> Flow {
        let remote_port = if self.remote_port == 0 { inside.remote_port } else { self.remote_port };
        let remote = *if self.is_of_dialled() { &self.remote } else { &inside.remote };
        Flow {
            protocol: inside.protocol,
            local: self.local,
            remote,
            local_port: self.local_port,
            remote_port,
        }
    }

    /// Whether this index entry maps the flow `inside` to the flow `outside`.
    #[inline(always)]
    pub fn leads_to(&self, inside: &Flow, outside: &Flow) -> bool {
        let remote_port = if self.remote_port == 0 { inside.remote_port } else { self.remote_port };
        self.local_port == outside.local_port
            && remote_port == outside.remote_port
            && self.local.is(&outside.local)
            && outside.remote.is(if self.is_of_dialled() { &self.remote } else { &inside.remote })
    }
}
