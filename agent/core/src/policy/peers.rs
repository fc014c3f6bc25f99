//! Keeps track of which selectors match each address, as pods, namespaces, nodes and the selectors themselves change.
//!
//! A *member* is a pod or a node. Only a selector that some rule set uses is evaluated, and a change evaluates only
//! what it can affect, so that one changed pod costs the same in a cluster of any size.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use eniac_model::policy::{Identity, Labels, NAMESPACE_NAME_LABEL, PeerSelector, PortProtocol};
use ipnet::IpNet;

use super::blocks::{Blocks, SelectorId};

/// Something that a rule asks about its peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Question {
    Peer(PeerSelector),
    /// Which of the peer's container ports has this name?
    PortName(String),
}

/// A selector that matches an address. For a [`Question::PortName`], `port` is the answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Match {
    pub selector: SelectorId,
    pub port: Option<(PortProtocol, u16)>,
}

/// Everything that matches an address, in order. Addresses with equal signatures are in one peer class.
pub type Signature = Vec<Match>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum MemberKey {
    Node(Box<str>),
    /// A pod of another node, by `namespace/name`.
    RemotePod(Box<str>),
    /// A pod of this node. Its addresses come from its leases, and so overrule what any Pod object shows.
    LocalPod(Box<str>),
}

#[derive(Debug)]
struct Member {
    identity: Identity,
    matches: Vec<Match>,
}

/// The pods of one namespace, or all nodes.
#[derive(Debug, Default)]
struct Group {
    labels: Labels,
    /// Whether the Namespace object has been received. Until then the namespace has only the label with its name.
    has_object: bool,
    /// The selectors that may match a member of this group.
    selectors: Vec<SelectorId>,
    members: BTreeMap<MemberKey, Member>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum GroupKey {
    Nodes,
    Namespace(String),
}

#[derive(Debug, Default)]
pub struct Peers {
    ids: HashMap<Question, SelectorId>,
    questions: HashMap<SelectorId, Question>,
    last_id: SelectorId,
    groups: HashMap<GroupKey, Group>,
    /// The members that show each address. There is more than one only until a deleted pod's object has gone.
    holders: BTreeMap<IpAddr, Vec<MemberKey>>,
    blocks: Blocks,
    /// The ranges and addresses whose signatures may have changed.
    changed: BTreeSet<IpNet>,
}

pub fn namespace_of(pod: &str) -> &str {
    pod.split_once('/').map_or("", |(namespace, _)| namespace)
}

impl MemberKey {
    fn group(&self) -> GroupKey {
        match self {
            Self::Node(_) => GroupKey::Nodes,
            Self::RemotePod(name) | Self::LocalPod(name) => GroupKey::Namespace(namespace_of(name).into()),
        }
    }
}

impl Question {
    fn concerns(&self, key: &GroupKey, labels: &Labels) -> bool {
        match self {
            Self::Peer(PeerSelector::Pods(selector)) => {
                *key != GroupKey::Nodes && selector.namespaces.matches(labels)
            }
            Self::Peer(PeerSelector::Nodes(_)) => *key == GroupKey::Nodes,
            Self::Peer(PeerSelector::Block { .. }) => false,
            Self::PortName(_) => *key != GroupKey::Nodes,
        }
    }

    /// Appends the matches of a member whose group the question concerns.
    fn answer(&self, selector: SelectorId, identity: &Identity, matches: &mut Vec<Match>) {
        let is_match = match self {
            Self::Peer(PeerSelector::Pods(selector)) => selector.pods.matches(&identity.labels),
            Self::Peer(PeerSelector::Nodes(selector)) => selector.matches(&identity.labels),
            Self::Peer(PeerSelector::Block { .. }) => false,
            Self::PortName(name) => {
                let ports = identity.ports.iter().filter(|port| port.name == *name);
                return matches
                    .extend(ports.map(|port| Match { selector, port: Some((port.protocol, port.number)) }));
            }
        };
        if is_match {
            matches.push(Match { selector, port: None });
        }
    }
}

impl Member {
    fn ranges(&self) -> impl Iterator<Item = IpNet> {
        self.identity.addresses.iter().copied().map(IpNet::from)
    }
}

/// Returns a namespace's labels with the label of its name, which a manifest need not state.
fn with_name_label(name: &str, labels: &Labels) -> Labels {
    let others = labels.iter().filter(|(key, _)| *key != NAMESPACE_NAME_LABEL);
    [(NAMESPACE_NAME_LABEL, name)].into_iter().chain(others).collect()
}

fn matches_of(
    identity: &Identity,
    selectors: &[SelectorId],
    questions: &HashMap<SelectorId, Question>,
) -> Vec<Match> {
    let mut matches = Vec::new();
    for id in selectors {
        questions[id].answer(*id, identity, &mut matches);
    }
    matches
}

impl Peers {
    pub fn set_pod(&mut self, name: &str, identity: Option<Identity>) {
        self.set_member(MemberKey::RemotePod(name.into()), identity);
    }

    pub fn set_local_pod(&mut self, name: &str, identity: Option<Identity>) {
        self.set_member(MemberKey::LocalPod(name.into()), identity);
    }

    pub fn set_node(&mut self, name: &str, identity: Option<Identity>) {
        self.set_member(MemberKey::Node(name.into()), identity);
    }

    fn set_member(&mut self, key: MemberKey, identity: Option<Identity>) {
        let group_key = key.group();
        self.add_group(&group_key);
        let Some(group) = self.groups.get_mut(&group_key) else { return };
        // A member without an address can match no packet.
        let identity = identity.filter(|identity| !identity.addresses.is_empty());
        if group.members.get(&key).map(|member| &member.identity) != identity.as_ref() {
            let old = group.members.remove(&key);
            let new = identity.map(|identity| Member {
                matches: matches_of(&identity, &group.selectors, &self.questions),
                identity,
            });
            for address in old.iter().flat_map(|member| &member.identity.addresses) {
                let holders = self.holders.entry(*address).or_default();
                holders.retain(|holder| *holder != key);
                if holders.is_empty() {
                    self.holders.remove(address);
                }
            }
            for address in new.iter().flat_map(|member| &member.identity.addresses) {
                self.holders.entry(*address).or_insert_with(|| Vec::with_capacity(1)).push(key.clone());
            }
            if !self.ids.is_empty() {
                self.changed.extend(old.iter().chain(&new).flat_map(Member::ranges));
            }
            group.members.extend(new.map(|member| (key, member)));
        }
        self.remove_group_if_unused(&group_key);
    }

    /// `labels` is `None` if the Namespace object has gone.
    pub fn set_namespace(&mut self, name: &str, labels: Option<Labels>) {
        let key = GroupKey::Namespace(name.into());
        let group = self.groups.entry(key.clone()).or_default();
        group.has_object = labels.is_some();
        group.labels = with_name_label(name, &labels.unwrap_or_default());
        let concerned = self.questions.iter().filter(|(_, question)| question.concerns(&key, &group.labels));
        group.selectors = concerned.map(|(id, _)| *id).collect();
        group.selectors.sort_unstable();
        for member in group.members.values_mut() {
            let matches = matches_of(&member.identity, &group.selectors, &self.questions);
            if matches != member.matches {
                member.matches = matches;
                self.changed.extend(member.ranges());
            }
        }
        self.remove_group_if_unused(&key);
    }

    fn add_group(&mut self, key: &GroupKey) {
        if self.groups.contains_key(key) {
            return;
        }
        let labels = match key {
            GroupKey::Namespace(name) => with_name_label(name, &Labels::default()),
            GroupKey::Nodes => Labels::default(),
        };
        let concerned = self.questions.iter().filter(|(_, question)| question.concerns(key, &labels));
        let selectors = concerned.map(|(id, _)| *id).collect();
        self.groups.insert(key.clone(), Group { labels, selectors, ..Group::default() });
    }

    fn remove_group_if_unused(&mut self, key: &GroupKey) {
        if self.groups.get(key).is_some_and(|group| !group.has_object && group.members.is_empty()) {
            self.groups.remove(key);
        }
    }

    /// Returns a namespace's labels, and whether its object has been received.
    pub fn namespace(&self, name: &str) -> (Labels, bool) {
        match self.groups.get(&GroupKey::Namespace(name.into())) {
            Some(group) => (group.labels.clone(), group.has_object),
            None => (with_name_label(name, &Labels::default()), false),
        }
    }

    /// Returns the id of a question, and starts to answer it if it is new. An id is never used again.
    pub fn register(&mut self, question: Question) -> SelectorId {
        if let Some(id) = self.ids.get(&question) {
            return *id;
        }
        self.last_id += 1;
        let id = self.last_id;
        if let Question::Peer(PeerSelector::Block { range, except }) = &question {
            self.blocks.add(id, *range, except);
            self.mark_block_changed(*range, except);
        }
        for (_, group) in self.groups.iter_mut().filter(|(key, group)| question.concerns(key, &group.labels))
        {
            group.selectors.push(id);
            for member in group.members.values_mut() {
                let before = member.matches.len();
                question.answer(id, &member.identity, &mut member.matches);
                if member.matches.len() > before {
                    self.changed.extend(member.ranges());
                }
            }
        }
        self.ids.insert(question.clone(), id);
        self.questions.insert(id, question);
        id
    }

    /// Stops answering the questions that are not in `used`.
    pub fn retain_selectors(&mut self, used: &HashSet<SelectorId>) {
        let unused: Vec<_> = self.questions.extract_if(|id, _| !used.contains(id)).collect();
        if unused.is_empty() {
            return;
        }
        for (id, question) in unused {
            self.ids.remove(&question);
            if let Question::Peer(PeerSelector::Block { range, except }) = &question {
                self.mark_block_changed(*range, except);
                self.blocks.remove(id, *range, except);
            }
        }
        for group in self.groups.values_mut() {
            group.selectors.retain(|id| used.contains(id));
            for member in group.members.values_mut() {
                let before = member.matches.len();
                member.matches.retain(|found| used.contains(&found.selector));
                if member.matches.len() < before {
                    self.changed.extend(member.ranges());
                }
            }
        }
    }

    /// Marks every entry that lies in a block which is added or removed.
    fn mark_block_changed(&mut self, range: IpNet, except: &[IpNet]) {
        self.changed.extend(except);
        self.changed.extend(self.blocks.ranges_within(range));
        let addresses = self.holders.range(range.network()..=range.broadcast());
        self.changed.extend(addresses.map(|(address, _)| IpNet::from(*address)));
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// Returns the ranges whose signatures may have changed since the last call. A range has no signature if it needs
    /// no entry of its own, because the entry of a wider range, or the lack of one, gives the same result.
    pub fn take_changes(&mut self) -> impl Iterator<Item = (IpNet, Option<Signature>)> {
        let changed = std::mem::take(&mut self.changed);
        changed.into_iter().map(|range| (range, self.signature(range)))
    }

    fn signature(&self, range: IpNet) -> Option<Signature> {
        let is_address = range.prefix_len() == range.max_prefix_len();
        let holder = if is_address { self.holder_of(range.addr()) } else { None };
        let mut signature = holder.map(|member| member.matches.clone()).unwrap_or_default();
        if signature.is_empty() && !self.blocks.has_range(range) {
            return None;
        }
        signature.extend(self.blocks.containing(range).map(|selector| Match { selector, port: None }));
        signature.sort_unstable();
        Some(signature)
    }

    fn holder_of(&self, address: IpAddr) -> Option<&Member> {
        let holders = self.holders.get(&address)?.iter();
        let members = holders.filter_map(|key| Some((key, self.groups.get(&key.group())?.members.get(key)?)));
        let newest = members.max_by_key(|(key, member)| {
            (matches!(key, MemberKey::LocalPod(_)), member.identity.created, *key)
        });
        newest.map(|(_, member)| member)
    }
}
