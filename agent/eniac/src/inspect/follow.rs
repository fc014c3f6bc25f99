//! `eniac flows --follow`: prints each connection as it opens and ends.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender, TrySendError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use clap::{Args, value_parser};
use eniac_model::Problem;
use eniac_model::flow_log::{Change, FlowChange, Update};
use eniac_output::flow_log::{Connection, ConnectionFilter, Event, HEARTBEAT_INTERVAL, Line};
use eniac_output::{PodFilter, text};
use jiff::Timestamp;
use tokio::time::{Instant, MissedTickBehavior, interval};

use super::VERSION;
use super::connections::Describer;

pub const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The most lines that wait for the output's reader. That is three seconds of 5,000 connections a second.
const MAX_WAITING_LINES: usize = 32_768;
const MAX_LINES_PER_WRITE: usize = 1024;

#[derive(Args, Default)]
pub struct FollowFlags {
    /// Print each connection as it opens and ends.
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    filter: ConnectionFilter,
    /// Stop following after this many seconds.
    #[arg(long, requires = "follow", value_parser = value_parser!(u32).range(1..))]
    seconds: Option<u32>,
    /// Print heartbeats, and stop when standard input closes. A container runtime does not end a command whose client
    /// has gone.
    #[arg(long, requires = "follow", hide = true)]
    remote: bool,
}

impl FollowFlags {
    pub fn is_on(&self) -> bool {
        self.follow
    }

    pub async fn run(&self, pods: PodFilter, pod: Option<&str>, as_json: bool) -> Result<(), Problem> {
        let live = super::open()?;
        let mut describer = Describer::new(&live).await?;
        let pods = describer.node.select(pods, pod)?;
        let (mut log, mut update) = live.flow_log()?;
        let mut output = Output::start(as_json, self.remote)?;
        let stdin =
            self.remote.then(|| spawn(|| drop(io::copy(&mut io::stdin(), &mut io::sink())))).transpose()?;
        text::note("Following connections.");

        let deadline = self.seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
        let mut polls = interval(POLL_INTERVAL);
        polls.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            describer.prepare(log.entries()).await?;
            let clock = (Timestamp::now(), live.now_ns()?);
            let Update { changes, lost, .. } = update;
            // Earlier losses are reported first, before new lines fill the queue again.
            output.report_losses();
            for change in &changes {
                if pods.matches(describer.pod_name(&change.key)) {
                    let connection = describer.describe(&change.key, &change.entry);
                    if self.filter.matches(&connection) {
                        output.send(line(change, connection, clock));
                    }
                }
            }
            output.lost_connections += lost;
            let is_over = deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if output.writer.is_finished() || stdin.as_ref().is_some_and(JoinHandle::is_finished) {
                return Ok(());
            } else if is_over {
                drop(log);
                output.finish();
                return Ok(());
            }
            polls.tick().await;
            update = log.poll()?;
        }
    }
}

/// `now` and `now_ns` are the same moment on the wall clock and on the flow log's clock.
fn line(change: &FlowChange, connection: Connection, (now, now_ns): (Timestamp, u64)) -> Line {
    let event = match change.change {
        Change::Opened => Event::Open(connection),
        Change::Dropped => Event::Drop(connection),
        Change::Ended(ending) => Event::End(Connection { ending: Some(ending), ..connection }),
    };
    let time = now.checked_sub(Duration::from_nanos(now_ns.saturating_sub(change.time_ns()))).unwrap_or(now);
    Line { version: VERSION, time, node: None, event }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>, Problem> {
    let failed =
        |error| Problem::new(format!("could not start a thread: {error}"), "Raise the limit on tasks.");
    thread::Builder::new().spawn(work).map_err(failed)
}

/// Writes the lines on a thread of its own. A slow reader of the output then loses lines, which are counted, and does
/// not keep the table from being swept.
struct Output {
    lines: SyncSender<Line>,
    /// The thread ends when the reader closes the output.
    writer: JoinHandle<()>,
    lost_connections: u64,
    lost_lines: u64,
}

impl Output {
    fn start(as_json: bool, has_heartbeat: bool) -> Result<Self, Problem> {
        let (lines, waiting) = mpsc::sync_channel::<Line>(MAX_WAITING_LINES);
        let print = if as_json { text::print_data } else { text::print };
        let writer = spawn(move || {
            let heartbeat = if has_heartbeat { "\n" } else { "" };
            let mut text = heartbeat.to_owned();
            while print(&text) {
                text = match waiting.recv_timeout(HEARTBEAT_INTERVAL) {
                    Ok(first) => {
                        let batch = [first].into_iter().chain(waiting.try_iter().take(MAX_LINES_PER_WRITE));
                        batch.map(|line| line.format(as_json)).collect()
                    }
                    Err(RecvTimeoutError::Timeout) => heartbeat.into(),
                    Err(RecvTimeoutError::Disconnected) => return,
                };
            }
        })?;
        Ok(Self { lines, writer, lost_connections: 0, lost_lines: 0 })
    }

    fn send(&mut self, line: Line) {
        if let Err(TrySendError::Full(_)) = self.lines.try_send(line) {
            self.lost_lines += 1;
        }
    }

    fn losses(&self) -> Option<Line> {
        let event = Event::Lost { connections: self.lost_connections, lines: self.lost_lines };
        (self.lost_connections + self.lost_lines > 0).then(|| Line {
            version: VERSION,
            time: Timestamp::now(),
            node: None,
            event,
        })
    }

    fn report_losses(&mut self) {
        if self.losses().is_some_and(|line| self.lines.try_send(line).is_ok()) {
            self.lost_connections = 0;
            self.lost_lines = 0;
        }
    }

    /// Waits until every line has been written.
    fn finish(self) {
        if let Some(line) = self.losses() {
            let _ = self.lines.send(line);
        }
        drop(self.lines);
        let _ = self.writer.join();
    }
}
