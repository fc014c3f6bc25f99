//! Reconciles the Node's taint, conditions and annotation with the status that the core has decided.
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
use crate::conditions::{Condition, State};
use crate::events::new_event;
use crate::node_view::NodeView;
use crate::slim::{Nodes, Slim};
use crate::watch::Watches;

const TAINT: &str = "eniac.io/no-addresses";
/// The delay between rounds of writes, in case another program keeps undoing them.
const MIN_WRITE_INTERVAL: Duration = Duration::from_secs(2);

pub struct NodeStatusPublisher {
    api: Api,
    node_name: String,
    /// Whether the Node is to be tainted while it has no address for a new pod.
    taints: bool,
    /// The Events that are still to be created.
    unsent_events: Vec<Value>,
}

impl NodeStatusPublisher {
    pub fn new(api: Api, node_name: String, taints: bool) -> Self {
        Self { api, node_name, taints, unsent_events: Vec::new() }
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
                    !self.unsent_events.is_empty() || node.is_some_and(|node| self.differs(&status, &node));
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
        // A strategic merge changes eniac's conditions and leaves the others alone.
        if let Some(patch) = status_patch(status, &node, &now).map(Patch::Strategic) {
            let patched =
                self.api.call(async |client| nodes(client).patch_status(&name, &params, &patch).await).await;
            if patched.is_ok() {
                self.unsent_events = self.events(status, &node);
            }
            outcome = outcome.and(patched.map(drop));
        }
        outcome.and(self.create_events().await)
    }

    async fn create_events(&mut self) -> Result<(), Failure> {
        while let Some(event) = self.unsent_events.last() {
            self.api.create_event("default", event).await?;
            self.unsent_events.pop();
        }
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

    /// Returns the Events for the conditions that change. A node that was never unhealthy gets no Event.
    fn events(&self, status: &NodeStatus, node: &NodeView) -> Vec<Value> {
        let needs_event = |condition: &Condition| match condition.state {
            State::Healthy => node.conditions[condition.kind]["status"] == "True",
            State::Unhealthy => true,
            State::AgentStopped => false,
        };
        let event = |Condition { state, reason, message, .. }| {
            let object =
                json!({ "apiVersion": "v1", "kind": "Node", "name": self.node_name, "uid": node.uid });
            new_event(object, &self.node_name, state == State::Unhealthy, reason, &message)
        };
        changed_conditions(status, node).into_iter().filter(needs_event).map(event).collect()
    }
}

fn changed_conditions(status: &NodeStatus, node: &NodeView) -> Vec<Condition> {
    let mut conditions = Condition::all_of(status);
    conditions.retain(|condition| {
        let old = &node.conditions[condition.kind];
        match condition.state {
            // A stopping agent sets only a true condition to Unknown.
            State::AgentStopped => old["status"] == "True",
            _ => old["status"] != condition.status() || old["message"] != condition.message,
        }
    });
    conditions
}

/// Returns the patch for eniac's conditions, or `None` if none needs a change.
fn status_patch(status: &NodeStatus, node: &NodeView, now: &str) -> Option<Value> {
    let entry = |condition: &Condition| {
        let old = &node.conditions[condition.kind];
        let since = old["lastTransitionTime"].as_str().filter(|_| old["status"] == condition.status());
        json!({
            "type": condition.kind,
            "status": condition.status(),
            "reason": condition.reason,
            "message": condition.message,
            "lastHeartbeatTime": now,
            "lastTransitionTime": since.unwrap_or(now),
        })
    };
    let entries: Vec<_> = changed_conditions(status, node).iter().map(entry).collect();
    (!entries.is_empty()).then(|| json!({ "status": { "conditions": entries } }))
}

#[cfg(test)]
mod tests {
    use eniac_model::fault::{Fault, FaultCondition, Finding};

    use super::*;
    use crate::conditions::NO_ADDRESSES;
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
            ..available()
        }
    }

    fn available() -> NodeStatus {
        NodeStatus {
            availability: Some(Availability::Available),
            capacity: Some(98),
            ..NodeStatus::default()
        }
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
        let was_unavailable = node_with(&[], &json!({ "type": NO_ADDRESSES, "status": "True" }));
        let warning = publisher(true).events(&unavailable(), &fresh).remove(0);
        assert_eq!([&warning["type"], &warning["reason"]], ["Warning", "NoPodAddresses"]);
        assert!(warning["message"].as_str().unwrap().ends_with("full. Free some."));
        assert_eq!(publisher(true).events(&available(), &was_unavailable)[0]["type"], "Normal");
        assert!(publisher(true).events(&available(), &fresh).is_empty());
    }

    #[test]
    fn a_fault_sets_only_its_own_condition_and_no_taint_and_outlasts_the_agent() {
        let finding = Finding {
            fault: Fault::EfaPortDown,
            card: None,
            device: None,
            problem: Problem::new("down", "Fix it."),
        };
        let status = NodeStatus {
            faults: [(FaultCondition::EfaUnavailable, vec![finding])].into(),
            ..NodeStatus::default()
        };
        let healthy = node_with(&[], &Value::Null);
        assert_eq!(publisher(true).node_patch(&status, &healthy), None);
        let written = |status: &NodeStatus, node: &NodeView| {
            let conditions = status_patch(status, node, "now").unwrap()["status"]["conditions"].clone();
            assert_eq!(conditions.as_array().unwrap().len(), 1);
            conditions[0].clone()
        };
        let raised = written(&status, &healthy);
        assert_eq!(
            [&raised["type"], &raised["status"], &raised["reason"]],
            ["eniac.io/EFAUnavailable", "True", "EFAPortDown"]
        );
        let stopped = NodeStatus { availability: Some(Availability::Stopped), ..NodeStatus::default() };
        assert_eq!(status_patch(&stopped, &node_with(&[], &raised), "now"), None);
        let degraded = json!({ "type": "eniac.io/NetworkDegraded", "status": "True" });
        assert_eq!(written(&stopped, &node_with(&[], &degraded))["status"], "Unknown");
    }
}
