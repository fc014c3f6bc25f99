//! The hardware of the modelled node, and its kubelet.

use std::time::Duration;

use eniac_model::hardware::{
    Accelerator, AcceleratorKind, AllocatedDevice, Allocations, Devices, EfaDevice, EfaDriver, Location,
    NumaNode, PciAddress, PciDevice, PcieRoot,
};
use eniac_model::{CardIndex, CardLimits, EniKind, Limits, Problem};

use super::ec2::{ADDRESSES_PER_ENI, Ec2};
use super::startup::SLOTS;

/// A GPU node has four PCIe roots. Root N has GPU N and the cards 2N and 2N + 1, and is on NUMA node N / 2.
pub const GPU_NODE_CARDS: u16 = 8;

/// Every card is a bandwidth group of its own.
pub fn limits(cards: u16) -> Limits {
    let card = |index| (index, CardLimits { slots: SLOTS, carries_ip: true, group: index, ip_mbps: 10_000 });
    Limits {
        addresses_per_eni: ADDRESSES_PER_ENI,
        is_nitro: true,
        has_ena_express: false,
        takes_trunk: false,
        cards: (0..cards).map(CardIndex).map(card).collect(),
    }
}

/// Returns the function in `slot` under the root of a card.
pub fn function_beside(card: u16, slot: u16) -> PciDevice {
    let root = card / 2;
    let location = Location {
        pcie_root: Some(PcieRoot(format!("pci0000:{root}0"))),
        numa_node: Some(NumaNode(root / 2)),
    };
    PciDevice { address: PciAddress(format!("0000:{root}0:{slot:02x}.0")), location }
}

pub fn devices(cards: u16, ec2: &Ec2) -> Devices {
    let gpu = |number| Accelerator { kind: AcceleratorKind::Gpu, pci: function_beside(2 * number, 0x1f) };
    let efas: Vec<_> = ec2
        .attached()
        .filter(|eni| eni.kind == EniKind::EfaOnly)
        .map(|eni| {
            let card = ec2.card_of(&eni.id);
            (
                eni.mac,
                EfaDevice {
                    name: format!("efa{card}"),
                    pci: function_beside(card, 0x10 + card),
                    is_port_down: false,
                },
            )
        })
        .collect();
    Devices {
        accelerators: (0..cards / 2).map(gpu).collect(),
        efa_driver: EfaDriver::Loaded(efas.iter().map(|(_, efa)| efa.pci.address.clone()).collect()),
        efas: efas.into_iter().collect(),
    }
}

pub struct Kubelet {
    pub allocations: Allocations,
    pub latency: Duration,
    pub failure: Option<Problem>,
}

impl Kubelet {
    pub fn new() -> Self {
        Self { allocations: Allocations::new(), latency: Duration::from_millis(2), failure: None }
    }

    /// Gives a pod the device `id` of a device plugin's resource or of a DRA driver.
    pub fn give(&mut self, pod: u8, resource: &str, id: &str) {
        let device = AllocatedDevice { resource: resource.into(), id: id.into(), numa_node: None };
        self.allocations.entry(format!("default/pod{pod}")).or_default().push(device);
    }

    pub fn give_gpu(&mut self, pod: u8, gpu: u16) {
        self.give(pod, "amd.com/gpu", &function_beside(2 * gpu, 0x1f).address.0);
    }

    pub fn give_efa(&mut self, pod: u8, card: u16) {
        self.give(pod, "vpc.amazonaws.com/efa", &format!("efa{card}"));
    }
}
