//! Building the list of PCIe roots and their devices that `eniac status` shows.

use std::collections::BTreeMap;

use eniac_model::hardware::{AcceleratorKind, PciDevice};
use eniac_model::{CardIndex, status};

use crate::state::Core;

/// A device with its kind, its name and its card.
type Described<'a> = (&'a PciDevice, &'static str, Option<&'a String>, Option<CardIndex>);

impl Core {
    pub(crate) fn pcie_roots(&self) -> Vec<status::PcieRoot> {
        let mut roots = BTreeMap::new();
        let mut devices = self.described_devices();
        devices.sort_by_key(|(pci, ..)| &pci.address);
        for (pci, kind, name, card) in devices {
            let Some(root) = &pci.location.pcie_root else { continue };
            let entry = roots.entry(root).or_insert_with(|| {
                let cards = self
                    .topology
                    .locations
                    .iter()
                    .filter(|(_, location)| location.pcie_root.as_ref() == Some(root));
                status::PcieRoot {
                    name: root.0.clone(),
                    numa_node: pci.location.numa_node.map(|node| node.0),
                    cards: cards.map(|(card, _)| *card).collect(),
                    devices: Vec::new(),
                }
            });
            entry.devices.push(status::PciDevice {
                kind: kind.into(),
                address: pci.address.0.clone(),
                name: name.cloned(),
                card,
                pods: self.holders_of(pci),
            });
        }
        roots.into_values().collect()
    }

    pub(crate) fn efa_holders(&self) -> BTreeMap<String, Vec<String>> {
        self.topology.devices.efas.values().map(|efa| (efa.name.clone(), self.holders_of(&efa.pci))).collect()
    }

    fn holders_of(&self, device: &PciDevice) -> Vec<String> {
        let holders =
            self.allocations.by_pod.iter().filter(|(_, devices)| devices.addresses.contains(&device.address));
        holders.map(|(pod, _)| pod.clone()).collect()
    }

    fn described_devices(&self) -> Vec<Described<'_>> {
        let topology = &self.topology;
        let mut devices = Vec::new();
        for accelerator in &topology.devices.accelerators {
            let kind = if accelerator.kind == AcceleratorKind::Gpu { "gpu" } else { "neuron" };
            let uuid = topology.gpu_identities.get(&accelerator.pci.address).map(|gpu| &gpu.uuid);
            devices.push((&accelerator.pci, kind, uuid, None));
        }
        for attached in self.ipam.enis() {
            let card = Some(attached.slot().card);
            let efa = topology.devices.efas.get(&attached.eni.mac);
            devices.extend(efa.map(|efa| (&efa.pci, "efa", Some(&efa.name), card)));
            let link = self.host.links.get(&attached.eni.id);
            devices.extend(link.and_then(|link| Some((link.pci.as_ref()?, "ena", Some(&link.name), card))));
        }
        devices
    }
}
