//! Builds the guest's initramfs. It holds busybox, the modules that mount this machine's files, and the job.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Image, Job, userland};
use crate::process::{self, Run};

/// The modules that mount this machine's files. The guest then loads all other modules on demand.
const BOOT_MODULES: [&str; 3] = ["virtio_pci", "virtiofs", "overlay"];

pub fn build(image: &Image, job: &Job, scratch: &Path) -> Result<PathBuf> {
    let tree = scratch.join("tree");
    fs::create_dir_all(tree.join("modules"))?;
    fs::copy(image.busybox(), tree.join("busybox"))?;
    for (position, module) in image.load_order(&BOOT_MODULES)?.iter().enumerate() {
        // With these options xz copies an uncompressed module unchanged.
        let plain = File::create(tree.join(format!("modules/{position:02}.ko")))?;
        process::command("xz")
            .args(["--decompress", "--force", "--stdout"])
            .arg(module)
            .stdout(plain)
            .run()?;
    }
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;
    fs::write(tree.join("job.sh"), include_str!("job.sh"))?;
    fs::write(tree.join("settings"), settings(image, job)?)?;

    let archive = scratch.join("initramfs");
    let script = "find . | cpio --quiet --create --format=newc";
    process::command("sh").current_dir(&tree).args(["-c", script]).stdout(File::create(&archive)?).run()?;
    Ok(archive)
}

/// Returns the shell variables for init.sh and job.sh. Lists are quoted twice, for `eval set --`.
fn settings(image: &Image, job: &Job) -> Result<String> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let list = |words: &[String]| words.iter().map(|word| quote(word)).collect::<Vec<_>>().join(" ");
    // Before the guest switches roots, an absolute symbolic link would point outside the shared file system.
    let real = |path: &Path| fs::canonicalize(path).map(|path| text(&path));
    let keep =
        [bpf_toolchain::workspace(), &job.folder].into_iter().chain(job.keep.iter().map(PathBuf::as_path));
    let variables = [
        ("linux", job.linux.to_string()),
        ("root", real(&userland::folder(job.architecture)?)?),
        ("modules", real(&image.modules())?),
        ("folder", text(&job.folder)),
        ("keep", list(&keep.map(real).collect::<Result<Vec<_>, _>>()?)),
        ("command", list(&job.command)),
    ];
    Ok(variables.map(|(name, value)| format!("{name}={}\n", quote(&value))).concat())
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_that_is_quoted_twice_is_unchanged_after_eval() {
        let word = "it's \"$HOME\" `id` \\ *\n;";
        let script = format!("list={}; eval \"set -- $list\"; printf %s \"$1\"", quote(&quote(word)));
        assert_eq!(process::command("sh").args(["-c", &script]).read().unwrap(), word);
    }
}
