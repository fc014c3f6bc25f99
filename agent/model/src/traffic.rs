//! Pods' traffic, as the commands and the metrics report it.

use std::collections::BTreeMap;

pub use eniac_common::DestinationClass;
use eniac_common::{TrafficCounts, Volume};
use serde::{Deserialize, Serialize};

use crate::CardIndex;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub received_packets: u64,
    pub opened_connections: u64,
    pub accepted_connections: u64,
    /// The packets from the pod that eniac dropped.
    pub dropped_sent_packets: u64,
    /// The packets to the pod that eniac dropped.
    pub dropped_received_packets: u64,
}

impl Counts {
    /// Applies `combine` to each field of `self` and the same field of `other`.
    pub fn combine(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            sent_bytes: combine(self.sent_bytes, other.sent_bytes),
            received_bytes: combine(self.received_bytes, other.received_bytes),
            sent_packets: combine(self.sent_packets, other.sent_packets),
            received_packets: combine(self.received_packets, other.received_packets),
            opened_connections: combine(self.opened_connections, other.opened_connections),
            accepted_connections: combine(self.accepted_connections, other.accepted_connections),
            dropped_sent_packets: combine(self.dropped_sent_packets, other.dropped_sent_packets),
            dropped_received_packets: combine(self.dropped_received_packets, other.dropped_received_packets),
        }
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }

    pub fn bytes(&self) -> u64 {
        self.sent_bytes.saturating_add(self.received_bytes)
    }

    pub fn connections(&self) -> u64 {
        self.opened_connections.saturating_add(self.accepted_connections)
    }

    pub fn drops(&self) -> u64 {
        self.dropped_sent_packets.saturating_add(self.dropped_received_packets)
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), Self::plus)
    }
}

impl From<TrafficCounts> for Counts {
    fn from(counts: TrafficCounts) -> Self {
        let (by_veth, past_veth) = (counts.received_by_veth, counts.received_past_veth);
        Self {
            sent_bytes: counts.sent.bytes,
            received_bytes: by_veth.bytes.saturating_add(past_veth.bytes),
            sent_packets: counts.sent.packets,
            received_packets: by_veth.packets.saturating_add(past_veth.packets),
            opened_connections: counts.opened,
            accepted_connections: counts.accepted,
            dropped_sent_packets: counts.sent_and_dropped.packets,
            dropped_received_packets: counts.received_and_dropped.packets,
        }
    }
}

/// The card that some traffic crosses, and where its other end is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TrafficGroup {
    pub card: Option<CardIndex>,
    pub destination: DestinationClass,
}

impl TrafficGroup {
    pub const SAME_NODE: Self = Self { card: None, destination: DestinationClass::SameNode };
}

/// What a pod has sent and received since it started.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodTraffic {
    pub total: Counts,
    pub groups: BTreeMap<TrafficGroup, Counts>,
}

/// The kernel's own counters of a pod's veth, from the pod's side.
#[derive(Clone, Copy, Debug, Default)]
pub struct VethCounters {
    pub sent: Volume,
    pub received: Volume,
}

impl PodTraffic {
    /// Combines what the programs have `counted` with the veth's counters, which must have been read first.
    ///
    /// The totals come from the veth, which has counted since the pod started, with or without the programs. The ENIs
    /// always have the programs, so any traffic that the programs have not counted has stayed on the node.
    pub fn new(veth: VethCounters, counted: &BTreeMap<TrafficGroup, TrafficCounts>) -> Self {
        let mut all = TrafficCounts::default();
        counted.values().for_each(|counts| all.add(*counts));
        let total = Counts::from(TrafficCounts { sent: veth.sent, received_by_veth: veth.received, ..all });
        let dropped = Counts::from(TrafficCounts { sent: all.sent_and_dropped, ..TrafficCounts::default() });
        let uncounted = total.minus(all.into()).minus(dropped);

        let mut groups: BTreeMap<_, Counts> =
            counted.iter().map(|(group, counts)| (*group, (*counts).into())).collect();
        let same_node = groups.entry(TrafficGroup::SAME_NODE).or_default();
        *same_node = same_node.plus(uncounted);
        Self { total, groups }
    }

    /// Adds the traffic of another of the pod's interfaces.
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    /// Raises each count to that of an earlier reading. A reading can miss packets that are being counted meanwhile.
    pub fn raise_to(&mut self, earlier: &Self) {
        self.combine(earlier, u64::max);
    }

    fn combine(&mut self, other: &Self, combine: fn(u64, u64) -> u64) {
        self.total = self.total.combine(other.total, combine);
        for (group, counts) in &other.groups {
            let own = self.groups.entry(*group).or_default();
            *own = own.combine(*counts, combine);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTSIDE: TrafficGroup =
        TrafficGroup { card: Some(CardIndex(0)), destination: DestinationClass::Outside };

    fn volume(bytes: u64) -> Volume {
        Volume { packets: bytes / 100, bytes }
    }

    fn bytes(counts: &Counts) -> [u64; 2] {
        [counts.sent_bytes, counts.received_bytes]
    }

    #[test]
    fn the_total_adds_what_skipped_the_veth_and_the_rest_stayed_on_the_node() {
        let counts = TrafficCounts {
            sent: volume(7000),
            received_by_veth: volume(1000),
            received_past_veth: volume(50_000),
            sent_and_dropped: volume(2000),
            ..TrafficCounts::default()
        };
        let veth = VethCounters { sent: volume(10_000), received: volume(1300) };
        let traffic = PodTraffic::new(veth, &[(OUTSIDE, counts)].into());
        assert_eq!(bytes(&traffic.total), [10_000, 51_300]);
        assert_eq!(bytes(&traffic.groups[&OUTSIDE]), [7000, 51_000]);
        assert_eq!(bytes(&traffic.groups[&TrafficGroup::SAME_NODE]), [1000, 300]);
        assert_eq!(traffic.total.drops(), 20);
    }

    #[test]
    fn packets_that_were_counted_after_the_veth_was_read_are_not_taken_for_local_traffic() {
        let counts = TrafficCounts { sent: volume(9000), ..TrafficCounts::default() };
        let veth = VethCounters { sent: volume(8000), ..VethCounters::default() };
        let traffic = PodTraffic::new(veth, &[(OUTSIDE, counts)].into());
        assert_eq!(traffic.groups[&TrafficGroup::SAME_NODE], Counts::default());
    }
}
