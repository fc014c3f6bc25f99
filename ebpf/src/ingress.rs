//! The main stage of `from_eni`: reversing SNAT. It runs before netfilter, because conntrack must see a pod's flow
//! under the pod's address in both directions.

use aya_ebpf::programs::TcContext;
use eniac_common::{Config, DropReason, Owner};

use crate::packet::{self, Ip, Side};
use crate::verdict::{CONTINUE, Verdict};
use crate::version::Version;
use crate::{branch, maps, nat};

/// `is_untranslated` says that network policy has already found a record without a translation.
#[inline(always)]
pub fn reverse_snat<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    config: &Config,
    is_untranslated: bool,
) -> Verdict {
    if config.trunk_ifindex == packet::skb(ctx).ifindex() {
        branch::strict::tag_if_to_node(ctx, ip);
    }
    // A pod's egress-only address, with which it reaches the IP family that it lacks, accepts only replies to
    // translated flows. Those are addressed to the node.
    let destination = ip.address(Side::Destination);
    let recipient = if nat::is_snat_address(destination, config) {
        Owner::Host
    } else if destination.is_egress_only() && maps::pod(destination).is_some() {
        return Err(DropReason::EgressOnly);
    } else if A::IS_IPV6 {
        // A pod's own IPv6 address is never translated.
        return Ok(CONTINUE);
    } else {
        Owner::Pod
    };
    if is_untranslated && !ip.is_fragment() {
        return Ok(CONTINUE);
    }
    nat::inbound::translate(ctx, ip, recipient, config)
}
