//! Installs Debian packages, or unpacks them without installing them.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::architecture::Architecture;
use crate::process::{self, Run, step};
use crate::root;

pub struct Package {
    pub name: &'static str,
    /// A program or file whose presence shows that the package is installed, even on a system without dpkg.
    pub provides: &'static str,
}

pub fn install(packages: &[Package]) -> Result<()> {
    let missing: Vec<_> =
        packages.iter().filter(|package| process::find(package.provides).is_none()).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let described: Vec<_> =
        missing.iter().map(|package| format!("{} (Debian's {})", package.provides, package.name)).collect();
    ensure!(
        is_available(),
        "this system has no apt, so install these with its own package manager: {}",
        described.join(", ")
    );

    let names: Vec<_> = missing.iter().map(|package| package.name).collect();
    root::require(&format!("to install {}", names.join(", ")))?;
    update(Architecture::HOST)?;
    step(format!("Installing {}", names.join(", ")));
    root::command("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--no-install-recommends"])
        .args(["-o", "DPkg::Lock::Timeout=120"])
        .args(names)
        .run()?;
    for Package { name, provides } in missing {
        ensure!(
            process::find(provides).is_some(),
            "{name} is installed, but {provides} is not there. On Debian 12, reinstall the package; \
             elsewhere it may be laid out differently"
        );
    }
    Ok(())
}

pub fn is_available() -> bool {
    process::find("apt-get").is_some()
}

pub fn update(architecture: Architecture) -> Result<()> {
    step("Updating apt's package lists");
    if architecture.is_foreign() {
        return command("apt-get", architecture)?.args(["update", "-qq"]).run();
    }
    root::require("to update apt's package lists")?;
    root::command("apt-get").args(["update", "-qq"]).run()
}

/// The names of the packages that `package` depends on.
pub fn dependencies(package: &str, architecture: Architecture) -> Result<Vec<String>> {
    let answer = command("apt-cache", architecture)?.env("LC_ALL", "C").args(["depends", package]).read()?;
    Ok(answer.lines().filter_map(|line| line.trim().strip_prefix("Depends: ")).map(String::from).collect())
}

/// Unpacks each package under `root`. After a failure it updates apt's lists and retries, because the lists may be
/// absent or may name versions that have been removed from the archive.
pub fn unpack_all(packages: &[&str], root: &Path) -> Result<()> {
    ensure!(is_available(), "{} can only be fetched with apt; run this on Debian 12", packages.join(", "));
    if unpack(packages, Architecture::HOST, root).is_err() {
        update(Architecture::HOST)?;
        unpack(packages, Architecture::HOST, root)?;
    }
    Ok(())
}

/// Puts the files of packages under `root` without installing them.
pub fn unpack(packages: &[&str], architecture: Architecture, root: &Path) -> Result<()> {
    let downloads = tempfile::tempdir().context("cannot make a folder for downloads")?;
    command("apt-get", architecture)?
        .current_dir(&downloads)
        .args(["download", "-qq"])
        .args(packages)
        .run()?;
    for archive in fs::read_dir(&downloads)? {
        process::command("dpkg-deb").arg("--extract").arg(archive?.path()).arg(root).run()?;
    }
    Ok(())
}

/// Lists `packages` and all that they need on an empty system of a foreign architecture.
pub fn with_dependencies(packages: &[&str], architecture: Architecture) -> Result<Vec<String>> {
    let simulation = ["install", "--simulate", "--no-install-recommends"];
    let plan = command("apt-get", architecture)?.env("LC_ALL", "C").args(simulation).args(packages).read()?;
    Ok(plan
        .lines()
        .filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next())
        .map(String::from)
        .collect())
}

/// Builds a command for one of apt's programs. A foreign architecture has its package lists under target/tools, so that
/// this machine's own configuration stays as it is.
fn command(program: &str, architecture: Architecture) -> Result<Command> {
    let mut command = process::command(program);
    // As root, apt would warn that its own user cannot write to our folders.
    command.args(["-o", "APT::Sandbox::User=root"]);
    if architecture.is_foreign() {
        let state = bpf_toolchain::tools().join(format!("apt-{architecture}"));
        for folder in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(state.join(folder))?;
        }
        fs::write(state.join("status"), "")?;
        let state = state.display();
        for option in [
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            format!("Dir::State::lists={state}/lists"),
            format!("Dir::State::status={state}/status"),
            format!("Dir::Cache={state}"),
        ] {
            command.args(["-o", &option]);
        }
    }
    Ok(command)
}
