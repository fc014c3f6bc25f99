//! The network limits of the instance types that the simulator knows.

use anyhow::{Context, Result};

use crate::scenario::{self, InterfaceKind};

use InterfaceKind::{Efa, EfaOnly, Interface};

#[derive(Clone, Debug)]
pub struct InstanceType {
    pub name: String,
    pub vcpus: u32,
    pub addresses_per_interface: usize,
    pub cards: Vec<Card>,
    /// How many branches its trunk takes.
    pub branches: usize,
    /// How many neighbouring cards share their IP bandwidth.
    pub cards_per_group: u32,
    pub hypervisor: Hypervisor,
    pub ena_express: bool,
    /// How long a security group remembers an idle TCP connection, in seconds.
    pub tcp_tracking: u32,
}

impl InstanceType {
    /// AWS publishes no such map, so the cards are split evenly. One card has no affinity.
    pub fn numa_node(&self, card: u32) -> Option<u32> {
        (self.cards.len() > 1).then(|| u32::from(card as usize >= self.cards.len() / 2))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hypervisor {
    Nitro,
    Xen,
    Metal,
}

#[derive(Clone, Debug)]
pub struct Card {
    pub slots: u32,
    pub baseline_gbps: f64,
    pub peak_gbps: f64,
    pub kinds: Vec<InterfaceKind>,
}

impl Card {
    pub fn accepts(&self, kind: InterfaceKind) -> bool {
        self.kinds.contains(if kind == InterfaceKind::Trunk { &Interface } else { &kind })
    }
}

const ANY: &[InterfaceKind] = &[Interface, Efa, EfaOnly];

/// The built-in types, and the scenario's own, which replace any of the same name.
pub fn catalogue(declared: &[scenario::InstanceType]) -> Result<Vec<InstanceType>> {
    let mut types = built_in();
    for own in declared {
        let (name, addresses_per_interface) = (&own.name, own.addresses_per_interface);
        let known = types.extract_if(.., |known| known.name == *name).next();
        types.push(if own.cards.is_empty() {
            let known =
                known.with_context(|| format!("instance type {name} is not built in; give it cards"))?;
            InstanceType { addresses_per_interface, ..known }
        } else {
            let cards =
                own.cards.iter().flat_map(|c| cards(1, c.slots, 100.0, c.types.as_deref().unwrap_or(ANY)));
            nitro(name, 192, addresses_per_interface, cards.collect())
        });
    }
    Ok(types)
}

fn built_in() -> Vec<InstanceType> {
    let express = |base| InstanceType { ena_express: true, ..base };
    let nitro_v6 = |base| InstanceType { tcp_tracking: 350, ..express(base) };
    let b300 = [cards(1, 4, 350.0, &[Interface]), cards(16, 4, 400.0, ANY)].concat();
    let half_rubin = [cards(1, 8, 300.0, ANY), cards(8, 1, 400.0, &[EfaOnly])].concat();
    vec![
        nitro("c5.4xlarge", 16, 30, one_card(8, 5.0, 10.0)),
        nitro("g5.xlarge", 4, 15, one_card(4, 2.5, 10.0)),
        nitro("g5.48xlarge", 192, 50, cards(1, 7, 100.0, ANY)),
        InstanceType { hypervisor: Hypervisor::Xen, ..nitro("m4.large", 2, 10, one_card(2, 0.45, 1.2)) },
        nitro("m5.large", 2, 10, one_card(3, 0.75, 10.0)),
        nitro("m5.xlarge", 4, 15, one_card(4, 1.25, 10.0)),
        InstanceType { hypervisor: Hypervisor::Metal, ..nitro("m5.metal", 96, 50, one_card(15, 25.0, 25.0)) },
        nitro("p4d.24xlarge", 96, 50, cards(4, 15, 100.0, ANY)),
        InstanceType {
            cards_per_group: 4,
            ..express(nitro("p5.48xlarge", 192, 50, cards(32, 2, 100.0, ANY)))
        },
        express(nitro("p5en.48xlarge", 192, 50, cards(16, 4, 200.0, ANY))),
        nitro_v6(nitro("p6-b200.48xlarge", 192, 50, cards(8, 4, 200.0, ANY))),
        nitro_v6(nitro("p6-b300.48xlarge", 192, 50, b300)),
        nitro_v6(nitro("p7-rubin.48xlarge", 192, 50, [half_rubin.clone(), half_rubin].concat())),
        nitro("t3.medium", 2, 6, one_card(3, 0.256, 5.0)),
        nitro("trn1.32xlarge", 128, 50, cards(8, 5, 100.0, ANY)),
        nitro("trn2.48xlarge", 192, 50, cards(16, 2, 200.0, ANY)),
    ]
}

fn nitro(name: &str, vcpus: u32, addresses_per_interface: usize, cards: Vec<Card>) -> InstanceType {
    InstanceType {
        name: name.into(),
        vcpus,
        addresses_per_interface,
        cards,
        branches: branch_limit(name),
        cards_per_group: 1,
        hypervisor: Hypervisor::Nitro,
        ena_express: false,
        tcp_tracking: 432_000,
    }
}

/// From the table of amazon-vpc-resource-controller-k8s. A type that it lacks is given the most that any has.
fn branch_limit(name: &str) -> usize {
    match name {
        "m4.large" | "t3.medium" => 0,
        "g5.xlarge" => 4,
        "m5.large" => 9,
        "m5.xlarge" => 18,
        "c5.4xlarge" => 54,
        "p4d.24xlarge" => 62,
        "trn1.32xlarge" => 82,
        "g5.48xlarge" => 115,
        _ => 120,
    }
}

fn cards(count: usize, slots: u32, gbps: f64, kinds: &[InterfaceKind]) -> Vec<Card> {
    vec![Card { slots, baseline_gbps: gbps, peak_gbps: gbps, kinds: kinds.to_vec() }; count]
}

fn one_card(slots: u32, baseline_gbps: f64, peak_gbps: f64) -> Vec<Card> {
    vec![Card { slots, baseline_gbps, peak_gbps, kinds: vec![Interface] }]
}
