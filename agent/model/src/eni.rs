//! ENIs and subnets, as EC2 and IMDS describe them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4AddrRange, Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{AttachmentId, EniId, GroupId, Mac, Slot, SubnetId};

pub type Tags = BTreeMap<String, String>;

/// aws-node's tags. eniac uses the same tags, so that either of the two can use, and clean up, the other's ENIs.
pub mod tag {
    pub const INSTANCE_ID: &str = "node.k8s.amazonaws.com/instance_id";
    pub const CREATED_AT: &str = "node.k8s.amazonaws.com/createdAt";
    pub const NO_MANAGE: &str = "node.k8s.amazonaws.com/no_manage";
    pub const CLUSTER: &str = "cluster.k8s.amazonaws.com/name";
    pub const OWNER: &str = "eks:eni:owner";
    pub const SUBNET_ROLE: &str = "kubernetes.io/role/cni";
    pub const SUBNET_CLUSTER_PREFIX: &str = "cni.networking.k8s.aws/cluster/";
    /// eniac's own tag, which names the ENIConfig of a team's ENI.
    pub const ENICONFIG: &str = "eniac.io/eniconfig";
    /// The start of an ENI's description. The instance id follows it.
    pub const DESCRIPTION_PREFIX: &str = "aws-K8S-";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EniKind {
    Interface,
    Efa,
    /// An `efa-only` interface fills a slot, but has no link and no address.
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
    pub fn or(self, other: Self) -> Self {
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
    /// The ENI's first IPv6 address, which no pod gets.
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

/// Returns all addresses of a block. The first and last addresses of a prefix are usable too.
pub fn addresses_of(block: Ipv4Net) -> Ipv4AddrRange {
    Ipv4AddrRange::new(block.network(), block.broadcast())
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attachment {
    pub id: AttachmentId,
    pub slot: Slot,
    pub delete_on_termination: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet {
    pub id: SubnetId,
    pub cidr: Ipv4Net,
    pub ipv6_cidrs: Vec<Ipv6Net>,
    pub zone: String,
    pub free_addresses: u32,
    pub tags: Tags,
}

/// An ENI's addresses and security groups, as IMDS reports them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImdsView {
    pub blocks: BTreeSet<Ipv4Net>,
    pub groups: BTreeSet<GroupId>,
}

/// The protocols that use ENA Express on the ENIs that eniac attaches from now on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EnaExpress {
    Off,
    Tcp,
    TcpAndUdp,
}
