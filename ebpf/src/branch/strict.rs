//! In `strict` mode, what passes between a branch pod and the rest of the node goes by way of the VPC.
//!
//! Traffic with the node's own addresses meets the stack only on the node's side. On the pod's side too, the
//! kernel would deliver it locally, or hand it to a socket before routing it, or refuse its source.

use aya_ebpf::helpers::bpf_redirect_neigh;
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, AddressUse, Branch, DropReason, STRICT_MARK};

use super::ETHERTYPE_ARP;
use crate::packet::{self, Ip, Side};
use crate::tag::{Stage, Tag};
use crate::{CONTINUE, Verdict, egress, maps};

/// On any pod's veth, for a frame that is about to take the stack.
#[inline(always)]
pub fn from_pod(ctx: &TcContext) -> Verdict {
    let (skb, mut ip) = (packet::skb(ctx), Ip::default());
    let (Some(own), Some(config)) = (maps::strict_pod_on(skb.ifindex), maps::config()) else {
        return Ok(CONTINUE);
    };
    if skb.protocol as u16 == ETHERTYPE_ARP.to_be() {
        return Ok(CONTINUE);
    }
    // The node would take IPv6, multicast, broadcasts and frames of VLAN 0, none of which the mark can lead away.
    let (is_plain, destination) = (ip.read_frame(ctx), ip.address(Side::Destination));
    if !is_plain || !own.is(&Address::v4(ip.address(Side::Source))) || !(1..224).contains(&destination[0]) {
        return Err(DropReason::Fenced);
    }
    match maps::owned_address(destination).map(|owned| owned.used_by) {
        Some(AddressUse::Node) => egress::send_by(ctx, config.trunk_ifindex, Tag::NONE.at(Stage::Steered)),
        Some(AddressUse::Broadcast) => Err(DropReason::Fenced),
        Some(AddressUse::Pods) | None => {
            skb.mark |= STRICT_MARK;
            Ok(CONTINUE)
        }
    }
}

/// On any pod's veth, for a packet that the stack has routed there.
#[inline(always)]
pub fn to_pod(ctx: &TcContext, ip: &Ip) -> Verdict {
    let (skb, source) = (packet::skb(ctx), ip.address(Side::Source));
    // A marked packet comes here only if the rule has been removed, or IPVS has routed it.
    if skb.mark & STRICT_MARK == 0 && maps::strict_pod_on(skb.ifindex).is_none() {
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
