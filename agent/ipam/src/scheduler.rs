//! Decides when an EC2 call may be made: one call at a time for each *subject* (an ENI, or a kind of listing), with
//! exponential backoff after failures.

use std::collections::BTreeMap;
use std::time::Duration;

use eniac_model::ec2::{Action, CallError, Failure, Request};
use eniac_model::{EniId, Time};

/// What a call is about. Two calls with the same subject are never in flight together.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    DescribeEnis,
    Subnets,
    Leaks,
    /// The creation of an ENI, identified by its client token.
    Token(String),
    /// An ENI's attachment and addresses.
    Eni(EniId),
    /// An ENI's tags and attributes. They are a separate subject so that a failure to set them never delays a pod.
    Attributes(EniId),
}

impl Subject {
    fn of(request: &Request) -> Self {
        match request {
            Request::DescribeEnis => Self::DescribeEnis,
            Request::ListSubnets => Self::Subnets,
            Request::ListLeaked { .. } => Self::Leaks,
            Request::Create(new) => Self::Token(new.token.clone()),
            Request::DeleteOnTermination { eni, .. }
            | Request::SetGroups { eni, .. }
            | Request::AssignIpv6Address { eni }
            | Request::Grant { eni, .. }
            | Request::Tag { eni, .. } => Self::Attributes(eni.clone()),
            Request::Attach { eni, .. }
            | Request::Assign { eni, .. }
            | Request::AssignIpv6 { eni }
            | Request::Unassign { eni, .. }
            | Request::Detach { eni, .. }
            | Request::Delete { eni } => Self::Eni(eni.clone()),
        }
    }
}

#[derive(Debug)]
struct Backoff {
    failures: u32,
    until: Time,
    error: CallError,
}

#[derive(Debug)]
pub(crate) struct CallScheduler {
    in_flight: BTreeMap<Subject, Request>,
    /// The backoff of each EC2 API action. Throttling, a denial or an outage delays every call of the action.
    actions: BTreeMap<Action, Backoff>,
    subjects: BTreeMap<Subject, Backoff>,
    planned: Vec<Request>,
    pub random: fastrand::Rng,
}

impl CallScheduler {
    /// How long a backoff is kept after it has ended. A failure that nothing retried in that time is out of date.
    const BACKOFF_RETENTION: Duration = Duration::from_secs(120);

    pub fn new(seed: u64) -> Self {
        Self {
            in_flight: BTreeMap::new(),
            actions: BTreeMap::new(),
            subjects: BTreeMap::new(),
            planned: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Adds the call to the plan and returns true, unless a backoff or a call in flight prevents it.
    pub fn try_schedule(&mut self, request: Request, now: Time) -> bool {
        let subject = Subject::of(&request);
        let action = request.action();
        let is_backing_off = |backoff: Option<&Backoff>| backoff.is_some_and(|backoff| now < backoff.until);
        // While an action is failing, only one call at a time probes whether it has recovered.
        let is_probing = self.actions.contains_key(&action)
            && self.in_flight.values().any(|other| other.action() == action);
        if self.is_busy(&subject)
            || is_probing
            || is_backing_off(self.actions.get(&action))
            || is_backing_off(self.subjects.get(&subject))
        {
            return false;
        }
        self.in_flight.insert(subject, request.clone());
        self.planned.push(request);
        true
    }

    pub fn take_planned(&mut self, now: Time) -> Vec<Request> {
        self.actions.retain(|_, backoff| now < backoff.until + Self::BACKOFF_RETENTION);
        self.subjects.retain(|_, backoff| now < backoff.until + Self::BACKOFF_RETENTION);
        std::mem::take(&mut self.planned)
    }

    pub fn is_busy(&self, subject: &Subject) -> bool {
        self.in_flight.contains_key(subject)
    }

    pub fn in_flight(&self, subject: &Subject) -> Option<&Request> {
        self.in_flight.get(subject)
    }

    pub fn on_call_finished(&mut self, request: &Request, error: Option<&CallError>, now: Time) {
        let subject = Subject::of(request);
        let action = request.action();
        self.in_flight.remove(&subject);
        match error {
            Some(error) if error.failure.is_general() => {
                let backoff =
                    self.next_backoff(self.actions.get(&action).map(|old| old.failures), error, now);
                self.actions.insert(action, backoff);
            }
            _ => {
                self.actions.remove(&action);
            }
        }
        if error.is_none() {
            self.subjects.remove(&subject);
        }
    }

    /// Delays the next call about this request's subject. Returns the number of consecutive failures.
    pub fn retry_later(&mut self, request: &Request, error: &CallError, now: Time) -> u32 {
        let subject = Subject::of(request);
        let backoff = self.next_backoff(self.subjects.get(&subject).map(|old| old.failures), error, now);
        let failures = backoff.failures;
        self.subjects.insert(subject, backoff);
        failures
    }

    /// Records the error for [`Self::last_error`], and lets the next call about the subject start at once.
    pub fn record_error_without_backoff(&mut self, request: &Request, error: &CallError, now: Time) {
        self.subjects.insert(Subject::of(request), Backoff { failures: 0, until: now, error: error.clone() });
    }

    fn next_backoff(&mut self, earlier_failures: Option<u32>, error: &CallError, now: Time) -> Backoff {
        let failures = earlier_failures.unwrap_or(0);
        let (initial_ms, max_ms): (u64, u64) = match error.failure {
            Failure::Denied | Failure::Refused => (1000, 30_000),
            Failure::Throttled => (1000, 12_000),
            _ => (200, 10_000),
        };
        // The delay doubles with each failure. Limiting the exponent to 16 prevents an overflow.
        let ceiling = max_ms.min(initial_ms << failures.min(16));
        // The jitter spreads out the retries of nodes that failed at the same time.
        let delay = Duration::from_millis(self.random.u64(ceiling / 4..=ceiling));
        Backoff { failures: failures.saturating_add(1), until: now + delay, error: error.clone() }
    }

    /// The actions that are throttled, denied or unanswered.
    pub fn faults(&self) -> impl Iterator<Item = (Action, &CallError)> {
        self.actions.iter().map(|(action, backoff)| (*action, &backoff.error))
    }

    pub fn action_error(&self, action: Action) -> Option<&CallError> {
        self.actions.get(&action).map(|backoff| &backoff.error)
    }

    /// The error of the last failed call about `subject`. A successful call clears it.
    pub fn last_error(&self, subject: &Subject) -> Option<&CallError> {
        self.subjects.get(subject).map(|backoff| &backoff.error)
    }

    pub fn retry_times(&self) -> impl Iterator<Item = Time> {
        self.actions.values().chain(self.subjects.values()).map(|backoff| backoff.until)
    }
}
