//! The output of `eniac top --json`. Keys may be added, but are never removed or given another meaning.

use eniac_model::Problem;
use eniac_model::traffic::Counts;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::flow_log::Connection;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub version: u32,
    pub time: Timestamp,
    /// The time over which the rates were measured.
    pub interval_seconds: f64,
    pub pods: Vec<PodUse>,
    pub cards: Vec<CardUse>,
    pub flows: Vec<FlowUse>,
    /// What the sample lacks, and why.
    pub notices: Vec<Problem>,
}

/// The counts since a pod started, and their rates during the interval.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    #[serde(flatten)]
    pub counts: Counts,
    pub per_second: Counts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates {
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl Rates {
    pub fn both(self) -> u64 {
        self.sent_bytes.saturating_add(self.received_bytes)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PodUse {
    /// Only the kubectl plugin names the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// `namespace/name`.
    pub pod: String,
    /// The name of the ENIConfig of a team's pod.
    pub team: Option<String>,
    /// The pod's IP traffic.
    #[serde(flatten)]
    pub usage: Usage,
    /// The same traffic by card and destination class.
    pub groups: Vec<GroupUse>,
    pub efas: Vec<EfaUse>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupUse {
    /// This is null for traffic within the node.
    pub card: Option<u16>,
    pub destination: String,
    #[serde(flatten)]
    pub usage: Usage,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EfaUse {
    pub device: String,
    pub card: u16,
    /// The device's hardware counters, which include what earlier pods have done with it.
    pub counters: eniac_model::hardware::Counters,
    pub per_second: Rates,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CardUse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub card: u16,
    pub pods: u32,
    /// The IP traffic of the card's ENIs, including the node's own.
    pub per_second: Rates,
    pub efa_per_second: Option<Rates>,
    /// The lowest index among the cards that share `bandwidth_bits_per_second`.
    pub group: u16,
    pub bandwidth_bits_per_second: Option<u64>,
    /// The IP traffic of the whole group in its busier direction, as a percentage of the bandwidth.
    pub bandwidth_percent: Option<f64>,
    pub egress_budget_bits_per_second: Option<u64>,
    pub ingress_budget_bits_per_second: Option<u64>,
    /// The use of whichever budget is more used.
    pub budget_percent: Option<f64>,
    /// The pod with the most IP traffic on the card.
    pub busiest_pod: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FlowUse {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(flatten)]
    pub connection: Connection,
    pub per_second: Rates,
}

impl PodUse {
    pub fn efa_bytes_per_second(&self) -> u64 {
        self.efas.iter().fold(0, |sum, efa| sum.saturating_add(efa.per_second.both()))
    }
}

impl Sample {
    /// Adds another node's sample.
    pub fn merge(&mut self, node: &str, other: Self) {
        let node = || Some(node.to_owned());
        self.interval_seconds = self.interval_seconds.max(other.interval_seconds);
        self.pods.extend(other.pods.into_iter().map(|pod| PodUse { node: node(), ..pod }));
        self.cards.extend(other.cards.into_iter().map(|card| CardUse { node: node(), ..card }));
        self.flows.extend(other.flows.into_iter().map(|flow| FlowUse { node: node(), ..flow }));
    }
}
