//! What the direct path does where a packet leaves the network stack: in `to_eni` before SNAT, and in `to_pod`.

use aya_ebpf::programs::TcContext;
use eniac_common::{Connection, DropReason, End, Flow, FlowPath, LinkKind, Owner, Protocol};

use super::translate::rewrite_flow;
use super::working_data::DirectScratch;
use super::{collisions, fragments, record, stack_flows};
use crate::packet::{self, Ip, Side};
use crate::packet_scratch::direct as scratch;
use crate::transport::PacketKind;
use crate::version::Version;
use crate::{cache, connections, maps, packet_scratch};

/// Restores the Service's address in a packet to a direct flow's client. It also notes the UDP flows that take the
/// stack path, and keeps them and new connections apart from the direct flows.
#[inline(always)]
pub fn leave<A: Version>(ctx: &TcContext, ip: &Ip<A>, to: LinkKind) -> Result<(), DropReason> {
    let is_to_pod = to == LinkKind::Pod;
    // No direct flow has the node as an end, but the node sends ICMP errors about such flows. A reassembled datagram
    // may have lost the link by which it came in.
    if packet::skb(ctx).ingress_ifindex() == 0
        && !ip.is_fragment()
        && !(is_to_pod && ip.protocol() == A::ICMP)
    {
        return Ok(());
    }
    if is_to_pod && ip.is_later_fragment() {
        return fragments::translate_later(ctx, ip, Side::Source);
    }
    if is_to_pod && ip.is_fragment() {
        fragments::forget(ip);
    }
    let local = if is_to_pod { Side::Destination } else { Side::Source };
    // SAFETY: nothing that this function calls borrows the transport header, or this part of the scratch memory.
    let ((kind, transport), DirectScratch { flow, key, routed, .. }) = unsafe {
        (packet_scratch::parse_transport(ctx, ip, local).ok_or(DropReason::RewriteFailed)?, scratch::<A>()?)
    };
    *flow = transport.flow;
    if kind == PacketKind::Opaque || !matches!(flow.protocol, Protocol::Tcp | Protocol::Udp) {
        return Ok(());
    }
    let is_datagram = kind == PacketKind::Flow && flow.protocol == Protocol::Udp;
    let is_syn = kind == PacketKind::Flow && transport.segment.is_bare_syn();
    // A source that netfilter has masqueraded is the node's, and its record is in the other table.
    if !is_to_pod && (!(is_datagram || is_syn) || maps::pod_at(&flow.local).is_none()) {
        return Ok(());
    }
    // SAFETY: this is the only record that the function borrows.
    let Some((sender, record)) = (unsafe { find(is_to_pod, flow, key) }) else {
        if is_datagram {
            stack_flows::add(flow);
        }
        return Ok(());
    };
    if is_syn && record.is_closed() {
        connections::remove(Owner::Pod, key, record);
        return Ok(());
    }
    // Conntrack knows no direct flow, so it may translate a new flow to the same addresses and ports. Once it has an
    // entry for the direct flow, it gives the new flow another port. A fragment is taken to be the direct flow's own.
    let is_of_other_flow = if is_syn {
        sender == record.opener && !record.is_part_of_handshake(sender, &transport.segment)
    } else {
        is_datagram && !ip.is_fragment()
    };
    if is_of_other_flow && record.direct.path == FlowPath::Direct {
        if is_datagram && !cache::is_agent_running() {
            // Conntrack keeps the two flows apart once both take the stack path.
            connections::remove(Owner::Pod, key, record);
            stack_flows::add(flow);
            return Ok(());
        }
        // The flow stays direct until the agent releases it. On the stack path it would match the other flow's entry.
        record::request_release(key);
    }
    if is_of_other_flow && is_syn {
        *routed = if is_to_pod { flow.reversed() } else { *flow };
        collisions::remember(routed, &transport.segment);
        return Err(DropReason::PortsInUse);
    }
    if is_to_pod && record.direct.client() == Some(sender.other()) {
        *routed = record.direct.dialled_flow(key);
        rewrite_flow(ctx, ip, kind, transport, Side::Destination, (flow, routed))?;
    }
    Ok(())
}

/// Returns the record of a direct flow, and the end of it that sent the packet. `key` is set to the record's key.
///
/// # Safety
/// As for [`connections::get`].
#[inline(always)]
unsafe fn find(is_to_pod: bool, flow: &Flow, key: &mut Flow) -> Option<(End, &'static mut Connection)> {
    let is_direct = |record: &&mut Connection| record.is_direct();
    // SAFETY: at most one lookup's record is returned, and the caller rules out other references to it.
    unsafe {
        if let Some(record) = connections::by_inside(Owner::Pod, flow, key) {
            return Some(record)
                .filter(is_direct)
                .map(|record| (if is_to_pod { End::Remote } else { End::Local }, record));
        }
        if !is_to_pod {
            return None;
        }
        // The record of a flow between two pods has the server as its local end.
        *key = flow.reversed();
        let record = connections::get_unexpired(Owner::Pod, key).filter(is_direct)?;
        record.direct.is_between_pods().then_some((End::Local, record))
    }
}
