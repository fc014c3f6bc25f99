//! Reports a policy that eniac cannot enforce as written, by an Event on that policy.

use std::hash::{DefaultHasher, Hash, Hasher};

use eniac_model::policy::Policy;
use serde_json::json;

use crate::api::Api;
use crate::backoff::backoff;

const REASON: &str = "NotEnforcedAsWritten";
const MAX_ATTEMPTS: usize = 8;

impl Api {
    /// Every node's agent gives the Event the same name, so a policy gets one Event and not one for each node.
    pub async fn report_policy(&self, policy: &Policy) {
        let Some(problem) = policy.problem() else { return };
        let (namespace, name) = policy
            .name
            .split_once('/')
            .map_or((None, &*policy.name), |(namespace, name)| (Some(namespace), name));
        let mut hasher = DefaultHasher::new();
        (&policy.uid, &problem.cause).hash(&mut hasher);
        let now = jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let event = json!({
            "metadata": { "name": format!("eniac.{:016x}", hasher.finish()) },
            "involvedObject": {
                "apiVersion": format!("{}/{}", policy.kind.group(), policy.kind.version()),
                "kind": policy.kind.name(),
                "namespace": namespace,
                "name": name,
                "uid": policy.uid,
            },
            "source": { "component": "eniac" },
            "type": "Warning",
            "reason": REASON,
            "message": problem.to_string(),
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        for delay in backoff().take(MAX_ATTEMPTS) {
            match self.create_event(namespace.unwrap_or("default"), &event).await {
                Ok(()) => return,
                Err(failure) => tracing::warn!(
                    "could not create the Event of {}: {}",
                    policy.title(),
                    failure.problem.cause
                ),
            }
            tokio::time::sleep(delay).await;
        }
    }
}
