//! Unpacks the programs that `eniac-sim cluster up` runs under target/tools. They are not installed, because
//! installing containerd would start it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::Result;

use super::apt::{self, Package};
use super::{conda, fetched};
use crate::architecture::Architecture;
use crate::dist::image::{self, Image};

const CONDA: [&str; 5] = [
    "kubernetes-server=1.34.3",
    "kubernetes-node=1.34.3",
    "kubernetes-client=1.34.3",
    "etcd=3.4.16",
    "kubernetes-helm=4.2.0",
];
const DEBIAN: [&str; 3] = ["containerd", "runc", "busybox-static"];

pub fn install() -> Result<()> {
    apt::install(&[Package { name: "openssl", provides: "openssl" }])?;
    let contents = [&CONDA[..], &DEBIAN[..]].concat().join(", ");
    fetched::folder("kubernetes", &contents, |folder| {
        conda::install(folder, &CONDA)?;
        let debian = folder.join("debian");
        apt::unpack_all(&DEBIAN, &debian)?;
        for program in
            ["bin/containerd", "bin/containerd-shim-runc-v2", "bin/ctr", "sbin/runc"].map(Path::new)
        {
            let name = program.file_name().unwrap_or_default();
            fs::rename(debian.join("usr").join(program), folder.join("bin").join(name))?;
        }
        write_busybox_image(&debian.join("bin/busybox"), &folder.join("busybox.oci.tar"))?;
        Ok(fs::remove_dir_all(debian)?)
    })?;
    Ok(())
}

/// Writes the image that is used for every pod's sandbox and for the tests' containers.
fn write_busybox_image(busybox: &Path, file: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    let bin = root.path().join("bin");
    fs::create_dir(&bin)?;
    fs::copy(busybox, bin.join("busybox"))?;
    ["sh", "sleep", "httpd"].iter().try_for_each(|name| symlink("busybox", bin.join(name)))?;
    let pause = ["sh", "-c", "trap 'exit 0' TERM INT; sleep 2147483647 & wait"];
    let image =
        Image { architecture: Architecture::HOST, root: root.path(), entrypoint: &pause, arguments: &[] };
    image::write(&[image], "1", file)
}
