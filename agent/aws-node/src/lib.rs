//! Compatibility with aws-node, the Amazon VPC CNI's agent.
//!
//! This crate takes a node over from aws-node, hands a node back, and serves the gRPC, introspection pages and metrics
//! that aws-node's tools expect.

pub mod checkpoints;
mod cleanup;
pub mod detect;
pub mod grpc;
pub mod hand_back;
pub mod introspection;
mod ip_rules;
mod lease_writer;
pub mod marks;
pub mod metrics;
pub mod names;
pub mod nftables;
mod policy_agent;
mod policy_filters;
mod restorer;
mod routing;
mod take_over;
mod vlans;
mod xtables;

#[expect(clippy::allow_attributes_without_reason, reason = "the code is generated")]
mod rpc {
    tonic::include_proto!("rpc");
}

pub use cleanup::remove_rules;
pub use lease_writer::LeaseWriter;
pub use policy_agent::PolicyAgent;
pub use policy_filters::remove_policy_filters;
pub use take_over::adopt_pods;
