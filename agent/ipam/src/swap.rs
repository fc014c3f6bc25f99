//! Makes room for a prefix on a node whose ENIs are all full of single addresses.
//!
//! A busy node is in that state after prefix delegation is turned on. A single address takes as much room on an ENI
//! as a prefix does, so an address that becomes free is unassigned before the next pod can take it. This is a
//! *swap*: the pool then grows by a prefix in that address's place.
//!
//! An ENI's *room* is the number of further blocks that EC2 would assign to it.

use std::net::Ipv4Addr;

use eniac_model::ec2::BlockKind;
use eniac_model::{EniId, PoolId, Time};

use crate::card_filter::CardFilter;
use crate::{Ipam, Pool, Scope};

impl Pool<'_> {
    /// The single addresses to unassign once they are free, each with its ENI.
    pub(crate) fn swap_candidates(&self, now: Time) -> Vec<(EniId, Ipv4Addr)> {
        let may_change = self.config.provisioning && self.reads.has_initial_listings() && !self.is_frozen();
        if !self.uses_prefixes() || !may_change || self.is_making_room() || self.has_room(now) {
            return Vec::new();
        }
        let with_prefixes = self.serving_enis().into_iter().filter(|attached| {
            let prefixes = Scope::Blocks(attached.eni.subnet.clone(), BlockKind::Prefix);
            self.offerings.last_error(&prefixes).is_none()
                && self.offerings.active_failure(&Scope::Eni(attached.eni.id.clone()), now).is_none()
        });
        let singles = with_prefixes.flat_map(|attached| {
            let singles = attached.eni.blocks.iter().filter(|block| block.prefix_len() == 32);
            singles.map(|block| (attached.eni.id.clone(), block.addr()))
        });
        singles.collect()
    }

    fn has_room(&self, now: Time) -> bool {
        // Blocks that are being assigned count as used room, but will soon be free addresses.
        self.own_enis().any(|attached| attached.has_unconfirmed_assignment)
            || !self.enis_with_room(CardFilter::ALL, now).is_empty()
            || self.next_slot(CardFilter::ALL, now).is_some()
    }

    /// Whether an eligible ENI is unassigning blocks, and will then have room for new blocks.
    pub(crate) fn is_making_room(&self) -> bool {
        self.eligible_enis().iter().any(|attached| !attached.releasing.is_empty())
    }

    /// How many extra addresses a swap will bring once its single address has cooled.
    pub(crate) fn expected_from_swap(&self, now: Time) -> usize {
        let is_cooling = |(_, address): &(EniId, Ipv4Addr)| self.record.leases.cooling.contains_key(address);
        let is_coming = self.swap_candidates(now).iter().any(is_cooling);
        if is_coming { BlockKind::Prefix.addresses() - 1 } else { 0 }
    }
}

impl Ipam {
    pub(crate) fn swap_single_for_prefix(&mut self, id: PoolId<'_>, now: Time) {
        let mut candidates = self.pool(id).swap_candidates(now).into_iter();
        let Some((eni, address)) = candidates.find(|(_, address)| self.record.leases.is_free(*address))
        else {
            return;
        };
        if let Some(attached) = self.record.enis.get_mut(&eni) {
            attached.eni.blocks.remove(&address.into());
            attached.releasing.insert(address.into());
        }
    }
}
