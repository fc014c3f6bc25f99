//! The options that choose which traffic `top` shows, and in which order.

use std::cmp::Reverse;

use clap::builder::PossibleValuesParser;
use clap::{Args, ValueEnum, value_parser};
use eniac_model::text::json_name;
use eniac_model::traffic::DestinationClass;
use serde::Serialize;

use super::sample::{PodUse, Sample, Usage};
use crate::PodFilter;

/// A node's sample has at most this many flows.
const MAX_FLOWS: usize = 20;

#[derive(Args, Clone, Debug)]
pub struct View {
    /// Count only the traffic to and from these destinations.
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(DestinationClass::ALL.map(DestinationClass::label)))]
    pub destination: Vec<String>,
    /// Count only the traffic on this card.
    #[arg(long)]
    pub card: Option<u16>,
    /// The order of the pods.
    #[arg(long, default_value = "rate", ignore_case = true)]
    pub sort: Order,
    /// The seconds over which the rates are measured.
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = value_parser!(u16).range(1..=3600))]
    pub interval: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Order {
    /// By the current rate in both directions, EFA included.
    Rate,
    /// By the current rate of sending.
    Sent,
    /// By the current rate of receiving.
    Received,
    /// By the bytes in both directions since the pod started.
    Total,
    /// By the current rate of new connections.
    Connections,
    /// By the current rate of drops.
    Drops,
}

impl Order {
    pub(super) fn next(self) -> Self {
        let all = Self::value_variants();
        all[(self as usize + 1) % all.len()]
    }

    /// Pods with the same rate, such as idle ones, are ordered by their count since they started.
    fn rank(self, pod: &PodUse) -> [u64; 2] {
        let Usage { counts, per_second } = pod.usage;
        match self {
            Self::Rate => [per_second.bytes().saturating_add(pod.efa_bytes_per_second()), counts.bytes()],
            Self::Sent => [per_second.sent_bytes, counts.sent_bytes],
            Self::Received => [per_second.received_bytes, counts.received_bytes],
            Self::Total => [counts.bytes(), 0],
            Self::Connections => [per_second.connections(), counts.connections()],
            Self::Drops => [per_second.drops(), counts.drops()],
        }
    }
}

impl View {
    /// Reduces one node's sample to the chosen pods and traffic.
    pub fn select(&self, sample: &mut Sample, pods: &PodFilter) {
        sample.pods.retain(|pod| pods.matches(&pod.pod));
        sample.cards.retain(|card| self.card.is_none_or(|chosen| chosen == card.card));
        sample.flows.retain(|flow| {
            pods.matches(&flow.connection.pod)
                && self.includes(flow.connection.card, &flow.connection.destination)
        });
        if self.card.is_some() || !self.destination.is_empty() {
            for pod in &mut sample.pods {
                pod.groups.retain(|group| self.includes(group.card, &group.destination));
                pod.efas.retain(|efa| self.destination.is_empty() && self.card == Some(efa.card));
                pod.usage = Usage {
                    counts: pod.groups.iter().map(|group| group.usage.counts).sum(),
                    per_second: pod.groups.iter().map(|group| group.usage.per_second).sum(),
                };
            }
        }
        self.sort(sample);
        sample.flows.truncate(MAX_FLOWS);
    }

    fn includes(&self, card: Option<u16>, destination: &str) -> bool {
        (self.card.is_none() || self.card == card)
            && (self.destination.is_empty()
                || self.destination.iter().any(|class| class.eq_ignore_ascii_case(destination)))
    }

    pub fn sort(&self, sample: &mut Sample) {
        sample.pods.sort_by_key(|pod| Reverse(self.sort.rank(pod)));
        sample.cards.sort_by_key(|card| {
            Reverse((
                card.per_second.both().saturating_add(card.efa_per_second.unwrap_or_default().both()),
                card.pods,
            ))
        });
        sample.flows.sort_by_key(|flow| Reverse(flow.per_second.both()));
    }

    /// Returns the arguments from which clap would parse this view.
    pub fn arguments(&self) -> Vec<String> {
        let destinations = self.destination.iter().map(|class| format!("--destination={class}"));
        let others = [format!("--sort={}", json_name(self.sort)), format!("--interval={}", self.interval)];
        destinations.chain(self.card.map(|card| format!("--card={card}"))).chain(others).collect()
    }
}
