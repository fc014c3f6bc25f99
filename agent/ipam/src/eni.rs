//! ENIs and subnets, as the cloud describes them and as this node holds them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use ipnet::{Ipv4AddrRange, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{AttachmentId, EniId, GroupId, Mac, Slot, SubnetId, Time};

pub type Tags = BTreeMap<String, String>;

/// aws-node's tags. Sharing them lets either agent use, and clean up, the other's ENIs.
pub mod tag {
    pub const INSTANCE_ID: &str = "node.k8s.amazonaws.com/instance_id";
    pub const CREATED_AT: &str = "node.k8s.amazonaws.com/createdAt";
    pub const NO_MANAGE: &str = "node.k8s.amazonaws.com/no_manage";
    pub const CLUSTER: &str = "cluster.k8s.amazonaws.com/name";
    pub const OWNER: &str = "eks:eni:owner";
    pub const SUBNET_ROLE: &str = "kubernetes.io/role/cni";
    pub const SUBNET_CLUSTER_PREFIX: &str = "cni.networking.k8s.aws/cluster/";
    /// Followed by the instance id, in an ENI's description.
    pub const DESCRIPTION_PREFIX: &str = "aws-K8S-";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EniKind {
    Interface,
    Efa,
    /// Fills a slot, but has no link and no address.
    EfaOnly,
    Trunk,
    /// A type that eniac does not know, and so leaves alone.
    Other,
}

impl EniKind {
    pub fn is_efa(self) -> bool {
        matches!(self, Self::Efa | Self::EfaOnly)
    }
}

/// How long security groups track an idle flow, in seconds. `None` is the instance type's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdleTimeouts {
    pub tcp_established: Option<i32>,
    pub udp_stream: Option<i32>,
    pub udp: Option<i32>,
}

impl IdleTimeouts {
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            tcp_established: self.tcp_established.or(other.tcp_established),
            udp_stream: self.udp_stream.or(other.udp_stream),
            udp: self.udp.or(other.udp),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Eni {
    pub id: EniId,
    pub kind: EniKind,
    pub mac: Mac,
    pub subnet: SubnetId,
    pub groups: BTreeSet<GroupId>,
    pub description: String,
    pub tags: Tags,
    pub idle_timeouts: IdleTimeouts,
    /// The ENI's own address, which no pod gets.
    pub address: Option<Ipv4Addr>,
    /// Secondary addresses as /32s, and prefixes.
    pub blocks: BTreeSet<Ipv4Net>,
    /// Its first, which no pod gets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ipv6_address: Option<Ipv6Addr>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub ipv6_prefixes: BTreeSet<Ipv6Net>,
}

impl Eni {
    pub fn pod_addresses(&self) -> impl Iterator<Item = Ipv4Addr> {
        self.blocks.iter().flat_map(|block| addresses_of(*block))
    }
}

/// Every address of a prefix is usable, its first and last too.
pub(crate) fn addresses_of(block: Ipv4Net) -> Ipv4AddrRange {
    Ipv4AddrRange::new(block.network(), block.broadcast())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub id: AttachmentId,
    pub slot: Slot,
    pub delete_on_termination: bool,
}

/// What the kernel shows of an ENI.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Link {
    #[default]
    Absent,
    /// There, but not set up or without carrier.
    Down,
    Ready,
}

/// An ENI that is attached to this node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    pub eni: Eni,
    pub attachment: Attachment,
    /// Whether its addresses have ever been in the pool. If not, they are not ours to give back.
    pub served: bool,
    /// Out of the pool, and being given back.
    pub(crate) releasing: BTreeSet<Ipv4Net>,
    /// An assignment may have happened that only a read will show.
    pub(crate) unsettled: bool,
    /// When it was last known to change. Reads may not show that for a while.
    pub(crate) changed_at: Time,
    #[serde(skip)]
    pub link: Link,
    /// When the link last came, went or was first looked for.
    #[serde(skip)]
    pub(crate) link_since: Time,
    /// Whether its link has yet to come up for the first time.
    #[serde(skip)]
    pub(crate) is_arriving: bool,
}

impl Held {
    /// How long a new ENI's link may take before its addresses are sought elsewhere.
    const LINK_GRACE: Duration = Duration::from_secs(15);

    pub(crate) fn new(eni: Eni, attachment: Attachment, now: Time) -> Self {
        Self {
            eni,
            attachment,
            served: false,
            releasing: BTreeSet::new(),
            unsettled: false,
            changed_at: Time::default(),
            link: Link::Absent,
            link_since: now,
            is_arriving: true,
        }
    }

    pub fn slot(&self) -> Slot {
        self.attachment.slot
    }

    pub fn is_primary(&self) -> bool {
        self.slot() == Slot::PRIMARY
    }

    /// Whether it carries traffic now, or can be expected to in a moment.
    pub fn is_usable_soon(&self, now: Time) -> bool {
        self.link == Link::Ready || (self.is_arriving && now.since(self.link_since) < Self::LINK_GRACE)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    pub id: SubnetId,
    pub cidr: Ipv4Net,
    pub has_ipv6: bool,
    pub zone: String,
    pub free_addresses: u32,
    pub tags: Tags,
}
