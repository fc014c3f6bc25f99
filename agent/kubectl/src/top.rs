//! `kubectl eniac top`: the samples of many nodes, merged into one.

use std::io::{IsTerminal, stdout};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use eniac_model::Problem;
use eniac_output::top::{self, Length, Sample, View};
use eniac_output::{VERSION, text};
use jiff::Timestamp;

use crate::agents::Output;
use crate::cluster::Cluster;
use crate::scope::{DefaultScope, Targets};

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
        if self.watch && !is_json && stdout().is_terminal() {
            top::watch(self.view.clone(), async || Ok(self.take_sample(cluster).await?.0)).await?;
            return Ok(ExitCode::SUCCESS);
        }
        let (sample, have_all_answered) = self.take_sample(cluster).await?;
        text::print_report(&sample, is_json, |sample| {
            top::render(sample, &self.view, text::terminal_width(), Length::Rows(self.limit))
        })?;
        Ok(if have_all_answered { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// Returns the merged sample, and whether every node has answered.
    async fn take_sample(&self, cluster: &Cluster) -> Result<(Sample, bool), Problem> {
        let scope = self.targets.resolve(cluster, DefaultScope::Namespace).await?;
        let arguments = [vec!["top".into(), "--json".into()], self.view.arguments()].concat();
        let work = Duration::from_secs(u64::from(self.view.interval) + 1);
        let outputs = scope.agents.run_all(scope.commands_for_pods(&arguments), work).await;

        let (pods, cards, flows, notices) = Default::default();
        let mut merged = Sample {
            version: VERSION,
            time: Timestamp::now(),
            interval_seconds: 0.0,
            pods,
            cards,
            flows,
            notices,
        };
        let mut have_all_answered = true;
        for (node, output) in scope.nodes.keys().zip(outputs) {
            let on_node =
                |problem: &Problem| Problem::new(format!("{node}: {}", problem.cause), &problem.fix);
            match output.and_then(Output::json::<Sample>) {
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
        Ok((merged, have_all_answered))
    }
}
