//! Gives addresses to pods, and takes them back.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use eniac_model::{Cards, EGRESS_RANGE, EniId, Lease, MAX_IPV6_PODS, PoolId, Sandbox, Time, addresses_of};

use crate::card_filter::CardFilter;
use crate::{AttachedEni, Ipam, Link, Pool};

/// The address that a sandbox has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub address: Ipv4Addr,
    /// False if the sandbox already held the address.
    pub is_new: bool,
}

/// A pod's constraints on where its address may be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement<'a> {
    pub pool: PoolId<'a>,
    /// The cards that the address may be on. `None` allows any card.
    pub cards: Option<&'a Cards>,
    /// On a node that spreads pods over its bandwidth groups, whether the pod waits for the least loaded bandwidth
    /// group instead of taking an address in another group.
    pub can_wait: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Counts {
    /// The number of addresses that are leased to pods.
    pub assigned: usize,
    /// The number of addresses that a pod could get right now.
    pub free: usize,
    pub cooling: usize,
}

impl Ipam {
    /// Gives the lease's sandbox an address, or returns the address that it already has. Returns `None` if no address
    /// is free.
    pub fn grant(&mut self, lease: Lease, placement: Placement<'_>, now: Time) -> Option<Grant> {
        if let Some(address) = self.record.leases.active.address_of(&lease.sandbox) {
            self.record.leases.active.change(address, |existing| existing.striped = lease.striped);
            return Some(Grant { address, is_new: false });
        }
        let (eni, address) = self.pool(placement.pool).next_free(placement.cards, placement.can_wait, now)?;
        let ipv6 = self.ipv6_for(address, self.record.enis.get(&eni));
        self.record.leases.active.insert(address, Lease { eni: Some(eni), ipv6, ..lease });
        // The number of warm addresses follows the number of recent grants. Warm addresses would not help pods that
        // need other cards, so grants to such pods are not counted.
        let pool = self.pool_mut(placement.pool);
        if placement.cards.is_none() || placement.cards == pool.demand.warm_cards.as_ref() {
            pool.recent_grants.push_back(now);
        }
        Some(Grant { address, is_new: true })
    }

    /// Takes back a new grant that was never sent to its pod, so the address needs no cooldown.
    pub fn revoke(&mut self, address: Ipv4Addr) {
        self.record.leases.active.remove(&address);
    }

    /// Keeps a free address from pods until it has been flushed. Call this if the address's previous use is unknown.
    pub fn require_flush(&mut self, address: Ipv4Addr) {
        if self.record.leases.is_free(address) {
            self.record.leases.cooling.insert(address, Time::default());
        }
    }

    /// Records an address that the kernel shows in use. The lease replaces any recorded lease that conflicts with it.
    pub fn adopt(&mut self, address: Ipv4Addr, mut lease: Lease, now: Time) {
        if self.record.leases.active.address_of(&lease.sandbox).is_some_and(|other| other != address) {
            self.release(&lease.sandbox, now);
        }
        lease.eni = self.eni_of_lease(address, &lease);
        self.record.leases.cooling.remove(&address);
        self.record.leases.cooling_ipv6.remove(&address);
        self.record.leases.flushing.remove(&address);
        self.record.leases.active.insert(address, lease);
    }

    pub fn release(&mut self, sandbox: &Sandbox, now: Time) -> Option<Ipv4Addr> {
        let address = self.record.leases.active.address_of(sandbox)?;
        // The resource controller reuses a branch's address on a timer that does not wait for this DEL, so that
        // address is flushed at once.
        let leases = &mut self.record.leases;
        let lease = leases.active.remove(&address)?;
        leases.cooling.insert(address, if lease.branch.is_some() { Time::default() } else { now });
        if let Some(ipv6) = lease.ipv6 {
            leases.cooling_ipv6.insert(address, ipv6);
        }
        Some(address)
    }

    /// Returns the addresses whose cooldown has ended. The caller must flush them and then call
    /// [`Self::finish_flush`], which frees them.
    pub fn take_cooled(&mut self, now: Time) -> Vec<Ipv4Addr> {
        let leases = &mut self.record.leases;
        let cooled = leases.cooling.iter().filter(|(_, released)| now >= **released + self.config.cooldown);
        cooled.map(|(address, _)| *address).filter(|address| leases.flushing.insert(*address)).collect()
    }

    /// The IPv6 addresses that were leased with `addresses`, and that must be flushed with them.
    pub fn cooling_ipv6(&self, addresses: &[Ipv4Addr]) -> Vec<Ipv6Addr> {
        addresses.iter().filter_map(|address| self.record.leases.cooling_ipv6.get(address)).copied().collect()
    }

    /// Ends a flush. If the flush failed, the addresses start another cooldown.
    pub fn finish_flush(&mut self, addresses: &[Ipv4Addr], succeeded: bool, now: Time) {
        let leases = &mut self.record.leases;
        for address in addresses {
            if leases.flushing.remove(address) && leases.cooling.remove(address).is_some() && !succeeded {
                leases.cooling.insert(*address, now + Duration::from_secs(1));
            }
        }
        leases.cooling_ipv6.retain(|address, _| leases.cooling.contains_key(address));
        self.for_each_pool(|ipam, id| ipam.swap_single_for_prefix(id, now));
    }

    pub fn address_of(&self, sandbox: &Sandbox) -> Option<Ipv4Addr> {
        self.record.leases.active.address_of(sandbox)
    }

    pub fn address_of_veth(&self, veth: &str) -> Option<Ipv4Addr> {
        self.record.leases.active.address_of_veth(veth)
    }

    /// Whether an attached ENI has the address, as its own address or as an address for pods.
    pub fn is_node_address(&self, address: Ipv4Addr) -> bool {
        self.eni_holding(address).is_some()
            || self.enis().any(|attached| attached.eni.address == Some(address))
    }

    pub(crate) fn eni_of_lease(&self, address: Ipv4Addr, lease: &Lease) -> Option<EniId> {
        let eni = match lease.branch {
            Some(_) => self.trunk(),
            None => self.eni_holding(address).or_else(|| self.eni_with_prefix_of(lease)),
        };
        eni.map(|attached| attached.eni.id.clone())
    }

    pub(crate) fn eni_holding(&self, address: Ipv4Addr) -> Option<&AttachedEni> {
        self.enis().find(|attached| attached.eni.blocks.iter().any(|block| block.contains(&address)))
    }

    /// How many addresses the ENI has for pods, in use or not.
    pub fn size_of(&self, attached: &AttachedEni) -> usize {
        if self.config.families.has_ipv4() {
            attached.eni.pod_addresses().count()
        } else if self.lacks_prefix(attached) {
            0
        } else {
            MAX_IPV6_PODS
        }
    }

    pub fn free_on(&self, attached: &AttachedEni) -> usize {
        if !self.config.families.has_ipv4() {
            return self.free_keys();
        }
        attached.eni.blocks.iter().map(|block| self.record.leases.free_in(*block)).sum()
    }

    pub fn pods_on(&self, eni: &EniId) -> usize {
        self.record.leases.active.count_on(eni)
    }
}

impl<'a> Pool<'a> {
    pub fn has_free_address(&self, cards: &Cards, now: Time) -> bool {
        self.next_free(Some(cards), false, now).is_some()
    }

    /// Chooses a free address. Pods are packed onto the first ENI and into prefixes that are already in use, so that
    /// the other ENIs and prefixes become empty and can be given back to EC2.
    fn next_free(&self, cards: Option<&Cards>, can_wait: bool, now: Time) -> Option<(EniId, Ipv4Addr)> {
        let leases = &self.record.leases;
        let cards = CardFilter(cards);
        let mut enis = self.serving_enis();
        enis.retain(|attached| cards.contains(attached.slot().card));
        self.rank_by_load(&mut enis, cards, can_wait, now);
        if !self.config.families.has_ipv4() {
            return Some((enis.first()?.eni.id.clone(), self.next_key()?));
        }
        enis.into_iter().find_map(|attached| {
            let candidates =
                attached.eni.blocks.iter().filter(|block| leases.free_in(**block) > 0).filter_map(|block| {
                    let address = addresses_of(*block).find(|address| leases.is_free(*address))?;
                    let is_block_unused = addresses_of(*block).all(|address| leases.is_free(address));
                    Some((is_block_unused, address))
                });
            candidates.min().map(|(_, address)| (attached.eni.id.clone(), address))
        })
    }

    /// The ENIs whose free addresses can be granted right now.
    pub(crate) fn serving_enis(&self) -> Vec<&'a AttachedEni> {
        self.eligible_enis()
            .into_iter()
            .filter(|attached| {
                attached.served && attached.link == Link::Ready && !self.lacks_prefix(attached)
            })
            .collect()
    }

    /// When each cooldown ends, soonest first. Only addresses that a new pod could get are included.
    pub fn cooling_ends(&self) -> Vec<Time> {
        let serving = self.serving_enis();
        let is_for_new_pods = |address: &Ipv4Addr| {
            if self.config.families.has_ipv4() {
                serving.iter().flat_map(|attached| &attached.eni.blocks).any(|block| block.contains(address))
            } else {
                !serving.is_empty() && EGRESS_RANGE.contains(address)
            }
        };
        let released = self
            .record
            .leases
            .cooling
            .iter()
            .filter(|(address, _)| is_for_new_pods(address))
            .map(|(_, time)| time);
        let mut ends: Vec<_> = released.map(|released| *released + self.config.cooldown).collect();
        ends.sort_unstable();
        ends
    }

    pub fn counts(&self) -> Counts {
        let free = self.serving_enis().into_iter().map(|attached| self.free_on(attached));
        Counts {
            assigned: self.pod_count(),
            free: if self.config.families.has_ipv4() { free.sum() } else { free.max().unwrap_or(0) },
            cooling: self.cooling_count(),
        }
    }

    /// An address that is on no ENI counts for the default pool.
    pub(crate) fn cooling_count(&self) -> usize {
        let cooling = &self.record.leases.cooling;
        let cooling_on = |attached: &AttachedEni| -> usize {
            attached
                .eni
                .blocks
                .iter()
                .map(|block| cooling.range(block.network()..=block.broadcast()).count())
                .sum()
        };
        match self.id {
            PoolId::Default => cooling.len().saturating_sub(self.team_enis().map(cooling_on).sum()),
            PoolId::Team(_) => self.own_enis().map(cooling_on).sum(),
        }
    }
}
