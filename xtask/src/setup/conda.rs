//! Fetches programs from conda-forge when Debian has no build of them, or no static build.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::process::{self, Run};

/// Installs packages, given as `NAME=VERSION`, in a new conda environment in the folder `prefix`, without their
/// dependencies.
pub fn install(prefix: &Path, packages: &[&str]) -> Result<()> {
    create(prefix, &[], packages)
}

/// Like [`install`], but takes the builds for amd64 on any machine.
pub fn install_for_amd64(prefix: &Path, packages: &[&str]) -> Result<()> {
    create(prefix, &["--platform", "linux-64"], packages)
}

fn create(prefix: &Path, options: &[&str], packages: &[&str]) -> Result<()> {
    ensure!(
        process::find("micromamba").is_some(),
        "micromamba is needed to fetch {} from conda-forge; install it and put it on the PATH",
        packages.join(", ")
    );
    process::command("micromamba")
        .args(["create", "--yes", "--quiet", "--no-deps", "--override-channels", "--channel", "conda-forge"])
        .args(options)
        .arg("--prefix")
        .arg(prefix)
        .args(packages)
        .run()
}

/// Returns the licence folder of the only package under `prefix`. That folder is in micromamba's cache.
pub fn licences(prefix: &Path) -> Result<PathBuf> {
    let files = fs::read_dir(prefix.join("conda-meta"))?.flatten();
    let mut records = files.filter_map(|file| serde_json::from_slice(&fs::read(file.path()).ok()?).ok());
    let unpacked = records
        .find_map(|record: serde_json::Value| record["extracted_package_dir"].as_str().map(PathBuf::from));
    Ok(unpacked.context("micromamba did not record where it unpacked the package")?.join("info/licenses"))
}
