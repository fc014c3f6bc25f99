//! Runs a command on the kernel of an EKS node, in a QEMU guest that shares this machine's files.

mod console;
mod image;
mod initramfs;
mod job;
mod linux;
mod qemu;
mod userland;

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::architecture::Architecture;
use crate::setup::apt::{self, Package};
use crate::{interrupt, root};
use image::Image;
pub use job::Job;
pub use linux::Linux;
use qemu::VIRTIOFSD;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

const PACKAGES: &[Package] = &[
    Package { name: "cpio", provides: "cpio" },
    Package { name: "kmod", provides: "depmod" },
    Package { name: "qemu-system-common", provides: VIRTIOFSD },
    Package { name: "xz-utils", provides: "xz" },
];

/// Installs QEMU and fetches the kernel, if they are missing.
pub fn prepare(linux: Linux, architecture: Architecture) -> Result<()> {
    timeout()?;
    apt::install(PACKAGES)?;
    apt::install(&[match architecture {
        Architecture::Amd64 => Package { name: "qemu-system-x86", provides: "qemu-system-x86_64" },
        Architecture::Arm64 => Package { name: "qemu-system-arm", provides: "qemu-system-aarch64" },
    }])?;
    userland::folder(architecture)?;
    Image::fetch(linux, architecture)
}

/// Implements `cargo xtask vm`.
pub fn run(linux: Linux, command: Vec<String>) -> Result<()> {
    root::require("to share this machine's files with the guest")?;
    let architecture = Architecture::HOST;
    prepare(linux, architecture)?;
    let command = [vec!["env".into()], root::settings(), command].concat();
    Job { linux, architecture, folder: env::current_dir()?, keep: Vec::new(), expect_tests: false, command }
        .run()
}

/// Boots a guest and runs the job in it. This function needs root.
pub fn boot(job: &Job) -> Result<()> {
    interrupt::defer()?;
    let image = Image::open(job.linux, job.architecture)?;
    let scratch = tempfile::Builder::new().prefix("eniac-vm-").tempdir()?;
    let initramfs = initramfs::build(&image, job, scratch.path()).context("cannot build the initramfs")?;
    let machine = qemu::Machine {
        architecture: job.architecture,
        kernel: image.kernel(),
        initramfs,
        scratch: scratch.path(),
    };
    machine.run(timeout()?)?.outcome(job.expect_tests)
}

fn timeout() -> Result<Duration> {
    let Ok(text) = env::var("ENIAC_VM_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    let seconds: u32 =
        text.parse().with_context(|| format!("ENIAC_VM_TIMEOUT is {text:?}; give a number of seconds"))?;
    Ok(Duration::from_secs(seconds.into()))
}
