//! Selects the lane (ENI) for a striped pod's new flow.

use aya_ebpf::bindings::__sk_buff;
use eniac_common::{Address, Flow, Lanes, MAX_LANES, Protocol, Segment};

use super::socket;
use crate::maps;
use crate::version::V4;

/// Picks the next lane round-robin and returns its IPv4 address in network byte order, or 0 if the flow is not to be
/// striped.
#[inline(never)]
pub fn next_lane(skb: *mut __sk_buff, flow: &Flow) -> u32 {
    // SAFETY: nothing here looks the pod up again, and `to_eni` has already copied what it needs from the entry.
    let Some(pod) = unsafe { maps::pod_mut(&flow.local) }.filter(|pod| pod.striped_netns >= 0) else {
        return 0;
    };
    let own_lanes = maps::lanes(Lanes::key_of_pod(pod.striped_netns));
    let Some(lanes) = own_lanes.or_else(|| maps::lanes(pod.eni_ifindex)) else { return 0 };
    let count = lanes.count;
    // Flows to Services are not striped. After DNAT the packet does not show that it was sent to a Service, but the
    // pod's socket is then connected to another address than the packet's destination.
    if count == 0 || !socket::is_connected::<V4>(skb, flow, pod.striped_netns) {
        return 0;
    }
    let flow_number = pod.next_lane;
    pod.next_lane = flow_number.wrapping_add(1);
    let lane = maps::eni(lanes.ifindexes[core::hint::black_box(flow_number % count) as usize % MAX_LANES]);
    lane.filter(|eni| eni.up).map_or(0, |lane| u32::from_ne_bytes(lane.address.ipv4))
}

/// Undoes [`next_lane`], so that the pod's next flow gets the same lane.
#[inline(always)]
pub fn put_lane_back(pod: &Address) {
    // SAFETY: the borrow ends with this function, and the caller holds no pod.
    if let Some(pod) = unsafe { maps::pod_mut(pod) } {
        pod.next_lane = pod.next_lane.wrapping_sub(1);
    }
}

/// Whether a striped flow's lane is down, so that its record must be removed and the flow given another lane.
///
/// An open TCP connection cannot move. A UDP datagram or a SYN can, and may come from a new socket that reuses the
/// ports of an earlier socket.
#[inline(never)]
pub fn must_move(inside: &Flow, outside: &Flow, segment: &Segment) -> bool {
    let is_up = || {
        let lane = maps::owned_address(outside.local.ipv4).and_then(|owned| maps::eni(owned.eni_ifindex));
        lane.is_some_and(|eni| eni.up)
    };
    (inside.protocol == Protocol::Udp || segment.is_bare_syn())
        && !inside.local.is(&outside.local)
        && maps::config().is_some_and(|config| maps::is_striped(inside.remote.ipv4, config))
        && maps::pod_at(&inside.local).is_some_and(|pod| pod.striped_netns >= 0)
        && !is_up()
}
