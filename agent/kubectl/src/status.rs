//! `kubectl eniac status`: one row for each node, with the unhealthy nodes first.

use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use eniac_model::Problem;
use eniac_model::status::Status;
use eniac_model::text::json_name;
use eniac_output::{VERSION, status, text};
use kube::api::ListParams;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agents::Output;
use crate::cluster::Cluster;
use crate::scope::{DefaultScope, Targets};

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    targets: Targets,
}

/// The states are ordered from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
enum State {
    NoAnswer,
    NotReady,
    /// The node is ready, and lists a problem.
    Degraded,
    /// The node has no pod of eniac's, and the command did not select it. That is normal for Fargate or Windows.
    NoAgent,
    Ready,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    nodes: Vec<NodeStatus>,
}

#[derive(Serialize)]
struct NodeStatus {
    node: String,
    state: State,
    /// Why the node did not answer, or else its first problem.
    problem: Option<Problem>,
    /// The output of `eniac status --json`, which may be from another release than the plugin's.
    status: Option<Value>,
}

impl Flags {
    pub async fn run(self, cluster: &Cluster) -> Result<ExitCode, Problem> {
        let scope = self.targets.resolve(cluster, DefaultScope::Cluster).await?;
        let is_cluster = self.targets.is_whole_cluster(cluster);
        let (outputs, all_nodes) = tokio::join!(
            scope.agents.run_all(scope.commands(&["status", "--json"]), Duration::ZERO, Output::json),
            async {
                // A user who may not list nodes still gets the nodes that have an agent.
                if is_cluster {
                    cluster.node_names(&ListParams::default()).await.unwrap_or_default()
                } else {
                    Vec::new()
                }
            }
        );
        let answers = scope.nodes.keys().zip(outputs);
        let mut nodes: Vec<_> = answers.map(|(node, output)| NodeStatus::new(node, output)).collect();
        let without_agent = all_nodes.into_iter().filter(|node| !scope.agents.is_on(node));
        nodes.extend(without_agent.map(|node| NodeStatus {
            node,
            state: State::NoAgent,
            problem: None,
            status: None,
        }));
        nodes.sort_by_key(|node| node.state);

        let is_healthy = nodes.iter().all(NodeStatus::is_healthy);
        let render = |report: &Report| {
            report
                .nodes
                .first()
                .filter(|_| scope.is_single)
                .and_then(in_full)
                .unwrap_or_else(|| overview(report))
        };
        text::print_report(&Report { version: VERSION, nodes }, cluster.options.is_json(), render)?;
        Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

impl NodeStatus {
    fn new(node: &str, answer: Result<Value, Problem>) -> Self {
        let (state, problem) = match &answer {
            Err(problem) => (State::NoAnswer, Some(problem.clone())),
            Ok(status) => match Problem::deserialize(&status["problems"][0]).ok() {
                problem if status["ready"] != true => (State::NotReady, problem),
                Some(problem) => (State::Degraded, Some(problem)),
                None => (State::Ready, None),
            },
        };
        Self { node: node.into(), state, problem, status: answer.ok() }
    }

    fn is_healthy(&self) -> bool {
        self.state >= State::NoAgent
    }
}

/// Returns `None` if the node did not answer.
fn in_full(node: &NodeStatus) -> Option<String> {
    let status = Status::deserialize(node.status.as_ref()?).ok()?;
    Some(format!("{}\n{}", text::printable(&node.node), status::render(&status)))
}

fn overview(Report { nodes, .. }: &Report) -> String {
    let row = |node: &NodeStatus| {
        let count = |key| {
            node.status
                .as_ref()
                .and_then(|status| status["addresses"][key].as_u64())
                .map_or("-".into(), |count| count.to_string())
        };
        let problem = node.problem.as_ref().map(|problem| problem.cause.clone()).unwrap_or_default();
        vec![node.node.clone(), json_name(node.state), count("assigned"), count("remaining"), problem]
    };
    let with_agent = nodes.iter().filter(|node| node.state != State::NoAgent).count();
    let ready = nodes.iter().filter(|node| node.state == State::Ready).count();
    let fix =
        nodes.first().and_then(|node| Some(format!("Fix for {}: {}", node.node, node.problem.as_ref()?.fix)));
    text::sections([
        text::table("NODE STATE PODS ROOM PROBLEM", nodes.iter().map(row).collect()),
        format!("{ready} of {with_agent} nodes are healthy.\n")
            + &fix.map(|fix| text::printable(&fix) + "\n").unwrap_or_default(),
    ])
}
