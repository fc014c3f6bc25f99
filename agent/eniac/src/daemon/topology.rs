//! Each card's EFA device and NUMA node, and the cards that answer to a pod's wish.

use std::collections::BTreeMap;

use eniac_cni::annotations::Place;
use eniac_cni::protocol::Problem;
use eniac_ipam::{CardIndex, Cards, EniId, Ipam};
use eniac_kernel::LinkReport;
use eniac_kernel::hardware::{NumaNode, Sysfs};

use crate::explain;

/// A card shows in sysfs only through its ENIs, so one without any has neither.
#[derive(Default)]
pub struct Topology {
    pub efa_devices: BTreeMap<CardIndex, String>,
    pub numa_nodes: BTreeMap<CardIndex, NumaNode>,
}

impl Topology {
    pub fn read(sysfs: &Sysfs, ipam: &Ipam, links: &BTreeMap<EniId, LinkReport>) -> Self {
        let (mut topology, mut devices) = (Self::default(), sysfs.efa_devices());
        for held in ipam.enis() {
            let (card, efa) = (held.slot().card, devices.remove(&held.eni.mac));
            let of_link = || sysfs.numa_node_of_link(&links.get(&held.eni.id)?.name);
            let numa_node = efa.as_ref().and_then(|efa| efa.numa_node).or_else(of_link);
            topology.numa_nodes.extend(numa_node.map(|node| (card, node)));
            topology.efa_devices.extend(efa.map(|efa| (card, efa.name)));
        }
        topology
    }

    /// `None` is any card.
    pub fn cards_of(&self, place: &Place) -> Result<Option<Cards>, Problem> {
        let named: Option<Cards> =
            place.cards.as_ref().map(|cards| cards.iter().copied().map(CardIndex).collect());
        let Some(node) = place.numa_node.map(NumaNode) else { return Ok(named) };
        let near = self.numa_nodes.iter().filter(|(_, its)| **its == node).map(|(card, _)| *card);
        let cards: Cards =
            near.filter(|card| named.as_ref().is_none_or(|named| named.contains(card))).collect();
        if cards.is_empty() {
            Err(explain::no_card_near(node, named.as_ref(), &self.numa_nodes))
        } else {
            Ok(Some(cards))
        }
    }
}
