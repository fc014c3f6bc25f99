//! The text of eniac's Node conditions.

use eniac_model::cluster::{Availability, NodeStatus};
use eniac_model::fault::{FaultCondition, Finding};

pub const NO_ADDRESSES: &str = "PodAddressesUnavailable";
const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Healthy,
    Unhealthy,
    AgentStopped,
}

/// One Node condition. The Event for a change of the condition has the same reason and message.
pub struct Condition {
    pub kind: &'static str,
    pub state: State,
    pub reason: &'static str,
    pub message: String,
}

impl Condition {
    /// Returns the conditions that `status` knows.
    pub fn all_of(status: &NodeStatus) -> Vec<Self> {
        let of_addresses = match &status.availability {
            Some(Availability::Stopped) => {
                let stopped = |kind| {
                    Self::new(kind, State::AgentStopped, "AgentStopped", "eniac's agent has stopped".into())
                };
                // A broken device outlasts the agent. Its condition stays, so that an upgrade does not reset the timer of a
                // remediation controller.
                return [NO_ADDRESSES, FaultCondition::NetworkDegraded.name()].map(stopped).into();
            }
            Some(Availability::Available) => {
                Some((State::Healthy, "PodAddressesAvailable", "eniac has addresses for new pods".into()))
            }
            Some(Availability::Unavailable(problem)) => Some((
                State::Unhealthy,
                "NoPodAddresses",
                format!("This node cannot address another pod: {problem}"),
            )),
            None => None,
        };
        let of_addresses =
            of_addresses.map(|(state, reason, message)| Self::new(NO_ADDRESSES, state, reason, message));
        let of_faults =
            status.faults.iter().map(|(condition, findings)| Self::of_findings(*condition, findings));
        of_addresses.into_iter().chain(of_faults).collect()
    }

    fn of_findings(condition: FaultCondition, findings: &[Finding]) -> Self {
        let Some(first) = findings.first() else {
            let (reason, message) = match condition {
                FaultCondition::EfaUnavailable => ("EFAsAvailable", "No attached EFA is missing or down"),
                FaultCondition::EniUnavailable => ("ENIsAvailable", "No ENI that eniac uses is down"),
                FaultCondition::NetworkDegraded => {
                    ("CountersNormal", "No error counter of an EFA or an ENA is rising")
                }
            };
            return Self::new(condition.name(), State::Healthy, reason, message.into());
        };
        let causes: Vec<_> = findings.iter().map(|finding| finding.problem.cause.as_str()).collect();
        let message = format!("{}. {}", causes.join("; "), first.problem.fix);
        Self::new(condition.name(), State::Unhealthy, first.fault.reason(), message)
    }

    fn new(kind: &'static str, state: State, reason: &'static str, mut message: String) -> Self {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Self { kind, state, reason, message }
    }

    /// Each of the conditions is true when something is wrong.
    pub fn status(&self) -> &'static str {
        match self.state {
            State::Healthy => "False",
            State::Unhealthy => "True",
            State::AgentStopped => "Unknown",
        }
    }
}

/// The types of the conditions that eniac writes.
pub fn kinds() -> impl Iterator<Item = &'static str> {
    [NO_ADDRESSES].into_iter().chain(FaultCondition::ALL.map(FaultCondition::name))
}
