//! rustfmt and clippy, on the host's workspace and on the eBPF one.

use anyhow::{Context, Result};

use crate::process::{Run, step};
use crate::{cargo, setup};

pub fn run() -> Result<()> {
    setup::linters()?;
    // clippy runs build scripts, and one of them builds the eBPF object.
    setup::toolchain()?;

    step("Checking the formatting");
    for folder in [".", "ebpf"] {
        let mut rustfmt = cargo::bare();
        rustfmt.current_dir(bpf_toolchain::workspace().join(folder)).args(["fmt", "--all", "--check"]);
        rustfmt.run().with_context(|| format!("run `cargo fmt --all` in {folder}/"))?;
    }

    let deny = ["--", "-D", "warnings"];
    step("Running clippy on the eBPF programs");
    bpf_toolchain::cargo("clippy").args(deny).run()?;
    step("Running clippy on the rest");
    // Cargo locks its folder, and this can run beside a build.
    cargo::workspace("clippy").args(["--all-targets", "--target-dir=target/lint"]).args(deny).run()
}
