//! The shipped binaries in the simulator. `datapath` and `loading` also run on Linux 6.1.
#![expect(clippy::unwrap_used, reason = "tests and their helpers report failure by panicking")]

mod cni;
mod datapath;
mod layouts;
mod loading;
mod metrics;
mod mistakes;
mod pool;
mod restart;
mod scale;
