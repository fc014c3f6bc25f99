//! Merges a listing of the node's ENIs into ipam's [`Record`](crate::Record). Here, to *release* a block or an ENI is
//! to give it back to EC2.
//!
//! EC2's reads are eventually consistent: a listing can lag ("Eventual consistency in the Amazon EC2 API" in the EC2
//! Developer Guide). ipam assumes that it can even be older than the previous listing. So the reply to a call that
//! changed something always takes precedence over a listing.

use std::collections::BTreeSet;
use std::time::Duration;

use eniac_model::ec2::Request;
use eniac_model::{Attachment, Eni, Time, tag};

use crate::pending_op::PendingEniOp;
use crate::scheduler::Subject;
use crate::{AttachedEni, Ipam, Link};

/// For this long after a change, a listing that lacks the change is treated as stale.
const MAX_READ_LAG: Duration = Duration::from_secs(60);
/// For this long after a block or an ENI was released, a listing that still shows it is treated as stale.
const RELEASE_RETENTION: Duration = Duration::from_secs(600);

impl Ipam {
    pub(crate) fn merge_eni_listing(&mut self, listed: Vec<(Eni, Attachment)>, now: Time) {
        let record = &mut self.record;
        record.released_blocks.retain(|_, released| now.since(*released) < RELEASE_RETENTION);
        record.released_enis.retain(|_, released| now.since(*released) < RELEASE_RETENTION);
        // An ENI is forgotten only when EC2 and the kernel both show that it is gone.
        record.enis.retain(|id, attached| {
            listed.iter().any(|(eni, _)| eni.id == *id)
                || attached.link != Link::Absent
                || now.since(attached.changed_at) < MAX_READ_LAG
        });
        for (eni, attachment) in listed {
            if self.track_listed_eni(&eni, &attachment, now) {
                self.merge_eni(eni, attachment, now);
            }
        }
        let moved_leases = self.leases().iter().filter_map(|(address, lease)| {
            // A pod whose ENI was detached has no network, so its lease must no longer name that ENI.
            let known = || lease.eni.clone().filter(|eni| self.record.enis.contains_key(eni));
            let current_eni = self.eni_of_lease(*address, lease).or_else(known);
            if current_eni == lease.eni { None } else { Some((*address, current_eni)) }
        });
        for (address, current_eni) in moved_leases.collect::<Vec<_>>() {
            self.record.leases.active.change(address, |lease| lease.eni = current_eni);
        }
    }

    /// Adds a listed ENI to the record if it is missing. Returns false for an ENI that is being released or was
    /// released.
    fn track_listed_eni(&mut self, eni: &Eni, attachment: &Attachment, now: Time) -> bool {
        let record = &mut self.record;
        let op = record.pending_ops.iter().position(|op| op.eni() == Some(&eni.id));
        if op.is_some_and(|index| record.pending_ops[index].is_freeing_slot())
            || record.released_enis.contains_key(&eni.id)
        {
            return false;
        }
        let op = op.map(|index| record.pending_ops.remove(index));
        record.enis.entry(eni.id.clone()).or_insert_with(|| {
            let known = match op {
                Some(PendingEniOp::Attaching { eni, .. }) => eni,
                _ => Eni { blocks: BTreeSet::new(), ..eni.clone() },
            };
            AttachedEni { changed_at: now, ..AttachedEni::new(known, attachment.clone(), now) }
        });
        record.remove_blocks_from_other_enis(&eni.id);
        true
    }

    fn merge_eni(&mut self, mut eni: Eni, attachment: Attachment, now: Time) {
        let record = &mut self.record;
        let Some(mut attached) = record.enis.remove(&eni.id) else { return };
        let team = attached.eni.tags.get(tag::ENICONFIG).cloned();
        // An unassignment fails as a whole if one of its blocks is already gone. After such a failure, the listing
        // shows which blocks are gone.
        if self.scheduler.last_error(&Subject::Eni(eni.id.clone())).is_some() {
            let gone = attached.releasing.extract_if(.., |block| !eni.blocks.contains(block));
            record.released_blocks.extend(gone.map(|block| (block, now)));
        }
        // If a released block is still listed, either the listing is very stale or an assignment whose reply was lost
        // brought the block back. No pod may get the block, and unassigning it again is right in both cases.
        attached.releasing.extend(eni.blocks.difference(&attached.eni.blocks).filter(|block| {
            record.released_blocks.get(block).is_some_and(|released| now.since(*released) >= MAX_READ_LAG)
        }));
        // Ignore a listed block that the record lacks if the block may have left this ENI, perhaps for another of the
        // node's ENIs.
        eni.blocks.retain(|block| {
            attached.eni.blocks.contains(block)
                || !(attached.releasing.contains(block)
                    || record.released_blocks.contains_key(block)
                    || record.enis.values().any(|other| other.eni.blocks.contains(block)))
        });
        let attribute_call = self.scheduler.in_flight(&Subject::Attributes(eni.id.clone()));
        if matches!(attribute_call, Some(Request::SetGroups { .. })) {
            eni.groups.clear();
        }
        if !eni.blocks.is_subset(&attached.eni.blocks)
            || !eni.ipv6_prefixes.is_subset(&attached.eni.ipv6_prefixes)
        {
            attached.changed_at = now;
        }
        if now.since(attached.changed_at) < MAX_READ_LAG {
            // The listing may be stale, so keep the recorded value of everything that eniac's own calls can change.
            eni.blocks.extend(&attached.eni.blocks);
            eni.ipv6_prefixes.extend(&attached.eni.ipv6_prefixes);
            eni.ipv6_address = eni.ipv6_address.or(attached.eni.ipv6_address);
            eni.tags = std::mem::take(&mut attached.eni.tags).into_iter().chain(eni.tags).collect();
            if !attached.is_primary() {
                eni.groups = std::mem::take(&mut attached.eni.groups);
            }
            attached.attachment.delete_on_termination |= attachment.delete_on_termination;
        } else {
            attached.attachment = attachment;
        }
        // Running pods stay in their pool, even if someone changes the tag of their ENI.
        if record.leases.active.count_on(&eni.id) > 0 {
            eni.tags.remove(tag::ENICONFIG);
            eni.tags.extend(team.map(|team| (tag::ENICONFIG.into(), team)));
        }
        record.enis.insert(eni.id.clone(), AttachedEni { eni, ..attached });
    }
}
