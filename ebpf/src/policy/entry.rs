//! Network policy where a packet enters the network stack: `from_pod` and `from_eni`.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{AddressUse, Config, DropReason, Owner, Protocol};

use super::check::{Check, Contents, Place};
use super::record::{self, Relation};
use super::sctp_to_node;
use crate::packet::{self, Ip, Side};
use crate::route::{self, RouteQuery};
use crate::tag::Tag;
use crate::transport::TransportHead;
use crate::version::Version;
use crate::{ethernet, maps, nat, packet_scratch, teams};

/// The ICMPv6 types of multicast listener discovery and neighbour discovery, without which IPv6 does not work.
const LINK_MAINTENANCE: core::ops::RangeInclusive<u8> = 130..=143;

/// Tags a reply to a connection that a pod opened through an ENI.
#[inline(always)]
pub fn from_eni<A: Version>(ctx: &TcContext, ip: &Ip<A>, config: &Config) -> Result<(), DropReason> {
    let is_to_node = nat::is_snat_address(ip.address(Side::Destination), config);
    let owner = if is_to_node { Owner::Host } else { Owner::Pod };
    from_outside(ctx, ip, owner, |source| {
        (config.trunk_ifindex != 0 || config.teams)
            && maps::pod(source).is_some_and(|pod| config.teams || pod.branch.strict_veth != 0)
    })
}

/// Tags a reply that comes from outside the node. `owner` says whether its destination is a pod or the node.
#[inline(always)]
pub fn from_outside<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    owner: Owner,
    is_local_pod: impl FnOnce(A) -> bool,
) -> Result<(), DropReason> {
    let tag = Tag::take_from(ctx).without_policy();
    let is_untagged_fragment = A::IS_IPV6 && ip.is_fragment() && tag == Tag::NONE;
    if is_untagged_fragment { Tag::FRAGMENT_FROM_ENI } else { tag }.put_on(ctx);
    if ip.is_later_fragment() {
        return Ok(());
    }
    // SAFETY: the reference is not used once `follow` has run.
    let check = unsafe { Check::current() }?;
    check.read(ctx, ip, Side::Destination, Place::EniIngress)?;
    check.owner = owner;
    let mut relation = record::follow()?;
    // A strict-mode pod, or a pod of another pool, answers a pod of this node through the VPC. That connection was judged
    // at the answering pod's veth, so its record has the sender as its local end.
    if relation == Relation::New && is_local_pod(ip.address(Side::Source)) {
        // SAFETY: the earlier reference is no longer in use, and the borrow ends before `follow` runs.
        unsafe { Check::current() }?.swap_ends();
        relation = record::follow()?;
    }
    if relation == Relation::Reply {
        Tag::add_allowed_by_policy(ctx);
    }
    Ok(())
}

/// Tags a pod's reply. Any other packet is left to the hook where it leaves the network stack, and is judged here only
/// if it would pass no such hook.
#[inline(always)]
pub fn from_pod<A: Version>(ctx: &TcContext) -> Result<(), DropReason> {
    let skb = packet::skb(ctx);
    let Some(link) = maps::policy_link(skb.ifindex()) else { return Ok(()) };
    // SAFETY: nothing that this function calls borrows the IP header.
    let ip = unsafe { packet_scratch::ip_header::<A>() }.ok_or(DropReason::RewriteFailed)?;
    // The kernel strips any number of VLAN 0 tags, and forwards the packet: see `__netif_receive_skb_core()` in
    // net/core/dev.c.
    if !packet::has_ethertype::<A>(ctx) || !ip.read_tagged_frame(ctx) {
        return if ethernet::is_vlan(skb.protocol() as u16) { Err(DropReason::ForgedSource) } else { Ok(()) };
    }
    let own = A::from_address(if A::IS_IPV6 { &link.ipv6 } else { &link.ipv4 });
    let source = ip.address(Side::Source);
    if !source.is_same(&own) && (!A::IS_IPV6 || source.is_unicast()) {
        return Err(DropReason::ForgedSource);
    }
    if A::IS_IPV6 && ip.is_fragment() {
        Tag::FRAGMENT_FROM_POD.put_on(ctx);
    }
    if ip.is_later_fragment() || (A::IS_IPV6 && is_link_maintenance(ctx, ip)) {
        return Ok(());
    }

    // SAFETY: the reference is not used once `follow` has run.
    let check = unsafe { Check::current() }?;
    check.read(ctx, ip, Side::Source, Place::Veth)?;
    // An IPv6 packet may be from a link-local address. Every pod is in `policy_pods` under its IPv4 address.
    if !source.is_same(&own) {
        check.query.client = link.ipv4;
        check.state.has_origin = true;
    }
    check.last_from_pod = check.flow;
    check.last_flags = check.segment.flags;
    check.has_refused_last = false;
    match record::follow()? {
        Relation::Reply => Tag::add_allowed_by_policy(ctx),
        Relation::New if !will_be_judged_later(ctx.skb.skb, ip) => {
            record::judge_new()?;
            record::store()?;
        }
        Relation::New | Relation::Request => {}
    }
    Ok(())
}

/// A packet of this kind that the node forwards is still judged where it leaves.
#[inline(always)]
fn is_link_maintenance<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> bool {
    let mut head = TransportHead::default();
    ip.protocol() == A::ICMP && ip.read_head(ctx, &mut head) && LINK_MAINTENANCE.contains(&head.icmp_type())
}

/// Whether the packet will reach `to_eni`, `to_pod`, `to_link` or `to_node`. This borrows the [`Check`].
#[inline(never)]
fn will_be_judged_later<A: Version>(skb: *mut __sk_buff, ip: &Ip<A>) -> bool {
    // SAFETY: nothing that this function calls borrows the check.
    let Ok(check) = (unsafe { Check::current() }) else { return false };
    let destination = ip.address(Side::Destination);
    let query = RouteQuery {
        ifindex: check.ifindex,
        source: &ip.address(Side::Source),
        destination: &destination,
        protocol: ip.protocol(),
        source_port: check.query.client_port,
        destination_port: check.query.server_port,
        tos: ip.tos(),
    };
    let route = route::look_up(&TcContext::new(skb), query);
    // `to_node` cannot tell a link-local source from a Service's address.
    if !ip.address(Side::Source).is_unicast() || !destination.is_unicast() || route.is_tunnel() {
        return false;
    }
    if !route.is_local() {
        return !route.leads_to(|ifindex| !super::has_programs(ifindex));
    }
    // Only unicast TCP and UDP pass the socket lookup, and a new SCTP association is judged by the node's answer. A
    // strict-mode pod reaches the node's ENIs through the VPC, and a team's pod their NodePorts.
    match maps::owned_address(destination).map(|owned| owned.used_by) {
        Some(AddressUse::Broadcast) => false,
        Some(AddressUse::Node) if maps::strict_pod_by_veth(check.ifindex).is_some() => false,
        Some(AddressUse::Node) if teams::node_ports::is_from_team_to_node_port(&TcContext::new(skb), ip) => {
            false
        }
        _ if check.contents != Contents::Flow => false,
        _ if check.flow.protocol == Protocol::Sctp => !sctp_to_node::has_association::<A>(check),
        _ => matches!(check.flow.protocol, Protocol::Tcp | Protocol::Udp),
    }
}
