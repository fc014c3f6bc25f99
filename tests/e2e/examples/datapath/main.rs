//! Measures what pods' packets cost on eniac, under aws-node's rules and on a bare veth, for
//! `cargo xtask bench datapath`. Needs root, and prints one line of JSON.
#![expect(clippy::unwrap_used, reason = "like the harness, this program reports failure by panicking")]

mod case;
mod checks;
mod contender;
mod far;
mod figures;
mod flow;
mod kube_proxy;
mod name;
mod namespace;
mod options;
mod policy;
mod rounds;
#[path = "../shared/mod.rs"]
mod shared;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;

use contender::Contender;
use eniac_e2e::stopwatch;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use options::Options;
use serde_json::Value;
use shared::{interrupt, step};

fn main() -> ExitCode {
    let options = match Options::parse(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(error) => {
            eprintln!("{error}\n\n{}", options::USAGE);
            return ExitCode::from(2);
        }
    };
    assert!(nix::unistd::geteuid().is_root(), "this needs root; run `cargo xtask bench datapath`");
    // Each namespace needs an open file descriptor, so raise the limit on descriptors.
    let (_, max_descriptors) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, max_descriptors, max_descriptors).unwrap();
    interrupt::defer();

    // The contenders (the setups under comparison) are dropped outside of a panic. Otherwise every lab would print its
    // agent's log after the panic message.
    let mut contenders = Vec::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| run(&options, &mut contenders)));
    step("Cleaning up", || drop(contenders));
    let Ok(figures) = outcome else { return ExitCode::FAILURE };
    println!("{figures}");
    ExitCode::SUCCESS
}

fn run(options: &Options, contenders: &mut Vec<Contender>) -> Value {
    for name in &options.contenders {
        interrupt::check();
        contenders.push(step(&format!("Building {name}"), || Contender::build(*name)));
    }
    contenders.iter().for_each(checks::await_cache);
    checks::assert_links_alike(contenders);
    let mut series = Vec::new();
    for workload in &options.workloads {
        let measure = || rounds::measure(contenders, *workload, &options.cases, options.length);
        series.extend(step(&format!("Measuring {workload}"), || stopwatch::on_one_cpu(measure)));
    }
    figures::report(contenders, &series)
}
