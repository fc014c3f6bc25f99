//! The control groups that a node's kubelet takes for the whole machine's.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::lab::Lab;
use crate::os::{allow_missing, names_in, write_atomically};

const ROOT: &str = "/sys/fs/cgroup";
/// A node's processes go on dying for a while after its first one is killed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Makes a group in each hierarchy.
pub fn create(lab: &Lab, node: &str) -> Result<Vec<PathBuf>> {
    let groups: Vec<_> =
        parents()?.iter().map(|parent| parent.join(format!("eniac-sim.{}.{node}", lab.name))).collect();
    // Claimed first, so that `down` finds them after a crash at any point.
    write_atomically(&claims(lab).join(node), &serde_json::to_string(&groups)?)?;
    for group in &groups {
        fs::create_dir(group).with_context(|| {
            format!("cannot make {}; use a VM or a privileged container", group.display())
        })?;
        // In version 1, a new cpuset is empty and takes no process.
        for name in ["cpuset.cpus", "cpuset.mems"].into_iter().filter(|_| group.join("tasks").exists()) {
            if let Ok(inherited) = fs::read(group.with_file_name(name)) {
                fs::write(group.join(name), inherited)?;
            }
        }
    }
    Ok(groups)
}

/// In version 1, this process's own groups, so that its limits hold. Version 2 lets only the root have both
/// processes and children with controllers.
fn parents() -> Result<Vec<PathBuf>> {
    if let Ok(enabled) = fs::read_to_string(Path::new(ROOT).join("cgroup.subtree_control")) {
        for controller in ["cpu", "cpuset", "memory", "pids"] {
            ensure!(
                enabled.split_whitespace().any(|it| it == controller),
                "kubelet needs the {controller} controller; run `echo +{controller} >{ROOT}/cgroup.subtree_control`"
            );
        }
        return Ok(vec![ROOT.into()]);
    }
    let parent = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        let hierarchy =
            if controllers.is_empty() { "unified" } else { controllers.trim_start_matches("name=") };
        Some(Path::new(ROOT).join(hierarchy).join(path)).filter(|folder| folder.is_dir())
    };
    Ok(fs::read_to_string("/proc/self/cgroup")?.lines().filter_map(parent).collect())
}

/// Also waits for the nodes' processes to be gone, since a group that holds one cannot be removed.
pub fn remove(lab: &Lab) -> Result<()> {
    let deadline = Instant::now() + EXIT_TIMEOUT;
    for node in names_in(&claims(lab)).iter().filter(|name| !name.ends_with(".tmp")) {
        for group in serde_json::from_slice::<Vec<PathBuf>>(&fs::read(claims(lab).join(node))?)? {
            while let Err(error) = allow_missing(remove_tree(&group)) {
                let may_pass = error.kind() == ErrorKind::ResourceBusy && Instant::now() < deadline;
                ensure!(may_pass, "cannot remove {}: {error}", group.display());
                sleep(Duration::from_millis(20));
            }
        }
    }
    Ok(())
}

fn remove_tree(group: &Path) -> io::Result<()> {
    for child in fs::read_dir(group)?.flatten().filter(|entry| entry.path().is_dir()) {
        allow_missing(remove_tree(&child.path()))?;
    }
    fs::remove_dir(group)
}

fn claims(lab: &Lab) -> PathBuf {
    lab.folder.join("cgroups")
}
