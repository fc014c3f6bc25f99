//! In `strict` mode, what passes between a branch pod and the rest of the node goes by way of the VPC.
//!
//! Traffic with the node's own addresses meets the stack only on the node's side. On the pod's side too, the
//! kernel would deliver it locally, or hand it to a socket before routing it, or refuse its source.

use aya_ebpf::helpers::bpf_redirect_neigh;
use aya_ebpf::programs::TcContext;
use eniac_common::{AddressUse, Branch, Config, DropReason, STRICT_MARK};

use crate::packet::{self, Ip, Side};
use crate::tag::{Stage, Tag};
use crate::{CONTINUE, Verdict, egress, maps};

/// On any pod's veth, for a packet that is about to take the stack.
#[inline(always)]
pub fn from_pod(ctx: &TcContext, ip: &Ip, config: &Config) -> Verdict {
    let skb = packet::skb(ctx);
    let Some(veth) =
        maps::pod(ip.address(Side::Source)).map(|pod| pod.branch.strict_veth).filter(|veth| *veth != 0)
    else {
        // Should it be a strict pod that forges, reverse-path filtering drops this.
        return Ok(CONTINUE);
    };
    if veth != skb.ifindex {
        return Err(DropReason::ForgedSource);
    }
    if is_nodes(ip.address(Side::Destination)) {
        return egress::send_by(ctx, config.trunk_ifindex, Tag::NONE.at(Stage::Steered));
    }
    skb.mark |= STRICT_MARK;
    Ok(CONTINUE)
}

/// On any pod's veth, for a packet that the stack has routed there.
#[inline(always)]
pub fn to_pod(ctx: &TcContext, ip: &Ip) -> Verdict {
    let (skb, source) = (packet::skb(ctx), ip.address(Side::Source));
    if maps::pod(ip.address(Side::Destination)).is_none_or(|pod| pod.branch.strict_veth != skb.ifindex) {
        return Ok(CONTINUE);
    }
    let exit = match maps::pod(source) {
        Some(sender) => maps::eni(skb.ingress_ifindex).is_none().then_some(sender.eni_ifindex),
        // No ENI could send from any other address, such as a node-local DNS cache's.
        None => maps::owned_address(source).map(|owned| owned.eni_ifindex),
    };
    exit.map_or(Ok(CONTINUE), |exit| egress::send_by(ctx, exit, Tag::NONE.at(Stage::Steered)))
}

/// For a packet that has just lost the tag of `branch`.
#[inline(always)]
pub fn from_vlan(ctx: &TcContext, ip: &Ip, branch: &Branch) -> i32 {
    if branch.strict_veth == 0 || !is_nodes(ip.address(Side::Source)) {
        return CONTINUE;
    }
    Tag::HIT.put_on(ctx);
    // SAFETY: without a next hop, the helper finds the pod's route itself.
    unsafe { bpf_redirect_neigh(branch.strict_veth, core::ptr::null_mut(), 0, 0) as i32 }
}

#[inline(always)]
fn is_nodes(address: [u8; 4]) -> bool {
    maps::owned_address(address).is_some_and(|owned| owned.used_by == AddressUse::Node)
}
