//! The series of pods' traffic: the node's totals, and those that name a pod.

use std::collections::BTreeMap;

use eniac_model::status::Details;
use eniac_model::traffic::{Counts, PodTraffic};

use crate::cards::Readings;
use crate::page::{Labels, Page, by, or_empty};

/// Prometheus gives each series the `namespace` and `pod` of the agent, so these labels have other names.
fn pod_labels(pod: &str) -> Labels {
    let (namespace, name) = pod.split_once('/').unwrap_or(("", pod));
    [by("pod_namespace", &namespace), by("pod_name", &name)].concat()
}

impl Page {
    pub(crate) fn traffic(&mut self, details: &Details) {
        let totals = details.traffic.iter().map(|(class, counts)| (by("destination", class), *counts));
        self.counts("traffic", "all pods", &totals.collect::<Vec<_>>());
    }

    /// The families are always on the page, and have no series unless `pods` is given.
    pub(crate) fn pod_traffic(
        &mut self,
        details: &Details,
        pods: Option<&BTreeMap<String, PodTraffic>>,
        readings: &Readings,
    ) {
        let groups = pods.into_iter().flatten().flat_map(|(pod, traffic)| {
            traffic.groups.iter().map(|(group, counts)| {
                let labels = [
                    pod_labels(pod),
                    by("card", &or_empty(group.card)),
                    by("destination", &group.destination.label()),
                ];
                (labels.concat(), *counts)
            })
        });
        self.counts("pod", "a pod", &groups.collect::<Vec<_>>());

        let devices = details.pcie_roots.iter().flat_map(|root| &root.devices);
        let efas = devices.filter(|device| device.kind == "efa" && pods.is_some());
        let mut series = Vec::new();
        for (pod, efa) in efas.flat_map(|efa| efa.pods.iter().map(move |pod| (pod, efa))) {
            for (labels, counter, value) in readings.efa_counters(&or_empty(efa.name.as_ref())) {
                series.push(([pod_labels(pod), labels.clone(), by("counter", counter)].concat(), value));
            }
        }
        self.counters("pod_efa_total", "The hardware counters of an EFA that a pod holds", series);
    }

    fn counts(&mut self, prefix: &str, whose: &str, counts: &[(Labels, Counts)]) {
        let mut family = |name: &str, help: &str, values: fn(&Counts) -> [u64; 2]| {
            let series = counts.iter().flat_map(|(labels, counts)| {
                let directions = ["egress", "ingress"].into_iter().zip(values(counts));
                directions
                    .map(|(direction, value)| ([labels.clone(), by("direction", &direction)].concat(), value))
            });
            self.counters(&format!("{prefix}_{name}_total"), &format!("{help} {whose}"), series);
        };
        family("bytes", "Bytes from and to", |counts| [counts.sent_bytes, counts.received_bytes]);
        family("packets", "Packets from and to", |counts| [counts.sent_packets, counts.received_packets]);
        family("connections", "New connections from and to", |counts| {
            [counts.opened_connections, counts.accepted_connections]
        });
        family("dropped_packets", "Packets that the eBPF programs dropped, from and to", |counts| {
            [counts.dropped_sent_packets, counts.dropped_received_packets]
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_name_stays_within_its_label() {
        let mut page = Page::default();
        let counts = Counts { sent_bytes: 7, ..Counts::default() };
        page.counts("pod", "", &[(pod_labels("shop/a\"} 1\nb/c"), counts)]);
        assert_eq!(
            page.samples()[0],
            r#"pod_bytes_total{pod_namespace="shop",pod_name="a\"} 1\nb/c",direction="egress"} 7"#
        );
    }
}
