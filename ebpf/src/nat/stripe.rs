//! Choosing the ENI for a striped pod's new flow.

use aya_ebpf::bindings::{__sk_buff, bpf_sock_tuple};
use aya_ebpf::helpers::{bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release};
use eniac_common::{Event, Flow, MOST_LANES, Mapping, Protocol, State};

use crate::maps;
use crate::transport::Control;

/// The size of the tuple's IPv4 form, by which the helpers tell the family.
const IPV4_TUPLE_LEN: u32 = 12;

/// The own address of the lane whose turn it is, or 0 if the flow is not to be striped.
#[inline(never)]
pub fn next_lane(skb: *mut __sk_buff, flow: &Flow) -> u32 {
    let Some(pod) = maps::pod_mut(&flow.local).filter(|pod| pod.striped_netns >= 0) else { return 0 };
    let Some(lanes) = maps::lanes(pod.eni_ifindex) else { return 0 };
    let count = lanes.count;
    if count == 0 || !is_as_dialled(skb, flow, pod.striped_netns) {
        return 0;
    }
    let turn = pod.next_lane;
    pod.next_lane = turn.wrapping_add(1);
    let lane = maps::eni(lanes.ifindexes[core::hint::black_box(turn % count) as usize % MOST_LANES]);
    let Some(lane) = lane.filter(|eni| eni.up) else { return 0 };
    maps::count(Event::FlowStriped);
    u32::from_ne_bytes(lane.address.ipv4)
}

/// Whether a striped pod's flow is to give up its mapping on `lane`, and be placed again.
///
/// A datagram or a SYN may be a new socket's, on the ports of an earlier one. An open connection cannot move.
#[inline(always)]
pub fn must_move(flow: &Flow, control: &Control, mapping: &Mapping, lane: [u8; 4]) -> bool {
    let is_up =
        || maps::owned_address(lane).and_then(|it| maps::eni(it.eni_ifindex)).is_some_and(|eni| eni.up);
    (flow.protocol == Protocol::Udp || control.is_bare_syn())
        && maps::pod(flow.local.ipv4).is_some_and(|pod| pod.striped_netns >= 0)
        && (matches!(mapping.state, State::Closed | State::Reset) || !is_up())
}

/// Whether the pod has a socket that is connected to this very address and port.
///
/// Netfilter has had its say by now, and nothing on the packet shows that it was sent to a Service.
#[inline(always)]
fn is_as_dialled(skb: *mut __sk_buff, flow: &Flow, netns: i32) -> bool {
    let (remote, remote_port) = (u32::from_ne_bytes(flow.remote.ipv4), flow.remote_port.to_be());
    // SAFETY: zero is valid for every field. The helpers only read the tuple, and the socket is read only
    // until it is released.
    unsafe {
        let mut tuple: bpf_sock_tuple = core::mem::zeroed();
        let answer = &mut tuple.__bindgen_anon_1.ipv4;
        (answer.saddr, answer.sport) = (remote, remote_port);
        (answer.daddr, answer.dport) = (u32::from_ne_bytes(flow.local.ipv4), flow.local_port.to_be());
        let socket = match flow.protocol {
            Protocol::Tcp => bpf_sk_lookup_tcp(skb.cast(), &raw mut tuple, IPV4_TUPLE_LEN, netns as u64, 0),
            Protocol::Udp => bpf_sk_lookup_udp(skb.cast(), &raw mut tuple, IPV4_TUPLE_LEN, netns as u64, 0),
            Protocol::Icmp => return false,
        };
        if socket.is_null() {
            return false;
        }
        // One that listens, or is not connected, matches any peer.
        let is_connected = (*socket).dst_port != 0;
        bpf_sk_release(socket.cast());
        is_connected
    }
}
