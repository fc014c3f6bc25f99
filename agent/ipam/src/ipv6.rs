//! IPv6 addresses. Each ENI has one /80 prefix, and a pod's address is derived from it without another EC2 call.
//!
//! The key of every lease is an IPv4 address, and the lease's IPv6 address ends in those 32 bits. So the two
//! addresses are granted, cooled and freed together. For an IPv6-only pod, the key is an address in [`EGRESS_RANGE`],
//! which never leaves the node.

use std::net::{Ipv4Addr, Ipv6Addr};

use eniac_model::ec2::{Action, CallError, Failure, Reply, Request};
use eniac_model::{EGRESS_RANGE, EniId, Families, IPV6_EGRESS_PREFIX, Lease, MAX_IPV6_PODS, PoolId, Time};

use crate::{AttachedEni, Ipam, Pool, Scope, Shortage};

fn embed_ipv4(prefix: Ipv6Addr, ipv4: Ipv4Addr) -> Ipv6Addr {
    (prefix.to_bits() | u128::from(ipv4.to_bits())).into()
}

impl Ipam {
    /// The node's own IPv6 address. It is also the SNAT source when IPv4-only pods connect to IPv6 destinations.
    pub fn node_ipv6_address(&self) -> Option<Ipv6Addr> {
        self.primary()?.eni.ipv6_address
    }

    /// The IPv6 address that belongs to `address` on `eni`. For a branch, `eni` is `None`.
    pub(crate) fn ipv6_for(&self, address: Ipv4Addr, eni: Option<&AttachedEni>) -> Option<Ipv6Addr> {
        match self.config.families {
            // A team's ENI has no IPv6 address to translate to, and the node's would bypass the team's groups.
            Families::Ipv4 if eni.is_some_and(|attached| attached.pool() != PoolId::Default) => None,
            Families::Ipv4 if self.config.egress && self.node_ipv6_address().is_some() => {
                Some(embed_ipv4(IPV6_EGRESS_PREFIX, address))
            }
            Families::Ipv4 => None,
            _ => Some(embed_ipv4(eni?.eni.ipv6_prefixes.first()?.network(), address)),
        }
    }

    pub fn lacks_prefix(&self, attached: &AttachedEni) -> bool {
        self.config.families.has_ipv6() && attached.eni.ipv6_prefixes.is_empty()
    }

    /// Returns the lease key for a pod that has only an IPv6 address in the kernel.
    pub fn key_for(&self, ipv6: Ipv6Addr) -> Option<Ipv4Addr> {
        if let Some((key, _)) = self.leases().iter().find(|(_, lease)| lease.ipv6 == Some(ipv6)) {
            return Some(*key);
        }
        let suffix = Ipv4Addr::from_bits(ipv6.to_bits() as u32);
        let is_suffix_usable = EGRESS_RANGE.contains(&suffix) && !self.leases().contains_key(&suffix);
        if is_suffix_usable {
            return Some(suffix);
        }
        // Search from the top of the range, because the lowest keys may belong to eniac's own pods that have not been
        // found yet.
        EGRESS_RANGE.hosts().rfind(|key| self.record.leases.is_free(*key))
    }

    pub(crate) fn next_key(&self) -> Option<Ipv4Addr> {
        EGRESS_RANGE.hosts().find(|key| self.record.leases.is_free(*key))
    }

    /// How many more IPv6-only pods the node can take now. Any one ENI could hold them all.
    pub(crate) fn free_keys(&self) -> usize {
        let leases = &self.record.leases;
        let range = EGRESS_RANGE.network()..=EGRESS_RANGE.broadcast();
        MAX_IPV6_PODS
            .saturating_sub(leases.active.range(range.clone()).count() + leases.cooling.range(range).count())
    }

    pub(crate) fn eni_with_prefix_of(&self, lease: &Lease) -> Option<&AttachedEni> {
        let address = lease.ipv6?;
        self.enis().find(|attached| attached.eni.ipv6_prefixes.iter().any(|prefix| prefix.contains(&address)))
    }

    /// Requests a prefix for each ENI that was not created with one. A prefix is never unassigned: it is freed with
    /// its ENI.
    pub(crate) fn plan_prefixes(&mut self, now: Time) {
        let lacking = self
            .pools()
            .flat_map(|pool| pool.eligible_enis())
            .filter(|attached| self.lacks_prefix(attached) && !attached.has_unconfirmed_assignment);
        for eni in lacking.map(|attached| attached.eni.id.clone()).collect::<Vec<_>>() {
            if self.offerings.active_failure(&Scope::Eni(eni.clone()), now).is_none()
                && let Some(attached) = self.record.enis.get_mut(&eni)
            {
                attached.has_unconfirmed_assignment =
                    self.scheduler.try_schedule(Request::AssignIpv6 { eni }, now);
            }
        }
    }

    pub(crate) fn on_prefix_assign_finished(
        &mut self,
        request: &Request,
        eni: &EniId,
        result: Result<Reply, CallError>,
        now: Time,
    ) {
        let Some(attached) = self.record.enis.get_mut(eni) else { return };
        attached.has_unconfirmed_assignment = false;
        match result {
            Ok(Reply::Delegated(prefix)) => {
                attached.eni.ipv6_prefixes.insert(prefix);
                attached.changed_at = now;
                self.offerings.clear(&Scope::Eni(eni.clone()));
            }
            result => self.on_assignment_failed(request, eni, result.err(), now),
        }
    }

    /// Whether the ENI has the IPv6 prefix that it needs or can still get it, so that ipam may count on its addresses.
    pub(crate) fn may_get_prefix(&self, attached: &AttachedEni, now: Time) -> bool {
        let is_denied = self
            .scheduler
            .action_error(Action::AssignIpv6Addresses)
            .is_some_and(|error| error.failure == Failure::Denied);
        !self.lacks_prefix(attached)
            || (self.config.provisioning
                && !is_denied
                && self.offerings.active_failure(&Scope::Eni(attached.eni.id.clone()), now).is_none())
    }
}

impl Pool<'_> {
    /// Returns why an ENI that new pods may use cannot get a prefix.
    pub(crate) fn prefix_shortage(&self, now: Time) -> Option<Shortage> {
        let mut lacking =
            self.eligible_enis().into_iter().filter(|attached| self.lacks_prefix(attached)).peekable();
        lacking.peek()?;
        self.denial(&[Action::AssignIpv6Addresses]).or_else(|| {
            lacking.find_map(|attached| {
                let failure = self.offerings.active_failure(&Scope::Eni(attached.eni.id.clone()), now)?;
                Some(Shortage::NoPrefix(attached.eni.id.clone(), failure.error.clone()))
            })
        })
    }
}
