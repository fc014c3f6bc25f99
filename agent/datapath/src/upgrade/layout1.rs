//! Migrates the state that map layout 1 kept outside `nat` and `host_nat`. The entries of those two maps are converted
//! by field name, like any other map's.
//!
//! Every step can be repeated, and the old folder is removed only after the last.

use std::collections::HashSet;
use std::io;

use eniac_common::{Address, Connection, Edit, End, Flow, Now, Owner, Pod, Purpose, State};
use eniac_linux::conntrack::{Conntrack, Entry, TcpChange, TcpFlags, TcpState};
use eniac_linux::{Context, Error, sysctl};

use crate::pins::Pins;
use crate::records::Records;
use crate::tuples::{arriving_flow, ends_of};
use crate::typed_map::TypedMap;
use crate::{clock, sysctls};

/// Layout 1's map of the UDP flows that came from outside to a pod.
const INBOUND: &str = "inbound";
/// Layout 1's map of the TCP connections that the flow cache had forwarded at least once.
const ONCE_CACHED: &str = "once_cached";
/// A value of `once_cached`, as 32-bit words.
type OnceCached = [u32; 8];
/// The second word of `OnceCached` has this value if the connection was reset, and its conntrack entry is not closed
/// yet.
const RESET_PENDING: u32 = 3;

/// Gives a record to each UDP flow that came from outside to a pod.
pub fn copy_inbound_flows(old: &Pins, new: &Pins) -> Result<(), Error> {
    if !old.path(INBOUND).exists() {
        return Ok(());
    }
    let records = Records::open(new)?;
    let now = clock::now()?;
    let copy = |flow: &Flow, last_seen: &u32| {
        let record = Connection { last_seen: *last_seen, ..established(flow, Purpose::Nat, now) };
        records.add_existing(Owner::Pod, flow, &record)
    };
    TypedMap::open(old, INBOUND)?.try_for_each(copy).context(format!("convert the map {INBOUND}"))
}

/// The flow cache of layout 1 relaxed conntrack's TCP checks for the whole node with four sysctls. This function
/// relaxes the entry of each open connection instead, adds a record for each cached connection, and then restores the
/// sysctls.
pub fn restore_conntrack(old: &Pins, new: &Pins) -> Result<(), Error> {
    if !old.path(ONCE_CACHED).exists() || !sysctls::is_conntrack_relaxed() {
        return Ok(());
    }
    let records = Records::open(new)?;
    let pods = TypedMap::open(new, "pods")?;
    let now = clock::now()?;
    let once_cached = TypedMap::<Flow, OnceCached>::open(old, ONCE_CACHED)?;
    let relax = || {
        let conntrack = Conntrack::connect()?;
        let established = sysctl::conntrack_established_timeout()?;
        let mut cached = HashSet::new();
        once_cached.try_for_each(|flow, value| match value[1] {
            RESET_PENDING => conntrack.change_tcp(ends_of(flow), TcpChange::CLOSE),
            _ => {
                cached.insert(*flow);
                Ok(())
            }
        })?;
        Conntrack::try_for_each(|entry| {
            let (Some(tcp), Some(tuples)) = (entry.tcp, sent_flows(entry)) else { return Ok(()) };
            if !(TcpState::ESTABLISHED..=TcpState::CLOSE_WAIT).contains(&tcp.state) {
                return Ok(());
            }
            let mut change = TcpChange { set: TcpFlags::BE_LIBERAL, ..TcpChange::NONE };
            if let Some(direction) = tuples.iter().position(|tuple| cached.contains(tuple)) {
                adopt(&records, &pods, &tuples[direction], &tuples[1 - direction], now)?;
            } else if tcp.flags.iter().any(|flags| flags.has(TcpFlags::DATA_UNACKNOWLEDGED)) {
                // The sysctls gave this entry the established timeout, though its peer may be dead.
                let idle = established.saturating_sub(tcp.seconds_left);
                let seconds_left = sysctls::DEFAULT_UNACKNOWLEDGED_TIMEOUT.saturating_sub(idle).max(1);
                // Keep the timeout after a recent segment, which is about to be acknowledged or retransmitted.
                if tcp.state == TcpState::ESTABLISHED && idle > 2 {
                    change.seconds_left = Some(seconds_left.min(tcp.seconds_left));
                }
            }
            conntrack.change_tcp(ends_of(&tuples[0]), change)
        })
    };
    relax().context("relax conntrack's entries of open connections")?;
    sysctls::restore_conntrack_defaults()?;
    tracing::info!("restored the four conntrack sysctls that the former release had changed");
    Ok(())
}

/// The connection as each of its ends sends it to the node.
fn sent_flows(entry: &Entry) -> Option<[Flow; 2]> {
    Some([arriving_flow(&entry.original)?.reversed(), arriving_flow(&entry.reply)?.reversed()])
}

/// Gives a cached connection a record. `by_pod` is its key in `once_cached`, and `by_peer` is the same connection as
/// its other end sends it.
fn adopt(
    records: &Records,
    pods: &TypedMap<Address, Pod>,
    by_pod: &Flow,
    by_peer: &Flow,
    now: Now,
) -> io::Result<()> {
    let inside = by_peer.reversed();
    let (owner, key, purpose) = if pods.get(&by_peer.local)?.is_some() {
        (Owner::Pod, *by_pod, Purpose::CacheOnVeth)
    } else {
        let owner = if pods.get(&inside.local)?.is_some() { Owner::Pod } else { Owner::Host };
        (owner, records.index.get(&inside)?.map_or(inside, |outside| outside.flow(&inside)), Purpose::Cache)
    };
    records.add_existing(owner, &key, &established(&key, purpose, now))?;
    records.edit(owner, &key, Edit::AdoptCached).map(drop)
}

fn established(flow: &Flow, purpose: Purpose, now: Now) -> Connection {
    Connection {
        state: State::Established,
        unassured: false,
        ..Connection::new(flow, End::Remote, purpose, now)
    }
}
