//! Unpacks a small Debian system for a guest that cannot run this machine's programs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::architecture::Architecture;
use crate::setup::{LAB_PACKAGES, apt, fetched};

/// The packages that the tests expect of any Debian system.
const BASE_PACKAGES: [&str; 12] = [
    "base-files",
    "base-passwd",
    "bash",
    "coreutils",
    "dash",
    "grep",
    "kmod",
    "mawk",
    "mount",
    "netbase",
    "sed",
    "util-linux",
];

/// Returns the folder that becomes the guest's root.
pub fn folder(architecture: Architecture) -> Result<PathBuf> {
    if !architecture.is_foreign() {
        return Ok("/".into());
    }
    let wanted: Vec<_> =
        BASE_PACKAGES.into_iter().chain(LAB_PACKAGES.iter().map(|package| package.name)).collect();
    let contents = format!("{} for {architecture}", wanted.join(", "));
    fetched::folder(&format!("debian-{architecture}"), &contents, |root| {
        apt::update(architecture)?;
        let packages = apt::with_dependencies(&wanted, architecture)?;
        apt::unpack(&packages.iter().map(String::as_str).collect::<Vec<_>>(), architecture, root)?;
        configure(root)
    })
}

/// Does the work of the packages' install scripts, which unpacking does not run.
fn configure(root: &Path) -> Result<()> {
    symlink("mawk", root.join("usr/bin/awk"))?;
    for tool in ["iptables", "ip6tables"] {
        for suffix in ["", "-save", "-restore"] {
            symlink(format!("{tool}-nft{suffix}"), root.join(format!("usr/sbin/{tool}{suffix}")))?;
        }
    }
    for name in ["passwd", "group"] {
        fs::copy(root.join(format!("usr/share/base-passwd/{name}.master")), root.join("etc").join(name))?;
    }
    fs::remove_dir(root.join("var/run"))?;
    Ok(symlink("/run", root.join("var/run"))?)
}
