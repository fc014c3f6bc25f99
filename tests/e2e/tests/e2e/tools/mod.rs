//! What tools written for aws-node rely on, and the probes of the DaemonSet.

pub mod fake_policy_agent;
pub mod grpc;
mod health;
mod introspection;
mod policy;

use std::path::PathBuf;

use eniac_e2e::{Lab, Plan};

use crate::datapath::Testbed;

/// The plan for a test that speaks gRPC. tokio's first runtime opens a pipe for the whole process, and that must
/// happen before a lab gives the test a descriptor table of its own.
pub fn grpc_plan() -> Plan {
    drop(grpc::runtime());
    Testbed::plan()
}

/// The node's /var/run/aws-node, for as long as this agent runs.
fn run_folder(lab: &Lab) -> PathBuf {
    format!("/proc/{}/root/run/aws-node", lab.state()["agents"]["node1"].as_u64().unwrap()).into()
}
