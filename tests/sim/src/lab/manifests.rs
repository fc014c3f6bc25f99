//! Writes the Kubernetes objects that a node's agent reads from files when the lab has no API server.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::Node;
use super::branches::{self, BranchRequest};
use super::sandbox::Sandbox;
use crate::cloud::{Cloud, Eni, Instance};
use crate::controller::POD_ENI;
use crate::os::{file_names_in, ignore_not_found, write_atomically};
use crate::scenario::{Pairs, REGION};

/// The Node's labels: those that kubelet and AWS's cloud provider would set, plus the scenario's labels.
pub fn labels(node: &Node) -> Pairs {
    let zone = node.config.scenario.subnet(&node.spec.subnet).map_or("", |subnet| &subnet.zone);
    let well_known = [
        ("kubernetes.io/hostname", node.name()),
        ("kubernetes.io/os", "linux"),
        ("node.kubernetes.io/instance-type", &node.spec.instance_type),
        ("topology.kubernetes.io/region", REGION),
        ("topology.kubernetes.io/zone", zone),
    ];
    let mut labels = Pairs::from(well_known.map(|(key, value)| (key.to_owned(), value.to_owned())));
    labels.extend(node.spec.labels.clone());
    labels
}

/// Writes the Node and every ENIConfig.
pub fn write_node_and_eniconfigs(node: &Node, cloud: &Cloud, instance: &Instance) -> Result<()> {
    let pods = json!({ "pods": node.spec.max_pods.to_string() });
    let addresses = cloud.primary_of(&instance.id).into_iter().flat_map(Eni::first_addresses);
    let addresses = addresses.map(|address| json!({ "type": "InternalIP", "address": address }));
    let object = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": { "name": node.name(), "labels": labels(node), "annotations": node.spec.annotations },
        "spec": { "providerID": format!("aws:///{}/{}", instance.zone, instance.id) },
        "status": {
            "capacity": pods,
            "allocatable": pods,
            "addresses": addresses.collect::<Value>(),
        },
    });
    write(node, "node", &object)?;

    for config in &node.config.scenario.eniconfigs {
        let mut object = json!({
            "apiVersion": "crd.k8s.amazonaws.com/v1alpha1",
            "kind": "ENIConfig",
            "metadata": { "name": config.name, "annotations": config.annotations },
            "spec": { "subnet": config.subnet },
        });
        if !config.security_groups.is_empty() {
            object["spec"]["securityGroups"] = json!(config.security_groups);
        }
        write(node, &format!("eniconfig-{}", config.name), &object)?;
    }
    Ok(())
}

/// Writes the Pod. Its phase is Pending until its sandbox has an address, as kubelet reports it.
pub fn write_pod(node: &Node, sandbox: &Sandbox) -> Result<()> {
    let ports = sandbox.ports.iter();
    let ports = ports.map(
        |port| json!({ "hostPort": port.host, "containerPort": port.pod, "protocol": port.protocol.to_uppercase() }),
    );
    let ips = sandbox.result.iter().filter_map(|result| result["ips"].as_array()).flatten();
    let ips: Vec<_> = ips
        .filter_map(|ip| ip["address"].as_str()?.split('/').next())
        .map(|ip| json!({ "ip": ip }))
        .collect();
    let status = match ips.first() {
        Some(first) => json!({ "phase": "Running", "podIP": first["ip"], "podIPs": ips }),
        None => json!({ "phase": "Pending" }),
    };
    let mut object = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": sandbox.pod,
            "namespace": sandbox.namespace(),
            "labels": sandbox.labels,
            "uid": sandbox.pod_uid(),
            "annotations": sandbox.annotations,
        },
        "spec": {
            "nodeName": node.name(),
            "containers": [{ "name": "main", "image": "pause", "ports": ports.collect::<Value>() }],
        },
        "status": status,
    });
    if let Some(branch_request) = BranchRequest::load(node, &sandbox.pod) {
        let one_branch = json!({ POD_ENI: "1" });
        object["spec"]["containers"][0]["resources"] =
            json!({ "limits": one_branch, "requests": one_branch });
        if let Some(annotation) = branch_request.annotation {
            object["metadata"]["annotations"][POD_ENI] = annotation.into();
        }
    }
    write(node, &format!("pod-{}", sandbox.pod), &object)
}

pub fn has_pod(node: &Node, pod: &str) -> bool {
    pod_file(node, pod).exists()
}

/// Removes the Pod's manifest, and deletes the pod's branch ENI if it has one.
pub fn remove_pod(node: &Node, pod: &str) -> Result<()> {
    ignore_not_found(fs::remove_file(pod_file(node, pod)))?;
    branches::release(node, pod)
}

pub fn remove_pods(node: &Node) -> Result<()> {
    let names = file_names_in(&node.manifests());
    let mut pods = names.iter().filter_map(|name| name.strip_prefix("pod-")?.strip_suffix(".yaml"));
    pods.try_for_each(|pod| remove_pod(node, pod))
}

fn pod_file(node: &Node, pod: &str) -> PathBuf {
    node.manifests().join(format!("pod-{pod}.yaml"))
}

fn write(node: &Node, stem: &str, object: &Value) -> Result<()> {
    write_atomically(&node.manifests().join(format!("{stem}.yaml")), &serde_saphyr::to_string(object)?)
}
