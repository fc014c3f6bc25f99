//! The series of each card: its slots and topology, its budgets, and its devices' counters.

use std::collections::BTreeMap;

use eniac_linux::hardware::{self, Hardware, Traffic};
use eniac_model::status::{Budget, Card, Details};

use crate::page::{Labels, Page, by};

type Counters = BTreeMap<String, u64>;

/// The devices' counters. Each entry has the labels of the card and of the device.
#[derive(Default)]
pub struct Readings {
    /// Each link's received traffic, followed by its sent traffic.
    traffic: Vec<(Labels, [Traffic; 2])>,
    ena: Vec<(Labels, Counters)>,
    efa: Vec<(Labels, Counters)>,
}

impl Readings {
    pub fn take(details: &Details, hardware: &Hardware) -> Self {
        let mut readings = Self::default();
        let traffic = hardware::link_traffic();
        for (eni, link) in details.enis.iter().filter_map(|eni| Some((eni, eni.link.as_ref()?))) {
            let labels = [by("card", &eni.card), by("eni", &eni.id)].concat();
            if let Some(traffic) = traffic.get(link) {
                readings.traffic.push((labels.clone(), *traffic));
            }
            readings.ena.push((labels, hardware.link_counters(link)));
        }
        for (card, device) in
            details.cards.iter().filter_map(|card| Some((card.card, card.efa_device.as_ref()?)))
        {
            readings.efa.push((
                [by("card", &card), by("efa_device", device)].concat(),
                hardware.sysfs.efa_counters(device, |_| true),
            ));
        }
        readings
    }

    /// Returns the counters of one EFA, each with the labels of the card and the device.
    pub fn efa_counters(&self, device: &str) -> impl Iterator<Item = (&Labels, &String, u64)> {
        let efa = self.efa.iter().find(|(labels, _)| labels.contains(&("efa_device", device.into())));
        efa.into_iter()
            .flat_map(|(labels, counters)| counters.iter().map(move |(name, value)| (labels, name, *value)))
    }
}

impl Page {
    pub(crate) fn cards(&mut self, details: &Details, readings: &Readings) {
        let each = |value: fn(&Card) -> usize| {
            details.cards.iter().map(move |card| (by("card", &card.card), value(card)))
        };
        self.gauges("card_slots", "ENI slots that a card has", each(|card| card.slots.into()));
        self.gauges("card_slots_used", "Slots that hold an ENI", each(|card| card.slots_used));
        self.gauges("card_pods", "Pod addresses in use on a card", each(|card| card.pods));
        self.gauges("card_reserved", "Whether pods are kept off a card", each(|card| card.reserved.into()));
        let info = details.cards.iter().map(|card| {
            let efa = card.efa_device.clone().unwrap_or_default();
            let numa_node = card.numa_node.map(|node| node.to_string()).unwrap_or_default();
            let known = [by("efa_device", &efa), by("numa_node", &numa_node)];
            ([by("card", &card.card), by("group", &card.group), known.concat()].concat(), 1)
        });
        self.gauges("card_info", "A card's bandwidth group, EFA device and NUMA node", info);
        // A bandwidth group is named after its lowest card, which reports for the group. 1 Mbit/s is 125,000 bytes/s.
        let lowest_cards = details.cards.iter().filter(|card| card.card == card.group && card.ip_mbps > 0);
        let bandwidths = lowest_cards.map(|card| (by("group", &card.group), card.ip_mbps as usize * 125_000));
        self.gauges(
            "card_group_ip_bandwidth_bytes",
            "IP bytes a second that a group's cards share",
            bandwidths,
        );

        let budgets = || details.cards.iter().flat_map(budgets);
        let rates =
            budgets().filter_map(|(labels, budget)| Some((labels, (budget.bits_per_second? / 8) as usize)));
        self.gauges("card_budget_bytes", "IP bytes a second that a card may carry", rates);
        let drops = budgets().map(|(labels, budget)| (labels, budget.dropped));
        self.counters(
            "card_budget_dropped_packets_total",
            "Packets dropped for exceeding a card's budget",
            drops,
        );
        self.devices(readings);
    }

    fn devices(&mut self, readings: &Readings) {
        let traffic = |amount: fn(Traffic) -> u64| {
            readings.traffic.iter().flat_map(move |(labels, both)| {
                let directions = ["ingress", "egress"].into_iter().zip(*both);
                directions.map(move |(direction, traffic)| {
                    ([labels.clone(), by("direction", &direction)].concat(), amount(traffic))
                })
            })
        };
        self.counters(
            "card_ip_bytes_total",
            "Bytes on an ENI's link, excluding RDMA",
            traffic(|traffic| traffic.bytes),
        );
        self.counters(
            "card_ip_packets_total",
            "Packets on an ENI's link",
            traffic(|traffic| traffic.packets),
        );

        let exceeded = named(&readings.ena, "allowance", |name| name.strip_suffix("_allowance_exceeded"));
        self.counters(
            "card_ena_allowance_exceeded_total",
            "Packets that EC2 queued or dropped for exceeding an ENA allowance",
            exceeded,
        );
        let available = named(&readings.ena, "allowance", |name| name.strip_suffix("_allowance_available"));
        let available = available.map(|(labels, count)| (labels, count as usize));
        self.gauges("card_ena_allowance_available", "The unused part of an ENA allowance", available);
        let express =
            named(&readings.ena, "counter", |name| name.strip_prefix("ena_srd_")?.strip_suffix("_pkts"));
        self.counters(
            "card_ena_express_packets_total",
            "Packets that ENA Express carried, or that were eligible for it",
            express,
        );
        self.counters(
            "card_efa_total",
            "An EFA's hardware counters",
            named(&readings.efa, "counter", |name| Some(name)),
        );
    }
}

fn budgets(card: &Card) -> [(Labels, &Budget); 2] {
    [("egress", &card.egress), ("ingress", &card.ingress)]
        .map(|(direction, budget)| ([by("card", &card.card), by("direction", &direction)].concat(), budget))
}

/// Returns the counters for which `short` returns a name. That name becomes the value of the label `key`.
fn named(
    devices: &[(Labels, Counters)],
    key: &'static str,
    short: fn(&str) -> Option<&str>,
) -> impl Iterator<Item = (Labels, u64)> {
    devices.iter().flat_map(move |(labels, counters)| {
        counters.iter().filter_map(move |(name, value)| {
            Some(([labels.clone(), by(key, &short(name)?)].concat(), *value))
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Test machines have no ENA device, so the counters' names are from the ENA driver's manual.
    #[test]
    fn only_the_allowance_and_express_counters_of_an_ena_are_exported() {
        let names = [
            "bw_in_allowance_exceeded",
            "conntrack_allowance_available",
            "ena_srd_tx_pkts",
            "ena_srd_mode",
            "queue_0_tx_cnt",
        ];
        let ena = vec![(by("card", &4), names.map(String::from).into_iter().zip(7..).collect())];
        let mut page = Page::default();
        page.devices(&Readings { ena, ..Readings::default() });
        assert_eq!(
            page.samples(),
            [
                r#"card_ena_allowance_exceeded_total{card="4",allowance="bw_in"} 7"#,
                r#"card_ena_allowance_available{card="4",allowance="conntrack"} 8"#,
                r#"card_ena_express_packets_total{card="4",counter="tx"} 9"#,
            ]
        );
    }
}
