//! When an ADD waits for network policy.

use std::sync::Arc;
use std::time::Duration;

use eniac_model::cluster::{Object, Pod};
use eniac_model::policy::Identity;
use eniac_model::protocol::{Request, Response};
use eniac_model::{PoolConfig, Problem};

use super::model::{Node, sandbox};
use crate::policy::tests::allowing;

/// A node whose cluster has a policy for the app `web`.
fn node_with_policy() -> Node {
    let mut node = Node::new(PoolConfig::default());
    node.apply(Object::Policy(Arc::new(allowing("web", None, [80]))));
    node.wait(1);
    node
}

fn web_pod(number: u8) -> Object {
    let identity = Identity { labels: [("app", "web")].into_iter().collect(), ..Identity::default() };
    Object::Pod(Pod { name: format!("default/pod{number}"), is_pending: true, identity, ..Pod::default() })
}

#[test]
fn an_add_waits_for_the_pods_labels_and_returns_with_its_policy_in_the_maps() {
    let mut node = node_with_policy();
    node.begin_add(&sandbox(1, 0));
    node.wait(5);
    assert_eq!(node.address_of(&sandbox(1, 0)), None);

    node.apply(web_pod(1));
    node.wait_for(Duration::from_millis(20));
    let address = node.address_of(&sandbox(1, 0)).expect("the ADD returns as soon as the Pod is known");
    assert_ne!(node.host.policy.pods[&address.into()].ingress.id, 0);
    node.del(&sandbox(1, 0));
    assert!(node.host.policy.pods.is_empty());
}

#[test]
fn an_add_fails_with_the_cause_if_its_pod_never_arrives() {
    let mut node = node_with_policy();
    let problem = node.add(&sandbox(1, 0)).unwrap_err();
    assert!(problem.cause.contains(r#"the Pod "default/pod1" has not been received"#), "{problem}");
}

#[test]
fn without_the_api_server_a_new_agent_keeps_the_rules_and_starts_no_pod() {
    let mut node = node_with_policy();
    node.apply(web_pod(1));
    node.add(&sandbox(1, 0)).unwrap();
    let before = node.host.policy.pods.clone();

    node.api_outage = Some(Problem::new("the API server is down", "Start it."));
    node.restart();
    let problem = node.add(&sandbox(2, 0)).unwrap_err();
    assert!(problem.cause.contains("the API server is down"), "{problem}");
    assert_eq!(node.host.policy.pods, before);
    assert!(matches!(node.ask(Request::Serving), Response::Refused(_)), "a rollout would go on");
}

#[test]
fn without_the_api_server_a_new_agent_starts_pods_if_the_cluster_had_no_policy() {
    let mut node = Node::new(PoolConfig::default());
    node.api_outage = Some(Problem::new("the API server is down", "Start it."));
    node.restart();
    node.add(&sandbox(1, 0)).unwrap();
}

#[test]
fn a_sandbox_keeps_its_labels_when_a_new_pod_takes_its_name() {
    let mut node = node_with_policy();
    node.apply(web_pod(1));
    node.add(&sandbox(1, 0)).unwrap();
    let identity = Identity { created: 1, ..Identity::default() };
    node.apply(Object::Pod(Pod {
        name: "default/pod1".into(),
        is_pending: true,
        identity,
        ..Pod::default()
    }));
    node.wait(1);
    assert_eq!(node.host.policy.pods.len(), 1);
    node.add(&sandbox(1, 1)).unwrap();
    assert!(node.host.policy.pods.is_empty());
}
