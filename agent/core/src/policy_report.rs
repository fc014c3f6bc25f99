//! What `eniac status` and a refused ADD say about network policy.

use eniac_model::Problem;
use eniac_model::cluster::Kind;
use eniac_model::policy::{Policy, PolicyDirection, PolicyMode};
use eniac_model::status;

use crate::policy::{MAX_RULE_ENTRIES, Restriction};
use crate::state::Core;

/// How many policies or pods one kind of message is given for.
const MAX_REPORTED: usize = 10;

/// Says that a pod cannot start because of `problem`.
pub fn cannot_apply(problem: &Problem) -> Problem {
    Problem::new(
        format!("the pod's network policy is not known, because {}", problem.cause),
        format!("{} With ENIAC_NETWORK_POLICY=audit or off, pods start without their policy.", problem.fix),
    )
}

impl Core {
    /// Returns the other program that enforces network policy on this node, and what shows that it does.
    pub(crate) fn other_enforcer(&self) -> Option<&str> {
        let aws = self
            .settings
            .has_policy_agent
            .then_some("AWS's network policy agent (NETWORK_POLICY_ENFORCING_MODE is set)");
        aws.or(self.host.policy_enforcer.as_deref())
    }

    pub(crate) fn awaited_list(&self, kind: Kind) -> Problem {
        let pending = || {
            Problem::new(
                format!("the list of {} objects has not arrived yet", kind.name()),
                "Wait a few seconds.",
            )
        };
        cannot_apply(&self.outage_of(kind).cloned().unwrap_or_else(pending))
    }

    pub(crate) fn awaited_object(&self, kind: Kind, name: &str) -> Problem {
        let missing = || {
            let fix = if self.settings.has_api_server() {
                "Check that it exists."
            } else {
                "Add it to the folder of manifests."
            };
            Problem::new(format!("the {} {name:?} has not been received", kind.name()), fix)
        };
        cannot_apply(&self.outage_of(kind).cloned().unwrap_or_else(missing))
    }

    fn outage_of(&self, kind: Kind) -> Option<&Problem> {
        let store = &self.cluster.store;
        if kind == Kind::Pod { store.why_pods_are_unknown() } else { store.policy.outages.get(&kind) }
    }

    pub(crate) fn policy_problems(&self) -> Vec<Problem> {
        if self.policy_mode() == PolicyMode::Off {
            return Vec::new();
        }
        let compiler = &self.policy.compiler;
        let watched = compiler.watched_kinds();
        let outages = self.cluster.store.policy.outages.iter();
        let outages = outages.filter(|(kind, _)| matches!(kind, Kind::Policy(_)) || watched.contains(kind));
        let mut problems: Vec<_> = outages.map(|(_, problem)| problem.clone()).collect();
        let Some(tables) = compiler.tables() else { return problems };
        let running = compiler.subjects().filter(|(_, subject)| !subject.addresses.is_empty());
        let mut closed = Vec::new();
        for (name, subject) in running {
            for selection in subject.selections().filter(|selection| tables.has_overflowed(selection)) {
                let direction = selection.direction.label();
                closed.push(Problem::new(
                    format!(
                        "the {direction} policies of {name} do not fit the node's {MAX_RULE_ENTRIES} rule entries, so all its {direction} is denied"
                    ),
                    "Give those policies fewer peers or ports. Each port takes an entry for each distinct peer of its rule.",
                ));
            }
            let is_being_added =
                || self.endpoints.pending_adds().any(|(endpoint, _)| endpoint.owner.pod == *name);
            if subject.has_unknown_labels() && !is_being_added() {
                closed.push(Problem::new(
                    format!("the Pod {name:?} is not known and a network policy may select it, so its traffic is denied"),
                    "Create the Pod object, or remove its sandbox.",
                ));
            }
        }
        problems.extend(closed.into_iter().take(MAX_REPORTED));
        problems.extend(self.unsupported_policies(true));
        problems
    }

    pub(crate) fn policy_notices(&self) -> Vec<Problem> {
        let policies = self.cluster.store.policy.policies();
        let mode = self.policy_mode();
        if let Some(other) = self.other_enforcer().filter(|_| self.settings.network_policy != PolicyMode::Off)
        {
            return vec![Problem::new(
                format!("eniac leaves network policy to {other}"),
                "To have eniac enforce it, remove that program and what is named here.",
            )];
        }
        let mut notices = Vec::new();
        if self.policy.compiler.keeps_previous_rules() {
            notices.push(Problem::new(
                "the previous agent's network policy rules are in force, until this agent knows every policy and peer",
                "If this persists, solve the problems that are listed.",
            ));
        }
        if mode == PolicyMode::Audit && policies.len() > 0 {
            notices.push(Problem::new(
                "network policy is only audited, so no connection is denied",
                "Once `eniac monitor` shows no connection that must work, set ENIAC_NETWORK_POLICY=enforce.",
            ));
        }
        if mode != PolicyMode::Off {
            notices.extend(self.unsupported_policies(false));
        }
        notices
    }

    /// Describes the policies that are not enforced as written, and that do or do not apply to a pod of this node.
    fn unsupported_policies(&self, applies_here: bool) -> impl Iterator<Item = Problem> {
        let selections = || self.policy.compiler.subjects().flat_map(|(_, subject)| subject.selections());
        let is_applied = move |policy: &Policy| {
            selections().flat_map(|selection| selection.policies()).any(|other| std::ptr::eq(other, policy))
        };
        let unsupported =
            self.cluster.store.policy.policies().filter(|policy| !policy.unsupported.is_empty());
        let chosen = unsupported.filter(move |policy| is_applied(policy) == applies_here);
        chosen.filter_map(|policy| policy.problem()).take(MAX_REPORTED)
    }

    pub(crate) fn policy_status(&self) -> status::NetworkPolicy {
        let compiler = &self.policy.compiler;
        let restricted = compiler
            .subjects()
            .filter(|(_, subject)| subject.is_restricted() && !subject.addresses.is_empty());
        status::NetworkPolicy {
            mode: self.policy_mode().label().into(),
            policies: self.cluster.store.policy.policies().len(),
            pods: restricted.count(),
            entries: compiler.tables().map_or(0, |tables| tables.entry_count()),
            capacity: MAX_RULE_ENTRIES,
            watches_all_pods: compiler.watched_kinds().contains(&Kind::PeerPod),
        }
    }

    /// Returns the directions in which a policy restricts the pod.
    pub(crate) fn restricted_directions(&self, pod: &str) -> Vec<String> {
        let restrictions = self.policy.compiler.subject(pod).and_then(|subject| subject.enforced.as_ref());
        let directions = PolicyDirection::ALL.into_iter().zip(restrictions.into_iter().flatten());
        let restricted = directions.filter(|(_, restriction)| **restriction != Restriction::None);
        restricted.map(|(direction, _)| direction.label().into()).collect()
    }
}
