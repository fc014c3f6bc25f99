//! Runs commands whose outputs are not merged, and prints each output under the name of its node.

use std::process::ExitCode;
use std::time::Duration;

use eniac_model::Problem;
use eniac_output::VERSION;
use eniac_output::text::{self, printable};
use serde::Serialize;
use serde_json::Value;

use crate::agents::{Agents, Output};
use crate::cluster::Cluster;

/// The exit code of a command that could not run.
const CANNOT_RUN: u8 = 2;

pub struct Run {
    pub node: String,
    /// The pod that the command is about, if it is about one.
    pub pod: Option<String>,
    pub arguments: Vec<String>,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    results: Vec<RunResult>,
}

#[derive(Serialize)]
struct RunResult {
    node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pod: Option<String>,
    exit_code: u8,
    /// Why the command has no output.
    problem: Option<Problem>,
    /// The command's JSON, or else its text.
    output: Option<Value>,
}

/// Prints the failed runs first. The exit code is 1 if any command's was, and otherwise the highest.
pub async fn run(
    cluster: &Cluster,
    agents: &Agents<'_>,
    runs: Vec<Run>,
    work: Duration,
) -> Result<ExitCode, Problem> {
    let is_json = cluster.options.is_json();
    // The arguments may end with `--` and names, so the option goes right after the command.
    let with_format = |arguments: &[String]| {
        let (command, rest) = arguments.split_at(1);
        [command, &Vec::from_iter(is_json.then(|| "--json".into())), rest].concat()
    };
    let read = |output: Output| {
        let code = output.code;
        if is_json { output.json() } else { output.text().map(Value::String) }.map(|value| (code, value))
    };
    let commands = runs.iter().map(|run| (run.node.as_str(), with_format(&run.arguments))).collect();
    let outputs = agents.run_all(commands, work, read).await;
    let describe = |(Run { node, pod, .. }, output): (Run, _)| match output {
        Ok((exit_code, output)) => RunResult { node, pod, exit_code, problem: None, output: Some(output) },
        Err(problem) => RunResult { node, pod, exit_code: CANNOT_RUN, problem: Some(problem), output: None },
    };
    let mut results: Vec<_> = runs.into_iter().zip(outputs).map(describe).collect();
    results.sort_by_key(|result| (result.exit_code == 0, result.exit_code));
    let code = results.first().map_or(0, |result| result.exit_code);
    text::print_report(&Report { version: VERSION, results }, is_json, |report| {
        text::sections(report.results.iter().map(render))
    })?;
    Ok(ExitCode::from(code))
}

fn render(RunResult { node, problem, output, .. }: &RunResult) -> String {
    let lines = output.as_ref().and_then(Value::as_str).unwrap_or_default().lines();
    let text: String = lines.map(|line| printable(line) + "\n").collect();
    format!("On {}:\n{text}{}", printable(node), text::remarks("Problem", problem.as_slice()))
}
