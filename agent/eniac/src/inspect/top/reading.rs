//! The counters at one moment, and the rates between two such readings.

use std::collections::BTreeMap;
use std::time::Instant;

use eniac_datapath::{TrafficMaps, VethTraffic};
use eniac_linux::hardware::{Sysfs, Traffic, link_traffic};
use eniac_model::Problem;
use eniac_model::hardware::Counters;
use eniac_model::traffic::Counts;
use eniac_output::top::{Rates, Usage};

use crate::inspect::{Node, string};

pub struct Reading {
    pub time: Instant,
    /// The pods' traffic by the ifindexes of their veths.
    pub veths: BTreeMap<u32, VethTraffic>,
    /// Each link's received and sent traffic, by its name.
    pub links: BTreeMap<String, [Traffic; 2]>,
    /// The EFAs' counters, by the name of the RDMA device.
    pub efas: BTreeMap<String, Counters>,
}

impl Reading {
    pub fn take(maps: &TrafficMaps, node: &Node, sysfs: &Sysfs) -> Result<Self, Problem> {
        let (time, veths, links) = (Instant::now(), maps.by_veth()?, link_traffic());
        let devices =
            node.tables.cards.values().map(|card| string(&card.efa_device)).filter(|name| !name.is_empty());
        let efas = devices.map(|device| (device.clone(), sysfs.efa_counters(&device, |_| true))).collect();
        Ok(Self { time, veths, links, efas })
    }
}

pub struct Interval<'a> {
    pub before: &'a Reading,
    pub after: &'a Reading,
}

impl Interval<'_> {
    pub fn seconds(&self) -> f64 {
        (self.after.time - self.before.time).as_secs_f64()
    }

    pub fn rate(&self, before: u64, after: u64) -> u64 {
        (after.saturating_sub(before) as f64 / self.seconds()).round() as u64
    }

    pub fn usage(&self, before: Counts, after: Counts) -> Usage {
        Usage { counts: after, per_second: before.combine(after, |before, after| self.rate(before, after)) }
    }

    /// A link that is missing from either reading has no rates.
    pub fn link_rates(&self, link: &str) -> Option<Rates> {
        let ([received_before, sent_before], [received, sent]) =
            (self.before.links.get(link)?, self.after.links.get(link)?);
        Some(Rates {
            sent_bytes: self.rate(sent_before.bytes, sent.bytes),
            received_bytes: self.rate(received_before.bytes, received.bytes),
        })
    }

    pub fn efa_rates(&self, device: &str) -> Option<Rates> {
        let (before, after) = (self.before.efas.get(device)?, self.after.efas.get(device)?);
        let rate = |counter| Some(self.rate(*before.get(counter)?, *after.get(counter)?));
        Some(Rates { sent_bytes: rate("tx_bytes")?, received_bytes: rate("rx_bytes")? })
    }
}
