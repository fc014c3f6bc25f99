//! Updates the Node's status for an agent that is not serving, because it cannot start or is stopping.

use std::time::Duration;

use eniac_model::Problem;
use eniac_model::cluster::{Availability, NodeStatus};
use eniac_model::settings::{NodeSettings, ObjectSource};

use crate::api::{Api, node_name};
use crate::node_status::NodeStatusPublisher;

/// The timeout for one report. It is short because kubelet kills a pod that takes 10 s to stop, and because a new agent
/// cannot start until the old agent has exited.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A reporter does nothing without an API server, and does not retry its writes.
#[derive(Clone)]
pub struct Reporter {
    /// The API client and the Node's name.
    node: Option<(Api, String)>,
    /// Whether the Node may be tainted while it has no address for a new pod.
    taints: bool,
}

impl Reporter {
    pub fn new(settings: &NodeSettings, taints: bool) -> Self {
        let node = match &settings.object_source {
            ObjectSource::Api(access) => {
                node_name(settings).ok().map(|name| (Api::new(access.clone()), name))
            }
            ObjectSource::Folder(_) | ObjectSource::Nowhere => None,
        };
        Self { node, taints }
    }

    /// Reports a problem of an agent that keeps running, and so can remove the taint later.
    pub async fn report_waiting(self, problem: Problem) {
        self.write(Availability::Unavailable(problem), self.taints).await;
    }

    /// Reports why the agent exits. It sets no taint, because there may never be another agent to remove the taint.
    pub async fn report_exit(&self, problem: Problem) {
        self.write(Availability::Unavailable(problem), false).await;
    }

    /// Withdraws any reported problem. eniac may be being uninstalled, and aws-node would not remove the taint.
    pub async fn report_stop(&self) {
        self.write(Availability::Stopped, false).await;
    }

    async fn write(&self, availability: Availability, taints: bool) {
        let Some((api, name)) = self.node.clone() else { return };
        let mut publisher = NodeStatusPublisher::new(api, name, taints);
        let status = NodeStatus { availability: Some(availability), ..NodeStatus::default() };
        if let Ok(Err(failure)) = tokio::time::timeout(TIMEOUT, publisher.write(&status)).await {
            tracing::warn!("the Node cannot be updated: {}", failure.problem.cause);
        }
    }
}
