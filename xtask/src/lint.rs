//! Runs rustfmt, cargo-deny and clippy on the main workspace and on the eBPF workspace.

use anyhow::{Context, Result};

use crate::process::{self, Run, step};
use crate::{cargo, clippy_build, rustc_wrapper, setup};

pub fn run(advisories: bool) -> Result<()> {
    setup::linters()?;
    // clippy runs build scripts, and one of them builds the eBPF object.
    setup::toolchain()?;

    step("Checking the formatting");
    for folder in [".", "ebpf"] {
        let mut rustfmt = cargo::command();
        rustfmt.current_dir(bpf_toolchain::workspace().join(folder)).args(["fmt", "--all", "--check"]);
        rustfmt.run().with_context(|| format!("run `cargo fmt --all` in {folder}/"))?;
    }

    check_dependencies(advisories)?;

    step("Running clippy on the eBPF programs");
    bpf_toolchain::cargo("clippy").args(["--", "-D", "warnings"]).run()?;
    step("Running clippy on the main workspace");
    let mut build = cargo::workspace("build");
    build.args(["--all-targets", "--features=eniac-fuzz/targets", "--keep-going"]);
    build.env("RUSTC_WORKSPACE_WRAPPER", clippy_build::CLIPPY);
    rustc_wrapper::enable(&mut build)?.run()
}

fn check_dependencies(advisories: bool) -> Result<()> {
    let program = setup::cargo_deny::install()?;
    let root = bpf_toolchain::workspace();
    for folder in [".", "ebpf"] {
        step(format!("Checking the dependencies of {folder}/"));
        let mut check = process::command(&program);
        check
            .current_dir(root.join(folder))
            .args(["--locked", "check", "--config"])
            .arg(root.join("deny.toml"));
        // Both workspaces share deny.toml, so each workspace leaves some of its entries unused.
        check.args(["--allow=unused-wrapper", "--allow=license-not-encountered"]);
        check.args(["licenses", "bans", "sources"]);
        if advisories {
            check.arg("advisories");
        }
        check.run()?;
    }
    if !advisories {
        eprintln!(
            "Security advisories were NOT checked. `cargo xtask lint --advisories` checks them, and needs GitHub."
        );
    }
    Ok(())
}
