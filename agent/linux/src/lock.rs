//! File locks that keep two processes from doing the same job on a node.

use std::fs::{File, Permissions, TryLockError};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use eniac_model::Problem;

use crate::files;

const FOLDER: &str = "/run/eniac";
/// The name of the lock that the agent holds for as long as it runs.
pub const AGENT: &str = "eniac";

/// Takes the agent's lock, which makes the caller the only eniac on this node.
pub fn take_agent_lock() -> Result<File, Problem> {
    take(AGENT, "another eniac is running on this node")
}

/// Takes a lock, or fails with the cause `if_taken` if another process holds it.
pub fn take(name: &str, if_taken: &str) -> Result<File, Problem> {
    try_take(name)?.ok_or_else(|| Problem::new(if_taken, "Stop it first."))
}

/// Returns `None` if another process holds the lock. The kernel releases a lock however its process ends.
pub fn try_take(name: &str) -> Result<Option<File>, Problem> {
    let lock = open(name)?;
    match lock.try_lock() {
        Ok(()) => Ok(Some(lock)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(failed(error)),
    }
}

/// Takes a lock that other callers of this function can hold too. It waits while [`try_take`] holds the lock.
pub fn share(name: &str) -> Result<File, Problem> {
    let lock = open(name)?;
    lock.lock_shared().map_err(failed).map(|()| lock)
}

fn open(name: &str) -> Result<File, Problem> {
    let folder = Path::new(FOLDER);
    files::create_folder(folder, 0o700).map_err(failed)?;
    let path = folder.join(format!("{name}.lock"));
    let lock =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path).map_err(failed)?;
    files::check_is_own_folder(folder)?;
    // Any user who can read the file can take the lock, and so keep eniac from starting.
    lock.set_permissions(Permissions::from_mode(0o600)).map_err(failed)?;
    Ok(lock)
}

fn failed(error: std::io::Error) -> Problem {
    Problem::new(format!("could not use {FOLDER}: {error}"), "Run eniac as root, with /run writable.")
}
