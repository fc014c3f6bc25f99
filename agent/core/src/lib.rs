//! Decides each pod's life cycle, the node's health and the state that the kernel should be in.
//!
//! [`Core`] does no I/O and reads no clock. [`Core::step`] takes an [`Event`] and the time, and returns the
//! [`Effect`]s that the daemon is to carry out. Their results come back as further events.
//!
//! Start reading at `step.rs`, which lists the stages of a reconcile pass, and at `add.rs`, which follows one ADD.
#![forbid(unsafe_code)]

mod add;
mod allocations;
mod availability;
mod branches;
mod cleanup;
mod cluster;
mod del;
mod demands;
mod desired;
mod destination_classes;
mod devices;
mod effect;
mod endpoint;
mod event;
mod fault_reports;
mod fault_symptoms;
mod faults;
mod gpu_placement;
mod health;
mod host;
mod links;
mod namespaces;
mod node_status;
mod placement;
mod policy;
mod policy_report;
mod policy_sync;
mod pool;
mod pool_drift;
mod prefix_lists;
pub mod problems;
mod queries;
mod readiness;
mod repair;
mod repair_queue;
mod service_lookup;
mod services;
mod state;
mod status;
mod status_devices;
mod step;
mod teams;
#[cfg(test)]
mod tests;
mod topology;
mod veths;

pub use cluster::{ClusterStore, EffectiveSettings};
pub use effect::{Effect, Operation, PreviousPool, Registration};
pub use endpoint::{AddStep, Endpoint, EndpointState, Endpoints, PendingAdd};
pub use event::{Event, Outcome, RequestId};
pub use faults::is_error_counter;
pub use health::HealthCheck;
pub use state::{Core, Startup};
