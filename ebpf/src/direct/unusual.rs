//! Handles a direct flow's unusual packets and ICMP errors where they come in.

use aya_ebpf::helpers::bpf_redirect;
use aya_ebpf::programs::TcContext;
use eniac_common::{
    Address, Connection, DropReason, End, FlowPath, Hop, LinkKind, NextHop, PolicyVerdict, Protocol,
};

use super::outcome::NOT_DIRECT;
use super::translate::rewrite_flow;
use super::working_data::DirectScratch;
use super::{fragments, record, service, stack_flows};
use crate::ethernet::ETHERNET_LEN;
use crate::packet::{self, Ip, Side};
use crate::packet_scratch::direct as scratch;
use crate::redirect::redirect_to_eni;
use crate::tag::Tag;
use crate::transport::PacketKind;
use crate::verdict::{CONTINUE, Verdict};
use crate::version::{Header, Version};
use crate::{clock, connections, packet_scratch, rewrite};

#[inline(always)]
pub fn enter<A: Version>(ctx: &TcContext, from: LinkKind) -> Verdict {
    // SAFETY: nothing that this function calls borrows the IP header.
    let ip = unsafe { packet_scratch::ip_header::<A>() }.ok_or(DropReason::RewriteFailed)?;
    if !ip.read_frame(ctx) {
        return Ok(NOT_DIRECT);
    }
    let is_from_pod = from == LinkKind::Pod;
    if is_from_pod && ip.is_later_fragment() {
        return fragments::translate_later(ctx, ip, Side::Destination).map(|()| NOT_DIRECT);
    }
    if is_from_pod && ip.is_fragment() {
        fragments::forget(ip);
    }
    let local = if is_from_pod { Side::Source } else { Side::Destination };
    // SAFETY: nothing that this function calls borrows the transport header, or this part of the scratch memory.
    let ((kind, transport), DirectScratch { flow, key, routed, .. }) = unsafe {
        (packet_scratch::parse_transport(ctx, ip, local).ok_or(DropReason::RewriteFailed)?, scratch::<A>()?)
    };
    *flow = transport.flow;
    if kind == PacketKind::Opaque || !matches!(flow.protocol, Protocol::Tcp | Protocol::Udp) {
        return Ok(NOT_DIRECT);
    }
    let ifindex = packet::skb(ctx).ifindex();
    // SAFETY: this is the only record that the function borrows.
    let found = unsafe { record::find(from, flow, key, clock::seconds()) };
    let Some((sender, record)) =
        found.filter(|(sender, record)| record::is_direct_from(record, *sender, from, ifindex))
    else {
        if is_from_pod && flow.protocol == Protocol::Udp && service::is_kube_proxy_address(&flow.remote) {
            stack_flows::add(flow);
        }
        return Ok(NOT_DIRECT);
    };
    if kind == PacketKind::Error && !may_forward_error(ip, record, from, &flow.local) {
        return Ok(NOT_DIRECT);
    }
    // SNAT and network policy track their own records.
    if kind == PacketKind::Flow && record.purpose.is_only_for_cache() {
        connections::track(record, flow.protocol, sender, &transport.segment);
    }
    if is_from_pod && record.direct.client() == Some(sender) {
        if record.direct.path == FlowPath::Moving {
            return Err(DropReason::NatMoving);
        }
        *routed = if sender == End::Local { *key } else { key.reversed() };
        rewrite_flow(ctx, ip, kind, transport, Side::Source, (flow, routed))?;
    }
    if kind == PacketKind::Flow {
        return Ok(CONTINUE);
    }
    if !is_from_pod && record.is_translated(key) {
        transport.translated = record.inside_flow(key);
        rewrite::flow(ctx, ip, kind, transport, Side::Destination)?;
    }
    forward_error::<A>(ctx, record.direct.hop_to(sender.other()))
}

/// A pod may send an error only from `local`, which is its own address in the flow.
#[inline(always)]
fn may_forward_error<A: Version>(ip: &Ip<A>, record: &Connection, from: LinkKind, local: &Address) -> bool {
    ip.ttl() > 1
        && !ip.is_fragment()
        && record.policy.verdict != PolicyVerdict::Denied
        && (from != LinkKind::Pod || A::from_address(local).is_same(&ip.address(Side::Source)))
}

/// Sends an ICMP error to the hook of its outgoing link. Conntrack knows nothing of the flow, so on the stack path
/// kube-proxy would drop the error as INVALID.
#[inline(always)]
fn forward_error<A: Version>(ctx: &TcContext, hop: &Hop) -> Verdict {
    // The packet may share its data with a copy that tcpdump holds.
    let _ = ctx.pull_data(A::USUAL_PAYLOAD);
    // SAFETY: nothing else borrows the packet.
    let header =
        unsafe { packet::in_place_mut::<A::Header>(ctx, ETHERNET_LEN) }.ok_or(DropReason::RewriteFailed)?;
    let change = header.decrement_ttl();
    rewrite::update_device_sum_for_header::<A>(ctx, change);
    if hop.next != NextHop::Pod {
        return redirect_to_eni::<A>(ctx, hop.ifindex, Tag::NONE);
    }
    rewrite::store(ctx, 0, &hop.macs)?;
    Tag::add_allowed_by_policy(ctx);
    // SAFETY: the helper takes no pointers.
    Ok(unsafe { bpf_redirect(hop.ifindex, 0) } as i32)
}
