//! Creates Events on this node and on its pods.

use std::time::Duration;

use eniac_model::cluster::PodEvent;
use http::StatusCode;
use kube::api::ListParams;
use serde_json::{Value, json};
use tokio::sync::mpsc::Receiver;

use crate::api::{Api, Failure, escape};
use crate::backoff::backoff;

/// A fault can affect hundreds of pods on many nodes at once.
const MIN_EVENT_INTERVAL: Duration = Duration::from_millis(40);
const MAX_ATTEMPTS: usize = 5;

/// Returns an Event that the agent on the node `host` reports now.
pub fn new_event(object: Value, host: &str, is_warning: bool, reason: &str, message: &str) -> Value {
    let now = format!("{:.0}", jiff::Timestamp::now());
    json!({
        "metadata": { "name": format!("eniac.{:016x}", fastrand::u64(..)) },
        "involvedObject": object,
        "source": { "component": "eniac", "host": host },
        "type": if is_warning { "Warning" } else { "Normal" },
        "reason": reason,
        "message": message,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    })
}

impl Api {
    /// Creates the Events in order, until `events` closes. An Event that cannot be created is logged and dropped.
    pub async fn create_pod_events(self, host: String, mut events: Receiver<PodEvent>) {
        while let Some(PodEvent { pod, uid, is_warning, reason, message }) = events.recv().await {
            let Some((namespace, name)) = pod.split_once('/') else { continue };
            let object = json!({ "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid });
            let mut event = new_event(object, &host, is_warning, reason, &message);
            for delay in backoff().take(MAX_ATTEMPTS) {
                let Err(failure) = self.create_pod_event(namespace, name, &mut event).await else { break };
                tracing::warn!(?pod, "could not create the Event {reason}: {}", failure.problem.cause);
                // The namespace is being deleted, or RBAC denies the request.
                if matches!(failure.code, Some(StatusCode::FORBIDDEN | StatusCode::NOT_FOUND)) {
                    break;
                }
                tokio::time::sleep(delay).await;
            }
            tokio::time::sleep(MIN_EVENT_INTERVAL).await;
        }
    }

    /// `kubectl describe` shows only the Events that have the pod's UID. The agent stores no pod with hostNetwork, so such a
    /// pod's UID is looked up.
    async fn create_pod_event(&self, namespace: &str, name: &str, event: &mut Value) -> Result<(), Failure> {
        if event["involvedObject"]["uid"].is_null() {
            let list = async |client: kube::Client| {
                let pods = kube::core::Request::new(format!("/api/v1/namespaces/{}/pods", escape(namespace)));
                let request =
                    pods.list_metadata(&ListParams::default().fields(&format!("metadata.name={name}")));
                client.request::<Value>(request.map_err(kube::Error::BuildRequest)?).await
            };
            event["involvedObject"]["uid"] = self.call(list).await?["items"][0]["metadata"]["uid"].clone();
        }
        self.create_event(namespace, event).await
    }
}
