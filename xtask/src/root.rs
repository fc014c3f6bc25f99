//! Becoming root for single commands, so that nothing is ever built as root on a user's behalf.

use std::ffi::{OsStr, OsString};
use std::process::Command;
use std::{env, fmt};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Uid;

use crate::interrupt;
use crate::process::{self, Run};

/// Fails unless [`command`] will work. sudo may ask for a password here.
pub fn require(purpose: &str) -> Result<()> {
    if Uid::effective().is_root() {
        return Ok(());
    }
    ensure!(
        process::find("sudo").is_some(),
        "root is needed {purpose}, and sudo is not installed. Run this as root, or install sudo"
    );
    let prompt = format!("Root is needed {purpose}. Password for %p: ");
    if process::command("sudo").args(["-p", &prompt, "env", "true"]).run().is_err() {
        bail!(
            "root is needed {purpose}, and sudo refused. Run this as root, or from a terminal as a user \
             who may use sudo"
        );
    }
    Ok(())
}

/// Fails unless root can make namespaces, which in an ordinary container it cannot.
pub fn require_namespaces(purpose: &str) -> Result<()> {
    require(purpose)?;
    command("unshare").args(["--net", "--mount", "true"]).run().with_context(|| {
        format!(
            "namespaces are needed {purpose}, and root cannot make them. Use a VM or a privileged container"
        )
    })
}

/// The caller's variables that tests and the simulator read, as `NAME=VALUE`.
pub fn settings() -> Vec<String> {
    let text = |(name, value): (OsString, OsString)| Some(format!("{}={}", name.to_str()?, value.to_str()?));
    let wanted = ["ENIAC_", "RUST_BACKTRACE=", "RUST_LOG=", "CI="];
    env::vars_os()
        .filter_map(text)
        .filter(|pair| wanted.iter().any(|start| pair.starts_with(start)))
        .collect()
}

/// `program` as root. sudo clears the environment, so [`settings`] and the PATH go by way of `env`.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    if Uid::effective().is_root() {
        return process::command(program);
    }
    let mut path = OsString::from("PATH=");
    path.push(process::path());
    let mut sudo = process::command("sudo");
    sudo.arg("env").arg(path).args(settings()).arg(program);
    sudo
}

/// Runs a hidden task as root. Only a root process can clean up after root's children.
pub fn xtask(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Result<()> {
    // Ctrl-C reaches the child too; outlive it, so that the prompt returns after its clean-up.
    interrupt::defer()?;
    let status = command(env::current_exe()?).args(args).status().context("cannot run xtask as root")?;
    match status.code() {
        Some(0) => Ok(()),
        Some(_) => Err(Reported.into()),
        None => bail!("the part that runs as root was killed ({status})"),
    }
}

/// A failure that the root process has already explained.
#[derive(Debug)]
pub struct Reported;

impl fmt::Display for Reported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("see above")
    }
}

impl std::error::Error for Reported {}
