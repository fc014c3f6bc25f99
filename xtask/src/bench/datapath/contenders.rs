//! Parses each contender's figures from the example's output. A contender is one of the setups that the benchmark
//! compares, such as eniac with 110 pods.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::bench::figures::Figures;

#[derive(Clone, Copy, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// One veth, with no node between the pod and the server.
    Bare,
    /// aws-node's routes and rules.
    Rules,
    /// Like `Rules`, with 5,000 Services in each of kube-proxy's two modes.
    Iptables,
    Nftables,
    /// eniac with the flow cache and the direct path off.
    Stack,
    /// eniac with its default settings.
    Cache,
    /// Like `Cache`, with 5,000 Services.
    Services,
    /// Like `Cache`, with 1,000 rules of network policy in each direction.
    Policy,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Quartiles {
    pub median: f64,
    pub q1: f64,
    pub q3: f64,
}

#[derive(Deserialize)]
pub struct Contender {
    pub kind: Kind,
    ip_version: u8,
    pods: Option<u32>,
    /// How many packets kube-proxy's rule for the conntrack state INVALID dropped.
    pub invalid_drops: Option<u64>,
    /// The measurements, by workload (the kind of traffic) and then by case (the kind of destination).
    #[serde(flatten)]
    quartiles: BTreeMap<String, BTreeMap<String, Quartiles>>,
}

impl Contender {
    pub fn all(figures: &Figures) -> Result<Vec<Self>> {
        let json = figures.get("contenders").context("no contender was measured")?;
        let by_name = BTreeMap::<String, Self>::deserialize(json).context("cannot read the contenders")?;
        let mut all: Vec<_> = by_name.into_values().collect();
        all.sort_by_key(|contender| (contender.ip_version, contender.kind, contender.pods));
        Ok(all)
    }

    pub fn label(&self) -> String {
        let kind = match self.kind {
            Kind::Bare => "One bare veth",
            Kind::Rules => "aws-node's rules",
            Kind::Iptables => "aws-node, 5,000 Services in iptables",
            Kind::Nftables => "aws-node, 5,000 Services in nftables",
            Kind::Services => "eniac, 5,000 Services",
            Kind::Stack => "eniac, cache off",
            Kind::Cache => "eniac",
            Kind::Policy => "eniac with policy",
        };
        let pods = self.pods.map(|pods| format!(", {pods} pods")).unwrap_or_default();
        format!("{kind}{}{pods}", if self.ip_version == 6 { ", IPv6" } else { "" })
    }

    pub fn quartiles(&self, workload: &str, case: &str) -> Option<Quartiles> {
        self.quartiles.get(workload)?.get(case).copied()
    }
}
