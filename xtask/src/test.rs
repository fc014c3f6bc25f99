//! Implements `cargo xtask test`. Every suite is built as the calling user, and only the executables that need root run
//! as root.

use std::io::{Write, stdout};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;

use crate::architecture::Architecture;
use crate::cargo::{self, Executable, Kind};
use crate::process::{self, Run, step};
use crate::test_filters::{
    E2E_VARIANTS, GUEST_ONLY, KUBERNETES_VARIANTS, LINUX_6_1_SAMPLES, LINUX_6_12_SAMPLE, ON_BOTH_KERNELS,
    ON_LINUX_6_1, REAL_AWS_NODE, WAITING,
};
use crate::vm::Linux;
use crate::{aws_node, cross, dist, failures, interrupt, other_layout, root, setup, vm};

const E2E_PACKAGE: &str = "tests/e2e";
const KUBERNETES_PACKAGE: &str = "tests/kubernetes";
const SIMULATOR_PACKAGE: &str = "tests/sim";
/// The integration tests of these packages make namespaces and load programs.
const PRIVILEGED_PACKAGES: [&str; 3] = [E2E_PACKAGE, KUBERNETES_PACKAGE, SIMULATOR_PACKAGE];

/// Environment variables that lengthen the timeouts in the QEMU guest.
const KERNEL_SETTINGS: [&str; 2] = ["ENIAC_SIM_TIMEOUT=300", "ENIAC_E2E_SLOW=1"];

/// The title of a run of tests, and its result.
type Outcome = (String, Result<()>);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Suite {
    /// Tests that need no privileges, and doc tests
    Unit,
    /// The real binaries in the simulator, on this machine's kernel
    E2e,
    /// The image and the chart, on a real Kubernetes in the simulator
    Kubernetes,
    /// The datapath's end-to-end tests on Linux 6.1 and 6.12 in QEMU
    Kernel,
    /// Taking a node over from the real aws-node, and handing it back
    AwsNode,
}

pub fn run(
    only: Option<Suite>,
    binaries: Option<&Path>,
    linux: Option<Linux>,
    architecture: Architecture,
    filters: &[String],
) -> Result<()> {
    let wanted = |suite| only.is_none_or(|only| only == suite);
    let kernels = linux.map_or_else(|| Linux::value_variants().to_vec(), |linux| vec![linux]);

    // Check the arguments and prerequisites first, so that a failure does not come after minutes of building.
    ensure!(
        only == Some(Suite::Kernel) || !architecture.is_foreign(),
        "only the suite kernel runs on {architecture} here; use `cargo xtask test kernel --arch {architecture}`"
    );
    let binaries = binaries.map(aws_node::check_binaries).transpose()?;
    if only == Some(Suite::Unit) {
        setup::toolchain()?;
    } else {
        root::require_namespaces("for all tests but `cargo xtask test unit`")?;
        setup::all()?;
    }
    if wanted(Suite::Kubernetes) {
        setup::kubernetes::install()?;
    }
    if wanted(Suite::Kernel) {
        kernels.iter().try_for_each(|linux| vm::prepare(*linux, architecture))?;
    }
    if architecture.is_foreign() {
        let (programs, tests) = cross::build_with_tests(architecture)?;
        other_layout::build(&programs)?;
        let guests: Vec<_> =
            kernels.iter().map(|linux| Guest::with_every_test(*linux, architecture)).collect();
        return summarise(run_guests(&guests, executable_of(E2E_PACKAGE, &tests)?, &programs, filters));
    }
    let (programs, tests) = cargo::build_with_tests()?;
    if wanted(Suite::E2e) || wanted(Suite::Kernel) {
        other_layout::build(&programs)?;
    }
    if wanted(Suite::Kubernetes) {
        dist::package(&programs)?;
    }

    let simulator = executable_of(SIMULATOR_PACKAGE, &tests)?;
    let e2e = executable_of(E2E_PACKAGE, &tests)?;
    let kubernetes = executable_of(KUBERNETES_PACKAGE, &tests)?;
    let is_default_run = only.is_none() && !names_tests(filters);
    let skipping = |always: &[&str], variants: &[&str]| {
        let skipped = always.iter().chain(variants.iter().filter(|_| is_default_run));
        let options = skipped.flat_map(|name| ["--skip", name]).map(String::from);
        filters.iter().cloned().chain(options).collect::<Vec<_>>()
    };
    let test_here = || {
        let mut results = Vec::new();
        if wanted(Suite::Unit) {
            let unprivileged = tests.iter().filter(|test| test.kind != Kind::Program && !needs_root(test));
            results.extend(unprivileged.map(|test| (title(test), unit(test, filters))));
            results.push(("doc tests".into(), doc(filters)));
        }
        if wanted(Suite::E2e) {
            results.push((title(simulator), as_root(simulator, 4, filters)));
            let mut skipped = [&GUEST_ONLY[..], &[REAL_AWS_NODE]].concat();
            skipped.extend((!names_tests(filters)).then_some(WAITING));
            results.push((title(e2e), as_root(e2e, 5, &skipping(&skipped, E2E_VARIANTS))));
        }
        if only == Some(Suite::Kubernetes) {
            results.push((title(kubernetes), as_root(kubernetes, 2, filters)));
        }
        results
    };
    // These tests spend much of their time waiting, so they run beside the others.
    let mut beside = Vec::new();
    if only.is_none() {
        beside.push((title(kubernetes), root_command(kubernetes, 2, &skipping(&[], KUBERNETES_VARIANTS))));
    }
    if wanted(Suite::E2e) && !names_tests(filters) {
        beside.push((title(e2e), root_command(e2e, 3, &[filters, &[WAITING.into()]].concat())));
    }
    let mut results = run_at_once(test_here, |report| {
        beside.into_iter().map(|(title, mut tests)| (title, failures::run_into(&mut tests, report))).collect()
    });
    if wanted(Suite::Kernel) {
        let guests = if is_default_run {
            kernels.iter().flat_map(|linux| Guest::with_sample(*linux)).collect::<Vec<_>>()
        } else {
            kernels.iter().map(|linux| Guest::with_every_test(*linux, architecture)).collect()
        };
        results.extend(run_guests(&guests, e2e, &programs, filters));
    }
    if let Some(binaries) = binaries {
        let mut command = aws_node::command(&binaries, &e2e.path);
        command.current_dir(&e2e.package).args(threads(2, filters)).args(filters);
        command.args((!names_tests(filters)).then_some(REAL_AWS_NODE));
        results.push(("aws-node".into(), failures::run(&mut command)));
    }
    summarise(results)
}

fn summarise(results: Vec<Outcome>) -> Result<()> {
    interrupt::check()?;
    let failed = |(title, result): Outcome| Some(format!("\n  {title}: {:#}", result.err()?));
    let failures: String = results.into_iter().filter_map(failed).collect();
    ensure!(failures.is_empty(), "tests failed:{failures}");
    Ok(())
}

fn needs_root(test: &Executable) -> bool {
    test.kind == Kind::IntegrationTests && PRIVILEGED_PACKAGES.iter().any(|name| test.package.ends_with(name))
}

fn executable_of<'a>(package: &str, tests: &'a [Executable]) -> Result<&'a Executable> {
    let found = tests.iter().find(|test| needs_root(test) && test.package.ends_with(package));
    found.with_context(|| format!("cargo built no integration test in {package}"))
}

fn title(test: &Executable) -> String {
    let package = test.package.strip_prefix(bpf_toolchain::workspace()).unwrap_or(&test.package);
    format!("{} ({})", package.display(), test.path.file_name().unwrap_or_default().display())
}

fn unit(test: &Executable, filters: &[String]) -> Result<()> {
    step(format!("Testing {}", title(test)));
    let mut command = process::command(&test.path);
    failures::run(command.current_dir(&test.package).env("CARGO_MANIFEST_DIR", &test.package).args(filters))
}

fn doc(filters: &[String]) -> Result<()> {
    step("Testing the examples in doc comments");
    cargo::workspace("test").args(["--doc", "--no-fail-fast", "--"]).args(filters).run()
}

fn as_root(test: &Executable, thread_count: u32, filters: &[String]) -> Result<()> {
    step(format!("Testing {} as root", title(test)));
    failures::run(&mut root_command(test, thread_count, filters))
}

fn root_command(test: &Executable, thread_count: u32, filters: &[String]) -> Command {
    let mut command = root::command(&test.path);
    command.current_dir(&test.package).args(threads(thread_count, filters)).args(filters);
    command
}

/// Runs two groups of tests at the same time. The second writes its report to a buffer, which is printed last.
fn run_at_once(
    first: impl FnOnce() -> Vec<Outcome>,
    second: impl FnOnce(&mut Vec<u8>) -> Vec<Outcome> + Send,
) -> Vec<Outcome> {
    let mut report = Vec::new();
    let outcomes = std::thread::scope(|scope| {
        let second = scope.spawn(|| second(&mut report));
        let mut outcomes = first();
        outcomes.extend(second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        outcomes
    });
    print!("{}", String::from_utf8_lossy(&report));
    outcomes
}

/// A guest to boot, and the tests that it runs unless the user names others.
struct Guest {
    linux: Linux,
    architecture: Architecture,
    default_filters: Vec<&'static str>,
}

impl Guest {
    fn with_every_test(linux: Linux, architecture: Architecture) -> Self {
        let mut default_filters = [&LINUX_6_1_SAMPLES.concat(), ON_BOTH_KERNELS].concat();
        if linux == Linux::V6_1 {
            default_filters.extend(ON_LINUX_6_1);
        }
        Self { linux, architecture, default_filters }
    }

    /// The guests of the default run.
    fn with_sample(linux: Linux) -> Vec<Self> {
        let samples = match linux {
            Linux::V6_1 => &LINUX_6_1_SAMPLES[..],
            Linux::V6_12 => &[LINUX_6_12_SAMPLE],
        };
        samples
            .iter()
            .map(|sample| Self { linux, architecture: Architecture::HOST, default_filters: sample.to_vec() })
            .collect()
    }

    fn run(&self, test: &Executable, programs: &Path, filters: &[String], shown: &mut impl Write) -> Outcome {
        step(format!("Testing {} on Linux {}", title(test), self.linux));
        let title = format!("Linux {}", self.linux);
        let Some(path) = test.path.to_str() else {
            return (title, Err(anyhow!("the path of the tests is not UTF-8")));
        };
        let mut command = vec!["env".to_owned()];
        command.extend(KERNEL_SETTINGS.map(String::from));
        // With `env`, the last value of a variable wins, so the caller's environment overrides `KERNEL_SETTINGS`.
        command.extend(root::settings());
        command.push(path.into());
        command.extend(threads(2, filters));
        command.extend_from_slice(filters);
        if !names_tests(filters) {
            command.extend(self.default_filters.iter().copied().map(String::from));
        }
        let folder = test.package.clone();
        let job = vm::Job {
            linux: self.linux,
            architecture: self.architecture,
            folder,
            keep: vec![programs.into()],
            expect_tests: true,
            command,
        };
        (title, job.run_tests(shown))
    }
}

/// Runs the first guest beside the others, because an emulated guest uses one core.
fn run_guests(guests: &[Guest], test: &Executable, programs: &Path, filters: &[String]) -> Vec<Outcome> {
    run_at_once(
        || guests.iter().take(1).map(|guest| guest.run(test, programs, filters, &mut stdout())).collect(),
        |report| guests.iter().skip(1).map(|guest| guest.run(test, programs, filters, report)).collect(),
    )
}

/// Returns the option `--test-threads`, or `None` if `filters` has it already, because libtest refuses the option
/// twice. Callers choose `count` by how busy the tests are: many mostly wait on the agent's timers, but under emulation
/// all use the CPU.
fn threads(count: u32, filters: &[String]) -> Option<String> {
    (!filters.iter().any(|filter| filter.starts_with("--test-threads")))
        .then(|| format!("--test-threads={count}"))
}

/// Whether libtest's arguments select tests by name, and are not all options.
fn names_tests(filters: &[String]) -> bool {
    let mut words = filters.iter();
    while let Some(word) = words.next() {
        if ["--skip", "--test-threads", "--color", "--format", "--logfile"].contains(&word.as_str()) {
            words.next();
        } else if !word.starts_with('-') {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_alone_keep_the_default_filters() {
        let names = |line: &str| names_tests(&line.split_whitespace().map(String::from).collect::<Vec<_>>());
        assert!(!names(""));
        assert!(!names("--nocapture --skip upload --test-threads 1"));
        assert!(names("--skip upload nat::"));
    }
}
