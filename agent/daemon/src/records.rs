//! The slow work on the tables of connection records: sweeping them, and flushing the records of released addresses.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use eniac_core::Event;
use eniac_datapath::{NatTables, TrafficMaps, remove_unused_flow_log};
use eniac_linux::threads;
use eniac_model::Problem;
use eniac_model::datapath::Timeouts;

use crate::inbox::Inbox;

const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// A sweep of millions of records takes seconds, so the pause after a sweep is at least this multiple of its duration.
const SWEEP_PAUSE_FACTOR: u32 = 10;
/// A flush walks every record, and under pod churn would keep a CPU busy. So a pause of this multiple of its duration
/// follows it.
const FLUSH_PAUSE_FACTOR: u32 = 4;
const MAX_FLUSH_PAUSE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct RecordTasks {
    tables: Arc<NatTables>,
    /// The earliest time for the next flush. The lock also makes flushes run one at a time.
    next_flush: Arc<Mutex<Instant>>,
    inbox: Inbox,
}

impl RecordTasks {
    /// Starts the thread that sweeps. It also removes the counts of deleted pods, and a flow log that has no reader.
    pub fn start(
        tables: Arc<NatTables>,
        traffic: Arc<TrafficMaps>,
        timeouts: Timeouts,
        inbox: Inbox,
    ) -> Result<Self, Problem> {
        let tasks = Self { tables, next_flush: Arc::new(Instant::now().into()), inbox };
        let Self { tables, inbox, .. } = tasks.clone();
        threads::spawn("record-sweeper", move || {
            loop {
                let start = Instant::now();
                inbox.event(Event::Swept(tables.sweep(timeouts).map_err(Problem::from)));
                if let Err(problem) = traffic.sweep().map_err(Problem::from).and(remove_unused_flow_log()) {
                    tracing::warn!("{problem}");
                }
                std::thread::sleep(SWEEP_INTERVAL.max(start.elapsed() * SWEEP_PAUSE_FACTOR));
            }
        })?;
        Ok(tasks)
    }

    pub fn flush(&self, ipv4: Vec<Ipv4Addr>, ipv6: Vec<Ipv6Addr>) {
        let Self { tables, next_flush, inbox } = self.clone();
        tokio::task::spawn_blocking(move || {
            let mut next_flush = next_flush.lock().unwrap_or_else(PoisonError::into_inner);
            std::thread::sleep(next_flush.saturating_duration_since(Instant::now()));
            let start = Instant::now();
            let released: HashSet<_> =
                ipv4.iter().copied().map(IpAddr::V4).chain(ipv6.into_iter().map(IpAddr::V6)).collect();
            let result = tables.flush(|address| released.contains(&address));
            *next_flush = Instant::now() + MAX_FLUSH_PAUSE.min(start.elapsed() * FLUSH_PAUSE_FACTOR);
            inbox.event(Event::Flushed(ipv4, result.map_err(Problem::from)));
        });
    }
}
