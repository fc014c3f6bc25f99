//! Merges the flow logs of many nodes into one stream.

use std::cell::Cell;
use std::process::ExitCode;
use std::time::Duration;

use eniac_model::Problem;
use eniac_output::flow_log::{ConnectionFilter, HEARTBEAT_INTERVAL, Line};
use eniac_output::text;
use futures::future::try_join_all;
use tokio::io::{AsyncBufReadExt, AsyncRead, BufReader};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use crate::agents::{self, Agents, MAX_CONCURRENT};
use crate::cluster::Cluster;
use crate::scope::Scope;

/// The delay before a node is asked again. It doubles while the node keeps failing.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// While this many lines wait, no node's output is read. Each node then counts the lines that it loses.
const MAX_WAITING_LINES: usize = 1024;

pub async fn run(
    cluster: &Cluster,
    scope: &Scope<'_>,
    filter: &ConnectionFilter,
    seconds: Option<u32>,
) -> Result<ExitCode, Problem> {
    let fixed = ["flows", "--follow", "--json", "--remote"].map(String::from);
    let commands = scope.commands_for_pods(&[&fixed[..], &filter.arguments()].concat());
    let (lines, waiting) = mpsc::channel(MAX_WAITING_LINES);
    let is_json = cluster.options.is_json();
    let writer = spawn_blocking(move || write(waiting, is_json));
    let follower = Follower {
        cluster,
        deadline: seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.into())),
        starts: Semaphore::new(MAX_CONCURRENT),
        lines,
        candidates: Cell::new(commands.len()),
        has_gap: Cell::new(false),
    };
    let nodes = commands.iter().map(|(node, arguments)| follower.follow(&scope.agents, node, arguments));
    tokio::select! {
        outcome = try_join_all(nodes) => drop(outcome?),
        () = follower.lines.closed() => {}
    }
    drop(follower.lines);
    let _ = writer.await;
    Ok(if follower.has_gap.get() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Prints the lines until they end, or the output is closed.
fn write(mut waiting: mpsc::Receiver<Line>, is_json: bool) {
    let print = if is_json { text::print_data } else { text::print };
    let mut batch = Vec::new();
    while waiting.blocking_recv_many(&mut batch, MAX_WAITING_LINES) > 0
        && print(&batch.drain(..).map(|line| line.format(is_json)).collect::<String>())
    {}
}

struct Follower<'a> {
    cluster: &'a Cluster,
    deadline: Option<Instant>,
    /// Limits how many connections are being set up at once.
    starts: Semaphore,
    lines: mpsc::Sender<Line>,
    /// The number of nodes whose first attempt has not failed to start.
    candidates: Cell<usize>,
    /// Whether the log is incomplete, because some node has failed.
    has_gap: Cell<bool>,
}

impl Follower<'_> {
    /// Follows one node until the deadline. Returns an error only if no node could be followed at all.
    async fn follow(&self, agents: &Agents<'_>, node: &str, arguments: &[String]) -> Result<(), Problem> {
        let has_begun = Cell::new(false);
        let mut outcome = self.stream(agents, node, arguments, &has_begun).await;
        if let Err(problem) = &outcome
            && !has_begun.get()
        {
            self.candidates.update(|count| count - 1);
            if self.candidates.get() == 0 {
                return Err(Problem::new(format!("{node}: {}", problem.cause), &problem.fix));
            }
        }
        let (mut reported, mut delay) = (None, MIN_RETRY_DELAY);
        while let Err(problem) = outcome {
            self.has_gap.set(true);
            if has_begun.take() {
                (reported, delay) = (None, MIN_RETRY_DELAY);
            }
            if reported.as_ref() != Some(&problem) {
                text::note(&text::printable(&format!("{node} is not being followed: {problem}")));
            }
            if self.deadline.is_some_and(|deadline| Instant::now() + delay >= deadline) {
                break;
            }
            sleep(delay).await;
            (reported, delay) = (Some(problem), MAX_RETRY_DELAY.min(delay * 2));
            // A rollout replaces the agent's pod.
            outcome = match Agents::find(self.cluster, Some(node)).await {
                Ok(agents) => self.stream(&agents, node, arguments, &has_begun).await,
                Err(problem) => Err(problem),
            };
        }
        Ok(())
    }

    /// Passes on the node's lines until its command ends. It sets `has_begun` at the first line or heartbeat.
    async fn stream(
        &self,
        agents: &Agents<'_>,
        node: &str,
        arguments: &[String],
        has_begun: &Cell<bool>,
    ) -> Result<(), Problem> {
        let permit = self.starts.acquire().await;
        let time_left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let limit = time_left.map(|left| format!("--seconds={}", left.as_secs_f64().ceil().max(1.0)));
        let arguments = arguments.iter().cloned().chain(limit).collect();
        let mut process =
            agents.within_timeout(node, Duration::ZERO, agents.start(node, arguments, true)).await?;
        drop(permit);
        let Some(stdout) = process.stdout() else { return Ok(()) };
        let ((), output) =
            tokio::try_join!(self.forward(agents, node, stdout, has_begun), agents::finish(process))?;
        if output.code == 0 && self.deadline.is_some() {
            Ok(())
        } else {
            Err(agents::problem_in(&output.stderr, output.code))
        }
    }

    async fn forward(
        &self,
        agents: &Agents<'_>,
        node: &str,
        stdout: impl AsyncRead + Unpin,
        has_begun: &Cell<bool>,
    ) -> Result<(), Problem> {
        let mut lines = BufReader::new(stdout).lines();
        // After an error, the missing exit status shows that the output is incomplete.
        let mut next = async || Ok(lines.next_line().await.ok().flatten());
        while let Some(line) = agents.within_timeout(node, HEARTBEAT_INTERVAL, next()).await? {
            has_begun.set(true);
            // This skips heartbeats, and any event that a later release adds.
            if let Ok(line) = serde_json::from_str::<Line>(&line) {
                let _ = self.lines.send(Line { node: Some(node.into()), ..line }).await;
            }
        }
        Ok(())
    }
}
