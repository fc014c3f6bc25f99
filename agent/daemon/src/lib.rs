//! The agent, as a library: the event loop, its background tasks, the checkpoint and the servers.
//!
//! It decides nothing. It passes events to [`eniac_core::Core`], and carries out the effects that come back.
#![forbid(unsafe_code)]

mod aws_node_servers;
pub mod checkpoint;
pub mod clock;
mod cloud;
mod cluster;
pub mod cluster_file;
#[cfg(test)]
mod cluster_tests;
mod devices;
pub mod doctor;
mod event_loop;
mod folder_watch;
mod inbox;
pub mod install;
pub mod instance_limits;
mod journal;
pub mod liveness;
pub mod log;
mod metrics_server;
mod pod_readings;
mod records;
mod registration;
mod socket;
mod startup;
mod startup_responder;
mod web;

pub use startup::run;
