//! Addresses that others in the account hold, which exhaust or fragment a subnet.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::Cloud;
use super::addresses::{all, blocks};
use crate::scenario::Subnet;

/// The foreign addresses of one subnet.
#[derive(Clone, Default)]
pub(super) struct Crowd {
    filling: BTreeSet<Ipv4Addr>,
    /// One in each /28. Kept apart, so that freeing addresses does not also mend the fragmentation.
    strays: BTreeSet<Ipv4Addr>,
}

impl Crowd {
    pub fn holds(&self, address: Ipv4Addr) -> bool {
        self.filling.contains(&address) || self.strays.contains(&address)
    }

    pub fn len(&self) -> usize {
        self.filling.len() + self.strays.len()
    }
}

impl Cloud {
    /// Others take the highest addresses, or give back their lowest, until `wanted` are free.
    pub fn set_free(&mut self, id: &str, wanted: usize) -> Result<()> {
        let pool = self.pool(self.named_subnet(id)?);
        let free: Vec<_> = pool.free().collect();
        let most = free.len() + self.crowds.get(id).map_or(0, |crowd| crowd.len());
        ensure!(
            wanted <= most,
            "{id} cannot have {wanted} free addresses: its size, interfaces and hosts leave {most}; ask for at most that"
        );
        let crowd = self.crowd_mut(id);
        crowd.filling.extend(free.iter().skip(wanted));
        for _ in free.len()..wanted {
            crowd.filling.pop_first().or_else(|| crowd.strays.pop_first());
        }
        Ok(())
    }

    /// Leaves a foreign address in every /28 that has room for one.
    pub fn fragment(&mut self, id: &str) -> Result<()> {
        let subnet = self.named_subnet(id)?.clone();
        let free: BTreeSet<_> = self.pool(&subnet).free().collect();
        let crowd = self.crowd_mut(id);
        for block in blocks(subnet.cidr) {
            let stray = all(block).rfind(|address| crowd.strays.contains(address));
            let stray = stray.or_else(|| all(block).rfind(|address| crowd.filling.contains(address)));
            if let Some(stray) = stray.or_else(|| all(block).rfind(|address| free.contains(address))) {
                crowd.filling.remove(&stray);
                crowd.strays.insert(stray);
            }
        }
        Ok(())
    }

    fn crowd_mut(&mut self, id: &str) -> &mut Crowd {
        Arc::make_mut(self.crowds.entry(id.into()).or_default())
    }

    fn named_subnet(&self, id: &str) -> Result<&Subnet> {
        self.subnet(id).ok().with_context(|| {
            let known: Vec<_> = self.subnets.iter().map(|subnet| subnet.id.as_str()).collect();
            format!("there is no subnet {id}; use one of {}", known.join(", "))
        })
    }
}
