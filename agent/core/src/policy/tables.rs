//! The contents of the maps `policy_rules`, `policy_peers` and `policy_names`, and the changes that keep them current.
//!
//! A rule set and a class never change once written. A new policy gets a new rule set, and an address whose signature
//! changes moves to another class. Every rule set that exists has its entries for every class that exists, so each of
//! those moves is one atomic write. What is no longer used is removed later, when no packet can still be reading it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use eniac_model::Time;
use eniac_model::datapath::{Decision, PolicyChanges, RuleKey, RuleLabel, RulePrefix, RuleSet};
use ipnet::IpNet;

use super::peers::{Peers, Signature};
use super::ports::{POINT_BITS, PointPrefix};
use super::rule_set::Rules;
use super::selection::Selection;

/// How long an unused rule set or class is kept. A pod that starts meanwhile may use it again.
pub const RETENTION: Duration = Duration::from_secs(5);
/// How long a rule set that did not fit stays closed before it is compiled again.
const OVERFLOW_RETRY_DELAY: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Installed {
    id: u32,
    rules: Rules,
    /// The keys of the entries, by class.
    entries: HashMap<u32, Vec<PointPrefix>>,
    entry_count: usize,
    unused_since: Option<Time>,
}

#[derive(Debug)]
struct Class {
    id: u32,
    unused_since: Option<Time>,
}

#[derive(Debug)]
pub struct Tables {
    peer_table: u32,
    next_id: u32,
    max_entries: usize,
    rule_sets: HashMap<Arc<Selection>, Installed>,
    /// The selections whose rules did not fit, with the time at which they are tried again.
    overflowed: HashMap<Arc<Selection>, Time>,
    classes: HashMap<Signature, Class>,
    class_of: HashMap<IpNet, u32>,
    names: HashMap<RuleLabel, u32>,
    entry_count: usize,
    changes: PolicyChanges,
}

fn prefix_of(rule_set: u32, class: u32, points: PointPrefix) -> RulePrefix {
    let [_, protocol, port @ ..] = points.first.to_be_bytes();
    let key = RuleKey { rule_set, class, protocol, port, _pad: 0 };
    RulePrefix { key, length: RuleKey::BITS - POINT_BITS + points.length }
}

fn take_id(next_id: &mut u32) -> u32 {
    *next_id += 1;
    *next_id - 1
}

fn name_id(
    names: &mut HashMap<RuleLabel, u32>,
    next_id: &mut u32,
    changes: &mut PolicyChanges,
    label: RuleLabel,
) -> u32 {
    *names.entry(label).or_insert_with_key(|label| {
        let id = take_id(next_id);
        changes.names.push((id, label.clone()));
        id
    })
}

/// Notes since when something is unused, and returns whether it has been unused for long enough to remove it.
fn has_expired(unused_since: &mut Option<Time>, is_used: bool, now: Time) -> bool {
    if is_used {
        *unused_since = None;
        return false;
    }
    now.since(*unused_since.get_or_insert(now)) >= RETENTION
}

impl Installed {
    /// Adds the entries of one class, and returns how many there are.
    fn add_class(
        &mut self,
        class: u32,
        entries: Vec<(PointPrefix, Decision)>,
        changes: &mut PolicyChanges,
    ) -> usize {
        if !entries.is_empty() {
            changes.rules.extend(
                entries.iter().map(|(points, decision)| (prefix_of(self.id, class, *points), *decision)),
            );
            self.entries.insert(class, entries.iter().map(|(points, _)| *points).collect());
            self.entry_count += entries.len();
        }
        entries.len()
    }

    /// Removes the entries of the chosen classes, and returns how many there were.
    fn remove_classes(&mut self, is_chosen: impl Fn(u32) -> bool, changes: &mut PolicyChanges) -> usize {
        let before = changes.removed_rules.len();
        for (class, entries) in self.entries.extract_if(|class, _| is_chosen(*class)) {
            changes.removed_rules.extend(entries.into_iter().map(|points| prefix_of(self.id, class, points)));
        }
        let removed = changes.removed_rules.len() - before;
        self.entry_count -= removed;
        removed
    }
}

impl Tables {
    /// `first_id` must be above every id in the maps. `peers` must have no selectors.
    pub fn new(first_id: u32, max_entries: usize) -> Self {
        // Id 0 means "none".
        let peer_table = first_id.max(1);
        Self {
            peer_table,
            next_id: peer_table + 1,
            max_entries,
            rule_sets: HashMap::new(),
            overflowed: HashMap::new(),
            classes: HashMap::new(),
            class_of: HashMap::new(),
            names: HashMap::new(),
            entry_count: 0,
            changes: PolicyChanges::default(),
        }
    }

    pub fn peer_table(&self) -> u32 {
        self.peer_table
    }

    pub fn next_id(&self) -> u32 {
        self.next_id
    }

    pub fn entry_count(&self) -> usize {
        self.entry_count
    }

    pub fn has_overflowed(&self, selection: &Selection) -> bool {
        self.overflowed.contains_key(selection)
    }

    pub fn name_id(&mut self, label: RuleLabel) -> u32 {
        name_id(&mut self.names, &mut self.next_id, &mut self.changes, label)
    }

    /// Returns `None` if the selection's rules are not installed.
    pub fn rule_set(&self, selection: &Selection) -> Option<RuleSet> {
        self.rule_sets
            .get(selection)
            .map(|installed| RuleSet { id: installed.id, default: installed.rules.default })
    }

    /// Installs the rules of a selection, unless they are installed already or have just failed to fit.
    pub fn install(&mut self, selection: &Arc<Selection>, peers: &mut Peers, now: Time) {
        if let Some(installed) = self.rule_sets.get_mut(selection) {
            installed.unused_since = None;
            return;
        }
        if self.overflowed.contains_key(selection) {
            return;
        }
        let Self { names, next_id, changes, .. } = self;
        let rules = Rules::compile(selection, peers, |label| name_id(names, next_id, changes, label));
        let id = take_id(next_id);
        let mut installed =
            Installed { id, rules, entries: HashMap::new(), entry_count: 0, unused_since: None };
        installed.add_class(RuleKey::ANY_PEER, installed.rules.entries_for_any_peer(), changes);
        for (signature, class) in &self.classes {
            if installed.entry_count > self.max_entries {
                break;
            }
            installed.add_class(class.id, installed.rules.entries_for(signature), changes);
        }
        self.entry_count += installed.entry_count;
        self.rule_sets.insert(Arc::clone(selection), installed);
        self.evict_while_too_large(now);
    }

    /// Moves each address whose signature has changed to its class.
    pub fn classify(&mut self, peers: &mut Peers, now: Time) {
        for (range, signature) in peers.take_changes() {
            let class = signature.map(|signature| self.class_for(signature, now));
            let before = match class {
                Some(class) => self.class_of.insert(range, class),
                None => self.class_of.remove(&range),
            };
            if before != class {
                self.changes.peers.push((range, class));
            }
        }
    }

    fn class_for(&mut self, signature: Signature, now: Time) -> u32 {
        if signature.is_empty() {
            return RuleKey::ANY_PEER;
        }
        if let Some(class) = self.classes.get_mut(&signature) {
            class.unused_since = None;
            return class.id;
        }
        let id = take_id(&mut self.next_id);
        for installed in self.rule_sets.values_mut() {
            self.entry_count +=
                installed.add_class(id, installed.rules.entries_for(&signature), &mut self.changes);
        }
        self.classes.insert(signature, Class { id, unused_since: None });
        self.evict_while_too_large(now);
        id
    }

    /// Closes the largest rule sets in use until the rest fit, so that a small policy never suffers for a large one.
    /// The unused rule sets may take as much space again, since pods still have them until their entries are replaced.
    fn evict_while_too_large(&mut self, now: Time) {
        while self.entry_count > self.max_entries {
            let used = self.rule_sets.iter().filter(|(_, installed)| installed.unused_since.is_none());
            let victim = if used.clone().map(|(_, installed)| installed.entry_count).sum::<usize>()
                > self.max_entries
            {
                used.max_by_key(|(_, installed)| (installed.entry_count, installed.id))
            } else if self.entry_count > 2 * self.max_entries {
                let unused = self.rule_sets.iter().filter(|(_, installed)| installed.unused_since.is_some());
                unused.min_by_key(|(_, installed)| (installed.unused_since, installed.id))
            } else {
                None
            };
            let Some(selection) = victim.map(|(selection, _)| Arc::clone(selection)) else { return };
            let Some(mut installed) = self.rule_sets.remove(&selection) else { return };
            let unwritten =
                self.changes.rules.extract_if(.., |(prefix, _)| prefix.key.rule_set == installed.id);
            let unwritten: HashSet<_> = unwritten.map(|(prefix, _)| prefix.key.class).collect();
            self.entry_count -= installed.entry_count;
            installed.remove_classes(|class| !unwritten.contains(&class), &mut self.changes);
            if installed.unused_since.is_none() {
                self.overflowed.insert(selection, now + OVERFLOW_RETRY_DELAY);
            }
        }
    }

    /// Notes which rule sets the pods use. An unused rule set is the first to give way when the map is full.
    pub fn mark_unused(&mut self, used: &HashSet<&Selection>, now: Time) {
        for (selection, installed) in &mut self.rule_sets {
            has_expired(&mut installed.unused_since, used.contains(&**selection), now);
        }
    }

    /// Removes what has been unused for [`RETENTION`].
    pub fn remove_unused(&mut self, peers: &mut Peers, now: Time) {
        let is_old =
            |installed: &Installed| installed.unused_since.is_some_and(|since| now.since(since) >= RETENTION);
        for (_, mut installed) in self.rule_sets.extract_if(|_, installed| is_old(installed)) {
            self.entry_count -= installed.remove_classes(|_| true, &mut self.changes);
        }
        self.overflowed.retain(|_, retry_at| now < *retry_at);

        let used_classes: HashSet<_> = self.class_of.values().copied().collect();
        let expired = self.classes.extract_if(|_, class| {
            has_expired(&mut class.unused_since, used_classes.contains(&class.id), now)
        });
        let expired: HashSet<_> = expired.map(|(_, class)| class.id).collect();
        for installed in self.rule_sets.values_mut().filter(|_| !expired.is_empty()) {
            self.entry_count -= installed.remove_classes(|class| expired.contains(&class), &mut self.changes);
        }

        let rules = || self.rule_sets.values().map(|installed| &installed.rules);
        peers.retain_selectors(&rules().flat_map(Rules::selectors).collect());
        // The few names without a policy say why a direction is closed. They belong to no rule set, and are kept.
        let used_names: HashSet<_> = rules().flat_map(Rules::name_ids).collect();
        let unused = self.names.extract_if(|label, id| !label.policy.is_empty() && !used_names.contains(id));
        self.changes.removed_names.extend(unused.map(|(_, id)| id));
    }

    /// Returns the changes since the last call. The caller fills in the mode and the pods.
    pub fn take_changes(&mut self) -> PolicyChanges {
        PolicyChanges {
            next_id: self.next_id,
            peer_table: self.peer_table,
            ..std::mem::take(&mut self.changes)
        }
    }
}
