//! Handing out and taking back a subnet's IPv6 addresses and /80 prefixes.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use ipnet::Ipv6Net;

use super::addresses::{Granted, check_capacity, check_stale};
use super::faults::Placement;
use super::{Amount, Cloud, Eni, Outcome, Refusal, Wanted};
use crate::scenario::Subnet;

pub const PREFIX_LENGTH: u8 = 80;
/// No type takes as many. A /64 sets no useful bound on what an unattached ENI is given.
const MOST_AT_ONCE: usize = 1024;

pub type Wanted6 = Wanted<Ipv6Addr, Ipv6Net>;
pub type Granted6 = Granted<Ipv6Addr, Ipv6Net>;

/// The place of the prefix that would hold this address.
pub fn block_of(address: Ipv6Addr) -> Ipv6Net {
    Ipv6Net::new_assert(address, PREFIX_LENGTH).trunc()
}

/// A scratch copy of a subnet's use. It is far too large to be listed address by address.
struct Pool {
    range: Ipv6Net,
    addresses: BTreeSet<Ipv6Addr>,
    prefixes: BTreeSet<Ipv6Net>,
    placement: Placement,
}

impl Pool {
    /// As in IPv4, AWS keeps the first four and the last.
    fn can_assign(&self, address: Ipv6Addr) -> bool {
        (self.range.network().to_bits() + 4..self.range.broadcast().to_bits()).contains(&address.to_bits())
    }

    fn addresses(&mut self, amount: &Amount<Ipv6Addr>) -> Outcome<Vec<Ipv6Addr>> {
        let (network, random) = (self.range.network().to_bits(), self.placement == Placement::Random);
        let place = |lowest| {
            Ipv6Addr::from_bits(network | u128::from(if random { fastrand::u64(..) } else { lowest }))
        };
        choose(amount, (0..=u64::MAX).map(place), |address| {
            let in_use = self.prefixes.contains(&block_of(address));
            check(address, self.can_assign(address), || in_use || !self.addresses.insert(address))
        })
    }

    fn prefixes(&mut self, amount: &Amount<Ipv6Net>) -> Outcome<Vec<Ipv6Net>> {
        choose(amount, self.range.subnets(PREFIX_LENGTH).into_iter().flatten(), |prefix| {
            if prefix != block_of(prefix.addr()) {
                return Err(Refusal::invalid_value(format!("{prefix} is not a /{PREFIX_LENGTH} prefix")));
            }
            let (first, last) = (prefix.network(), prefix.broadcast());
            let in_use = self.addresses.range(first..=last).next().is_some();
            check(prefix, self.can_assign(first) && self.can_assign(last), || {
                in_use || !self.prefixes.insert(prefix)
            })
        })
    }
}

/// What is named must all be claimed. A count takes the first candidates that can be.
fn choose<T: Copy>(
    amount: &Amount<T>,
    candidates: impl Iterator<Item = T>,
    mut claim: impl FnMut(T) -> Outcome,
) -> Outcome<Vec<T>> {
    let chosen: Vec<_> = match amount {
        Amount::Exactly(named) => {
            named.iter().map(|item| claim(*item).map(|()| *item)).collect::<Outcome<_>>()?
        }
        Amount::Count(count) => candidates.filter(|item| claim(*item).is_ok()).take(*count).collect(),
    };
    if chosen.len() < amount.len() {
        return Err(Refusal::new(
            "InsufficientCidrBlocks",
            "The subnet does not have enough free cidr blocks",
        ));
    }
    Ok(chosen)
}

fn check(item: impl std::fmt::Display, assignable: bool, in_use: impl FnOnce() -> bool) -> Outcome {
    if !assignable {
        return Err(Refusal::unassignable(item));
    }
    if in_use() { Err(Refusal::in_use(item)) } else { Ok(()) }
}

impl Cloud {
    /// What to ask for so that a new ENI has an IPv6 address, if its subnet has a range.
    pub fn one_ipv6_address(&self, subnet: &str) -> Option<Wanted6> {
        self.subnet(subnet).ok()?.ipv6_cidr.map(|_| Wanted::Addresses(Amount::Count(1)))
    }

    /// Commits nothing.
    pub(super) fn take_ipv6(&self, subnet: &Subnet, wanted: &[Wanted6]) -> Outcome<Granted6> {
        let mut granted = Granted::default();
        if wanted.is_empty() {
            return Ok(granted);
        }
        let range = subnet.ipv6_cidr.ok_or_else(|| {
            Refusal::invalid_value(format!(
                "The subnet {} has no IPv6 CIDR block associated with it",
                subnet.id
            ))
        })?;
        let (addresses, prefixes) = Wanted::totals(wanted);
        if addresses + prefixes > MOST_AT_ONCE {
            return Err(Refusal::invalid_value("No interface can have so many IPv6 addresses or prefixes"));
        }
        let held = || self.enis.iter().map(|eni| &eni.ipv6);
        let hosts = self.hosts.iter().filter_map(|host| host.ipv6_address);
        let mut pool = Pool {
            range,
            addresses: held().flat_map(|held| &held.addresses).copied().chain(hosts).collect(),
            prefixes: held().flat_map(|held| &held.prefixes).copied().collect(),
            placement: self.faults.placement,
        };
        for part in Wanted::choosiest_first(wanted) {
            match part {
                Wanted::Addresses(amount) => granted.addresses.extend(pool.addresses(amount)?),
                Wanted::Prefixes(amount) => granted.prefixes.extend(pool.prefixes(amount)?),
            }
        }
        Ok(granted)
    }

    /// All or nothing. The type's limit holds for each family apart.
    pub fn assign_ipv6(&mut self, id: &str, wanted: &[Wanted6]) -> Outcome<Granted6> {
        let Eni { attachment, subnet, ipv6: held, .. } = self.eni_with_ip(id)?;
        if let Some(attachment) = attachment {
            let (addresses, prefixes) = Wanted::totals(wanted);
            let limits = &self.instance(&attachment.instance_id)?.limits;
            check_capacity(limits, held.addresses.len() + addresses, held.prefixes.len() + prefixes)?;
        }
        let granted = self.take_ipv6(subnet, wanted)?;
        self.propagation.grant(granted.units(), self.now, self.faults.assign_delay);
        let held = &mut self.eni_mut(id)?.ipv6;
        held.addresses.extend(&granted.addresses);
        held.prefixes.extend(&granted.prefixes);
        Ok(granted)
    }

    pub fn unassign_ipv6(&mut self, id: &str, named: &Granted6) -> Outcome {
        let removes_rest = self.faults.unassign_stale_removes_rest;
        let held = &mut self.eni_mut(id)?.ipv6;
        let (removed, stale) = named.remove_from(&mut held.addresses, &mut held.prefixes, removes_rest);
        self.propagation.release(id, removed.units(), self.now, self.faults.released_lingers);
        check_stale(id, stale)
    }
}
