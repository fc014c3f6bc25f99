//! `kubectl eniac doctor`: the findings of many nodes, each listed once with the nodes that have it.

use std::cmp::Reverse;
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use eniac_model::Problem;
use eniac_model::doctor::{Outcome, Report};
use eniac_model::text::json_name;
use eniac_output::text::{self, printable};
use eniac_output::{VERSION, doctor};
use serde::Serialize;

use crate::agents::Output;
use crate::cluster::Cluster;
use crate::scope::{DefaultScope, Targets};

/// `eniac doctor` loads the programs and makes a dozen EC2 calls, which EC2 throttles if many nodes make them at once.
const WORK: Duration = Duration::from_secs(100);
/// A finding names at most this many of its nodes.
const MAX_NAMED_NODES: usize = 5;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    targets: Targets,
}

#[derive(Serialize)]
struct Reports {
    version: u32,
    nodes: Vec<NodeReport>,
}

#[derive(Serialize)]
struct NodeReport {
    node: String,
    outcome: Outcome,
    /// Why the node did not answer.
    problem: Option<Problem>,
    report: Option<Report>,
}

impl Flags {
    pub async fn run(self, cluster: &Cluster) -> Result<ExitCode, Problem> {
        let scope = self.targets.resolve(cluster, DefaultScope::Cluster).await?;
        let outputs =
            scope.agents.run_all(scope.commands(&["doctor", "--json"]), WORK, Output::json::<Report>).await;
        let describe = |(node, output): (&String, Result<Report, _>)| match output {
            Ok(report) => NodeReport {
                node: node.clone(),
                outcome: report.worst().unwrap_or(Outcome::Ok),
                problem: None,
                report: Some(report),
            },
            Err(problem) => NodeReport {
                node: node.clone(),
                outcome: Outcome::Error,
                problem: Some(problem),
                report: None,
            },
        };
        let mut nodes: Vec<_> = scope.nodes.keys().zip(outputs).map(describe).collect();
        nodes.sort_by_key(|node| Reverse(node.outcome));
        let code = match nodes.first().map(|node| node.outcome) {
            Some(Outcome::Error) => 1,
            Some(Outcome::Warning) => 3,
            _ => 0,
        };
        let render = |reports: &Reports| match &reports.nodes[..] {
            [NodeReport { node, report: Some(report), .. }] if scope.is_single => {
                format!("{}\n{}", printable(node), doctor::render(report))
            }
            nodes => overview(nodes),
        };
        text::print_report(&Reports { version: VERSION, nodes }, cluster.options.is_json(), render)?;
        Ok(ExitCode::from(code))
    }
}

impl NodeReport {
    /// Returns each problem with its severity and the name of its check.
    fn problems(&self) -> impl Iterator<Item = (Outcome, String, &Problem)> {
        let findings = self.report.iter().flat_map(|report| &report.findings);
        let findings = findings.map(|finding| (finding.severity, finding.check.name(), &finding.problem));
        self.problem.iter().map(|problem| (Outcome::Error, "no-answer".into(), problem)).chain(findings)
    }
}

fn overview(nodes: &[NodeReport]) -> String {
    let mut findings: Vec<(_, Vec<&str>)> = Vec::new();
    for (finding, node) in
        nodes.iter().flat_map(|node| node.problems().map(|finding| (finding, node.node.as_str())))
    {
        match findings.iter_mut().find(|(known, _)| *known == finding) {
            Some((_, nodes)) => nodes.push(node),
            None => findings.push((finding, vec![node])),
        }
    }
    let findings = findings.iter().map(|((severity, check, problem), nodes)| {
        let named = nodes.iter().take(MAX_NAMED_NODES).copied().collect::<Vec<_>>().join(", ");
        let others =
            nodes.len().checked_sub(MAX_NAMED_NODES + 1).map(|more| format!(" and {} more", more + 1));
        let label = format!("{} in {check} on {named}{}", json_name(severity), others.unwrap_or_default());
        text::remarks(&printable(&label), std::slice::from_ref(problem))
    });
    let row = |node: &NodeReport| {
        let mut checks: Vec<_> = node.problems().map(|(_, check, _)| check).collect();
        checks.dedup();
        vec![node.node.clone(), json_name(node.outcome), checks.join(", ")]
    };
    text::sections(
        [text::table("NODE OUTCOME FINDINGS", nodes.iter().map(row).collect())].into_iter().chain(findings),
    )
}
