//! Unpacks Debian's cloud kernel and a static busybox under target/tools.
//!
//! Installing them would change how this machine boots.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Linux;
use crate::architecture::Architecture;
use crate::process::{self, Run, step};
use crate::setup::apt;

pub struct Image {
    root: PathBuf,
    /// The kernel release, as `uname -r` prints it.
    pub release: String,
}

impl Image {
    pub fn fetch(linux: Linux, architecture: Architecture) -> Result<()> {
        if Self::open(linux, architecture).is_ok() {
            return Ok(());
        }
        ensure!(
            apt::is_available(),
            "the guest's kernel comes from Debian 12 through apt; run this on Debian 12"
        );
        step(format!("Fetching Linux {linux} for {architecture}"));
        // apt's lists may be absent, or name a kernel that has been removed from the archive.
        if download(linux, architecture).is_err() {
            apt::update(architecture)?;
            download(linux, architecture)?;
        }
        Ok(())
    }

    pub fn open(linux: Linux, architecture: Architecture) -> Result<Self> {
        let image = Self::at(&location(linux, architecture))?;
        ensure!(
            image.kernel().is_file() && image.busybox().is_file(),
            "{} is incomplete",
            image.root.display()
        );
        Ok(image)
    }

    fn at(root: &Path) -> Result<Self> {
        let absent = || format!("{} holds no kernel modules", root.display());
        let entry =
            fs::read_dir(root.join("lib/modules")).with_context(absent)?.next().with_context(absent)??;
        Ok(Self { root: root.into(), release: entry.file_name().to_string_lossy().into() })
    }

    pub fn kernel(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn busybox(&self) -> PathBuf {
        self.root.join("bin/busybox")
    }

    pub fn modules(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.release)
    }

    /// The files to load for the modules `names`, with each module after its dependencies.
    pub fn load_order(&self, names: &[&str]) -> Result<Vec<PathBuf>> {
        let answer = process::command("modprobe")
            .args(["--show-depends", "--all", "--config", "/dev/null", "--set-version", &self.release])
            .arg("--dirname")
            .arg(&self.root)
            .args(names)
            .read()?;
        let mut files = Vec::new();
        for file in answer.lines().filter_map(|line| line.trim().strip_prefix("insmod ")).map(PathBuf::from) {
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

fn location(linux: Linux, architecture: Architecture) -> PathBuf {
    bpf_toolchain::tools().join(format!("linux-{linux}-{architecture}"))
}

fn download(linux: Linux, architecture: Architecture) -> Result<()> {
    let meta_package = match linux {
        Linux::V6_1 => format!("linux-image-cloud-{architecture}"),
        Linux::V6_12 => format!("linux-image-6.12-cloud-{architecture}"),
    };
    let offered = apt::dependencies(&meta_package, architecture).unwrap_or_default();
    let package = offered.iter().find(|name| name.starts_with(&format!("linux-image-{linux}.")));
    let package = package.with_context(|| {
        format!("apt's {meta_package} is not Linux {linux} (it offers {offered:?}); run this on Debian 12")
    })?;

    // The folder is renamed only when it is complete, so that an interrupted download is never used.
    let complete = location(linux, architecture);
    let staging = complete.with_added_extension("partial");
    for folder in [&staging, &complete].into_iter().filter(|folder| folder.exists()) {
        fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    fs::create_dir_all(&staging).with_context(|| format!("cannot create {}", staging.display()))?;
    apt::unpack(&[package, "busybox-static"], architecture, &staging)?;
    // The package's install script would generate the module index, but unpacking does not run that script.
    process::command("depmod").arg("--basedir").arg(&staging).arg(Image::at(&staging)?.release).run()?;
    fs::rename(&staging, &complete).with_context(|| format!("cannot create {}", complete.display()))
}
