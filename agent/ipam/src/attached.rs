//! The ENIs that are attached to this node, with what ipam tracks about each.

use std::collections::BTreeSet;
use std::time::Duration;

use eniac_model::{Attachment, Eni, EniKind, PoolId, Slot, Time};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

/// The state of an ENI's link in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    Absent,
    /// The link exists, but it is not set up or has no carrier.
    Down,
    Ready,
}

/// An ENI that is attached to this node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttachedEni {
    pub eni: Eni,
    pub attachment: Attachment,
    /// Whether the ENI's addresses have ever been in the pool. If they have not, eniac must not unassign them.
    pub served: bool,
    /// The blocks that have left the pool and are being unassigned.
    pub(crate) releasing: BTreeSet<Ipv4Net>,
    /// True if an assignment may have taken effect without a reply. Only listing the ENIs can confirm it.
    #[serde(rename = "unsettled")]
    pub(crate) has_unconfirmed_assignment: bool,
    /// When the ENI was last known to change. Listings may not show the change for a while.
    pub(crate) changed_at: Time,
    #[serde(skip)]
    pub link: Link,
    /// When `link` last changed or, before any change, when ipam began to track the link.
    #[serde(skip)]
    pub(crate) link_since: Time,
    /// True until the link has been ready for the first time.
    #[serde(skip)]
    pub(crate) awaits_first_link: bool,
}

impl AttachedEni {
    /// How long a new ENI's link may take to come up before ipam looks for addresses elsewhere.
    const FIRST_LINK_TIMEOUT: Duration = Duration::from_secs(15);

    pub(crate) fn new(eni: Eni, attachment: Attachment, now: Time) -> Self {
        Self {
            eni,
            attachment,
            served: false,
            releasing: BTreeSet::new(),
            has_unconfirmed_assignment: false,
            changed_at: Time::default(),
            link: Link::Absent,
            link_since: now,
            awaits_first_link: true,
        }
    }

    pub fn slot(&self) -> Slot {
        self.attachment.slot
    }

    pub fn is_primary(&self) -> bool {
        self.slot() == Slot::PRIMARY
    }

    /// The primary ENI and a trunk serve the whole node, so no tag makes them a team's.
    pub fn pool(&self) -> PoolId<'_> {
        let is_shared = self.is_primary() || self.eni.kind == EniKind::Trunk;
        if is_shared { PoolId::Default } else { PoolId::of_tags(&self.eni.tags) }
    }

    /// Whether the ENI carries traffic now, or is new and expected to do so shortly.
    pub fn is_usable_soon(&self, now: Time) -> bool {
        self.link == Link::Ready
            || (self.awaits_first_link && now.since(self.link_since) < Self::FIRST_LINK_TIMEOUT)
    }
}
