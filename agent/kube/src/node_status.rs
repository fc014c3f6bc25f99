//! Reconciles the Node's taint, condition and annotation with the status that the core has decided.
//!
//! Every write follows from a difference between the Node and that status, so a restart neither repeats nor loses a
//! write.

use std::time::Duration;

use eniac_model::Problem;
use eniac_model::cluster::{Availability, CAPACITY_ANNOTATION, NodeStatus};
use http::StatusCode;
use kube::api::{ListParams, Patch};
use serde_json::{Value, json};
use tokio::sync::watch::Receiver;

use crate::api::{Api, Failure, escape, patch_params};
use crate::backoff::{backoff, wait};
use crate::node_view::{CONDITION, NodeView};
use crate::slim::{Nodes, Slim};
use crate::watch::Watches;

const TAINT: &str = "eniac.io/no-addresses";
const MAX_MESSAGE_BYTES: usize = 4096;
/// The delay between rounds of writes, in case another program keeps undoing them.
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(2);

/// The text of eniac's Node condition and of the matching Kubernetes Event. `status` is the condition's status,
/// `severity` is the Event's type, and the two share `reason` and `message`.
struct ConditionText {
    status: &'static str,
    severity: &'static str,
    reason: &'static str,
    message: String,
}

impl ConditionText {
    fn of(availability: &Availability) -> Self {
        let (status, severity, reason, mut message) = match availability {
            Availability::Available => {
                ("False", "Normal", "PodAddressesAvailable", "eniac has addresses for new pods".into())
            }
            Availability::Stopped => {
                ("Unknown", "Normal", "AgentStopped", "eniac's agent has stopped".into())
            }
            Availability::Unavailable(problem) => (
                "True",
                "Warning",
                "NoPodAddresses",
                format!("This node cannot address another pod: {problem}"),
            ),
        };
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { status, severity, reason, message }
    }
}

pub struct NodeStatusPublisher {
    api: Api,
    node_name: String,
    /// Whether the Node is to be tainted while it has no address for a new pod.
    taints: bool,
    /// An Event that is still to be created.
    unsent_event: Option<Value>,
}

impl NodeStatusPublisher {
    pub fn new(api: Api, node_name: String, taints: bool) -> Self {
        Self { api, node_name, taints, unsent_event: None }
    }

    /// Runs until `statuses` closes. After each attempt, `report` receives whether the Node is up to date.
    pub fn run<F: Fn(Result<(), Problem>)>(
        mut self,
        mut statuses: Receiver<NodeStatus>,
        watches: &Watches,
        report: F,
    ) -> impl Future<Output = ()> + use<F> {
        let mut nodes = watches.node.clone();
        async move {
            let mut delays = backoff();
            while statuses.has_changed().is_ok() {
                let status = statuses.borrow_and_update().clone();
                let node = nodes.borrow_and_update().clone();
                let has_work =
                    self.unsent_event.is_some() || node.is_some_and(|node| self.differs(&status, &node));
                if has_work && let Err(failure) = self.write(&status).await {
                    // A conflict means only that another writer was quicker.
                    if failure.code != Some(StatusCode::CONFLICT) {
                        report(Err(failure.with_context("the Node cannot be kept up to date")));
                    }
                    wait(&mut delays).await;
                    continue;
                }
                report(Ok(()));
                delays = backoff();
                if has_work {
                    tokio::time::sleep(MIN_WRITE_INTERVAL).await;
                }
                tokio::select! {
                    Ok(()) = statuses.changed() => {}
                    Ok(()) = nodes.changed() => {}
                    else => return,
                }
            }
        }
    }

    fn differs(&self, status: &NodeStatus, node: &NodeView) -> bool {
        self.node_patch(status, node).is_some() || status_patch(status, node, "").is_some()
    }

    /// Attempts each write even if another has failed, because each write needs a different permission.
    pub(crate) async fn write(&mut self, status: &NodeStatus) -> Result<(), Failure> {
        let nodes = kube::Api::<Slim<Nodes>>::all;
        let name = escape(&self.node_name);
        let params = patch_params();
        // The watch may not show the previous writes yet. A list of one Node needs no permission to `get`.
        let this_node = ListParams::default().fields(&format!("metadata.name={}", self.node_name));
        let list = self.api.call(async |client| nodes(client).list(&this_node).await).await?;
        let Some(node) = list.items.into_iter().find_map(|node| node.node_view) else { return Ok(()) };

        let mut outcome = Ok(());
        if let Some(patch) = self.node_patch(status, &node).map(Patch::Merge) {
            outcome = self
                .api
                .call(async |client| nodes(client).patch(&name, &params, &patch).await)
                .await
                .map(drop);
        }
        let now = format!("{:.0}", jiff::Timestamp::now());
        // A strategic merge changes eniac's condition and leaves the others alone.
        if let Some(patch) = status_patch(status, &node, &now).map(Patch::Strategic) {
            let patched =
                self.api.call(async |client| nodes(client).patch_status(&name, &params, &patch).await).await;
            if patched.is_ok() {
                self.unsent_event = self.event(status, &node, &now);
            }
            outcome = outcome.and(patched.map(drop));
        }
        outcome.and(self.create_event().await)
    }

    async fn create_event(&mut self) -> Result<(), Failure> {
        let Some(event) = &self.unsent_event else { return Ok(()) };
        self.api.create_event("default", event).await?;
        self.unsent_event = None;
        Ok(())
    }

    /// Returns the patch for the taint and the capacity annotation, or `None` if both are up to date.
    fn node_patch(&self, status: &NodeStatus, node: &NodeView) -> Option<Value> {
        let mut patch = Value::Null;
        let is_ours = |taint: &Value| taint["key"] == TAINT && taint["effect"] == "NoSchedule";
        let is_tainted = node.taints.iter().any(is_ours);
        let lacks_addresses = status
            .availability
            .as_ref()
            .map_or(is_tainted, |availability| matches!(availability, Availability::Unavailable(_)));
        if (self.taints && node.may_be_tainted && lacks_addresses) != is_tainted {
            let mut taints: Vec<_> = node.taints.iter().filter(|taint| !is_ours(taint)).cloned().collect();
            if !is_tainted {
                taints.push(json!({ "key": TAINT, "effect": "NoSchedule" }));
            }
            // The list of taints can only be replaced whole, so the patch includes `resourceVersion`, which makes the
            // write fail if the list has changed.
            patch = json!({
                "metadata": { "resourceVersion": node.version },
                "spec": { "taints": taints },
            });
        }
        if let Some(capacity) = status.capacity.map(|capacity| capacity.to_string())
            && node.capacity != capacity
        {
            patch["metadata"]["annotations"][CAPACITY_ANNOTATION] = capacity.into();
        }
        if patch.is_null() { None } else { Some(patch) }
    }

    /// Returns the Event for a change of the condition. A node that never lacked addresses gets no Event.
    fn event(&self, status: &NodeStatus, node: &NodeView, now: &str) -> Option<Value> {
        let availability = status.availability.as_ref()?;
        let needs_event = match availability {
            Availability::Available => node.condition["status"] == "True",
            Availability::Unavailable(_) => true,
            Availability::Stopped => false,
        };
        if !needs_event {
            return None;
        }
        let ConditionText { severity, reason, message, .. } = ConditionText::of(availability);
        let name = &self.node_name;
        Some(json!({
            "metadata": { "name": format!("eniac.{:016x}", fastrand::u64(..)) },
            "involvedObject": { "apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid },
            "source": { "component": "eniac", "host": name },
            "type": severity,
            "reason": reason,
            "message": message,
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }))
    }
}

/// Returns the patch for eniac's condition, or `None` if the condition needs no change.
fn status_patch(status: &NodeStatus, node: &NodeView, now: &str) -> Option<Value> {
    let availability = status.availability.as_ref()?;
    let ConditionText { status, reason, message, .. } = ConditionText::of(availability);
    let old = &node.condition;
    let has_nothing_to_withdraw = *availability == Availability::Stopped && old["status"] != "True";
    if has_nothing_to_withdraw || (old["status"] == status && old["message"] == message) {
        return None;
    }
    let since = old["lastTransitionTime"].as_str().filter(|_| old["status"] == status).unwrap_or(now);
    Some(json!({ "status": { "conditions": [{
        "type": CONDITION,
        "status": status,
        "reason": reason,
        "message": message,
        "lastHeartbeatTime": now,
        "lastTransitionTime": since,
    }] } }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node_view::{KARPENTER_INITIALIZED, KARPENTER_POOL};

    fn publisher(taints: bool) -> NodeStatusPublisher {
        NodeStatusPublisher::new(Api::new(Default::default()), "node1".into(), taints)
    }

    fn node_with(taints: &[&str], condition: &Value) -> NodeView {
        let taints: Vec<_> = taints.iter().map(|key| json!({ "key": key, "effect": "NoSchedule" })).collect();
        NodeView::read(&json!({
            "metadata": { "resourceVersion": "7", "annotations": { CAPACITY_ANNOTATION: "98" } },
            "spec": { "taints": taints },
            "status": { "conditions": [{ "type": "Ready", "status": "True" }, condition] },
        }))
    }

    fn unavailable() -> NodeStatus {
        NodeStatus {
            availability: Some(Availability::Unavailable(Problem::new("full", "Free some."))),
            capacity: Some(98),
        }
    }

    fn available() -> NodeStatus {
        NodeStatus { availability: Some(Availability::Available), capacity: Some(98) }
    }

    #[test]
    fn adding_and_removing_the_taint_keeps_other_taints() {
        let clear = node_with(&["gpu"], &Value::Null);
        let tainted = node_with(&["gpu", TAINT], &Value::Null);
        let to = |node: &NodeView| {
            Some(json!({ "metadata": { "resourceVersion": "7" }, "spec": { "taints": node.taints } }))
        };
        assert_eq!(publisher(true).node_patch(&unavailable(), &clear), to(&tainted));
        assert_eq!(publisher(true).node_patch(&available(), &tainted), to(&clear));
        assert_eq!(publisher(false).node_patch(&unavailable(), &tainted), to(&clear));
        assert_eq!(publisher(false).node_patch(&unavailable(), &clear), None);
    }

    #[test]
    fn a_node_is_tainted_only_once_it_is_ready_and_karpenter_has_initialized_it() {
        let is_tainted = |ready: &str, labels: Value| {
            let conditions = json!([{ "type": "Ready", "status": ready }]);
            let node = json!({ "metadata": { "labels": labels }, "status": { "conditions": conditions } });
            !publisher(true).node_patch(&unavailable(), &NodeView::read(&node)).unwrap()["spec"].is_null()
        };
        assert!(!is_tainted("False", json!({})) && is_tainted("True", json!({})));
        assert!(!is_tainted("True", json!({ KARPENTER_POOL: "gpu" })));
        assert!(is_tainted("True", json!({ KARPENTER_POOL: "gpu", KARPENTER_INITIALIZED: "true" })));
    }

    #[test]
    fn a_restarted_agent_repeats_no_write() {
        let patch = status_patch(&unavailable(), &node_with(&[], &Value::Null), "then").unwrap();
        let node = node_with(&[TAINT], &patch["status"]["conditions"][0]);
        for status in [NodeStatus::default(), unavailable()] {
            assert_eq!(publisher(true).node_patch(&status, &node), None);
            assert_eq!(status_patch(&status, &node, "now"), None);
        }
    }

    #[test]
    fn a_shortage_and_its_end_create_events_but_a_healthy_start_does_not() {
        let fresh = node_with(&[], &Value::Null);
        let was_unavailable = node_with(&[], &json!({ "type": CONDITION, "status": "True" }));
        let warning = publisher(true).event(&unavailable(), &fresh, "now").unwrap();
        assert_eq!([&warning["type"], &warning["reason"]], ["Warning", "NoPodAddresses"]);
        assert!(warning["message"].as_str().unwrap().ends_with("full. Free some."));
        assert_eq!(publisher(true).event(&available(), &was_unavailable, "now").unwrap()["type"], "Normal");
        assert_eq!(publisher(true).event(&available(), &fresh, "now"), None);
    }
}
