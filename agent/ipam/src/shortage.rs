//! The reasons why the pool cannot grow.

use eniac_model::ec2::{Action, CallError};
use eniac_model::{EniId, SubnetId};

/// A reason why the pool cannot grow that will not go away within a few seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// The pool's ENIConfig is not known.
    NoNetwork,
    /// The settings allow only pods that aws-node could take over, which a team's pods are not.
    Irreversible,
    /// The ENIConfig names a subnet that this VPC does not have.
    SubnetMissing(SubnetId),
    SubnetInOtherZone {
        subnet: SubnetId,
        zone: String,
    },
    /// Pods need IPv6, and this pod subnet has no IPv6 range.
    SubnetWithoutIpv6(SubnetId),
    /// The instance type does not support prefixes, which IPv6 needs.
    NotNitro,
    /// EC2 refuses to assign an IPv6 prefix to this ENI.
    NoPrefix(EniId, CallError),
    /// Tags exclude the node's subnet, and no other subnet is tagged for pods.
    NoSubnetDiscovered,
    /// The settings forbid EC2 calls that change anything.
    ProvisioningOff,
    /// The node is cordoned, so its pool keeps its size.
    Cordoned,
    /// EC2 denies this action, because of the IAM policy or the credentials.
    Denied(Action, CallError),
    /// Every subnet for pods is out of addresses, or refuses a new ENI.
    Subnets(Vec<(SubnetId, CallError)>),
    /// Every ENI is full, and every card is full or has refused an attachment.
    NoSlot,
}
