//! The file in which `ipam`'s record outlives the agent.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use eniac_cni::protocol::Problem;
use eniac_ipam::{Record, Time};
use serde::{Deserialize, Serialize};

use crate::files;

const VERSION: u64 = 1;
/// The most pods, with the longest names, take a third of this.
const MOST_MIB: u64 = 32;

#[derive(Serialize, Deserialize)]
struct Stored<Text, Body> {
    version: u64,
    instance_id: Text,
    record: Body,
}

/// What every format has.
#[derive(Deserialize)]
struct Versioned {
    version: u64,
}

pub struct Checkpoint {
    path: PathBuf,
    instance_id: String,
    saved: Vec<u8>,
}

/// With the stored record, and a notice if there was a file that could not be used.
type Opened = (Checkpoint, Record, Option<Problem>);

impl Checkpoint {
    pub fn open(folder: &Path, instance_id: &str, now: Time) -> Result<Opened, Problem> {
        files::check_is_own_folder(folder)?;
        let path = folder.join("checkpoint.json");
        let checkpoint = Self { path, instance_id: instance_id.to_owned(), saved: Vec::new() };
        let shown = checkpoint.path.display().to_string();
        let bytes = match files::read(&checkpoint.path, MOST_MIB) {
            Ok(bytes) => Ok(bytes),
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(error),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok((checkpoint, Record::default(), None));
            }
            Err(error) => {
                return Err(unusable_folder(format!("the checkpoint {shown} cannot be read: {error}")));
            }
        };

        let version =
            bytes.iter().find_map(|bytes| Some(serde_json::from_slice::<Versioned>(bytes).ok()?.version));
        if let Some(version) = version.filter(|version| *version > VERSION) {
            return Err(Problem::new(
                format!(
                    "the checkpoint {shown} has format {version}, and this eniac reads only up to {VERSION}"
                ),
                "Run the release that wrote it. Or move it away, and eniac rebuilds it from the kernel and EC2.",
            ));
        }
        let fault = match bytes
            .and_then(|bytes| Ok(serde_json::from_slice::<Stored<String, Record>>(&bytes)?))
        {
            Ok(stored) if stored.instance_id == instance_id => return Ok((checkpoint, stored.record, None)),
            Ok(stored) => format!("was written on another instance, {:?}", stored.instance_id),
            Err(error) => format!("is corrupt ({error})"),
        };
        let kept = checkpoint.path.with_extension(format!("rejected-{}", now.0));
        (fs::rename(&checkpoint.path, &kept)).map_err(|error| {
            unusable_folder(format!("the checkpoint {shown} {fault}, and cannot be moved aside: {error}"))
        })?;
        let notice = Problem::new(
            format!("the checkpoint {shown} {fault}, so eniac has rebuilt it from the kernel and EC2"),
            format!(
                "Running pods keep their addresses. Check the disk and the image, then delete {}.",
                kept.display()
            ),
        );
        Ok((checkpoint, Record::default(), Some(notice)))
    }

    /// Returns once `record` is on the disk. An unchanged one is not written again.
    pub fn save(&mut self, record: &Record) -> Result<(), Problem> {
        let failed = |error: &dyn std::fmt::Display| {
            unusable_folder(format!("the checkpoint {} cannot be written: {error}", self.path.display()))
        };
        let stored = Stored { version: VERSION, instance_id: &self.instance_id, record };
        let bytes = serde_json::to_vec(&stored).map_err(|error| failed(&error))?;
        if bytes != self.saved {
            files::replace(&self.path, &bytes, 0o600).map_err(|error| failed(&error))?;
            self.saved = bytes;
        }
        Ok(())
    }
}

fn unusable_folder(cause: String) -> Problem {
    Problem::new(
        cause,
        "Free space on that disk and make the folder writable, or set ENIAC_STATE_DIR to another.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../fixtures/checkpoint-v1.json");

    fn open(contents: &str) -> (tempfile::TempDir, Result<Opened, Problem>) {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("checkpoint.json"), contents).unwrap();
        let opened = Checkpoint::open(folder.path(), "i-0123456789abcdef0", Time(7));
        (folder, opened)
    }

    #[test]
    fn format_1_opens_whole() {
        let (folder, opened) = open(VERSION_1);
        let (mut checkpoint, record, notice) = opened.unwrap();
        assert_eq!(notice, None);
        checkpoint.save(&record).unwrap();
        let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(
            json(&fs::read_to_string(folder.path().join("checkpoint.json")).unwrap()),
            json(VERSION_1)
        );
    }

    #[test]
    fn a_file_that_cannot_be_used_is_kept_aside() {
        let foreign = VERSION_1.replace("i-0123456789abcdef0", "i-other");
        for (contents, cause) in [
            ("", "corrupt"),
            (&VERSION_1[..200], "corrupt"),
            ("[]", "corrupt"),
            (&foreign, "another instance"),
        ] {
            let (folder, opened) = open(contents);
            let (_, record, notice) = opened.unwrap();
            assert_eq!(record, Record::default());
            assert!(notice.unwrap().cause.contains(cause));
            assert_eq!(fs::read_to_string(folder.path().join("checkpoint.rejected-7")).unwrap(), contents);
        }
    }

    #[test]
    fn a_newer_format_is_refused_and_left_alone() {
        let contents = r#"{"version":2,"something":"else"}"#;
        let (folder, opened) = open(contents);
        assert!(opened.is_err_and(|problem| problem.cause.contains("format 2")));
        assert_eq!(fs::read_to_string(folder.path().join("checkpoint.json")).unwrap(), contents);
    }
}
