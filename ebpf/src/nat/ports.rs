//! Giving a new flow a port of one of the node's addresses. A port is taken per destination, not outright.

use core::ffi::c_void;

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_loop};
use aya_ebpf::macros::btf_map;
use eniac_common::{Config, DropReason, Event, Flow, Mapping, Outside, PortRange};

use super::table::{self, Owner};
use super::{now, shares, state};
use crate::maps::{self, NAT_INDEX, NAT_PAUSED_UNTIL};
use crate::rewrite::Endpoint;
use crate::transport::Transport;
use crate::version::Version;
use crate::{clock, scratch};

/// With 99% of the ports to one destination taken, fewer than 1 search in 10,000 fails.
const PROBES: u32 = 1024;
const EEXIST: i32 = 17;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    Won,
    Taken,
    TableFull,
}

#[btf_map(name = "search")]
static SEARCH: PerCpuArray<Search, 1> = PerCpuArray::new();

struct Search {
    outside: Flow,
    mapping: Mapping,
    /// How many mappings the flow's pod has already.
    held: i64,
    owner: Owner,
    result: Claim,
}

/// Opens a mapping for the packet's flow at the address of `endpoint`, and gives that its port.
#[inline(always)]
pub fn open<A: Version>(
    owner: Owner,
    transport: &Transport<A>,
    endpoint: &mut Endpoint<A>,
) -> Result<(), DropReason> {
    let Transport { flow: inside, control, .. } = transport;
    if NAT_PAUSED_UNTIL.get(0).is_some_and(|until| *until != 0 && clock::nanoseconds() < *until) {
        return Err(DropReason::NatMoving);
    }
    let held = if owner == Owner::Pod { shares::admit(&inside.local)? } else { 0 };
    let mapping = Mapping {
        inside: inside.local,
        inside_port: inside.local_port,
        state: state::first(inside, control),
        last_seen: now(),
        acked: control.acknowledgement(),
    };
    let search = scratch::of_this_cpu(&SEARCH).ok_or(DropReason::NatTableFull)?;
    *search = Search { outside: *inside, mapping, held, owner, result: Claim::Taken };
    endpoint.address.store_in(&mut search.outside.local);
    // SAFETY: `probe` has the signature that the helper calls, and needs no context.
    unsafe { bpf_loop(PROBES, probe as *mut c_void, core::ptr::null_mut(), 0) };

    // `probe` has written it through references of its own.
    let search = scratch::of_this_cpu(&SEARCH).ok_or(DropReason::NatTableFull)?;
    let outside = &search.outside;
    let keeps_own_port = outside.local_port == inside.local_port;
    match search.result {
        Claim::Won if NAT_INDEX.insert(inside, Outside::of(outside), BPF_NOEXIST.into()).is_ok() => {
            if owner == Owner::Pod {
                shares::opened(&inside.local);
                maps::count(Event::MappingOpened);
            } else if !keeps_own_port {
                maps::count(Event::HostPortMoved);
            }
            *endpoint = Endpoint::local_of(outside);
            return Ok(());
        }
        Claim::Won => {
            // Either another CPU opened this same flow first, or the index is full.
            let winner = table::indexed(inside);
            if winner.is_none_or(|winner| !winner.is_local_of(outside)) {
                let _ = owner.table().remove(outside);
            }
            if let Some(winner) = winner {
                *endpoint = Endpoint { address: A::narrowed(&winner.local), port: winner.local_port };
                return Ok(());
            }
        }
        Claim::Taken => return Err(DropReason::NatPortsExhausted),
        Claim::TableFull => {}
    }
    if owner == Owner::Host && keeps_own_port {
        maps::count(Event::HostFlowUntracked);
        return Ok(());
    }
    Err(DropReason::NatTableFull)
}

/// Tries one port; returns 1 to end the search. Each is drawn afresh, since runs of neighbours fill up together.
extern "C" fn probe(attempt: u32) -> i64 {
    let (Some(config), Some(search)) = (maps::config(), scratch::of_this_cpu(&SEARCH)) else { return 1 };
    let is_host = search.owner == Owner::Host;
    let tries_own_port = attempt == 0 && (is_host || config.keep_port);
    // A pod that chooses its ports could begin with the last quarter.
    let ports = open_to(if tries_own_port { search.held * 4 } else { search.held }, config.ports);
    if !tries_own_port {
        // SAFETY: the helper takes no arguments.
        let draw = unsafe { bpf_get_prandom_u32() } % ports.count();
        search.outside.local_port = ports.first.wrapping_add(draw as u16);
    }
    let port = search.outside.local_port;
    if !(is_host && tries_own_port) && (!ports.contains(port) || config.node_ports.contains(port)) {
        return 0;
    }
    search.result = claim(search, config);
    i64::from(search.result != Claim::Taken)
}

/// A pod with as many mappings as half the ports keeps off the last quarter, so that it cannot take all of them
/// towards one destination.
#[inline(always)]
fn open_to(held: i64, ports: PortRange) -> PortRange {
    let reserved = if held >= i64::from(ports.count() / 2) { ports.count() / 4 } else { 0 };
    PortRange { last: ports.last.wrapping_sub(reserved as u16), ..ports }
}

#[inline(always)]
fn claim(search: &Search, config: &Config) -> Claim {
    let Search { outside, mapping, owner, .. } = search;
    if table::alive(owner.other(), outside, config).is_some() {
        return Claim::Taken;
    }
    if let Some(holder) = table::entry(*owner, outside) {
        if holder.is_alive(outside.protocol, config.timeouts, mapping.last_seen) {
            let is_same_flow = holder.inside.is(&mapping.inside) && holder.inside_port == mapping.inside_port;
            return if is_same_flow { Claim::Won } else { Claim::Taken };
        }
        // Reclaiming here keeps ports coming while the agent is not there to sweep.
        let former = holder.inside_flow(outside);
        if table::indexed(&former).is_some_and(|indexed| indexed.is_local_of(outside)) {
            let _ = NAT_INDEX.remove(&former);
        }
        table::discard(*owner, outside, &former.local);
    }
    match owner.table().insert(outside, mapping, BPF_NOEXIST.into()) {
        // Looking again after the insert settles a race for the port between the two tables.
        Ok(()) if table::alive(owner.other(), outside, config).is_none() => Claim::Won,
        Ok(()) => {
            let _ = owner.table().remove(outside);
            Claim::Taken
        }
        Err(error) if error == -EEXIST => Claim::Taken,
        Err(_) => Claim::TableFull,
    }
}
