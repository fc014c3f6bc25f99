//! The Linux facilities that a lab is made of.

pub mod bpf;
pub mod mounts;
pub mod netns;
pub mod packet;
pub mod process;
pub mod tools;

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow};

/// Runs `work` on a thread of its own, so that the namespaces it enters end with it.
/// Programs that it starts, and sockets that it opens, are in those namespaces.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("a worker thread panicked"))?
}

/// Replaces the file in one step, so that no reader sees half of it.
pub fn write_atomically(path: &Path, content: &str) -> Result<()> {
    let write = || -> io::Result<()> {
        let folder = path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut file = tempfile::Builder::new().suffix(".tmp").tempfile_in(folder)?;
        file.write_all(content.as_bytes())?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// For removals: what is already gone is no failure.
pub fn allow_missing(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The names in a folder, sorted. A missing folder has none.
pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
