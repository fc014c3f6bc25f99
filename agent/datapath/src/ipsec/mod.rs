//! Keeping a copy of the node's outbound IPsec policies in the maps, where the programs check translated packets.
//!
//! A *protecting* IPsec policy forbids sending a packet unencrypted. A *bypass* policy allows it.

pub(crate) mod notices;
pub mod xfrm;

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use eniac_common::{Address, IpsecControl, IpsecPolicy, MAX_IPSEC_POLICIES, XfrmVersion};
use eniac_linux::raw_netlink::RawNetlink;
use eniac_linux::{Context, Error, in_flight, threads};
use nix::libc;

use crate::kernel_layout::KERNEL_LAYOUT;
use crate::pins::Pins;
use crate::typed_map::TypedMap;

const RETRY_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, Default)]
pub struct IpsecReport {
    /// The selectors of the policies by which the programs drop translated packets, as `ip xfrm policy` shows them.
    pub selectors: Vec<String>,
    /// Why the maps' copy of the IPsec policies may be out of date.
    pub failure: Option<String>,
    /// Whether the programs rely on the maps' copy alone, since they cannot read the kernel's own list.
    pub needs_agent: bool,
}

pub(crate) struct IpsecPolicies(Arc<Mutex<Copier>>);

struct Copier {
    control: TypedMap<u32, IpsecControl>,
    policies: TypedMap<u32, IpsecPolicy>,
    /// The addresses to which pods' flows may be translated. The maps are left as they are until the addresses are
    /// known.
    addresses: BTreeSet<Address>,
    written: Option<Vec<IpsecPolicy>>,
    on_change: Box<dyn Fn() -> Result<(), Error> + Send>,
    failure: Option<String>,
}

impl IpsecPolicies {
    /// `on_change` is called once the programs use a changed list of IPsec policies.
    pub fn start(
        pins: &Pins,
        on_change: impl Fn() -> Result<(), Error> + Send + 'static,
    ) -> Result<Self, Error> {
        let copier = Arc::new(Mutex::new(Copier {
            control: TypedMap::open(pins, "ipsec_control")?,
            policies: TypedMap::open(pins, "ipsec_policies")?,
            addresses: BTreeSet::new(),
            written: None,
            on_change: Box::new(on_change),
            failure: None,
        }));
        if let Some(notifications) = xfrm::subscribe().context("watch IPsec policies")? {
            let copier = Arc::clone(&copier);
            threads::spawn("ipsec-watcher", move || watch(&notifications, &copier))?;
        }
        Ok(Self(copier))
    }

    /// Sets the addresses to which flows may be translated. Their IPsec policies are in force when this returns.
    pub fn cover(&self, addresses: BTreeSet<Address>) -> Result<(), Error> {
        let mut copier = lock(&self.0);
        if copier.addresses == addresses && copier.failure.is_none() {
            return Ok(());
        }
        copier.addresses = addresses;
        copier.refresh()
    }

    pub fn report(&self) -> IpsecReport {
        let copier = lock(&self.0);
        let protecting = copier.written.iter().flatten().filter(|policy| !policy.is_bypass);
        IpsecReport {
            selectors: protecting.map(xfrm::describe).collect(),
            failure: copier.failure.clone(),
            needs_agent: KERNEL_LAYOUT.xfrm.is_known == 0,
        }
    }
}

fn lock(copier: &Mutex<Copier>) -> MutexGuard<'_, Copier> {
    copier.lock().unwrap_or_else(PoisonError::into_inner)
}

fn watch(notifications: &RawNetlink, copier: &Mutex<Copier>) {
    // A cached flow bypasses a new IPsec policy until this thread handles its notification.
    threads::raise_priority();
    loop {
        // Lost notifications are harmless, since the whole list is read again.
        let received = notifications.receive(|_, _| {}).and_then(|()| notifications.discard_waiting());
        if received.is_err_and(|error| error.raw_os_error() != Some(libc::ENOBUFS)) {
            std::thread::sleep(RETRY_DELAY);
        }
        while lock(copier).refresh().is_err() {
            std::thread::sleep(RETRY_DELAY);
        }
    }
}

impl Copier {
    fn refresh(&mut self) -> Result<(), Error> {
        if self.addresses.is_empty() {
            return Ok(());
        }
        let outcome =
            xfrm::outbound_policies().context("read the IPsec policies").and_then(|(all, version)| {
                let policies = select(all, &self.addresses);
                if self.written.as_ref() != Some(&policies) {
                    self.write(&policies).context("write the map ipsec_policies")?;
                    (self.on_change)()?;
                    self.remove_unused().context("remove from the map ipsec_policies")?;
                    self.written = Some(policies);
                }
                self.mark_current(version).context("write the map ipsec_control")
            });
        self.failure = outcome.as_ref().err().map(Error::to_string);
        outcome
    }

    /// Records the version of the kernel's list from which the maps' IPsec policies were copied.
    fn mark_current(&self, copied: XfrmVersion) -> io::Result<()> {
        self.control.replace(&0, &IpsecControl { copied, ..self.control.get(&0)?.unwrap_or_default() })
    }

    /// Writes the policies to the unused half of the map, and then switches the programs to that half.
    fn write(&self, policies: &[IpsecPolicy]) -> io::Result<()> {
        let in_force = self.control.get(&0)?.unwrap_or_default();
        let first = if in_force.first == 0 { MAX_IPSEC_POLICIES as u16 } else { 0 };
        for (index, policy) in (u32::from(first)..).zip(policies) {
            self.policies.insert(&index, policy)?;
        }
        self.control.replace(&0, &IpsecControl { first, count: policies.len() as u16, ..in_force })?;
        // Packets may still be reading the other half.
        if in_force.count != 0 {
            in_flight::await_packets();
        }
        Ok(())
    }

    /// Removes the IPsec policies that are not in force.
    fn remove_unused(&self) -> io::Result<()> {
        let IpsecControl { first, count, .. } = self.control.get(&0)?.unwrap_or_default();
        let in_force = u32::from(first)..u32::from(first + count);
        self.policies.remove_where(|index, _| !in_force.contains(index))
    }
}

/// Keeps the policies that could match a packet from one of `addresses`.
fn select(mut policies: Vec<IpsecPolicy>, addresses: &BTreeSet<Address>) -> Vec<IpsecPolicy> {
    let is_ipv6 = |address: &Address| std::net::IpAddr::from(*address).is_ipv6();
    policies.retain(|policy| {
        addresses.iter().any(|address| policy.is_ipv6 == is_ipv6(address) && policy.covers_source(address))
    });
    // A bypass policy matters only if a protecting policy follows it.
    policies.truncate(policies.iter().rposition(|policy| !policy.is_bypass).map_or(0, |last| last + 1));
    // The list does not fit, so fail closed: end it with a policy for each address family that protects every packet.
    if policies.len() > MAX_IPSEC_POLICIES {
        policies.truncate(MAX_IPSEC_POLICIES - 2);
        policies.extend([false, true].map(xfrm::protect_all));
    }
    policies
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_policies_for_the_nodes_addresses_are_kept_and_too_many_fail_closed() {
        let [node, other] = [[10, 0, 128, 4], [10, 0, 16, 5]].map(Address::v4);
        let from =
            |source| IpsecPolicy { source, source_mask: Address::v6([0xff; 16]), ..xfrm::protect_all(false) };
        let bypass = IpsecPolicy { is_bypass: true, ..from(node) };
        let select = |policies| select(policies, &[node].into());
        assert_eq!(
            select(vec![from(other), bypass, xfrm::protect_all(true), from(node), bypass]),
            [bypass, from(node)]
        );
        let kept = select(vec![from(node); MAX_IPSEC_POLICIES + 1]);
        assert_eq!(kept.len(), MAX_IPSEC_POLICIES);
        assert!(kept.contains(&xfrm::protect_all(false)));
    }
}
