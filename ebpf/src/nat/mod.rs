//! Source translation: which packets get it, and what is remembered to undo it.

mod fragments;
mod ports;
mod shares;
mod state;
mod stripe;
mod table;

use core::num::NonZeroU32;

use aya_ebpf::programs::TcContext;
use eniac_common::{
    AddressUse, Config, DropReason, Event, Family, Flow, LEASE_SECONDS, Mapping, Protocol, State,
};
pub use state::PLAUSIBLE_IN_FLIGHT;
pub use table::Owner;

use crate::clock::seconds as now;
use crate::maps::{self, INBOUND};
use crate::packet::Side::{Destination, Source};
use crate::packet::{self, Ip};
use crate::rewrite::{self, Endpoint};
use crate::transport::{Control, Kind, Transport};
use crate::version::{V4, Version};

/// Whether it is the address of the node to which pods' flows are translated.
#[inline(always)]
pub fn is_nodes<A: Version>(address: A, config: &Config) -> bool {
    A::of_node(config).is_same(&address) && !address.is_same(&A::UNSPECIFIED)
}

/// Whether the outside may see `address` in place of a pod's.
#[inline(always)]
pub fn may_stand_in<A: Version>(address: A, config: &Config) -> bool {
    is_nodes(address, config)
        || (!A::IS_IPV6
            && config.striping
            && maps::owned_address(address).is_some_and(|it| it.used_by == AddressUse::Node))
}

/// If the packet is to be translated, returns the ENI by which it must then leave.
///
/// A redirected packet comes here again. Rewriting only on that ENI makes this the last pass, so a
/// translated packet is never mistaken for one of the node's own.
#[inline(always)]
pub fn outbound<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    owner: Owner,
    config: &Config,
) -> Result<Option<NonZeroU32>, DropReason> {
    let source = ip.address(Source);
    if ip.is_later_fragment() && owner == Owner::Pod {
        let address = match fragments::recall(ip) {
            Some(first) => A::narrowed(&first.address),
            None if source.is_for_egress() || (config.snat && maps::is_outside(ip.address(Destination))) => {
                return Err(DropReason::OrphanFragment);
            }
            None => source,
        };
        if address.is_same(&source) {
            return Ok(None);
        }
        let exit = eni_of(address, config)?;
        if exit == packet::skb(ctx).ifindex {
            rewrite::address(ctx, ip, Source, &address)?;
        }
        return Ok(NonZeroU32::new(exit));
    }

    let transport = Transport::<A>::blank().ok_or(DropReason::RewriteFailed)?;
    let kind = transport.read(ctx, ip, Source);
    let mut outside = Endpoint::local_of(&transport.flow);
    match kind {
        Kind::Flow => outbound_flow(ctx, transport, owner, config, &mut outside)?,
        Kind::Error => outbound_error(source, owner, &transport.flow, config, &mut outside),
        Kind::Opaque => {}
    }
    // Most of the node's own flows have a mapping that changes nothing.
    let is_translated = !outside.is_local_of(&transport.flow);
    if ip.is_fragment() && owner == Owner::Pod {
        fragments::remember(ip, if is_translated { outside.address } else { source });
    }
    if !is_translated {
        return Ok(None);
    }
    let exit = eni_of(outside.address, config)?;
    if exit == packet::skb(ctx).ifindex {
        rewrite::endpoint(ctx, ip, (kind, transport), Source, &outside)?;
    }
    Ok(NonZeroU32::new(exit))
}

#[inline(always)]
fn eni_of<A: Version>(outside: A, config: &Config) -> Result<u32, DropReason> {
    if is_nodes(outside, config) {
        return Ok(config.primary_ifindex);
    }
    maps::owned_address(outside).map(|owned| owned.eni_ifindex).ok_or(DropReason::EniDown)
}

#[inline(always)]
fn outbound_flow<A: Version>(
    ctx: &TcContext,
    transport: &Transport<A>,
    owner: Owner,
    config: &Config,
    outside: &mut Endpoint<A>,
) -> Result<(), DropReason> {
    let Transport { flow, control, .. } = transport;
    // Looked up before the settings are asked, so that a flow outlives a change of them.
    if let Some(mapping) = table::by_inside(owner, flow, config, outside) {
        if !(maps::is_striped(A::narrowed(&flow.remote), config)
            && stripe::must_move(flow, control, mapping, outside.address.widened().ipv4))
        {
            state::sent(mapping, control);
            return Ok(());
        }
        table::remove(owner, flow, outside);
        *outside = Endpoint::local_of(flow);
    }
    if can_begin(flow, control, owner) && choose_address(ctx, flow, owner, config, &mut outside.address) {
        ports::open(owner, transport, outside)?;
    }
    Ok(())
}

#[inline(always)]
fn can_begin(flow: &Flow, control: &Control, owner: Owner) -> bool {
    match owner {
        // Any packet of the node's shows that it uses the port.
        Owner::Host => !control.has(Control::RST),
        // Anything else answers a flow from outside, or belongs to one that is older than its state.
        Owner::Pod => flow.protocol != Protocol::Tcp || control.is_bare_syn(),
    }
}

/// Whether a new flow must have a port of one of the node's addresses. If it is a pod's, that replaces `address`.
#[inline(always)]
fn choose_address<A: Version>(
    ctx: &TcContext,
    flow: &Flow,
    owner: Owner,
    config: &Config,
    address: &mut A,
) -> bool {
    let remote = A::narrowed(&flow.remote);
    let is_striped = maps::is_striped(remote, config);
    let is_for_egress = match owner {
        Owner::Pod => address.is_for_egress(),
        Owner::Host => A::IS_IPV6 || maps::families().is_some_and(|families| families.ipv4_egress),
    };
    let needs_nodes = (owner == Owner::Pod || is_nodes(*address, config))
        && (is_for_egress || (config.snat && maps::is_outside(remote)));
    if !(is_striped || needs_nodes) || (!A::IS_IPV6 && answers_inbound(flow, config)) {
        return false;
    }
    if owner == Owner::Host {
        return true;
    }
    *address = match if is_striped { stripe::next_lane(ctx.skb.skb, flow) } else { 0 } {
        0 if needs_nodes && !A::of_node(config).is_same(&A::UNSPECIFIED) => A::of_node(config),
        0 => return false,
        lane => A::narrowed(&V4::widened(lane.to_ne_bytes())),
    };
    true
}

/// An error about a translated reply, sent by its pod or by the node on the pod's behalf.
#[inline(always)]
fn outbound_error<A: Version>(
    source: A,
    sender: Owner,
    flow: &Flow,
    config: &Config,
    outside: &mut Endpoint<A>,
) {
    if sender == Owner::Host || source.is_same(&A::narrowed(&flow.local)) {
        let owner = if may_stand_in(A::narrowed(&flow.local), config) { Owner::Host } else { Owner::Pod };
        table::by_inside(owner, flow, config, outside);
    }
}

/// Gives a packet for an address that may stand in for another back the address and port of the flow's owner.
#[inline(always)]
pub fn reply<A: Version>(ctx: &TcContext, ip: &Ip<A>, config: &Config) -> Result<(), DropReason> {
    if ip.is_later_fragment() {
        match fragments::recall(ip) {
            Some(first) => return rewrite::address(ctx, ip, Destination, &A::narrowed(&first.address)),
            None if config.snat && maps::is_outside(ip.address(Source)) => maps::count(Event::EarlyFragment),
            None => {}
        }
        return Ok(());
    }

    let transport = Transport::<A>::blank().ok_or(DropReason::RewriteFailed)?;
    let kind = transport.read(ctx, ip, Destination);
    let mut inside = Endpoint::local_of(&transport.flow);
    if kind != Kind::Opaque
        && let Some(mapping) = table::by_outside(&transport.flow, config)
    {
        inside = Endpoint { address: A::narrowed(&mapping.inside), port: mapping.inside_port };
        // Anyone on the path can send an error, so one neither prolongs nor ends a flow.
        if kind == Kind::Flow {
            state::received(mapping, transport.flow.protocol, &transport.control);
        }
    }
    let is_translated = !inside.is_local_of(&transport.flow);
    if ip.is_fragment() {
        fragments::remember(ip, if is_translated { inside.address } else { ip.address(Destination) });
    }
    if is_translated {
        rewrite::endpoint(ctx, ip, (kind, transport), Destination, &inside)?;
    }
    Ok(())
}

/// Keeps the mapping of `outside`, if it has one, while the flow cache carries its packets.
#[inline(always)]
pub fn keep_for_a_lease<A: Version>(outside: &Flow) {
    if let Some(mapping) = mapping_of::<A>(outside) {
        mapping.last_seen = now() + LEASE_SECONDS;
    }
}

/// Judges a FIN or RST from outside again, by an acknowledgement that the flow cache carried.
#[inline(always)]
pub fn reconsider_end<A: Version>(outside: &Flow, flags: u8, sequence: u32, acked: u32) {
    if let Some(mapping) = mapping_of::<A>(outside) {
        mapping.acked = acked;
        state::received(mapping, Protocol::Tcp, &Control::of(flags, sequence));
    }
}

#[inline(always)]
fn mapping_of<A: Version>(outside: &Flow) -> Option<&'static mut Mapping> {
    table::by_outside(
        outside,
        maps::config().filter(|config| config.striping || is_nodes(A::narrowed(&outside.local), config))?,
    )
}

/// Notes a flow that comes from outside straight to a pod, so that the pod's answers are not translated.
#[inline(always)]
pub fn note_inbound<A: Version>(ctx: &TcContext, ip: &Ip<A>, config: &Config) {
    let Some(transport) = Transport::<A>::blank() else { return };
    if transport.read(ctx, ip, Destination) != Kind::Flow {
        return;
    }
    let flow = &transport.flow;
    if transport.control.is_bare_syn() {
        // TCP needs no record, as only a bare SYN opens a mapping. But a finished one would catch the answers.
        let mut outside = Endpoint::<A>::local_of(flow);
        let mapping = table::by_inside(Owner::Pod, flow, config, &mut outside);
        if mapping.is_some_and(|mapping| matches!(mapping.state, State::Closed | State::Reset)) {
            table::remove(Owner::Pod, flow, &outside);
        }
    } else if flow.protocol == Protocol::Udp
        && (maps::is_outside(flow.remote.ipv4) || maps::is_striped(flow.remote.ipv4, config))
        && !answers_inbound(flow, config)
        && maps::pod(flow.local.ipv4).is_some()
    {
        // An LRU makes room, so this has no failure to report.
        let _ = INBOUND.insert(flow, now(), 0);
    }
}

/// Whether `flow` was opened from outside and is still alive. If so, this packet prolongs it.
#[inline(always)]
fn answers_inbound(flow: &Flow, config: &Config) -> bool {
    // SAFETY: the entry's memory outlives this run, and CPUs that race on it write the same second.
    let Some(last_seen) = INBOUND.get_ptr_mut(flow).map(|entry| unsafe { &mut *entry }) else {
        return false;
    };
    let now = now();
    let is_alive = now <= last_seen.saturating_add(config.timeouts.udp);
    if is_alive {
        *last_seen = now;
    }
    is_alive
}
