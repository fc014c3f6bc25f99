//! Finds the agents' pods, and runs `eniac` in them as `kubectl exec` would.

use std::collections::BTreeMap;
use std::time::Duration;

use eniac_model::Problem;
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod as PodResource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::Api;
use kube::api::{AttachParams, AttachedProcess, ListParams};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::cluster::{Cluster, Pod, causes};

const SELECTOR: &str = "app.kubernetes.io/name=eniac";
const FORBIDDEN: u16 = 403;
const CONTAINER: &str = "eniac";
/// How many nodes are asked at once. A node that hangs takes one of these places until its timeout.
pub const MAX_CONCURRENT: usize = 200;
/// How long a node has to answer, beyond the time that the command itself needs.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The status of a node with 8,000 pods has a few megabytes.
const MAX_OUTPUT_BYTES: u64 = 64 << 20;
const BUFFER_BYTES: usize = 16 << 10;

/// The agents' pods, by node.
pub struct Agents<'a> {
    cluster: &'a Cluster,
    pods: BTreeMap<String, Pod>,
}

/// What a command printed, and its exit code.
pub struct Output {
    pub code: u8,
    pub stdout: String,
    pub stderr: String,
}

impl<'a> Agents<'a> {
    /// Finds the agent of one node, or with `None` of all nodes.
    pub async fn find(cluster: &'a Cluster, node: Option<&str>) -> Result<Self, Problem> {
        let namespace = &cluster.options.agent_namespace;
        let on_node = node.map(|node| format!("spec.nodeName={node}"));
        let mut found = cluster
            .pods(
                Some(namespace),
                &ListParams { field_selector: on_node, ..ListParams::default().labels(SELECTOR) },
            )
            .await?;
        if found.is_empty() && node.is_none() {
            return Err(Problem::new(
                format!("no pod in the namespace {namespace} has the label {SELECTOR}"),
                "Give the namespace of eniac's DaemonSet with --agent-namespace.",
            ));
        }
        // During a rollout a node can have two pods. The one that is not being deleted comes last, and is kept.
        found.sort_by_key(|pod| pod.metadata.deletion_timestamp.is_none());
        Ok(Self {
            cluster,
            pods: found.into_iter().filter_map(|pod| Some((pod.spec.node_name.clone()?, pod))).collect(),
        })
    }

    pub fn nodes(&self) -> impl Iterator<Item = &String> {
        self.pods.keys()
    }

    pub fn is_on(&self, node: &str) -> bool {
        self.pods.contains_key(node)
    }

    /// Runs each node's command, and returns the results in the same order. `work` is how long the command may take.
    /// Each output is passed to `read` as it arrives, so that it is parsed while other nodes are still being waited for.
    pub async fn run_all<T>(
        &self,
        commands: Vec<(&str, Vec<String>)>,
        work: Duration,
        read: impl Fn(Output) -> Result<T, Problem>,
    ) -> Vec<Result<T, Problem>> {
        let runs = commands.into_iter().enumerate().map(async |(number, (node, arguments))| {
            (number, self.run(node, arguments, work).await.and_then(&read))
        });
        // An ordered buffer would stop starting commands while its oldest one hangs.
        let outputs: BTreeMap<_, _> = stream::iter(runs).buffer_unordered(MAX_CONCURRENT).collect().await;
        outputs.into_values().collect()
    }

    async fn run(&self, node: &str, arguments: Vec<String>, work: Duration) -> Result<Output, Problem> {
        self.within_timeout(node, work, async { finish(self.start(node, arguments, false).await?).await })
            .await
    }

    pub async fn within_timeout<T>(
        &self,
        node: &str,
        work: Duration,
        answer: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let timeout = self.cluster.options.request_timeout.unwrap_or(TIMEOUT).saturating_add(work);
        tokio::time::timeout(timeout, answer).await.map_err(|_| {
            Problem::new(
                format!("the node did not answer within {timeout:?}"),
                format!("See `kubectl describe node {node}`, or raise --request-timeout."),
            )
        })?
    }

    /// Starts `eniac` with these arguments. With `has_stdin`, its standard input stays open while the connection does.
    pub async fn start(
        &self,
        node: &str,
        arguments: Vec<String>,
        has_stdin: bool,
    ) -> Result<AttachedProcess, Problem> {
        let namespace = &self.cluster.options.agent_namespace;
        let pod = self.pods.get(node).ok_or_else(|| {
            Problem::new(
                "the node has no pod of eniac's",
                "Check the node's name, and the DaemonSet's selector and affinity.",
            )
        })?;
        let name = &pod.metadata.name;
        let describe = format!("See `kubectl describe pod -n {namespace} {name}`.");
        let container = pod.status.container_statuses.iter().find(|container| container.name == CONTAINER);
        if let Some(reason) = container.and_then(|container| container.state["waiting"]["reason"].as_str()) {
            return Err(Problem::new(format!("the agent's container is not running: {reason}"), describe));
        }
        let params =
            AttachParams::default().container(CONTAINER).stdin(has_stdin).max_stdout_buf_size(BUFFER_BYTES);
        let command = ["eniac".to_owned()].into_iter().chain(arguments).collect::<Vec<_>>();
        let api = Api::<PodResource>::namespaced(self.cluster.client.clone(), namespace);
        api.exec(name, command, &params).await.map_err(|error| match error {
            kube::Error::Api(status) if status.code == FORBIDDEN => Problem::new(
                format!("the API server does not let you exec in {namespace}/{name}"),
                format!("Ask for `get` and `create` on pods/exec in {namespace}."),
            ),
            error => {
                Problem::new(format!("could not exec in {namespace}/{name}: {}", causes(&error)), describe)
            }
        })
    }
}

/// Reads whatever output has not been taken from the process, and waits for it to exit.
pub async fn finish(mut process: AttachedProcess) -> Result<Output, Problem> {
    let (stdout, stderr) = tokio::join!(read(process.stdout()), read(process.stderr()));
    let status = match process.take_status() {
        Some(status) => status.await,
        None => None,
    };
    let failed =
        |cause: String| Problem::new(cause, "Try again, and see the state of the node and of eniac's pod.");
    let status = status.ok_or_else(|| failed("the connection to the node ended early".into()))?;
    let code = exit_code(&status).ok_or_else(|| failed(status.message.unwrap_or_default()))?;
    Ok(Output { code, stdout, stderr })
}

pub async fn read(stream: Option<impl AsyncRead + Unpin>) -> String {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        // After an error, the missing exit status shows that the output is incomplete.
        let _ = stream.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes).await;
    }
    String::from_utf8_lossy(&bytes).into()
}

/// Returns `None` if the command could not be run at all.
fn exit_code(status: &Status) -> Option<u8> {
    if status.status.as_deref() == Some("Success") {
        return Some(0);
    }
    let mut causes = status.details.as_ref()?.causes.iter().flatten();
    causes.find(|cause| cause.reason.as_deref() == Some("ExitCode"))?.message.as_ref()?.parse().ok()
}

impl Output {
    /// Parses what a command with `--json` has printed. A command that printed nothing has failed.
    pub fn json<T: DeserializeOwned>(self) -> Result<T, Problem> {
        serde_json::from_str(&self.text()?).map_err(|error| {
            Problem::new(
                format!("the node's answer cannot be read: {error}"),
                "Use the plugin of the agent's release.",
            )
        })
    }

    pub fn text(self) -> Result<String, Problem> {
        if self.stdout.is_empty() { Err(problem_in(&self.stderr, self.code)) } else { Ok(self.stdout) }
    }
}

/// Recovers the problem that a failed command has printed. An error without a fix is from the parser of an older
/// release, which lacks the command or an option.
pub fn problem_in(stderr: &str, code: u8) -> Problem {
    let after = |label| stderr.lines().find_map(|line| line.strip_prefix(label));
    match (after("error: "), after("  fix: ")) {
        (Some(cause), Some(fix)) => Problem::new(cause, fix),
        (Some(cause), None) => Problem::new(cause, "Check the arguments, or upgrade the node's agent."),
        _ => Problem::new(
            format!("eniac exited with {code} on the node"),
            "See whether the agent's pod has restarted.",
        ),
    }
}
