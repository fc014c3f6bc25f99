//! A node's own view of the file system. Every mount is made in a private namespace, none on the host.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};

use super::netns::{self, Netns};

const NONE: Option<&str> = None;

/// The host folders behind a node's mounts.
pub struct Backing<'a> {
    pub lab: &'a Path,
    pub state: &'a Path,
    pub logs: &'a Path,
}

/// Builds a node's mount namespace, which lasts for as long as the returned file is open.
pub fn create(network: &Netns, backing: &Backing) -> Result<File> {
    network.within(|| {
        isolate()?;
        fresh("bpf", Path::new("/sys/fs/bpf"))?;
        private_var_lib(backing.state)?;
        if Path::new("/var/log").is_dir() {
            bind(backing.logs, Path::new("/var/log"))?;
        }
        private_run(backing.lab)?;
        File::open("/proc/thread-self/ns/mnt").context("cannot hold the node's mount namespace")
    })
}

/// Gives the calling thread mounts of its own, with a sysfs that shows its network namespace.
pub fn isolate() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    // A slave sees the namespaces of pods that come later, and sends nothing back.
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)
        .context("cannot detach from the host's mounts; in a chroot, make its root a mount point")?;
    fresh("sysfs", Path::new("/sys"))
}

/// Moves the calling thread in, for good, keeping its working directory if that exists there.
pub fn enter(namespace: &File) -> Result<()> {
    let folder = std::env::current_dir();
    unshare(CloneFlags::CLONE_FS)?;
    setns(namespace, CloneFlags::CLONE_NEWNS).context("cannot enter the node's mount namespace")?;
    if let Some(folder) = folder.ok().filter(|folder| folder.is_dir()) {
        std::env::set_current_dir(folder)?;
    }
    Ok(())
}

/// The host may lack /var/lib/eniac and be read-only, so /var/lib is rebuilt on a tmpfs.
fn private_var_lib(state: &Path) -> Result<()> {
    let folder = Path::new("/var/lib");
    let original = Held::open(folder)?;
    fresh("tmpfs", folder)?;
    for entry in fs::read_dir(original.path())? {
        let entry = entry?;
        let (kind, target) = (entry.file_type()?, folder.join(entry.file_name()));
        if entry.file_name() == "eniac" || entry.file_name() == "cni" {
            continue;
        } else if kind.is_symlink() {
            symlink(fs::read_link(entry.path())?, target)?;
        } else if kind.is_dir() {
            bind(&entry.path(), &target)?;
        }
    }
    bind(state, &folder.join("eniac"))
}

fn private_run(lab: &Path) -> Result<()> {
    let (held_lab, held_namespaces) = (Held::open(lab)?, Held::open(Path::new(netns::FOLDER))?);
    fresh("tmpfs", Path::new("/run"))?;
    bind(&held_namespaces.path(), Path::new(netns::FOLDER))?;
    bind(&held_lab.path(), lab)?;
    // The CNI plugin is installed in the lab's folder, and many hosts mount /run noexec.
    mount(NONE, lab, NONE, MsFlags::MS_BIND | MsFlags::MS_REMOUNT, NONE)
        .context("cannot allow programs to run from the lab's folder")?;
    if fs::symlink_metadata("/var/run").is_ok_and(|found| found.is_dir()) {
        bind(Path::new("/run"), Path::new("/var/run"))?;
    }
    Ok(())
}

/// A folder that stays reachable after something is mounted over it.
struct Held(File);

impl Held {
    fn open(folder: &Path) -> Result<Self> {
        File::open(folder).map(Self).with_context(|| format!("cannot open {}", folder.display()))
    }

    fn path(&self) -> PathBuf {
        format!("/proc/thread-self/fd/{}", self.0.as_raw_fd()).into()
    }
}

fn fresh(kind: &str, target: &Path) -> Result<()> {
    let options = (kind == "tmpfs").then_some("mode=755");
    mount(Some(kind), target, Some(kind), MsFlags::empty(), options)
        .with_context(|| format!("cannot mount {kind} on {}", target.display()))
}

fn bind(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target)?;
    mount(Some(source), target, NONE, MsFlags::MS_BIND | MsFlags::MS_REC, NONE)
        .with_context(|| format!("cannot bind a folder to {}", target.display()))
}
