//! The table of endpoints. An endpoint is one interface of a pod's sandbox, from its ADD to its DEL.
//!
//! ```text
//!  ADD ─▶ Adding ─▶ Wiring ─▶ Running ─▶ DEL, or its veth is gone
//!           ▲                    │
//!           └───── Rewiring ◀────┘  the runtime repeats the ADD
//! ```
//!
//! Every lease in ipam has an endpoint. Only an endpoint that is `Adding` may have no lease.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use eniac_model::annotations::CardSelector;
use eniac_model::link::LinkId;
use eniac_model::veth::VethOwner;
use eniac_model::{Sandbox, Time};
use tracing::Span;

use crate::event::RequestId;

#[derive(Clone, Debug)]
pub struct Endpoint {
    /// The sandbox and the pod, with what the pod asked for when it was added.
    pub owner: VethOwner,
    /// The name of the host end of the veth.
    pub veth: String,
    /// The veth's ifindex and the id of its peer's network namespace. They are looked up during the ADD if the eBPF
    /// programs need them, and otherwise at a resync.
    pub link: Option<LinkId>,
    pub state: EndpointState,
}

#[derive(Clone, Debug)]
pub enum EndpointState {
    /// The plugin is waiting for the reply to an ADD.
    Adding(PendingAdd),
    /// The plugin has the addresses, and may still be adding their routes. A missing route is not drift yet.
    Wiring {
        until: Time,
    },
    Running,
    /// The plugin is replacing the veth. A missing veth does not mean that the sandbox has gone.
    Rewiring {
        until: Time,
    },
}

#[derive(Clone, Debug)]
pub struct PendingAdd {
    pub request: RequestId,
    pub step: AddStep,
    /// The cards on which the pod wants its address.
    pub cards: CardSelector,
    /// How many interfaces the sandbox has.
    pub interfaces: u16,
    /// The pod's UID, if the runtime passed it.
    pub uid: Option<String>,
    pub since: Time,
    /// Whether this ADD created the endpoint's lease. The pod has then never used the address.
    pub created_lease: bool,
    /// The span in which everything about this ADD is logged.
    pub span: Span,
}

/// What an ADD is waiting for, in the order of the steps. A step's IPv4 address is the key under which ipam stores the
/// endpoint's lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddStep {
    /// The veth's ifindex and peer namespace are being looked up. Only striped and branch pods, and pods on a node with
    /// IPv6 or network policy, need them.
    FindVeth,
    /// The ADD waits for an address. A striped pod then waits for its lanes, and a branch pod for its gateway's MAC
    /// address.
    Allocate,
    /// The lease is being written to the checkpoint and the maps, and so is the pod's network policy.
    Program(Ipv4Addr),
    /// The network policy agent is being told of the pod, or the pod is being annotated.
    Register(Ipv4Addr),
}

impl Endpoint {
    pub fn pending_add(&self) -> Option<&PendingAdd> {
        match &self.state {
            EndpointState::Adding(add) => Some(add),
            _ => None,
        }
    }
}

#[derive(Debug, Default)]
pub struct Endpoints {
    by_sandbox: BTreeMap<Sandbox, Endpoint>,
    /// The endpoints that are `Adding`, oldest request first. With this index an ADD does not iterate over the running
    /// pods.
    adding: BTreeMap<RequestId, Sandbox>,
}

impl Endpoints {
    pub fn get(&self, sandbox: &Sandbox) -> Option<&Endpoint> {
        self.by_sandbox.get(sandbox)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Sandbox, &Endpoint)> {
        self.by_sandbox.iter()
    }

    /// Returns the endpoints of one sandbox container. A multi-NIC pod has several.
    pub fn of_container(&self, container_id: &str) -> impl Iterator<Item = (&Sandbox, &Endpoint)> {
        let first = Sandbox { container_id: container_id.into(), interface: String::new() };
        self.by_sandbox.range(first..).take_while(move |(sandbox, _)| sandbox.container_id == container_id)
    }

    /// Returns the ADDs that have no reply yet, oldest first.
    pub fn pending_adds(&self) -> impl Iterator<Item = (&Endpoint, &PendingAdd)> {
        self.adding.keys().filter_map(|request| self.pending_add(*request))
    }

    pub fn pending_add(&self, request: RequestId) -> Option<(&Endpoint, &PendingAdd)> {
        let endpoint = self.by_sandbox.get(self.adding.get(&request)?)?;
        Some((endpoint, endpoint.pending_add()?))
    }

    /// Returns the requests of the ADDs that wait for an address, oldest first.
    pub(crate) fn waiting_for_address(&self) -> Vec<RequestId> {
        let waiting = self.pending_adds().filter(|(_, add)| add.step == AddStep::Allocate);
        waiting.map(|(_, add)| add.request).collect()
    }

    /// Returns the ADDs whose leases are being written to the checkpoint and the maps, with their addresses.
    pub(crate) fn being_programmed(&self) -> Vec<(RequestId, Ipv4Addr)> {
        let with_address = |(_, add): (_, &PendingAdd)| match add.step {
            AddStep::Program(address) => Some((add.request, address)),
            _ => None,
        };
        self.pending_adds().filter_map(with_address).collect()
    }

    /// Replaces any endpoint of the same sandbox.
    pub(crate) fn insert(&mut self, endpoint: Endpoint) {
        let sandbox = endpoint.owner.sandbox();
        self.remove(&sandbox);
        if let Some(add) = endpoint.pending_add() {
            self.adding.insert(add.request, sandbox.clone());
        }
        self.by_sandbox.insert(sandbox, endpoint);
    }

    pub(crate) fn remove(&mut self, sandbox: &Sandbox) -> Option<Endpoint> {
        let endpoint = self.by_sandbox.remove(sandbox)?;
        if let Some(add) = endpoint.pending_add() {
            self.adding.remove(&add.request);
        }
        Some(endpoint)
    }

    pub(crate) fn set_state(&mut self, sandbox: &Sandbox, state: EndpointState) {
        if let Some(endpoint) = self.remove(sandbox) {
            self.insert(Endpoint { state, ..endpoint });
        }
    }

    pub(crate) fn set_link(&mut self, sandbox: &Sandbox, link: LinkId) {
        if let Some(endpoint) = self.by_sandbox.get_mut(sandbox) {
            endpoint.link = Some(link);
        }
    }

    pub(crate) fn set_step(&mut self, request: RequestId, step: AddStep) {
        if let Some(add) = self.pending_add_mut(request) {
            add.step = step;
        }
    }

    pub(crate) fn mark_lease_created(&mut self, request: RequestId) {
        if let Some(add) = self.pending_add_mut(request) {
            add.created_lease = true;
        }
    }

    /// Makes the endpoints whose time for wiring or rewiring has passed `Running`.
    pub(crate) fn expire(&mut self, now: Time) {
        for endpoint in self.by_sandbox.values_mut() {
            if let EndpointState::Wiring { until } | EndpointState::Rewiring { until } = endpoint.state
                && now >= until
            {
                endpoint.state = EndpointState::Running;
            }
        }
    }

    fn pending_add_mut(&mut self, request: RequestId) -> Option<&mut PendingAdd> {
        match &mut self.by_sandbox.get_mut(self.adding.get(&request)?)?.state {
            EndpointState::Adding(add) => Some(add),
            _ => None,
        }
    }
}
