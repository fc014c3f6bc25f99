//! Reads the small files in which the kernel describes devices. What cannot be read is left out, since the node works
//! without it.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use eniac_model::hardware::Counters;

/// Returns the name and the path of each entry of a folder.
pub fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

pub fn read<T: FromStr>(path: &Path) -> Option<T> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

/// Reads a folder that has one file for each counter.
pub fn counters(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Counters {
    let wanted = entries(folder).filter(|(name, _)| is_wanted(name));
    wanted.filter_map(|(name, path)| Some((name, read(&path)?))).collect()
}
