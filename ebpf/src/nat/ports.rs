//! Giving a new flow a port of one of the node's addresses. A port is taken for one destination only.

use core::ffi::c_void;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::btf_maps::PerCpuArray;
use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_loop};
use aya_ebpf::macros::btf_map;
use eniac_common::{
    Address, Config, Connection, DropReason, Event, Flow, Owner, PortRange, Protocol, Segment,
};

use super::socket;
use crate::connections::new::{Insertion, NewRecord, STRIDE};
use crate::maps::{self, MOVED_PORTS, NAT_PAUSED_UNTIL};
use crate::verifier::{bpf_loop_verdict, global_function};
use crate::version::Version;
use crate::{clock, connections, scratch};

/// With 99% of the ports to one destination taken, fewer than 1 search in 100,000 fails.
const MAX_PROBES: u32 = 1280;
/// A range of at most so many ports is searched in full.
const SMALL_RANGE: u32 = 1024;
/// After so many probes, a finished connection gives up its port if its server would accept the new SYN.
const PROBES_FOR_FREE_PORT: u32 = 16;
/// After so many, any finished connection does. The server then answers with an ACK, which the pod resets.
const PROBES_FOR_SAFE_REUSE: u32 = 128;
/// The seconds for which a Linux server stays in TIME_WAIT.
const SERVER_TIME_WAIT: u32 = 60;
const REMOTE_PORT_PROBES: u32 = 32;

#[btf_map(name = "port_search")]
static SEARCH: PerCpuArray<PortSearch, 1> = PerCpuArray::new();

#[repr(C)]
struct PortSearch {
    /// The key of `moved_ports` for the flow's source.
    source: Flow,
    segment: Segment,
    start: u32,
    range: PortRange,
    /// The port to try before any other, if `has_preferred`.
    preferred: u16,
    has_preferred: bool,
    result: Insertion,
}

/// What the callback of `bpf_loop` is given.
#[repr(C)]
struct Context {
    skb: *mut __sk_buff,
}

/// Inserts the record under a free port of the address in its key, and enters it in the index if it is translated.
#[inline(always)]
pub fn claim<A: Version>(
    skb: *mut __sk_buff,
    new: &mut NewRecord,
    segment: &Segment,
) -> Result<(), DropReason> {
    let is_paused = NAT_PAUSED_UNTIL.get(0).is_some_and(|until| *until != 0 && clock::nanoseconds() < *until);
    if is_paused && new.owner == Owner::Pod {
        return Err(DropReason::NatMoving);
    }
    let search = scratch::of_this_cpu(&SEARCH).ok_or(DropReason::NatTableFull)?;
    search.segment = *segment;
    match search_port::<A>(skb) {
        result if result == Insertion::Done as u32 => Ok(()),
        result if result == Insertion::KeyTaken as u32 => Err(DropReason::NatPortsExhausted),
        _ => Err(DropReason::NatTableFull),
    }
}

global_function!(search_port(skb: *mut __sk_buff) -> u32 = search as search_ipv4_port, search_ipv6_port);

#[inline(always)]
fn search<A: Version>(skb: *mut __sk_buff) -> Insertion {
    let (Some(config), Some(new), Some(search)) =
        (maps::config(), NewRecord::current(), scratch::of_this_cpu(&SEARCH))
    else {
        return Insertion::TableFull;
    };
    search.plan(new, config);
    let probes = if new.key.protocol.has_local_port() { MAX_PROBES } else { 1 };
    let mut context = Context { skb };
    // SAFETY: `probe` has the signature that the helper calls, and the context outlives the call.
    unsafe { bpf_loop(probes, probe::<A> as *mut c_void, (&raw mut context).cast(), 0) };

    // `probe` has written both through references of its own.
    let (Some(new), Some(search)) = (NewRecord::current(), scratch::of_this_cpu(&SEARCH)) else {
        return Insertion::TableFull;
    };
    if search.result != Insertion::Done || !new.record.is_translated(&new.key) {
        return search.result;
    }
    if !connections::index(&new.inside, &new.key) {
        // If another CPU has opened the same flow first, the caller finds that CPU's record. It may be this very one.
        if !connections::indexed(&new.inside).is_some_and(|entry| entry.leads_to(&new.inside, &new.key)) {
            new.withdraw();
        }
        return Insertion::Done;
    }
    maps::count(if new.owner == Owner::Pod { Event::MappingOpened } else { Event::HostPortMoved });
    if config.keep_port && new.owner == Owner::Pod && new.key.local_port != new.inside.local_port {
        // An LRU makes room, so there is no failure to report.
        let _ = MOVED_PORTS.insert(&search.source, &new.key, 0);
    }
    Insertion::Done
}

impl PortSearch {
    #[inline(always)]
    fn plan(&mut self, new: &NewRecord, config: &Config) {
        let (protocol, own_port) = (new.inside.protocol, new.inside.local_port);
        let (range, is_privileged) =
            (config.ports_for(protocol, own_port), config.keeps_privilege(protocol, own_port));
        // A pod with as many records as half the ports keeps off the last sixteenth, so that it cannot take all
        // ports towards one destination. A pod that chooses its own ports could start there, so it stops sooner.
        let reserved = if is_privileged { 0 } else { range.count() / 16 };
        let unreserved = PortRange { last: range.last.wrapping_sub(reserved as u16), ..range };
        self.range = if new.held >= i64::from(range.count() / 2) { unreserved } else { range };
        let own_range = if new.held >= i64::from(reserved / 2) { unreserved } else { range };
        let may_keep_port = is_privileged
            || (own_range.contains(own_port) && !config.node_ports.contains(own_port))
            || protocol == Protocol::Icmp;
        // Changing an SCTP port means a new CRC, so that is done only on a clash.
        self.has_preferred = new.owner == Owner::Host
            || !protocol.has_local_port()
            || (may_keep_port && (config.keep_port || protocol == Protocol::Sctp));
        // SAFETY: the helper takes no arguments.
        self.start = unsafe { bpf_get_prandom_u32() };
        (self.preferred, self.result) = (own_port, Insertion::KeyTaken);
        if config.keep_port && new.owner == Owner::Pod {
            self.prefer_earlier_port(new);
        }
    }

    /// As in netfilter, a socket whose port had to move keeps the new one towards further destinations.
    #[inline(always)]
    fn prefer_earlier_port(&mut self, new: &NewRecord) {
        self.source = new.inside;
        (self.source.remote, self.source.remote_port) = (Address::NONE, 0);
        // SAFETY: the memory stays a `Flow` for this run, even if the entry is evicted.
        if let Some(earlier) = unsafe { MOVED_PORTS.get(&self.source) }
            && let Some(record) = connections::get(Owner::Pod, earlier)
            && record.inside_port == new.inside.local_port
            && record.inside.is(&new.inside.local)
            && connections::is_alive(record, earlier.protocol)
        {
            (self.preferred, self.has_preferred) = (earlier.local_port, true);
        }
    }

    /// A large range gets a fresh draw each time, since runs of neighbouring ports fill up together.
    #[inline(always)]
    fn draw(&self, attempt: u32) -> u16 {
        let count = self.range.count();
        let number = match count {
            ..=SMALL_RANGE => u64::from(self.start) + u64::from(attempt) * STRIDE,
            // SAFETY: the helper takes no arguments.
            _ => unsafe { bpf_get_prandom_u32() }.into(),
        };
        self.range.first.wrapping_add((number % u64::from(count)) as u16)
    }

    /// Whether the connection that has the probed port gives it up.
    #[inline(always)]
    fn may_take_port_of(&self, holder: &Connection, attempt: u32) -> bool {
        let server_would_accept =
            || holder.is_older_than(&self.segment) || clock::seconds() > holder.last_seen + SERVER_TIME_WAIT;
        attempt >= PROBES_FOR_FREE_PORT
            && holder.is_finished()
            && (attempt >= PROBES_FOR_SAFE_REUSE || server_would_accept())
    }
}

/// Tries one port. Returns 1 to end the search.
extern "C" fn probe<A: Version>(attempt: u32, context: &Context) -> i64 {
    let (Some(config), Some(new), Some(search)) =
        (maps::config(), NewRecord::current(), scratch::of_this_cpu(&SEARCH))
    else {
        return 1;
    };
    if attempt == 0 && search.has_preferred {
        new.key.local_port = search.preferred;
    } else {
        new.key.local_port = search.draw(attempt);
        if config.node_ports.contains(new.key.local_port) {
            return 0;
        }
    }
    if let Some((owner, holder)) = connections::by_outside(new.owner, &new.key) {
        if owner == new.owner && holder.is_seen_as(&new.key, &new.inside) {
            // Another CPU has just opened this flow.
            search.result = Insertion::Done;
            return 1;
        }
        // The node may still have a socket in TIME_WAIT, so its connections keep their ports.
        if owner == Owner::Host
            || !search.may_take_port_of(holder, attempt)
            || !connections::remove(owner, &new.key, holder)
        {
            return 0;
        }
        maps::count(Event::RecordEvicted);
    }
    // A connection of the node has no record if it is older than the programs, or found its table full.
    if new.owner == Owner::Pod && socket::is_connected::<A>(context.skb, &new.key, socket::THIS_NAMESPACE) {
        return 0;
    }
    search.result = new.insert();
    // Looking again after the insert settles a race for the port between the two tables.
    if search.result == Insertion::Done && connections::get(new.owner.other(), &new.key).is_some() {
        new.withdraw();
        search.result = Insertion::KeyTaken;
    }
    bpf_loop_verdict(search.result != Insertion::KeyTaken)
}

/// Finds a remote port under which the owner has no flow yet, and enters the new flow in the index under that.
#[inline(never)]
pub fn move_remote_port(new: &mut NewRecord) -> bool {
    // SAFETY: `probe_remote_port` has the signature that the helper calls, and needs no context.
    unsafe { bpf_loop(REMOTE_PORT_PROBES, probe_remote_port as *mut c_void, core::ptr::null_mut(), 0) };
    // SAFETY: the field is in a map. The read is volatile since the callback has written it.
    unsafe { (&raw const new.record.inside_remote_port).read_volatile() != 0 }
}

extern "C" fn probe_remote_port(_attempt: u32) -> i64 {
    let Some(new) = NewRecord::current() else { return 1 };
    let range = PortRange::of_same_class(new.key.remote_port);
    // SAFETY: the helper takes no arguments.
    new.inside.remote_port =
        range.first.wrapping_add((unsafe { bpf_get_prandom_u32() } % range.count()) as u16);
    if connections::get(new.owner, &new.inside).is_some() || !connections::index(&new.inside, &new.key) {
        return 0;
    }
    new.record.inside_remote_port = new.inside.remote_port;
    1
}
