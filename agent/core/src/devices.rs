//! Keeps the topology and the pods' devices up to date.

use eniac_model::hardware::Devices;

use crate::effect::Effect;
use crate::state::Core;

impl Core {
    pub(crate) fn on_devices_changed(&mut self, devices: Devices) {
        self.topology.devices = devices;
        self.update_topology();
        // The placement policy depends on the accelerators, and the guards on the EFAs.
        self.cluster.has_changed = true;
        self.host.reconciled_for = None;
    }

    /// Matches the devices, the cards and the pods again after one of them has changed.
    pub(crate) fn update_topology(&mut self) {
        self.topology.update_cards(&self.ipam, &self.host.links);
        self.allocations.resolve(&self.topology);
    }

    /// Asks kubelet for the pods' devices if that is due. A node without accelerators and EFAs never asks.
    pub(crate) fn list_allocations(&mut self) {
        let has_devices = !self.topology.devices.accelerators.is_empty() || !self.topology.efas.is_empty();
        if has_devices && self.allocations.begin_list(self.has_add_awaiting_kubelet(), self.now) {
            self.emit(Effect::ListAllocations);
        }
    }

    pub(crate) fn has_add_awaiting_kubelet(&self) -> bool {
        self.endpoints.pending_adds().any(|(endpoint, add)| {
            self.is_placed_by_devices(&endpoint.owner, add)
                && self.allocations.keeps_waiting(add.since, self.now)
        })
    }
}
