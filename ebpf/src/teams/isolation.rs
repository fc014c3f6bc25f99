//! Makes traffic between pools go through the VPC, so that the security groups of both pools apply to it.
//!
//! Such a packet passes the network stack twice. The first time, netfilter applies any Service, and [`to_pod`] redirects
//! the packet to its sender's ENI. The VPC then delivers it to the receiver's ENI, like any packet from another node.
//!
//! A pod and its own node reach each other directly. What the node only forwards under its own address, as it does for a
//! NodePort, goes through the VPC as the node's traffic.

use aya_ebpf::helpers::bpf_redirect_neigh;
use aya_ebpf::programs::TcContext;
use eniac_common::{AddressUse, Config, DropReason, Pod, Protocol, Segment};

use super::node_ports::{self, has_any_flag, is_to_node_port};
use crate::maps;
use crate::packet::{self, Ip, Side};
use crate::redirect::redirect_to_eni;
use crate::tag::{Stage, Tag};
use crate::verdict::{CONTINUE, Verdict};
use crate::version::Version;

/// Checks the source of a pod's packet, and sends a team's packet for a NodePort to the VPC.
#[inline(always)]
pub fn from_pod<A: Version>(ctx: &TcContext, ip: &Ip<A>, config: &Config) -> Verdict {
    let ifindex = packet::skb(ctx).ifindex();
    let Some(sender) = maps::pod_by_veth(ifindex) else { return Ok(CONTINUE) };
    // The source tells `to_pod` the sender's pool, and a node's reverse-path filter may be loose.
    if !A::IS_IPV6 && maps::veth_index(&ip.address(Side::Source).to_address()) != Some(ifindex) {
        return Err(DropReason::ForgedSource);
    }
    if sender.pool != 0 && is_to_node_port(ctx, ip, config) {
        return send_through_vpc::<A>(ctx, sender.eni_ifindex);
    }
    let may_be_reply = sender.pool != 0 && may_answer_masqueraded_client(ctx, ip);
    if A::IS_IPV6 && ip.is_fragment() {
        let may_be_masqueraded = sender.pool == 0 || may_be_reply;
        if may_be_masqueraded { Tag::FRAGMENT_FROM_POD } else { Tag::FRAGMENT_FROM_TEAM }.replace_on(ctx);
    } else if may_be_reply {
        Tag::FROM_TEAM_TO_NODE.replace_on(ctx);
    }
    Ok(CONTINUE)
}

/// A masqueraded client has the node's address. A TCP segment without ACK is left out, since it could open a connection to
/// a Service whose external address is the node's. A reset opens nothing, and need not have ACK.
#[inline(always)]
fn may_answer_masqueraded_client<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> bool {
    maps::is_node_owned(ip.address(Side::Destination))
        && (ip.protocol() != Protocol::Tcp as u8
            || ip.is_later_fragment()
            || has_any_flag(ctx, ip, Segment::ACK | Segment::RST))
}

/// Checks a packet that the kernel has routed to a pod's veth, and redirects it if it has yet to pass the VPC.
#[inline(always)]
pub fn to_pod<A: Version>(ctx: &TcContext, ip: &Ip<A>, tag: Tag) -> Verdict {
    let ingress_ifindex = packet::skb(ctx).ingress_ifindex();
    let Some(receiver) = maps::pod_by_veth(packet::skb(ctx).ifindex()) else { return Ok(CONTINUE) };
    // An IPv6 datagram that the kernel has reassembled has lost the link by which it came in, but has kept its tag.
    let has_lost_link = ingress_ifindex == 0 && tag != Tag::NONE;
    let is_from_eni = maps::eni(ingress_ifindex).is_some() || (has_lost_link && !tag.is_fragment_from_pod());
    if is_from_eni && (receiver.pool == 0 || tag.has_passed_groups() || tag.is_at(Stage::Hit)) {
        return Ok(CONTINUE);
    }
    check_fragment_not_masqueraded(ip, tag)?;
    let source = ip.address(Side::Source);
    let verdict = match maps::pod(source) {
        Some(sender) if sender.pool == receiver.pool => Ok(CONTINUE),
        Some(_) if is_from_eni => Err(DropReason::BypassesGroups),
        Some(sender) => send_through_vpc::<A>(ctx, sender.eni_ifindex),
        // The node itself has sent the packet.
        None if ingress_ifindex == 0 && !has_lost_link => Ok(CONTINUE),
        None => check_forwarded(ctx, source, receiver, tag, is_from_eni),
    };
    if verdict == Ok(CONTINUE) && receiver.pool != 0 {
        node_ports::note_local_client(ctx, ip);
    }
    verdict
}

/// Checks a packet that the node forwards to a pod, and whose source is no pod of this node.
#[inline(always)]
fn check_forwarded<A: Version>(
    ctx: &TcContext,
    source: A,
    receiver: &Pod,
    tag: Tag,
    is_from_eni: bool,
) -> Verdict {
    let origin = maps::pod_by_veth(packet::skb(ctx).ingress_ifindex());
    if let Some(origin) = origin {
        if origin.pool == receiver.pool {
            return Ok(CONTINUE);
        }
        check_not_masqueraded(origin, tag)?;
    }
    match maps::owned_address(source).filter(|owned| owned.used_by == AddressUse::Node) {
        _ if receiver.pool == 0 => Ok(CONTINUE),
        Some(owned) => send_through_vpc::<A>(ctx, owned.eni_ifindex),
        // DNAT for a host port or a Local NodePort has sent the packet here, and no ENI could send it under its source.
        None if is_from_eni || origin.is_some() => Err(DropReason::BypassesGroups),
        // The packet came in by another link of the node, such as a tunnel, or is a reassembled reply from a Service.
        None => Ok(CONTINUE),
    }
}

/// Checks a packet that the kernel has routed to an ENI.
#[inline(always)]
pub fn to_eni<A: Version>(ctx: &TcContext, ip: &Ip<A>, tag: Tag) -> Verdict {
    check_fragment_not_masqueraded(ip, tag)?;
    if let Some(origin) = maps::pod_by_veth(packet::skb(ctx).ingress_ifindex())
        && maps::pod(ip.address(Side::Source)).is_none()
    {
        check_not_masqueraded(origin, tag)?;
    }
    Ok(CONTINUE)
}

/// Rejects a team's packet whose source netfilter has changed, since the node's groups would apply instead of the
/// team's. The exception is a reply to a masqueraded client, which the pod addressed to the node.
#[inline(always)]
fn check_not_masqueraded(origin: &Pod, tag: Tag) -> Result<(), DropReason> {
    if origin.pool == 0 || tag == Tag::FROM_TEAM_TO_NODE { Ok(()) } else { Err(DropReason::BypassesGroups) }
}

/// Like [`check_not_masqueraded`], for an IPv6 datagram that has lost the link by which it came in.
#[inline(always)]
fn check_fragment_not_masqueraded<A: Version>(ip: &Ip<A>, tag: Tag) -> Result<(), DropReason> {
    if A::IS_IPV6 && tag == Tag::FRAGMENT_FROM_TEAM && maps::is_node_owned(ip.address(Side::Source)) {
        return Err(DropReason::BypassesGroups);
    }
    Ok(())
}

/// Prepares a packet from an ENI for [`to_pod`], after its SNAT has been reversed.
#[inline(always)]
pub fn from_eni<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> Verdict {
    let destination = ip.address(Side::Destination).to_address();
    if maps::pod_at(&destination).is_none_or(|pod| pod.pool == 0) {
        // The own address of a team's ENI would lead to the node, its NodePorts and its host ports under the team's groups.
        let is_team_eni = maps::eni(packet::skb(ctx).ifindex()).is_some_and(|eni| eni.pool != 0);
        if is_team_eni && maps::is_node_owned(ip.address(Side::Destination)) {
            return Err(DropReason::BypassesGroups);
        }
        if A::IS_IPV6 && ip.is_fragment() {
            Tag::ensure_on(ctx);
        }
        return Ok(CONTINUE);
    }
    // The kernel would reject a packet that has one of the node's addresses as its source.
    if maps::is_node_owned(ip.address(Side::Source)) {
        let veth_ifindex = maps::veth_index(&destination).ok_or(DropReason::NoPod)?;
        // The packet is not a cache hit, but this tag makes `to_pod` let it pass.
        Tag::HIT.put_on(ctx);
        // SAFETY: the next hop may be null. The helper then looks up the pod's route itself.
        return Ok(unsafe { bpf_redirect_neigh(veth_ifindex, core::ptr::null_mut(), 0, 0) } as i32);
    }
    Tag::add_passed_groups(ctx);
    Ok(CONTINUE)
}

#[inline(always)]
fn send_through_vpc<A: Version>(ctx: &TcContext, eni_ifindex: u32) -> Verdict {
    redirect_to_eni::<A>(ctx, eni_ifindex, Tag::NONE.with_stage(Stage::Steered))
}
