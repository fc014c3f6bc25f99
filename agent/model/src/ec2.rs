//! The EC2 calls that `ipam` requests, and their replies and errors.

use std::collections::BTreeSet;
use std::fmt;
use std::net::Ipv6Addr;

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

use crate::{
    Attachment, AttachmentId, Eni, EniId, GroupId, IdleTimeouts, Slot, Subnet, SubnetId, Tags, Time,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BlockKind {
    Prefix,
    Single,
}

impl BlockKind {
    /// Returns the number of addresses in one block of this kind.
    pub fn addresses(self) -> usize {
        match self {
            Self::Prefix => 16,
            Self::Single => 1,
        }
    }
}

/// A number of prefixes or of single addresses. One EC2 call cannot request both kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Batch {
    pub kind: BlockKind,
    pub count: usize,
}

impl Batch {
    pub fn addresses(self) -> usize {
        self.count * self.kind.addresses()
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.kind == BlockKind::Prefix { "prefix" } else { "address" };
        write!(f, "{} {noun}{}", self.count, if self.count == 1 { "" } else { "es" })
    }
}

/// All parameters of CreateNetworkInterface. A retry with the same client token must repeat them exactly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewEni {
    pub token: String,
    pub subnet: SubnetId,
    pub groups: BTreeSet<GroupId>,
    pub description: String,
    pub tags: Tags,
    pub created_at: Time,
    pub idle_timeouts: IdleTimeouts,
    pub batch: Batch,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_trunk: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub with_ipv6_prefix: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// Lists the ENIs that are attached to this instance.
    DescribeEnis,
    /// Lists the subnets of this VPC.
    ListSubnets,
    /// Lists this cluster's detached ENIs that were created before `created_before`.
    ListLeaked {
        created_before: Time,
        cluster: Option<String>,
    },
    Create(NewEni),
    Attach {
        eni: EniId,
        slot: Slot,
    },
    DeleteOnTermination {
        eni: EniId,
        attachment: AttachmentId,
    },
    SetGroups {
        eni: EniId,
        groups: BTreeSet<GroupId>,
    },
    Tag {
        eni: EniId,
        tags: Tags,
    },
    Assign {
        eni: EniId,
        batch: Batch,
    },
    /// Assigns one IPv6 prefix.
    AssignIpv6 {
        eni: EniId,
    },
    /// Assigns an IPv6 address for the ENI's own use.
    AssignIpv6Address {
        eni: EniId,
    },
    /// Lets another account attach to a trunk.
    Grant {
        eni: EniId,
        account: String,
    },
    Unassign {
        eni: EniId,
        blocks: BTreeSet<Ipv4Net>,
    },
    Detach {
        eni: EniId,
        attachment: AttachmentId,
    },
    Delete {
        eni: EniId,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Enis(Vec<(Eni, Attachment)>),
    Subnets(Vec<Subnet>),
    Leaked(Vec<EniId>),
    Created(Box<Eni>),
    Attached(AttachmentId),
    Assigned(BTreeSet<Ipv4Net>),
    /// The IPv6 prefix that was assigned.
    Delegated(Ipv6Net),
    AssignedIpv6Address(Ipv6Addr),
    Done,
}

impl Reply {
    /// Turns a listing without the primary ENI, or an assignment without addresses, into an `Uncertain` error, so that
    /// the next attempt backs off.
    pub fn checked(self) -> Result<Self, CallError> {
        let missing = match &self {
            Self::Enis(enis) if enis.iter().all(|(_, attachment)| attachment.slot != Slot::PRIMARY) => {
                "the primary ENI"
            }
            Self::Assigned(blocks) if blocks.is_empty() => "the addresses",
            _ => return Ok(self),
        };
        let message = format!("the reply lacks {missing}");
        Err(CallError { failure: Failure::Uncertain, code: "IncompleteReply".into(), message })
    }
}

/// An EC2 API action. EC2 applies both rate limits and IAM permissions to each action separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    DescribeNetworkInterfaces,
    DescribeSubnets,
    CreateNetworkInterface,
    AttachNetworkInterface,
    ModifyNetworkInterfaceAttribute,
    CreateTags,
    AssignPrivateIpAddresses,
    AssignIpv6Addresses,
    UnassignPrivateIpAddresses,
    DetachNetworkInterface,
    DeleteNetworkInterface,
    CreateNetworkInterfacePermission,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Action {
    pub const ALL: [Self; 12] = [
        Self::DescribeNetworkInterfaces,
        Self::DescribeSubnets,
        Self::CreateNetworkInterface,
        Self::AttachNetworkInterface,
        Self::ModifyNetworkInterfaceAttribute,
        Self::CreateTags,
        Self::AssignPrivateIpAddresses,
        Self::AssignIpv6Addresses,
        Self::UnassignPrivateIpAddresses,
        Self::DetachNetworkInterface,
        Self::DeleteNetworkInterface,
        Self::CreateNetworkInterfacePermission,
    ];
    /// The actions that adding an ENI needs.
    pub const NEW_ENI: [Self; 2] = [Self::CreateNetworkInterface, Self::AttachNetworkInterface];

    pub fn mutates(self) -> bool {
        !matches!(self, Self::DescribeNetworkInterfaces | Self::DescribeSubnets)
    }
}

impl Request {
    pub fn action(&self) -> Action {
        match self {
            Self::DescribeEnis | Self::ListLeaked { .. } => Action::DescribeNetworkInterfaces,
            Self::ListSubnets => Action::DescribeSubnets,
            Self::Create(_) => Action::CreateNetworkInterface,
            Self::Attach { .. } => Action::AttachNetworkInterface,
            Self::DeleteOnTermination { .. } | Self::SetGroups { .. } => {
                Action::ModifyNetworkInterfaceAttribute
            }
            Self::Tag { .. } => Action::CreateTags,
            Self::Assign { .. } => Action::AssignPrivateIpAddresses,
            Self::AssignIpv6 { .. } | Self::AssignIpv6Address { .. } => Action::AssignIpv6Addresses,
            Self::Grant { .. } => Action::CreateNetworkInterfacePermission,
            Self::Unassign { .. } => Action::UnassignPrivateIpAddresses,
            Self::Detach { .. } => Action::DetachNetworkInterface,
            Self::Delete { .. } => Action::DeleteNetworkInterface,
        }
    }
}

/// Describes the request in words that can follow "could not".
impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DescribeEnis => write!(f, "list this instance's ENIs"),
            Self::ListSubnets => write!(f, "list the VPC's subnets"),
            Self::ListLeaked { .. } => write!(f, "look for leaked ENIs"),
            Self::Create(new) if new.is_trunk => write!(f, "create a trunk in {}", new.subnet),
            Self::Create(new) if new.batch.count == 0 => write!(f, "create an ENI in {}", new.subnet),
            Self::Create(new) => write!(f, "create an ENI in {} with {}", new.subnet, new.batch),
            Self::Attach { eni, slot } => write!(f, "attach {eni} in slot {slot}"),
            Self::DeleteOnTermination { eni, .. } => write!(f, "set DeleteOnTermination on {eni}"),
            Self::SetGroups { eni, .. } => write!(f, "give {eni} the primary ENI's security groups"),
            Self::Tag { eni, .. } => write!(f, "tag {eni}"),
            Self::Assign { eni, batch } => write!(f, "assign {batch} to {eni}"),
            Self::AssignIpv6 { eni } => write!(f, "assign an IPv6 prefix to {eni}"),
            Self::AssignIpv6Address { eni } => write!(f, "assign an IPv6 address to {eni}"),
            Self::Grant { eni, account } => write!(f, "let the account {account} attach to {eni}"),
            Self::Unassign { eni, blocks } => write!(f, "unassign {blocks:?} from {eni}"),
            Self::Detach { eni, .. } => write!(f, "detach {eni}"),
            Self::Delete { eni } => write!(f, "delete {eni}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code}: {message}")]
pub struct CallError {
    pub failure: Failure,
    pub code: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Throttled,
    /// IAM denied the call, or the agent has no valid credentials.
    Denied,
    /// EC2 did not answer, or had a server error. The call may have taken effect.
    Uncertain,
    /// The ENI or attachment is gone, or not visible yet.
    NotFound,
    /// The subnet has too few addresses or prefixes.
    Exhausted,
    /// The ENI is attached.
    InUse,
    /// The device index is taken.
    SlotTaken,
    /// EC2 refused the call for any other reason. The call had no effect.
    Refused,
}

impl Failure {
    /// Whether the failure is likely to affect every call of the action, and not only this call.
    pub fn is_general(self) -> bool {
        matches!(self, Self::Throttled | Self::Denied | Self::Uncertain)
    }
}

impl CallError {
    /// The code with which EC2 reports that an IAM policy denies a call.
    pub const UNAUTHORIZED: &str = "UnauthorizedOperation";

    /// Whether an IAM policy denied this action. Bad credentials, which fail every action alike, do not count.
    pub fn is_denied_by_iam(&self) -> bool {
        self.failure == Failure::Denied && self.code == Self::UNAUTHORIZED
    }
}
