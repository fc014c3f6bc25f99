//! The fields by which network policies select a pod or a node.

use std::net::IpAddr;

use eniac_model::cluster::Values;
use eniac_model::policy::{Identity, NamedPort};
use serde_json::Value;

use crate::policy::fields::{port, port_name, protocol};
use crate::scalars::items;

pub fn of_pod(pod: &Value, labels: &Values) -> Identity {
    let spec = &pod["spec"];
    let status = &pod["status"];
    // An init container that always restarts is a sidecar, and serves its ports for as long as the pod runs.
    let sidecars =
        items(&spec["initContainers"]).iter().filter(|container| container["restartPolicy"] == "Always");
    let ports =
        items(&spec["containers"]).iter().chain(sidecars).flat_map(|container| items(&container["ports"]));
    let named_port = |entry: &Value| {
        Some(NamedPort {
            name: port_name(&entry["name"])?,
            protocol: protocol(&entry["protocol"]).ok()?,
            number: port(&entry["containerPort"]).ok()?,
        })
    };
    // A pod that has ended still shows its addresses, which other pods may have by now.
    let phase = status["phase"].as_str().unwrap_or_default();
    let has_ended = ["Succeeded", "Failed"].iter().any(|ended| ended.eq_ignore_ascii_case(phase));
    let listed = items(&status["podIPs"]).iter().map(|entry| &entry["ip"]).chain([&status["podIP"]]);
    Identity {
        labels: labels.iter().collect(),
        ports: ports.filter_map(named_port).collect(),
        addresses: addresses(listed.filter(|_| !has_ended)),
        created: created(pod),
    }
}

pub fn of_node(node: &Value, labels: &Values) -> Identity {
    Identity {
        labels: labels.iter().collect(),
        ports: Box::default(),
        addresses: addresses(items(&node["status"]["addresses"]).iter().map(|entry| &entry["address"])),
        created: created(node),
    }
}

/// A value that is not an address, such as a node's host name, is left out.
fn addresses<'a>(values: impl Iterator<Item = &'a Value>) -> Box<[IpAddr]> {
    let mut addresses: Vec<IpAddr> = values.filter_map(|value| value.as_str()?.trim().parse().ok()).collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses.into()
}

fn created(object: &Value) -> i64 {
    let time = object["metadata"]["creationTimestamp"]
        .as_str()
        .and_then(|text| text.parse::<jiff::Timestamp>().ok());
    time.map_or(0, |time| time.as_second())
}
