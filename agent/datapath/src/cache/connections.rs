//! Keeping conntrack's entries of cached TCP connections correct.
//!
//! Conntrack sees about one packet a second of a cached connection, and so loses track of its sequence numbers. eniac's
//! connection record does track them. Before a connection is cached, the [`Sweeper`] thread *relaxes* its conntrack
//! entry: it sets BE_LIBERAL, so that conntrack accepts segments outside the window. Afterwards the thread gives the
//! entry the state and the timeout that the record shows.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aya::maps::{MapData, RingBuf};
use eniac_common::{
    CacheMode, CacheStage, Connection, Edit, Flow, Owner, Protocol, Purpose, RecordKey, State, Timeouts,
};
use eniac_linux::conntrack::{Conntrack, TcpChange, TcpEntry, TcpFlags, TcpState};
use eniac_linux::{Context, Error, sysctl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::control::{SharedControl, Worker};
use super::state::CacheUsage;
use super::tables::{CachedFlow, FlowTables};
use crate::clock;
use crate::from_bytes::from_bytes;
use crate::pins::Pins;
use crate::records::Records;
use crate::tuples::ends_of;

const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// An entry's timeout is not corrected if it is within this many seconds of the right value.
const TIMEOUT_TOLERANCE: u32 = 3;
/// The flags that go out of date when conntrack stops seeing every packet. With DATA_UNACKNOWLEDGED, conntrack would
/// expire an idle connection after five minutes. With MAXACK_SET, it would reject a reset after 2 GiB. See
/// `nf_conntrack_tcp_packet()` in net/netfilter/nf_conntrack_proto_tcp.c.
const STALE_FLAGS: TcpFlags = TcpFlags::DATA_UNACKNOWLEDGED.union(TcpFlags::MAXACK_SET);

/// The change that makes a conntrack entry agree with the record of a cached connection, if one is needed.
/// `established` is conntrack's timeout for established connections. It and `now` are in seconds.
fn correction(record: &Connection, entry: &TcpEntry, established: u32, now: u32) -> Option<TcpChange> {
    let state = match record.state {
        State::Reset => return Some(TcpChange::CLOSE),
        State::Opening | State::Closed => return None,
        State::Established | State::Retransmitting => TcpState::ESTABLISHED,
        State::ClosedInside | State::ClosedOutside => TcpState::CLOSE_WAIT,
    };
    // A record that was migrated from an older map layout has no sequence numbers to check a reset against, so
    // conntrack's decision stands.
    if entry.state == TcpState::CLOSE && !record.local.seen {
        return None;
    }
    let timeout = record.timeout(Protocol::Tcp, Timeouts { tcp: established, udp: 0 });
    let seconds_left = timeout.saturating_sub(now.saturating_sub(record.last_seen)).max(1);
    let change = TcpChange {
        // A relaxed entry accepts any reset, so reopen an entry that was closed while the record is still open.
        state: (entry.state == TcpState::CLOSE).then_some(state),
        seconds_left: (entry.seconds_left.abs_diff(seconds_left) > TIMEOUT_TOLERANCE).then_some(seconds_left),
        set: TcpFlags::BE_LIBERAL,
        clear: STALE_FLAGS,
    };
    let has_right_flags =
        entry.flags.iter().all(|flags| flags.has(TcpFlags::BE_LIBERAL) && !flags.has(STALE_FLAGS));
    (change.state.is_some() || change.seconds_left.is_some() || !has_right_flags).then_some(change)
}

/// The flow as one of its ends sends it to the node, which is one of the two tuples of its conntrack entry.
fn as_sent(key: &Flow, record: &Connection) -> Flow {
    match record.purpose {
        Purpose::CacheOnVeth | Purpose::PolicyOnVeth => *key,
        Purpose::Nat | Purpose::Cache | Purpose::PolicyOnEni => record.inside_flow(key).reversed(),
    }
}

fn needs_correction(record: &Connection) -> bool {
    matches!(record.cache.stage, CacheStage::Requested | CacheStage::Allowed)
        && record.state != State::Closed
        && !record.is_direct()
}

/// The cached connections, each with the second in which its conntrack entry was last corrected.
pub(crate) struct CachedConnections {
    records: Records,
    corrected_at: HashMap<RecordKey, u32>,
}

impl CachedConnections {
    /// Finds the cached connections that are in the NAT tables now.
    pub fn find(pins: &Pins) -> Result<Self, Error> {
        let records = Records::open(pins)?;
        let mut corrected_at = HashMap::new();
        for owner in Owner::ALL {
            let note = |flow: &Flow, record: &Connection| {
                if needs_correction(record) {
                    corrected_at.insert(RecordKey { flow: *flow, owner, _pad: 0 }, 0);
                }
            };
            records.table(owner).for_each(note).context("find the cached connections")?;
        }
        Ok(Self { records, corrected_at })
    }

    /// Corrects the conntrack entry of each connection that has had a packet since its last correction.
    pub fn correct_all(&mut self) -> io::Result<()> {
        self.correct(self.corrected_at.keys().copied().collect())
    }

    fn correct(&mut self, keys: Vec<RecordKey>) -> io::Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        let conntrack = Conntrack::connect()?;
        let established = sysctl::conntrack_established_timeout()?;
        for key in keys {
            let now = clock::now().map_err(io::Error::other)?.seconds;
            let Some(record) = self.records.table(key.owner).get(&key.flow)?.filter(needs_correction) else {
                self.corrected_at.remove(&key);
                continue;
            };
            // Skip a connection that has had no packet since its last correction. Allow one second, since the programs'
            // clock may be a tick behind.
            let last_packet = record.last_seen.max(record.cache.last_packet);
            if self.corrected_at.get(&key).is_some_and(|at| last_packet + 1 < *at) {
                continue;
            }
            let tuple = as_sent(&key.flow, &record);
            let entry = conntrack.tcp_entry(ends_of(&tuple))?;
            if let Some(change) = entry.and_then(|entry| correction(&record, &entry, established, now)) {
                conntrack.change_tcp(ends_of(&tuple), change)?;
            }
            let edit = match record.cache.stage {
                // If conntrack is in use, the entry may be in another zone, where it cannot be relaxed.
                CacheStage::Requested if entry.is_none() && sysctl::conntrack_use()?.0 != 0 => {
                    Some(Edit::RefuseCaching)
                }
                CacheStage::Requested => Some(Edit::AllowCaching),
                _ => (record.state == State::Reset).then_some(Edit::ConfirmReset),
            };
            if let Some(edit) = edit {
                self.records.edit(key.owner, &key.flow, edit)?;
            }
            self.corrected_at.insert(key, now);
        }
        Ok(())
    }
}

/// The thread that corrects conntrack's entries, answers the programs' requests to cache a connection, and removes
/// expired flow cache entries.
pub struct Sweeper {
    shared: Arc<SharedControl>,
    connections: CachedConnections,
    requests: RingBuf<MapData>,
    flows: FlowTables,
    nat_timeouts: Timeouts,
}

impl Sweeper {
    pub fn open(pins: &Pins, nat_timeouts: Timeouts, shared: Arc<SharedControl>) -> Result<Self, Error> {
        let connections = CachedConnections::find(pins)?;
        let flows = FlowTables::open(pins)?;
        Ok(Self { shared, connections, requests: pins.open_as("cache_requests")?, flows, nat_timeouts })
    }

    pub fn run(mut self) {
        loop {
            let swept = self.sweep();
            self.shared.lock().record(Worker::Sweeper, swept);
            let next_sweep = Instant::now() + SWEEP_INTERVAL;
            while let Some(left) = next_sweep.checked_duration_since(Instant::now()) {
                let timeout =
                    PollTimeout::try_from(left + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
                let _ = poll(&mut [PollFd::new(self.requests.as_fd(), PollFlags::POLLIN)], timeout);
                // After a failure, the next sweep retries and reports the error.
                let _ = self.serve_requests();
            }
        }
    }

    fn serve_requests(&mut self) -> io::Result<()> {
        let mut keys: Vec<RecordKey> = Vec::new();
        while let Some(request) = self.requests.next() {
            keys.extend(from_bytes::<RecordKey>(&request));
        }
        self.connections.corrected_at.extend(keys.iter().map(|key| (*key, 0)));
        self.connections.correct(keys)
    }

    fn sweep(&mut self) -> Result<(), Error> {
        let was_draining = self.shared.lock().mode() == CacheMode::Draining;
        let now = clock::monotonic()?;
        self.connections.correct_all().context("correct conntrack's entries of cached connections")?;

        // A flow cache entry for TCP is kept after it expires, since it holds the sequence numbers that a reset is
        // checked against. It is removed before its connection record could expire.
        let mut entries = 0;
        let has_expired = |flow: &CachedFlow| {
            let kept = if flow.is_tcp() { self.nat_timeouts.tcp.saturating_sub(1) } else { 0 };
            entries += u32::from(now < Duration::from_nanos(flow.expires_ns));
            now >= Duration::from_nanos(flow.expires_ns) + Duration::from_secs(kept.into())
        };
        self.flows.remove_where(has_expired).context("remove expired flows")?;

        let connections = self.connections.corrected_at.len() as u32;
        let connection_capacity = self.connections.records.table(Owner::Pod).capacity();
        let mut control = self.shared.lock();
        control.usage =
            CacheUsage { entries, capacity: self.flows.capacity(), connections, connection_capacity };
        if was_draining && connections == 0 { control.finish_draining() } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use eniac_common::{Address, End, Now};

    use super::*;

    #[test]
    fn an_entry_is_changed_only_where_it_disagrees_with_the_record() {
        let address = Address::v4([10, 0, 16, 5]);
        let flow =
            Flow { protocol: Protocol::Tcp, local: address, remote: address, local_port: 1, remote_port: 2 };
        let opening = Connection::new(&flow, End::Local, Purpose::Nat, Now { seconds: 100, milliseconds: 0 });
        let migrated = Connection { state: State::Established, unassured: false, ..opening };
        let mut open = migrated;
        open.local.seen = true;
        let mut unanswered = open;
        unanswered.local.unacknowledged = true;
        let right =
            TcpEntry { state: TcpState::ESTABLISHED, seconds_left: 86_390, flags: [TcpFlags::BE_LIBERAL; 2] };
        let flags_only =
            TcpChange { state: None, seconds_left: None, set: TcpFlags::BE_LIBERAL, clear: STALE_FLAGS };

        for (record, entry, change) in [
            (open, right, None),
            (migrated, TcpEntry { state: TcpState::CLOSE, ..right }, None),
            (open, TcpEntry { flags: [TcpFlags::NONE; 2], ..right }, Some(flags_only)),
            (
                open,
                TcpEntry { flags: [right.flags[0], STALE_FLAGS.union(right.flags[1])], ..right },
                Some(flags_only),
            ),
            (
                open,
                TcpEntry { seconds_left: 290, ..right },
                Some(TcpChange { seconds_left: Some(86_390), ..flags_only }),
            ),
            (unanswered, right, Some(TcpChange { seconds_left: Some(290), ..flags_only })),
            (
                open,
                TcpEntry { state: TcpState::CLOSE, ..right },
                Some(TcpChange { state: Some(TcpState::ESTABLISHED), ..flags_only }),
            ),
            (Connection { state: State::Reset, ..open }, right, Some(TcpChange::CLOSE)),
            (Connection { state: State::Closed, ..open }, right, None),
        ] {
            assert_eq!(correction(&record, &entry, 86_400, 110), change, "{record:?} with {entry:?}");
        }
    }
}
