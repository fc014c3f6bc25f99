//! Releases the addresses and ENIs that no pod needs, which here means giving them back to EC2.
//!
//! The *surplus* is the free addresses beyond the pool's target. An ENI is *outdated* if new pods may no longer use it,
//! because the settings have changed or its link has been down for too long.

use std::collections::BTreeSet;
use std::time::Duration;

use eniac_model::ec2::{CallError, Failure, Reply, Request};
use eniac_model::{EniId, Network, PoolId, Time, addresses_of};
use ipnet::Ipv4Net;

use crate::pending_op::PendingEniOp;
use crate::scheduler::Subject;
use crate::{AttachedEni, EniExclusion, Ipam, Link};

/// How long a surplus must last before it is released, so that a short pause between bursts does not shrink the pool.
const SHRINK_DELAY: Duration = Duration::from_secs(30);
/// How long an ENI's link may be missing or down before the ENI is deleted to free its slot.
const LINK_DOWN_TIMEOUT: Duration = Duration::from_secs(300);

impl Ipam {
    pub(crate) fn plan_shrinking(&mut self, now: Time) {
        if !self.is_frozen() && !self.reads.is_subnet_listing_unanswered() {
            self.for_each_pool(|ipam, id| {
                // Without a subnet for pods every ENI looks outdated, although only the ENIConfig may be wrong. The
                // ENIs in discovered subnets also look outdated until the subnets have been listed.
                let pool = ipam.pool(id);
                if !pool.pod_subnets().is_empty() || (!pool.is_default() && pool.pod_count() == 0) {
                    ipam.drain_outdated(id, now);
                    ipam.trim_surplus(id, now);
                }
            });
        }
        let releasing =
            self.enis().filter(|attached| !attached.releasing.is_empty() && self.manages(attached));
        for attached in releasing.cloned().collect::<Vec<_>>() {
            // After a refusal, unassign one block at a time, because one block that the ENI no longer has fails the
            // whole call.
            let was_refused = self.scheduler.last_error(&Subject::Eni(attached.eni.id.clone())).is_some();
            let blocks =
                attached.releasing.iter().copied().take(if was_refused { 1 } else { usize::MAX }).collect();
            self.scheduler.try_schedule(Request::Unassign { eni: attached.eni.id.clone(), blocks }, now);
        }
    }

    /// Empties the ENIs that new pods may no longer use, as their pods are deleted.
    fn drain_outdated(&mut self, id: PoolId<'_>, now: Time) {
        let outdated = self.pool(id).own_enis().filter(|attached| self.is_outdated(attached, now));
        for id in outdated.map(|attached| attached.eni.id.clone()).collect::<Vec<_>>() {
            self.release_from_eni(&id, usize::MAX, false, now);
        }
    }

    pub(crate) fn is_outdated(&self, attached: &AttachedEni, now: Time) -> bool {
        match self.exclusion(attached) {
            Some(EniExclusion::NoIp | EniExclusion::Unmanaged) => false,
            // The ENI's security groups are about to be updated.
            Some(EniExclusion::OtherGroups)
                if matches!(self.pool(attached.pool()).network(), Network::Node { .. }) =>
            {
                false
            }
            Some(_) => attached.served || self.created(&attached.eni),
            None => {
                attached.link != Link::Ready
                    && now.since(attached.link_since) > LINK_DOWN_TIMEOUT
                    && self.can_delete_now(attached)
            }
        }
    }

    fn trim_surplus(&mut self, id: PoolId<'_>, now: Time) {
        let pool = self.pool(id);
        let watermarks = pool.watermarks();
        let free: usize = pool.serving_enis().into_iter().map(|attached| self.free_on(attached)).sum();
        let mut surplus = if free > watermarks.high { free - watermarks.target } else { 0 };
        // Only a surplus that can be released counts, such as a whole prefix or ENI. A smaller surplus would start
        // `SHRINK_DELAY` too early.
        let has_spare = |attached: &AttachedEni| {
            let surplus = pool.releasable_surplus(attached, surplus);
            (self.can_delete_now(attached) && self.free_on(attached) <= surplus)
                || (!watermarks.keeps_enis_full && !self.spare_blocks(attached, surplus).is_empty())
        };
        // With no surplus, only an ENI without addresses for pods can be released. Such an ENI was a lane.
        let may_release = |attached: &&AttachedEni| surplus > 0 || attached.eni.blocks.is_empty();
        if !pool.serving_enis().into_iter().filter(may_release).any(has_spare) {
            self.pool_mut(id).surplus_since = None;
            return;
        }
        if now.since(*self.pool_mut(id).surplus_since.get_or_insert(now)) < SHRINK_DELAY {
            return;
        }
        // Release whole ENIs first, then work backwards from the last slot.
        let mut enis: Vec<_> = self.pool(id).serving_enis().into_iter().rev().collect();
        enis.sort_by_key(|attached| !self.can_delete_now(attached));
        for eni in enis.into_iter().map(|attached| attached.eni.id.clone()).collect::<Vec<_>>() {
            let max_addresses = self
                .record
                .enis
                .get(&eni)
                .map_or(0, |attached| self.pool(id).releasable_surplus(attached, surplus));
            surplus -= self.release_from_eni(&eni, max_addresses, watermarks.keeps_enis_full, now);
        }
    }

    /// Whether the ENI can be deleted once its addresses have cooled.
    pub(crate) fn is_unused(&self, attached: &AttachedEni) -> bool {
        self.created(&attached.eni)
            && !attached.is_primary()
            && self.pods_on(&attached.eni.id) == 0
            && !self.may_carry_striped_flows(attached)
    }

    pub(crate) fn can_delete_now(&self, attached: &AttachedEni) -> bool {
        self.is_unused(attached)
            && attached.eni.pod_addresses().all(|address| self.record.leases.is_free(address))
    }

    /// Takes up to `max_addresses` free addresses of an ENI out of the pool, and detaches the ENI if that empties it.
    /// Returns the number of addresses taken.
    pub(crate) fn release_from_eni(
        &mut self,
        id: &EniId,
        max_addresses: usize,
        whole_eni_only: bool,
        now: Time,
    ) -> usize {
        let Some(attached) = self.record.enis.get(id) else { return 0 };
        if self.scheduler.is_busy(&Subject::Eni(id.clone())) {
            return 0;
        }
        let free = self.free_on(attached);
        if free <= max_addresses && self.can_delete_now(attached) {
            self.record
                .pending_ops
                .push(PendingEniOp::Detaching { eni: id.clone(), attachment: attached.attachment.clone() });
            self.record.enis.remove(id);
            self.record.released_enis.insert(id.clone(), now);
            return free;
        }
        if whole_eni_only {
            return 0;
        }
        let spare = self.spare_blocks(attached, max_addresses);
        let Some(attached) = self.record.enis.get_mut(id) else { return 0 };
        attached.eni.blocks.retain(|block| !spare.contains(block));
        attached.releasing.extend(&spare);
        spare.into_iter().flat_map(addresses_of).count()
    }

    /// Returns blocks that are entirely free, with at most `max_addresses` addresses in total.
    fn spare_blocks(&self, attached: &AttachedEni, mut max_addresses: usize) -> BTreeSet<Ipv4Net> {
        let mut spare = BTreeSet::new();
        for block in attached.eni.blocks.iter().copied().rev() {
            let size = addresses_of(block).count();
            if size <= max_addresses && addresses_of(block).all(|address| self.record.leases.is_free(address))
            {
                spare.insert(block);
                max_addresses -= size;
            }
        }
        spare
    }

    pub(crate) fn on_unassign_finished(
        &mut self,
        request: &Request,
        eni: &EniId,
        blocks: &BTreeSet<Ipv4Net>,
        result: Result<Reply, CallError>,
        now: Time,
    ) {
        if let Err(error) = &result {
            if error.failure.is_general() {
                return;
            }
            if error.failure != Failure::Refused || blocks.len() > 1 {
                self.scheduler.retry_later(request, error, now);
                self.reads.request_eni_listing();
                return;
            }
            // If EC2 refuses to unassign a single block, the ENI no longer has that block. Should the ENI still have
            // it, a later listing restores it. A backoff would keep the ENI from growing while its other blocks wait.
            self.scheduler.record_error_without_backoff(request, error, now);
        }
        if let Some(attached) = self.record.enis.get_mut(eni) {
            attached.releasing.retain(|block| !blocks.contains(block));
        }
        self.record.released_blocks.extend(blocks.iter().map(|block| (*block, now)));
    }
}
