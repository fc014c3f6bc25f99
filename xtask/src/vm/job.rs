//! Describes a command to run in a guest, and passes it to the xtask process that runs as root.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;

use super::Linux;
use crate::architecture::Architecture;
use crate::{failures, root};

#[derive(clap::Args)]
pub struct Job {
    #[arg(long)]
    pub linux: Linux,
    #[arg(long)]
    pub architecture: Architecture,
    /// The working directory in the guest.
    #[arg(long)]
    pub folder: PathBuf,
    /// Folders of this machine that the guest must see even if they are under /tmp or /run. The checkout is always kept
    /// visible.
    #[arg(long)]
    pub keep: Vec<PathBuf>,
    /// Fail unless libtest reports at least one test passed.
    #[arg(long)]
    pub expect_tests: bool,
    #[arg(last = true)]
    pub command: Vec<String>,
}

impl Job {
    /// Runs the job through the hidden task `boot`, because virtiofsd works only as root. The caller must have
    /// called `vm::prepare`.
    pub fn run(self) -> Result<()> {
        root::xtask(self.into_arguments())
    }

    /// Like [`Self::run`], for a job that runs tests. The guest's console is copied to `shown`.
    pub fn run_tests(self, shown: &mut impl Write) -> Result<()> {
        failures::run_task_into(&mut root::xtask_command(self.into_arguments())?, shown)
    }

    fn into_arguments(self) -> Vec<OsString> {
        let mut args: Vec<OsString> = vec!["boot".into(), "--folder".into(), self.folder.into()];
        args.push(format!("--linux={}", self.linux).into());
        args.push(format!("--architecture={}", self.architecture).into());
        args.extend(self.keep.into_iter().flat_map(|folder| ["--keep".into(), folder.into()]));
        if self.expect_tests {
            args.push("--expect-tests".into());
        }
        args.push("--".into());
        args.extend(self.command.into_iter().map(OsString::from));
        args
    }
}
