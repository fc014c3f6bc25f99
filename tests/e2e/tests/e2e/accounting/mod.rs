//! The counters of pods' traffic, `eniac top`, and the flow log.

mod counts;
mod flow_log;
mod terminal;
mod top;

use eniac_e2e::Lab;
use serde_json::Value;

/// Returns the output of `eniac top --json` with these arguments.
fn sample(lab: &Lab, arguments: &str) -> Value {
    serde_json::from_str(&lab.node().run(&format!("eniac top --json {arguments}"))).unwrap()
}

/// Returns the entry of a pod of the namespace `default`.
#[track_caller]
fn pod_in<'a>(sample: &'a Value, name: &str) -> &'a Value {
    let mut pods = sample["pods"].as_array().unwrap().iter();
    pods.find(|pod| pod["pod"] == format!("default/{name}"))
        .unwrap_or_else(|| panic!("no {name} in {sample}"))
}

/// Adds up a pod's counter `key` for one destination class.
fn count_for(pod: &Value, destination: &str, key: &str) -> u64 {
    let groups = pod["groups"].as_array().unwrap().iter();
    groups.filter(|group| group["destination"] == destination).map(|group| group[key].as_u64().unwrap()).sum()
}

#[track_caller]
fn assert_within_one_percent(what: &str, counted: u64, captured: u64) {
    assert!(
        counted.abs_diff(captured) * 100 <= captured,
        "{what}: counted {counted}, but captured {captured}"
    );
}
