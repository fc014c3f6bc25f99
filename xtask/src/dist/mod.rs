//! Implements `cargo xtask dist`. For each architecture it makes a tarball to unpack in /usr/local, and an image with
//! the same files in its /usr/local. One image index holds both images. The kubectl plugin has a tarball of its own.

mod archive;
mod bundled;
mod files;
pub mod image;

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, slice};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use tempfile::TempDir;

use crate::architecture::Architecture;
use crate::process::step;
use crate::{cargo, cross, setup, static_link};
use files::{copy, write};
use image::Image;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Packages {
    pub tarball: PathBuf,
    pub image: PathBuf,
}

pub fn run(only: Option<Architecture>, own_plugins: Option<&Path>) -> Result<()> {
    setup::toolchain()?;
    let architectures = only.as_ref().map_or(Architecture::value_variants(), slice::from_ref);
    let plugins = choose_plugins(architectures, own_plugins)?;
    let host_programs = cargo::build()?;
    let folder = host_programs.with_file_name("dist");

    let mut roots = Vec::new();
    let mut packages = Vec::new();
    for (&architecture, plugins) in architectures.iter().zip(&plugins) {
        let programs =
            if architecture.is_foreign() { cross::build(architecture)? } else { host_programs.clone() };
        let root = Root::assemble(architecture, &programs, plugins)?;
        let Packages { tarball, image } = root.package(&folder)?;
        packages.extend([tarball, image, package_kubectl_plugin(architecture, &programs, &folder)?]);
        roots.push(root);
    }
    if only.is_none() {
        let index = folder.join(format!("eniac-{VERSION}-linux.oci.tar"));
        image::write(&roots.iter().map(Root::image).collect::<Vec<_>>(), VERSION, &index)?;
        packages.push(index);
    }

    let mut sums = String::new();
    for file in &packages {
        sums += &format!("{}  {}\n", archive::sha256(file)?, file.file_name().unwrap_or_default().display());
        println!("{}", file.display());
    }
    write(&folder.join("SHA256SUMS"), sums)
}

/// Packages this machine's programs in the folder `programs`, and puts the packages in the sibling folder `dist`.
pub fn package(programs: &Path) -> Result<Packages> {
    let plugins = bundled::plugins(Architecture::HOST)?;
    Root::assemble(Architecture::HOST, programs, &plugins)?.package(&programs.with_file_name("dist"))
}

/// The tarball holds the program and the licence at its top level, as Krew expects.
fn package_kubectl_plugin(architecture: Architecture, programs: &Path, folder: &Path) -> Result<PathBuf> {
    let name = static_link::KUBECTL_PLUGIN;
    let root = tempfile::tempdir()?;
    copy_program(architecture, &programs.join(name), &root.path().join(name))?;
    copy(&bpf_toolchain::workspace().join("LICENSE"), &root.path().join("LICENSE"))?;
    let file = |ending| folder.join(format!("{name}-{VERSION}-linux-{architecture}.{ending}"));
    archive::pack(root.path(), &file("tar"))?;
    archive::compress(&file("tar"))?;
    Ok(file("tar.gz"))
}

/// Returns the folder of CNI plugins for each architecture.
fn choose_plugins(architectures: &[Architecture], own: Option<&Path>) -> Result<Vec<PathBuf>> {
    let choose = |&architecture| match own {
        Some(own) if static_link::is_built_for(&own.join(bundled::PLUGINS[0]), architecture)? => {
            Ok(own.into())
        }
        _ => bundled::plugins(architecture),
    };
    let folders: Vec<PathBuf> = architectures.iter().map(choose).collect::<Result<_>>()?;
    ensure!(
        own.is_none_or(|own| folders.iter().any(|folder| folder == own)),
        "the plugins of --plugins are built for an architecture that is not being packaged"
    );
    Ok(folders)
}

/// The files of the image for one architecture.
struct Root {
    architecture: Architecture,
    folder: TempDir,
}

impl Root {
    fn assemble(architecture: Architecture, programs: &Path, plugins: &Path) -> Result<Self> {
        step(format!("Packaging for {architecture}"));
        let root = Self { architecture, folder: tempfile::tempdir()? };
        install_files(architecture, &root.prefix(), programs, plugins)?;
        bundled::add_tls_roots(root.folder.path())?;
        Ok(root)
    }

    fn prefix(&self) -> PathBuf {
        self.folder.path().join("usr/local")
    }

    fn image(&self) -> Image<'_> {
        Image {
            architecture: self.architecture,
            root: self.folder.path(),
            entrypoint: &["eniac"],
            arguments: &["run"],
        }
    }

    fn package(&self, folder: &Path) -> Result<Packages> {
        fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        let file = |ending| folder.join(format!("eniac-{VERSION}-linux-{}.{ending}", self.architecture));
        archive::pack(&self.prefix(), &file("tar"))?;
        archive::compress(&file("tar"))?;
        image::write(&[self.image()], VERSION, &file("oci.tar"))?;
        Ok(Packages { tarball: file("tar.gz"), image: file("oci.tar") })
    }
}

fn install_files(architecture: Architecture, prefix: &Path, programs: &Path, plugins: &Path) -> Result<()> {
    // The agent installs the plugins that it finds in its own folder. That folder is not on the PATH.
    let own_programs = static_link::NODE_PROGRAMS.map(|name| (programs, name));
    for (folder, name) in own_programs.into_iter().chain(bundled::PLUGINS.map(|name| (plugins, name))) {
        copy_program(architecture, &folder.join(name), &prefix.join("lib/eniac").join(name))?;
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
    let [own, third_party] = bundled::LICENCES;
    copy(&plugins.join(own), &licences.join(own))?;
    if plugins.join(third_party).exists() {
        copy(&plugins.join(third_party), &licences.join(third_party))?;
    }
    Ok(())
}

fn copy_program(architecture: Architecture, program: &Path, target: &Path) -> Result<()> {
    ensure!(
        static_link::is_static(program)?,
        "{} is linked dynamically, so not every machine could run it; use a static build",
        program.display()
    );
    ensure!(
        static_link::is_built_for(program, architecture)?,
        "{} is not built for {architecture}",
        program.display()
    );
    copy(program, target)
}
