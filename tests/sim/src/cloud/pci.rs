//! Says where an instance type's accelerators, EFAs and ENAs are on the PCI bus.
//!
//! Only the p4d's layout is published: kubernetes-sigs/dranet has dumps of a live node in
//! examples/aws_eks_examples/gpu-efa. Every other layout is an assumption.

use serde::Serialize;

use super::instance_types::InstanceType;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AcceleratorKind {
    Gpu,
    Neuron,
}

/// How the functions under a root get their addresses.
#[derive(Clone, Copy)]
enum Style {
    /// All functions are on the root's own bus, as on a type with one card.
    OneCard,
    /// All functions are on the root's own bus, in the p4d's slots.
    P4d,
    /// Each card and accelerator has buses of its own, behind a switch.
    Switched,
    /// Each card has one bus behind a bridge. There are no accelerators.
    Bridged,
}

pub struct Root {
    bus: u32,
    style: Style,
    pub numa_node: Option<u32>,
    pub cards: Vec<u32>,
    accelerators: u32,
}

pub struct Function {
    /// The function's folder, relative to /sys/devices.
    pub path: String,
    pub address: String,
    pub numa_node: Option<u32>,
    /// The name that udev would give to an RDMA device at this address.
    pub rdma_name: String,
}

pub struct Accelerator {
    pub kind: AcceleratorKind,
    pub function: Function,
    pub pcie_root: String,
    pub cards: Vec<u32>,
    pub uuid: String,
}

impl Root {
    fn name(&self) -> String {
        format!("pci0000:{:02x}", self.bus)
    }

    fn function(&self, bus_offset: u32, slot: u32, function: u32) -> Function {
        let (root, bus) = (self.bus, self.bus + bus_offset);
        let bridges = match self.style {
            Style::OneCard | Style::P4d => String::new(),
            Style::Bridged => format!("0000:{root:02x}:{:02x}.{}/", bus_offset / 8, bus_offset % 8),
            Style::Switched => {
                format!(
                    "0000:{root:02x}:00.0/0000:{:02x}:00.0/0000:{:02x}:{bus_offset:02x}.0/",
                    root + 1,
                    root + 2
                )
            }
        };
        let address = format!("0000:{bus:02x}:{slot:02x}.{function}");
        let path = format!("{}/{bridges}{address}", self.name());
        Function { path, address, numa_node: self.numa_node, rdma_name: format!("rdmap{bus}s{slot}") }
    }

    fn position(&self, card: u32) -> u32 {
        self.cards.iter().take_while(|other| **other != card).count() as u32
    }

    pub fn ena(&self, card: u32, device: u32) -> Function {
        let (bus_offset, first_slot) = match self.style {
            Style::OneCard => (0, 5),
            Style::P4d => (0, 0),
            Style::Switched => (3 + 2 * self.position(card), 0),
            Style::Bridged => (1 + self.position(card), 0),
        };
        self.function(bus_offset, first_slot + device % 16, device / 16)
    }

    pub fn efa(&self, card: u32) -> Function {
        match self.style {
            Style::OneCard => self.function(0, 0x1f, 0),
            Style::P4d => self.function(0, 0x1b, 0),
            Style::Switched => self.function(11 + self.position(card), 0, 0),
            Style::Bridged => self.function(1 + self.position(card), 0x1f, 0),
        }
    }

    fn accelerator(&self, position: u32) -> Function {
        match self.style {
            Style::OneCard | Style::Bridged => self.function(0, 0x16 + position, 0),
            Style::P4d => self.function(0, 0x1c + position, 0),
            Style::Switched => self.function(15, position, 0),
        }
    }
}

impl InstanceType {
    fn family(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }

    /// Returns the roots in the order of their buses. Every card is under one of them.
    pub fn pcie_roots(&self) -> Vec<Root> {
        let count = self.cards.len() as u32;
        let only_card_0 = |numa_node, accelerators| Root {
            bus: 0,
            style: Style::OneCard,
            numa_node,
            cards: vec![0],
            accelerators,
        };
        // Each root has the next `cards` cards, from `first` on. The roots are split evenly between two NUMA nodes.
        let evenly = |first: u32, cards: u32, accelerators: u32| -> Vec<Root> {
            let roots = (count - first) / cards;
            let root = |index: u32| Root {
                bus: 0x44 + 17 * index,
                style: Style::Switched,
                numa_node: Some(u32::from(index >= roots / 2)),
                cards: (first + index * cards..).take(cards as usize).collect(),
                accelerators,
            };
            (first == 1).then(|| only_card_0(Some(0), 0)).into_iter().chain((0..roots).map(root)).collect()
        };
        match (self.family(), count) {
            ("g5", 1) => vec![only_card_0(None, if self.vcpus == 192 { 8 } else { 1 })],
            (_, 1) => vec![only_card_0(None, 0)],
            ("p4d", 4) => {
                let roots = evenly(0, 1, 2).into_iter().zip([0x10, 0x20, 0x90, 0xa0]);
                roots.map(|(root, bus)| Root { bus, style: Style::P4d, ..root }).collect()
            }
            // The groups of cards are out of order, so that nothing can rely on GPU N being beside group N.
            ("p5", 32) => {
                let roots = evenly(0, 4, 1).into_iter().zip([2, 0, 3, 1, 5, 7, 4, 6]);
                roots
                    .map(|(root, group)| Root { cards: (4 * group..4 * group + 4).collect(), ..root })
                    .collect()
            }
            ("p5en", 16) => evenly(0, 4, 2),
            ("p6-b200", 8) => evenly(0, 2, 2),
            ("p6-b300", 17) => evenly(1, 2, 1),
            ("p6e-gb200", 17) => evenly(1, 4, 1),
            ("trn1", 8) => evenly(0, 2, 4),
            ("trn2", 16) => evenly(0, 4, 4),
            _ => {
                let half = |(node, cards): (u32, std::ops::Range<u32>)| Root {
                    bus: 0x80 * node,
                    style: Style::Bridged,
                    numa_node: Some(node),
                    cards: cards.collect(),
                    accelerators: 0,
                };
                (0..).zip([0..count / 2, count / 2..count]).map(half).collect()
            }
        }
    }

    /// Returns the accelerators in the order of their addresses, which is the order in which `--gpus` numbers them.
    pub fn accelerators(&self) -> Vec<Accelerator> {
        let kind =
            if self.family().starts_with("trn") { AcceleratorKind::Neuron } else { AcceleratorKind::Gpu };
        let mut accelerators = Vec::new();
        for root in self.pcie_roots() {
            for position in 0..root.accelerators {
                let serial = super::scramble(accelerators.len() as u32 + 1);
                accelerators.push(Accelerator {
                    kind,
                    function: root.accelerator(position),
                    pcie_root: root.name(),
                    cards: root.cards.clone(),
                    uuid: format!("GPU-{:08x}-0000-4000-8000-{:012x}", serial >> 32, serial & 0xffff_ffff),
                });
            }
        }
        accelerators
    }

    pub fn efa_of(&self, card: u32) -> Option<Function> {
        Some(self.pcie_roots().iter().find(|root| root.cards.contains(&card))?.efa(card))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use crate::cloud::instance_types::catalogue;

    #[test]
    fn the_p4d_has_the_addresses_of_the_published_dump() {
        let p4d = catalogue(&[]).unwrap().into_iter().find(|known| known.name == "p4d.24xlarge").unwrap();
        let gpus: Vec<_> = p4d.accelerators().into_iter().map(|gpu| gpu.function.path).collect();
        assert_eq!(
            gpus[..3],
            ["pci0000:10/0000:10:1c.0", "pci0000:10/0000:10:1d.0", "pci0000:20/0000:20:1c.0"]
        );
        assert_eq!((gpus.len(), gpus[7].as_str()), (8, "pci0000:a0/0000:a0:1d.0"));
        let efas = [0, 1, 2, 3].map(|card| p4d.efa_of(card).unwrap().rdma_name);
        assert_eq!(efas, ["rdmap16s27", "rdmap32s27", "rdmap144s27", "rdmap160s27"]);
    }

    #[test]
    fn every_function_of_every_type_has_an_address_of_its_own() {
        for known in catalogue(&[]).unwrap() {
            let mut functions: Vec<_> = known.accelerators().into_iter().map(|gpu| gpu.function).collect();
            let mut cards = 0;
            for root in known.pcie_roots() {
                for &card in &root.cards {
                    functions.extend((0..20).map(|device| root.ena(card, device)).chain([root.efa(card)]));
                    cards += 1;
                }
            }
            let addresses: BTreeSet<_> = functions.iter().map(|function| &function.address).collect();
            assert_eq!((addresses.len(), cards), (functions.len(), known.cards.len()), "{}", known.name);
        }
    }
}
