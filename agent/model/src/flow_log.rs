//! Finds the connections that have opened or ended between two readings of the flow log's table.

use std::collections::HashMap;

use eniac_common::{Flow, LoggedFlow, LoggedFlowKey, Opener, Protocol, SECOND_NS, Volume};

/// An ended connection's entry is kept for this long, so that every reader sees it.
const RETENTION_NS: u64 = 2 * SECOND_NS;
/// A connection is reported only at this age. Its first packet has passed all the hooks by then.
const MIN_AGE_NS: u64 = SECOND_NS / 50;
/// An answered exchange that was shorter than `STREAM_AGE_NS`, such as a DNS query, ends after this idle time.
const EXCHANGE_TIMEOUT_NS: u64 = 3 * SECOND_NS;
const STREAM_AGE_NS: u64 = 2 * SECOND_NS;
/// Any other flow ends after this idle time, unless it is an answered TCP connection.
const IDLE_TIMEOUT_NS: u64 = 30 * SECOND_NS;
const TCP_TIMEOUT_NS: u64 = 3600 * SECOND_NS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Ending {
    /// Both ends have sent a FIN.
    Closed,
    Reset,
    Idle,
    /// Only one end has sent anything, and it has stopped.
    Unanswered,
    /// A new connection has the same addresses and ports.
    Superseded,
    PodDeleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Opened,
    /// The first packet of a connection that was already reported has been dropped.
    Dropped,
    Ended(Ending),
}

#[derive(Clone, Copy, Debug)]
pub struct FlowChange {
    pub change: Change,
    pub key: LoggedFlowKey,
    pub entry: LoggedFlow,
}

impl FlowChange {
    /// Returns when the change happened, on the monotonic clock.
    pub fn time_ns(&self) -> u64 {
        if self.change == Change::Opened { self.entry.first_ns } else { self.entry.last_ns }
    }
}

/// The result of one reading.
#[derive(Debug, Default)]
pub struct Update {
    /// The changes, in the order of their times.
    pub changes: Vec<FlowChange>,
    /// The entries that no reader needs any more.
    pub expired: Vec<(LoggedFlowKey, LoggedFlow)>,
    /// The connections that this reader has never seen, because the table was full or the reader was stopped.
    pub lost: u64,
}

/// Identifies a connection, even after its entry has been moved to another key.
pub type ConnectionId = (Flow, u32, u64);

pub fn connection_id(key: &LoggedFlowKey, entry: &LoggedFlow) -> ConnectionId {
    (key.flow, key.veth_ifindex, entry.first_ns)
}

#[derive(Default)]
struct Reported {
    last_reading: u64,
    has_opened: bool,
    has_dropped: bool,
    has_ended: bool,
    /// What the flow had sent and received when it was last reported as ended.
    at_ending: [Volume; 2],
    /// For a flow that has resumed since then, when it did, and what it had carried before.
    resumed: Option<(u64, [Volume; 2])>,
}

/// One reader's view of the table.
#[derive(Default)]
pub struct FlowTracker {
    known: HashMap<ConnectionId, Reported>,
    reading: u64,
    /// The programs' count of logged connections at the last reading.
    logged: Option<u64>,
    /// The counted connections that have not been seen. This is negative while the table is ahead of the count.
    unseen: i64,
}

impl FlowTracker {
    /// `logged` is the programs' count of logged connections, which must have been read before `entries`.
    pub fn update(
        &mut self,
        logged: u64,
        entries: &[(LoggedFlowKey, LoggedFlow)],
        has_veth: impl Fn(u32) -> bool,
        now_ns: u64,
    ) -> Update {
        let is_first_reading = self.logged.is_none();
        let mut update = Update::default();
        let mut new_connections = 0;
        self.reading += 1;
        for (key, entry) in entries {
            let ending = ending(key, entry, has_veth(key.veth_ifindex), now_ns);
            let reported = self.known.entry(connection_id(key, entry)).or_insert_with(|| {
                new_connections += 1;
                let is_history = is_first_reading && ending.is_some();
                Reported {
                    has_opened: is_history,
                    has_dropped: is_history,
                    has_ended: is_history,
                    at_ending: [entry.sent, entry.received],
                    ..Reported::default()
                }
            });
            reported.last_reading = self.reading;
            if now_ns < entry.first_ns.saturating_add(MIN_AGE_NS) {
                continue;
            }
            let changes = reported.changes(entry, ending.map(|(ending, _)| ending));
            let shown = reported.since_resuming(entry);
            update.changes.extend(changes.map(|change| FlowChange { change, key: *key, entry: shown }));
            if ending.is_some_and(|(_, at_ns)| now_ns >= at_ns.saturating_add(RETENTION_NS)) {
                update.expired.push((*key, *entry));
            }
        }
        // A reading can miss an entry that is being moved to another key.
        self.known.retain(|_, reported| reported.last_reading + 1 >= self.reading);
        update.changes.sort_by_key(FlowChange::time_ns);
        update.lost = self.count_lost(logged, new_connections);
        update
    }

    /// A connection is lost once two readings in a row have failed to show it.
    fn count_lost(&mut self, logged: u64, new_connections: i64) -> u64 {
        let Some(before) = self.logged.replace(logged) else { return 0 };
        let unseen_before = self.unseen;
        self.unseen += logged.saturating_sub(before) as i64 - new_connections;
        let lost = self.unseen.min(unseen_before).max(0);
        self.unseen -= lost;
        lost as u64
    }

    /// Replaces the count of the first reading with one that was read after it. The connections that opened during that
    /// reading are among its entries, and must not be expected again.
    pub fn restart_count(&mut self, logged: u64) {
        self.logged = Some(logged);
    }
}

impl Reported {
    fn changes(
        &mut self,
        entry: &LoggedFlow,
        ending: Option<Ending>,
    ) -> impl Iterator<Item = Change> + use<> {
        // A flow that was reported as idle may resume before its entry is removed.
        let resumes = self.has_ended && ending.is_none();
        if resumes {
            self.resumed = Some((entry.last_ns, self.at_ending));
        }
        let opens = !self.has_opened || resumes;
        let drops = !opens && !self.has_dropped && entry.drop_reason != 0;
        let ends = ending.filter(|_| !self.has_ended);
        if ends.is_some() {
            self.at_ending = [entry.sent, entry.received];
        }
        self.has_opened = true;
        self.has_dropped = entry.drop_reason != 0;
        self.has_ended = ending.is_some();
        [opens.then_some(Change::Opened), drops.then_some(Change::Dropped), ends.map(Change::Ended)]
            .into_iter()
            .flatten()
    }

    /// Leaves out what an earlier line has reported.
    fn since_resuming(&self, entry: &LoggedFlow) -> LoggedFlow {
        let Some((first_ns, [sent, received])) = self.resumed else { return *entry };
        LoggedFlow {
            first_ns,
            sent: entry.sent.since(sent),
            received: entry.received.since(received),
            ..*entry
        }
    }
}

/// Returns how and when the connection has ended, or `None` if it is open.
fn ending(key: &LoggedFlowKey, entry: &LoggedFlow, has_veth: bool, now_ns: u64) -> Option<(Ending, u64)> {
    let is_answered = entry.sent.packets > 0 && entry.received.packets > 0;
    let is_tcp = key.flow.protocol == Protocol::Tcp;
    let timeout_ns = if is_tcp && (is_answered || entry.opener == Opener::Unknown) {
        TCP_TIMEOUT_NS
    } else if is_answered && entry.last_ns.saturating_sub(entry.first_ns) < STREAM_AGE_NS {
        EXCHANGE_TIMEOUT_NS
    } else {
        IDLE_TIMEOUT_NS
    };
    let idle_at_ns = entry.last_ns.saturating_add(timeout_ns);
    Some(match () {
        () if entry.has_pod_fin && entry.has_peer_fin => (Ending::Closed, entry.last_ns),
        () if entry.is_reset => (Ending::Reset, entry.last_ns),
        () if key.superseded != 0 => (Ending::Superseded, entry.last_ns),
        () if !has_veth => (Ending::PodDeleted, entry.last_ns),
        () if now_ns < idle_at_ns => return None,
        () if is_answered => (Ending::Idle, idle_at_ns),
        () => (Ending::Unanswered, idle_at_ns),
    })
}

#[cfg(test)]
mod tests {
    use eniac_common::{Address, PacketPath};

    use super::*;

    type Entry = (LoggedFlowKey, LoggedFlow);

    /// Returns an answered connection from this port, whose packets were all at second 100.
    fn connection(protocol: Protocol, local_port: u16) -> Entry {
        let flow =
            Flow { protocol, local: Address::NONE, remote: Address::NONE, local_port, remote_port: 80 };
        let volume = Volume { packets: 1, bytes: 60 };
        let entry = LoggedFlow {
            first_ns: 100 * SECOND_NS,
            last_ns: 100 * SECOND_NS,
            sent: volume,
            received: volume,
            outer: flow,
            eni_ifindex: 0,
            drop_reason: 0,
            rule: 0,
            initial_sequence: 0,
            opener: Opener::Pod,
            path: PacketPath::Stack,
            has_outer: false,
            is_audited: false,
            has_pod_fin: false,
            has_peer_fin: false,
            is_reset: false,
            _pad: 0,
        };
        (LoggedFlowKey { flow, veth_ifindex: 7, superseded: 0 }, entry)
    }

    fn started() -> FlowTracker {
        let mut tracker = FlowTracker::default();
        tracker.update(0, &[], |_| true, 0);
        tracker
    }

    fn changes(tracker: &mut FlowTracker, entry: Entry, second: u64) -> Vec<Change> {
        let update = tracker.update(1, &[entry], |_| true, second * SECOND_NS);
        update.changes.iter().map(|change| change.change).collect()
    }

    #[test]
    fn a_connection_is_reported_once_as_it_opens_is_dropped_and_ends() {
        let mut tracker = started();
        let (key, mut entry) = connection(Protocol::Tcp, 1);
        assert_eq!(changes(&mut tracker, (key, entry), 101), [Change::Opened]);
        assert_eq!(changes(&mut tracker, (key, entry), 900), []);
        entry.drop_reason = 19;
        assert_eq!(changes(&mut tracker, (key, entry), 901), [Change::Dropped]);
        entry.is_reset = true;
        assert_eq!(changes(&mut tracker, (key, entry), 902), [Change::Ended(Ending::Reset)]);
        assert_eq!(changes(&mut tracker, (LoggedFlowKey { superseded: 1, ..key }, entry), 903), []);
    }

    #[test]
    fn an_ended_connections_entry_stays_until_other_readers_have_seen_it() {
        let mut tracker = started();
        let (key, entry) = connection(Protocol::Tcp, 1);
        let closed = (key, LoggedFlow { has_pod_fin: true, has_peer_fin: true, ..entry });
        let update = tracker.update(1, &[closed], |_| true, 101 * SECOND_NS);
        assert_eq!((update.changes.len(), update.expired.len()), (2, 0));
        assert_eq!(tracker.update(1, &[closed], |_| true, 102 * SECOND_NS).expired.len(), 1);
        assert_eq!(changes(&mut FlowTracker::default(), closed, 101), []);
    }

    #[test]
    fn a_query_ends_sooner_than_a_flow_without_an_answer() {
        let (key, entry) = connection(Protocol::Udp, 1);
        assert_eq!(changes(&mut started(), (key, entry), 103), [Change::Opened, Change::Ended(Ending::Idle)]);
        let unanswered = (key, LoggedFlow { received: Volume::default(), ..entry });
        let mut tracker = started();
        assert_eq!(changes(&mut tracker, unanswered, 129), [Change::Opened]);
        assert_eq!(changes(&mut tracker, unanswered, 130), [Change::Ended(Ending::Unanswered)]);
    }

    #[test]
    fn a_connection_is_lost_only_if_two_readings_miss_it() {
        let mut tracker = started();
        let [first, second] = [1, 2].map(|port| connection(Protocol::Tcp, port));
        let mut lost =
            |logged, entries: &[Entry]| tracker.update(logged, entries, |_| true, 101 * SECOND_NS).lost;
        assert_eq!([lost(2, &[first]), lost(2, &[first, second]), lost(2, &[first, second])], [0, 0, 0]);
        assert_eq!([lost(7, &[first, second]), lost(7, &[first, second]), lost(7, &[])], [0, 5, 0]);
    }

    #[test]
    fn a_flow_that_resumes_reports_each_byte_once() {
        let (key, first) = connection(Protocol::Udp, 1);
        let resumed =
            LoggedFlow { last_ns: 104 * SECOND_NS, sent: Volume { packets: 2, bytes: 160 }, ..first };
        let mut tracker = FlowTracker::default();
        let readings = [(101, first), (103, first), (105, resumed), (134, resumed)];
        let changes = readings.into_iter().flat_map(|(second, entry)| {
            tracker.update(1, &[(key, entry)], |_| true, second * SECOND_NS).changes
        });
        let endings = changes.filter(|change| change.change != Change::Opened);
        assert_eq!(endings.map(|change| change.entry.sent.bytes).collect::<Vec<_>>(), [60, 100]);
    }
}
