//! Gives direct flows to conntrack, so that they go on through the network stack with the same translation.

use std::io;

use eniac_common::{Connection, Edit, Flow, FlowPath, Owner, Protocol, State, Timeouts};
use eniac_linux::conntrack::{Conntrack, NewEntry, TcpState};
use eniac_linux::{Context, Error, sysctl};

use super::stack_flows::StackFlows;
use crate::clock;
use crate::pins::Pins;
use crate::records::Records;
use crate::tuples::ends_of;

pub struct Releaser {
    records: Records,
    stack_flows: StackFlows,
}

impl Releaser {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self { records: Records::open(pins)?, stack_flows: StackFlows::open(pins)? })
    }

    /// Returns the keys of the matching direct flows, with those of the connections that have ended last.
    pub fn direct_flows(
        &self,
        mut matches: impl FnMut(&Flow, &Connection) -> bool,
    ) -> Result<Vec<Flow>, Error> {
        let (mut open, mut finished) = (Vec::new(), Vec::new());
        let read = self.records.table(Owner::Pod).for_each(|key, record| {
            if record.is_direct() && matches(key, record) {
                if record.is_finished() { &mut finished } else { &mut open }.push(*key);
            }
        });
        open.append(&mut finished);
        read.context("find the direct flows").map(|()| open)
    }

    /// Returns how many flows conntrack has taken. A flow that it refuses takes the stack path all the same, and the
    /// programs go on translating it.
    pub fn release(&self, keys: Vec<Flow>) -> Result<u64, Error> {
        if keys.is_empty() {
            return Ok(0);
        }
        let now = clock::now()?.seconds;
        let release_all = || {
            let conntrack = Conntrack::connect()?;
            let (_, udp) = sysctl::conntrack_udp_timeouts()?;
            let timeouts = Timeouts { tcp: sysctl::conntrack_established_timeout()?, udp };
            let mut outcome = Ok(0);
            for key in keys {
                let Some(record) = self.records.table(Owner::Pod).get(&key)?.filter(Connection::is_direct)
                else {
                    continue;
                };
                let entry = entry_for(&key, &record, timeouts, now);
                if record.direct.path != FlowPath::Direct && record.direct.client().is_some() {
                    self.records.edit(Owner::Pod, &key, Edit::StartMovingToConntrack)?;
                }
                let created = entry.map_or(Ok(()), |entry| conntrack.create(&entry));
                self.leave(&key, &record, created.is_ok(), now)?;
                outcome = outcome.and_then(|count| created.map(|()| count + u64::from(entry.is_some())));
            }
            outcome
        };
        release_all().context("give the direct flows to conntrack")
    }

    fn leave(&self, key: &Flow, record: &Connection, has_entry: bool, now: u32) -> io::Result<()> {
        if has_entry && key.protocol == Protocol::Udp {
            self.stack_flows.add(&record.inside_flow(key), now)?;
            if record.direct.client().is_some() {
                self.stack_flows.add(&record.direct.dialled_flow(key), now)?;
            }
        }
        let edit = if has_entry { Edit::LeaveDirectPath } else { Edit::StartLeavingDirectPath };
        self.records.edit(Owner::Pod, key, edit).map(drop)
    }

    pub fn remove(&self, keys: &[Flow]) -> Result<(), Error> {
        let remove = |key| self.records.edit(Owner::Pod, key, Edit::Remove).map(drop);
        keys.iter().try_for_each(remove).context("remove the flows of an endpoint")
    }
}

/// Returns the entry that conntrack would have for the flow by now, or `None` if the flow has ended.
fn entry_for(key: &Flow, record: &Connection, timeouts: Timeouts, now: u32) -> Option<NewEntry> {
    if record.is_finished() || !record.is_alive(key.protocol, timeouts, now) {
        return None;
    }
    let is_tcp = key.protocol == Protocol::Tcp;
    let has_seen_reply = record.state != State::Opening || (record.local.seen && record.remote.seen);
    let state = match record.state {
        State::Opening if !has_seen_reply => TcpState::SYN_SENT,
        State::Opening | State::Established | State::Retransmitting => TcpState::ESTABLISHED,
        State::ClosedInside | State::ClosedOutside => TcpState::CLOSE_WAIT,
        State::Closed | State::Reset => TcpState::LAST_ACK,
    };
    let (dialled, routed) = record.before_and_after_dnat(key);
    let idle = now.saturating_sub(record.last_seen);
    Some(NewEntry {
        original: ends_of(&dialled),
        translated: ends_of(&routed),
        tcp: is_tcp.then_some(state),
        has_seen_reply,
        is_assured: !record.unassured,
        seconds_left: record.timeout(key.protocol, timeouts).saturating_sub(idle).max(1),
    })
}
