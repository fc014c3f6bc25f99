//! Builds the programs for the other architecture, with Debian's cross compiler.
//!
//! Cargo compiles the standard library from the source that the eBPF programs already need, so rustup need not offer
//! a prebuilt copy.

use std::path::PathBuf;

use anyhow::Result;

use crate::architecture::Architecture;
use crate::cargo::{self, Executable};
use crate::process::step;
use crate::setup::apt::{self, Package};

const AMD64_PACKAGES: &[Package] = &[
    Package { name: "gcc-x86-64-linux-gnu", provides: "x86_64-linux-gnu-gcc" },
    Package { name: "libc6-dev-amd64-cross", provides: "/usr/x86_64-linux-gnu/lib/libc.a" },
];
const ARM64_PACKAGES: &[Package] = &[
    Package { name: "gcc-aarch64-linux-gnu", provides: "aarch64-linux-gnu-gcc" },
    Package { name: "libc6-dev-arm64-cross", provides: "/usr/aarch64-linux-gnu/lib/libc.a" },
];

/// Builds the programs, and returns the folder that holds them.
pub fn build(architecture: Architecture) -> Result<PathBuf> {
    cargo::folder_of_programs(&build_targets(architecture, &[])?)
}

/// Returns the folder that holds the programs, and the end-to-end tests.
pub fn build_with_tests(architecture: Architecture) -> Result<(PathBuf, Vec<Executable>)> {
    let built = build_targets(architecture, &["--bin=eniac-sim", "--test=e2e"])?;
    Ok((cargo::folder_of_programs(&built)?, built))
}

fn build_targets(architecture: Architecture, more_targets: &[&str]) -> Result<Vec<Executable>> {
    apt::install(match architecture {
        Architecture::Amd64 => AMD64_PACKAGES,
        Architecture::Arm64 => ARM64_PACKAGES,
    })?;
    step(format!("Building for {architecture}"));
    let cpu = architecture.cpu();
    let linker_variable = format!("CARGO_TARGET_{}_UNKNOWN_LINUX_GNU_LINKER", cpu.to_uppercase());
    let mut cargo = cargo::workspace("build");
    cargo
        .args(["-Zbuild-std", "--target", &format!("{cpu}-unknown-linux-gnu")])
        // Build scripts see `RUSTC_BOOTSTRAP`. In a shared folder, they would invalidate each other's cache.
        .args(["--target-dir", &format!("target/{architecture}")])
        // The example brings in the features of dev-dependencies, so that the tests reuse this build.
        .args(["--bin=eniac", "--bin=eniac-cni", "--bin=kubectl-eniac", "--example=other_release"])
        .args(more_targets)
        .env("RUSTC_BOOTSTRAP", "1")
        .env(linker_variable, format!("{cpu}-linux-gnu-gcc"));
    bpf_toolchain::set_rust_src_path(&mut cargo);
    cargo::executables(&mut cargo)
}
