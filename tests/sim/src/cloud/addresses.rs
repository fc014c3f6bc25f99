//! Handing out and taking back a subnet's addresses and /28 prefixes.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use ipnet::{Ipv4AddrRange, Ipv4Net};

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
    fn len(&self) -> usize {
        match self {
            Self::Count(count) => *count,
            Self::Exactly(items) => items.len(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Wanted {
    Addresses(Amount<Ipv4Addr>),
    Prefixes(Amount<Ipv4Net>),
}

#[derive(Debug, Default)]
pub struct Granted {
    pub addresses: Vec<Ipv4Addr>,
    pub prefixes: Vec<Ipv4Net>,
}

impl Granted {
    /// Every address, those of the prefixes too.
    fn each(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.addresses.iter().copied().chain(self.prefixes.iter().flat_map(|prefix| all(*prefix)))
    }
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
            let message = format!("Address {address} is reserved or outside the subnet's address range");
            return Err(Refusal::invalid_value(message));
        }
        if self.is_foreign(address) || !self.taken.insert(address) {
            return Err(Refusal::new("InvalidIPAddress.InUse", format!("Address {address} is in use")));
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
        let eni = self.eni(id)?;
        if !eni.kind.has_ip() {
            return Err(Refusal::invalid_value(format!("The efa-only interface {id} cannot have addresses")));
        }
        if let Some(attachment) = &eni.attachment {
            let (mut addresses, mut prefixes) = (eni.addresses.len(), eni.prefixes.len());
            for part in wanted {
                match part {
                    Wanted::Addresses(amount) => addresses += amount.len(),
                    Wanted::Prefixes(amount) => prefixes += amount.len(),
                }
            }
            check_capacity(&self.instance(&attachment.instance_id)?.limits, addresses, prefixes)?;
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
        // The choosiest part goes first, so that no other takes what it needs.
        let mut parts: Vec<_> = wanted.iter().collect();
        parts.sort_by_key(|part| match part {
            Wanted::Addresses(Amount::Exactly(_)) | Wanted::Prefixes(Amount::Exactly(_)) => 0,
            Wanted::Prefixes(Amount::Count(_)) => 1,
            Wanted::Addresses(Amount::Count(_)) => 2,
        });
        let mut granted = Granted::default();
        for part in parts {
            let taken = pool.take(part)?;
            granted.addresses.extend(taken.addresses);
            granted.prefixes.extend(taken.prefixes);
        }
        for other in &mut self.enis {
            let moved = other.addresses.extract_if(.., |address| granted.addresses.contains(address));
            self.propagation.release(&other.id, moved, self.now, self.faults.released_lingers);
        }
        self.propagation.grant(granted.each(), self.now, self.faults.assign_delay);
        let eni = self.eni_mut(id)?;
        eni.addresses.extend(&granted.addresses);
        eni.prefixes.extend(&granted.prefixes);
        Ok(granted)
    }

    /// One stale entry fails the call, which then removes nothing unless `unassign-stale-removes-rest` is set.
    pub fn unassign(&mut self, id: &str, addresses: &[Ipv4Addr], prefixes: &[Ipv4Net]) -> Outcome {
        let removes_rest = self.faults.unassign_stale_removes_rest;
        let eni = self.eni_mut(id)?;
        if eni.addresses.first().is_some_and(|primary| addresses.contains(primary)) {
            return Err(Refusal::invalid_value(format!("The primary address of {id} cannot be unassigned")));
        }
        let stale = !addresses.iter().all(|a| eni.addresses.contains(a))
            || !prefixes.iter().all(|p| eni.prefixes.contains(p));
        if !stale || removes_rest {
            let removed = Granted {
                addresses: eni.addresses.extract_if(.., |address| addresses.contains(address)).collect(),
                prefixes: eni.prefixes.extract_if(.., |prefix| prefixes.contains(prefix)).collect(),
            };
            self.propagation.release(id, removed.each(), self.now, self.faults.released_lingers);
        }
        if stale {
            let message = format!("Some of the specified addresses are not assigned to interface {id}");
            return Err(Refusal::invalid_value(message));
        }
        Ok(())
    }
}
