//! Asks the kernel's routing table, with its ip rules, how a flow's packets would be forwarded.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{DestinationClass, End, EniRole, Hop, NextHop};

use super::working_data::DirectScratch;
use crate::packet_scratch::direct as scratch;
use crate::route::{self, RouteQuery};
use crate::verifier::global_function;
use crate::version::Version;
use crate::{accounting, maps};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Routing {
    /// The packets go to the node, to a link that is not eniac's, to another router, or nowhere.
    Unsupported = 0,
    /// The hop lacks its MTU and its MACs, because the kernel has yet to resolve the next hop.
    Unresolved = 1,
    Resolved = 2,
}

/// Looks up the route of the flow `routed` towards one end, for a packet that comes in by the link `ifindex`. The hop
/// is stored in `state`. This borrows the scratch memory.
#[inline(always)]
pub fn look_up<A: Version>(ctx: &TcContext, towards: End, ifindex: u32) -> Routing {
    match find_hop::<A>(ctx.skb.skb, towards, ifindex) {
        code if code == Routing::Resolved as u32 => Routing::Resolved,
        code if code == Routing::Unresolved as u32 => Routing::Unresolved,
        _ => Routing::Unsupported,
    }
}

global_function! {
    find_hop(skb: *mut __sk_buff, towards: End, ifindex: u32) -> u32 = find as find_ipv4_hop, find_ipv6_hop
}

#[inline(always)]
fn find<A: Version>(skb: *mut __sk_buff, towards: End, ifindex: u32) -> Routing {
    // SAFETY: nothing that this function calls borrows the scratch memory.
    let Ok(DirectScratch { routed, info, state, route: lookup, .. }) = (unsafe { scratch::<A>() }) else {
        return Routing::Unsupported;
    };
    let local = (&routed.local, routed.local_port);
    let remote = (&routed.remote, routed.remote_port);
    let ((source, source_port), (destination, destination_port), hop) = match towards {
        End::Local => (remote, local, &mut state.to_local),
        End::Remote => (local, remote, &mut state.to_remote),
    };
    let query = RouteQuery {
        ifindex,
        source: &A::from_address(source),
        destination: &A::from_address(destination),
        protocol: routed.protocol as u8,
        source_port,
        destination_port,
        tos: info.tos,
    };
    // SAFETY: zero is valid for every field.
    *lookup = unsafe { core::mem::zeroed() };
    let route = route::look_up_into(&TcContext::new(skb), query, lookup);
    if !route.leads_to(|_| A::from_address(destination).is_unicast()) {
        return Routing::Unsupported;
    }
    let is_on_link = A::next_hop(lookup).is_same(&A::from_address(destination));
    hop.next = match maps::eni(route.ifindex) {
        Some(eni) if eni.role == EniRole::Foreign => return Routing::Unsupported,
        Some(_) if is_on_link => NextHop::Neighbour,
        Some(eni) if A::next_hop(lookup).is_gateway_of(eni) => NextHop::Gateway,
        None if is_on_link && maps::pod_at(destination).is_some_and(|pod| pod.branch.strict_veth == 0) => {
            NextHop::Pod
        }
        _ => return Routing::Unsupported,
    };
    hop.ifindex = route.ifindex;
    hop.destination_class =
        if hop.next == NextHop::Pod { DestinationClass::SameNode } else { accounting::classify(destination) };
    // SAFETY: both members of the union are a `u16`.
    hop.mtu = unsafe { lookup.__bindgen_anon_1.mtu_result };
    hop.macs[0] = lookup.dmac;
    hop.macs[1] = lookup.smac;
    if route.is_resolved() { Routing::Resolved } else { Routing::Unresolved }
}

/// Makes a hop leave by the ENI that owns the flow's source address, as `to_eni` would. Returns false if that ENI is
/// down.
#[inline(always)]
pub fn steer(hop: &mut Hop, eni_ifindex: u32) -> bool {
    let Some(eni) = maps::eni(eni_ifindex).filter(|eni| eni.up) else { return false };
    if hop.ifindex != eni_ifindex {
        hop.ifindex = eni_ifindex;
        hop.next = NextHop::Gateway;
        hop.mtu = hop.mtu.min(eni.mtu);
    }
    true
}
