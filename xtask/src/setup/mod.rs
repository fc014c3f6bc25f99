//! Installs the packages and tools that a task needs, unless they are already there.

pub mod apt;
pub mod cargo_deny;
pub mod conda;
pub mod fetched;
pub mod kubernetes;
mod linker;
mod promtool;
mod rust_src;
mod rustup;
mod toolchain;

use anyhow::{Context, Result};

use crate::cargo;
use crate::process::Run;
use apt::Package;
use toolchain::Toolchain;

/// The tools that build and inspect the simulator's labs.
pub const LAB_PACKAGES: &[Package] = &[
    Package { name: "bpftool", provides: "bpftool" },
    Package { name: "conntrack", provides: "conntrack" },
    Package { name: "containernetworking-plugins", provides: "/usr/lib/cni/portmap" },
    Package { name: "ethtool", provides: "ethtool" },
    Package { name: "iproute2", provides: "ip" },
    Package { name: "iptables", provides: "iptables" },
    Package { name: "iputils-ping", provides: "ping" },
    Package { name: "nftables", provides: "nft" },
    Package { name: "procps", provides: "sysctl" },
];

pub fn all() -> Result<()> {
    apt::install(LAB_PACKAGES)?;
    promtool::install()?;
    toolchain()
}

/// Installs the tools that compile the eBPF programs. This function does not need root.
pub fn toolchain() -> Result<()> {
    let toolchain = Toolchain::current()?;
    rust_src::install(&toolchain)?;
    linker::install(&toolchain)
}

pub fn linters() -> Result<()> {
    for (component, subcommand) in [("rustfmt", "fmt"), ("clippy", "clippy")] {
        if !cargo::command().args([subcommand, "--version"]).succeeds() {
            rustup::add_component(component)
                .with_context(|| format!("{component} is missing; install it the way you installed Rust"))?;
        }
    }
    Ok(())
}
