//! Branch ENIs, which join a trunk under a VLAN id and take none of the instance's slots.

use std::ops::RangeInclusive;

use super::{Cloud, Eni, Outcome, Refusal, resource_id};
use crate::scenario::InterfaceKind;

pub const VLANS: RangeInclusive<u16> = 1..=120;

#[derive(Clone, Debug)]
pub struct Association {
    pub id: String,
    /// The trunk's ID.
    pub trunk: String,
    pub vlan: u16,
}

impl Cloud {
    /// The oldest that is attached and is not leaving, on whatever card.
    pub fn trunk_of<'a>(&'a self, instance: &'a str) -> Option<&'a Eni> {
        let mut staying = self.attached_to(instance).filter(|(_, attachment)| attachment.detach_at.is_none());
        staying.find(|(eni, _)| eni.kind == InterfaceKind::Trunk).map(|(eni, _)| eni)
    }

    pub fn branches_of<'a>(&'a self, trunk: &'a str) -> impl Iterator<Item = (&'a Eni, &'a Association)> {
        let associated = self.enis.iter().filter_map(|eni| Some((eni, eni.association.as_ref()?)));
        associated.filter(move |(_, association)| association.trunk == trunk)
    }

    /// AssociateTrunkInterface. Only the controller calls it, so the codes of its refusals are nominal.
    pub fn associate(&mut self, branch: &str, trunk: &str, vlan: u16) -> Outcome<Association> {
        let (branch, trunk) = (self.eni(branch)?, self.eni(trunk)?);
        let attachment = trunk.attachment.as_ref().filter(|_| trunk.kind == InterfaceKind::Trunk);
        let attachment =
            attachment.ok_or_else(|| Refusal::invalid_value(format!("{} is no attached trunk", trunk.id)))?;
        if branch.kind != InterfaceKind::Branch || branch.association.is_some() {
            return Err(Refusal::invalid_value(format!("{} is no available branch", branch.id)));
        }
        if branch.subnet.zone != trunk.subnet.zone {
            return Err(Refusal::invalid_combination("A branch must be in the zone of its trunk"));
        }
        let limits = &self.instance(&attachment.instance_id)?.limits;
        if self.branches_of(&trunk.id).count() >= limits.branches {
            let message = format!("{} allows {} branch interfaces", limits.name, limits.branches);
            return Err(Refusal::new("AttachmentLimitExceeded", message));
        }
        if !VLANS.contains(&vlan) || self.branches_of(&trunk.id).any(|(_, other)| other.vlan == vlan) {
            return Err(Refusal::invalid_value(format!("The VLAN id {vlan} is out of range or in use")));
        }
        let association =
            Association { id: resource_id("trunk-assoc", branch.serial), trunk: trunk.id.clone(), vlan };
        let id = branch.id.clone();
        Ok(self.eni_mut(&id)?.association.insert(association).clone())
    }
}
