//! `cargo xtask dist`: a tarball to unpack in /usr/local, and an image that holds the same files there.

mod archive;
mod bundled;
pub mod image;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::process::step;
use crate::{cargo, setup, static_link};
use image::Image;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Packages {
    pub tarball: PathBuf,
    pub image: PathBuf,
}

pub fn run(plugins: Option<PathBuf>) -> Result<()> {
    setup::toolchain()?;
    let plugins = plugins.map_or_else(bundled::plugins, Ok)?;
    let Packages { tarball, image } = package_with(&cargo::build()?, &plugins)?;
    println!("{}\n{}", tarball.display(), image.display());
    Ok(())
}

/// Packs the programs that are in this folder, into `dist` beside it.
pub fn package(programs: &Path) -> Result<Packages> {
    package_with(programs, &bundled::plugins()?)
}

fn package_with(programs: &Path, plugins: &Path) -> Result<Packages> {
    step("Packaging");
    let root = tempfile::tempdir()?;
    let prefix = root.path().join("usr/local");
    lay_out(&prefix, programs, plugins)?;
    bundled::add_tls_roots(root.path())?;

    let folder = programs.with_file_name("dist");
    fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    let file = |ending| folder.join(format!("eniac-{VERSION}-linux-{}.{ending}", image::architecture()));
    let packages = Packages { tarball: file("tar.gz"), image: file("oci.tar") };
    archive::pack(&prefix, &file("tar"))?;
    archive::compress(&file("tar"))?;
    let image = Image { root: root.path(), tag: VERSION, entrypoint: &["eniac"], arguments: &["run"] };
    image::write(&image, &packages.image)?;

    let mut sums = String::new();
    for file in [&packages.tarball, &packages.image] {
        sums += &format!("{}  {}\n", archive::sha256(file)?, file.file_name().unwrap_or_default().display());
    }
    write(&folder.join("SHA256SUMS"), sums)?;
    Ok(packages)
}

fn lay_out(prefix: &Path, programs: &Path, plugins: &Path) -> Result<()> {
    // The agent installs the plugins that it finds beside itself, which are kept off the PATH.
    let own = static_link::PROGRAMS.map(|name| (programs, name));
    for (folder, name) in own.into_iter().chain(bundled::PLUGINS.map(|name| (plugins, name))) {
        let program = folder.join(name);
        ensure!(
            static_link::is_static(&program)?,
            "{} is linked dynamically, so not every node could run it; use a static build",
            program.display()
        );
        copy(&program, &prefix.join("lib/eniac").join(name))?;
    }
    fs::create_dir(prefix.join("bin"))?;
    symlink("../lib/eniac/eniac", prefix.join("bin/eniac"))?;

    for (source, target) in [
        ("deploy/eniac.service", "lib/systemd/system/eniac.service"),
        ("deploy/NOTICE", "share/doc/eniac/NOTICE"),
        ("LICENSE", "share/doc/eniac/LICENSE"),
        ("ebpf/LICENSE-GPL-2.0", "share/doc/eniac/LICENSE-GPL-2.0"),
    ] {
        copy(&bpf_toolchain::workspace().join(source), &prefix.join(target))?;
    }
    let licences = prefix.join("share/doc/eniac/cni-plugins");
    copy(&plugins.join("LICENSE"), &licences.join("LICENSE"))?;
    for name in ["thirdparty-licenses.txt"].into_iter().filter(|name| plugins.join(name).exists()) {
        copy(&plugins.join(name), &licences.join(name))?;
    }
    Ok(())
}

fn copy(source: &Path, target: &Path) -> Result<()> {
    create_parent(target)?;
    fs::copy(source, target).map(drop).with_context(|| format!("cannot copy {}", source.display()))
}

fn write(file: &Path, contents: String) -> Result<()> {
    create_parent(file)?;
    fs::write(file, contents).with_context(|| format!("cannot write {}", file.display()))
}

fn create_parent(file: &Path) -> Result<()> {
    Ok(file.parent().map_or(Ok(()), fs::create_dir_all)?)
}
