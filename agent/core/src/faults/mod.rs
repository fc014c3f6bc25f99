//! Tracks the faults of the node's EFAs and ENIs over time.

mod counters;
mod debounce;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use eniac_model::Time;
use eniac_model::fault::{FaultCondition, Finding};
use eniac_model::hardware::DeviceCounters;

use self::counters::CounterWatch;
pub use self::counters::is_error_counter;
pub use self::debounce::key_of;
use self::debounce::{Debouncer, FaultKey};

/// How long a new agent leaves a condition as it is unless it finds a fault. Finding a dead ENI again takes that long.
const STARTUP_GRACE: Duration = Duration::from_secs(30);

/// A pod's `namespace/name` and its UID. The UID tells a pod from an earlier one of the same name.
type NotifiedPod = (String, Option<String>);

#[derive(Default)]
pub struct FaultTracker {
    pub efa_counters: CounterWatch,
    pub ena_counters: CounterWatch,
    pub unresponsive_efas: BTreeSet<String>,
    debouncer: Debouncer,
    /// When the agent first knew its links.
    watching_since: Option<Time>,
    /// The findings behind each condition that is known.
    pub conditions: BTreeMap<FaultCondition, Vec<Finding>>,
    /// The pods that have been told of each finding, with the cause that they were told.
    pub notified: BTreeMap<FaultKey, (String, BTreeSet<NotifiedPod>)>,
}

impl FaultTracker {
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.debouncer.findings()
    }

    pub fn record_counters(&mut self, counters: &DeviceCounters, now: Time) {
        self.efa_counters.record(counters.efas.iter(), now);
        self.ena_counters.record(counters.enas.iter(), now);
        self.unresponsive_efas.clone_from(&counters.unresponsive_efas);
    }

    /// Updates the findings and the conditions from what is wrong at this moment.
    pub fn observe(&mut self, symptoms: Vec<Finding>, now: Time) {
        self.debouncer.observe(symptoms, now);
        let has_settled = now.since(*self.watching_since.get_or_insert(now)) >= STARTUP_GRACE;
        for condition in FaultCondition::ALL {
            let findings: Vec<_> =
                self.findings().filter(|finding| finding.fault.condition() == condition).cloned().collect();
            if has_settled || !findings.is_empty() || self.conditions.contains_key(&condition) {
                self.conditions.insert(condition, findings);
            }
        }
    }
}
