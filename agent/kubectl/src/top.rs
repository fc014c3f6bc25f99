//! `kubectl eniac top`: the samples of many nodes, merged into one.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Args;
use eniac_model::Problem;
use eniac_output::top::{self, Length, Sample, View};
use eniac_output::{VERSION, text};
use jiff::Timestamp;

use crate::agents::Output;
use crate::cluster::Cluster;
use crate::scope::{DefaultScope, Scope, Targets};

/// How often the live view looks for new pods and nodes.
const RELIST_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    view: View,
    /// Keep the view up to date until you quit.
    #[arg(long, short)]
    watch: bool,
    /// The most rows of each table. JSON has all rows.
    #[arg(long, default_value = "20")]
    limit: usize,
}

impl Flags {
    pub async fn run(self, cluster: &Cluster) -> Result<ExitCode, Problem> {
        let is_json = cluster.options.is_json();
        let scope = self.targets.resolve(cluster, DefaultScope::Namespace).await?;
        if self.watch && !is_json && stdout().is_terminal() {
            return self.watch(cluster, scope).await.map(|()| ExitCode::SUCCESS);
        }
        let (sample, have_all_answered) = self.take_sample(&scope).await;
        text::print_report(&sample, is_json, |sample| {
            top::render(sample, &self.view, text::terminal_width(), Length::Rows(self.limit))
        })?;
        Ok(if have_all_answered { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// If the pods cannot be listed again, the view keeps the earlier ones and says so.
    async fn watch<'a>(&self, cluster: &'a Cluster, mut scope: Scope<'a>) -> Result<(), Problem> {
        let (mut listed_at, mut problem) = (Instant::now(), None);
        let take_sample = async || {
            if listed_at.elapsed() > RELIST_INTERVAL {
                let outcome = self.targets.resolve(cluster, DefaultScope::Namespace).await;
                (listed_at, problem) = (Instant::now(), outcome.map(|new| scope = new).err());
            }
            let (mut sample, _) = self.take_sample(&scope).await;
            sample.notices.extend(problem.clone());
            Ok(sample)
        };
        top::watch(self.view.clone(), take_sample).await
    }

    /// Returns the merged sample, and whether every node has answered.
    async fn take_sample(&self, scope: &Scope<'_>) -> (Sample, bool) {
        let arguments = [vec!["top".into(), "--json".into()], self.view.arguments()].concat();
        let work = Duration::from_secs(u64::from(self.view.interval) + 1);
        let outputs =
            scope.agents.run_all(scope.commands_for_pods(&arguments), work, Output::json::<Sample>).await;

        let (pods, cards, flows) = Default::default();
        let mut merged = Sample {
            version: VERSION,
            time: Timestamp::now(),
            interval_seconds: 0.0,
            pods,
            cards,
            flows,
            notices: scope.host_network_problems.clone(),
        };
        let mut have_all_answered = true;
        for (node, output) in scope.nodes.keys().zip(outputs) {
            let on_node =
                |problem: &Problem| Problem::new(format!("{node}: {}", problem.cause), &problem.fix);
            match output {
                Ok(sample) => {
                    merged.notices.extend(sample.notices.iter().map(on_node));
                    merged.merge(node, sample);
                }
                Err(problem) => {
                    merged.notices.push(on_node(&problem));
                    have_all_answered = false;
                }
            }
        }
        self.view.sort(&mut merged);
        (merged, have_all_answered)
    }
}
