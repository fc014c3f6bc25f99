//! The interfaces with which an instance is launched.

use eniac_model::{CardIndex, EniKind, InstanceType, Problem, Slot};

/// The arrangement of EFAs on an instance's cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    #[default]
    None,
    /// AWS's current advice: an ordinary primary ENI, and an `efa-only` interface on every card ("Maximize network
    /// bandwidth on Amazon EC2 instances with multiple network cards" in the EC2 User Guide).
    Current,
    /// Like `Current`, plus an ENI for pods beside the EFA on every card but card 0.
    CurrentWithEnas,
    /// Like `Current`, but with no EFA on card 0, whose second slot stays free for pods or a trunk.
    FreeSlot,
    /// A primary ENI of type `efa`, and an `efa-only` interface on every other card.
    Old,
    /// An `efa` interface on every card. Karpenter launches this layout for pods that request EFAs.
    Karpenter,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Interface {
    pub slot: Slot,
    pub kind: EniKind,
    /// Whether the interface is in the pods' subnet and security groups rather than the node's.
    pub is_for_pods: bool,
}

impl Layout {
    pub const ALL: [Self; 6] =
        [Self::None, Self::Current, Self::CurrentWithEnas, Self::FreeSlot, Self::Old, Self::Karpenter];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Current => "current",
            Self::CurrentWithEnas => "current-with-enas",
            Self::FreeSlot => "free-slot",
            Self::Old => "old",
            Self::Karpenter => "karpenter",
        }
    }

    /// Returns the layout's interfaces in slot order.
    pub(crate) fn interfaces(self, instance: &InstanceType) -> Result<Vec<Interface>, Problem> {
        self.try_interfaces(instance).map_err(|obstacle| {
            let others = Self::ALL.into_iter().filter(|layout| layout.try_interfaces(instance).is_ok());
            Problem::new(
                format!("{} cannot have the EFA layout {}: {obstacle}", instance.name, self.name()),
                format!("Choose from {}.", others.map(Self::name).collect::<Vec<_>>().join(", ")),
            )
        })
    }

    fn try_interfaces(self, instance: &InstanceType) -> Result<Vec<Interface>, String> {
        let at =
            |card: u16, device, kind| Interface { slot: Slot::new(card, device), kind, is_for_pods: false };
        let has_efa_primary = matches!(self, Self::Old | Self::Karpenter);
        let mut interfaces = vec![at(0, 0, if has_efa_primary { EniKind::Efa } else { EniKind::Interface })];
        if self == Self::None {
            return Ok(interfaces);
        }
        if instance.efa_cards.is_empty() {
            return Err("it has no EFA".into());
        }
        if self == Self::FreeSlot && instance.efa_cards.iter().all(|card| *card == CardIndex(0)) {
            return Err("only card 0 supports an EFA".into());
        }
        if has_efa_primary && !instance.efa_cards.contains(&CardIndex(0)) {
            return Err("card 0 does not support an EFA".into());
        }
        let cards = instance.limits.cards.iter().filter(|(card, _)| instance.efa_cards.contains(card));
        for (&CardIndex(card), limits) in cards {
            // This is device index 1, or 0 on a card that has only one slot.
            let second_device = limits.slots.saturating_sub(1).min(1);
            // Where two cards share a NIC, the EFA goes on the pair's EFA-only card.
            let group = instance.limits.group_of(CardIndex(card));
            let is_paired =
                limits.carries_ip && group.iter().any(|other| !instance.limits.cards[other].carries_ip);
            match (self, card) {
                _ if is_paired => {}
                (Self::FreeSlot | Self::Old | Self::Karpenter, 0) => {}
                (_, 0) if second_device == 0 => {
                    return Err("card 0 has only one slot, which the primary ENI uses".into());
                }
                (_, 0) => interfaces.push(at(0, 1, EniKind::EfaOnly)),
                (Self::Karpenter, _) if !limits.carries_ip => {
                    return Err(format!("card {card} carries no IP"));
                }
                (Self::Karpenter, _) => interfaces.push(at(card, second_device, EniKind::Efa)),
                (Self::Old, _) => interfaces.push(at(card, second_device, EniKind::EfaOnly)),
                _ => interfaces.push(at(card, 0, EniKind::EfaOnly)),
            }
            if self == Self::CurrentWithEnas && card != 0 && second_device == 1 && limits.carries_ip {
                interfaces.push(Interface { is_for_pods: true, ..at(card, 1, EniKind::Interface) });
            }
        }
        Ok(interfaces)
    }
}
