//! The trunk ENI, with which AWS's resource controller associates the branch ENIs of pods that have their own
//! security groups.

use std::net::Ipv4Addr;

use eniac_model::ec2::{Batch, BlockKind, CallError, Failure, NewEni, Request};
use eniac_model::{CardIndex, DeviceIndex, Eni, EniKind, Lease, PoolId, Slot, Time, Trunking};

use crate::card_filter::CardFilter;
use crate::pending_op::PendingEniOp;
use crate::scheduler::Subject;
use crate::{AttachedEni, Grant, Ipam, Scope};

/// The description that the resource controller gives the trunks which it creates.
const CONTROLLER_TRUNK_DESCRIPTION: &str = "aws-k8s-trunk-eni";

/// Whether the node has a trunk and, if it has none, why.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TrunkState<'a> {
    Attached(&'a AttachedEni),
    /// This slot is kept free so that the controller can attach a trunk.
    LeftToController(Slot),
    /// eniac is adding a trunk or is about to, or has yet to list the node's ENIs.
    Coming,
    /// The instance type does not support a trunk.
    Unsupported,
    /// The controller cannot attach a trunk to this node, and eniac is not configured to create one.
    NotAllowed,
    Refused(&'a CallError),
    NoSlot,
    /// The pool must not change, because the settings forbid EC2 calls that change anything, or the node is cordoned.
    PoolFrozen,
}

/// Why a branch cannot be given to a pod now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BranchInUse {
    /// The branch's address is still being flushed of its previous pod's connections.
    Flushing,
    /// The pod with this name holds the branch.
    HeldBy(String),
}

impl Ipam {
    pub fn trunk(&self) -> Option<&AttachedEni> {
        self.enis().find(|attached| attached.eni.kind == EniKind::Trunk)
    }

    pub fn trunk_state(&self, now: Time) -> TrunkState<'_> {
        if let Some(trunk) = self.trunk() {
            TrunkState::Attached(trunk)
        } else if !self.limits.takes_trunk {
            TrunkState::Unsupported
        } else if let Some(slot) = self.controller_trunk_slot().filter(|_| self.reads.has_initial_listings())
        {
            TrunkState::LeftToController(slot)
        } else if self.is_trunk_pending() || !self.reads.has_initial_listings() {
            TrunkState::Coming
        } else if !self.config.trunking.may_create() {
            TrunkState::NotAllowed
        } else if let Some(error) = self.offerings.last_error(&Scope::Trunk) {
            TrunkState::Refused(error)
        } else if !self.config.provisioning || self.is_frozen() {
            TrunkState::PoolFrozen
        } else if self.best_free_slot(CardFilter::ALL, now).is_none() {
            TrunkState::NoSlot
        } else {
            TrunkState::Coming
        }
    }

    fn is_trunk_pending(&self) -> bool {
        self.record.pending_ops.iter().any(PendingEniOp::adds_trunk)
    }

    /// The slot in which the controller would attach a trunk, if it can attach one.
    ///
    /// The controller takes the highest device index below card 0's limit that no card uses. It fails if any card uses
    /// an index at or above that limit. Both follow from `LoadDetails` and `GetHighestUnusedDeviceIndex` in the
    /// controller's pkg/aws/ec2/instance.go.
    pub(crate) fn controller_trunk_slot(&self) -> Option<Slot> {
        if !self.config.trunking.has_controller()
            || !self.limits.takes_trunk
            || self.primary().is_none()
            || self.trunk().is_some()
            || self.is_trunk_pending()
        {
            return None;
        }
        let limit = self.limits.cards.get(&CardIndex(0))?.slots;
        let used: Vec<_> = self.taken_slots().map(|slot| slot.device.0).collect();
        let device = DeviceIndex((0..limit).rev().find(|device| !used.contains(device))?);
        let is_open =
            used.iter().all(|device| *device < limit) && !self.open_slots(CardIndex(0), None).is_empty();
        is_open.then_some(Slot { card: CardIndex(0), device })
    }

    /// The call that grants the controller permission to use the trunk, if that call is still needed. The controller
    /// makes this call only for the trunks that it creates (its pkg/aws/ec2/api/helper.go). That it cannot use another
    /// trunk without the permission is an assumption.
    pub(crate) fn missing_grant(&self) -> Option<Request> {
        let account = self.config.trunk_grant.clone().filter(|_| self.config.trunking != Trunking::Off)?;
        let trunk = &self.trunk()?.eni;
        (trunk.description != CONTROLLER_TRUNK_DESCRIPTION && self.granted_trunk.as_ref() != Some(&trunk.id))
            .then(|| Request::Grant { eni: trunk.id.clone(), account })
    }

    pub fn is_trunk_grant_pending(&self) -> bool {
        self.config.provisioning && self.missing_grant().is_some()
    }

    /// EC2's last refusal to give the controller permission to use the trunk.
    pub fn trunk_grant_refusal(&self) -> Option<&CallError> {
        let trunk = self.trunk().filter(|_| self.is_trunk_grant_pending())?;
        self.scheduler.last_error(&Subject::Attributes(trunk.eni.id.clone()))
    }

    /// Plans the creation of a trunk. This runs before any other growth, so that the trunk gets the last free slot.
    /// The trunk starts with no addresses for pods and gets them later.
    pub(crate) fn plan_trunk(&mut self, now: Time) {
        let is_needed = self.config.trunking.may_create()
            && self.limits.takes_trunk
            && self.trunk().is_none()
            && !self.is_trunk_pending()
            && self.controller_trunk_slot().is_none()
            && self.offerings.active_failure(&Scope::Trunk, now).is_none();
        if is_needed
            && let Some((subnet, _)) = self.default_pool().subnet_for_new_eni(now)
            && let Some(slot) = self.best_free_slot(CardFilter::ALL, now)
        {
            let new = self.new_eni(PoolId::Default, subnet, Batch { kind: BlockKind::Single, count: 0 }, now);
            self.record.pending_ops.push(PendingEniOp::Creating {
                new: NewEni { is_trunk: true, with_ipv6_prefix: false, ..new },
                slot,
            });
        }
    }

    /// Chooses the next step after EC2 has refused to attach a trunk. No failure is recorded for the card, because
    /// the card may still accept another kind of ENI.
    pub(crate) fn retry_trunk_attachment(
        &mut self,
        eni: Eni,
        refused: Slot,
        error: &CallError,
        now: Time,
    ) -> PendingEniOp {
        let later_cards = self
            .limits
            .cards
            .keys()
            .copied()
            .filter(|card| self.card_order(*card) > self.card_order(refused.card));
        // If the slot was taken, the controller's trunk may have taken it, so do not try another slot.
        let next_slot = if error.failure == Failure::SlotTaken {
            None
        } else {
            self.best_free_slot(CardFilter::only(&later_cards.collect()), now)
        };
        match next_slot {
            Some(slot) => PendingEniOp::Attaching { eni, slot },
            None => {
                self.offerings.record_failure(Scope::Trunk, error, now);
                PendingEniOp::Deleting { eni: eni.id, slot: None }
            }
        }
    }

    /// Records a lease for a branch's address, which the controller manages and which is not part of the pool.
    pub fn grant_branch(&mut self, address: Ipv4Addr, mut lease: Lease) -> Result<Grant, BranchInUse> {
        let vlan = lease.branch.as_ref().map(|branch| branch.vlan);
        // A lease conflicts if it gives this branch to another sandbox, or gives this sandbox a different branch.
        let conflicts = |(other_address, other): &(&Ipv4Addr, &Lease)| {
            let is_same_branch = **other_address == address
                || (lease.ipv6.is_some() && other.ipv6 == lease.ipv6)
                || other.branch.as_ref().map(|branch| branch.vlan) == vlan;
            is_same_branch != (other.sandbox == lease.sandbox)
                || (is_same_branch && (**other_address != address || other.branch != lease.branch))
        };
        if let Some((_, other)) = self.leases().iter().find(conflicts) {
            let holder = if other.pod.is_empty() { &other.veth } else { &other.pod };
            return Err(BranchInUse::HeldBy(holder.clone()));
        }
        let leases = &self.record.leases;
        if leases.cooling.contains_key(&address)
            || leases.cooling_ipv6.values().any(|ipv6| Some(*ipv6) == lease.ipv6)
        {
            return Err(BranchInUse::Flushing);
        }
        lease.eni = self.eni_of_lease(address, &lease);
        // The traffic of a pod in strict mode is never translated, so that pod needs no node-local IPv6 address from
        // which to reach IPv6 destinations through SNAT.
        if lease.ipv6.is_none() && lease.branch.is_some_and(|branch| !branch.strict) {
            lease.ipv6 = self.ipv6_for(address, None);
        }
        let previous = self.record.leases.active.insert(address, lease);
        Ok(Grant { address, is_new: previous.is_none() })
    }
}
