//! `kubectl eniac`, which runs eniac's commands in the agents' pods through the API server, and combines their output.
#![forbid(unsafe_code)]

mod agents;
mod cluster;
mod doctor;
mod explain;
mod flows;
mod follow;
mod options;
mod relay;
mod scope;
mod status;
mod top;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use eniac_model::Problem;
use eniac_output::text;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::cluster::Cluster;
use crate::options::Options;

const EXAMPLES: &str = "\
Examples:
  kubectl eniac status
  kubectl eniac top -A --destination outside --sort total
  kubectl eniac flows --follow -n shop -l app=web --verdict denied
  kubectl eniac explain pod/web-0 svc/api:80
  kubectl eniac doctor node/ip-10-0-1-5.ec2.internal

It needs permission to list pods, and to exec in eniac's pods. It exits with 2 if it cannot run.";

/// Inspect eniac on a pod's node, on some nodes, or in the whole cluster.
#[derive(Parser)]
#[command(version, name = "kubectl-eniac", bin_name = "kubectl eniac", after_help = EXAMPLES)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// List the nodes, unhealthy ones first, or show one node in full. It exits with 1 if any is unhealthy.
    Status(status::Flags),
    /// Show which pods, cards and flows carry the most traffic. It exits with 1 if a node does not answer.
    Top(top::Flags),
    /// List translated and cached flows, or print each connection as it opens and ends.
    Flows(flows::Flags),
    /// Show the path of a pod's connection, or why it would fail. It exits as `eniac explain` does.
    Explain(explain::Flags),
    /// Check the nodes, and say how to fix what is wrong. It exits with 1 on errors, and 3 on warnings alone.
    Doctor(doctor::Flags),
}

fn main() -> ExitCode {
    let CommandLine { command, options } =
        CommandLine::try_parse().unwrap_or_else(|error| text::exit_with(&error));
    // Following a whole cluster takes a connection for each node.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard_limit)| setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime
        .map_err(|error| Problem::new(format!("could not start: {error}"), "Raise the limit on open files."));
    runtime.and_then(|runtime| runtime.block_on(run(command, options))).unwrap_or_else(|problem| {
        text::print_error(&problem);
        ExitCode::from(2)
    })
}

async fn run(command: Command, options: Options) -> Result<ExitCode, Problem> {
    let cluster = Cluster::connect(options).await?;
    match command {
        Command::Status(flags) => flags.run(&cluster).await,
        Command::Top(flags) => flags.run(&cluster).await,
        Command::Flows(flags) => flags.run(&cluster).await,
        Command::Explain(flags) => flags.run(&cluster).await,
        Command::Doctor(flags) => flags.run(&cluster).await,
    }
}
