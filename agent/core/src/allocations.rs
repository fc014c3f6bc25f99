//! Keeps track of the devices that kubelet has given to pods.
//!
//! kubelet chooses a pod's devices before it starts the pod's sandbox. So a list that was requested after an ADD arrived
//! has that pod's devices.

use std::collections::BTreeMap;
use std::time::Duration;

use eniac_model::hardware::Allocations;
use eniac_model::{Problem, Time};

use crate::problems;
use crate::topology::{PodDevices, Topology};

/// How long an ADD waits for kubelet's answer.
pub const KUBELET_TIMEOUT: Duration = Duration::from_millis(800);
/// An ADD that arrives during a request needs the next one too, so an answer may take half of the timeout.
const SLOW_ANSWER: Duration = KUBELET_TIMEOUT.checked_div(2).unwrap();
/// kubelet allows all its clients together 100 requests a second.
pub const MIN_LIST_INTERVAL: Duration = Duration::from_millis(25);
/// How often the list is requested when no ADD needs it. Pods with hostNetwork get devices without an ADD.
const LIST_INTERVAL: Duration = Duration::from_secs(5);

/// A list is identified by the time at which it was requested.
#[derive(Default)]
pub struct AllocationTracker {
    allocations: Allocations,
    /// The accelerators and EFAs among `allocations`, by `namespace/name`.
    pub by_pod: BTreeMap<String, PodDevices>,
    in_flight: Option<Time>,
    last_finished: Option<Time>,
    last_answered: Option<Time>,
    /// Why the last list failed or came too late.
    last_problem: Option<Problem>,
}

impl AllocationTracker {
    pub fn has_tried(&self) -> bool {
        self.last_finished.is_some()
    }

    /// Whether `by_pod` has the devices of a pod whose ADD arrived at `since`.
    pub fn is_current_for(&self, since: Time) -> bool {
        self.last_answered >= Some(since)
    }

    pub fn lists_devices_of(&self, pod: &str) -> bool {
        self.allocations.contains_key(pod)
    }

    /// Whether an ADD that arrived at `since` should go on waiting for a list. A failed request is retried only if
    /// kubelet has answered recently, so that a lasting failure delays no pod.
    pub fn keeps_waiting(&self, since: Time, now: Time) -> bool {
        let may_recover = self.last_answered.is_some_and(|answered| now.since(answered) < 2 * LIST_INTERVAL);
        !self.is_current_for(since)
            && (self.last_finished < Some(since) || may_recover)
            && now.since(since) < KUBELET_TIMEOUT
    }

    pub fn problem(&self, now: Time) -> Option<Problem> {
        self.last_problem.clone().or_else(|| self.slowness(now))
    }

    fn slowness(&self, now: Time) -> Option<Problem> {
        let is_slow = self.in_flight.is_some_and(|requested| now.since(requested) >= SLOW_ANSWER);
        is_slow.then(|| problems::kubelet_is_slow(SLOW_ANSWER))
    }

    /// Returns whether a list is due, and if so records that it is requested now. Only one request is in flight at a time.
    pub fn begin_list(&mut self, has_waiting_add: bool, now: Time) -> bool {
        let interval = if has_waiting_add { MIN_LIST_INTERVAL } else { LIST_INTERVAL };
        let is_due = self.in_flight.is_none()
            && self.last_finished.is_none_or(|requested| now.since(requested) >= interval);
        if is_due {
            self.in_flight = Some(now);
        }
        is_due
    }

    /// After a failure the last answer stays in force, since running pods keep their devices.
    pub fn finish_list(&mut self, result: Result<Allocations, Problem>, now: Time) {
        self.last_problem = self.slowness(now);
        self.last_finished = self.in_flight.take();
        match result {
            Ok(allocations) => {
                self.allocations = allocations;
                self.last_answered = self.last_finished;
            }
            Err(problem) => self.last_problem = Some(problem),
        }
    }

    pub fn resolve(&mut self, topology: &Topology) {
        let resolve = |(pod, devices): (&String, &Vec<_>)| Some((pod.clone(), topology.resolve(devices)?));
        self.by_pod = self.allocations.iter().filter_map(resolve).collect();
    }
}
