//! Lanes are the ENIs over which a striped pod's flows are spread. There is one lane in each bandwidth group that the
//! pod may use, with the pod's pool, subnet and security groups.
//!
//! `pod_eni` is always the ENI that holds the striped pod's address.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use eniac_model::ec2::{Batch, BlockKind};
use eniac_model::{Cards, EniId, PoolId, Slot, SubnetId, Time};

use crate::card_filter::CardFilter;
use crate::{AttachedEni, EniExclusion, Ipam, Link, Scope};

/// A lane needs only its ENI's own address, but eniac's call to create an ENI also requests at least one address for
/// pods.
const MIN_BATCH: Batch = Batch { kind: BlockKind::Single, count: 1 };

/// A striped pod's ENI and its choices of cards, which together decide its lanes. Many pods share one value.
type Stripe<'a> = (&'a EniId, &'a [Cards]);

impl Ipam {
    /// Limits the lanes of the striped pod at `address`. The pod uses the first of `choices` that has any lane. Without
    /// choices, it uses all cards.
    pub fn set_lane_cards(&mut self, address: Ipv4Addr, choices: Vec<Cards>) {
        self.lane_cards.insert(address, choices);
    }

    fn stripe_of(&self, address: Ipv4Addr) -> Option<Stripe<'_>> {
        let eni = self.leases().get(&address).filter(|lease| lease.striped)?.eni.as_ref()?;
        Some((eni, self.lane_cards.get(&address).map_or(&[], Vec::as_slice)))
    }

    fn striped_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.leases().iter().filter(|(_, lease)| lease.striped).map(|(address, _)| *address)
    }

    /// Returns each different stripe once.
    fn stripes(&self) -> BTreeSet<Stripe<'_>> {
        self.striped_addresses().filter_map(|address| self.stripe_of(address)).collect()
    }

    /// The ENIs that take the new flows of each striped pod.
    pub fn lanes(&self) -> BTreeMap<Ipv4Addr, Vec<&AttachedEni>> {
        let lanes_of = |stripe: Stripe<'_>| {
            let pod_eni = self.record.enis.get(stripe.0)?;
            let ready =
                |groups: Vec<Cards>| groups.iter().filter_map(|group| self.lane_in(pod_eni, group)).collect();
            self.group_choices(stripe.1).into_iter().map(ready).find(|lanes: &Vec<_>| !lanes.is_empty())
        };
        let by_stripe: BTreeMap<_, _> =
            self.stripes().into_iter().map(|stripe| (stripe, lanes_of(stripe).unwrap_or_default())).collect();
        let of_pod = |address| Some((address, by_stripe.get(&self.stripe_of(address)?)?.clone()));
        self.striped_addresses().filter_map(of_pod).collect()
    }

    /// Divides each choice of cards into bandwidth groups.
    fn group_choices(&self, choices: &[Cards]) -> Vec<Vec<Cards>> {
        let groups = self.limits.groups();
        if choices.is_empty() {
            return vec![groups.into_iter().collect()];
        }
        let divide = |cards| {
            groups.iter().map(|group| group & cards).filter(|part: &Cards| !part.is_empty()).collect()
        };
        choices.iter().map(divide).collect()
    }

    fn lane_in(&self, pod_eni: &AttachedEni, group: &Cards) -> Option<&AttachedEni> {
        let ready = self.lane_candidates(pod_eni, group).filter(|attached| attached.link == Link::Ready);
        ready.min_by_key(|attached| (attached.eni.id != pod_eni.eni.id, attached.slot()))
    }

    fn lane_candidates<'a>(
        &'a self,
        pod_eni: &AttachedEni,
        group: &Cards,
    ) -> impl Iterator<Item = &'a AttachedEni> {
        self.enis().filter(|attached| {
            group.contains(&attached.slot().card)
                && is_same_network(attached, pod_eni)
                && self.configures(attached)
                && matches!(
                    self.exclusion(attached),
                    None | Some(EniExclusion::OtherSubnet | EniExclusion::OtherGroups)
                )
        })
    }

    /// Whether the ENI may still carry striped flows, even if it takes no new flows.
    pub(crate) fn may_carry_striped_flows(&self, attached: &AttachedEni) -> bool {
        let mut pod_enis =
            self.striped_addresses().filter_map(|address| self.record.enis.get(self.stripe_of(address)?.0));
        attached.link == Link::Ready && pod_enis.any(|pod_eni| is_same_network(attached, pod_eni))
    }

    /// Whether the pod at `address` is striped and the ENI is, or could have been, one of its best lanes.
    pub fn may_stripe_over(&self, address: Ipv4Addr, eni: &EniId) -> bool {
        let Some((pod_eni, choices)) = self.stripe_of(address) else { return false };
        let (Some(pod_eni), Some(attached)) = (self.record.enis.get(pod_eni), self.record.enis.get(eni))
        else {
            return false;
        };
        is_same_network(attached, pod_eni)
            && choices.first().is_none_or(|cards| cards.contains(&attached.slot().card))
    }

    /// Whether the pod at `address` is expected to get more lanes.
    pub fn awaits_lanes(&self, address: Ipv4Addr, now: Time) -> bool {
        let mut lacking =
            self.stripe_of(address).into_iter().flat_map(|stripe| self.groups_without_lane(stripe, now));
        lacking.any(|(pod_eni, group)| self.may_get_lane(pod_eni, &group, now))
    }

    /// The cards of the bandwidth groups in which a striped pod has no lane and will not get one.
    pub fn cards_without_lane(&self, now: Time) -> Cards {
        let lacking = self.stripes().into_iter().flat_map(|stripe| self.groups_without_lane(stripe, now));
        lacking
            .filter(|(pod_eni, group)| !self.may_get_lane(pod_eni, group, now))
            .flat_map(|(_, group)| group)
            .collect()
    }

    /// Returns the groups that lack a lane, up to the first choice that has or may get any. Each comes with the pod's ENI.
    fn groups_without_lane(&self, (eni, choices): Stripe<'_>, now: Time) -> Vec<(&AttachedEni, Cards)> {
        let Some(pod_eni) = self.record.enis.get(eni) else { return Vec::new() };
        let mut lacking = Vec::new();
        for groups in self.group_choices(choices) {
            let is_usable = groups.iter().any(|group| self.may_get_lane(pod_eni, group, now));
            lacking.extend(groups.into_iter().filter(|group| self.lane_in(pod_eni, group).is_none()));
            if is_usable {
                break;
            }
        }
        lacking.into_iter().map(|group| (pod_eni, group)).collect()
    }

    fn may_get_lane(&self, pod_eni: &AttachedEni, group: &Cards, now: Time) -> bool {
        self.expects_lane(pod_eni, group, now) || self.slot_for_lane(pod_eni, group, now).is_some()
    }

    fn expects_lane(&self, pod_eni: &AttachedEni, group: &Cards, now: Time) -> bool {
        let pool = self.pool(pod_eni.pool());
        self.lane_candidates(pod_eni, group).any(|attached| attached.is_usable_soon(now))
            || (pool.why_no_growth(false, now).is_none()
                && pool
                    .incoming_enis(CardFilter::only(group))
                    .any(|incoming| *incoming.subnet == pod_eni.eni.subnet))
    }

    fn slot_for_lane(&self, pod_eni: &AttachedEni, group: &Cards, now: Time) -> Option<Slot> {
        let pool = self.pool(pod_eni.pool());
        let subnet = &pod_eni.eni.subnet;
        let has_no_recent_failure =
            [pool.new_eni_scope(subnet), Scope::Blocks(subnet.clone(), MIN_BATCH.kind)]
                .iter()
                .all(|scope| self.offerings.active_failure(scope, now).is_none());
        let is_current = pool.pod_subnets().contains(subnet) && pod_eni.eni.groups == *pool.pod_groups();
        if !has_no_recent_failure || !is_current || pool.why_no_growth(false, now).is_some() {
            return None;
        }
        let healthy_cards = group.iter().copied().filter(|card| !self.has_failed_link(*card, now)).collect();
        pool.next_optional_slot(CardFilter::only(&healthy_cards), now)
    }

    pub(crate) fn plan_lanes(&mut self, id: PoolId<'_>, now: Time) {
        while let Some((subnet, slot)) = self.missing_lane(id, now) {
            let count = if self.config.families.has_ipv4() { MIN_BATCH.count } else { 0 };
            self.add_eni(id, subnet, Batch { count, ..MIN_BATCH }, slot, now);
        }
    }

    fn missing_lane(&self, id: PoolId<'_>, now: Time) -> Option<(SubnetId, Slot)> {
        let lacking = self.stripes().into_iter().flat_map(|stripe| self.groups_without_lane(stripe, now));
        lacking
            .filter(|(pod_eni, group)| pod_eni.pool() == id && !self.expects_lane(pod_eni, group, now))
            .find_map(|(pod_eni, group)| {
                Some((pod_eni.eni.subnet.clone(), self.slot_for_lane(pod_eni, &group, now)?))
            })
    }
}

fn is_same_network(one: &AttachedEni, other: &AttachedEni) -> bool {
    one.pool() == other.pool() && one.eni.subnet == other.eni.subnet && one.eni.groups == other.eni.groups
}
