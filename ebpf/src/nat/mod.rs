//! Source translation: which packets get it, and what is remembered to undo it.

mod fragments;
mod ports;
mod state;
mod table;

use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::macros::btf_map;
use aya_ebpf::programs::TcContext;
use eniac_common::{Config, DropReason, Event, Flow, LEASE_SECONDS, Mapping, Protocol, State};
pub use state::PLAUSIBLE_IN_FLIGHT;
pub use table::Owner;

use crate::clock::seconds as now;
use crate::maps::{self, INBOUND};
use crate::packet::Side::{Destination, Source};
use crate::packet::{Control, Ip, Kind, Transport};
use crate::rewrite::{self, Endpoint};
use crate::scratch;

#[btf_map(name = "outbound")]
static OUTBOUND: PerCpuArray<Transport, 1> = PerCpuArray::new();

/// Says whether a packet from a pod or the node's address is to be translated, and does it if `apply`.
#[inline(always)]
pub fn outbound(
    ctx: &TcContext,
    ip: &Ip,
    owner: Owner,
    config: &Config,
    apply: bool,
) -> Result<bool, DropReason> {
    let source = ip.address(Source);
    if ip.is_later_fragment() && owner == Owner::Pod {
        let address = match fragments::recall(ip) {
            Some(first) => first.address.ipv4,
            None if config.snat && maps::is_outside(ip.address(Destination)) => {
                return Err(DropReason::OrphanFragment);
            }
            None => source,
        };
        if apply && address != source {
            rewrite::address(ctx, ip, Source, address)?;
        }
        return Ok(address != source);
    }

    let transport = scratch::of_this_cpu(&OUTBOUND).ok_or(DropReason::RewriteFailed)?;
    *transport = Transport::empty();
    let kind = transport.read(ctx, ip, Source);
    let mut outside = Endpoint::local_of(&transport.flow);
    match kind {
        Kind::Flow => outbound_flow(transport, owner, config, &mut outside)?,
        Kind::Error => outbound_error(source, &transport.flow, config, &mut outside),
        Kind::Opaque => {}
    }
    // Most of the node's own flows have a mapping that changes nothing.
    let is_translated = !outside.is_local_of(&transport.flow);
    if ip.is_fragment() && owner == Owner::Pod {
        fragments::remember(ip, if is_translated { outside.address } else { source });
    }
    if apply && is_translated {
        rewrite::endpoint(ctx, ip, (kind, transport), Source, outside)?;
    }
    Ok(is_translated)
}

#[inline(always)]
fn outbound_flow(
    transport: &Transport,
    owner: Owner,
    config: &Config,
    outside: &mut Endpoint,
) -> Result<(), DropReason> {
    let Transport { flow, control, .. } = transport;
    // Looked up before the settings are asked, so that a flow outlives a change of them.
    match table::by_inside(owner, flow, config, outside) {
        Some(mapping) => state::sent(mapping, control),
        None if may_open(flow, control, owner, config) => ports::open(owner, transport, config, outside)?,
        None => {}
    }
    Ok(())
}

#[inline(always)]
fn may_open(flow: &Flow, control: &Control, owner: Owner, config: &Config) -> bool {
    let can_begin = match owner {
        // Any packet of the node's shows that it uses the port.
        Owner::Host => !control.has(Control::RST),
        // Anything else answers a flow from outside, or belongs to one that is older than its state.
        Owner::Pod => flow.protocol != Protocol::Tcp || control.is_bare_syn(),
    };
    can_begin && config.snat && maps::is_outside(flow.remote.ipv4) && !answers_inbound(flow, config)
}

/// An error about a translated reply, sent by its pod or by the node on the pod's behalf.
#[inline(always)]
fn outbound_error(sender: [u8; 4], flow: &Flow, config: &Config, outside: &mut Endpoint) {
    let node = config.node_address.ipv4;
    if sender == node || sender == flow.local.ipv4 {
        let owner = if flow.local.ipv4 == node { Owner::Host } else { Owner::Pod };
        table::by_inside(owner, flow, config, outside);
    }
}

/// Gives a packet for the node's address back the address and port of the flow's owner.
#[inline(always)]
pub fn reply(ctx: &TcContext, ip: &Ip, config: &Config) -> Result<(), DropReason> {
    if ip.is_later_fragment() {
        match fragments::recall(ip) {
            Some(first) => return rewrite::address(ctx, ip, Destination, first.address.ipv4),
            None if config.snat && maps::is_outside(ip.address(Source)) => maps::count(Event::EarlyFragment),
            None => {}
        }
        return Ok(());
    }

    let mut transport = Transport::empty();
    let kind = transport.read(ctx, ip, Destination);
    let mut inside = Endpoint::local_of(&transport.flow);
    if kind != Kind::Opaque
        && let Some(mapping) = table::by_outside(&transport.flow, config)
    {
        inside = Endpoint { address: mapping.inside.ipv4, port: mapping.inside_port };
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
        rewrite::endpoint(ctx, ip, (kind, &transport), Destination, inside)?;
    }
    Ok(())
}

/// Keeps the mapping of `outside`, if it has one, while the flow cache carries its packets.
#[inline(always)]
pub fn keep_for_a_lease(outside: &Flow) {
    if let Some(mapping) = mapping_of(outside) {
        mapping.last_seen = now() + LEASE_SECONDS;
    }
}

/// Judges a FIN or RST from outside again, by an acknowledgement that the flow cache carried.
#[inline(always)]
pub fn reconsider_end(outside: &Flow, flags: u8, sequence: u32, acked: u32) {
    if let Some(mapping) = mapping_of(outside) {
        mapping.acked = acked;
        state::received(mapping, Protocol::Tcp, &Control::of(flags, sequence));
    }
}

#[inline(always)]
fn mapping_of(outside: &Flow) -> Option<&'static mut Mapping> {
    table::by_outside(outside, maps::config().filter(|config| config.node_address.is(&outside.local))?)
}

/// Notes a flow that comes from outside straight to a pod, so that the pod's answers are not translated.
#[inline(always)]
pub fn note_inbound(ctx: &TcContext, ip: &Ip, config: &Config) {
    let mut transport = Transport::empty();
    if transport.read(ctx, ip, Destination) != Kind::Flow {
        return;
    }
    let flow = &transport.flow;
    if transport.control.is_bare_syn() {
        // TCP needs no record, as only a bare SYN opens a mapping. But a finished one would catch the answers.
        let mut outside = Endpoint::local_of(flow);
        let mapping = table::by_inside(Owner::Pod, flow, config, &mut outside);
        if mapping.is_some_and(|mapping| matches!(mapping.state, State::Closed | State::Reset)) {
            table::remove(Owner::Pod, flow, outside);
        }
    } else if flow.protocol == Protocol::Udp
        && maps::is_outside(flow.remote.ipv4)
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
