//! Applies the rules of SNAT to a flow that opens on the direct path.

use aya_ebpf::bindings::__sk_buff;
use eniac_common::{Config, Family, Flow, Pod};

pub use super::ipsec::has_policies as has_ipsec_policies;
pub use super::outbound::eni_of;
pub use super::ports::{claim as claim_port, is_paused};
pub use super::stripe::put_lane_back;
use super::{Scope, is_striped_flow, scope, stripe};
use crate::version::{V4, Version};

/// What SNAT needs of a flow between a pod and an address behind an ENI.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Treatment {
    Nothing,
    /// The flow keeps its address, and needs a record with the purpose `Nat` for that.
    Record,
    /// The flow is striped if the pod opens it, and otherwise needs a record.
    Lane,
    /// The flow gets the address of a lane or of the node if the pod opens it, and otherwise needs a record.
    Translation,
}

#[inline(always)]
pub fn treatment<A: Version>(pod: &Pod, local: A, remote: A, config: &Config) -> Treatment {
    match scope(local, remote, config) {
        Scope::Translated => Treatment::Translation,
        _ if is_striped_flow(pod, remote, config) => Treatment::Lane,
        Scope::Untranslated => Treatment::Record,
        Scope::Vpc => Treatment::Nothing,
    }
}

/// Sets `key.local` to the source address that a pod's new flow gets. Returns whether that is a lane's address.
#[inline(always)]
pub fn choose_source<A: Version>(
    skb: *mut __sk_buff,
    key: &mut Flow,
    treatment: Treatment,
    config: &Config,
) -> bool {
    let is_striped = crate::maps::is_striped(A::from_address(&key.remote), config);
    let lane = if is_striped { stripe::next_lane(skb, key) } else { 0 };
    match lane {
        0 if treatment == Treatment::Translation => {
            crate::teams::snat::set_translated_source::<A>(key, config)
        }
        0 => {}
        lane => key.local = V4::to_address(lane.to_ne_bytes()),
    }
    lane != 0
}
