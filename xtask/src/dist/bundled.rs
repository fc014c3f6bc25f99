//! Fetches the third-party files that ship with eniac.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::files;
use crate::architecture::Architecture;
use crate::process::{self, Run};
use crate::setup::apt::{self, Package};
use crate::setup::{conda, fetched};

pub const PLUGINS: [&str; 4] = ["bandwidth", "loopback", "portmap", "tuning"];
/// The licence of the plugins, and the licences of their dependencies.
pub const LICENCES: [&str; 2] = ["LICENSE", "thirdparty-licenses.txt"];
const PLUGINS_VERSION: &str = "1.3.0";
const PLUGINS_MODULE: &str = "github.com/containernetworking/plugins";

/// Returns a folder with the standard CNI plugins and their licences. Debian links its plugins dynamically, so they come
/// from conda-forge. That has no build for arm64, so Go compiles the same release.
pub fn plugins(architecture: Architecture) -> Result<PathBuf> {
    let package = format!("cni-plugins={PLUGINS_VERSION}");
    let prefix = fetched::folder("cni-plugins", &package, |prefix| {
        conda::install_for_amd64(prefix, &[&package])?;
        for licence in fs::read_dir(conda::licences(prefix)?)?.flatten() {
            fs::copy(licence.path(), prefix.join("lib/cni").join(licence.file_name()))?;
        }
        Ok(())
    })?;
    let from_conda = prefix.join("lib/cni");
    if architecture == Architecture::Amd64 {
        return Ok(from_conda);
    }
    fetched::folder(
        &format!("cni-plugins-{architecture}"),
        &format!("{package} for {architecture}"),
        |folder| {
            compile_plugins(architecture, folder)?;
            LICENCES.iter().try_for_each(|name| files::copy(&from_conda.join(name), &folder.join(name)))
        },
    )
}

fn compile_plugins(architecture: Architecture, folder: &Path) -> Result<()> {
    apt::install(&[Package { name: "golang-go", provides: "go" }])?;
    let workspace = tempfile::tempdir()?;
    let packages = ["meta/bandwidth", "main/loopback", "meta/portmap", "meta/tuning"];
    let version_flag = format!("-X {PLUGINS_MODULE}/pkg/utils/buildversion.BuildVersion=v{PLUGINS_VERSION}");
    process::command("go")
        .args(["install", "-trimpath", "-modcacherw", "-ldflags", &format!("-s -w {version_flag}")])
        .args(packages.map(|path| format!("{PLUGINS_MODULE}/plugins/{path}@v{PLUGINS_VERSION}")))
        .env("GOPATH", workspace.path())
        .env("GOARCH", architecture.to_string())
        .env("CGO_ENABLED", "0")
        .env_remove("GOBIN")
        .run()?;
    let subfolder =
        if architecture.is_foreign() { format!("bin/linux_{architecture}") } else { "bin".into() };
    PLUGINS
        .iter()
        .try_for_each(|name| files::copy(&workspace.path().join(&subfolder).join(name), &folder.join(name)))
}

/// Adds Mozilla's TLS roots to an image. They come from Debian's package, because this machine's own list may hold
/// private certificate authorities.
pub fn add_tls_roots(root: &Path) -> Result<()> {
    let package = fetched::folder("tls-roots", "ca-certificates", |folder| {
        apt::unpack_all(&["ca-certificates"], folder)
    })?;
    let entries = fs::read_dir(package.join("usr/share/ca-certificates/mozilla"))?.flatten();
    let mut certificates: Vec<_> = entries.map(|entry| entry.path()).collect();
    certificates.sort();
    let roots: Vec<_> = certificates.iter().map(fs::read_to_string).collect::<Result<_, _>>()?;
    files::write(&root.join("etc/ssl/certs/ca-certificates.crt"), roots.join("\n"))?;
    let licence = "usr/share/doc/ca-certificates/copyright";
    files::copy(&package.join(licence), &root.join(licence))
}
