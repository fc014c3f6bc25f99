//! The command line, and which function runs each command.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, Parser, ValueEnum};
use eniac_cni::client::Client;
use eniac_config::{Flags, Settings, command_line};
use eniac_daemon::{liveness, log};
use eniac_linux::files;
use eniac_model::Problem;
use eniac_model::protocol::{Request, Response};
use eniac_output::{status, text};

use crate::uninstall::{self, Uninstall};
use crate::{allocator, doctor, inspect, plan, verify};

/// An eBPF node agent that replaces the Amazon VPC CNI.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run the agent. It also reads aws-node's variables: see docs/settings.md.
    Run(Box<Flags>),
    /// Show this node's cards, slots, ENIs and pods, and anything that is wrong.
    #[command(
        after_help = "Examples:\n  eniac status\n  eniac status --json | jq .problems\n\nIt exits with 0 if the agent answers, and 1 if not."
    )]
    Status {
        /// Print JSON.
        #[arg(long)]
        json: bool,
    },
    /// Calculate how many pods a node holds, or whether a fleet fits its subnets. It needs no AWS access or privileges.
    Plan(Box<plan::Flags>),
    /// Check this node, with or without the agent, and say how to fix what is wrong. It changes nothing.
    Doctor(doctor::Flags),
    /// Show the ENI, card and source address that a pod's packet would use, and why.
    Explain(inspect::explain::Flags),
    /// Show which pods, cards and flows carry the most traffic.
    Top(inspect::top::Flags),
    /// List the NAT mappings and the flow cache's entries, or print each connection as it opens and ends.
    Flows(inspect::flows::Flags),
    /// Print the packets that eniac's eBPF programs drop, in real time.
    Monitor(inspect::monitor::Flags),
    /// Test undocumented EC2 behaviour on this node, using temporary ENIs. It asks first, and cleans up afterwards.
    Verify(verify::Flags),
    /// Exit 0 if the agent passes the check, else 1.
    Probe { check: Check },
    /// Remove eniac from this node, once the agent has stopped. It first lists the pods and connections that will
    /// break.
    Uninstall(Uninstall),
    /// Print a shell's completions.
    #[command(after_help = "Example:\n  eniac completions bash > /etc/bash_completion.d/eniac")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, ValueEnum)]
enum Check {
    /// The agent answers, even if it is still starting, and none of its tasks has died.
    Live,
    /// The agent has started and its datapath works. It may have no free address.
    Ready,
    /// eniac's programs and maps are gone from the node.
    Uninstalled,
}

pub fn run_command_line() -> ExitCode {
    files::set_umask();
    let (command, mistakes) =
        command_line::parse(std::env::args_os()).unwrap_or_else(|error| text::exit_with(&error));
    let outcome = match command {
        Command::Run(flags) => run(*flags, mistakes),
        Command::Status { json } => print_status(json).map_err(|problem| vec![problem]),
        Command::Plan(flags) => return flags.run(),
        Command::Doctor(flags) => {
            let object_sources = [("--manifests", &flags.manifests), ("--kubeconfig", &flags.kubeconfig)];
            let object_sources = object_sources
                .into_iter()
                .filter_map(|(flag, path)| Some([flag.into(), path.clone()?.into()]));
            let settings = agent_settings(object_sources.flatten());
            return exit_code(block_on(flags.run(settings)));
        }
        Command::Explain(flags) => return exit_code(block_on(flags.run())),
        Command::Top(flags) => return exit_code(block_on(flags.run())),
        Command::Flows(flags) => return exit_code(block_on(flags.run())),
        Command::Monitor(flags) => return exit_code(block_on(flags.run())),
        Command::Verify(flags) => {
            return exit_code(agent_settings([]).and_then(|settings| block_on(flags.run(&settings))));
        }
        Command::Completions { shell } => return print_completions(shell),
        Command::Uninstall(options) => {
            agent_settings([]).and_then(|settings| block_on(options.run(&settings)))
        }
        Command::Probe { check } => probe(check).map_err(|problem| vec![problem]),
    };
    let Err(problems) = outcome else { return ExitCode::SUCCESS };
    problems.iter().for_each(text::print_error);
    ExitCode::FAILURE
}

/// Prints any problems and exits with 2. It serves the commands for which exit code 1 is a result, not a failure to
/// run.
fn exit_code(outcome: Result<ExitCode, Vec<Problem>>) -> ExitCode {
    outcome.unwrap_or_else(|problems| {
        problems.iter().for_each(text::print_error);
        ExitCode::from(2)
    })
}

fn print_completions(shell: clap_complete::Shell) -> ExitCode {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "eniac", &mut script);
    text::print_data(&String::from_utf8_lossy(&script));
    ExitCode::SUCCESS
}

/// Reads the settings. Mistakes in aws-node's variables are appended to `mistakes`, which already holds the mistakes in
/// the environment variables that stand for eniac's flags.
fn read_settings(flags: Flags, mut mistakes: Vec<Problem>) -> (Settings, Vec<Problem>) {
    let environment = std::env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()));
    let (settings, further) = Settings::read_with_mistakes(flags, environment.collect());
    mistakes.extend(further);
    (settings, mistakes)
}

fn run(flags: Flags, mistakes: Vec<Problem>) -> Result<(), Vec<Problem>> {
    allocator::tune();
    let (settings, mistakes) = read_settings(flags, mistakes);
    log::start(settings.log_level);
    liveness::watch_for_panics();
    block_on(eniac_daemon::run(settings, mistakes))
}

/// Reads the settings as `eniac run` would, so that other commands use the same paths as the agent.
fn agent_settings(flags: impl IntoIterator<Item = OsString>) -> Result<Settings, Vec<Problem>> {
    let (command, mistakes) =
        command_line::parse(["eniac", "run"].map(OsString::from).into_iter().chain(flags))
            .unwrap_or_else(|error| text::exit_with(&error));
    let Command::Run(flags) = command else { return Err(mistakes) };
    let (settings, mistakes) = read_settings(*flags, mistakes);
    if mistakes.is_empty() { Ok(settings) } else { Err(mistakes) }
}

fn block_on<T>(work: impl Future<Output = Result<T, Problem>>) -> Result<T, Vec<Problem>> {
    // A GPU node has hundreds of cores, and the agent needs only two worker threads.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = runtime.map_err(|error| {
        vec![Problem::new(format!("could not start threads: {error}"), "Raise the limit on tasks.")]
    })?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome.map_err(|problem| vec![problem])
}

fn probe(check: Check) -> Result<(), Problem> {
    let request = match check {
        Check::Live => Request::Live,
        Check::Ready => Request::Serving,
        Check::Uninstalled => return uninstall::check_uninstalled(),
    };
    match Client::connect()?.ask(request, Duration::from_secs(5))? {
        Response::Refused(problem) => Err(problem),
        _ => Ok(()),
    }
}

fn print_status(as_json: bool) -> Result<(), Problem> {
    let answer = Client::connect()?.ask(Request::Status, Duration::from_secs(10))?;
    if as_json {
        text::print_data(&text::json(&answer.document::<serde_json::Value>()?)?);
    } else {
        text::print(&status::render(&answer.document()?));
    }
    Ok(())
}
