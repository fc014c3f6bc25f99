//! Where the VPC's forwarding trails what the API says about an address. A /80 counts as one address here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use ipnet::IpNet;

use super::Eni;

#[derive(Clone, Default)]
pub struct Propagation {
    /// Assigned, and carrying no traffic until then.
    arriving: BTreeMap<IpNet, Instant>,
    /// Released, and still with the ENI of this ID until then.
    lingering: BTreeMap<IpNet, (String, Instant)>,
}

impl Propagation {
    pub(super) fn grant(
        &mut self,
        addresses: impl IntoIterator<Item = IpNet>,
        now: Instant,
        delay: Duration,
    ) {
        self.arriving.extend(addresses.into_iter().map(|address| (address, now + delay)));
        self.advance(now);
    }

    pub(super) fn release(
        &mut self,
        eni: &str,
        addresses: impl IntoIterator<Item = IpNet>,
        now: Instant,
        linger: Duration,
    ) {
        for address in addresses {
            // One that never arrived has nowhere to linger.
            if self.arriving.remove(&address).is_none() && !linger.is_zero() {
                self.lingering.insert(address, (eni.into(), now + linger));
            }
        }
    }

    /// True if any address arrived or left.
    pub(super) fn advance(&mut self, now: Instant) -> bool {
        let before = self.arriving.len() + self.lingering.len();
        for (arrived, _) in self.arriving.extract_if(.., |_, at| *at <= now) {
            self.lingering.retain(|old, _| !old.contains(&arrived) && !arrived.contains(old));
        }
        self.lingering.retain(|_, (_, until)| *until > now);
        self.arriving.len() + self.lingering.len() < before
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.arriving.values().chain(self.lingering.values().map(|(_, until)| until)).min().copied()
    }

    /// The addresses that the VPC delivers to this ENI, and accepts from it. No two ENIs share one.
    pub fn carried_by(&self, eni: &Eni) -> BTreeSet<IpNet> {
        let lingering = self.lingering.iter().filter(|(_, (id, _))| *id == eni.id);
        let arrived = eni.units().filter(|address| !self.arriving.contains_key(address));
        arrived.chain(lingering.map(|(address, _)| *address)).collect()
    }
}
