//! Which cards can give a pod an address, and why the others cannot.

use eniac_model::ec2::{Action, CallError};
use eniac_model::{CardIndex, Cards, EniKind, Lease, Time};

use crate::card_filter::CardFilter;
use crate::{AttachedEni, Ipam, Pool, Scope, Shortage};

/// Why a card has no address for a pod and will not get one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CardObstacle {
    NoSuchCard,
    NoIp,
    Reserved,
    /// aws-node could not take over pods on this card after a hand-back.
    Irreversible,
    Refused(CallError),
    LinkDown,
    Full,
    /// The card has a free slot or an ENI that is not full, but the pool as a whole cannot grow.
    Pool(Shortage),
}

impl Ipam {
    pub fn enis_on(&self, card: CardIndex) -> impl Iterator<Item = &AttachedEni> {
        self.enis().filter(move |attached| attached.slot().card == card)
    }

    /// Returns the card that has the lease's address.
    pub fn card_of(&self, lease: &Lease) -> Option<CardIndex> {
        Some(self.record.enis.get(lease.eni.as_ref()?)?.slot().card)
    }

    pub fn pods_on_card(&self, card: CardIndex) -> usize {
        self.enis_on(card)
            .filter(|attached| attached.eni.address.is_some())
            .map(|attached| self.pods_on(&attached.eni.id))
            .sum()
    }

    pub fn has_efa(&self, card: CardIndex) -> bool {
        self.enis_on(card).any(|attached| attached.eni.kind.is_efa())
    }

    /// Whether one of the card's ENIs should carry traffic and does not.
    pub(crate) fn has_failed_link(&self, card: CardIndex, now: Time) -> bool {
        self.enis_on(card).any(|attached| self.configures(attached) && !attached.is_usable_soon(now))
    }

    pub(crate) fn has_efa_only(&self, card: CardIndex) -> bool {
        self.enis_on(card).any(|attached| attached.eni.kind == EniKind::EfaOnly)
    }
}

impl Pool<'_> {
    pub fn card_obstacle(&self, card: CardIndex, now: Time) -> Option<CardObstacle> {
        let cards = Cards::from([card]);
        let this_card = CardFilter::only(&cards);
        match self.limits.cards.get(&card) {
            None => return Some(CardObstacle::NoSuchCard),
            Some(limits) if !limits.carries_ip => return Some(CardObstacle::NoIp),
            Some(_) if self.config.reserved.contains(&card) => return Some(CardObstacle::Reserved),
            Some(_) if !self.config.usable_slots.includes(card) => return Some(CardObstacle::Irreversible),
            Some(_) => {}
        }
        let serving = self.serving_enis().into_iter().filter(|attached| attached.slot().card == card);
        let is_cooling = |address| self.record.leases.cooling.contains_key(&address);
        if self.supply(this_card, now) > 0
            || serving.flat_map(|attached| attached.eni.pod_addresses()).any(is_cooling)
        {
            return None;
        }
        let non_full_enis = self.enis_with_room(this_card, now);
        let slot = self.next_slot(this_card, now);
        if non_full_enis.is_empty() && slot.is_none() && !self.expects_slot(this_card, now) {
            return Some(match self.offerings.active_failure(&Scope::Card(card), now) {
                Some(failure) => CardObstacle::Refused(failure.error.clone()),
                None if self.has_failed_link(card, now) => CardObstacle::LinkDown,
                None => CardObstacle::Full,
            });
        }
        let can_assign = non_full_enis.iter().any(|(_, subnet, _)| self.block_kind(subnet, now).is_some());
        self.why_no_growth(can_assign, now).map(CardObstacle::Pool)
    }

    /// Returns why a card that is not full cannot get addresses, or `None` if it can. `can_assign` means that one of
    /// its ENIs can take more; otherwise the card needs a new ENI in a free slot.
    pub(crate) fn why_no_growth(&self, can_assign: bool, now: Time) -> Option<Shortage> {
        if !self.config.provisioning {
            Some(Shortage::ProvisioningOff)
        } else if self.is_frozen() {
            Some(Shortage::Cordoned)
        } else if can_assign {
            self.denial(&[Action::AssignPrivateIpAddresses])
        } else if self.subnet_for_new_eni(now).is_none() {
            Some(self.failing_subnets(now))
        } else {
            self.denial(&Action::NEW_ENI)
        }
    }

    /// Returns the cards that each interface of a multi-NIC pod may use. The pod gets an interface on each card that
    /// aws-node would manage, and on one card of each bandwidth group that has no such card.
    pub fn cards_for_each_nic(&self, allowed: &Cards, now: Time) -> Vec<Cards> {
        // A card that only lacks addresses is still included, so the pod's ADD fails. A card whose link is down or that
        // refused an ENI is left out, because otherwise no multi-NIC pod could start.
        let is_usable = |card: &CardIndex| match self.card_obstacle(*card, now) {
            Some(CardObstacle::Pool(shortage)) => shortage != Shortage::ProvisioningOff,
            obstacle => obstacle.is_none(),
        };
        let eligible = self.eligible_enis();
        let is_managed_by_aws_node = |card: &&CardIndex| {
            !self.has_efa_only(**card) || eligible.iter().any(|attached| attached.slot().card == **card)
        };
        let mut nic_cards = Vec::new();
        for group in self.limits.groups() {
            let usable: Cards = group.intersection(allowed).copied().filter(is_usable).collect();
            let nics_before = nic_cards.len();
            nic_cards.extend(usable.iter().filter(is_managed_by_aws_node).map(|card| Cards::from([*card])));
            if nic_cards.len() == nics_before && !usable.is_empty() {
                nic_cards.push(usable);
            }
        }
        nic_cards
    }
}
