//! Strict mode: traffic between a branch pod and the rest of the node must go through the VPC, so that the pod's
//! security groups apply to it.
//!
//! Traffic between the pod and the node's own addresses passes through the network stack only on the node's side of the
//! VPC. On the pod's side it is redirected directly between the veth and the trunk. Otherwise the kernel would deliver
//! it locally, pass it to a socket before routing it (early demux), or reject its source address. The pod's other
//! packets are *marked* with `STRICT_MARK`, for which an ip rule routes them to the trunk.

use aya_ebpf::helpers::bpf_redirect_neigh;
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, AddressUse, Branch, DropReason, STRICT_MARK};

use crate::ethernet::ETHERTYPE_ARP;
use crate::maps;
use crate::packet::{self, Ip, Side};
use crate::redirect::redirect_to_eni;
use crate::tag::{Stage, Tag};
use crate::transport::TransportHead;
use crate::verdict::{CONTINUE, Verdict};
use crate::version::Version;

const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

/// Sends a frame of the strict-mode pod whose IPv4 address is `own` towards the trunk, or drops it. `ip` is `None` if
/// the frame is not IP. The caller has already checked an IPv6 source.
#[inline(always)]
pub fn from_pod<A: Version>(ctx: &TcContext, ip: Option<&Ip<A>>, own: &Address) -> Verdict {
    let skb = packet::skb(ctx);
    if skb.protocol() as u16 == ETHERTYPE_ARP.to_be() {
        return Ok(CONTINUE);
    }
    // The node would receive multicast, broadcast and frames of VLAN 0 locally, and the mark cannot route them to the
    // trunk. So they are dropped, here and below.
    let (Some(ip), Some(config), 0) = (ip, maps::config(), skb.vlan_present()) else {
        return Err(DropReason::Fenced);
    };
    let source = ip.address(Side::Source);
    let destination = ip.address(Side::Destination);
    if A::IS_IPV6 && is_neighbour_discovery(ctx, ip) {
        return Ok(CONTINUE);
    }
    let is_own = if A::IS_IPV6 { source.is_unicast() } else { own.is(&source.to_address()) };
    if !is_own || !destination.is_unicast() {
        return Err(DropReason::Fenced);
    }
    match maps::owned_address(destination).map(|owned| owned.used_by) {
        Some(AddressUse::Node) => {
            redirect_to_eni::<A>(ctx, config.trunk_ifindex, Tag::NONE.with_stage(Stage::Steered))
        }
        Some(AddressUse::Broadcast) => Err(DropReason::Fenced),
        Some(AddressUse::Pods) | None => {
            skb.set_mark(skb.mark() | STRICT_MARK);
            Ok(CONTINUE)
        }
    }
}

/// Whether the packet is neighbour discovery between the pod and the host end of its veth.
#[inline(always)]
fn is_neighbour_discovery<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> bool {
    let mut head = TransportHead::default();
    ip.protocol() == A::ICMP
        && !ip.address(Side::Destination).is_unicast()
        && ip.read_head(ctx, &mut head)
        && matches!(head.icmp_type(), NEIGHBOUR_SOLICITATION | NEIGHBOUR_ADVERTISEMENT)
}

/// Checks a packet that the kernel has routed to any pod's veth. If the packet is to or from a strict-mode pod and has
/// not been through the VPC, it is redirected to its sender's ENI. `tag` is the [`Tag`] that the packet got on the
/// trunk.
#[inline(always)]
pub fn to_pod<A: Version>(ctx: &TcContext, ip: &Ip<A>, tag: Tag) -> Verdict {
    let skb = packet::skb(ctx);
    let source = ip.address(Side::Source);
    // A marked packet gets here only if strict mode's ip rule has been removed, or if IPVS has routed the packet.
    if skb.mark() & STRICT_MARK == 0 && maps::strict_pod_by_veth(skb.ifindex()).is_none() {
        return Ok(CONTINUE);
    }
    if skb.mark() & STRICT_MARK != 0 {
        check_not_masqueraded(ctx, ip)?;
    }
    let is_from_eni = maps::eni(skb.ingress_ifindex()).is_some();
    let sender = maps::pod(source);
    // A pod that connects to itself through a Service sends its replies to the node, and netfilter restores the
    // Service's address as their source.
    let is_hairpin_reply = tag == Tag::FROM_STRICT_POD && sender.is_none();
    let out_ifindex = match sender {
        Some(_) if is_from_eni => None,
        Some(sender) => Some(sender.eni_ifindex),
        // A packet from an address that no ENI owns, such as a node-local DNS cache's, cannot go through the VPC.
        None => maps::owned_address(source).map(|owned| owned.eni_ifindex),
    };
    match out_ifindex {
        Some(out_ifindex) => redirect_to_eni::<A>(ctx, out_ifindex, Tag::NONE.with_stage(Stage::Steered)),
        // The packet was addressed to the node, and DNAT for a host port or a Local NodePort has sent it here.
        None if is_from_eni && !tag.has_passed_groups() && !is_hairpin_reply => {
            Err(DropReason::BypassesGroups)
        }
        None => Ok(CONTINUE),
    }
}

/// Rejects a strict-mode pod's packet that netfilter has masqueraded. With the node's address as its source, the node's
/// security groups would apply instead of the pod's.
///
/// A pod that connects to itself through a Service is masqueraded too. Such a hairpin connection is allowed, because it
/// reaches no other host or pod.
#[inline(always)]
pub fn check_not_masqueraded<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> Result<(), DropReason> {
    let is_hairpin = || {
        let receiver = maps::pod(ip.address(Side::Destination));
        receiver.is_some_and(|pod| pod.branch.strict_veth == packet::skb(ctx).ingress_ifindex())
    };
    if maps::is_node_owned(ip.address(Side::Source)) && !is_hairpin() {
        Err(DropReason::BypassesGroups)
    } else {
        Ok(())
    }
}

/// Puts a [`Tag`] on a packet that came in on the trunk, if a strict-mode pod of this node has sent it to the node.
#[inline(always)]
pub fn tag_if_to_node<A: Version>(ctx: &TcContext, ip: &Ip<A>) {
    let is_strict = maps::pod(ip.address(Side::Source)).is_some_and(|pod| pod.branch.strict_veth != 0);
    if is_strict && maps::is_node_owned(ip.address(Side::Destination)) {
        Tag::FROM_STRICT_POD.replace_on(ctx);
    }
}

/// Handles a packet whose VLAN tag for `branch` has just been removed. A packet from the node is redirected straight to
/// the pod's veth. Any other packet gets a [`Tag`] which says that it has passed the security groups. Nothing is done
/// unless the pod is in strict mode.
#[inline(always)]
pub fn from_vlan<A: Version>(ctx: &TcContext, ip: &Ip<A>, branch: &Branch) -> i32 {
    if branch.strict_veth == 0 {
        return CONTINUE;
    }
    if !maps::is_node_owned(ip.address(Side::Source)) {
        Tag::PASSED_GROUPS.put_on(ctx);
        return CONTINUE;
    }
    // The packet is not a cache hit, but this tag makes `to_pod` skip strict mode's checks.
    Tag::HIT.put_on(ctx);
    // SAFETY: the next hop may be null. The helper then looks up the pod's route itself: see
    // `__bpf_redirect_neigh_v4()` in net/core/filter.c.
    unsafe { bpf_redirect_neigh(branch.strict_veth, core::ptr::null_mut(), 0, 0) as i32 }
}
