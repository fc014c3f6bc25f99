//! SNAT: which flows are translated, and which need a connection record to stay untranslated. `docs/internals/snat.md`
//! gives the rules, and [`crate::connections`] defines *owner*, *inside* and *outside*.

pub mod direct;
pub mod fragments;
pub mod inbound;
mod ipsec;
pub mod outbound;
mod ports;
mod socket;
mod stripe;
mod xfrm;

use eniac_common::{AddressUse, Config, Direct, Flow, Pod, Protocol, Segment};

use crate::version::Version;
use crate::{maps, teams};

/// Whether `address` is the node's primary address, to which SNAT translates pods' flows.
#[inline(always)]
pub fn is_node_address<A: Version>(address: A, config: &Config) -> bool {
    A::node_address(config).is_same(&address) && !address.is_same(&A::UNSPECIFIED)
}

/// Whether pods' flows may be translated to `address`: it is the node's primary address or, with striping, a lane's.
#[inline(always)]
pub fn is_snat_address<A: Version>(address: A, config: &Config) -> bool {
    is_node_address(address, config)
        || (!A::IS_IPV6
            && config.striping
            && maps::owned_address(address).is_some_and(|owned| owned.used_by == AddressUse::Node))
}

/// How the settings treat a new flow between a pod and a remote address.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    /// The flow is never translated to the node's address, and needs no record.
    Vpc,
    /// The flow is not translated to the node's address. A record keeps it untranslated if the settings change.
    Untranslated,
    /// The flow is translated if the pod opens it.
    Translated,
}

#[inline(always)]
fn scope<A: Version>(local: A, remote: A, config: &Config) -> Scope {
    if local.is_egress_only() {
        return Scope::Translated;
    }
    match maps::direct(remote) {
        Some(Direct::Vpc) => Scope::Vpc,
        None if config.snat && teams::snat::gets_node_snat(local, remote, config) => Scope::Translated,
        _ => Scope::Untranslated,
    }
}

#[inline(always)]
fn is_striped_flow<A: Version>(pod: &Pod, remote: A, config: &Config) -> bool {
    pod.striped_netns >= 0 && maps::is_striped(remote, config)
}

/// Whether a flow that the pod at `local` opens to `remote` gets the address of the node or of a lane.
#[inline(always)]
fn is_translated_if_opened<A: Version>(local: A, remote: A, config: &Config) -> bool {
    scope(local, remote, config) == Scope::Translated
        || maps::pod(local).is_some_and(|pod| is_striped_flow(pod, remote, config))
}

/// Whether a pod's flow to `remote` could be translated to `local`, which must be an address that [`is_snat_address`]
/// accepts.
#[inline(always)]
fn is_shared_with_pods<A: Version>(local: A, remote: A, config: &Config) -> bool {
    let has_egress_only = || A::IS_IPV6 || maps::families().is_some_and(|families| families.ipv4_egress);
    let uses_node_address = || has_egress_only() || (config.snat && maps::direct(remote).is_none());
    remote.is_unicast()
        && (maps::is_striped(remote, config)
            || (is_node_address(local, config) && uses_node_address())
            || (config.teams && has_egress_only()))
}

/// Whether a flow of the node needs a record, so that no pod's flow is given its port. A NodePort needs none, because
/// pods' flows are never given NodePorts.
#[inline(always)]
fn must_hold_port<A: Version>(flow: &Flow, config: &Config) -> bool {
    !(flow.protocol.has_ports() && config.node_ports.contains(flow.local_port))
        && is_shared_with_pods(A::from_address(&flow.local), A::from_address(&flow.remote), config)
}

/// Whether a packet without a connection record may create one.
#[inline(always)]
fn can_open(flow: &Flow, segment: &Segment) -> bool {
    flow.protocol != Protocol::Tcp || segment.can_open()
}

/// Whether a packet without a connection record is from the middle of a TCP connection.
#[inline(always)]
fn is_mid_stream(flow: &Flow, segment: &Segment) -> bool {
    flow.protocol == Protocol::Tcp && !segment.is_bare_syn()
}
