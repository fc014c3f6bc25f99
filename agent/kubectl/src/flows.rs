//! `kubectl eniac flows`: each node's flows, or the flow logs of many nodes as one stream.

use std::cell::Cell;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, value_parser};
use eniac_model::Problem;
use eniac_output::flow_log::{ConnectionFilter, Line};
use eniac_output::text;
use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::sleep;

use crate::agents::{self, Agents, MAX_CONCURRENT};
use crate::cluster::Cluster;
use crate::relay::{self, Run};
use crate::scope::{DefaultScope, Scope, Targets};

/// A node with a full table lists its flows in a few seconds.
const WORK: Duration = Duration::from_secs(10);
/// The delay before a node is asked again. It doubles while the node keeps failing.
const MIN_RETRY_DELAY: Duration = Duration::from_secs(2);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
/// While this many lines wait, no node's output is read. Each node then counts the lines that it loses.
const MAX_WAITING_LINES: usize = 1024;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    targets: Targets,
    /// Print each connection as it opens and ends.
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    filter: ConnectionFilter,
    /// Stop following after this many seconds.
    #[arg(long, requires = "follow", value_parser = value_parser!(u32).range(1..))]
    seconds: Option<u32>,
}

impl Flags {
    pub async fn run(self, cluster: &Cluster) -> Result<ExitCode, Problem> {
        if self.follow {
            return self
                .follow(cluster, &self.targets.resolve(cluster, DefaultScope::NamespaceOnAllNodes).await?)
                .await;
        }
        let scope = self.targets.resolve(cluster, DefaultScope::Namespace).await?;
        let commands = scope.commands_for_pods(&["flows".into()]);
        let runs =
            commands.into_iter().map(|(node, arguments)| Run { node: node.into(), pod: None, arguments });
        relay::run(cluster, &scope.agents, runs.collect(), WORK).await
    }

    async fn follow(&self, cluster: &Cluster, scope: &Scope<'_>) -> Result<ExitCode, Problem> {
        let fixed = ["flows", "--follow", "--json", "--until-stdin-closes"].map(String::from);
        let commands = scope.commands_for_pods(&[&fixed[..], &self.filter.arguments()].concat());
        let (lines, mut waiting) = mpsc::channel(MAX_WAITING_LINES);
        let follower =
            Follower { cluster, starts: Semaphore::new(MAX_CONCURRENT), lines, has_failed: Cell::new(false) };
        let is_json = cluster.options.is_json();
        let print = if is_json { text::print_data } else { text::print };
        let write = async {
            let mut batch = Vec::<Line>::new();
            while waiting.recv_many(&mut batch, MAX_WAITING_LINES).await > 0
                && print(&batch.drain(..).map(|line| line.format(is_json)).collect::<String>())
            {}
        };
        let time_limit = self.seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
        text::note(&format!("Following connections on {} nodes.", commands.len()));
        tokio::select! {
            _ = join_all(commands.iter().map(|(node, arguments)| follower.follow(&scope.agents, node, arguments))) => {}
            () = write => {}
            () = sleep(time_limit) => {}
        }
        Ok(if follower.has_failed.get() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

struct Follower<'a> {
    cluster: &'a Cluster,
    /// Limits how many connections are being set up at once.
    starts: Semaphore,
    lines: mpsc::Sender<Line>,
    /// Whether the log has a gap, because some node has failed.
    has_failed: Cell<bool>,
}

impl Follower<'_> {
    /// Follows one node for ever. After a failure it looks the node's agent up again, since a rollout replaces the pod.
    async fn follow(&self, agents: &Agents<'_>, node: &str, arguments: &[String]) {
        let mut outcome = self.stream(agents, node, arguments).await;
        let mut last_problem = None;
        let mut delay = MIN_RETRY_DELAY;
        loop {
            self.has_failed.set(true);
            // A stream that had begun ends with `Ok`, and its problem is news.
            if outcome.is_ok() {
                (last_problem, delay) = (None, MIN_RETRY_DELAY);
            }
            let (Ok(problem) | Err(problem)) = outcome;
            if last_problem.as_ref() != Some(&problem) {
                text::note(&format!(
                    "{node} is not being followed: {}",
                    text::printable(&problem.to_string())
                ));
            }
            last_problem = Some(problem);
            sleep(delay).await;
            delay = MAX_RETRY_DELAY.min(delay * 2);
            outcome =
                async { self.stream(&Agents::find(self.cluster, Some(node)).await?, node, arguments).await }
                    .await;
        }
    }

    /// Passes on the node's lines until its command ends. Returns why it ended, as an error if it never began to follow.
    async fn stream(
        &self,
        agents: &Agents<'_>,
        node: &str,
        arguments: &[String],
    ) -> Result<Problem, Problem> {
        let permit = self.starts.acquire().await;
        let mut process =
            agents.within_timeout(node, Duration::ZERO, agents.start(node, arguments.into(), true)).await?;
        drop(permit);
        let stdout = process.stdout();
        let forward = async {
            let mut lines = BufReader::new(stdout?).lines();
            let mut has_lines = false;
            while let Ok(Some(line)) = lines.next_line().await {
                // A later release may add events, which are left out.
                if let Ok(line) = serde_json::from_str::<Line>(&line) {
                    self.lines.send(Line { node: Some(node.into()), ..line }).await.ok()?;
                    has_lines = true;
                }
            }
            Some(has_lines)
        };
        let (has_lines, output) = tokio::join!(forward, agents::finish(process));
        let problem =
            output.map_or_else(|problem| problem, |output| agents::problem_in(&output.stderr, output.code));
        if has_lines == Some(true) { Ok(problem) } else { Err(problem) }
    }
}
