//! Decides whether a new flow may take the direct path, and creates its record. Whatever fails here leaves the flow to
//! the stack path, which reports any error.

use aya_ebpf::bindings::{__sk_buff, BPF_NOEXIST};
use aya_ebpf::helpers::bpf_get_prandom_u32;
use aya_ebpf::programs::TcContext;
use eniac_common::{
    CacheCount, DirectState, DropReason, End, Event, Flow, FlowPath, LinkKind, NextHop, Outside, Owner,
    PolicyState, PortRange, Protocol, Purpose,
};

use super::hops::{self, Routing};
use super::outcome::{NOT_DIRECT, READY};
use super::working_data::DirectScratch;
use super::{collisions, exceptions, service, stack_flows};
use crate::connections::new::{Insertion, Need, NewRecord};
use crate::maps::{self, NAT_INDEX};
use crate::nat::direct::{self as nat, Treatment};
use crate::packet_scratch::direct as scratch;
use crate::verdict::Verdict;
use crate::verifier::global_function;
use crate::version::Version;
use crate::{accounting, clock, connections, packet, policy, teams};

/// How many other source ports are tried if a flow would have the same addresses and ports as another.
const PORT_ATTEMPTS: u32 = 4;

/// Why a flow cannot take the direct path, or that it can.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Decision {
    /// The cause is at the client, or will pass soon.
    Stack = 0,
    /// The cause is at the server, and will affect the next flow too.
    StackForServer = 1,
    /// The server's MAC is not known. The stack path resolves it, or answers with an ICMP error.
    StackToResolve = 2,
    /// The flow is direct, and SNAT needs no record of it.
    Direct = 3,
    /// The flow is direct, and its record has the purpose `Nat`.
    DirectWithNat = 4,
}

/// Returns [`READY`] if the flow now has a record.
#[inline(always)]
pub fn open<A: Version>(ctx: &TcContext, from: LinkKind) -> Verdict {
    let decision = decide_path::<A>(ctx.skb.skb, from);
    let is_opened = decision >= Decision::Direct as u32
        && create_record::<A>(ctx, from, decision == Decision::DirectWithNat as u32)
            .inspect_err(|_| put_lane_back::<A>())?;
    // SAFETY: the reference is not used once `put_lane_back` has run.
    let DirectScratch { flow, segment, state, service: service_key, has_lane, has_collided, .. } =
        unsafe { scratch::<A>() }?;
    if is_opened {
        if *has_lane {
            maps::count(Event::FlowStriped);
        }
        accounting::fast_path::count_connection(state, from, packet::skb(ctx).ifindex());
        return Ok(READY);
    }
    if state.is_service && !*has_collided {
        let is_lasting = decision == Decision::StackForServer as u32;
        if is_lasting || decision == Decision::StackToResolve as u32 {
            service::back_off(service_key, is_lasting);
        }
        if flow.protocol == Protocol::Udp { stack_flows::add(flow) } else { stack_flows::add_syn(segment) }
    }
    put_lane_back::<A>();
    Ok(NOT_DIRECT)
}

/// Gives back any lane that the flow has taken. The stack path picks again, so a lane that needs the stack path would
/// otherwise get no flows.
#[inline(never)]
fn put_lane_back<A: Version>() {
    // SAFETY: the borrow ends with this function.
    if let Ok(DirectScratch { flow, has_lane: true, .. }) = unsafe { scratch::<A>() } {
        nat::put_lane_back(&flow.local);
    }
}

global_function! {
    decide_path(skb: *mut __sk_buff, from: LinkKind) -> u32 = decide as decide_ipv4_path, decide_ipv6_path
}

/// For a direct flow, this leaves the hops in `state`, the record's key in `key`, and the flow from the client in
/// `routed`.
#[inline(always)]
fn decide<A: Version>(skb: *mut __sk_buff, from: LinkKind) -> Decision {
    let ctx = &TcContext::new(skb);
    let decide = || {
        if !may_open::<A>(ctx, from)? || exceptions::cover_flow::<A>() {
            return Ok(Decision::Stack);
        }
        // SAFETY: the reference is not used once the exceptions have been searched.
        let DirectScratch { routed, segment, state, service: service_key, has_collided, .. } =
            unsafe { scratch::<A>() }?;
        if state.is_service {
            let has_endpoint = if *has_collided {
                collisions::take_endpoint(routed, segment)
            } else {
                service::pick_endpoint(routed, service_key)
            };
            if !has_endpoint {
                return Ok(Decision::Stack);
            }
            // kube-proxy masquerades a pod that reaches itself through a Service.
            if routed.remote.is(&routed.local) || exceptions::cover_flow::<A>() {
                return Ok(Decision::StackForServer);
            }
        }
        route::<A>(ctx, from)
    };
    decide().unwrap_or(Decision::Stack)
}

/// Checks what does not depend on the flow's server. It also starts `state` and `routed`.
#[inline(always)]
fn may_open<A: Version>(ctx: &TcContext, from: LinkKind) -> Result<bool, DropReason> {
    // SAFETY: nothing that this function calls borrows the scratch memory.
    let DirectScratch { flow, routed, info, segment, state, has_lane, has_collided, .. } =
        unsafe { scratch::<A>() }?;
    *state = DirectState::NONE;
    *has_lane = false;
    state.is_service = from == LinkKind::Pod && service::is_kube_proxy_address(&flow.remote);
    *routed = info.key().as_sender_sees_it();
    let has_begun_on_stack = match flow.protocol {
        // No reply is addressed to a Service, so a missing entry could only cost such a flow its endpoint.
        Protocol::Udp => stack_flows::renew(flow) || !(state.is_service || stack_flows::is_complete()),
        _ => state.is_service && stack_flows::has_syn(segment),
    };
    let open_until_ns = maps::direct_control().map_or(0, |control| control.open_until_ns);
    let is_open = clock::nanoseconds() < open_until_ns;
    // The agent writes 0 to close the direct path, for example before it releases all flows. No flow may open then.
    *has_collided =
        !is_open && open_until_ns != 0 && state.is_service && collisions::is_retransmission(flow, segment);
    Ok(((is_open && !has_begun_on_stack) || *has_collided)
        && info.ttl > 1
        && flow.local_port != 0
        && flow.remote_port != 0
        && packet::skb(ctx).mark() == 0
        && maps::may_cache_on(info.key().ifindex)
        // This is how a packet to the node, which is common, gets by without a route lookup.
        && (from == LinkKind::Pod || maps::pod_at(&flow.local).is_some())
        && !nat::is_paused())
}

/// Finds the flow's hops. The route back to the client serves as the source check.
#[inline(always)]
fn route<A: Version>(ctx: &TcContext, from: LinkKind) -> Result<Decision, DropReason> {
    let ifindex = packet::skb(ctx).ifindex();
    match hops::look_up::<A>(ctx, End::Remote, ifindex) {
        Routing::Unsupported => return Ok(Decision::StackForServer),
        Routing::Unresolved => return Ok(Decision::StackToResolve),
        Routing::Resolved => {}
    }
    // SAFETY: the borrow lasts for one read.
    let server_ifindex = unsafe { scratch::<A>() }?.state.to_remote.ifindex;
    if hops::look_up::<A>(ctx, End::Local, server_ifindex) != Routing::Resolved {
        return Ok(Decision::Stack);
    }
    // SAFETY: nothing below borrows the scratch memory.
    let scratch = unsafe { scratch::<A>() }?;
    let DirectScratch { key, routed, info, state, .. } = &mut *scratch;
    let is_from_pod = state.to_local.next == NextHop::Pod;
    let is_source_valid =
        if from == LinkKind::Pod { is_from_pod && state.to_local.ifindex == ifindex } else { !is_from_pod };
    if !is_source_valid || info.size > state.to_remote.mtu.into() {
        return Ok(Decision::Stack);
    }
    if state.to_remote.next != NextHop::Pod {
        *key = *routed;
        return Ok(if is_from_pod { choose_eni(ctx, scratch, End::Local) } else { Decision::Stack });
    }
    // The record's local end is the server.
    *key = routed.reversed();
    core::mem::swap(&mut state.to_local, &mut state.to_remote);
    let is_egress_only = |address| A::from_address(address).is_egress_only();
    let crosses_pools = || {
        let pool_of = |address| maps::pod_at(address).map(|pod| pod.pool);
        teams::exist() && is_from_pod && pool_of(&key.local) != pool_of(&key.remote)
    };
    Ok(
        if !maps::may_cache_on(server_ifindex)
            || crosses_pools()
            || is_egress_only(&key.local)
            || is_egress_only(&key.remote)
        {
            Decision::StackForServer
        } else if is_from_pod {
            Decision::Direct
        } else if connections::index_entry(key).is_some() {
            // The pod has a translated flow with the same ports, and `from_eni` must change one of them.
            Decision::Stack
        } else {
            choose_eni(ctx, scratch, End::Remote)
        },
    )
}

/// Selects the ENI of a flow between a pod and the VPC, and any address for SNAT.
#[inline(always)]
fn choose_eni<A: Version>(ctx: &TcContext, scratch: &mut DirectScratch<A>, opener: End) -> Decision {
    let DirectScratch { key, routed, state, has_lane, .. } = scratch;
    let (Some(pod), Some(config)) = (maps::pod_at(&key.local), maps::config()) else {
        return Decision::Stack;
    };
    let mut eni_ifindex = pod.eni_ifindex;
    let remote = A::from_address(&key.remote);
    let treatment = nat::treatment(pod, A::from_address(&key.local), remote, config);
    if maps::owned_address(remote).is_some() || remote.is_egress_only() {
        return Decision::StackForServer;
    }
    if opener == End::Local && state.is_service {
        // A record cannot hold both a Service's translation and SNAT. A flow to a Service is never striped.
        if treatment == Treatment::Translation {
            return Decision::StackForServer;
        }
    } else if opener == End::Local && matches!(treatment, Treatment::Lane | Treatment::Translation) {
        if nat::has_ipsec_policies(ctx.skb.skb) {
            return Decision::Stack;
        }
        *has_lane = nat::choose_source::<A>(ctx.skb.skb, key, treatment, config);
        if A::from_address(&key.local).is_same(&A::UNSPECIFIED) {
            return Decision::Stack;
        }
        if !key.local.is(&routed.local) {
            eni_ifindex = nat::eni_of(A::from_address(&key.local), config).unwrap_or(0);
        }
    }
    if !hops::steer(&mut state.to_remote, eni_ifindex) || !maps::may_cache_on(eni_ifindex) {
        return Decision::Stack;
    }
    if treatment == Treatment::Nothing { Decision::Direct } else { Decision::DirectWithNat }
}

/// Applies network policy, and inserts the record. Returns whether the flow now has one.
#[inline(always)]
fn create_record<A: Version>(ctx: &TcContext, from: LinkKind, is_for_nat: bool) -> Result<bool, DropReason> {
    // SAFETY: the reference is not used once `choose_key` has run.
    let DirectScratch { routed, state, .. } = unsafe { scratch::<A>() }?;
    let has_policy = policy::is_on();
    let verdict = if has_policy {
        policy::direct::judge_new(routed, packet::skb(ctx).ifindex())?
    } else {
        PolicyState::default()
    };
    let opener = if from == LinkKind::Pod && !state.is_between_pods() { End::Local } else { End::Remote };
    let purpose = match (is_for_nat, has_policy) {
        (true, _) => Purpose::Nat,
        (false, true) => policy::direct::purpose(opener),
        (false, false) if state.is_between_pods() => Purpose::CacheOnVeth,
        (false, false) => Purpose::Cache,
    };
    if from == LinkKind::Pod && choose_key::<A>() == 0 {
        return Ok(false);
    }
    // SAFETY: nothing below borrows this part of the scratch memory.
    let DirectScratch { flow, key, routed, action, segment, state, .. } = unsafe { scratch::<A>() }?;
    let is_translated = opener == End::Local && !key.local.is(&routed.local);
    let need = if purpose.is_only_for_cache() { Need::Optional } else { Need::Required };
    let Ok(prepared) =
        NewRecord::prepare(if is_translated { flow } else { key }, Owner::Pod, opener, purpose, need)
    else {
        return Ok(false);
    };
    // SAFETY: the reference is not used once `claim_port` has borrowed the record.
    let new = unsafe { prepared.borrow() };
    new.key = *key;
    new.record.policy = verdict;
    new.record.cache.last_packet = new.record.last_seen;
    new.record.direct = *state;
    new.record.direct.path = FlowPath::Direct;
    new.record.direct.generation = action.generation as u8;
    if is_translated {
        if nat::claim_port::<A>(ctx.skb.skb, prepared, segment).is_err() {
            return Ok(false);
        }
    } else if new.insert() != Insertion::Done {
        // Another CPU may have opened the same flow, whose record the caller then finds.
        return Ok(true);
    } else if state.client().is_some() && !add_to_index::<A>() {
        new.undo_insert();
        return Ok(true);
    }
    maps::count_cache(CacheCount::DirectOpened);
    Ok(true)
}

/// Makes the index lead from the dialled flow to the record. Returns false if another CPU has opened the same flow, or
/// the index is full.
#[inline(never)]
fn add_to_index<A: Version>() -> bool {
    // SAFETY: the memory is only read here, and the caller's reference to it is not written either.
    unsafe { scratch::<A>() }.is_ok_and(|DirectScratch { flow, key, .. }| {
        NAT_INDEX.insert(&*flow, Outside::of_dialled(key), BPF_NOEXIST.into()).is_ok()
    })
}

global_function!(choose_key() -> u32 = find_free_key as choose_ipv4_key, choose_ipv6_key);

/// Gives a pod's new flow a key that no other flow has, by changing its source port as conntrack would. The dialled flow
/// is stored in `state` if it differs from the key. Returns false if the flow must take the stack path.
#[inline(always)]
fn find_free_key<A: Version>() -> bool {
    // SAFETY: nothing that this function calls borrows the scratch memory.
    let Ok(DirectScratch { flow, key, state, .. }) = (unsafe { scratch::<A>() }) else { return false };
    let is_between_pods = state.is_between_pods();
    if !is_between_pods && !key.local.is(&flow.local) {
        // SNAT finds a free port.
        return true;
    }
    let mut is_dialled = state.is_service || is_between_pods;
    for _ in 0..PORT_ATTEMPTS {
        // SAFETY: this is the only record that the function borrows.
        let holder = unsafe { connections::get_unexpired(Owner::Pod, key) };
        let is_on_stack = match holder {
            Some(holder) if !holder.is_direct() && holder.is_closed() && !state.is_service => {
                connections::remove_for_reuse(Owner::Pod, key, holder).is_err()
            }
            Some(holder) if holder.is_direct() => {
                is_dialled = true;
                set_random_port(key, flow.local_port, is_between_pods);
                continue;
            }
            Some(_) => true,
            None if is_between_pods && state.is_service && has_opposite_flow(key) => true,
            None => key.protocol == Protocol::Udp && stack_flows::renew(key),
        };
        if !is_on_stack {
            if is_dialled {
                state.dialled = flow.remote;
                state.dialled_port = flow.remote_port;
                state.client_port = flow.local_port;
            }
            return true;
        }
        // Without a Service, the flow on the stack path may be this same flow.
        if !state.is_service {
            return false;
        }
        set_random_port(key, flow.local_port, is_between_pods);
    }
    false
}

/// Whether the server has opened a flow to the client with the same addresses and ports.
#[inline(never)]
fn has_opposite_flow(key: &Flow) -> bool {
    // SAFETY: the reference is discarded at once, and the caller holds none.
    unsafe { connections::get_unexpired(Owner::Pod, &key.reversed()) }.is_some()
}

#[inline(always)]
fn set_random_port(key: &mut Flow, client_port: u16, is_between_pods: bool) {
    let range = PortRange::of_same_class(client_port);
    // SAFETY: the helper takes no arguments.
    let port = range.first.wrapping_add((unsafe { bpf_get_prandom_u32() } % range.count()) as u16);
    *if is_between_pods { &mut key.remote_port } else { &mut key.local_port } = port;
}
