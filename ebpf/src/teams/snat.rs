//! The source address of a team's flows to outside the VPC.

use eniac_common::{Config, Family, Flow};

use crate::maps;
use crate::version::{V4, Version};

/// Whether the pod at `local` gets the node's SNAT towards `remote`. A team's pod does only if its ENIConfig says so.
#[inline(always)]
pub fn gets_node_snat<A: Version>(local: A, remote: A, config: &Config) -> bool {
    let bits = |address: A| u32::from_ne_bytes(address.to_address().ipv4);
    A::IS_IPV6 || !config.teams || gets_ipv4_snat(bits(local), bits(remote))
}

#[inline(never)]
fn gets_ipv4_snat(local: u32, remote: u32) -> bool {
    maps::pod(local.to_ne_bytes())
        .is_none_or(|pod| pod.pool == 0 || maps::is_team_snat(pod.pool, remote.to_ne_bytes()))
}

/// Replaces `key.local`, a pod's address, with the address to which the pod's flow is translated. That is the node's
/// address, or that of the pod's own ENI for a team's IPv6-only pod.
#[inline(always)]
pub fn set_translated_source<A: Version>(key: &mut Flow, config: &Config) {
    if A::IS_IPV6 || !config.teams || !set_address_of_own_eni(key) {
        A::node_address(config).store_in(&mut key.local);
    }
}

/// Returns false if the flow is to get the node's address instead.
#[inline(never)]
fn set_address_of_own_eni(key: &mut Flow) -> bool {
    let Some(pod) = maps::pod_at(&key.local) else { return false };
    let is_outside =
        || maps::config().is_some_and(|config| config.snat) && maps::direct(key.remote.ipv4).is_none();
    if pod.pool == 0 || (maps::is_team_snat(pod.pool, key.remote.ipv4) && is_outside()) {
        return false;
    }
    // No ENI owns the unspecified address, so the flow is dropped while the pod's ENI is missing.
    key.local = maps::eni(pod.eni_ifindex).map_or(V4::UNSPECIFIED, |eni| eni.address.ipv4).to_address();
    true
}
