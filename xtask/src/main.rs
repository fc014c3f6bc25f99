//! `cargo xtask`: sets up, builds, lints, tests, measures and demonstrates eniac.

mod architecture;
mod aws_node;
mod bench;
mod cargo;
mod clippy_build;
mod cluster;
mod cross;
mod demo;
mod dist;
mod failures;
mod fuzz;
mod instance_types;
mod interrupt;
mod lab;
mod lint;
mod other_layout;
mod probe;
mod process;
mod release_check;
mod root;
mod rustc_wrapper;
mod sdk;
mod setup;
mod static_link;
mod test;
mod test_filters;
mod vm;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use architecture::Architecture;
use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install the packages and tools that are missing
    Setup {
        /// Also fetch Kubernetes and the guests' kernels, which the tests otherwise fetch when they first need them
        #[arg(long)]
        tests: bool,
    },
    /// Build eniac, eniac-cni and eniac-sim into target/release
    Build {
        /// Also build the tests
        #[arg(long)]
        tests: bool,
    },
    /// Check formatting and dependencies and run clippy, on the eBPF programs and fuzz targets too
    Lint {
        /// Also check dependencies against RustSec's advisories, which are fetched from GitHub
        #[arg(long)]
        advisories: bool,
    },
    /// Run the tests. Every suite except unit needs root or sudo
    Test {
        /// The suite to run [default: all but aws-node, without some slow variants of tests]
        suite: Option<test::Suite>,
        /// For the suite aws-node: the folder that holds its aws-k8s-agent and aws-cni
        #[arg(long, value_name = "DIR", required_if_eq("suite", "aws-node"))]
        binaries: Option<PathBuf>,
        /// For the suite kernel: run it on this kernel only [default: both]
        #[arg(long)]
        linux: Option<vm::Linux>,
        /// For the suite kernel: the guest's architecture
        #[arg(long = "arch", value_name = "ARCH", default_value_t = Architecture::HOST, requires = "suite")]
        architecture: Architecture,
        /// Name filters and options for the test executables
        #[arg(last = true, value_name = "FILTER")]
        filters: Vec<String>,
    },
    /// Measure eniac in the simulator, and compare each figure with its goal. This needs root or sudo
    Bench {
        #[command(subcommand)]
        suite: bench::Suite,
        /// Print one JSON object instead of a table
        #[arg(long, global = true)]
        json: bool,
    },
    /// Start and stop pods while killing the agent and injecting EC2 and node faults. This needs root or sudo
    Chaos {
        /// The seed for the random choices
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// How long to run
        #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
        minutes: u16,
        /// Print one JSON object instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Fuzz eniac's parsers with libFuzzer
    Fuzz {
        /// The name of a folder in tests/fuzz/seeds [default: every target, one after another]
        target: Option<String>,
        /// How long to fuzz each target
        #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..))]
        minutes: u16,
    },
    /// Make the tarballs and the OCI image, in target/dist
    Dist {
        /// Package this architecture only [default: both, with one image index]
        #[arg(long = "arch", value_name = "ARCH")]
        architecture: Option<Architecture>,
        /// A folder of static CNI plugins and their LICENSE, to ship for the architecture that they are built for
        #[arg(long, value_name = "DIR")]
        plugins: Option<PathBuf>,
    },
    /// Run 250 pods from the tarball and from `cargo install --git`, and report the agent's memory
    ReleaseCheck,
    /// Start pods on a simulated p5.48xlarge and show the source addresses of their traffic
    Demo,
    /// Run a real Kubernetes cluster with eniac in the simulator, until Ctrl-C. This needs root or sudo
    Cluster,
    /// Run a command as root on another kernel in QEMU, with this machine's files
    Vm {
        /// The kernel to boot
        #[arg(long, default_value = "6.1")]
        linux: vm::Linux,
        /// The program to run in the guest, and its arguments
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
    /// Regenerate the agent's table of instance types
    InstanceTypes {
        /// The output of `aws ec2 describe-instance-types --output json`
        file: PathBuf,
    },

    // The following tasks are hidden from the help. xtask runs them itself, as root or inside a lab. `Tour` is the part
    // of the demo that needs root. `Reflect` and `Ask` are the server and the client in probe.rs.
    #[command(hide = true)]
    Boot(vm::Job),
    #[command(hide = true)]
    Tour { sim: PathBuf },
    #[command(hide = true)]
    RunCluster { sim: PathBuf, image: PathBuf },
    #[command(hide = true)]
    TryRelease { folder: PathBuf },
    #[command(hide = true)]
    Reflect { address: SocketAddr, connections: usize },
    #[command(hide = true)]
    Ask { address: SocketAddr },
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Setup { tests } => {
            setup::all()?;
            setup::cargo_deny::install()?;
            if tests {
                setup::kubernetes::install()?;
                vm::Linux::value_variants()
                    .iter()
                    .try_for_each(|linux| vm::prepare(*linux, Architecture::HOST))?;
            }
            Ok(())
        }
        Task::Build { tests } => {
            setup::all()?;
            if tests { cargo::build_with_tests().map(drop) } else { cargo::build().map(drop) }
        }
        Task::Lint { advisories } => lint::run(advisories),
        Task::Test { suite, binaries, linux, architecture, filters } => {
            test::run(suite, binaries.as_deref(), linux, architecture, &filters)
        }
        Task::Bench { suite, json } => bench::run(suite, json),
        Task::Chaos { seed, minutes, json } => bench::chaos::run(seed, minutes, json),
        Task::Fuzz { target, minutes } => fuzz::run(target, minutes),
        Task::Dist { architecture, plugins } => dist::run(architecture, plugins.as_deref()),
        Task::ReleaseCheck => release_check::run(),
        Task::Demo => demo::run(),
        Task::Cluster => cluster::run(),
        Task::Vm { linux, command } => vm::run(linux, command),
        Task::InstanceTypes { file } => instance_types::generate(&file),
        Task::Boot(job) => vm::boot(&job),
        Task::Tour { sim } => demo::run_as_root(&sim),
        Task::RunCluster { sim, image } => cluster::run_as_root(&sim, &image),
        Task::TryRelease { folder } => release_check::try_release(&folder),
        Task::Reflect { address, connections } => probe::serve_source_addresses(address, connections),
        Task::Ask { address } => probe::print_own_source_address(address),
    }
}

fn main() -> ExitCode {
    if let Some(error) = rustc_wrapper::exec_rustc_if_wrapping() {
        eprintln!("error: cannot run rustc: {error}");
        return ExitCode::FAILURE;
    }
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    if interrupt::check().is_err() {
        eprintln!("interrupted");
        return ExitCode::from(130);
    }
    if !error.is::<root::Reported>() {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}
