//! Keeps spare addresses in every bandwidth group, and spreads pods across the groups, least loaded group first.
//!
//! A group's *load* is its number of pods.

use eniac_model::ec2::Action;
use eniac_model::{Cards, PlacementPolicy, PoolId, Time};

use crate::card_filter::CardFilter;
use crate::watermarks::Watermarks;
use crate::{AttachedEni, Ipam, Pool};

/// A bandwidth group in which the default pool has no free address grows to this many. A team keeps no such spares,
/// since each would take a slot.
const SPARES_PER_GROUP: usize = 2;

impl Pool<'_> {
    fn uses_each_group(&self) -> bool {
        self.config.placement != PlacementPolicy::Packed
            && self.limits.cards.values().any(|card| card.group.0 > 0)
    }

    fn pods_in_group(&self, group: &Cards) -> usize {
        group.iter().map(|card| self.pods_on_card(*card)).sum()
    }

    /// The bandwidth groups that have or can get an address on `cards`, each with its number of pods.
    fn usable_groups(&self, cards: CardFilter<'_>, now: Time) -> Vec<(usize, Cards)> {
        let can_serve = |card| {
            let this_card = Cards::from([card]);
            let can_take_more_blocks = || {
                !self.enis_with_room(CardFilter::only(&this_card), now).is_empty()
                    || (self.next_optional_slot(CardFilter::only(&this_card), now).is_some()
                        && !self.has_failed_link(card, now))
            };
            cards.contains(card)
                && (self.supply(CardFilter::only(&this_card), now) > 0
                    || (can_take_more_blocks() && self.card_obstacle(card, now).is_none()))
        };
        let usable = self.limits.groups().into_iter().filter(|group| group.iter().copied().any(can_serve));
        usable.map(|group| (self.pods_in_group(&group), group)).collect()
    }

    /// Sorts `enis` into the order in which to look for a free address. If the pod `can_wait`, only the ENIs of the
    /// least loaded groups are kept.
    pub(crate) fn rank_by_load(
        &self,
        enis: &mut Vec<&AttachedEni>,
        cards: CardFilter<'_>,
        can_wait: bool,
        now: Time,
    ) {
        if self.config.placement != PlacementPolicy::Spread || !self.uses_each_group() {
            return;
        }
        let load = |attached: &&AttachedEni| self.pods_in_group(&self.limits.group_of(attached.slot().card));
        enis.sort_by_cached_key(load);
        if can_wait && self.is_ec2_healthy() {
            let least = self.usable_groups(cards, now).into_iter().map(|(load, _)| load).min();
            enis.retain(|attached| Some(load(attached)) == least);
        }
    }

    fn is_ec2_healthy(&self) -> bool {
        let mut growth_actions = Action::NEW_ENI.into_iter().chain([Action::AssignPrivateIpAddresses]);
        self.reads.has_initial_listings()
            && growth_actions.all(|action| self.scheduler.action_error(action).is_none())
    }

    /// Whether a pod that waits for an address on `cards` can expect one within seconds.
    pub fn can_supply_soon(&self, cards: &Cards, now: Time) -> bool {
        self.is_ec2_healthy() && !self.usable_groups(CardFilter::only(cards), now).is_empty()
    }

    /// How many of the `surplus` addresses an ENI may release while its bandwidth group keeps its spare and warm addresses.
    pub(crate) fn releasable_surplus(&self, attached: &AttachedEni, surplus: usize) -> usize {
        if !self.is_default() || !self.uses_each_group() {
            return surplus;
        }
        let card = attached.slot().card;
        let free_beyond = |cards: &Cards, kept: usize| {
            let enis = self.serving_enis().into_iter().filter(|other| cards.contains(&other.slot().card));
            enis.map(|other| self.free_on(other)).sum::<usize>().saturating_sub(kept)
        };
        let surplus = surplus.min(free_beyond(&self.limits.group_of(card), SPARES_PER_GROUP));
        match self.demand().warm_cards.as_ref().filter(|cards| cards.contains(&card)) {
            Some(cards) => surplus.min(free_beyond(cards, self.watermarks().target)),
            None => surplus,
        }
    }
}

impl Ipam {
    /// Grows each bandwidth group by its share of the waiting pods, plus spare addresses.
    pub(crate) fn plan_spreading(&mut self, id: PoolId<'_>, now: Time) {
        let pool = self.pool(id);
        let waiting = pool.demand().waiting;
        let spreads_team = waiting > 0 && self.config.placement == PlacementPolicy::Spread;
        if !pool.uses_each_group() || !(pool.is_default() || spreads_team) {
            return;
        }
        let groups = pool.usable_groups(CardFilter::ALL, now);
        let mut shares = vec![0; groups.len()];
        for _ in 0..waiting {
            let least = shares.iter_mut().zip(&groups).min_by_key(|(share, (load, _))| **share + load);
            if let Some((share, _)) = least {
                *share += 1;
            }
        }
        let spares =
            if pool.is_default() { SPARES_PER_GROUP.min(pool.watermarks().max_useful - waiting) } else { 0 };
        for (share, (_, mut group)) in shares.into_iter().zip(groups) {
            let pool = self.pool(id);
            // The ENIs for the earlier groups may have been the last that the team may take.
            if !pool.is_default() && pool.usable_groups(CardFilter::only(&group), now).is_empty() {
                continue;
            }
            let has_serving_eni =
                |card| pool.serving_enis().iter().any(|attached| attached.slot().card == card);
            group.retain(|card| has_serving_eni(*card) || !self.has_failed_link(*card, now));
            self.grow(
                id,
                Watermarks::between(share + spares.min(1), share + spares),
                CardFilter::only(&group),
                now,
            );
        }
    }
}
