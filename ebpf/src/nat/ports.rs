//! Allocates a port of one of the node's addresses to a new flow. A port is reserved for one remote address and port
//! only, so flows to different destinations can share it. A *probe* is one attempt to take a port.

use core::ffi::c_void;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::{bpf_get_prandom_u32, bpf_loop};
use eniac_common::{
    Address, Config, Connection, DropReason, Event, Flow, Owner, PortRange, Protocol, Segment,
};

use super::socket;
use crate::connections::new::{Insertion, NewRecord, PreparedRecord, STRIDE};
use crate::maps::{self, MOVED_PORTS, NAT_PAUSED_UNTIL};
use crate::scratch::{Part, Scratch};
use crate::verifier::{bpf_loop_verdict, global_function};
use crate::version::Version;
use crate::{clock, connections};

/// The most probes in one search. With 99% of the ports to one destination taken, fewer than 1 search in 100,000 fails.
const MAX_PROBES: u32 = 1280;
/// A range of at most this many ports is searched exhaustively.
const SMALL_RANGE: u32 = 1024;
/// After this many probes, the port of a finished connection is reused if its server would accept the new SYN.
const PROBES_BEFORE_SAFE_REUSE: u32 = 16;
/// After this many probes, the port of any finished connection is reused. The server may then answer the SYN with an
/// ACK, to which the pod sends a reset.
const PROBES_BEFORE_ANY_REUSE: u32 = 128;
/// How many seconds a Linux server keeps a connection in TIME_WAIT.
const SERVER_TIME_WAIT_SECONDS: u32 = 60;
/// How many random ports [`move_remote_port`] tries.
const REMOTE_PORT_PROBES: u32 = 32;

const SEARCH: Scratch<PortSearch> = Scratch::at(Part::PortSearch);

/// Scratch memory for one search for a port.
#[repr(C)]
struct PortSearch {
    /// The flow's key in the map `moved_ports`.
    source: Flow,
    segment: Segment,
    /// The random position of the first probe.
    start: u32,
    range: PortRange,
    /// The port to try before any other, if `has_preferred`.
    preferred: u16,
    has_preferred: bool,
    result: Insertion,
}

/// The context argument of the `bpf_loop` callback.
#[repr(C)]
struct Context {
    skb: *mut __sk_buff,
}

/// Whether the agent is moving the records to a new table.
#[inline(always)]
pub fn is_paused() -> bool {
    NAT_PAUSED_UNTIL.get(0).is_some_and(|until| *until != 0 && clock::nanoseconds() < *until)
}

/// Finds a free port of the address in the new record's key, and inserts the record under that port. A translated flow
/// is also added to the map `nat_index`.
#[inline(always)]
pub fn claim<A: Version>(
    skb: *mut __sk_buff,
    new: PreparedRecord,
    segment: &Segment,
) -> Result<(), DropReason> {
    if is_paused() && new.owner() == Owner::Pod {
        return Err(DropReason::NatMoving);
    }
    // SAFETY: the reference is not used once `search_port` has run.
    let search = unsafe { SEARCH.borrow() }.ok_or(DropReason::NatTableFull)?;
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
    // SAFETY: neither reference is used once `probe` has run.
    let (Some(config), Some(new), Some(search)) =
        (unsafe { (maps::config(), NewRecord::current(), SEARCH.borrow()) })
    else {
        return Insertion::TableFull;
    };
    search.init(new, config);
    let probes = if new.key.protocol.has_local_port() { MAX_PROBES } else { 1 };
    let mut context = Context { skb };
    // SAFETY: `probe` has the signature that the helper calls, and the context outlives the call.
    unsafe { bpf_loop(probes, probe::<A> as *mut c_void, (&raw mut context).cast(), 0) };

    // SAFETY: the loop has ended, and nothing below borrows either again.
    let (Some(new), Some(search)) = (unsafe { (NewRecord::current(), SEARCH.borrow()) }) else {
        return Insertion::TableFull;
    };
    if search.result != Insertion::Done || !new.record.is_translated(&new.key) {
        return search.result;
    }
    if !connections::add_to_index(&new.inside, &new.key) {
        // If another CPU has opened the same flow first, the caller finds that CPU's record. The record is kept if the
        // index already points to it.
        if !connections::index_entry(&new.inside).is_some_and(|entry| entry.leads_to(&new.inside, &new.key)) {
            new.undo_insert();
        }
        return Insertion::Done;
    }
    maps::count(if new.owner == Owner::Pod { Event::MappingOpened } else { Event::HostPortMoved });
    if config.keep_port && new.owner == Owner::Pod && new.key.local_port != new.inside.local_port {
        // An LRU map evicts an entry when it is full, so there is no failure to report.
        let _ = MOVED_PORTS.insert(&search.source, &new.key, 0);
    }
    Insertion::Done
}

impl PortSearch {
    /// Chooses the range to search, and the port to try first.
    #[inline(always)]
    fn init(&mut self, new: &NewRecord, config: &Config) {
        let protocol = new.inside.protocol;
        let own_port = new.inside.local_port;
        let range = config.ports_for(protocol, own_port);
        let is_privileged = config.keeps_privilege(protocol, own_port);
        // A pod that has as many records as half the range does not get the last sixteenth of the range, so that it
        // cannot take all ports towards one destination. A pod that keeps its own source ports could start with that
        // sixteenth, so it may keep a port in that sixteenth only until it has half as many records as the sixteenth
        // has ports. `new.held` is the number of records that the pod has.
        let reserved = if is_privileged { 0 } else { range.count() / 16 };
        let unreserved = PortRange { last: range.last.wrapping_sub(reserved as u16), ..range };
        self.range = if new.held >= i64::from(range.count() / 2) { unreserved } else { range };
        let own_range = if new.held >= i64::from(reserved / 2) { unreserved } else { range };
        let may_keep_port = is_privileged
            || (own_range.contains(own_port) && !config.node_ports.contains(own_port))
            || protocol == Protocol::Icmp;
        // Changing an SCTP port needs a new CRC, so the port is changed only on a clash.
        self.has_preferred = new.owner == Owner::Host
            || !protocol.has_local_port()
            || (may_keep_port && (config.keep_port || protocol == Protocol::Sctp));
        // SAFETY: the helper takes no arguments.
        self.start = unsafe { bpf_get_prandom_u32() };
        self.preferred = own_port;
        self.result = Insertion::KeyTaken;
        if config.keep_port && new.owner == Owner::Pod {
            self.prefer_earlier_port(new);
        }
    }

    /// A socket whose port was changed keeps the new port towards further destinations, as in `find_appropriate_src()`
    /// in net/netfilter/nf_nat_core.c.
    #[inline(always)]
    fn prefer_earlier_port(&mut self, new: &NewRecord) {
        self.source = new.inside;
        self.source.remote = Address::NONE;
        self.source.remote_port = 0;
        // SAFETY: the memory remains a `Flow` until the program returns, even if the entry is evicted.
        if let Some(earlier) = unsafe { MOVED_PORTS.get(&self.source) }
            // SAFETY: the record is only read here, and no caller uses a record after preparing a new one.
            && let Some(record) = unsafe { connections::get(Owner::Pod, earlier) }
            && record.inside_port == new.inside.local_port
            && record.inside.is(&new.inside.local)
            && connections::is_alive(record, earlier.protocol)
        {
            self.preferred = earlier.local_port;
            self.has_preferred = true;
        }
    }

    /// Returns the port to probe. In a large range each probe is random, because runs of adjacent ports fill up
    /// together.
    #[inline(always)]
    fn candidate_port(&self, attempt: u32) -> u16 {
        let count = self.range.count();
        let number = match count {
            ..=SMALL_RANGE => u64::from(self.start) + u64::from(attempt) * STRIDE,
            // SAFETY: the helper takes no arguments.
            _ => unsafe { bpf_get_prandom_u32() }.into(),
        };
        self.range.first.wrapping_add((number % u64::from(count)) as u16)
    }

    /// Whether the probed port may be taken from the connection that has it.
    #[inline(always)]
    fn may_take_port_of(&self, holder: &Connection, attempt: u32) -> bool {
        let server_would_accept = || {
            holder.time_wait_accepts(&self.segment)
                || clock::seconds() > holder.last_seen + SERVER_TIME_WAIT_SECONDS
        };
        attempt >= PROBES_BEFORE_SAFE_REUSE
            && holder.is_finished()
            && (attempt >= PROBES_BEFORE_ANY_REUSE || server_would_accept())
    }
}

/// The `bpf_loop` callback that tries one port. Returns 1 to end the search.
extern "C" fn probe<A: Version>(attempt: u32, context: &Context) -> i64 {
    // SAFETY: both borrows end with this callback, which calls nothing that borrows either again.
    let (Some(config), Some(new), Some(search)) =
        (unsafe { (maps::config(), NewRecord::current(), SEARCH.borrow()) })
    else {
        return 1;
    };
    if attempt == 0 && search.has_preferred {
        new.key.local_port = search.preferred;
    } else {
        new.key.local_port = search.candidate_port(attempt);
        if config.node_ports.contains(new.key.local_port) {
            return 0;
        }
    }
    // SAFETY: this is the only record that the callback borrows. No caller uses a record after preparing a new one.
    if let Some((owner, holder)) = unsafe { connections::by_outside(new.owner, &new.key) } {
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
    // A connection of the node has no record if it is older than the programs, or if its table was full.
    if new.owner == Owner::Pod && socket::is_connected::<A>(context.skb, &new.key, socket::THIS_NAMESPACE) {
        return 0;
    }
    search.result = new.insert();
    // The pods' table and the node's table may race for the port. Checking the other table after the insert ensures
    // that they do not both keep it.
    // SAFETY: `holder` is no longer in use, and this reference is discarded at once.
    if search.result == Insertion::Done && unsafe { connections::get(new.owner.other(), &new.key) }.is_some()
    {
        new.undo_insert();
        search.result = Insertion::KeyTaken;
    }
    bpf_loop_verdict(search.result != Insertion::KeyTaken)
}

/// Finds a remote port for which the pod or the node at the local end has no flow yet, and adds the new flow to
/// `nat_index` under that port. Returns false if it finds none.
///
/// # Safety
/// `new` must come from [`PreparedRecord::as_ptr`].
#[inline(never)]
pub unsafe fn move_remote_port(new: *const NewRecord) -> bool {
    // SAFETY: `probe_remote_port` has the signature that the helper calls, and needs no context.
    unsafe { bpf_loop(REMOTE_PORT_PROBES, probe_remote_port as *mut c_void, core::ptr::null_mut(), 0) };
    // SAFETY: the caller guarantees that the pointer is valid. The read is volatile because the callback has written
    // the field.
    unsafe { (&raw const (*new).record.inside_remote_port).read_volatile() != 0 }
}

/// The `bpf_loop` callback that tries one remote port. Returns 1 to end the search.
extern "C" fn probe_remote_port(_attempt: u32) -> i64 {
    // SAFETY: the borrow ends with this callback, which calls nothing that borrows scratch memory.
    let Some(new) = (unsafe { NewRecord::current() }) else { return 1 };
    let range = PortRange::of_same_class(new.key.remote_port);
    // SAFETY: the helper takes no arguments.
    new.inside.remote_port =
        range.first.wrapping_add((unsafe { bpf_get_prandom_u32() } % range.count()) as u16);
    // SAFETY: the reference is discarded at once, and the caller no longer uses the record that it found.
    if unsafe { connections::get(new.owner, &new.inside) }.is_some()
        || !connections::add_to_index(&new.inside, &new.key)
    {
        return 0;
    }
    new.record.inside_remote_port = new.inside.remote_port;
    1
}
