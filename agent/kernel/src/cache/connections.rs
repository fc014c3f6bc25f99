//! Conntrack has lost track of a once-cached connection's sequence numbers. It believes no reset of one, and
//! cannot see that data went unacknowledged, so the agent tells it of both.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aya::maps::{MapData, RingBuf};
use eniac_common::{CacheMode, Flow, OnceCached, Reset, Timeouts};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::CacheUsage;
use super::gate::{Shared, Worker};
use super::tables::{CachedFlow, FlowTables};
use crate::conntrack::Conntrack;
use crate::error::{Doing, Error};
use crate::maps::typed;
use crate::pins::Pins;
use crate::raw_map::RawMap;
use crate::{clock, sysctl};

const SWEEP_PERIOD: Duration = Duration::from_secs(2);
/// How often conntrack is asked whether it still has each idle connection.
const AUDIT_PERIOD: Duration = Duration::from_secs(60);
/// Seconds in which a live peer answers.
const ANSWER_TIME: u32 = 2;
/// Seconds for which a closed connection's record keeps its stragglers out of the cache.
const LINGER: u32 = 10;
/// Linux's own timeout for unacknowledged data, which the cache has had to raise.
const UNANSWERED_TIMEOUT: u32 = 300;

#[derive(Debug, PartialEq, Eq)]
enum Step {
    Keep,
    Close,
    /// Have conntrack give up in [`UNANSWERED_TIMEOUT`], unless another packet comes.
    Hasten,
    /// Older kernels leave an entry 10 s after any reset, even one that they do not believe.
    Prolong,
    /// Forget it if conntrack has.
    Audit,
    Forget,
}

fn idle_seconds(connection: &OnceCached, now: u32) -> u32 {
    now.saturating_sub(connection.local.last_seen.max(connection.remote.last_seen))
}

fn next_step(connection: &OnceCached, now: u32, is_audit: bool) -> Step {
    let (OnceCached { local, remote, reset, .. }, idle) = (connection, idle_seconds(connection, now));
    let is_unanswered = (local.unanswered || remote.unanswered) && idle >= ANSWER_TIME;
    match reset {
        Reset::Pending => Step::Close,
        Reset::Likely if is_unanswered => Step::Close,
        _ if *reset == Reset::Done || (local.sent_fin && remote.sent_fin) => {
            if idle >= LINGER {
                Step::Forget
            } else {
                Step::Keep
            }
        }
        _ if is_unanswered => Step::Hasten,
        Reset::Doubted if idle < LINGER && !local.unanswered && !remote.unanswered => Step::Prolong,
        _ if is_audit && idle >= LINGER => Step::Audit,
        _ => Step::Keep,
    }
}

pub struct Connections {
    shared: Arc<Shared>,
    records: RawMap<Flow, OnceCached>,
    resets: RingBuf<MapData>,
    flows: FlowTables,
    nat_timeouts: Timeouts,
}

impl Connections {
    pub fn open(pins: &Pins, nat_timeouts: Timeouts, shared: Arc<Shared>) -> Result<Self, Error> {
        let (records, flows) = (RawMap::open(pins, "once_cached")?, FlowTables::open(pins)?);
        Ok(Self { shared, records, resets: typed(pins, "resets")?, flows, nat_timeouts })
    }

    pub fn run(mut self) {
        let mut last_audit = Instant::now();
        loop {
            let is_audit = last_audit.elapsed() >= AUDIT_PERIOD;
            if is_audit {
                last_audit = Instant::now();
            }
            let swept = self.sweep(is_audit);
            self.shared.lock().note(Worker::Sweeper, swept);
            let next_sweep = Instant::now() + SWEEP_PERIOD;
            while let Some(left) = next_sweep.checked_duration_since(Instant::now()) {
                let timeout =
                    PollTimeout::try_from(left + Duration::from_millis(1)).unwrap_or(PollTimeout::MAX);
                let _ = poll(&mut [PollFd::new(self.resets.as_fd(), PollFlags::POLLIN)], timeout);
                // The sweep tries again, and reports the failure.
                let _ = self.close_those_reset();
            }
        }
    }

    fn close_those_reset(&mut self) -> io::Result<()> {
        let mut reset = Vec::new();
        while let Some(event) = self.resets.next() {
            reset.extend(self.records.key_from(&event));
        }
        self.attend_to(&reset, false)
    }

    fn sweep(&mut self, is_audit: bool) -> Result<(), Error> {
        let (was_draining, now) = (self.shared.lock().mode() == CacheMode::Draining, clock::monotonic()?);
        let (mut connections, mut due) = (0, Vec::new());
        let listed = self.records.for_each(|flow, connection| {
            connections += 1;
            due.extend(
                (next_step(connection, now.as_secs() as u32, is_audit) != Step::Keep).then_some(*flow),
            );
        });
        listed.and_then(|()| self.attend_to(&due, is_audit)).doing("tell conntrack of ended connections")?;

        // A TCP entry stays past its lease, since it holds the acknowledgement by which a reset is judged. It
        // goes before a NAT mapping could.
        let mut entries = 0;
        let has_lapsed = |flow: &CachedFlow| {
            let kept = if flow.is_tcp() { self.nat_timeouts.tcp.saturating_sub(1) } else { 0 };
            entries += u32::from(now < Duration::from_nanos(flow.expires_ns));
            now >= Duration::from_nanos(flow.expires_ns) + Duration::from_secs(kept.into())
        };
        self.flows.remove_where(has_lapsed).doing("remove lapsed flows")?;

        let mut gate = self.shared.lock();
        let (capacity, connection_capacity) = (self.flows.capacity(), self.records.capacity());
        gate.usage = CacheUsage { entries, capacity, connections, connection_capacity };
        if was_draining && connections == 0 { gate.finish_draining() } else { Ok(()) }
    }

    /// Reads each record afresh, since a packet may have come meanwhile.
    fn attend_to(&self, flows: &[Flow], is_audit: bool) -> io::Result<()> {
        if flows.is_empty() {
            return Ok(());
        }
        let (conntrack, established) = (Conntrack::connect()?, sysctl::conntrack_established_timeout()?);
        for flow in flows {
            let Some(connection) = self.records.get(flow)? else { continue };
            let now = clock::monotonic().map_err(io::Error::other)?.as_secs() as u32;
            let is_over = match next_step(&connection, now, is_audit) {
                Step::Keep => false,
                Step::Close => {
                    conntrack.close(flow)?;
                    self.records.replace(flow, &OnceCached { reset: Reset::Done, ..connection })?;
                    false
                }
                Step::Hasten => hasten(&conntrack, flow, idle_seconds(&connection, now), established)?,
                Step::Prolong => {
                    if conntrack.seconds_left(flow)?.is_some_and(|left| left <= LINGER) {
                        conntrack.set_seconds_left(flow, established)?;
                    }
                    false
                }
                Step::Audit => conntrack.seconds_left(flow)?.is_none(),
                Step::Forget => true,
            };
            if is_over {
                self.records.remove_if(flow, |current| *current == connection)?;
            }
        }
        Ok(())
    }
}

/// Returns whether conntrack has no such connection.
fn hasten(conntrack: &Conntrack, flow: &Flow, idle: u32, established: u32) -> io::Result<bool> {
    let Some(left) = conntrack.seconds_left(flow)? else { return Ok(true) };
    // If conntrack has seen a later packet than the programs, a foreign filter is hiding packets from them.
    let agrees = established.saturating_sub(left) + 1 >= idle;
    if agrees && left > UNANSWERED_TIMEOUT {
        conntrack.set_seconds_left(flow, UNANSWERED_TIMEOUT.saturating_sub(idle).max(1))?;
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use eniac_common::Party;

    use super::*;

    #[test]
    fn a_connection_is_closed_only_on_a_reset_that_its_peer_took() {
        let seen = Party { last_seen: 100, ..Party::default() };
        let (unanswered, finished) = (Party { unanswered: true, ..seen }, Party { sent_fin: true, ..seen });
        for (reset, local, remote, idle, step) in [
            (Reset::No, seen, seen, 9, Step::Keep),
            (Reset::No, seen, seen, 86_400, Step::Audit),
            (Reset::No, unanswered, seen, 1, Step::Keep),
            (Reset::No, seen, unanswered, 2, Step::Hasten),
            (Reset::No, finished, seen, 10, Step::Audit),
            (Reset::No, finished, finished, 9, Step::Keep),
            (Reset::No, finished, finished, 10, Step::Forget),
            (Reset::Doubted, unanswered, seen, 2, Step::Hasten),
            (Reset::Doubted, seen, seen, 9, Step::Prolong),
            (Reset::Likely, unanswered, seen, 1, Step::Keep),
            (Reset::Likely, unanswered, seen, 2, Step::Close),
            (Reset::Likely, seen, seen, 5, Step::Keep),
            (Reset::Pending, seen, seen, 0, Step::Close),
            (Reset::Done, unanswered, seen, 9, Step::Keep),
            (Reset::Done, unanswered, seen, 10, Step::Forget),
        ] {
            let connection = OnceCached { far_end: 0, reset, local, remote };
            assert_eq!(next_step(&connection, 100 + idle, true), step, "{connection:?} after {idle} s");
        }
    }
}
