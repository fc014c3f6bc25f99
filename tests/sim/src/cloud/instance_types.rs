//! Lists the network limits of the instance types that the simulator supports.

use anyhow::{Context, Result};

use crate::scenario::{self, InterfaceKind};

use InterfaceKind::{Efa, EfaOnly, Interface};

#[derive(Clone, Debug)]
pub struct InstanceType {
    pub name: String,
    pub vcpus: u32,
    pub addresses_per_interface: usize,
    pub cards: Vec<Card>,
    /// How many branch ENIs the instance's trunk can hold.
    pub branches: usize,
    /// How many consecutive cards form a bandwidth group, which shares one limit on IP bandwidth.
    pub cards_per_group: u32,
    pub hypervisor: Hypervisor,
    pub ena_express: bool,
    /// How long a security group tracks an idle TCP connection by default, in seconds.
    pub tcp_idle_timeout: u32,
}

impl InstanceType {
    /// The number of a card's bandwidth group. If the cards do not divide evenly, the first group is the smaller one.
    pub fn group_of(&self, card: u32) -> u32 {
        let size = self.cards_per_group;
        (card + (size - self.cards.len() as u32 % size) % size) / size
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
    /// How many ENIs the card can hold.
    pub slots: u32,
    pub baseline_gbps: f64,
    pub peak_gbps: f64,
    pub kinds: Vec<InterfaceKind>,
}

impl Card {
    /// Whether the card supports this interface type. A trunk counts as an `interface`.
    pub fn accepts(&self, kind: InterfaceKind) -> bool {
        self.kinds.contains(if kind == InterfaceKind::Trunk { &Interface } else { &kind })
    }
}

const ALL_KINDS: &[InterfaceKind] = &[Interface, Efa, EfaOnly];

/// The built-in types and the scenario's declared types. A declared type replaces a built-in type of the same
/// name.
pub fn catalogue(declared: &[scenario::InstanceType]) -> Result<Vec<InstanceType>> {
    let mut types = built_in();
    for declaration in declared {
        let name = &declaration.name;
        let addresses_per_interface = declaration.addresses_per_interface;
        let known = types.extract_if(.., |known| known.name == *name).next();
        types.push(if declaration.cards.is_empty() {
            let known =
                known.with_context(|| format!("instance type {name} is not built in; give it cards"))?;
            InstanceType { addresses_per_interface, ..known }
        } else {
            // A scenario declares no bandwidth or CPU count, so each card gets 100 Gbit/s and the type 192
            // vCPUs.
            let cards = declaration
                .cards
                .iter()
                .flat_map(|card| cards(1, card.slots, 100.0, card.types.as_deref().unwrap_or(ALL_KINDS)));
            nitro(name, 192, addresses_per_interface, cards.collect())
        });
    }
    Ok(types)
}

fn built_in() -> Vec<InstanceType> {
    let with_ena_express = |base| InstanceType { ena_express: true, ..base };
    // Version 6 of AWS's Nitro system has a shorter default timeout for idle TCP connections.
    let nitro_v6 = |base| InstanceType { tcp_idle_timeout: 350, ..with_ena_express(base) };
    let b300 = [cards(1, 4, 350.0, &[Interface]), cards(16, 4, 400.0, ALL_KINDS)].concat();
    // A p6e-gb200.36xlarge has eight pairs of cards after card 0. The two cards of a pair share a NIC.
    let pair = [cards(1, 1, 400.0, &[EfaOnly]), cards(1, 2, 200.0, ALL_KINDS)].concat();
    let gb200 = [cards(1, 15, 100.0, &[Interface]), vec![pair; 8].concat()].concat();
    // A p7-rubin.48xlarge has this sequence of nine cards twice.
    let half_rubin = [cards(1, 8, 300.0, ALL_KINDS), cards(8, 1, 400.0, &[EfaOnly])].concat();
    vec![
        nitro("c5.4xlarge", 16, 30, one_card(8, 5.0, 10.0)),
        nitro("g5.xlarge", 4, 15, one_card(4, 2.5, 10.0)),
        nitro("g5.48xlarge", 192, 50, cards(1, 7, 100.0, ALL_KINDS)),
        InstanceType { hypervisor: Hypervisor::Xen, ..nitro("m4.large", 2, 10, one_card(2, 0.45, 1.2)) },
        nitro("m5.large", 2, 10, one_card(3, 0.75, 10.0)),
        nitro("m5.xlarge", 4, 15, one_card(4, 1.25, 10.0)),
        InstanceType { hypervisor: Hypervisor::Metal, ..nitro("m5.metal", 96, 50, one_card(15, 25.0, 25.0)) },
        nitro("p4d.24xlarge", 96, 50, cards(4, 15, 100.0, ALL_KINDS)),
        InstanceType {
            cards_per_group: 4,
            ..with_ena_express(nitro("p5.48xlarge", 192, 50, cards(32, 2, 100.0, ALL_KINDS)))
        },
        with_ena_express(nitro("p5en.48xlarge", 192, 50, cards(16, 4, 200.0, ALL_KINDS))),
        nitro_v6(nitro("p6-b200.48xlarge", 192, 50, cards(8, 4, 200.0, ALL_KINDS))),
        nitro_v6(nitro("p6-b300.48xlarge", 192, 50, b300)),
        InstanceType { cards_per_group: 2, ..with_ena_express(nitro("p6e-gb200.36xlarge", 144, 50, gb200)) },
        nitro_v6(nitro("p7-rubin.48xlarge", 192, 50, [half_rubin.clone(), half_rubin].concat())),
        nitro("t3.medium", 2, 6, one_card(3, 0.256, 5.0)),
        nitro("trn1.32xlarge", 128, 50, cards(8, 5, 100.0, ALL_KINDS)),
        nitro("trn2.48xlarge", 192, 50, cards(16, 2, 200.0, ALL_KINDS)),
    ]
}

/// A Nitro type without ENA Express, whose cards share no bandwidth and whose idle TCP timeout is five days.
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
        tcp_idle_timeout: 432_000,
    }
}

/// The limits come from pkg/aws/vpc/limits.go of amazon-vpc-resource-controller-k8s. A type that is not in
/// that file gets the highest limit that any type has.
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

/// Returns `count` identical cards, whose baseline and peak bandwidth are both `gbps`.
fn cards(count: usize, slots: u32, gbps: f64, kinds: &[InterfaceKind]) -> Vec<Card> {
    vec![Card { slots, baseline_gbps: gbps, peak_gbps: gbps, kinds: kinds.to_vec() }; count]
}

fn one_card(slots: u32, baseline_gbps: f64, peak_gbps: f64) -> Vec<Card> {
    vec![Card { slots, baseline_gbps, peak_gbps, kinds: vec![Interface] }]
}
