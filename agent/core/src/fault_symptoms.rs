//! Finds what is wrong with the EFAs and ENIs at this moment.

use eniac_ipam::AttachedEni;
use eniac_model::fault::{Fault, Finding};
use eniac_model::hardware::EfaDriver;
use eniac_model::{CardIndex, Cards, Problem};

use crate::problems;
use crate::state::Core;

fn on_card(fault: Fault, card: CardIndex, device: &str, problem: Problem) -> Finding {
    Finding { fault, card: Some(card), device: Some(device.into()), problem }
}

impl Core {
    pub(crate) fn symptoms(&self) -> Vec<Finding> {
        let mut symptoms = self.missing_efas();
        // An ENI that someone has detached is no longer listed, so only its pods show the fault.
        let of_detached = |problem| Finding { fault: Fault::EniDown, card: None, device: None, problem };
        symptoms.extend(self.pod_without_eni().map(of_detached));
        for attached in self.ipam.enis() {
            let card = attached.slot().card;
            if let Some(efa) = self.topology.devices.efas.get(&attached.eni.mac) {
                let name = &efa.name;
                if efa.is_port_down {
                    symptoms.push(on_card(
                        Fault::EfaPortDown,
                        card,
                        name,
                        problems::efa_port_down(card, name),
                    ));
                }
                if self.faults.unresponsive_efas.contains(name) {
                    let problem = problems::efa_unresponsive(card, name);
                    symptoms.push(on_card(Fault::EfaUnresponsive, card, name, problem));
                }
                if let Some(counter) = self.faults.efa_counters.rising(name) {
                    symptoms.push(on_card(
                        Fault::EfaErrors,
                        card,
                        name,
                        problems::efa_errors(card, name, counter),
                    ));
                }
            }
            let id = &attached.eni.id;
            if let Some(link) = self.host.links.get(id)
                && let Some(counter) = self.faults.ena_counters.rising(&link.name)
            {
                let problem = problems::allowance_exceeded(card, &link.name, counter);
                symptoms.push(on_card(Fault::AllowanceExceeded, card, &id.0, problem));
            }
            symptoms.extend(
                self.why_eni_is_down(attached).map(|problem| on_card(Fault::EniDown, card, &id.0, problem)),
            );
        }
        symptoms
    }

    /// Returns the problem of an ENI that eniac uses, and whose link is missing or has no carrier. A link that eniac could
    /// not set up has another problem.
    pub(crate) fn why_eni_is_down(&self, attached: &AttachedEni) -> Option<Problem> {
        let link = self.host.links.get(&attached.eni.id);
        let is_down = attached.eni.address.is_some()
            && !self.host.links.is_empty()
            && link.is_none_or(|link| link.is_set_up && !link.is_ready)
            && !attached.is_usable_soon(self.now)
            && self.ipam.configures(attached);
        is_down
            .then(|| problems::eni_down(&attached.eni, attached.slot(), link.map(|link| link.name.as_str())))
    }

    fn missing_efas(&self) -> Vec<Finding> {
        let devices = &self.topology.devices;
        let lacks_device = |attached: &&AttachedEni| {
            attached.eni.kind.is_efa() && !devices.efas.contains_key(&attached.eni.mac)
        };
        let mut missing: Vec<_> = self.ipam.enis().filter(lacks_device).collect();
        // These are the PCI functions that the driver is bound to.
        let mut moved = match &devices.efa_driver {
            EfaDriver::Unknown => return Vec::new(),
            EfaDriver::Missing if devices.efas.is_empty() && !missing.is_empty() => {
                let cards: Cards = missing.iter().map(|attached| attached.slot().card).collect();
                let problem = problems::efa_driver_missing(&cards);
                return vec![Finding { fault: Fault::EfaDriverMissing, card: None, device: None, problem }];
            }
            EfaDriver::Missing => Vec::new(),
            EfaDriver::Loaded(functions) => functions.iter().collect(),
        };
        // A DRA driver may move an RDMA device into a pod's network namespace, where sysfs no longer shows it here.
        // The driver then stays bound to the function, which it does not after a failed probe.
        moved.retain(|address| devices.efas.values().all(|efa| efa.pci.address != **address));
        if missing.len() <= moved.len() {
            return Vec::new();
        }
        missing.retain(|attached| {
            self.topology.efas.get(&attached.slot().card).is_none_or(|efa| !moved.contains(&&efa.pci.address))
        });
        let finding = |attached: &AttachedEni| {
            let card = attached.slot().card;
            on_card(
                Fault::EfaDeviceMissing,
                card,
                &attached.eni.id.0,
                problems::efa_device_missing(card, &attached.eni),
            )
        };
        missing.into_iter().map(finding).collect()
    }
}
