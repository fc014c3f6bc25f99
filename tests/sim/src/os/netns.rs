//! Named network namespaces, as `ip netns` keeps them.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sched::{CloneFlags, setns};

use super::{allow_missing, on_own_thread, tools};

pub const FOLDER: &str = "/run/netns";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Netns(pub String);

impl Netns {
    pub fn path(&self) -> PathBuf {
        Path::new(FOLDER).join(&self.0)
    }

    pub fn exists(&self) -> bool {
        self.path().exists()
    }

    /// Creates it, with the loopback up.
    pub fn create(&self) -> Result<()> {
        tools::run("ip", &["netns", "add", &self.0], "")?;
        self.ip(&["link set lo up".into()])
    }

    /// Makes this the name of the calling thread's namespace.
    pub fn attach(&self) -> Result<()> {
        tools::run("ip", &["netns", "attach", &self.0, &nix::unistd::gettid().to_string()], "").map(drop)
    }

    pub fn remove(&self) -> Result<()> {
        let remove = || -> Result<()> {
            match umount2(&self.path(), MntFlags::MNT_DETACH) {
                // EINVAL: a crash left the file with nothing mounted on it.
                Ok(()) | Err(Errno::ENOENT | Errno::EINVAL) => {
                    Ok(allow_missing(fs::remove_file(self.path()))?)
                }
                Err(error) => Err(error.into()),
            }
        };
        remove().with_context(|| format!("cannot remove the network namespace {}", self.0))
    }

    /// Moves the calling thread in, for good.
    pub fn enter(&self) -> Result<()> {
        let enter = || -> Result<()> { Ok(setns(File::open(self.path())?, CloneFlags::CLONE_NEWNET)?) };
        enter().with_context(|| format!("cannot enter the network namespace {}", self.0))
    }

    pub fn within<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            self.enter()?;
            work()
        })
    }

    pub fn ip(&self, lines: &[String]) -> Result<()> {
        self.within(|| tools::ip(lines))
    }

    pub fn ip6(&self, lines: &[String]) -> Result<()> {
        self.within(|| tools::ip6(lines))
    }

    /// On all its devices, present and future, whatever it inherited from the host.
    pub fn enable_ipv6(&self) -> Result<()> {
        self.sysctls(&[("ipv6/conf/all/disable_ipv6", 0)]).context("the lab needs a kernel with IPv6")
    }

    pub fn sysctls(&self, settings: &[(&str, u32)]) -> Result<()> {
        self.within(|| settings.iter().try_for_each(|(name, value)| tools::sysctl(name, *value)))
    }
}
