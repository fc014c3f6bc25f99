//! Accounts for the packets that the flow cache or the direct path forwards.

use core::hint::{black_box, cold_path};

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{DestinationClass, DirectState, FlowAction, LinkKind, PacketCount, PacketPath};

use super::counters::Account;
use super::flow_log;
use super::working_data::{WorkingData, reverse};
use crate::packet;
use crate::tag::Tag;
use crate::verifier::global_function;
use crate::version::Version;

/// Counts a packet that is about to be rewritten by `action`. `skips_veth` says that it will be delivered straight into
/// a pod. If it goes through the pod's veth, `to_pod` does the rest for the receiver.
#[inline(always)]
pub fn count<A: Version>(ctx: &TcContext, action: &FlowAction<A>, skips_veth: bool, path: PacketPath) {
    let skb = packet::skb(ctx);
    if action.is_logged {
        cold_path();
        log_forwarded(ctx.skb.skb, skips_veth, path, action);
    }
    let class = action.destination_class;
    if !action.to_pod {
        let account = Account { veth_ifindex: skb.ifindex(), eni_ifindex: action.out.ifindex, class };
        return account.add_packet(PacketCount::Sent, skb.len());
    }
    if class == DestinationClass::SameNode {
        cold_path();
        Account::same_node(skb.ifindex()).add_packet(PacketCount::Sent, skb.len());
        if skips_veth {
            Account::same_node(action.out.ifindex).add_packet(PacketCount::ReceivedPastVeth, skb.len());
        }
    } else {
        let account = Account { veth_ifindex: action.out.ifindex, eni_ifindex: skb.ifindex(), class };
        let count = if skips_veth { PacketCount::ReceivedPastVeth } else { PacketCount::ReceivedByVeth };
        account.add_packet(count, skb.len());
    }
    if !skips_veth {
        cold_path();
        Tag::set_counted(ctx, true);
    }
}

/// Counts a new direct flow, whose first packet came in by the link `ifindex` of the kind `from`.
#[inline(always)]
pub fn count_connection(state: &DirectState, from: LinkKind, ifindex: u32) {
    let DirectState { to_local, to_remote, .. } = state;
    if state.is_between_pods() {
        Account::same_node(ifindex).add_connection(true);
        return Account::same_node(to_local.ifindex).add_connection(false);
    }
    let account = Account {
        veth_ifindex: to_local.ifindex,
        eni_ifindex: to_remote.ifindex,
        class: to_remote.destination_class,
    };
    account.add_connection(from == LinkKind::Pod);
}

global_function! {
    log_forwarded(skb: *mut __sk_buff, skips_veth: bool, path: PacketPath; action: &FlowAction<A>) -> u32
        = log as log_forwarded_ipv4, log_forwarded_ipv6
}

#[inline(always)]
fn log<A: Version>(skb: *mut __sk_buff, skips_veth: bool, path: PacketPath, action: &FlowAction<A>) -> u32 {
    let ctx = &TcContext::new(skb);
    let ifindex = packet::skb(ctx).ifindex();
    // SAFETY: the reference is not used once the packet has been logged.
    let Some(data) = (unsafe { WorkingData::current() }) else { return 0 };
    if !data.packet.read_skb::<A>(ctx) {
        return 0;
    }
    let is_between_pods = action.destination_class == DestinationClass::SameNode;
    if is_between_pods || !action.to_pod {
        data.select_sender(ifindex, false);
        data.sighting.outer = action.out.as_sender_sees_it();
        data.sighting.has_outer = true;
        data.sighting.path = path;
        data.sighting.eni_ifindex = if is_between_pods { 0 } else { action.out.ifindex };
        flow_log::add_packet();
    }
    // SAFETY: the earlier reference is no longer in use, and this one is not used once the packet has been logged.
    if skips_veth && let Some(data) = unsafe { WorkingData::current() } {
        data.select_receiver(action.out.ifindex);
        data.key.flow = action.out.as_receiver_sees_it();
        reverse(&data.packet.flow, &mut data.sighting.outer);
        data.sighting.has_outer = true;
        data.sighting.path = path;
        data.sighting.eni_ifindex = if is_between_pods { 0 } else { ifindex };
        flow_log::add_packet();
    }
    black_box(0)
}
