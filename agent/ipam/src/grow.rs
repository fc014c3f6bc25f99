//! Grows the pool: first on the ENIs that are attached, then with new ENIs.
//!
//! An ENI's *room* is the number of further blocks that EC2 would assign to it. A *batch* is the blocks that one call
//! requests. The *watermarks* are the thresholds for the number of free addresses, defined in `watermarks.rs`.

use eniac_model::ec2::{Batch, BlockKind, CallError, Failure, NewEni, Reply, Request};
use eniac_model::{EniId, PoolId, Slot, SubnetId, Time};

use crate::card_filter::CardFilter;
use crate::pending_op::{IncomingEni, PendingEniOp};
use crate::scheduler::Subject;
use crate::watermarks::Watermarks;
use crate::{AttachedEni, Demand, Ipam, Pool, Scope};

impl Ipam {
    /// Returns false if the pool is below its low watermark and no offering can supply the missing addresses.
    pub(crate) fn plan_growth(&mut self, id: PoolId<'_>, now: Time) -> bool {
        // Grow for the pods that need specific cards first, because their addresses also count towards the pool's
        // total.
        let Demand { placed, warm_cards, .. } = self.pool(id).demand().clone();
        for (cards, waiting) in placed {
            self.grow(id, Watermarks::between(waiting, waiting), CardFilter::only(&cards), now);
        }
        if let Some(cards) = warm_cards {
            self.grow(id, self.pool(id).watermarks(), CardFilter::only(&cards), now);
        }
        self.plan_spreading(id, now);
        self.plan_lanes(id, now);
        self.grow(id, self.pool(id).watermarks(), CardFilter::ALL, now)
    }

    /// Plans the calls that raise the supply on `cards` to the target, if it is below the low watermark. Returns false
    /// if no subnet or slot can provide enough addresses.
    pub(crate) fn grow(
        &mut self,
        id: PoolId<'_>,
        watermarks: Watermarks,
        cards: CardFilter<'_>,
        now: Time,
    ) -> bool {
        let supply = self.pool(id).supply(cards, now);
        if supply >= watermarks.low {
            return true;
        }
        if !self.config.families.has_ipv4() {
            return self.add_ipv6_eni(id, cards, now);
        }
        // `missing` more addresses would reach the target. `useful` is the most that pods could still use.
        let mut missing = watermarks.target - supply;
        let mut useful = watermarks.max_useful - supply;
        // Returns the batch to request for an ENI with room for `room` blocks. All of that room counts against
        // `missing`, even if the batch is smaller, because using the rest is still quicker than adding an ENI.
        let mut take_batch =
            |missing: &mut usize, kind: BlockKind, room: usize, max_blocks_per_call: usize| {
                let addresses = if watermarks.fills_enis { useful.max(*missing) } else { *missing };
                let batch = Batch {
                    kind,
                    count: addresses.div_ceil(kind.addresses()).min(room).min(max_blocks_per_call),
                };
                *missing = missing.saturating_sub(room * kind.addresses());
                useful = useful.saturating_sub(room * kind.addresses());
                batch
            };

        for (eni, subnet, room) in self.pool(id).enis_with_room(cards, now) {
            let Some(kind) = self.block_kind(&subnet, now).filter(|_| missing > 0) else { continue };
            let batch = take_batch(&mut missing, kind, room, self.offerings.max_batch(&subnet, kind, now));
            if let Some(attached) = eni.and_then(|eni| self.record.enis.get_mut(&eni))
                && !attached.has_unconfirmed_assignment
            {
                attached.has_unconfirmed_assignment =
                    self.scheduler.try_schedule(Request::Assign { eni: attached.eni.id.clone(), batch }, now);
            }
        }

        // A new ENI costs three calls (create, attach, and set DeleteOnTermination), so add one only if the pool would
        // stay below the watermark without it.
        while missing > watermarks.target - watermarks.low_for_new_eni {
            let room = self.limits.blocks_per_eni();
            if room == 0 {
                return false;
            }
            let Some((subnet, kind)) = self.pool(id).subnet_for_new_eni(now) else { return false };
            let Some(slot) = self.pool(id).next_slot(cards, now) else { return false };
            let batch = take_batch(&mut missing, kind, room, self.offerings.max_batch(&subnet, kind, now));
            self.add_eni(id, subnet, batch, slot, now);
        }
        true
    }

    /// Adds an ENI for IPv6-only pods. One ENI can serve all of a node's pods, so the same cards never need a second.
    fn add_ipv6_eni(&mut self, id: PoolId<'_>, cards: CardFilter<'_>, now: Time) -> bool {
        let is_needed = self.free_keys() > 0 && self.pool(id).supply(cards, now) == 0;
        if !is_needed {
            return false;
        }
        let Some((subnet, kind)) = self.pool(id).subnet_for_new_eni(now) else { return false };
        let Some(slot) = self.pool(id).next_slot(cards, now) else { return false };
        self.add_eni(id, subnet, Batch { kind, count: 0 }, slot, now);
        true
    }

    fn batch_in_flight(&self, attached: &AttachedEni) -> Option<Batch> {
        match self.scheduler.in_flight(&Subject::Eni(attached.eni.id.clone())) {
            Some(Request::Assign { batch, .. }) => Some(*batch),
            _ => None,
        }
    }

    /// The kind of block to request: prefixes if they are enabled and available, otherwise single addresses. Returns
    /// `None` if the subnet has run out of both.
    pub(crate) fn block_kind(&self, subnet: &SubnetId, now: Time) -> Option<BlockKind> {
        [BlockKind::Prefix, BlockKind::Single]
            .into_iter()
            .filter(|kind| *kind == BlockKind::Single || self.uses_prefixes())
            .find(|kind| self.offerings.active_failure(&Scope::Blocks(subnet.clone(), *kind), now).is_none())
    }

    pub(crate) fn add_eni(&mut self, id: PoolId<'_>, subnet: SubnetId, batch: Batch, slot: Slot, now: Time) {
        let new = self.new_eni(id, subnet, batch, now);
        self.record.pending_ops.push(PendingEniOp::Creating { new, slot });
        self.update_needed_slots(id, now);
    }

    pub(crate) fn new_eni(&mut self, id: PoolId<'_>, subnet: SubnetId, batch: Batch, now: Time) -> NewEni {
        let token = format!("eniac-{}-{:016x}", self.instance.id, self.scheduler.random.u64(..));
        self.unused_tokens.insert(token.clone());
        NewEni {
            token,
            subnet,
            groups: self.pool(id).pod_groups().clone(),
            description: self.description(),
            tags: self.pool(id).desired_tags(),
            created_at: now,
            idle_timeouts: self
                .config
                .idle_timeouts
                .or(self.primary().map(|primary| primary.eni.idle_timeouts).unwrap_or_default()),
            batch,
            is_trunk: false,
            with_ipv6_prefix: self.config.families.has_ipv6(),
        }
    }

    pub(crate) fn on_assign_finished(
        &mut self,
        request: &Request,
        eni: &EniId,
        batch: Batch,
        result: Result<Reply, CallError>,
        now: Time,
    ) {
        let Some(attached) = self.record.enis.get_mut(eni) else { return };
        attached.has_unconfirmed_assignment = false;
        match result {
            Ok(Reply::Assigned(blocks)) => {
                // EC2 assigned these blocks again, so their unanswered unassignment succeeded. Repeating it now would
                // take them from pods.
                for block in attached.releasing.extract_if(.., |block| blocks.contains(block)) {
                    self.record.released_blocks.insert(block, now);
                }
                attached.eni.blocks.extend(blocks);
                attached.changed_at = now;
                self.offerings.clear(&Scope::Blocks(attached.eni.subnet.clone(), batch.kind));
                self.offerings.clear(&Scope::Eni(eni.clone()));
                self.record.remove_blocks_from_other_enis(eni);
            }
            Err(error) if error.failure == Failure::Exhausted => {
                self.offerings.record_exhaustion(&attached.eni.subnet, batch, &error, now);
            }
            result => self.on_assignment_failed(request, eni, result.err(), now),
        }
    }

    /// `error` is `None` if the call succeeded but its reply did not say what was assigned.
    pub(crate) fn on_assignment_failed(
        &mut self,
        request: &Request,
        eni: &EniId,
        error: Option<CallError>,
        now: Time,
    ) {
        match error {
            Some(CallError { failure: Failure::Throttled | Failure::Denied, .. }) => return,
            // A retry could allocate twice, so a listing must first show what happened.
            None | Some(CallError { failure: Failure::Uncertain, .. }) => {
                self.record
                    .enis
                    .entry(eni.clone())
                    .and_modify(|attached| attached.has_unconfirmed_assignment = true);
            }
            Some(error) => {
                // The ENI may be too new for EC2 to find ("Eventual consistency in the Amazon EC2 API" in the EC2
                // Developer Guide), or be full of blocks that no listing has shown yet. So it is skipped only after
                // several attempts.
                let max_attempts = if error.failure == Failure::NotFound { 5 } else { 2 };
                if self.scheduler.retry_later(request, &error, now) >= max_attempts {
                    self.offerings.record_failure(Scope::Eni(eni.clone()), &error, now);
                }
            }
        }
        self.reads.request_eni_listing();
    }
}

impl Pool<'_> {
    /// The number of addresses that are free, are being assigned, or will come with a new ENI.
    pub(crate) fn supply(&self, cards: CardFilter<'_>, now: Time) -> usize {
        let addresses_of_incoming = |incoming: IncomingEni<'_>| {
            if self.config.families.has_ipv4() { incoming.addresses } else { self.free_keys() }
        };
        self.supply_on_enis(cards, now) + self.incoming_enis(cards).map(addresses_of_incoming).sum::<usize>()
    }

    /// The part of the supply that needs no new ENI.
    pub(crate) fn supply_on_enis(&self, cards: CardFilter<'_>, now: Time) -> usize {
        let enis = self
            .own_enis()
            .filter(|attached| cards.contains(attached.slot().card))
            .filter(|attached| self.exclusion(attached).is_none() || self.is_changing_groups(attached));
        (enis.filter(|attached| attached.is_usable_soon(now) && self.may_get_prefix(attached, now)))
            .map(|attached| {
                self.free_on(attached) + self.batch_in_flight(attached).map_or(0, Batch::addresses)
            })
            .sum()
    }

    /// Returns the ID, the subnet and the room in blocks of each ENI that can take more blocks. The ID is `None` for
    /// an ENI that is not attached yet.
    pub(crate) fn enis_with_room(
        &self,
        cards: CardFilter<'_>,
        now: Time,
    ) -> Vec<(Option<EniId>, SubnetId, usize)> {
        let max_blocks = if self.config.families.has_ipv4() { self.limits.blocks_per_eni() } else { 0 };
        let room = |used: usize| max_blocks.saturating_sub(used);
        let existing = (self.eligible_enis().into_iter())
            .filter(|attached| {
                cards.contains(attached.slot().card)
                    && attached.is_usable_soon(now)
                    && self.may_get_prefix(attached, now)
            })
            .filter(|attached| {
                self.offerings.active_failure(&Scope::Eni(attached.eni.id.clone()), now).is_none()
            })
            .map(|attached| {
                let used = attached.eni.blocks.len()
                    + attached.releasing.len()
                    + self.batch_in_flight(attached).map_or(0, |batch| batch.count);
                (Some(attached.eni.id.clone()), attached.eni.subnet.clone(), room(used))
            });
        let incoming =
            self.incoming_enis(cards).map(|incoming| (None, incoming.subnet.clone(), room(incoming.blocks)));
        existing.chain(incoming).filter(|(_, _, room)| *room > 0).collect()
    }

    pub(crate) fn subnet_for_new_eni(&self, now: Time) -> Option<(SubnetId, BlockKind)> {
        (self.pod_subnets().iter())
            .filter(|subnet| self.offerings.active_failure(&self.new_eni_scope(subnet), now).is_none())
            .filter_map(|subnet| Some((subnet.clone(), self.block_kind(subnet, now)?)))
            .min_by_key(|(_, kind)| *kind)
    }
}
