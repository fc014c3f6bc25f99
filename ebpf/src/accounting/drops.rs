//! Accounts for the packets that the programs drop.

use core::hint::black_box;

use aya_ebpf::bindings::{__sk_buff, xdp_md};
use aya_ebpf::helpers::bpf_xdp_get_buff_len;
use aya_ebpf::programs::{TcContext, XdpContext};
use eniac_common::{Address, AddressUse, DropReason, PacketCount, PolicyQuery};

use super::counters::Account;
use super::flow_log;
use super::working_data::WorkingData;
use crate::packet::{self, Frame};
use crate::{clock, maps};

/// Tells the flow log which rule has denied the connection of the packet that is being handled, or would have.
#[inline(never)]
pub fn note_denial(query: &PolicyQuery, rule: u32, is_audit: bool) {
    // SAFETY: the borrow ends with this function.
    let Some(WorkingData { denial, .. }) = (unsafe { WorkingData::current() }) else { return };
    denial.client = query.client;
    denial.server = query.server;
    denial.client_port = query.client_port;
    denial.server_port = query.server_port;
    denial.rule = rule;
    denial.tick = clock::tick() as u32;
    denial.is_audit = is_audit;
}

#[inline(always)]
pub fn in_tc(skb: *mut __sk_buff, reason: DropReason) {
    if read_dropped_skb(skb) != 0 {
        count_dropped_packet(packet::skb(&TcContext::new(skb)).ifindex(), reason);
    }
}

/// This is a [global function](crate::verifier).
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn read_dropped_skb(skb: *mut __sk_buff) -> u32 {
    let ctx = &TcContext::new(skb);
    read(ctx, packet::skb(ctx).ingress_ifindex(), ctx.len()).into()
}

#[inline(never)]
pub fn in_xdp(xdp: *mut xdp_md, reason: DropReason) {
    let ctx = &XdpContext::new(xdp);
    // SAFETY: the helper takes only the context.
    if read(ctx, ctx.ifindex(), unsafe { bpf_xdp_get_buff_len(xdp) } as u32) {
        count_dropped_packet(ctx.ifindex(), reason);
    }
}

/// Accounts for network policy's verdict on the packet that `from_pod` has just passed to the node by this veth.
#[inline(always)]
pub fn in_socket_lookup(veth_ifindex: u32, verdict: Result<(), DropReason>) {
    // SAFETY: the reference is not used once the connection has been amended.
    let Some(data) = (unsafe { WorkingData::current() }) else { return };
    if data.last_sent.ingress_ifindex != veth_ifindex {
        return;
    }
    data.select_sender(veth_ifindex, true);
    if let Err(reason) = verdict {
        data.sighting.drop_reason = reason as u32;
        data.to_node.veth_ifindex = 0;
        Account::same_node(veth_ifindex).add_packet(PacketCount::SentAndDropped, data.last_sent.bytes);
    }
    flow_log::amend();
}

#[inline(always)]
fn read(frame: &impl Frame, ingress_ifindex: u32, bytes: u32) -> bool {
    // SAFETY: nothing that this function calls borrows the scratch memory.
    let Some(WorkingData { packet, .. }) = (unsafe { WorkingData::current() }) else { return false };
    packet.ingress_ifindex = ingress_ifindex;
    packet.bytes = bytes;
    packet.read_any(frame)
}

/// Counts the packet in the scratch memory for each of its ends that is a pod. `ifindex` is the link at which it is
/// dropped. This is a [global function](crate::verifier).
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn count_dropped_packet(ifindex: u32, reason: DropReason) -> u32 {
    count_for_sender(ifindex, reason);
    count_for_receiver(reason);
    black_box(0)
}

#[inline(always)]
fn count_for_sender(ifindex: u32, reason: DropReason) {
    // SAFETY: the reference is not used once the packet has been logged.
    let Some(data) = (unsafe { WorkingData::current() }) else { return };
    let veth_ifindex = data.packet.ingress_ifindex;
    if !maps::is_pod_veth(veth_ifindex) {
        return;
    }
    let flow = &data.packet.flow;
    let account = if is_on_node(&flow.remote) {
        Account::same_node(veth_ifindex)
    } else {
        // Only a budget drops a packet after its ENI has been selected.
        let own_eni = maps::pod_at(&flow.local).filter(|_| reason != DropReason::OverBudget);
        Account::through_eni(veth_ifindex, own_eni.map_or(ifindex, |pod| pod.eni_ifindex), &flow.remote)
    };
    account.add_packet(PacketCount::SentAndDropped, data.packet.bytes);
    data.select_sender(veth_ifindex, ifindex != veth_ifindex && data.is_last_sent());
    data.sighting.drop_reason = reason as u32;
    flow_log::add_packet();
}

#[inline(always)]
fn count_for_receiver(reason: DropReason) {
    // SAFETY: the reference is not used once the packet has been logged.
    let Some(data) = (unsafe { WorkingData::current() }) else { return };
    let packet = &data.packet;
    let Some(veth_ifindex) = maps::veth_index(&packet.flow.remote) else { return };
    let account = match maps::eni(packet.ingress_ifindex) {
        Some(_) => Account::through_eni(veth_ifindex, packet.ingress_ifindex, &packet.flow.local),
        None => Account::same_node(veth_ifindex),
    };
    account.add_packet(PacketCount::ReceivedAndDropped, packet.bytes);
    data.select_receiver(veth_ifindex);
    data.sighting.eni_ifindex = account.eni_ifindex;
    data.sighting.drop_reason = reason as u32;
    flow_log::add_packet();
}

#[inline(always)]
fn is_on_node(address: &Address) -> bool {
    maps::veth_index(address).is_some()
        || maps::owned_address_at(address).is_some_and(|owned| owned.used_by == AddressUse::Node)
}
