//! Giving back addresses and ENIs that no pod needs.

use std::collections::BTreeSet;
use std::time::Duration;

use ipnet::Ipv4Net;

use crate::eni::addresses_of;
use crate::pacing::Subject;
use crate::transit::Transit;
use crate::{CallError, EniId, Failure, Held, Ipam, Link, Network, Reply, Request, Time, Unfit};

/// A surplus must last this long, so that a lull does not undo what the next burst needs.
const PATIENCE: Duration = Duration::from_secs(30);
/// An ENI whose link has been missing or down this long is not worth its slot.
const DEAD_LINK: Duration = Duration::from_secs(300);

impl Ipam {
    pub(crate) fn plan_shrinking(&mut self, now: Time) {
        // Without a subnet for pods every ENI looks unfit, though only the ENIConfig may be at fault.
        if !self.placement.subnets.is_empty() {
            self.drain_outdated(now);
            self.trim_surplus(now);
        }
        for held in self.record.enis.values().filter(|held| !held.releasing.is_empty()) {
            // After a refusal, one at a time: a single stale entry fails a whole list.
            let was_refused = self.pacing.last_error(&Subject::Eni(held.eni.id.clone())).is_some();
            let blocks =
                held.releasing.iter().copied().take(if was_refused { 1 } else { usize::MAX }).collect();
            self.pacing.call(Request::Unassign { eni: held.eni.id.clone(), blocks }, now);
        }
    }

    /// Empties the ENIs that served an earlier placement, as their pods leave.
    fn drain_outdated(&mut self, now: Time) {
        let outdated = self.record.enis.values().filter(|held| match self.unfit(held) {
            Some(Unfit::NoIp | Unfit::Unmanaged) => false,
            // Its groups are about to be brought into line.
            Some(Unfit::OtherGroups) if matches!(self.policy.network, Network::Node { .. }) => false,
            Some(_) => held.served || self.created(&held.eni),
            None => {
                held.link != Link::Ready && now.since(held.link_since) > DEAD_LINK && self.can_retire(held)
            }
        });
        for id in outdated.map(|held| held.eni.id.clone()).collect::<Vec<_>>() {
            self.give_back(&id, usize::MAX, false, now);
        }
    }

    fn trim_surplus(&mut self, now: Time) {
        let goal = self.goal();
        let free = self.counts().free;
        if free <= goal.high {
            self.surplus_since = None;
            return;
        }
        if now.since(*self.surplus_since.get_or_insert(now)) < PATIENCE {
            return;
        }
        // Whole ENIs first, then from the last slot back.
        let mut enis: Vec<_> = self.serving().into_iter().rev().collect();
        enis.sort_by_key(|held| !self.can_retire(held));
        let mut surplus = free - goal.want;
        for id in enis.into_iter().map(|held| held.eni.id.clone()).collect::<Vec<_>>() {
            surplus -= self.give_back(&id, surplus, goal.keeps_enis_full, now);
        }
    }

    fn can_retire(&self, held: &Held) -> bool {
        self.created(&held.eni)
            && !held.is_primary()
            && self.record.leases.on(&held.eni.id) == 0
            && self.free_on(held) == held.eni.pod_addresses().count()
    }

    /// Takes at most `most` free addresses of an ENI out of the pool, and the ENI too if that empties it.
    fn give_back(&mut self, id: &EniId, most: usize, whole_or_nothing: bool, now: Time) -> usize {
        let Some(held) = self.record.enis.get(id) else { return 0 };
        if self.pacing.is_busy(&Subject::Eni(id.clone())) {
            return 0;
        }
        let free = self.free_on(held);
        if free <= most && self.can_retire(held) {
            self.record
                .transits
                .push(Transit::Detaching { eni: id.clone(), attachment: held.attachment.clone() });
            self.record.enis.remove(id);
            self.record.released_enis.insert(id.clone(), now);
            return free;
        }
        let Some(held) = self.record.enis.get_mut(id).filter(|_| !whole_or_nothing) else { return 0 };
        let mut taken = 0;
        for block in held.eni.blocks.clone().into_iter().rev() {
            let size = addresses_of(block).count();
            if taken + size <= most && addresses_of(block).all(|address| self.record.leases.is_free(address))
            {
                held.eni.blocks.remove(&block);
                held.releasing.insert(block);
                taken += size;
            }
        }
        taken
    }

    pub(crate) fn unassign_ended(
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
            self.pacing.retry_later(request, error, now);
            // A lone block that EC2 refuses to take back is no longer ours. If it is, a later read restores it.
            if error.failure != Failure::Refused || blocks.len() > 1 {
                self.reads.want_survey();
                return;
            }
        }
        if let Some(held) = self.record.enis.get_mut(eni) {
            held.releasing.retain(|block| !blocks.contains(block));
        }
        self.record.released_blocks.extend(blocks.iter().map(|block| (*block, now)));
    }
}
