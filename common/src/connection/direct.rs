//! What a connection record holds for a flow on the direct path.
//!
//! The record's key is the flow on its ENI or, between two pods, on the server's veth. The *dialled* flow is the flow
//! as a pod that is the client sends it. If that differs from the key for any reason but SNAT, the record holds it, and
//! the map `nat_index` leads from it to the key.

use super::end::End;
use crate::{Address, DestinationClass, Flow};

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowPath {
    Stack = 0,
    Direct = 1,
    /// The flow has asked the agent to give it to conntrack. Until then its packets pass through the network stack,
    /// and the programs still translate the Service's address.
    Leaving = 2,
    /// Like `Leaving`, while the agent creates the conntrack entry. The client's packets are dropped for that moment,
    /// because conntrack would give them another source port once the programs had translated them.
    Moving = 3,
}

/// What is behind the link by which a packet leaves.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextHop {
    /// The gateway of an ENI.
    Gateway = 0,
    /// The destination itself, in the subnet of an ENI.
    Neighbour = 1,
    Pod = 2,
}

/// How the packets of one direction leave the node's routing.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hop {
    pub ifindex: u32,
    pub mtu: u16,
    pub next: NextHop,
    pub destination_class: DestinationClass,
    /// The destination and source MACs. They are not used for a gateway.
    pub macs: [[u8; 6]; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DirectState {
    /// The destination of the dialled flow. The port is 0 if the record holds no dialled flow.
    pub dialled: Address,
    pub dialled_port: u16,
    /// The source port of the dialled flow. The key has another port if two flows would otherwise look the same.
    pub client_port: u16,
    pub to_local: Hop,
    pub to_remote: Hop,
    pub path: FlowPath,
    /// Whether `dialled` is a Service's address.
    pub is_service: bool,
    /// For how many seconds the client of a UDP Service has been sending without an answer. If the flow has never been
    /// answered, only the time without an agent counts.
    pub unanswered_seconds: u8,
    /// The low byte of the flow cache's generation when the hops were last looked up.
    pub generation: u8,
}

impl DirectState {
    pub const NONE: Self = {
        let hop = Hop {
            ifindex: 0,
            mtu: 0,
            next: NextHop::Gateway,
            destination_class: DestinationClass::SameNode,
            macs: [[0; 6]; 2],
        };
        Self {
            dialled: Address::NONE,
            dialled_port: 0,
            client_port: 0,
            to_local: hop,
            to_remote: hop,
            path: FlowPath::Stack,
            is_service: false,
            unanswered_seconds: 0,
            generation: 0,
        }
    };

    #[inline(always)]
    pub fn hop_to(&self, end: End) -> &Hop {
        if end == End::Local { &self.to_local } else { &self.to_remote }
    }

    #[inline(always)]
    pub fn is_between_pods(&self) -> bool {
        self.to_remote.next == NextHop::Pod
    }

    /// Returns the end that sends the dialled flow, if the record holds one.
    #[inline(always)]
    pub fn client(&self) -> Option<End> {
        (self.dialled_port != 0).then_some(if self.is_between_pods() { End::Remote } else { End::Local })
    }

    /// Returns the dialled flow of the record whose key is `key`. The record must hold one.
    #[inline(always)]
    pub fn dialled_flow(&self, key: &Flow) -> Flow {
        Flow {
            protocol: key.protocol,
            local: *if self.is_between_pods() { &key.remote } else { &key.local },
            remote: self.dialled,
            local_port: self.client_port,
            remote_port: self.dialled_port,
        }
    }

    /// Whether `flow` is the dialled flow of the record whose key is `key`.
    #[inline(always)]
    pub fn is_dialled_as(&self, key: &Flow, flow: &Flow) -> bool {
        self.dialled_port == flow.remote_port
            && self.client_port == flow.local_port
            && self.dialled.is(&flow.remote)
            && flow.local.is(if self.is_between_pods() { &key.remote } else { &key.local })
    }
}
