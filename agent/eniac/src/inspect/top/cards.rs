//! Computes each card's use of its bandwidth and of its budgets.

use eniac_common::Card;
use eniac_datapath::live::Tables;
use eniac_output::top::{CardUse, PodUse, Rates};

use super::reading::Interval;
use crate::inspect::string;

pub fn describe(tables: &Tables, pods: &[PodUse], interval: &Interval<'_>) -> Vec<CardUse> {
    let describe = |(index, card): (&u32, &Card)| {
        let index = *index as u16;
        let per_second = rates(tables, interval, |other| other == index);
        let is_in_group =
            |other: u16| tables.cards.get(&other.into()).is_some_and(|other| other.group == card.group);
        let of_group = rates(tables, interval, is_in_group);
        let [bandwidth, egress_budget, ingress_budget] =
            [u64::from(card.ip_mbps) * 1_000_000, card.egress_budget, card.ingress_budget]
                .map(|bits| (bits != 0).then_some(bits));
        let budgets = [
            percent(per_second.sent_bytes, egress_budget),
            percent(per_second.received_bytes, ingress_budget),
        ];
        CardUse {
            node: None,
            card: index,
            pods: card.pods,
            per_second,
            efa_per_second: interval.efa_rates(&string(&card.efa_device)),
            group: card.group as u16,
            bandwidth_bits_per_second: bandwidth,
            bandwidth_percent: percent(of_group.sent_bytes.max(of_group.received_bytes), bandwidth),
            egress_budget_bits_per_second: egress_budget,
            ingress_budget_bits_per_second: ingress_budget,
            budget_percent: budgets.into_iter().flatten().reduce(f64::max),
            busiest_pod: busiest_pod(pods, index),
        }
    };
    tables.cards.iter().map(describe).collect()
}

/// Adds up the rates of the ENIs on the chosen cards.
fn rates(tables: &Tables, interval: &Interval<'_>, is_chosen: impl Fn(u16) -> bool) -> Rates {
    let enis = tables.enis.values().filter(|eni| is_chosen(eni.card));
    enis.filter_map(|eni| interval.link_rates(&string(&eni.link))).fold(Rates::default(), |sum, rates| {
        Rates {
            sent_bytes: sum.sent_bytes + rates.sent_bytes,
            received_bytes: sum.received_bytes + rates.received_bytes,
        }
    })
}

fn percent(bytes_per_second: u64, limit_bits_per_second: Option<u64>) -> Option<f64> {
    Some(bytes_per_second as f64 * 800.0 / limit_bits_per_second? as f64)
}

fn busiest_pod(pods: &[PodUse], card: u16) -> Option<String> {
    let rate = |pod: &PodUse| -> u64 {
        pod.groups
            .iter()
            .filter(|group| group.card == Some(card))
            .map(|group| group.usage.per_second.bytes())
            .sum()
    };
    pods.iter().filter(|pod| rate(pod) > 0).max_by_key(|pod| rate(pod)).map(|pod| pod.pod.clone())
}
