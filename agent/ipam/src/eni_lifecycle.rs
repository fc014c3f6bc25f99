//! Creates, attaches, detaches and deletes ENIs. Every step is safe to repeat, so the work continues after a restart.

use eniac_model::ec2::{CallError, Failure, Reply, Request};
use eniac_model::{Attachment, Eni, EniKind, PoolId, Time};

use crate::card_filter::CardFilter;
use crate::pending_op::{IncomingEni, PendingEniOp};
use crate::scheduler::Subject;
use crate::{AttachedEni, Ipam, Pool, Scope};

/// How many times to retry a call about an ENI that is not found or is still in use. The retries take about a minute in
/// all.
const MAX_RETRIES: u32 = 15;

impl<'a> Pool<'a> {
    /// The pool's ENIs that are being created or attached, and that new pods will be able to use.
    pub(crate) fn incoming_enis(&self, cards: CardFilter<'_>) -> impl Iterator<Item = IncomingEni<'a>> {
        let incoming_enis = self.ipam.record.pending_ops.iter().filter_map(PendingEniOp::as_incoming);
        incoming_enis.filter(move |incoming| {
            incoming.pool == self.id && cards.contains(incoming.card) && self.is_incoming_eligible(incoming)
        })
    }
}

impl Ipam {
    fn is_incoming_eligible(&self, incoming: &IncomingEni<'_>) -> bool {
        let pool = self.pool(incoming.pool);
        pool.pod_subnets().contains(incoming.subnet)
            && incoming.groups == pool.pod_groups()
            && !self.config.reserved.contains(&incoming.card)
    }

    pub(crate) fn plan_pending_ops(&mut self, now: Time) {
        for index in 0..self.record.pending_ops.len() {
            let op = &self.record.pending_ops[index];
            if let PendingEniOp::Attaching { eni, .. } = op
                && (op.as_incoming().is_some_and(|incoming| !self.is_incoming_eligible(&incoming))
                    || (op.adds_trunk() && self.trunk().is_some()))
                && !self.scheduler.is_busy(&Subject::Eni(eni.id.clone()))
            {
                self.record.pending_ops[index] = PendingEniOp::Deleting { eni: eni.id.clone(), slot: None };
            }
            let mut next = self.record.pending_ops[index].clone();
            // Every node's cleanup of leaked ENIs deletes a detached ENI whose creation-time tag is five minutes old.
            // So the tag must hold the time of this call, and not that of an earlier, throttled attempt.
            if let PendingEniOp::Creating { new, .. } = &mut next
                && self.unused_tokens.contains(&new.token)
            {
                new.created_at = now;
            }
            if self.scheduler.try_schedule(next.next_call(), now) {
                self.record.pending_ops[index] = next;
            }
        }
    }

    pub(crate) fn on_pending_op_finished(
        &mut self,
        request: &Request,
        result: Result<Reply, CallError>,
        now: Time,
    ) {
        let is_throttled = result.as_ref().is_err_and(|error| error.failure == Failure::Throttled);
        if let Request::Create(new) = request
            && !is_throttled
        {
            self.unused_tokens.remove(&new.token);
        }
        // A listing may have completed the operation while the call was in flight.
        let Some(index) = self.record.pending_ops.iter().position(|op| op.next_call() == *request) else {
            return;
        };
        let op = self.record.pending_ops.remove(index);
        let next = match result {
            // IAM also evaluates a call's tags and resources, so the next call may be allowed. A denied creation is
            // dropped, and is planned again with the settings that are current by then. Any other operation moves to
            // the back of the queue.
            Err(error) if error.is_denied_by_iam() => {
                if !matches!(op, PendingEniOp::Creating { .. }) {
                    self.record.pending_ops.push(op);
                }
                return;
            }
            Ok(reply) => self.step_after_success(op, reply, now),
            Err(error) if error.failure.is_general() => Some(op),
            Err(error) => self.step_after_refusal(op, request, &error, now),
        };
        self.record.pending_ops.splice(index..index, next);
    }

    /// Returns the step that follows a successful call, or `None` if the operation is complete.
    fn step_after_success(&mut self, op: PendingEniOp, reply: Reply, now: Time) -> Option<PendingEniOp> {
        match (op, reply) {
            (PendingEniOp::Creating { new, slot }, Reply::Created(eni)) => {
                // A team's failure may have been a refused attachment, so its backoff lasts until one succeeds.
                if PoolId::of_tags(&new.tags) == PoolId::Default {
                    self.offerings.clear(&Scope::NewEni(new.subnet.clone()));
                }
                self.offerings.clear(&Scope::Blocks(new.subnet, new.batch.kind));
                Some(PendingEniOp::Attaching {
                    eni: Eni { description: new.description, tags: new.tags, ..*eni },
                    slot,
                })
            }
            (PendingEniOp::Attaching { eni, slot }, Reply::Attached(id)) => {
                self.offerings.clear(&Scope::Card(slot.card));
                if let PoolId::Team(team) = PoolId::of_tags(&eni.tags) {
                    self.offerings.clear(&Scope::NewTeamEni(team.into(), eni.subnet.clone()));
                }
                let attached =
                    AttachedEni::new(eni, Attachment { id, slot, delete_on_termination: false }, now);
                let eni = attached.eni.id.clone();
                self.record.enis.insert(eni.clone(), AttachedEni { changed_at: now, ..attached });
                self.record.remove_blocks_from_other_enis(&eni);
                None
            }
            (PendingEniOp::Detaching { eni, attachment }, _) => {
                Some(PendingEniOp::Deleting { eni, slot: Some(attachment.slot) })
            }
            (PendingEniOp::Deleting { eni, .. }, _) => {
                self.record.released_enis.insert(eni, now);
                None
            }
            (op, _) => Some(op),
        }
    }

    /// Whether EC2 may have refused to attach a team's ENI because of that team's ENIConfig. Blaming the card would
    /// keep every other pool off it. Without the list of subnets, the ENI may be in another zone.
    fn may_be_fault_of_team(&self, eni: &Eni, error: &CallError) -> bool {
        PoolId::of_tags(&eni.tags) != PoolId::Default
            && (error.code == CallError::UNAUTHORIZED || self.subnet(&eni.subnet).is_none())
    }

    /// Returns the step that follows a refused call, or `None` if the operation is over.
    fn step_after_refusal(
        &mut self,
        op: PendingEniOp,
        request: &Request,
        error: &CallError,
        now: Time,
    ) -> Option<PendingEniOp> {
        match (op, error.failure) {
            (PendingEniOp::Creating { new, .. }, Failure::Exhausted) => {
                self.offerings.record_exhaustion(&new.subnet, new.batch, error, now);
                None
            }
            (PendingEniOp::Creating { new, .. }, _) => {
                let pool = self.pool(PoolId::of_tags(&new.tags));
                let scope = if new.is_trunk { Scope::Trunk } else { pool.new_eni_scope(&new.subnet) };
                self.offerings.record_failure(scope, error, now);
                None
            }
            (PendingEniOp::Attaching { eni, slot }, Failure::NotFound | Failure::InUse) => {
                // If the ENI is in use, an earlier attachment succeeded and its reply was lost.
                if error.failure == Failure::InUse {
                    self.reads.request_eni_listing();
                }
                let is_out_of_retries = self.scheduler.retry_later(request, error, now) > MAX_RETRIES;
                Some(if is_out_of_retries {
                    PendingEniOp::Deleting { eni: eni.id, slot: None }
                } else {
                    PendingEniOp::Attaching { eni, slot }
                })
            }
            (PendingEniOp::Attaching { eni, slot }, failure) => {
                if failure == Failure::SlotTaken {
                    self.reads.request_eni_listing();
                }
                if eni.kind == EniKind::Trunk {
                    return Some(self.retry_trunk_attachment(eni, slot, error, now));
                }
                let pool_id = PoolId::of_tags(&eni.tags);
                if self.may_be_fault_of_team(&eni, error) {
                    self.offerings.record_failure(self.pool(pool_id).new_eni_scope(&eni.subnet), error, now);
                    return Some(PendingEniOp::Deleting { eni: eni.id, slot: None });
                }
                self.offerings.record_failure(Scope::Card(slot.card), error, now);
                let pool = self.pool(pool_id);
                // Try the same ENI on another card, preferably in the same bandwidth group.
                let slot_in_group = pool.next_slot(CardFilter::only(&self.limits.group_of(slot.card)), now);
                // An ENI that was added only for its group's bandwidth is useless in another group. So it moves to
                // another group only if the pool has too few addresses.
                let is_needed = pool.supply(CardFilter::ALL, now) < pool.watermarks().low;
                Some(
                    match slot_in_group.or_else(|| pool.next_slot(CardFilter::ALL, now).filter(|_| is_needed))
                    {
                        Some(slot) => PendingEniOp::Attaching { eni, slot },
                        None => PendingEniOp::Deleting { eni: eni.id, slot: None },
                    },
                )
            }
            // An ENI that was never attached may be too new for EC2 to find ("Eventual consistency in the Amazon EC2
            // API" in the EC2 Developer Guide). Without a retry it would leak.
            (PendingEniOp::Deleting { eni, slot: None }, Failure::NotFound)
                if !self.record.released_enis.contains_key(&eni)
                    && self.scheduler.retry_later(request, error, now) <= MAX_RETRIES =>
            {
                Some(PendingEniOp::Deleting { eni, slot: None })
            }
            // Most likely an earlier attempt detached the ENI. If not, EC2 will refuse the deletion until its retries
            // run out.
            (op @ PendingEniOp::Detaching { .. }, _)
            | (op @ PendingEniOp::Deleting { .. }, Failure::NotFound) => {
                self.step_after_success(op, Reply::Done, now)
            }
            (op @ PendingEniOp::Deleting { slot: Some(_), .. }, _) => {
                let failures = self.scheduler.retry_later(request, error, now);
                if failures <= 2 * MAX_RETRIES { Some(op) } else { None }
            }
            // The ENI turns out to be attached, to this node or to another.
            (PendingEniOp::Deleting { slot: None, .. }, _) => {
                self.reads.request_eni_listing();
                None
            }
        }
    }
}
