//! The steps of adding an ENI to the node, and of removing one.

use std::collections::BTreeSet;

use eniac_model::ec2::{NewEni, Request};
use eniac_model::{Attachment, CardIndex, Eni, EniId, EniKind, GroupId, PoolId, Slot, SubnetId};
use serde::{Deserialize, Serialize};

/// The step that an ENI has reached. Its serialised form is part of the checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "step", rename_all = "kebab-case")]
pub(crate) enum PendingEniOp {
    Creating {
        new: NewEni,
        slot: Slot,
    },
    Attaching {
        eni: Eni,
        slot: Slot,
    },
    Detaching {
        eni: EniId,
        attachment: Attachment,
    },
    /// Detaching is asynchronous, so `slot` counts as taken until the ENI is deleted.
    Deleting {
        eni: EniId,
        slot: Option<Slot>,
    },
}

/// What an ENI that is being created or attached will add to the pool.
pub(crate) struct IncomingEni<'a> {
    pub pool: PoolId<'a>,
    pub subnet: &'a SubnetId,
    pub groups: &'a BTreeSet<GroupId>,
    pub card: CardIndex,
    pub blocks: usize,
    pub addresses: usize,
}

impl PendingEniOp {
    pub fn slot(&self) -> Option<Slot> {
        match self {
            Self::Creating { slot, .. } | Self::Attaching { slot, .. } => Some(*slot),
            Self::Detaching { attachment, .. } => Some(attachment.slot),
            Self::Deleting { slot, .. } => *slot,
        }
    }

    pub fn eni(&self) -> Option<&EniId> {
        match self {
            Self::Creating { .. } => None,
            Self::Attaching { eni, .. } => Some(&eni.id),
            Self::Detaching { eni, .. } | Self::Deleting { eni, .. } => Some(eni),
        }
    }

    /// Whether the ENI is leaving a slot, which will then be free.
    pub fn is_freeing_slot(&self) -> bool {
        matches!(self, Self::Detaching { .. } | Self::Deleting { slot: Some(_), .. })
    }

    pub fn adds_trunk(&self) -> bool {
        match self {
            Self::Creating { new, .. } => new.is_trunk,
            Self::Attaching { eni, .. } => eni.kind == EniKind::Trunk,
            Self::Detaching { .. } | Self::Deleting { .. } => false,
        }
    }

    pub fn as_incoming(&self) -> Option<IncomingEni<'_>> {
        match self {
            Self::Creating { new: NewEni { subnet, groups, batch, tags, .. }, slot } => Some(IncomingEni {
                pool: PoolId::of_tags(tags),
                subnet,
                groups,
                card: slot.card,
                blocks: batch.count,
                addresses: batch.addresses(),
            }),
            Self::Attaching { eni: eni @ Eni { subnet, groups, blocks, tags, .. }, slot } => {
                Some(IncomingEni {
                    pool: PoolId::of_tags(tags),
                    subnet,
                    groups,
                    card: slot.card,
                    blocks: blocks.len(),
                    addresses: eni.pod_addresses().count(),
                })
            }
            Self::Detaching { .. } | Self::Deleting { .. } => None,
        }
    }

    pub fn next_call(&self) -> Request {
        match self.clone() {
            Self::Creating { new, .. } => Request::Create(new),
            Self::Attaching { eni, slot } => Request::Attach { eni: eni.id, slot },
            Self::Detaching { eni, attachment } => Request::Detach { eni, attachment: attachment.id },
            Self::Deleting { eni, .. } => Request::Delete { eni },
        }
    }
}
