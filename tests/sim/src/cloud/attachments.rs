//! Attaching ENIs to an instance's cards, at launch or while it runs, and detaching them.

use super::addresses::check_capacity;
use super::{Attachment, Cloud, EnaExpress, Eni, Instance, Outcome, Refusal, Resource, resource_id};
use crate::scenario::InterfaceKind;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum When {
    AtLaunch,
    Running,
}

impl Cloud {
    pub fn attach(
        &mut self,
        id: &str,
        instance: &str,
        card: Option<u32>,
        device: u32,
        ena_express: EnaExpress,
    ) -> Outcome<Attachment> {
        self.eni(id)?;
        let limits = &self.instance(instance)?.limits;
        if ena_express != EnaExpress::Off && !limits.ena_express {
            let message = format!("The instance type {} does not support ENA Express", limits.name);
            return Err(Refusal::invalid_combination(message));
        }
        // Users report that, with no card named, the index must be free on every card.
        if card.is_none() && self.slot_holders(instance).any(|(_, other)| other.device == device) {
            return Err(index_taken(instance, device));
        }
        let attachment = self.place(id, instance, card.unwrap_or(0), device, When::Running)?;
        attachment.ena_express = ena_express;
        Ok(attachment.clone())
    }

    pub(super) fn place(
        &mut self,
        id: &str,
        instance: &str,
        card: u32,
        device: u32,
        when: When,
    ) -> Outcome<&mut Attachment> {
        let (eni, instance) = (self.eni(id)?, self.instance(instance)?);
        check_fit(eni, instance, when)?;
        self.check_slot(eni.kind, instance, card, device, when)?;
        let attachment = Attachment {
            id: resource_id("eni-attach", self.attachments_made + 1),
            instance_id: instance.id.clone(),
            node: instance.node.clone(),
            card,
            device,
            time: jiff::Timestamp::now(),
            delete_on_termination: when == When::AtLaunch,
            ena_express: EnaExpress::Off,
            configured: false,
            carrier: true,
            plug_at: (when == When::Running).then(|| self.now + self.faults.link_delay()),
            publish_at: Some(self.now + self.faults.imds_half_published).filter(|at| *at > self.now),
            detach_at: None,
        };
        self.attachments_made += 1;
        Ok(self.eni_mut(id)?.attachment.insert(attachment))
    }

    fn slot_holders<'a>(&'a self, instance: &'a str) -> impl Iterator<Item = (&'a Eni, &'a Attachment)> {
        self.attached_to(instance).filter(|(_, a)| self.faults.detaching_holds_slot || a.detach_at.is_none())
    }

    fn check_slot(
        &self,
        kind: InterfaceKind,
        instance: &Instance,
        card: u32,
        device: u32,
        when: When,
    ) -> Outcome {
        let name = &instance.limits.name;
        let Some(limits) = instance.limits.cards.get(card as usize) else {
            let count = instance.limits.cards.len();
            return Err(Refusal::invalid_value(format!("{name} has no network card {card}: it has {count}")));
        };
        if !limits.accepts(kind) {
            let message = format!("Network card {card} of {name} does not support the interface type {kind}");
            return Err(Refusal::invalid_value(message));
        }
        let neighbours: Vec<_> =
            self.slot_holders(&instance.id).filter(|(_, other)| other.card == card).collect();
        if neighbours.iter().any(|(_, other)| other.device == device) {
            return Err(index_taken(&instance.id, device));
        }
        if neighbours.len() >= limits.slots as usize {
            let count = neighbours.len() + 1;
            let message =
                format!("Interface count {count} exceeds the limit for network card {card} of {name}");
            return Err(Refusal::new("AttachmentLimitExceeded", message));
        }
        if device >= limits.slots && (when == When::AtLaunch || self.faults.device_index_bound) {
            let message =
                format!("Device index {device} must be below {} on card {card} of {name}", limits.slots);
            return Err(Refusal::invalid_value(message));
        }
        if kind.has_efa() && neighbours.iter().any(|(other, _)| other.kind.has_efa()) {
            let message = format!("Network card {card} already has an EFA, and can have only one");
            return Err(Refusal::new("AttachmentLimitExceeded", message));
        }
        let enas = self.slot_holders(&instance.id).filter(|(other, _)| other.kind.has_ip()).count();
        if kind.has_ip() && self.faults.most_enas.is_some_and(|most| enas >= most) {
            let message = format!("Interface count {} exceeds the limit for {name}", enas + 1);
            return Err(Refusal::new("AttachmentLimitExceeded", message));
        }
        let beside_efa_only = card > 0 && neighbours.iter().any(|(other, _)| !other.kind.has_ip());
        if beside_efa_only && when == When::Running && !self.faults.attach_beside_efa_only {
            let message = format!(
                "Network card {card} holds an efa-only interface and accepts no other while the instance is running"
            );
            return Err(Refusal::new(&self.faults.attach_refusal_code, message));
        }
        Ok(())
    }

    /// Begins the detach. The ENI keeps its addresses, also afterwards.
    pub fn detach(&mut self, attachment_id: &str) -> Outcome {
        let done = self.now + self.faults.detach_delay();
        let mut attached = self.enis.iter_mut().filter_map(|eni| Some((eni.kind, eni.attachment.as_mut()?)));
        let (kind, attachment) = attached
            .find(|(_, attachment)| attachment.id == attachment_id)
            .ok_or_else(|| Refusal::not_found(Resource::Attachment, attachment_id))?;
        if attachment.is_primary() {
            let message =
                "The network interface at device index 0 and networkCard index 0 cannot be detached.";
            return Err(Refusal::new("OperationNotPermitted", message));
        }
        if kind.has_efa() {
            return Err(efa_needs_stop());
        }
        attachment.detach_at.get_or_insert(done);
        Ok(())
    }
}

fn check_fit(eni: &Eni, instance: &Instance, when: When) -> Outcome {
    if eni.attachment.is_some() {
        let message = format!("Interface: [{}] in use.", eni.id);
        return Err(Refusal::new("InvalidNetworkInterface.InUse", message));
    }
    if eni.kind == InterfaceKind::Branch {
        return Err(Refusal::invalid_value(format!("The branch {} can only join a trunk", eni.id)));
    }
    if eni.kind.has_efa() && when == When::Running {
        return Err(efa_needs_stop());
    }
    if eni.subnet.zone != instance.zone {
        return Err(Refusal::invalid_combination(format!(
            "You may not attach a network interface in {} to an instance in {}: they are not in the same availability zone",
            eni.subnet.zone, instance.zone
        )));
    }
    check_capacity(&instance.limits, eni.addresses.len(), eni.prefixes.len())?;
    check_capacity(&instance.limits, eni.ipv6.addresses.len(), eni.ipv6.prefixes.len())
}

fn index_taken(instance: &str, device: u32) -> Refusal {
    Refusal::invalid_value(format!(
        "Instance '{instance}' already has an interface attached at device index '{device}'."
    ))
}

fn efa_needs_stop() -> Refusal {
    Refusal::new("IncorrectState", "An EFA can be attached or detached only while the instance is stopped")
}
