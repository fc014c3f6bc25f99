//! Accounts for the packets that take the stack path.
//!
//! A packet's bytes are counted at the ENI that it crosses, because its peer's address is known there. Its connection
//! is followed at the pod's veth, where both directions have the addresses that the pod sees. If the veth lacks the
//! programs, the ENI's hooks follow the connection too.

use core::hint::black_box;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{PacketCount, Protocol};

use super::counters::Account;
use super::working_data::{Exit, UncountedPacket, WorkingData, reverse};
use super::{connections, flow_log};
use crate::route::{self, RouteQuery};
use crate::tag::Tag;
use crate::verifier::global_function;
use crate::version::Version;
use crate::{maps, packet, packet_scratch};

const IPV6_FRAGMENT: u8 = 44;

/// Whether the veth's programs are known to see all of the pod's packets.
#[inline(always)]
fn has_programs<A: Version>(veth_ifindex: u32) -> bool {
    // A pod with IPv6 always has them, for its source check.
    A::IS_IPV6 || maps::may_cache_on(veth_ifindex) || maps::policy_link(veth_ifindex).is_some()
}

/// Reads the packet into the scratch memory. Returns `None` if it is not of version `A`.
///
/// # Safety
/// As for [`WorkingData::current`].
#[inline(always)]
unsafe fn read<A: Version>(ctx: &TcContext) -> Option<&'static mut WorkingData> {
    // SAFETY: the caller follows the borrowing rule.
    let data = unsafe { WorkingData::current() }?;
    data.packet.read_skb::<A>(ctx).then_some(data)
}

global_function!(pub from_pod(skb: *mut __sk_buff) -> u32 = enter_from_pod as account_from_pod_ipv4, account_from_pod_ipv6);

/// Logs a pod's packet. It also counts the packets that are addressed to the node, which pass no other hook.
///
/// A reply to a masqueraded client is addressed to the node too, but leaves by an ENI. So the bytes are counted only
/// when this CPU's next packet comes, unless `to_eni` has counted them meanwhile.
#[inline(always)]
fn enter_from_pod<A: Version>(skb: *mut __sk_buff) -> u32 {
    let ctx = &TcContext::new(skb);
    // SAFETY: the reference is not used once the packet has been logged.
    let Some(data) = (unsafe { read::<A>(ctx) }) else { return 0 };
    let veth_ifindex = packet::skb(ctx).ifindex();
    // Conntrack holds a datagram's first fragment until the last has come, so later fragments must not replace it.
    let is_later_fragment = !A::IS_IPV6
        && data.packet.flow.protocol == Protocol::Other
        && data.packet.id == data.last_sent.id
        && data.last_sent.ingress_ifindex == veth_ifindex;
    if !is_later_fragment {
        data.last_sent = data.packet;
    }
    if data.to_node.veth_ifindex != 0 {
        Account::same_node(data.to_node.veth_ifindex).add_packet(PacketCount::Sent, data.to_node.bytes);
        data.to_node.veth_ifindex = 0;
    }
    data.select_sender(veth_ifindex, false);
    let is_to_node = is_to_node::<A>(skb, data);
    Tag::set_counted(ctx, is_to_node);
    if is_to_node {
        data.to_node = UncountedPacket { veth_ifindex, bytes: data.packet.bytes };
        connections::count_if_new(data, Account::same_node(veth_ifindex));
    }
    flow_log::add_packet();
    black_box(0)
}

/// A packet to a NodePort is left to the hook where it leaves, since its endpoint may be on another node.
#[inline(never)]
fn is_to_node<A: Version>(skb: *mut __sk_buff, WorkingData { packet, .. }: &WorkingData) -> bool {
    let flow = &packet.flow;
    let query = RouteQuery {
        ifindex: packet.ingress_ifindex,
        source: &A::from_address(&flow.local),
        destination: &A::from_address(&flow.remote),
        protocol: packet.next_protocol,
        source_port: 0,
        destination_port: 0,
        tos: 0,
    };
    route::look_up(&TcContext::new(skb), query).is_local()
        && !(flow.protocol.has_ports()
            && maps::config().is_some_and(|config| config.node_ports.contains(flow.remote_port)))
}

global_function!(pub from_eni(skb: *mut __sk_buff) -> u32 = enter_from_eni as account_from_eni_ipv4, account_from_eni_ipv6);

/// Counts a packet to a pod, after its SNAT has been reversed.
#[inline(always)]
fn enter_from_eni<A: Version>(skb: *mut __sk_buff) -> u32 {
    let ctx = &TcContext::new(skb);
    // SAFETY: the reference is not used once the packet has been logged.
    let Some(data) = (unsafe { read::<A>(ctx) }) else { return 0 };
    let Some(veth_ifindex) = maps::veth_index(&data.packet.flow.remote) else { return 0 };
    let account = Account::through_eni(veth_ifindex, packet::skb(ctx).ifindex(), &data.packet.flow.local);
    account.add_packet(PacketCount::ReceivedByVeth, data.packet.bytes);
    Tag::set_counted(ctx, true);
    if data.packet.needs_following() && !has_programs::<A>(veth_ifindex) {
        data.select_receiver(veth_ifindex);
        data.sighting.eni_ifindex = account.eni_ifindex;
        connections::count_if_new(data, account);
        flow_log::add_packet();
    }
    black_box(0)
}

global_function! {
    pub before_snat(skb: *mut __sk_buff, is_counted: bool) -> u32
        = read_before_snat as account_before_snat_ipv4, account_before_snat_ipv6
}

/// Reads a packet that `to_eni` has not translated yet, for [`after_snat`]. `is_counted` says that `from_pod` has
/// taken it for a packet to the node.
#[inline(always)]
fn read_before_snat<A: Version>(skb: *mut __sk_buff, is_counted: bool) -> u32 {
    let ctx = &TcContext::new(skb);
    let is_forwarded = packet::skb(ctx).ingress_ifindex() != 0;
    // SAFETY: nothing that this function calls borrows the scratch memory.
    let Some(data) = (unsafe { WorkingData::current() }) else { return 0 };
    data.exit = Exit { eni_ifindex: packet::skb(ctx).ifindex(), is_translated: false, is_counted };
    if !((is_forwarded || A::IS_IPV6) && data.packet.read_skb::<A>(ctx)) {
        data.packet.ingress_ifindex = 0;
    } else if !is_forwarded && data.packet.next_protocol == IPV6_FRAGMENT {
        // An IPv6 datagram that the kernel has reassembled has lost the link by which it came in.
        data.packet.ingress_ifindex = maps::veth_index(&data.packet.flow.local).unwrap_or(0);
    }
    black_box(0)
}

/// Tells [`after_snat`] by which ENI the packet leaves. It is 0 if the packet is replaced by a copy, which is counted
/// when it passes the hook.
#[inline(never)]
pub fn note_exit(eni_ifindex: u32, is_translated: bool) {
    // SAFETY: the borrow lasts for two writes.
    if let Some(data) = unsafe { WorkingData::current() } {
        data.exit.eni_ifindex = eni_ifindex;
        data.exit.is_translated = is_translated;
    }
}

global_function!(pub after_snat() -> u32 = leave_by_eni as account_to_eni_ipv4, account_to_eni_ipv6);

/// Counts the packet that [`before_snat`] has read.
#[inline(always)]
fn leave_by_eni<A: Version>() -> u32 {
    // SAFETY: the reference is not used once the packet has been logged.
    let Some(data) = (unsafe { WorkingData::current() }) else { return 0 };
    let veth_ifindex = data.packet.ingress_ifindex;
    if veth_ifindex == 0 || data.exit.eni_ifindex == 0 {
        return 0;
    }
    let account = Account::through_eni(veth_ifindex, data.exit.eni_ifindex, &data.packet.flow.remote);
    if data.exit.is_counted {
        data.to_node.veth_ifindex = 0;
    }
    let Some(is_last_sent) = count_for_sender(data, account, false) else { return 0 };
    // SAFETY: `to_eni` has finished with the transport header, and the borrow lasts for two reads.
    if let (true, Some(transport)) = (data.exit.is_translated, unsafe { packet_scratch::transport::<A>() }) {
        data.sighting.outer.local = transport.translated.local;
        data.sighting.outer.local_port = transport.translated.local_port;
    }
    if is_last_sent {
        flow_log::amend();
    } else if flow_log::is_on() && !has_programs::<A>(veth_ifindex) {
        flow_log::add_packet();
    }
    black_box(0)
}

/// Counts a packet that is leaving the network stack for its sender, unless it `is_counted`. If the packet is a pod's
/// and needs following, this selects the sender's connection, and returns whether `from_pod` has just seen the packet.
#[inline(always)]
fn count_for_sender(data: &mut WorkingData, account: Account, is_counted: bool) -> Option<bool> {
    let is_from_pod = is_counted || account.try_add_packet(PacketCount::Sent, data.packet.bytes);
    if !is_from_pod || !data.packet.needs_following() {
        return None;
    }
    let is_last_sent = data.is_last_sent();
    data.last_sent.ingress_ifindex = 0;
    data.select_sender(account.veth_ifindex, is_last_sent);
    data.sighting.outer = data.packet.flow;
    data.sighting.has_outer = true;
    data.sighting.eni_ifindex = account.eni_ifindex;
    if !is_counted {
        connections::count_if_new(data, account);
    }
    Some(is_last_sent)
}

/// Accounts for a packet that is about to enter a pod's veth. `is_counted` says that the link by which the packet came
/// in has counted it: for its sender on a veth, and for its receiver on an ENI.
#[inline(always)]
pub fn to_pod<A: Version>(ctx: &TcContext, tag: Tag, is_counted: bool) {
    leave_by_veth::<A>(ctx.skb.skb, tag.bits(), is_counted);
}

global_function! {
    leave_by_veth(skb: *mut __sk_buff, tag: u16, is_counted: bool) -> u32
        = deliver as account_to_pod_ipv4, account_to_pod_ipv6
}

#[inline(always)]
fn deliver<A: Version>(skb: *mut __sk_buff, tag: u16, is_counted: bool) -> u32 {
    let ctx = &TcContext::new(skb);
    // SAFETY: the reference is not used once the sender's connection has been amended.
    let Some(data) = (unsafe { read::<A>(ctx) }) else { return 0 };
    let ingress_ifindex = data.packet.ingress_ifindex;
    let is_from_eni = maps::eni(ingress_ifindex).is_some();
    if ingress_ifindex != 0
        && !is_from_eni
        && count_for_sender(data, Account::same_node(ingress_ifindex), is_counted) == Some(true)
    {
        flow_log::amend();
    }

    // SAFETY: the earlier reference is no longer in use, and this one is not used once the packet has been logged.
    let Some(data) = (unsafe { WorkingData::current() }) else { return 0 };
    let veth_ifindex = packet::skb(ctx).ifindex();
    if is_from_eni && is_counted && !(data.packet.needs_following() && has_programs::<A>(veth_ifindex)) {
        return 0;
    }
    data.select_receiver(veth_ifindex);
    read_snapshot::<A>(data, Tag::from_bits(tag));
    let mut account = Account::same_node(veth_ifindex);
    if is_from_eni {
        account = Account::through_eni(veth_ifindex, ingress_ifindex, &data.sighting.outer.remote);
        data.sighting.eni_ifindex = ingress_ifindex;
    }
    // The fragments of a reassembled IPv6 datagram have lost their link, and `from_eni` has counted those that it saw.
    let has_lost_link = A::IS_IPV6 && ingress_ifindex == 0 && data.packet.next_protocol == IPV6_FRAGMENT;
    if !(is_counted && (is_from_eni || has_lost_link)) {
        account.add_packet(PacketCount::ReceivedByVeth, data.packet.bytes);
    }
    connections::count_if_new(data, account);
    flow_log::add_packet();
    black_box(0)
}

/// Sets the sighting's outer flow to the addresses with which the packet came in. They are known only if the flow cache
/// has a snapshot of the packet. Otherwise netfilter is assumed to have translated nothing.
#[inline(always)]
fn read_snapshot<A: Version>(data: &mut WorkingData, tag: Tag) {
    reverse(&data.packet.flow, &mut data.sighting.outer);
    // SAFETY: the flow cache has finished with the packet, and the borrow ends with this function.
    let (Some(serial), Some(ring)) = (tag.snapshot_serial(), unsafe { packet_scratch::snapshots::<A>() })
    else {
        return;
    };
    if let Some(incoming) = ring.headers(serial)
        && matches!(data.packet.flow.protocol, Protocol::Tcp | Protocol::Udp)
        && incoming.key().ifindex == data.packet.ingress_ifindex
        && incoming.id == data.packet.id
        && incoming.sequence == data.packet.sequence
    {
        data.sighting.outer = incoming.key().as_receiver_sees_it();
        data.sighting.has_outer = true;
    }
}
