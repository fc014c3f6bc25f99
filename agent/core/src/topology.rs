//! Which accelerators, EFAs and cards share a PCIe root or a NUMA node, and which of them a pod has.

use std::collections::{BTreeMap, BTreeSet};

use eniac_ipam::Ipam;
use eniac_model::annotations::CardSelector;
use eniac_model::datapath::LinkReport;
use eniac_model::hardware::{
    Accelerator, AllocatedDevice, Devices, EfaDevice, GpuIdentities, Location, NumaNode, PciAddress,
};
use eniac_model::{CardIndex, Cards, EniId, Problem};

use crate::problems;

const NVIDIA_DRA_DRIVER: &str = "gpu.nvidia.com";
/// The resources and DRA drivers whose names start with one of these give out accelerators.
const ACCELERATOR_RESOURCES: [&str; 6] = [
    "nvidia.com/gpu",
    "nvidia.com/mig",
    NVIDIA_DRA_DRIVER,
    "aws.amazon.com/neuron",
    "neuron.aws.com",
    "amd.com/gpu",
];
const EFA_RESOURCE: &str = "vpc.amazonaws.com/efa";

#[derive(Default)]
pub struct Topology {
    pub devices: Devices,
    pub gpu_identities: GpuIdentities,
    /// Each card's EFA device as it was last seen. It may be gone from `devices` by now.
    pub efas: BTreeMap<CardIndex, EfaDevice>,
    /// sysfs shows a card only through its ENIs. So a bandwidth group that never had an ENI is missing here.
    pub locations: BTreeMap<CardIndex, Location>,
}

/// The devices that kubelet has given to one pod.
#[derive(Clone, Debug, Default)]
pub struct PodDevices {
    /// An accelerator that is not recognised has at most the NUMA node that kubelet reports.
    pub accelerators: Vec<Location>,
    pub efa_cards: Cards,
    /// Whether the pod has an EFA that the agent has never seen in sysfs.
    pub has_unknown_efa: bool,
    pub addresses: BTreeSet<PciAddress>,
}

impl Topology {
    pub fn update_cards(&mut self, ipam: &Ipam, links: &BTreeMap<EniId, LinkReport>) {
        let mut seen = BTreeMap::new();
        for attached in ipam.enis() {
            let card = attached.slot().card;
            let efa = self.devices.efas.get(&attached.eni.mac);
            self.efas.extend(efa.map(|efa| (card, efa.clone())));
            let ena = links.get(&attached.eni.id).and_then(|link| link.pci.as_ref());
            seen.extend(efa.map(|efa| &efa.pci).or(ena).map(|pci| (card, pci.location.clone())));
        }
        // The cards of a bandwidth group are one piece of hardware, so a card without an ENI is where the others are.
        for (card, location) in seen {
            for sibling in ipam.limits().group_of(card) {
                self.locations.entry(sibling).or_insert_with(|| location.clone());
            }
            self.locations.insert(card, location);
        }
    }

    pub fn location(&self, card: CardIndex) -> Location {
        self.locations.get(&card).cloned().unwrap_or_default()
    }

    /// Whether the card has an EFA according to ipam or to sysfs. Both are checked, since IMDS does not give an ENI's
    /// type and sysfs shows no EFA without its driver.
    pub fn has_efa(&self, ipam: &Ipam, card: CardIndex) -> bool {
        ipam.has_efa(card) || self.efas.contains_key(&card)
    }

    pub fn accelerators_beside(&self, card: CardIndex) -> usize {
        let Some(root) = self.locations.get(&card).and_then(|location| location.pcie_root.as_ref()) else {
            return 0;
        };
        let accelerators = self.devices.accelerators.iter();
        accelerators.filter(|accelerator| accelerator.pci.location.pcie_root.as_ref() == Some(root)).count()
    }

    /// Returns the cards under the PCIe roots of a pod's devices.
    pub fn cards_under_roots(&self, pod: &PodDevices) -> Cards {
        self.cards_sharing(pod, |location| location.pcie_root.as_ref())
    }

    /// Returns the cards on the NUMA nodes of a pod's devices.
    pub fn cards_on_numa_nodes(&self, pod: &PodDevices) -> Cards {
        self.cards_sharing(pod, |location| location.numa_node.as_ref())
    }

    /// AWS's plugins give a pod the EFAs beside its accelerators. So the EFAs decide if the accelerators' place is unknown.
    fn cards_sharing<T: PartialEq>(&self, pod: &PodDevices, place: fn(&Location) -> Option<&T>) -> Cards {
        let mut places: Vec<_> = pod.accelerators.iter().filter_map(place).collect();
        if places.is_empty() {
            places.extend(pod.efa_cards.iter().filter_map(|card| place(self.locations.get(card)?)));
        }
        let is_near = |location| place(location).is_some_and(|place| places.contains(&place));
        self.locations.iter().filter(|(_, location)| is_near(location)).map(|(card, _)| *card).collect()
    }

    /// Returns the cards that a selector allows, or `None` if it allows any card.
    pub fn select_cards(&self, selector: &CardSelector) -> Result<Option<Cards>, Problem> {
        let named: Option<Cards> =
            selector.cards.as_ref().map(|cards| cards.iter().copied().map(CardIndex).collect());
        let Some(node) = selector.numa_node.map(NumaNode) else { return Ok(named) };
        let numa_nodes: BTreeMap<_, _> =
            self.locations.iter().filter_map(|(card, location)| Some((*card, location.numa_node?))).collect();
        let on_node = numa_nodes.iter().filter(|(_, its_node)| **its_node == node).map(|(card, _)| *card);
        let cards: Cards =
            on_node.filter(|card| named.as_ref().is_none_or(|named| named.contains(card))).collect();
        if cards.is_empty() {
            return Err(problems::no_card_near(node, named.as_ref(), &numa_nodes));
        }
        Ok(Some(cards))
    }

    /// Finds the devices that kubelet names. Returns `None` if none of them is an accelerator or an EFA.
    pub fn resolve(&self, allocated: &[AllocatedDevice]) -> Option<PodDevices> {
        let mut pod = PodDevices::default();
        for device in allocated {
            let address = pci_address_in(&device.id);
            let efa = self
                .efas
                .iter()
                .find(|(_, efa)| efa.name == device.id || Some(&efa.pci.address) == address.as_ref());
            if let Some(accelerator) = self.find_accelerator(device, address.as_ref()) {
                pod.accelerators.push(accelerator.pci.location.clone());
                pod.addresses.insert(accelerator.pci.address.clone());
            } else if let Some((card, efa)) = efa {
                pod.efa_cards.insert(*card);
                pod.addresses.insert(efa.pci.address.clone());
            } else if ACCELERATOR_RESOURCES.iter().any(|start| device.resource.starts_with(start)) {
                pod.accelerators.push(Location { pcie_root: None, numa_node: device.numa_node });
            } else if let Some(address) =
                address.filter(|address| self.devices.efa_driver.is_bound_to(address))
            {
                pod.addresses.insert(address);
            } else {
                pod.has_unknown_efa |= device.resource == EFA_RESOURCE;
            }
        }
        (!pod.accelerators.is_empty() || !pod.addresses.is_empty() || pod.has_unknown_efa).then_some(pod)
    }

    /// NVIDIA's device plugin names a GPU by its UUID, followed by `::N` if pods share it. Its DRA driver names a GPU
    /// `gpu-MINOR`, followed by `-mig-…` for a part of one.
    fn find_accelerator(
        &self,
        device: &AllocatedDevice,
        address: Option<&PciAddress>,
    ) -> Option<&Accelerator> {
        let uuid = device.id.split("::").next();
        let minor = device.id.strip_prefix("gpu-").filter(|_| device.resource == NVIDIA_DRA_DRIVER);
        let minor = minor.and_then(|rest| rest.split('-').next()?.parse().ok());
        let by_name = self
            .gpu_identities
            .iter()
            .find(|(_, gpu)| Some(gpu.uuid.as_str()) == uuid || Some(gpu.minor) == minor);
        let address = by_name.map(|(address, _)| address).or(address)?;
        self.devices.accelerators.iter().find(|accelerator| accelerator.pci.address == *address)
    }
}

/// Reads a PCI address from a device's id: `0000:10:1b.0`, or `pci-0000-10-1b-0` as DRANET writes it.
fn pci_address_in(id: &str) -> Option<PciAddress> {
    let parts: Vec<_> = id.trim_start_matches("pci-").split([':', '.', '-']).collect();
    let [domain, bus, device, function] = parts[..] else { return None };
    let is_address = parts.iter().all(|part| u16::from_str_radix(part, 16).is_ok());
    is_address.then(|| PciAddress(format!("{domain}:{bus}:{device}.{function}").to_lowercase()))
}
