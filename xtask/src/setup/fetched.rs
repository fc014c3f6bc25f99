//! Folders under target/tools that are filled once.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process::step;

/// Has `fill` make the folder, unless it is there with the same `contents`, which name what it holds.
pub fn folder(name: &str, contents: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = bpf_toolchain::tools().join(name);
    // Written last, so that an interrupted download is never taken for a whole one.
    let stamp = folder.join("stamp");
    if !fs::read_to_string(&stamp).is_ok_and(|found| found == contents) {
        step(format!("Fetching {contents}"));
        if folder.exists() {
            fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
        }
        fs::create_dir_all(bpf_toolchain::tools())?;
        fill(&folder)?;
        fs::write(&stamp, contents).with_context(|| format!("cannot write {}", stamp.display()))?;
    }
    Ok(folder)
}
