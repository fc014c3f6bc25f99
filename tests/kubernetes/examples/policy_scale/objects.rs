//! The cluster's objects. No kubelet has these Nodes, so the Pods cost no containers.

use std::net::Ipv4Addr;

use eniac_e2e::policy::{app, port};
use eniac_kubernetes::{Api, PORT, Pod};
use serde_json::{Value, json};

pub const NODES: usize = 500;
/// The Node of the agent under test.
pub const NODE: &str = "big0";
pub const NAMESPACES: usize = 100;
/// The number of apps in each namespace. Each app has one policy.
const APPS: usize = 50;
const TEAMS: usize = 10;

pub fn node(number: usize) -> Value {
    json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": format!("big{number}") } })
}

/// The local pods are in the first namespace.
fn namespace(number: usize) -> String {
    match number % NAMESPACES {
        0 => "default".into(),
        number => format!("tenant{number}"),
    }
}

pub fn create_namespace(api: &Api, number: usize) {
    let metadata =
        json!({ "name": namespace(number), "labels": { "team": format!("team{}", number % TEAMS) } });
    let object = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": metadata });
    if number == 0 {
        api.patch("/api/v1/namespaces/default", &object)
    } else {
        api.create("/api/v1/namespaces", &object)
    }
}

pub fn address(number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 1).to_bits() + number as u32)
}

/// A pod with the labels and ports of a typical Deployment's.
fn pod(name: &str, node: &str, app_number: usize) -> Value {
    let mut pod = Pod::manifest(name, node);
    pod["metadata"]["labels"] = json!({
        "app": format!("app{}", app_number % APPS), "app.kubernetes.io/instance": name,
        "app.kubernetes.io/managed-by": "Helm", "app.kubernetes.io/version": "1.2.3", "pod-template-hash": "5d8f7c9b6d",
    });
    pod["spec"]["containers"][0]["ports"] =
        json!([{ "name": "http", "containerPort": 8080 }, { "name": "metrics", "containerPort": 9090 }]);
    pod["spec"]["nodeName"] = node.into();
    pod["spec"]["tolerations"] = json!([{ "operator": "Exists" }]);
    pod
}

pub fn local_pod(name: &str, number: usize) -> Value {
    pod(name, NODE, number)
}

fn remote_path(number: usize) -> String {
    format!("/api/v1/namespaces/{}/pods/remote{number}", namespace(number))
}

pub fn create_remote_pod(api: &Api, number: usize, address: Ipv4Addr) {
    let node = format!("big{}", 1 + number % (NODES - 1));
    let pods = format!("/api/v1/namespaces/{}/pods", namespace(number));
    api.create(&pods, &pod(&format!("remote{number}"), &node, number / NAMESPACES));
    let status = json!({ "phase": "Running", "podIP": address, "podIPs": [{ "ip": address }] });
    api.patch(&format!("{}/status", remote_path(number)), &json!({ "status": status }));
}

/// Sets the label that lets a remote pod reach [`PORT`].
pub fn set_access(api: &Api, number: usize, is_allowed: bool) {
    api.patch(
        &remote_path(number),
        &json!({ "metadata": { "labels": { "access": is_allowed.to_string() } } }),
    );
}

/// Between them, the policies of one namespace select every pod of the cluster as a peer.
pub fn create_policy(api: &Api, number: usize) {
    let app_number = number / NAMESPACES;
    let named = |offset: usize| app(&format!("app{}", (app_number + offset) % APPS));
    let team = json!({ "matchLabels": { "team": format!("team{}", app_number % TEAMS) } });
    let with_access =
        json!({ "namespaceSelector": {}, "podSelector": { "matchLabels": { "access": "true" } } });
    let spec = json!({
        "podSelector": named(0),
        "ingress": [
            { "from": [{ "podSelector": named(1) }, { "namespaceSelector": team }], "ports": [{ "port": "http" }] },
            { "from": [with_access], "ports": port(PORT) },
        ],
        "egress": [
            { "to": [{ "namespaceSelector": {}, "podSelector": named(2) }], "ports": [{ "port": "metrics" }] },
            { "to": [{ "ipBlock": { "cidr": "0.0.0.0/0", "except": ["100.64.0.0/10"] } }], "ports": port(443) },
        ],
    });
    let path = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", namespace(number));
    api.create(&path, &json!({ "metadata": { "name": format!("app{app_number}") }, "spec": spec }));
}
