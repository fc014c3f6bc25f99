//! Telling AWS's resource controller that this node is to have branch pods.

use http::StatusCode;
use serde_json::{Value, json};
use tokio::sync::watch::Receiver;

use super::api::{Api, Failure, Patch, escape};
use super::backoff::Backoff;
use crate::events::{Concern, Event, Events};

const SECURITY_GROUPS: &str = "SecurityGroupsForPods";
const CUSTOM_NETWORKING: &str = "CustomNetworking";

/// Once it is made, the controller adopts the node's trunk, or attaches one if there is none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Invitation {
    /// That of the branches' subnet.
    pub eniconfig: Option<String>,
}

pub async fn run(api: Api, node_name: String, mut wanted: Receiver<Option<Invitation>>, events: Events) {
    let mut backoff = Backoff::default();
    loop {
        let invitation = wanted.borrow_and_update().clone();
        if let Some(invitation) = invitation {
            let outcome = invite(&api, &escape(&node_name), &invitation).await.map_err(
                |Failure { mut problem, .. }| {
                    problem.cause =
                        format!("the resource controller cannot be told of this node: {}", problem.cause);
                    problem
                },
            );
            let has_failed = outcome.is_err();
            events.send(Event::Noted(Concern::Controller, outcome));
            if has_failed {
                backoff.wait().await;
                continue;
            }
        }
        if wanted.changed().await.is_err() {
            return;
        }
    }
}

async fn invite(api: &Api, node: &str, invitation: &Invitation) -> Result<(), Failure> {
    let path = format!("/apis/vpcresources.k8s.aws/v1alpha1/cninodes/{node}");
    let object: Value = match api.get(&path).await {
        // The controller is older than CNINodes, or has yet to make this one. Either reads the labels.
        Err(Failure { code: Some(StatusCode::NOT_FOUND), .. }) => {
            let mut labels = json!({ "vpc.amazonaws.com/has-trunk-attached": "true" });
            if let Some(name) = &invitation.eniconfig {
                labels["vpc.amazonaws.com/eniConfig"] = name.as_str().into();
            }
            let patch = json!({ "metadata": { "labels": labels } });
            return api.patch(&format!("/api/v1/nodes/{node}"), Patch::Merge, &patch).await.map(drop);
        }
        found => found?,
    };
    let present = object["spec"]["features"].as_array().cloned().unwrap_or_default();
    let features = features(&present, invitation);
    if features == present {
        return Ok(());
    }
    // Both at once, or the controller could make its trunk before it knows the subnet. A merge replaces the list.
    let version = &object["metadata"]["resourceVersion"];
    let patch = json!({ "metadata": { "resourceVersion": version }, "spec": { "features": features } });
    api.patch(&path, Patch::Merge, &patch).await.map(drop)
}

fn features(present: &[Value], invitation: &Invitation) -> Vec<Value> {
    let is_others =
        |feature: &&Value| [SECURITY_GROUPS, CUSTOM_NETWORKING].iter().all(|name| feature["name"] != *name);
    let custom = invitation.eniconfig.iter().map(|name| json!({ "name": CUSTOM_NETWORKING, "value": name }));
    present
        .iter()
        .filter(is_others)
        .cloned()
        .chain(custom)
        .chain([json!({ "name": SECURITY_GROUPS })])
        .collect()
}
