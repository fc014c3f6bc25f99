//! Works out how many pods the node can give an address, and which [`Shortage`] keeps the pool from growing.
//!
//! An ENI is *eligible* if new pods may use it. Its *room* is the number of further blocks that EC2 would assign to it.
//! The *supply* is the addresses that are free, are being assigned, or will come with a new ENI.

use eniac_model::ec2::{Action, BlockKind, CallError, Failure};
use eniac_model::{EGRESS_RANGE, MAX_IPV6_PODS, Network, SubnetId, Time};

use crate::card_filter::CardFilter;
use crate::{AttachedEni, Ipam, Pool, Scope, Shortage};

impl<'a> Pool<'a> {
    /// The shortage that the last [`Ipam::plan`] found. There can be a shortage while addresses are still free.
    pub fn shortage(&self) -> Option<&'a Shortage> {
        self.state.shortage.as_ref()
    }

    /// Whether a pod would get an address now, or after growth that nothing is known to prevent.
    pub fn is_ready(&self) -> bool {
        let needs_no_spares =
            self.watermarks().low == 0 && self.reads.has_initial_listings() && self.shortage().is_none();
        self.counts().free > 0
            || (needs_no_spares && self.config.provisioning && self.capacity() > self.leases().len())
    }

    /// How many pods the node could give an address if all further pods were of this pool, no subnet ran out and no
    /// further card refused an ENI.
    pub fn capacity(&self) -> usize {
        if !self.config.families.has_ipv4() {
            return self.ipv6_capacity();
        }
        let per_block = if self.uses_prefixes() { BlockKind::Prefix.addresses() } else { 1 };
        let per_eni = self.limits.blocks_per_eni();
        let eligible = self.eligible_enis();
        let room: usize =
            eligible.iter().map(|attached| per_eni.saturating_sub(attached.eni.blocks.len())).sum();
        let cards =
            self.limits.cards.keys().filter(|card| self.offerings.last_error(&Scope::Card(**card)).is_none());
        let slots = cards.map(|card| self.free_slots(*card).len()).sum::<usize>()
            + self.incoming_enis(CardFilter::ALL).count();
        let can_grow = self.config.provisioning && !self.pod_subnets().is_empty();
        let addresses = eligible.iter().flat_map(|attached| attached.eni.pod_addresses());
        let unused = addresses
            .filter(|address| {
                !self.leases().contains_key(address) && !self.record.leases.on_host.contains(address)
            })
            .count();
        let growth = if can_grow { (room + slots * per_eni) * per_block } else { 0 };
        let max_pods = if self.config.families.has_ipv6() { MAX_IPV6_PODS } else { eniac_model::MAX_PODS };
        (self.leases().len() + unused + growth).min(max_pods)
    }

    fn ipv6_capacity(&self) -> usize {
        let has_slot = self.limits.cards.keys().any(|card| {
            self.offerings.last_error(&Scope::Card(*card)).is_none() && !self.free_slots(*card).is_empty()
        });
        let can_grow = self.config.provisioning && !self.pod_subnets().is_empty();
        let has_eni = self.eligible_enis().iter().any(|attached| can_grow || !self.lacks_prefix(attached));
        let can_serve_pods =
            has_eni || (can_grow && (has_slot || self.incoming_enis(CardFilter::ALL).next().is_some()));
        let other_leases = self.leases().keys().filter(|key| !EGRESS_RANGE.contains(*key)).count();
        if can_serve_pods { other_leases + MAX_IPV6_PODS } else { self.leases().len() }
    }

    /// The same as [`Self::capacity`], except during a shortage: then it counts only the addresses that the node
    /// holds.
    pub fn present_capacity(&self) -> usize {
        match self.shortage() {
            None | Some(Shortage::Cordoned) => self.capacity(),
            Some(_) => self.leases().len() + self.counts().free + self.cooling_ends().len(),
        }
    }

    /// The subnets in which single addresses are used instead of prefixes, each with EC2's last refusal of a prefix.
    pub fn subnets_without_prefixes(self) -> impl Iterator<Item = (&'a SubnetId, &'a CallError)> {
        self.pod_subnets().iter().filter(move |_| self.uses_prefixes()).filter_map(move |subnet| {
            let error = self.ipam.offerings.last_error(&Scope::Blocks(subnet.clone(), BlockKind::Prefix))?;
            Some((subnet, error))
        })
    }

    /// How many of the waiting pods will get an address without the operator's help.
    pub fn expected_addresses(&self, now: Time) -> usize {
        match self.shortage() {
            None => usize::MAX,
            // These shortages block only some ways to grow, so count what the other ways can supply.
            Some(Shortage::Subnets(_) | Shortage::NoSlot | Shortage::NoPrefix(..) | Shortage::Denied(..)) => {
                let may_add_eni = self.denial(&Action::NEW_ENI).is_none();
                let may_assign = self.denial(&[Action::AssignPrivateIpAddresses]).is_none();
                let growth = (self.enis_with_room(CardFilter::ALL, now).into_iter())
                    .filter(|(eni, ..)| may_assign && (may_add_eni || eni.is_some()))
                    .filter_map(|(_, subnet, room)| Some(room * self.block_kind(&subnet, now)?.addresses()));
                let supply = if may_add_eni {
                    self.supply(CardFilter::ALL, now)
                } else {
                    self.supply_on_enis(CardFilter::ALL, now)
                };
                growth.sum::<usize>() + self.expected_from_swap(now) + supply
            }
            Some(_) => 0,
        }
    }

    /// `is_stuck` means that the pool has too few free addresses and that planning found no way to grow it.
    pub(crate) fn find_shortage(&self, is_stuck: bool, now: Time) -> Option<Shortage> {
        if *self.network() == Network::Unknown {
            return Some(Shortage::NoNetwork);
        }
        if !self.reads.has_initial_listings() {
            return self.denial(&[Action::DescribeNetworkInterfaces]);
        }
        if self.pod_subnets().is_empty() {
            // A team's subnet may be newer than the last listing.
            return Some(self.why_no_subnet()).filter(|_| self.is_default() || !self.is_listing_subnets());
        }
        let free = self.counts().free;
        if !self.config.provisioning {
            let expects_addresses = self.supply_on_enis(CardFilter::ALL, now) > free;
            return (free == 0 && !expects_addresses).then_some(Shortage::ProvisioningOff);
        }
        if self.is_frozen() {
            return (self.supply(CardFilter::ALL, now) == 0).then_some(Shortage::Cordoned);
        }
        if free >= self.watermarks().low {
            return None;
        }
        if let Some(shortage) = self.prefix_shortage(now) {
            return Some(shortage);
        }
        if let Some(denial) =
            self.denial(&Action::NEW_ENI).or_else(|| self.denial(&[Action::AssignPrivateIpAddresses]))
        {
            return Some(denial);
        }
        if !is_stuck {
            return None;
        }
        if self.subnet_for_new_eni(now).is_none() {
            return Some(self.failing_subnets(now));
        }
        if self.is_making_room() {
            return self.denial(&[Action::UnassignPrivateIpAddresses]);
        }
        // An ENI that new pods may no longer use, and that has no pods, is detached as soon as its addresses have
        // cooled, which frees its slot.
        let is_leaving = |attached: &AttachedEni| self.is_outdated(attached, now) && self.is_unused(attached);
        if self.record.pending_ops.iter().any(|op| op.is_freeing_slot())
            || self.enis().any(is_leaving)
            || self.expects_slot(CardFilter::ALL, now)
        {
            return self.denial(&[Action::DetachNetworkInterface, Action::DeleteNetworkInterface]);
        }
        Some(Shortage::NoSlot)
    }

    pub(crate) fn failing_subnets(&self, now: Time) -> Shortage {
        let errors = self.pod_subnets().iter().filter_map(|subnet| {
            let scopes = [Scope::Blocks(subnet.clone(), BlockKind::Single), self.new_eni_scope(subnet)];
            let failure = scopes.iter().find_map(|scope| self.offerings.active_failure(scope, now))?;
            Some((subnet.clone(), failure.error.clone()))
        });
        Shortage::Subnets(errors.collect())
    }

    fn why_no_subnet(&self) -> Shortage {
        let node_subnet = self.primary().map(|primary| &primary.eni.subnet);
        match self.network() {
            _ if self.is_irreversible() => Shortage::Irreversible,
            Network::Custom { subnets, .. } => {
                subnets.first().and_then(|subnet| self.subnet_obstacle(subnet)).unwrap_or(Shortage::NoNetwork)
            }
            _ => node_subnet
                .and_then(|subnet| self.subnet_obstacle(subnet))
                .unwrap_or(Shortage::NoSubnetDiscovered),
        }
    }
}

impl Ipam {
    /// Returns a shortage for the first of `actions` that is currently denied.
    pub(crate) fn denial(&self, actions: &[Action]) -> Option<Shortage> {
        actions.iter().find_map(|action| {
            let error =
                self.scheduler.action_error(*action).filter(|error| error.failure == Failure::Denied)?;
            Some(Shortage::Denied(*action, error.clone()))
        })
    }

    /// Returns why pods cannot use this subnet. If the subnets cannot be listed, the subnet is assumed to be usable,
    /// and EC2 will refuse it if it is not.
    pub fn subnet_obstacle(&self, id: &SubnetId) -> Option<Shortage> {
        let needs_ipv6 = self.config.families.has_ipv6();
        if needs_ipv6 && !self.limits.is_nitro {
            return Some(Shortage::NotNitro);
        }
        match self.subnets.as_ref()?.get(id) {
            None => Some(Shortage::SubnetMissing(id.clone())),
            Some(found) if found.zone != self.instance.zone => {
                Some(Shortage::SubnetInOtherZone { subnet: id.clone(), zone: found.zone.clone() })
            }
            Some(found) if needs_ipv6 && found.ipv6_cidrs.is_empty() => {
                Some(Shortage::SubnetWithoutIpv6(id.clone()))
            }
            Some(_) => None,
        }
    }
}
