//! The image, the chart and the IAM policy. Starting a cluster is costly, so each test that starts one checks many
//! things.
#![expect(clippy::unwrap_used, reason = "tests and their helpers report failure by panicking")]

mod api_server;
mod branches;
mod capacity;
mod chart;
mod direct_path;
mod explain;
mod gpus;
mod iam;
mod packages;
mod paths;
mod plugin;
mod policy;
mod teams;
mod unit;
mod upgrade;
