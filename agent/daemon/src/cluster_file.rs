//! `cluster.json`, which holds the Node, the ENIConfigs and some Namespaces as they were last seen.
//!
//! With it, an agent that starts during an outage of the API server has the same objects as one that kept running.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use eniac_linux::files;
use eniac_model::cluster::{ClusterEvent, ClusterSnapshot, Object};
use serde::{Deserialize, Serialize};

/// Version 2 adds the Namespaces.
const VERSION: u64 = 2;
const MAX_MIB: u64 = 16;

#[derive(PartialEq, Serialize, Deserialize)]
struct Stored {
    version: u64,
    /// The instance that wrote the file. It is checked because a disk image can carry the file to another instance.
    instance_id: String,
    #[serde(flatten)]
    objects: ClusterSnapshot,
}

pub struct ClusterFile {
    path: PathBuf,
    instance_id: String,
    saved: Option<Stored>,
}

impl ClusterFile {
    /// A file that cannot be used is ignored, since the API server has everything that it held.
    pub fn open(folder: &Path, instance_id: &str, node_name: &str) -> Self {
        let path = folder.join("cluster.json");
        let is_ours = |stored: &Stored| {
            (1..=VERSION).contains(&stored.version)
                && stored.instance_id == instance_id
                && stored.objects.node.name == node_name
        };
        let saved = match files::read(&path, MAX_MIB).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)) {
            Ok(stored) if is_ours(&stored) => Some(stored),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!("{} is ignored: {error}", path.display());
                None
            }
            _ => None,
        };
        Self { path, instance_id: instance_id.into(), saved }
    }

    /// Returns the stored objects, as if the API server had just sent them.
    pub fn events(&self) -> Vec<ClusterEvent> {
        let Some(Stored { objects, .. }) = &self.saved else { return Vec::new() };
        let ClusterSnapshot { node, eniconfigs, namespaces } = objects;
        let objects = eniconfigs.iter().cloned().map(Object::EniConfig).chain([Object::Node(node.clone())]);
        objects
            .map(ClusterEvent::Applied)
            .chain([ClusterEvent::RememberedNamespaces(namespaces.clone())])
            .collect()
    }

    pub fn eniconfig_names(&self) -> Vec<String> {
        self.saved
            .iter()
            .flat_map(|stored| &stored.objects.eniconfigs)
            .map(|config| config.name.clone())
            .collect()
    }

    /// Writes only if the objects have changed. A failure removes the file, since an outdated ENIConfig could put pods
    /// in the wrong subnet.
    pub fn save(&mut self, objects: ClusterSnapshot) -> io::Result<()> {
        let stored = Stored { version: VERSION, instance_id: self.instance_id.clone(), objects };
        if self.saved.take().as_ref() != Some(&stored)
            && let Err(error) = files::replace(&self.path, &serde_json::to_vec(&stored)?, 0o600)
        {
            let _ = fs::remove_file(&self.path);
            return Err(error);
        }
        self.saved = Some(stored);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = include_str!("../fixtures/cluster-v1.json");
    const VERSION_2: &str = include_str!("../fixtures/cluster-v2.json");
    const INSTANCE: &str = "i-0123456789abcdef0";

    fn open(contents: &str, instance_id: &str, node_name: &str) -> ClusterFile {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("cluster.json"), contents).unwrap();
        ClusterFile::open(folder.path(), instance_id, node_name)
    }

    #[test]
    fn both_formats_are_read_without_loss() {
        let with_no_namespaces =
            format!(r#"{},"namespaces":{{}}}}"#, VERSION_1.trim().strip_suffix('}').unwrap());
        for (contents, written) in [(VERSION_1, with_no_namespaces.as_str()), (VERSION_2, VERSION_2.trim())] {
            let file = open(contents, INSTANCE, "node1");
            assert_eq!((file.events().len(), file.eniconfig_names().len()), (3, 1));
            assert_eq!(serde_json::to_string(&file.saved).unwrap(), written);
        }
    }

    #[test]
    fn saved_objects_are_read_back() {
        let stored = open(VERSION_2, INSTANCE, "node1");
        let objects = stored.saved.as_ref().unwrap().objects.clone();
        let folder = tempfile::tempdir().unwrap();
        ClusterFile::open(folder.path(), INSTANCE, "node1").save(objects).unwrap();
        assert_eq!(ClusterFile::open(folder.path(), INSTANCE, "node1").events(), stored.events());
    }

    #[test]
    fn a_truncated_file_or_one_of_another_node_instance_or_version_is_ignored() {
        let version_3 = VERSION_1.replace(r#""version":1"#, r#""version":3"#);
        for (contents, instance_id, node_name) in [
            (VERSION_1, "i-2", "node1"),
            (VERSION_1, INSTANCE, "node2"),
            (&version_3, INSTANCE, "node1"),
            (&VERSION_1[..60], INSTANCE, "node1"),
        ] {
            assert_eq!(open(contents, instance_id, node_name).events(), []);
        }
    }
}
