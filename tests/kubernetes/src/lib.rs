//! The harness of the Kubernetes tests: a lab that runs a real Kubernetes and eniac's chart. Every function here panics
//! when it fails.
#![expect(clippy::unwrap_used, reason = "a test harness reports failure by panicking")]

mod api;
mod cluster;
pub mod gpu_node;
mod host_agent;
mod workloads;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use api::Api;
pub use cluster::{Cluster, NODES};
pub use host_agent::HostAgent;
pub use workloads::{PORT, Pod, Service};

/// A path in the checkout.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// The package that `cargo xtask dist` built, chosen by its extension: `tar.gz` or `oci.tar`.
pub fn package(ending: &str) -> PathBuf {
    let name = format!("dist/eniac-{}-linux-amd64.{ending}", env!("CARGO_PKG_VERSION"));
    let path = eniac_e2e::program("eniac").parent().unwrap().with_file_name(name);
    assert!(path.exists(), "{} is not made; run `cargo xtask test kubernetes`", path.display());
    path
}

/// Runs a command that must succeed.
#[track_caller]
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} ended with {}:\n{stdout}{stderr}", output.status);
    stdout.into_owned()
}

/// Polls `condition` until it is true. Only a failing test reaches the timeout, which allows for kubelet's back-offs.
/// The polls are 400 ms apart, because kubectl is too costly to run more often.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(400));
    }
}

/// Calls `round` again and again until `work` is done, and once more.
pub fn under_traffic(round: impl FnMut() + Send, work: impl FnOnce()) {
    eniac_e2e::repeat_during([round], Duration::from_millis(20), work);
}
