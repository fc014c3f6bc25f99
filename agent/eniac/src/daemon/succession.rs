//! Removing aws-node's rules, once the programs serve every pod that relied on them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use eniac_kernel::{Clearance, Error, Heritage};

use super::Daemon;
use crate::events::Concern;
use crate::events::Event;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Succession {
    Due,
    Running,
    /// Until the next review.
    Resting,
    Done,
}

impl Succession {
    pub fn wake(&mut self) {
        if *self == Self::Resting {
            *self = Self::Due;
        }
    }
}

fn both(ipv4: Option<Ipv4Addr>, ipv6: Option<Ipv6Addr>) -> impl Iterator<Item = IpAddr> {
    ipv4.map(IpAddr::V4).into_iter().chain(ipv6.map(IpAddr::V6))
}

impl Daemon {
    pub(super) fn clear_aws_node(&mut self) {
        let is_served =
            |eni: Option<_>| eni.and_then(|eni| self.links.get(eni)).is_some_and(|it| it.is_set_up);
        if self.succession != Succession::Due
            || self.concerns.unsafe_to_grant().is_some()
            || !self.kernel.branch_faults().is_empty()
            || !is_served(self.ipam.primary().map(|primary| &primary.eni.id))
            || !self.ipam.leases().values().all(|lease| is_served(lease.eni.as_ref()))
        {
            return;
        }
        let enis = self.ipam.enis().filter(|held| !held.is_primary() && self.ipam.configures(held));
        let heritage = Heritage {
            node_address: self.identity.address,
            enis: enis.flat_map(|held| both(held.eni.address, held.eni.ipv6_address)).collect(),
            pods: self.ipam.leases().iter().flat_map(|(key, lease)| both(Some(*key), lease.ipv6)).collect(),
        };
        self.succession = Succession::Running;
        let events = self.background.events.clone();
        tokio::spawn(
            async move { events.send(Event::Cleared(eniac_kernel::clear_aws_node(heritage).await)) },
        );
    }

    pub(super) fn cleared(&mut self, outcome: Result<Clearance, Error>) {
        let clearance = self.concerns.note_kernel(Concern::TakeOver, outcome);
        if let Some(Clearance { removed: removed @ 1.., .. }) = clearance {
            tracing::info!("took the node over from aws-node, and removed {removed} of its rules");
        }
        let is_done = clearance.is_some_and(|clearance| !clearance.is_holding);
        self.succession = if is_done { Succession::Done } else { Succession::Resting };
    }
}
