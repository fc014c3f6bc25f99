//! Installs what is missing, and nothing else.

pub mod apt;
pub mod cargo_deny;
pub mod conda;
pub mod fetched;
pub mod kubernetes;
mod linker;
mod promtool;
mod rust_src;
mod toolchain;

use anyhow::{Context, Result};

use crate::cargo;
use crate::process::{self, Run, step};
use apt::Package;
use toolchain::Toolchain;

/// What labs are built and inspected with.
const LAB_PACKAGES: &[Package] = &[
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

/// What it takes to compile the eBPF programs. None of it needs root.
pub fn toolchain() -> Result<()> {
    let toolchain = Toolchain::current()?;
    rust_src::install(&toolchain)?;
    linker::install(&toolchain)
}

pub fn linters() -> Result<()> {
    for (component, subcommand) in [("rustfmt", "fmt"), ("clippy", "clippy")] {
        if !cargo::bare().args([subcommand, "--version"]).works() {
            add_component(component)
                .with_context(|| format!("{component} is missing; install it the way you installed Rust"))?;
        }
    }
    Ok(())
}

fn add_component(name: &str) -> Result<()> {
    step(format!("Installing {name} with rustup"));
    process::command("rustup").args(["component", "add", name]).run()
}
