//! The harness of the end-to-end tests and the benchmarks. It runs the real binaries in a lab (a simulated VPC), and
//! opens sockets inside the lab.
//!
//! Every function here panics with the reason when it fails, including when the caller is not root. No test is
//! skipped.
#![expect(clippy::unwrap_used, reason = "a test harness reports failure by panicking")]

pub mod aws_node;
mod background;
pub mod bpf;
mod capture;
mod family;
mod host;
pub mod kube_proxy;
mod lab;
mod observe;
mod plan;
mod pod;
pub mod policy;
mod pool;
mod process;
pub mod real_aws_node;
pub mod runtime;
mod signals;
pub mod snat;
mod stepping;
pub mod stopwatch;
mod tap;
pub mod tcx;
pub mod teams;
mod terminal;
mod traffic;
pub mod wire;

use std::time::{Duration, Instant};

pub use background::{exchange_round, repeat_during, under_traffic};
pub use capture::{Capture, Captured};
pub use family::{Family, v4};
pub use host::Host;
pub use lab::Lab;
pub use observe::{Eni, address_in};
pub use plan::Plan;
pub use pod::{CniError, Pod};
pub use pool::Requests;
pub use process::program;
pub use signals::retry_on_eintr;
pub use stepping::TracedProcess;
pub use tap::Tap;
pub use terminal::Terminal;
pub use traffic::{Connection, UdpFlow, receive, receive_any};

/// How long to wait for something that must happen. Only a failing test waits this long.
pub fn wait_timeout() -> Duration {
    Duration::from_secs(if is_emulated() { 60 } else { 30 })
}

/// How long to watch for something that must not happen.
pub fn quiet_period() -> Duration {
    Duration::from_millis(if is_emulated() { 1500 } else { 300 })
}

fn is_emulated() -> bool {
    std::env::var_os("ENIAC_E2E_SLOW").is_some()
}

/// Polls `condition` until it is true, and panics after [`wait_timeout`].
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    within(wait_timeout(), what, condition);
}

/// Like `eventually`, with a custom timeout, for things that the agent does only after one of its own timers.
#[track_caller]
pub fn within(timeout: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + timeout;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out after {timeout:?} waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in: {text}");
    }
}

/// Gives this thread its own descriptor table, which holds only the standard streams and the descriptor number `keep`.
/// The limit on open files applies to each table.
pub fn unshare_descriptors(keep: u32) {
    for (first, last) in
        [(keep + 1, u32::MAX), (3, keep - 1)].into_iter().filter(|(first, last)| first <= last)
    {
        // SAFETY: the table is unshared first, and this thread uses no other descriptor that it had before.
        let status = unsafe {
            nix::libc::syscall(nix::libc::SYS_close_range, first, last, nix::libc::CLOSE_RANGE_UNSHARE)
        };
        assert_eq!(status, 0);
    }
}
