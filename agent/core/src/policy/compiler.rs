//! Decides what the maps of network policy should hold, and which objects must be watched for that.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;
use std::time::Duration;

use eniac_model::Time;
use eniac_model::cluster::Kind;
use eniac_model::datapath::{
    ClusterPolicies, MAX_POLICY_RULES, PolicyPod, PolicyUpdate, PreviousPolicy, RuleLabel, RuleSet,
};
use eniac_model::policy::{PolicyKind, PolicyMode};

use super::objects::PolicyObjects;
use super::subject::{LocalPod, Restriction, Subject};
use super::tables::{RETENTION, Tables};

/// The most entries that the rule sets in use may have together. The rest of the map is for the rule sets that they
/// have just replaced, and for those of the previous agent.
pub const MAX_RULE_ENTRIES: usize = MAX_POLICY_RULES / 4;
/// How long a watch of pods or nodes outlasts the last pod that needs it. Listing a large cluster's pods is too costly
/// to repeat for each of a series of short pods.
const WATCH_LINGER: Duration = Duration::from_secs(60);

/// What the maps hold.
#[derive(Debug)]
enum State {
    /// The rules of the previous agent, which stay until this agent can replace them all.
    Previous(PolicyMode),
    /// No rules. The maps record what is known of the cluster's policies.
    Off(ClusterPolicies),
    /// Only rules that deny everything, because the last update failed.
    Failed,
    On(Box<Installed>),
}

#[derive(Debug)]
struct Installed {
    tables: Tables,
    pods: Option<Vec<(IpAddr, PolicyPod)>>,
    next_cleanup: Time,
    has_earlier_tables: bool,
}

#[derive(Debug)]
pub struct Compiler {
    state: State,
    /// The first id that is not in the maps, while the state is not `On`.
    next_id: u32,
    /// Whether the cluster had no policy when the previous agent last knew.
    previously_had_no_policies: bool,
    /// Whether objects arrive by watches, each of which starts with a list. A folder of manifests is always complete.
    has_watches: bool,
    max_entries: usize,
    subjects: BTreeMap<String, Subject>,
    /// The kinds that are watched only on demand, each with the time until which it is.
    watched_until: BTreeMap<Kind, Time>,
}

impl Compiler {
    pub fn new(previous: PreviousPolicy, has_watches: bool, max_entries: usize) -> Self {
        Self {
            state: match previous.mode {
                PolicyMode::Off => State::Off(previous.cluster),
                mode => State::Previous(mode),
            },
            next_id: previous.next_id,
            previously_had_no_policies: previous.cluster == ClusterPolicies::Absent,
            has_watches,
            max_entries,
            subjects: BTreeMap::new(),
            watched_until: BTreeMap::new(),
        }
    }

    /// Whether the programs work for network policy, and so must be on every veth.
    pub fn is_on(&self) -> bool {
        !matches!(self.state, State::Off(_))
    }

    pub fn keeps_previous_rules(&self) -> bool {
        matches!(self.state, State::Previous(_))
    }

    pub fn previously_had_no_policies(&self) -> bool {
        self.previously_had_no_policies
    }

    pub fn subject(&self, name: &str) -> Option<&Subject> {
        self.subjects.get(name)
    }

    pub fn subjects(&self) -> impl Iterator<Item = (&String, &Subject)> {
        self.subjects.iter()
    }

    pub fn tables(&self) -> Option<&Tables> {
        if let State::On(installed) = &self.state { Some(&installed.tables) } else { None }
    }

    pub fn watched_kinds(&self) -> BTreeSet<Kind> {
        self.watched_until.keys().copied().collect()
    }

    /// Returns when [`Self::compile`] has work to do even if nothing changes.
    pub fn next_cleanup(&self) -> Option<Time> {
        if let State::On(installed) = &self.state { Some(installed.next_cleanup) } else { None }
    }

    pub fn is_listed(&self, objects: &PolicyObjects, kind: Kind) -> bool {
        !self.has_watches || objects.listed.contains(&kind)
    }

    /// Returns a kind of policy of which some objects may be missing.
    pub fn unlisted_policies(&self, objects: &PolicyObjects) -> Option<Kind> {
        PolicyKind::ALL.map(Kind::Policy).into_iter().find(|kind| !self.is_listed(objects, *kind))
    }

    /// Returns a kind of object that must still be listed before policy can be compiled. With `name`, the kinds that
    /// this pod's rules need count too.
    pub fn awaited_kind(&self, objects: &PolicyObjects, name: Option<&str>) -> Option<Kind> {
        let waiting = self
            .subjects
            .iter()
            .filter(|(other, _)| Some(other.as_str()) == name || self.keeps_previous_rules());
        let needed = waiting.flat_map(|(_, subject)| &subject.needed_kinds).copied();
        [Kind::Pod, Kind::Namespace].into_iter().chain(needed).find(|kind| !self.is_listed(objects, *kind))
    }

    /// Returns the update for the maps, if they need one. `pods` lists the node's pods by `namespace/name`.
    pub fn compile<'a>(
        &mut self,
        mode: PolicyMode,
        objects: &mut PolicyObjects,
        pods: impl FnOnce() -> BTreeMap<&'a str, LocalPod<'a>>,
        now: Time,
    ) -> Option<PolicyUpdate> {
        let update = if mode == PolicyMode::Off {
            self.forget_subjects(objects, ClusterPolicies::Unknown)
        } else if self.unlisted_policies(objects).is_some() {
            self.keep_previous(mode)
        } else if objects.policies().len() == 0 {
            self.forget_subjects(objects, ClusterPolicies::Absent)
        } else {
            self.compile_policies(mode, objects, pods, now)
        };
        objects.clear_changes();
        if self.tables().is_none() {
            objects.peers.take_changes().for_each(drop);
        }
        update
    }

    /// Lets the previous agent's rules stay, with the mode that is set now.
    pub fn keep_previous(&mut self, mode: PolicyMode) -> Option<PolicyUpdate> {
        let State::Previous(previous) = &mut self.state else { return None };
        (std::mem::replace(previous, mode) != mode).then_some(PolicyUpdate::KeepPrevious(mode))
    }

    /// Starts again with new ids, after the datapath could not apply the last update.
    pub fn on_failure(&mut self, objects: &mut PolicyObjects) {
        self.leave_state(objects, State::Failed);
    }

    fn leave_state(&mut self, objects: &mut PolicyObjects, new: State) {
        if let State::On(installed) = std::mem::replace(&mut self.state, new) {
            self.next_id = installed.tables.next_id();
            objects.peers.retain_selectors(&HashSet::new());
        }
    }

    fn turn_off(&mut self, objects: &mut PolicyObjects, cluster: ClusterPolicies) -> Option<PolicyUpdate> {
        if matches!(self.state, State::Off(recorded) if recorded == cluster) {
            return None;
        }
        self.leave_state(objects, State::Off(cluster));
        Some(PolicyUpdate::Off(cluster))
    }

    fn forget_subjects(
        &mut self,
        objects: &mut PolicyObjects,
        cluster: ClusterPolicies,
    ) -> Option<PolicyUpdate> {
        for name in std::mem::take(&mut self.subjects).keys() {
            objects.peers.set_local_pod(name, None);
        }
        self.stop_watches(objects, |_| true);
        self.turn_off(objects, cluster)
    }

    fn stop_watches(&mut self, objects: &mut PolicyObjects, should_stop: impl Fn(Time) -> bool) {
        for (kind, _) in self.watched_until.extract_if(.., |_, until| should_stop(*until)) {
            objects.listed.remove(&kind);
        }
    }

    fn compile_policies<'a>(
        &mut self,
        mode: PolicyMode,
        objects: &mut PolicyObjects,
        pods: impl FnOnce() -> BTreeMap<&'a str, LocalPod<'a>>,
        now: Time,
    ) -> Option<PolicyUpdate> {
        let knows_pods = self.is_listed(objects, Kind::Pod) && self.is_listed(objects, Kind::Namespace);
        if knows_pods {
            self.update_subjects(objects, pods(), now);
        }
        self.stop_watches(objects, |until| now >= until);
        // The previous agent's classes mean nothing to this agent, so its rules cannot be replaced for some pods only.
        let is_waiting = |subject: &Subject| subject.wanted.is_some() && !subject.is_up_to_date();
        if self.keeps_previous_rules() && (!knows_pods || self.subjects.values().any(is_waiting)) {
            return self.keep_previous(mode);
        }
        // Once on, the programs keep following connections. Turning them on again would take a dump of conntrack.
        if self.tables().is_none() && !self.subjects.values().any(Subject::is_restricted) {
            return self.turn_off(objects, ClusterPolicies::Present);
        }
        self.update_tables(mode, objects, now)
    }

    fn watch(&mut self, objects: &mut PolicyObjects, kind: Kind, now: Time) {
        // The watch that was stopped last may have reported its list after the stop.
        if self.watched_until.insert(kind, now + WATCH_LINGER).is_none() {
            objects.listed.remove(&kind);
            objects.outages.remove(&kind);
        }
    }

    fn update_subjects(
        &mut self,
        objects: &mut PolicyObjects,
        pods: BTreeMap<&str, LocalPod<'_>>,
        now: Time,
    ) {
        for (name, _) in self.subjects.extract_if(.., |name, _| !pods.contains_key(name.as_str())) {
            objects.peers.set_local_pod(&name, None);
        }
        for (name, pod) in pods {
            if !self.subjects.contains_key(name) {
                self.subjects.insert(name.to_owned(), Subject::default());
            }
            if let Some(subject) = self.subjects.get_mut(name) {
                subject.update(name, pod, objects, self.has_watches);
            }
        }
        let needed: BTreeSet<_> =
            self.subjects.values().flat_map(|subject| &subject.needed_kinds).copied().collect();
        for kind in &needed {
            self.watch(objects, *kind, now);
        }
        let unlisted: Vec<_> = needed.into_iter().filter(|kind| !self.is_listed(objects, *kind)).collect();
        for subject in self.subjects.values_mut() {
            // A pod keeps its former rules until its new rules know all their peers, or allowed connections would
            // break.
            let has_peers = !subject.needed_kinds.iter().any(|kind| unlisted.contains(kind));
            if has_peers && subject.wanted.is_some() && !subject.is_up_to_date() {
                subject.enforced.clone_from(&subject.wanted);
            }
        }
    }

    fn update_tables(
        &mut self,
        mode: PolicyMode,
        objects: &mut PolicyObjects,
        now: Time,
    ) -> Option<PolicyUpdate> {
        if self.tables().is_none() {
            self.state = State::On(Box::new(Installed {
                tables: Tables::new(self.next_id, self.max_entries),
                pods: None,
                next_cleanup: now + RETENTION,
                has_earlier_tables: true,
            }));
        }
        let State::On(installed) = &mut self.state else { return None };
        let tables = &mut installed.tables;
        let selections = || self.subjects.values().flat_map(Subject::selections);
        tables.mark_unused(&selections().map(|selection| &**selection).collect(), now);
        let is_cleanup = now >= installed.next_cleanup;
        if is_cleanup {
            installed.next_cleanup = now + RETENTION;
            tables.remove_unused(&mut objects.peers, now);
        }
        for selection in selections() {
            tables.install(selection, &mut objects.peers, now);
        }
        tables.classify(&mut objects.peers, now);

        let pods = pod_entries(&self.subjects, tables);
        let mut changes = tables.take_changes();
        changes.mode = mode;
        changes.removes_earlier_tables = is_cleanup && std::mem::take(&mut installed.has_earlier_tables);
        if installed.pods.as_ref() != Some(&pods) {
            installed.pods = Some(pods.clone());
            changes.pods = Some(pods);
        }
        (!changes.is_empty()).then_some(PolicyUpdate::Apply(changes))
    }
}

fn pod_entries(subjects: &BTreeMap<String, Subject>, tables: &mut Tables) -> Vec<(IpAddr, PolicyPod)> {
    let mut entries = Vec::new();
    for subject in subjects.values().filter(|subject| subject.is_restricted()) {
        let Some(restrictions) = &subject.enforced else { continue };
        let [ingress, egress] = restrictions.each_ref().map(|restriction| rule_set_of(restriction, tables));
        let entry = PolicyPod { peer_table: tables.peer_table(), ingress, egress };
        entries.extend(
            subject.addresses.iter().chain(&subject.egress_addresses).map(|address| (*address, entry)),
        );
    }
    entries
}

fn rule_set_of(restriction: &Restriction, tables: &mut Tables) -> RuleSet {
    let reason = match restriction {
        Restriction::None => return RuleSet::OPEN,
        Restriction::UnknownLabels => "the Pod object is not known, and a policy may select the pod",
        Restriction::Rules(selection) => match tables.rule_set(selection) {
            Some(rule_set) => return rule_set,
            None => "the pod's policies do not fit the maps",
        },
    };
    RuleSet::closed(tables.name_id(RuleLabel { policy: String::new(), rule: reason.into() }))
}
