//! What the core knows of the node's links and devices, as the datapath last reported them.

use std::collections::BTreeMap;

use eniac_ipam::Ipam;
use eniac_model::annotations::CardSelector;
use eniac_model::datapath::{BranchFaults, EniRole, LinkReport, NatUsage};
use eniac_model::link::{EfaDevice, NumaNode};
use eniac_model::settings::CardRules;
use eniac_model::{CardIndex, Cards, EniId, Mac, Problem};
use ipnet::Ipv4Net;

use crate::problems;

/// Everything that decides how the ENIs' links are set up. The links are reconciled when this changes.
#[derive(Debug, PartialEq, Eq)]
pub struct LinkInputs {
    /// Each ENI that has an IP address, with its role and the range of its subnet.
    pub enis: Vec<(EniId, EniRole, Option<Ipv4Net>)>,
    pub cards: CardRules,
}

#[derive(Default)]
pub struct Host {
    /// Whether the node has had IPv6 since it booted.
    pub has_ipv6: bool,
    /// The state of each ENI's link. The map is empty until the links have been reconciled once.
    pub links: BTreeMap<EniId, LinkReport>,
    /// The inputs with which the links were last reconciled, or `None` if the links must be reconciled again.
    pub reconciled_for: Option<LinkInputs>,
    /// Whether a new link is waiting for udev to rename it.
    pub awaits_rename: bool,
    pub branch_faults: BranchFaults,
    pub nat_usage: NatUsage,
    /// See [`HostReport::policy_enforcer`](eniac_model::datapath::HostReport::policy_enforcer).
    pub policy_enforcer: Option<String>,
    /// The name of each card's EFA device. sysfs shows a card only through its ENIs, so a card that never had an ENI is
    /// missing both here and from `numa_nodes`.
    pub efa_devices: BTreeMap<CardIndex, String>,
    pub numa_nodes: BTreeMap<CardIndex, NumaNode>,
}

impl Host {
    pub fn record_efas(&mut self, ipam: &Ipam, mut devices: BTreeMap<Mac, EfaDevice>) {
        for attached in ipam.enis() {
            let Some(efa) = devices.remove(&attached.eni.mac) else { continue };
            let card = attached.slot().card;
            self.efa_devices.insert(card, efa.name);
            if let Some(node) = efa.numa_node {
                self.numa_nodes.insert(card, node);
            }
        }
    }

    pub fn record_links(&mut self, ipam: &Ipam, links: BTreeMap<EniId, LinkReport>) {
        for attached in ipam.enis() {
            if let Some(node) = links.get(&attached.eni.id).and_then(|link| link.numa_node) {
                self.numa_nodes.insert(attached.slot().card, node);
            }
        }
        self.links = links;
    }

    pub fn is_eni_link(&self, index: u32) -> bool {
        self.links.values().any(|link| link.index == index)
    }

    /// Whether the card has an EFA according to ipam or to sysfs. Both are checked, since IMDS does not give an ENI's
    /// type and sysfs shows no EFA without its driver.
    pub fn has_efa(&self, ipam: &Ipam, card: CardIndex) -> bool {
        ipam.has_efa(card) || self.efa_devices.contains_key(&card)
    }

    /// Returns the cards that a selector allows, or `None` if it allows any card.
    pub fn select_cards(&self, selector: &CardSelector) -> Result<Option<Cards>, Problem> {
        let named: Option<Cards> =
            selector.cards.as_ref().map(|cards| cards.iter().copied().map(CardIndex).collect());
        let Some(node) = selector.numa_node.map(NumaNode) else { return Ok(named) };
        let on_node =
            self.numa_nodes.iter().filter(|(_, its_node)| **its_node == node).map(|(card, _)| *card);
        let cards: Cards =
            on_node.filter(|card| named.as_ref().is_none_or(|named| named.contains(card))).collect();
        if cards.is_empty() {
            return Err(problems::no_card_near(node, named.as_ref(), &self.numa_nodes));
        }
        Ok(Some(cards))
    }
}
