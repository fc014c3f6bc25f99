//! Handing out and taking back a subnet's addresses and /28 prefixes.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use ipnet::{IpNet, Ipv4AddrRange, Ipv4Net};

use super::crowding::Crowd;
use super::faults::Placement;
use super::instance_types::{Hypervisor, InstanceType};
use super::{Cloud, Eni, Outcome, Refusal};
use crate::scenario::Subnet;

const PREFIX_LENGTH: u8 = 28;
/// The first four of a subnet, and the last.
const RESERVED: usize = 5;

#[derive(Clone, Debug, PartialEq)]
pub enum Amount<T> {
    Count(usize),
    Exactly(Vec<T>),
}

impl<T> Amount<T> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Count(count) => *count,
            Self::Exactly(items) => items.len(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted<A = Ipv4Addr, P = Ipv4Net> {
    Addresses(Amount<A>),
    Prefixes(Amount<P>),
}

impl<A, P> Wanted<A, P> {
    /// How many addresses, and how many prefixes.
    pub(super) fn totals(parts: &[Self]) -> (usize, usize) {
        parts.iter().fold((0, 0), |(addresses, prefixes), part| match part {
            Self::Addresses(amount) => (addresses + amount.len(), prefixes),
            Self::Prefixes(amount) => (addresses, prefixes + amount.len()),
        })
    }

    /// In this order, no part takes what another needs.
    pub(super) fn choosiest_first(parts: &[Self]) -> Vec<&Self> {
        let mut parts: Vec<_> = parts.iter().collect();
        parts.sort_by_key(|part| match part {
            Self::Addresses(Amount::Exactly(_)) | Self::Prefixes(Amount::Exactly(_)) => 0,
            Self::Prefixes(Amount::Count(_)) => 1,
            Self::Addresses(Amount::Count(_)) => 2,
        });
        parts
    }
}

#[derive(Clone, Debug)]
pub struct Granted<A = Ipv4Addr, P = Ipv4Net> {
    pub addresses: Vec<A>,
    pub prefixes: Vec<P>,
}

impl<A, P> Default for Granted<A, P> {
    fn default() -> Self {
        Self { addresses: Vec::new(), prefixes: Vec::new() }
    }
}

impl<A: Copy + PartialEq + Into<IpAddr>, P: Copy + PartialEq + Into<IpNet>> Granted<A, P> {
    /// What the VPC forwards by: single addresses, those of a /28 too, and whole /80s.
    pub(super) fn units(&self) -> Vec<IpNet> {
        let mut units: Vec<_> = self.addresses.iter().map(|address| unit(*address)).collect();
        for prefix in &self.prefixes {
            match (*prefix).into() {
                IpNet::V4(prefix) => units.extend(all(prefix).map(unit)),
                whole @ IpNet::V6(_) => units.push(whole),
            }
        }
        units
    }

    /// Gives what it removed, and whether any of these was not there. If so, it removes only with `regardless`.
    pub(super) fn remove_from(
        &self,
        addresses: &mut Vec<A>,
        prefixes: &mut Vec<P>,
        regardless: bool,
    ) -> (Self, bool) {
        let stale = !self.addresses.iter().all(|address| addresses.contains(address))
            || !self.prefixes.iter().all(|prefix| prefixes.contains(prefix));
        if stale && !regardless {
            return (Self::default(), stale);
        }
        let removed = Self {
            addresses: addresses.extract_if(.., |address| self.addresses.contains(address)).collect(),
            prefixes: prefixes.extract_if(.., |prefix| self.prefixes.contains(prefix)).collect(),
        };
        (removed, stale)
    }
}

/// A range of this one address.
pub fn unit(address: impl Into<IpAddr>) -> IpNet {
    address.into().into()
}

pub(super) fn check_stale(eni: &str, stale: bool) -> Outcome {
    if stale {
        let message = format!("Some of the specified addresses are not assigned to interface {eni}");
        return Err(Refusal::invalid_value(message));
    }
    Ok(())
}

/// The places where a prefix could be.
pub fn blocks(cidr: Ipv4Net) -> impl Iterator<Item = Ipv4Net> {
    cidr.subnets(PREFIX_LENGTH).into_iter().flatten()
}

pub fn all(block: Ipv4Net) -> Ipv4AddrRange {
    Ipv4AddrRange::new(block.network(), block.broadcast())
}

/// A scratch copy of a subnet's use. Nothing is committed, so a call that fails halfway takes nothing.
pub struct Pool<'a> {
    subnet: &'a Subnet,
    taken: BTreeSet<Ipv4Addr>,
    crowd: Option<&'a Crowd>,
    placement: Placement,
    /// A count that does not fit gets what there is.
    partial: bool,
    exhaustion_error: Option<&'a str>,
}

impl Pool<'_> {
    pub fn available(&self) -> usize {
        let size = 1usize << (32 - self.subnet.cidr.prefix_len());
        let taken = self.taken.iter().filter(|address| self.subnet.can_assign(**address)).count();
        size.saturating_sub(RESERVED + taken + self.crowd.map_or(0, Crowd::len))
    }

    /// Lowest first.
    pub(super) fn free(&self) -> impl Iterator<Item = Ipv4Addr> {
        all(self.subnet.cidr).filter(|address| self.is_free(*address))
    }

    /// A new ENI's addresses, the primary first.
    pub fn take_for_new(&mut self, primary: Option<Ipv4Addr>, extra: Option<&Wanted>) -> Outcome<Granted> {
        let primary = primary.map_or(Amount::Count(1), |address| Amount::Exactly(vec![address]));
        // What the caller named goes first, so that a primary picked for it cannot collide with that.
        let (primary, mut granted) = match extra {
            Some(named @ (Wanted::Addresses(Amount::Exactly(_)) | Wanted::Prefixes(Amount::Exactly(_)))) => {
                let granted = self.take(named)?;
                (self.addresses(&primary)?, granted)
            }
            Some(counted) => (self.addresses(&primary)?, self.take(counted)?),
            None => (self.addresses(&primary)?, Granted::default()),
        };
        granted.addresses = [primary, granted.addresses].concat();
        Ok(granted)
    }

    fn take(&mut self, wanted: &Wanted) -> Outcome<Granted> {
        Ok(match wanted {
            Wanted::Addresses(amount) => Granted { addresses: self.addresses(amount)?, prefixes: Vec::new() },
            Wanted::Prefixes(amount) => Granted { addresses: Vec::new(), prefixes: self.prefixes(amount)? },
        })
    }

    fn addresses(&mut self, amount: &Amount<Ipv4Addr>) -> Outcome<Vec<Ipv4Addr>> {
        let chosen: Vec<_> = match amount {
            Amount::Exactly(named) => named.clone(),
            Amount::Count(count) if self.placement == Placement::Random => {
                let mut free: Vec<_> = self.free().collect();
                fastrand::shuffle(&mut free);
                free.truncate(*count);
                free
            }
            Amount::Count(count) => self.free().take(*count).collect(),
        };
        if self.falls_short(chosen.len(), amount.len()) {
            return Err(self.exhausted("InsufficientFreeAddressesInSubnet"));
        }
        chosen.iter().try_for_each(|address| self.claim(*address))?;
        Ok(chosen)
    }

    fn prefixes(&mut self, amount: &Amount<Ipv4Net>) -> Outcome<Vec<Ipv4Net>> {
        let chosen: Vec<_> = match amount {
            Amount::Exactly(named) => named.clone(),
            Amount::Count(count) => blocks(self.subnet.cidr)
                .filter(|block| all(*block).all(|a| self.is_free(a)))
                .take(*count)
                .collect(),
        };
        if self.falls_short(chosen.len(), amount.len()) {
            return Err(self.exhausted("InsufficientCidrBlocks"));
        }
        for prefix in &chosen {
            if prefix.prefix_len() != PREFIX_LENGTH || *prefix != prefix.trunc() {
                return Err(Refusal::invalid_value(format!("{prefix} is not a /28 prefix")));
            }
            all(*prefix).try_for_each(|address| self.claim(address))?;
        }
        Ok(chosen)
    }

    fn falls_short(&self, found: usize, wanted: usize) -> bool {
        found < wanted && (found == 0 || !self.partial)
    }

    fn is_foreign(&self, address: Ipv4Addr) -> bool {
        self.crowd.is_some_and(|crowd| crowd.holds(address))
    }

    fn is_free(&self, address: Ipv4Addr) -> bool {
        self.subnet.can_assign(address) && !self.taken.contains(&address) && !self.is_foreign(address)
    }

    fn claim(&mut self, address: Ipv4Addr) -> Outcome {
        if !self.subnet.can_assign(address) {
            return Err(Refusal::unassignable(address));
        }
        if self.is_foreign(address) || !self.taken.insert(address) {
            return Err(Refusal::in_use(address));
        }
        Ok(())
    }

    fn exhausted(&self, usual_code: &str) -> Refusal {
        let code = self.exhaustion_error.unwrap_or(usual_code);
        let id = &self.subnet.id;
        let message = match code {
            "InvalidParameterValue" => "There aren't sufficient free Ipv4 addresses or prefixes".into(),
            "InsufficientCidrBlocks" => format!("The subnet {id} does not have enough free cidr blocks"),
            _ => format!("The subnet {id} does not have enough free addresses to satisfy the request"),
        };
        Refusal::new(code, message)
    }
}

/// Whether an instance of this type can carry an ENI with so many addresses and prefixes.
pub fn check_capacity(limits: &InstanceType, addresses: usize, prefixes: usize) -> Outcome {
    if prefixes > 0 && limits.hypervisor == Hypervisor::Xen {
        return Err(Refusal::invalid_value(format!("Prefixes need a Nitro instance, not {}", limits.name)));
    }
    if addresses.saturating_add(prefixes) > limits.addresses_per_interface {
        let message = format!(
            "Number of private addresses will exceed the limit of {} for {}",
            limits.addresses_per_interface, limits.name
        );
        return Err(Refusal::new("PrivateIpAddressLimitExceeded", message));
    }
    Ok(())
}

impl Cloud {
    pub fn pool<'a>(&'a self, subnet: &'a Subnet) -> Pool<'a> {
        let enis = self.enis.iter().filter(|eni| eni.subnet.id == subnet.id);
        let taken = enis.flat_map(Eni::owned).chain(self.hosts.iter().map(|host| host.address)).collect();
        Pool {
            subnet,
            taken,
            crowd: self.crowds.get(&subnet.id).map(AsRef::as_ref),
            placement: self.faults.placement,
            partial: false,
            exhaustion_error: self.faults.exhaustion_error.as_deref(),
        }
    }

    /// All or nothing, unless `assign-partial` is set. With `reassign`, a named address moves here from another ENI's secondaries.
    pub fn assign(&mut self, id: &str, wanted: &[Wanted], reassign: bool) -> Outcome<Granted> {
        let eni = self.eni_with_ip(id)?;
        if let Some(attachment) = &eni.attachment {
            let (addresses, prefixes) = Wanted::totals(wanted);
            let limits = &self.instance(&attachment.instance_id)?.limits;
            check_capacity(limits, eni.addresses.len() + addresses, eni.prefixes.len() + prefixes)?;
        }
        let mut pool = Pool { partial: self.faults.assign_partial, ..self.pool(&eni.subnet) };
        for part in wanted.iter().filter(|_| reassign) {
            if let Wanted::Addresses(Amount::Exactly(named)) = part {
                let secondaries = self.enis.iter().flat_map(|other| other.addresses.iter().skip(1));
                for moving in secondaries.filter(|address| named.contains(address)) {
                    pool.taken.remove(moving);
                }
            }
        }
        let mut granted = Granted::default();
        for part in Wanted::choosiest_first(wanted) {
            let taken = pool.take(part)?;
            granted.addresses.extend(taken.addresses);
            granted.prefixes.extend(taken.prefixes);
        }
        for other in &mut self.enis {
            let moved = other.addresses.extract_if(.., |address| granted.addresses.contains(address));
            self.propagation.release(&other.id, moved.map(unit), self.now, self.faults.released_lingers);
        }
        self.propagation.grant(granted.units(), self.now, self.faults.assign_delay);
        let eni = self.eni_mut(id)?;
        eni.addresses.extend(&granted.addresses);
        eni.prefixes.extend(&granted.prefixes);
        Ok(granted)
    }

    /// One stale entry fails the call, which then removes nothing unless `unassign-stale-removes-rest` is set.
    pub fn unassign(&mut self, id: &str, named: &Granted) -> Outcome {
        let removes_rest = self.faults.unassign_stale_removes_rest;
        let eni = self.eni_mut(id)?;
        if eni.addresses.first().is_some_and(|primary| named.addresses.contains(primary)) {
            return Err(Refusal::invalid_value(format!("The primary address of {id} cannot be unassigned")));
        }
        let (removed, stale) = named.remove_from(&mut eni.addresses, &mut eni.prefixes, removes_rest);
        self.propagation.release(id, removed.units(), self.now, self.faults.released_lingers);
        check_stale(id, stale)
    }

    pub(super) fn eni_with_ip(&self, id: &str) -> Outcome<&Eni> {
        let eni = self.eni(id)?;
        if !eni.kind.has_ip() {
            return Err(Refusal::invalid_value(format!("The efa-only interface {id} cannot have addresses")));
        }
        Ok(eni)
    }
}
