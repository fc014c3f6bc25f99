//! Chooses the cards of a pod's address and of its lanes from the accelerators and EFAs that pods have.
//!
//! A pod's *choices* are sets of cards, best first. The pod gets the first choice that the node can supply.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use eniac_ipam::Pool;
use eniac_model::annotations::CardSelector;
use eniac_model::cluster::PodEvent;
use eniac_model::veth::VethOwner;
use eniac_model::{CardIndex, Cards, PlacementPolicy, Problem};

use crate::endpoint::PendingAdd;
use crate::problems;
use crate::state::Core;

const EVENT_REASON: &str = "SuboptimalPlacement";

/// Where an ADD is to get its address.
pub(crate) enum CardChoice {
    /// The ADD takes an address on these cards. `None` allows any card.
    Take(Option<Cards>),
    /// The ADD waits while the pool grows on these cards.
    Grow(Cards),
    /// The ADD waits for kubelet's answer, or until it is known where the cards are.
    Wait,
}

/// The cards that pods with devices make use of.
#[derive(Default)]
pub(crate) struct CardUse {
    /// The cards whose EFAs the pods have.
    efa_cards: Cards,
    /// The bandwidth groups that have the pods' addresses.
    address_groups: Cards,
    /// The bandwidth groups that have any of these cards, or a card under the PCIe root of the pods' accelerators.
    busy_groups: Cards,
}

/// The cards that each pod with devices uses, by `namespace/name`.
pub(crate) struct CardUses(BTreeMap<String, CardUse>);

impl CardUses {
    fn of_others_than(&self, pod: &str) -> CardUse {
        let mut all = CardUse::default();
        for (_, used) in self.0.iter().filter(|(other, _)| *other != pod) {
            all.efa_cards.extend(&used.efa_cards);
            all.address_groups.extend(&used.address_groups);
            all.busy_groups.extend(&used.busy_groups);
        }
        all
    }
}

impl Core {
    /// The policy `gpu` has nothing to choose on a node without accelerators, or with only one bandwidth group.
    pub(crate) fn placement_in_force(&self) -> PlacementPolicy {
        let has_choice =
            !self.topology.devices.accelerators.is_empty() && self.ipam.limits().groups().len() > 1;
        match self.cluster.effective.pool.placement {
            PlacementPolicy::Gpu if !has_choice => PlacementPolicy::Packed,
            policy => policy,
        }
    }

    pub(crate) fn places_by_devices(&self) -> bool {
        self.ipam.config().placement == PlacementPolicy::Gpu
    }

    pub(crate) fn translation_notice(&self) -> Option<Problem> {
        let translates_all = self.settings.snat.enabled && self.settings.excluded_cidrs.is_empty();
        (self.places_by_devices() && translates_all).then(problems::translated_flows_ignore_placement)
    }

    /// A branch pod is on the trunk's card, and a multi-NIC pod is on every card.
    pub(crate) fn is_placed_by_devices(&self, owner: &VethOwner, add: &PendingAdd) -> bool {
        self.places_by_devices() && owner.branch.is_none() && !owner.multi_nic && add.interfaces == 1
    }

    pub(crate) fn card_uses(&self) -> CardUses {
        let limits = self.ipam.limits();
        let groups_of =
            |cards: &Cards| -> Cards { cards.iter().flat_map(|card| limits.group_of(*card)).collect() };
        let mut uses = BTreeMap::new();
        for (pod, devices) in self.allocations.by_pod.iter().filter(|_| self.places_by_devices()) {
            // The EFA of a card without IP shares its NIC with the other card of its bandwidth group.
            let lacks_ip = |card: &CardIndex| limits.cards.get(card).is_some_and(|limits| !limits.carries_ip);
            let efa_cards = &devices.efa_cards
                | &groups_of(&devices.efa_cards.iter().copied().filter(lacks_ip).collect());
            let leases = self.ipam.leases().values().filter(|lease| lease.pod == *pod);
            let address_groups = groups_of(&leases.filter_map(|lease| self.ipam.card_of(lease)).collect());
            let busy_groups =
                &groups_of(&(&efa_cards | &self.topology.cards_under_roots(devices))) | &address_groups;
            uses.insert(pod.clone(), CardUse { efa_cards, address_groups, busy_groups });
        }
        CardUses(uses)
    }

    /// `selected` are the cards that the pod's annotations allow.
    pub(crate) fn choose_cards(
        &self,
        pool: Pool<'_>,
        pod: &str,
        add: &PendingAdd,
        selected: Option<Cards>,
        may_wait: bool,
    ) -> CardChoice {
        if self.allocations.keeps_waiting(add.since, self.now) {
            return CardChoice::Wait;
        }
        // A pod whose devices are unknown has already waited for kubelet, and any card may be the wrong one.
        let is_known = self.allocations.is_current_for(add.since);
        let may_wait = may_wait && is_known;
        let others = self.card_uses().of_others_than(pod);
        let choices = match self.allocations.by_pod.get(pod).filter(|_| is_known) {
            Some(devices) => {
                let root = self.topology.cards_under_roots(devices);
                if root.is_empty() && may_wait && self.expects_to_locate_cards() {
                    return CardChoice::Wait;
                }
                let numa = self.topology.cards_on_numa_nodes(devices);
                let free_root = &root - &others.efa_cards;
                let idle = &self.all_cards() - &others.busy_groups;
                vec![
                    &free_root - &others.address_groups,
                    free_root,
                    root,
                    &numa - &others.busy_groups,
                    &numa - &others.efa_cards,
                    numa,
                    idle,
                ]
            }
            None => self.choices_without_devices(&others),
        };
        for cards in within(choices, selected.as_ref()) {
            if pool.has_free_address(&cards, self.now) {
                return CardChoice::Take(Some(cards));
            }
            if may_wait && pool.can_supply_soon(&cards, self.now) {
                return CardChoice::Grow(cards);
            }
        }
        CardChoice::Take(selected)
    }

    /// Pods without devices fill one bandwidth group at a time, so that they are beside as few accelerators as possible.
    fn choices_without_devices(&self, others: &CardUse) -> Vec<Cards> {
        let mut groups: Vec<_> =
            self.ipam.limits().groups().iter().map(|group| group - &others.busy_groups).collect();
        let has_no_accelerator = |card: &CardIndex| {
            self.topology.locations.contains_key(card) && self.topology.accelerators_beside(*card) == 0
        };
        groups.sort_by_key(|group| !group.iter().all(has_no_accelerator));
        groups.push(&self.all_cards() - &others.efa_cards);
        groups
    }

    /// Returns the cards on which the next pod without devices would get its address.
    pub(crate) fn cards_for_warm_pool(&self) -> Option<Cards> {
        let others = self.places_by_devices().then(|| self.card_uses().of_others_than(""))?;
        let pool = self.ipam.default_pool();
        let can_supply =
            |cards: &Cards| pool.has_free_address(cards, self.now) || pool.can_supply_soon(cards, self.now);
        self.choices_without_devices(&others).into_iter().find(can_supply)
    }

    /// Whether a bandwidth group is about to get its first ENI, which reveals the group's PCIe root.
    fn expects_to_locate_cards(&self) -> bool {
        let has_link = |card: &CardIndex| {
            self.ipam.enis_on(*card).any(|attached| self.host.links.contains_key(&attached.eni.id))
        };
        let is_unknown = |card: &CardIndex| !self.topology.locations.contains_key(card) && !has_link(card);
        self.ipam
            .default_pool()
            .can_supply_soon(&self.all_cards().into_iter().filter(is_unknown).collect(), self.now)
    }

    pub(crate) fn all_cards(&self) -> Cards {
        self.ipam.limits().cards.keys().copied().collect()
    }

    /// Tells ipam on which cards each striped pod may have lanes. They change as other pods get and release devices.
    pub(crate) fn update_lane_cards(&mut self) {
        let striped: Vec<_> =
            self.ipam.leases().iter().filter(|(_, lease)| lease.striped).map(|(key, _)| *key).collect();
        if striped.is_empty() {
            return;
        }
        let uses = self.card_uses();
        for key in striped {
            self.ipam.set_lane_cards(key, self.lane_choices(key, &uses));
        }
    }

    /// An empty list allows all cards.
    fn lane_choices(&self, key: Ipv4Addr, uses: &CardUses) -> Vec<Cards> {
        let Some(lease) = self.ipam.leases().get(&key) else { return Vec::new() };
        let own_card: Cards = self.ipam.card_of(lease).into_iter().collect();
        let anywhere = CardSelector::default();
        let selector =
            self.endpoints.get(&lease.sandbox).map_or(&anywhere, |endpoint| &endpoint.owner.lane_cards);
        let Ok(selected) = self.topology.select_cards(selector) else { return vec![own_card] };
        if !self.places_by_devices() {
            return selected.into_iter().collect();
        }
        if !self.allocations.has_tried() {
            return vec![own_card];
        }
        let others = uses.of_others_than(&lease.pod);
        let mut choices = Vec::new();
        if let Some(devices) = self.allocations.by_pod.get(&lease.pod) {
            let numa = self.topology.cards_on_numa_nodes(devices);
            choices = vec![
                &self.topology.cards_under_roots(devices) - &others.efa_cards,
                &numa - &others.busy_groups,
                &numa - &others.efa_cards,
            ];
        }
        choices.extend([&self.all_cards() - &others.busy_groups, &self.all_cards() - &others.efa_cards]);
        within(choices, selected.as_ref()).chain([own_card]).collect()
    }

    /// Returns the Event for a pod that has just got the address `key` on a card that the policy `gpu` would avoid.
    pub(crate) fn placement_event(
        &self,
        owner: &VethOwner,
        add: &PendingAdd,
        key: Ipv4Addr,
    ) -> Option<PodEvent> {
        if !self.is_placed_by_devices(owner, add) || !add.cards.is_anywhere() || owner.pod.is_empty() {
            return None;
        }
        let lease = self.ipam.leases().get(&key)?;
        let pool = self.ipam.pool(self.ipam.pool_of(lease));
        let problem = self.placement_problem(pool, &owner.pod, add, self.ipam.card_of(lease)?)?;
        tracing::warn!(parent: &add.span, "{}", problem.cause);
        Some(self.pod_event(&owner.pod, true, EVENT_REASON, problem.to_string()))
    }

    fn placement_problem(
        &self,
        pool: Pool<'_>,
        pod: &str,
        add: &PendingAdd,
        card: CardIndex,
    ) -> Option<Problem> {
        if !self.allocations.is_current_for(add.since) {
            let reason = self.allocations.problem(self.now);
            return Some(problems::placed_without_devices(card, reason));
        }
        let has_claims = self.cluster.store.pod(pod, add.uid.as_deref()).is_some_and(|pod| pod.has_claims);
        if has_claims && !self.allocations.lists_devices_of(pod) {
            return Some(problems::claims_are_not_listed(card));
        }
        let others = self.card_uses().of_others_than(pod);
        let Some(devices) = self.allocations.by_pod.get(pod) else {
            return others.busy_groups.contains(&card).then(|| problems::placed_on_busy_card(card));
        };
        let with_ip = |mut cards: Cards| {
            cards.retain(|card| self.ipam.limits().cards.get(card).is_some_and(|limits| limits.carries_ip));
            cards
        };
        let near = [self.topology.cards_under_roots(devices), self.topology.cards_on_numa_nodes(devices)];
        let best = near.into_iter().map(with_ip).find(|cards| !cards.is_empty()).unwrap_or_default();
        if !best.contains(&card) {
            return Some(problems::placed_far_from_devices(
                card,
                &best,
                self.why_cards_are_unusable(pool, &best),
            ));
        }
        others.efa_cards.contains(&card).then(|| problems::placed_beside_foreign_efa(card))
    }
}

/// Restricts each choice to the `selected` cards, and leaves out the choices that are then empty.
fn within(choices: Vec<Cards>, selected: Option<&Cards>) -> impl Iterator<Item = Cards> {
    let restrict = move |cards: Cards| selected.map(|selected| &cards & selected).unwrap_or(cards);
    choices.into_iter().map(restrict).filter(|cards| !cards.is_empty())
}
