//! A folder of manifests, which stands in for the API server on a node that has none.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use eniac_model::Problem;
use eniac_model::cluster::{ClusterEvent, Kind, Node, Object};
use eniac_model::policy::{Namespace, PolicyKind};
use eniac_model::team::EniConfigChoice;

use crate::manifest;

/// The folder's size is limited because every entry is checked five times a second.
const MAX_ENTRIES: usize = 10_000;
/// Every kind of policy has this in its name.
const POLICY_WORD: &[u8] = b"networkpolic";
/// The letters of the annotation by which a Namespace chooses an ENIConfig.
const TEAM_WORD: &[u8] = b"eniacioeniconfig";

/// A file's inode, size and change time. One of them changes whenever the contents do.
type Stamp = (u64, u64, i64, i64);

#[derive(Default)]
struct File {
    stamp: Stamp,
    /// The objects from the last time that the file could be read, so that a mistake in an edit changes nothing.
    objects: Vec<Object>,
    fault: Option<String>,
    /// The file has been unreadable since the agent started, and may hold a policy that was enforced until then.
    hides_policies: bool,
    /// The file is unreadable, and may hold a Namespace that chooses an ENIConfig and is not among `objects`.
    hides_teams: bool,
}

/// The objects in the folder that concern this node, and the problems with them.
#[derive(Default)]
struct Contents {
    objects: BTreeMap<(Kind, String), Object>,
    problems: Vec<Problem>,
    /// The problem because of which some policies may be missing.
    policy_outage: Option<Problem>,
    /// The problem because of which some Namespaces may be missing.
    namespace_outage: Option<Problem>,
}

pub struct Folder {
    path: PathBuf,
    /// This node's name. If it is `None`, the folder's only Node is assumed to be this node.
    node_name: Option<String>,
    files: BTreeMap<PathBuf, File>,
    /// The folder's own stamp at the last poll. It changes when a file is added, removed or replaced.
    stamp: Option<Stamp>,
    /// Why the folder itself could not be read the last time.
    fault: Option<String>,
    /// Whether the folder has ever been listed.
    is_listed: bool,
    /// This node's Node. It is kept while its file is missing, as happens for a moment when some editors save.
    node: Option<Node>,
    /// The contents as of the last poll, against which the next poll finds its changes.
    reported: Contents,
}

impl Folder {
    pub fn new(path: PathBuf, node_name: Option<String>) -> Self {
        Self {
            path,
            node_name,
            files: BTreeMap::new(),
            stamp: None,
            fault: None,
            is_listed: false,
            node: None,
            reported: Contents::default(),
        }
    }

    /// Returns what has changed since the last call. Only the files that have changed are parsed.
    pub fn poll(&mut self) -> Vec<ClusterEvent> {
        let (has_new_files, fault) = match self.refresh() {
            Ok(has_changed) => (has_changed, None),
            Err(error) => (false, Some(error.to_string())),
        };
        if !has_new_files && fault == self.fault {
            return Vec::new();
        }
        self.fault = fault;
        let contents = self.contents();
        let changes = contents.changes_since(&self.reported);
        self.reported = contents;
        changes
    }

    /// Whether a Namespace may have been added or changed since the last poll. This is much quicker than a poll.
    pub fn may_have_new_namespaces(&self) -> bool {
        let has_namespace =
            |file: &File| file.objects.iter().any(|object| matches!(object, Object::Namespace(_)));
        let mut with_namespaces = self.files.iter().filter(|(_, file)| has_namespace(file));
        stamp_at(&self.path) != self.stamp
            || with_namespaces.any(|(path, file)| stamp_at(path) != Some(file.stamp))
    }

    fn contents(&mut self) -> Contents {
        let mut problems = Vec::new();
        if let Some(fault) = &self.fault {
            let cause = format!("the folder of manifests {} cannot be read: {fault}", self.path.display());
            problems.push(Problem::new(cause, "Create it, or correct --manifests."));
        }
        let mut policy_outage = problems.first().filter(|_| !self.is_listed).cloned();
        let mut namespace_outage = None;
        let node_problem = self.find_node().err();
        let node_name = self.node_name.as_ref().or(self.node.as_ref().map(|node| &node.name));
        let mut objects = BTreeMap::new();
        if let Some(node) = &self.node {
            objects.insert((Kind::Node, String::new()), Object::Node(node.clone()));
        }
        for (path, file) in &self.files {
            if let Some(fault) = &file.fault {
                let cause = format!("{} cannot be used: {fault}", path.display());
                let fix = if file.objects.is_empty() {
                    "Correct it, or remove it."
                } else {
                    "Correct it. Until then eniac uses its last valid contents."
                };
                problems.push(Problem::new(cause, fix));
                if file.hides_policies {
                    policy_outage = problems.last().cloned();
                }
                if file.hides_teams {
                    namespace_outage = problems.last().cloned();
                }
            }
            for object in &file.objects {
                let mut define_once = |kind: Kind, name: &str| {
                    if objects.entry((kind, name.to_owned())).or_insert_with(|| object.clone()) != object {
                        problems.push(Problem::new(
                            format!("{} defines {} {name:?} a second time", path.display(), kind.name()),
                            "Remove one definition. Until then eniac uses the one whose file name sorts first.",
                        ));
                    }
                };
                match object {
                    Object::EniConfig(config) => define_once(Kind::EniConfig, &config.name),
                    Object::Policy(policy) => define_once(Kind::Policy(policy.kind), &policy.name),
                    Object::Namespace(namespace) => define_once(Kind::Namespace, &namespace.name),
                    Object::Service(service) => define_once(Kind::Service, &service.name),
                    Object::EndpointSlice(slice) => define_once(Kind::EndpointSlice, &slice.name),
                    Object::Pod(pod) if node_name.is_none_or(|name| *name == pod.node) => {
                        objects.insert((Kind::Pod, pod.name.clone()), object.clone());
                    }
                    Object::Pod(pod) => {
                        objects
                            .insert((Kind::PeerPod, pod.name.clone()), Object::PeerPod(pod.clone().into()));
                    }
                    Object::PeerNode(node) => {
                        objects.insert((Kind::PeerNode, node.name.clone()), object.clone());
                    }
                    Object::Node(_) | Object::PeerPod(_) => {}
                }
            }
        }
        problems.extend(node_problem);
        Contents { objects, problems, policy_outage, namespace_outage }
    }

    fn find_node(&mut self) -> Result<(), Problem> {
        let objects = self.files.values().flat_map(|file| &file.objects);
        let nodes: Vec<_> = objects
            .filter_map(|object| if let Object::Node(node) = object { Some(node) } else { None })
            .collect();
        let ours = match &self.node_name {
            Some(name) => nodes.iter().find(|node| node.name == *name),
            None => nodes.first().filter(|_| nodes.len() == 1),
        };
        if let Some(node) = ours {
            self.node = Some((*node).clone());
        } else if !nodes.is_empty() {
            return Err(Problem::new(
                format!("none of the Nodes in {} is known to be this one", self.path.display()),
                "Set MY_NODE_NAME to the name of this node's Node.",
            ));
        }
        Ok(())
    }

    /// Returns whether any file was added, changed or removed.
    fn refresh(&mut self) -> io::Result<bool> {
        self.stamp = stamp_at(&self.path);
        let entries = fs::read_dir(&self.path)?.take(MAX_ENTRIES + 1);
        let paths = entries.map(|entry| entry.map(|entry| entry.path())).collect::<Result<Vec<_>, _>>()?;
        if paths.len() > MAX_ENTRIES {
            return Err(io::Error::other(format!("it has more than {MAX_ENTRIES} entries: remove some")));
        }
        let mut files = BTreeMap::new();
        let mut has_changed = false;
        for path in paths.into_iter().filter(|path| is_manifest(path)) {
            // This follows symbolic links, which is how a ConfigMap volume swaps its files.
            let Some(metadata) = fs::metadata(&path).ok().filter(Metadata::is_file) else { continue };
            let mut file = self.files.remove(&path).unwrap_or_default();
            let stamp = stamp_of(&metadata);
            if file.stamp != stamp {
                has_changed = true;
                file = match file.read(&path, &metadata) {
                    Ok(objects) => File { stamp, objects, ..File::default() },
                    Err(fault) => {
                        let hides_policies =
                            file.hides_policies || (!self.is_listed && may_contain(&path, POLICY_WORD));
                        let hides_teams =
                            file.hides_teams || (!file.has_teams() && may_contain(&path, TEAM_WORD));
                        File { stamp, fault: Some(fault), hides_policies, hides_teams, ..file }
                    }
                };
            }
            files.insert(path, file);
        }
        // Any file that is still in `self.files` is no longer in the folder.
        has_changed |= !self.files.is_empty();
        self.files = files;
        self.is_listed = true;
        Ok(has_changed)
    }
}

fn stamp_of(metadata: &Metadata) -> Stamp {
    (metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec())
}

fn stamp_at(path: &Path) -> Option<Stamp> {
    fs::metadata(path).ok().as_ref().map(stamp_of)
}

impl File {
    fn has_teams(&self) -> bool {
        let chooses = |namespace: &Namespace| namespace.eniconfig != EniConfigChoice::None;
        self.objects.iter().any(|object| matches!(object, Object::Namespace(namespace) if chooses(namespace)))
    }

    fn read(&self, path: &Path, metadata: &Metadata) -> Result<Vec<Object>, String> {
        let had_policies =
            self.hides_policies || self.objects.iter().any(|object| matches!(object, Object::Policy(_)));
        // A shell empties a file before the command that writes it has even started.
        if metadata.len() == 0 && had_policies {
            return Err("it had network policies, and is now empty: delete the file to remove them".into());
        }
        if metadata.len() == 0 && (self.hides_teams || self.has_teams()) {
            return Err("it had a team's Namespace, and is now empty: delete the file to remove that".into());
        }
        fs::File::open(path).map_err(|error| error.to_string()).and_then(manifest::read)
    }
}

/// Whether the file has the letters of `word` in a row, or cannot be read.
fn may_contain(path: &Path, word: &[u8]) -> bool {
    let mut bytes = Vec::new();
    let read =
        fs::File::open(path).and_then(|file| file.take(manifest::MAX_MIB << 20).read_to_end(&mut bytes));
    // Leaving out all but letters finds the word in UTF-16 too.
    bytes.retain(u8::is_ascii_alphabetic);
    read.is_err() || bytes.windows(word.len()).any(|letters| letters.eq_ignore_ascii_case(word))
}

impl Contents {
    fn changes_since(&self, earlier: &Self) -> Vec<ClusterEvent> {
        let deleted = earlier.objects.keys().filter(|key| !self.objects.contains_key(key));
        let applied = self.objects.iter().filter(|(key, object)| earlier.objects.get(key) != Some(object));
        let solved = earlier.problems.iter().filter(|problem| !self.problems.contains(problem));
        let found = self.problems.iter().filter(|problem| !earlier.problems.contains(problem));
        let outage = || ClusterEvent::Outage(Kind::Policy(PolicyKind::Network), self.policy_outage.clone());
        let namespace_outage = || ClusterEvent::Outage(Kind::Namespace, self.namespace_outage.clone());
        (deleted.map(|(kind, name)| ClusterEvent::Deleted(*kind, name.clone())))
            .chain(applied.map(|(_, object)| ClusterEvent::Applied(object.clone())))
            .chain(solved.cloned().map(ClusterEvent::ProblemSolved))
            .chain(found.cloned().map(ClusterEvent::ProblemFound))
            .chain((self.policy_outage != earlier.policy_outage).then(outage))
            .chain((self.namespace_outage != earlier.namespace_outage).then(namespace_outage))
            .collect()
    }
}

fn is_manifest(path: &Path) -> bool {
    let is_hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    !is_hidden
        && path.extension().is_some_and(|ending| {
            ["yaml", "yml", "json"].iter().any(|known| ending.eq_ignore_ascii_case(known))
        })
}
