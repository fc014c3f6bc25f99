//! The series of the PCI devices, and of the faults of EFAs and ENIs.

use eniac_model::fault::Fault;
use eniac_model::status::Details;

use crate::page::{Page, by, or_empty};

impl Page {
    pub(crate) fn topology(&mut self, details: &Details) {
        let devices = || {
            details.pcie_roots.iter().flat_map(|root| root.devices.iter().map(move |device| (root, device)))
        };
        let info = devices().map(|(root, device)| {
            let labels = [
                by("address", &device.address),
                by("kind", &device.kind),
                by("name", &or_empty(device.name.as_ref())),
                by("card", &or_empty(device.card)),
                by("pcie_root", &root.name),
                by("numa_node", &or_empty(root.numa_node)),
            ];
            (labels.concat(), 1)
        });
        self.gauges("pci_device_info", "The PCIe root of a GPU, a Neuron device, an EFA or an ENA", info);
        let roots = details.cards.iter().filter_map(|card| {
            Some(([by("card", &card.card), by("pcie_root", card.pcie_root.as_ref()?)].concat(), 1))
        });
        self.gauges("card_pcie_root_info", "The PCIe root of a card", roots);
    }

    pub(crate) fn faults(&mut self, details: &Details) {
        let labels = |fault: Fault, card| [by("fault", &fault.label()), by("card", &or_empty(card))].concat();
        // Each kind of fault always has a series, so that a dashboard shows 0 for a healthy node.
        let zeros = Fault::ALL.map(|fault| (labels(fault, None), 0));
        let found = details.faults.iter().map(|finding| (labels(finding.fault, finding.card), 1));
        self.gauges("card_faults", "Faults of a card's EFA and ENIs", zeros.into_iter().chain(found));
    }
}
