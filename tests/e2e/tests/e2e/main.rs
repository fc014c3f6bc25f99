//! The shipped binaries in the simulator. `cache`, `cards`, `datapath` and `loading` are made to run on Linux 6.1.
#![expect(clippy::unwrap_used, reason = "tests and their helpers report failure by panicking")]

mod cache;
mod cards;
mod cni;
mod datapath;
mod handover;
mod instance_types;
mod layouts;
mod loading;
mod metrics;
mod mistakes;
mod pool;
mod restart;
mod scale;
mod tools;
