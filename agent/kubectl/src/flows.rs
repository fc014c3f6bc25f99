//! `kubectl eniac flows`: each node's flows, or the flow logs of many nodes as one stream.

use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, value_parser};
use eniac_model::Problem;
use eniac_output::flow_log::ConnectionFilter;

use crate::cluster::Cluster;
use crate::follow;
use crate::relay::{self, Run};
use crate::scope::{DefaultScope, Targets};

/// A node with a full table lists its flows in a few seconds.
const WORK: Duration = Duration::from_secs(10);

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
        let default = if self.follow { DefaultScope::NamespaceOnAllNodes } else { DefaultScope::Namespace };
        let scope = self.targets.resolve(cluster, default).await?;
        if let Some(problem) = scope.host_network_problems.first() {
            return Err(problem.clone());
        }
        if self.follow {
            return follow::run(cluster, &scope, &self.filter, self.seconds).await;
        }
        let commands = scope.commands_for_pods(&["flows".into()]);
        let runs =
            commands.into_iter().map(|(node, arguments)| Run { node: node.into(), pod: None, arguments });
        relay::run(cluster, &scope.agents, runs.collect(), WORK).await
    }
}
