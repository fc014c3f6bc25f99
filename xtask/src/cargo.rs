//! Runs cargo for the host, always in the same way, so that the AWS SDK is compiled only once.

use std::env;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::process::{Run, step};
use crate::{rustc_wrapper, static_link};

/// An executable that cargo built, or found to be up to date.
pub struct Executable {
    pub path: PathBuf,
    /// The folder of its package.
    pub package: PathBuf,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Program,
    UnitTests,
    IntegrationTests,
}

/// Builds a cargo command with no arguments, which runs in the root of the checkout.
pub fn command() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(bpf_toolchain::workspace());
    // `cargo run` set these variables for xtask. Some build scripts, such as ring's, watch them. Those scripts would
    // run again after each use of cargo from a shell, and cargo would rebuild every crate that depends on them.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Builds a cargo command that runs `subcommand` on the whole workspace.
/// Selecting packages would change their dependencies' features.
pub fn workspace(subcommand: &str) -> Command {
    let mut cargo = command();
    cargo.args([subcommand, "--release", "--workspace", "--locked"]);
    cargo
}

/// Builds the programs, and returns the folder that holds them.
pub fn build() -> Result<PathBuf> {
    step("Building");
    let folder = build_once()?;
    if static_link::discard_dynamic(&folder)? { build_once() } else { Ok(folder) }
}

fn build_once() -> Result<PathBuf> {
    // Asking for examples brings in the features of dev-dependencies, as `cargo test` does.
    folder_of_programs(&executables(workspace("build").args(["--bins", "--examples"]))?)
}

pub fn folder_of_programs(built: &[Executable]) -> Result<PathBuf> {
    let eniac = built.iter().find(|program| program.path.ends_with("eniac"));
    Ok(eniac.and_then(|eniac| eniac.path.parent()).context("cargo built no program named eniac")?.into())
}

/// Returns the folder that holds the programs, and the tests.
pub fn build_with_tests() -> Result<(PathBuf, Vec<Executable>)> {
    step("Building the tests");
    // This builds the programs too, and keeps every core busy with tests while the programs wait for the SDK.
    let tests = executables(workspace("test").arg("--no-run"))?;
    Ok((build()?, tests))
}

/// Runs a build, and returns the executables that it names.
pub fn executables(cargo: &mut Command) -> Result<Vec<Executable>> {
    let mut cargo = rustc_wrapper::enable(cargo)?
        .arg("--message-format=json-render-diagnostics")
        .stdout(Stdio::piped())
        .background()?;
    let messages = BufReader::new(cargo.0.stdout.take().context("cannot read cargo's output")?);
    let mut built: Vec<_> =
        messages.lines().map_while(Result::ok).filter_map(|line| parse_executable(&line)).collect();
    ensure!(cargo.0.wait()?.success(), "the build failed");
    built.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(built)
}

/// Parses one of cargo's JSON messages. Returns `None` if the message is not about an executable.
fn parse_executable(message: &str) -> Option<Executable> {
    #[derive(Deserialize)]
    struct Artifact {
        executable: PathBuf,
        manifest_path: PathBuf,
        profile: Profile,
        target: Target,
    }
    #[derive(Deserialize)]
    struct Profile {
        test: bool,
    }
    #[derive(Deserialize)]
    struct Target {
        kind: Vec<String>,
    }

    let artifact: Artifact = serde_json::from_str(message).ok()?;
    let kind = match (artifact.profile.test, artifact.target.kind == ["test"]) {
        (_, true) => Kind::IntegrationTests,
        (true, false) => Kind::UnitTests,
        (false, false) => Kind::Program,
    };
    Some(Executable { path: artifact.executable, package: artifact.manifest_path.parent()?.into(), kind })
}
