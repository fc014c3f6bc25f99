//! Renews a direct flow's verdict and hops, so that the flow follows changes of network policy, routes and MTUs.

use aya_ebpf::programs::TcContext;
use eniac_common::{Connection, DropReason, End, FlowPath, Hop, NextHop, Owner, Protocol, State};

use super::hops::{self, Routing};
use super::record;
use super::working_data::DirectScratch;
use crate::nat::direct as nat;
use crate::packet_scratch::direct as scratch;
use crate::version::Version;
use crate::{cache, clock, connections, maps, packet, policy};

/// While the agent is down, nothing removes the UDP flows of an endpoint that has gone. So a flow whose endpoint has
/// stopped answering for this many seconds goes to kube-proxy.
const MAX_UNANSWERED_SECONDS: u8 = 3;
/// A flow that has never been answered may expect no answer. It goes to kube-proxy once the agent has been down for this
/// many seconds, which is longer than a restart takes.
const MAX_ONE_WAY_SECONDS: u8 = 30;

/// Fails if network policy denies the flow.
#[inline(always)]
pub fn recheck<A: Version>(ctx: &TcContext) -> Result<(), DropReason> {
    // SAFETY: the reference is not used once `renew_hops` has run.
    let DirectScratch { key, routed, action, sender, .. } = unsafe { scratch::<A>() }?;
    // SAFETY: this is the only record that the function borrows.
    let Some(record) = unsafe { connections::get(Owner::Pod, key) }.filter(|record| record.is_direct())
    else {
        return Ok(());
    };
    if !policy::direct::is_allowed(record) {
        policy::direct::judge_again(key, record, packet::skb(ctx).ifindex())?;
    }
    let now = clock::seconds();
    let is_agent_running = cache::is_agent_running();
    let is_from_udp_client =
        key.protocol == Protocol::Udp && record.direct.is_service && *sender == record.opener;
    if is_from_udp_client && count_unanswered(record, now, is_agent_running) {
        connections::remove(Owner::Pod, key, record);
        return Ok(());
    }
    record.cache.last_packet = now;
    record.cache.packets = 0;
    record.direct.generation = action.generation as u8;
    *routed = record.inside_flow(key);
    // The agent's exceptions for IPsec cover neither a translated packet, nor a policy that is added while it is down.
    let may_need_ipsec =
        (!is_agent_running || record.is_translated(key)) && nat::has_ipsec_policies(ctx.skb.skb);
    if record.direct.path != FlowPath::Direct || may_need_ipsec || !renew_hops::<A>(ctx, record)? {
        // SAFETY: the earlier reference is no longer in use.
        record::ask_to_leave(&unsafe { scratch::<A>() }?.key, record);
    }
    Ok(())
}

/// Updates `unanswered_seconds` for a datagram to a Service. Returns whether the flow must go to kube-proxy.
#[inline(always)]
fn count_unanswered(record: &mut Connection, now: u32, is_agent_running: bool) -> bool {
    let elapsed = now.saturating_sub(record.cache.last_packet).min(u8::MAX.into()) as u8;
    let seconds = &mut record.direct.unanswered_seconds;
    if record.state == State::Opening {
        *seconds = u32::from(seconds.saturating_add(elapsed)).min(cache::seconds_without_agent()) as u8;
        return *seconds >= MAX_ONE_WAY_SECONDS;
    }
    // A pause of the client counts as one second, because the endpoint had nothing to answer.
    *seconds = seconds.saturating_add(elapsed.min(1));
    *seconds > MAX_UNANSWERED_SECONDS && !is_agent_running
}

/// Returns false if the flow's routes no longer lead to the same links. This borrows the scratch memory.
#[inline(always)]
fn renew_hops<A: Version>(ctx: &TcContext, record: &mut Connection) -> Result<bool, DropReason> {
    let to_remote = hops::look_up::<A>(ctx, End::Remote, record.direct.to_local.ifindex);
    let to_local = hops::look_up::<A>(ctx, End::Local, record.direct.to_remote.ifindex);
    // SAFETY: nothing below borrows the scratch memory.
    let DirectScratch { key, state, .. } = unsafe { scratch::<A>() }?;
    if to_remote != Routing::Unsupported && state.to_remote.next != NextHop::Pod {
        let eni_ifindex = match maps::config() {
            Some(config) if record.is_translated(key) => {
                nat::eni_of(A::from_address(&key.local), config).ok()
            }
            _ => maps::pod_at(&key.local).map(|pod| pod.eni_ifindex),
        };
        if !hops::steer(&mut state.to_remote, eni_ifindex.unwrap_or(0)) {
            return Ok(false);
        }
    }
    Ok(renew(&mut record.direct.to_remote, &state.to_remote, to_remote)
        && renew(&mut record.direct.to_local, &state.to_local, to_local))
}

/// The kernel forgets a neighbour that it has not used for a while. The hop then stays as it is.
#[inline(always)]
fn renew(hop: &mut Hop, found: &Hop, routing: Routing) -> bool {
    let is_same_link = routing != Routing::Unsupported && hop.ifindex == found.ifindex;
    if is_same_link && routing == Routing::Resolved {
        *hop = *found;
    }
    is_same_link
}
