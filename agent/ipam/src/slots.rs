//! Shares a node's slots among its pools.
//!
//! A pool *needs* a slot if its ENIs cannot hold the pods that are bound to the node. The default pool also needs one
//! if they could not hold one more pod, since the node would then be tainted. The rules are:
//!
//! 1. A free slot goes to the default pool if that needs it, and otherwise to the team in need that has the fewest ENIs.
//! 2. If no slot is free, a *spare* ENI gives way: one that has no pods, and that its own pool can do without.
//! 3. A team takes an *optional* slot, for a better card or a lane, only while slots are left for the other teams.

use eniac_model::ec2::BlockKind;
use eniac_model::{CardIndex, Cards, DeviceIndex, EniId, PoolId, Slot, Time};

use crate::card_filter::CardFilter;
use crate::pool_state::SlotNeed;
use crate::{AttachedEni, Ipam, Pool, Scope};

impl Ipam {
    /// The free slots, best first. A card with a failed link comes last, because a new ENI there would probably fail
    /// too.
    pub(crate) fn ranked_free_slots(&self, cards: CardFilter<'_>, now: Time) -> Vec<Slot> {
        let mut ranked = Vec::new();
        for card in self.limits.cards.keys().copied().filter(|card| cards.contains(*card)) {
            if self.offerings.active_failure(&Scope::Card(card), now).is_some() {
                continue;
            }
            let (may_refuse, _) = self.card_order(card);
            let has_failed_link = self.has_failed_link(card, now);
            let rank = |slot: Slot| (has_failed_link, may_refuse, slot.device == DeviceIndex(0), slot);
            ranked.extend(self.free_slots(card).into_iter().map(rank));
        }
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., slot)| slot).collect()
    }

    /// The best free slot, whichever pool needs it.
    pub(crate) fn best_free_slot(&self, cards: CardFilter<'_>, now: Time) -> Option<Slot> {
        self.ranked_free_slots(cards, now).first().copied()
    }

    fn has_teams(&self) -> bool {
        self.teams().next().is_some()
    }

    pub(crate) fn update_needed_slots(&mut self, id: PoolId<'_>, now: Time) {
        self.pool_mut(id).needed_slots =
            if self.has_teams() { self.pool(id).find_needed_slots(now) } else { None };
    }

    /// Detaches a spare ENI for each pool that needs a slot and has none coming.
    pub(crate) fn plan_giving_way(&mut self, now: Time) {
        let mut freeing: Vec<_> = self.slots_being_freed().collect();
        self.for_each_pool(|ipam, id| {
            let pool = ipam.pool(id);
            let Some(cards) = pool.state.needed_slots.as_ref().map(|need| CardFilter::only(&need.cards))
            else {
                return;
            };
            if pool.next_slot(cards, now).is_some() || pool.why_no_growth(false, now).is_some() {
                return;
            }
            if let Some(index) = freeing.iter().position(|slot| cards.contains(slot.card)) {
                freeing.remove(index);
                return;
            }
            let spares = pool.spare_enis_of_others(cards, now).filter(|spare| ipam.can_delete_now(spare));
            let spare = spares.min_by_key(|spare| spare.pool() == PoolId::Default);
            if let Some(eni) = spare.map(|spare| spare.eni.id.clone()) {
                ipam.release_from_eni(&eni, usize::MAX, true, now);
            }
        });
    }

    fn slots_being_freed(&self) -> impl Iterator<Item = Slot> {
        self.record.pending_ops.iter().filter(|op| op.is_freeing_slot()).filter_map(|op| op.slot())
    }

    /// Whether an ENI for pods could take a slot of this card.
    fn takes_new_enis(&self, card: CardIndex, now: Time) -> bool {
        !self.config.reserved.contains(&card)
            && self.offerings.active_failure(&Scope::Card(card), now).is_none()
    }
}

impl<'a> Pool<'a> {
    /// The slot for this pool's next ENI. It leaves a slot for each pool whose need comes first.
    pub(crate) fn next_slot(&self, cards: CardFilter<'_>, now: Time) -> Option<Slot> {
        let others = self.pools().filter(|other| other.id != self.id);
        let needs: Vec<_> = others.flat_map(|other| other.needs_ahead_of(self)).collect();
        if needs.is_empty() {
            return self.best_free_slot(cards, now);
        }
        let mut slots = self.ranked_free_slots(CardFilter::ALL, now);
        for needed in needs {
            if let Some(index) = slots.iter().rposition(|slot| needed.contains(&slot.card)) {
                slots.remove(index);
            }
        }
        slots.into_iter().find(|slot| cards.contains(slot.card))
    }

    /// Returns the cards of each slot that this pool gets before `other` gets its next one.
    fn needs_ahead_of(self, other: &Pool<'_>) -> impl Iterator<Item = &'a Cards> + use<'a> {
        let need = self.state.needed_slots.as_ref();
        let count = need.map_or(0, |need| match other.state.needed_slots {
            Some(_) if other.is_default() => 0,
            Some(_) if !self.is_default() => {
                need.count.min(other.eni_count().saturating_sub(self.eni_count()))
            }
            _ => need.count,
        });
        need.into_iter().flat_map(move |need| std::iter::repeat_n(&need.cards, count))
    }

    fn eni_count(&self) -> usize {
        self.own_enis().count() + self.incoming_enis(CardFilter::ALL).count()
    }

    /// Like [`Self::next_slot`], for an ENI that the pool's pods could do without. An ENI that has pods never gives way,
    /// so a team leaves one slot for each team that has none yet, up to two thirds of the node's slots.
    pub(crate) fn next_optional_slot(&self, cards: CardFilter<'_>, now: Time) -> Option<Slot> {
        let slot = self.next_slot(cards, now)?;
        if self.is_default() || self.eni_count() == 0 {
            return Some(slot);
        }
        let free = self.ranked_free_slots(CardFilter::ALL, now).len();
        let used = self.enis().filter(|attached| self.created(&attached.eni)).count()
            + self.record.pending_ops.len();
        let absent_teams = self.config.team_count.saturating_sub(self.teams().count());
        (free > absent_teams.min((free + used) * 2 / 3)).then_some(slot)
    }

    /// Whether a slot on `cards` is being freed, or will be freed for this pool once a spare ENI's addresses have cooled.
    pub(crate) fn expects_slot(&self, cards: CardFilter<'_>, now: Time) -> bool {
        self.has_teams()
            && (self.slots_being_freed().any(|slot| cards.contains(slot.card))
                || self.spare_enis_of_others(cards, now).next().is_some())
    }

    fn find_needed_slots(&self, now: Time) -> Option<SlotNeed> {
        let kind = self.subnet_for_new_eni(now).map(|(_, kind)| kind);
        if !self.is_default() && kind.is_none() {
            return None;
        }
        let addresses_per_eni = if self.config.families.has_ipv4() {
            (self.limits.blocks_per_eni() * kind.map_or(1, BlockKind::addresses)).max(1)
        } else {
            usize::MAX
        };
        let need = |cards: &Cards, pods: usize| {
            let missing = pods.saturating_sub(self.attainable_addresses(CardFilter::only(cards), None, now));
            (missing > 0)
                .then(|| SlotNeed { cards: cards.clone(), count: missing.div_ceil(addresses_per_eni) })
        };
        let for_placed_pods = self.demand().placed.iter().find_map(|(cards, pods)| need(cards, *pods));
        for_placed_pods
            .or_else(|| need(&self.limits.cards.keys().copied().collect(), self.needed_addresses()))
    }

    fn needed_addresses(&self) -> usize {
        let pods = self.demand().pods();
        let admits_more = self.config.max_pods.is_none_or(|max| self.leases().len() + pods < max);
        pods + usize::from(self.is_default() && admits_more)
    }

    /// The number of addresses that the pool has free or can get on `cards`, with no further ENI and without the ENI
    /// `left_out`.
    fn attainable_addresses(&self, cards: CardFilter<'_>, left_out: Option<&EniId>, now: Time) -> usize {
        let growth = (self.enis_with_room(cards, now).into_iter())
            .filter(|(eni, ..)| left_out.is_none() || eni.as_ref() != left_out)
            .map(|(_, subnet, room)| room * self.block_kind(&subnet, now).map_or(0, BlockKind::addresses));
        let left_out = left_out.and_then(|eni| self.record.enis.get(eni));
        let supply =
            self.supply(cards, now).saturating_sub(left_out.map_or(0, |attached| self.free_on(attached)));
        supply + growth.sum::<usize>()
    }

    fn spare_enis_of_others(
        &self,
        cards: CardFilter<'_>,
        now: Time,
    ) -> impl Iterator<Item = &'a AttachedEni> {
        self.ipam.enis().filter(move |attached| {
            let card = attached.slot().card;
            attached.pool() != self.id
                && cards.contains(card)
                && self.takes_new_enis(card, now)
                && self.manages(attached)
                && self.is_unused(attached)
                && self.pool(attached.pool()).can_do_without(attached, now)
        })
    }

    fn can_do_without(&self, attached: &AttachedEni, now: Time) -> bool {
        // The default pool keeps its ENIs while its network is not known, since it cannot tell which it needs.
        if self.exclusion(attached).is_some() {
            return !self.is_default() || !self.pod_subnets().is_empty();
        }
        !self.demand().placed.keys().any(|cards| cards.contains(&attached.slot().card))
            && self.attainable_addresses(CardFilter::ALL, Some(&attached.eni.id), now)
                >= self.needed_addresses()
    }
}
