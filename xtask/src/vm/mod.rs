//! Runs a command on the oldest supported kernel, in a QEMU guest that borrows this machine's files.

mod console;
mod image;
mod initramfs;
mod qemu;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::setup::apt::{self, Package};
use crate::{interrupt, root};
use image::Image;

/// The guest refuses to run on any other.
const LINUX: &str = "6.1";
const VIRTIOFSD: &str = "/usr/lib/qemu/virtiofsd";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60 * 60);

const PACKAGES: &[Package] = &[
    Package { name: "kmod", provides: "depmod" },
    Package { name: "qemu-system-common", provides: VIRTIOFSD },
    Package { name: "qemu-system-x86", provides: "qemu-system-x86_64" },
];

#[derive(clap::Args)]
pub struct Job {
    /// The working directory in the guest.
    #[arg(long)]
    pub folder: PathBuf,
    /// Folders that must stay visible even if they are under /tmp or /run, as the checkout does.
    #[arg(long)]
    pub keep: Vec<PathBuf>,
    /// Fail unless libtest reports at least one test passed.
    #[arg(long)]
    pub expect_tests: bool,
    #[arg(last = true)]
    pub command: Vec<String>,
}

impl Job {
    /// Needs [`prepare`] to have run. virtiofsd works only as root, so this goes through [`boot`].
    pub fn run(self) -> Result<()> {
        let mut args: Vec<OsString> = vec!["boot".into(), "--folder".into(), self.folder.into()];
        args.extend(self.keep.into_iter().flat_map(|folder| ["--keep".into(), folder.into()]));
        args.extend(self.expect_tests.then(|| "--expect-tests".into()));
        args.push("--".into());
        args.extend(self.command.into_iter().map(OsString::from));
        root::xtask(args)
    }
}

/// Installs QEMU and fetches the kernel, where missing.
pub fn prepare() -> Result<()> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "the guest is x86-64 and runs this machine's programs, so this machine must be x86-64 too"
    );
    timeout()?;
    apt::install(PACKAGES)?;
    Image::fetch()
}

/// `cargo xtask vm`.
pub fn run(command: Vec<String>) -> Result<()> {
    root::require("to share this machine's files with the guest")?;
    prepare()?;
    let command = [vec!["env".into()], root::settings(), command].concat();
    Job { folder: env::current_dir()?, keep: Vec::new(), expect_tests: false, command }.run()
}

/// The part that runs as root.
pub fn boot(job: &Job) -> Result<()> {
    interrupt::defer()?;
    let image = Image::open()?;
    let scratch = tempfile::Builder::new().prefix("eniac-vm-").tempdir()?;
    let initramfs = initramfs::build(&image, job, scratch.path()).context("cannot build the initramfs")?;
    let machine = qemu::Machine { kernel: image.kernel(), initramfs, scratch: scratch.path() };
    machine.run(timeout()?)?.verdict(job.expect_tests)
}

fn timeout() -> Result<Duration> {
    let Ok(text) = env::var("ENIAC_VM_TIMEOUT") else { return Ok(DEFAULT_TIMEOUT) };
    let seconds: u32 =
        text.parse().with_context(|| format!("ENIAC_VM_TIMEOUT is {text:?}; give a number of seconds"))?;
    Ok(Duration::from_secs(seconds.into()))
}
