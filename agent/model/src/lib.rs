//! The types that eniac's crates exchange: ids, problems, desired state, status and the socket's messages.
//!
//! Nothing here does I/O.
#![forbid(unsafe_code)]

pub mod annotations;
pub mod aws_node;
pub mod branch;
pub mod cluster;
pub mod datapath;
pub mod destinations;
pub mod doctor;
pub mod ec2;
mod eni;
pub mod fault;
pub mod flow_log;
pub mod hardware;
mod ids;
mod instance;
mod instance_types;
mod ip_families;
mod lease;
mod limits;
pub mod link;
pub mod metrics;
pub mod policy;
mod pool_config;
mod problem;
pub mod protocol;
pub mod service;
pub mod service_lookup;
pub mod settings;
pub mod status;
pub mod team;
pub mod text;
mod time;
pub mod traffic;
pub mod veth;

pub use eni::{
    Attachment, EnaExpress, Eni, EniKind, IdleTimeouts, ImdsView, Subnet, Tags, addresses_of, tag,
};
pub use ids::{AttachmentId, CardIndex, DeviceIndex, EniId, GroupId, Mac, Slot, SubnetId, VlanId};
pub use instance::{Identity, ImdsSnapshot};
pub use instance_types::{InstanceType, card_limits_of_type, takes_trunk};
pub use ip_families::{EGRESS_RANGE, Families, IPV6_EGRESS_PREFIX, MAX_IPV6_PODS, is_ipv6_egress};
pub use lease::{Branch, Lease, Sandbox};
pub use limits::{CardLimits, Cards, HOST_NETWORK_PODS, Limits, MAX_PODS};
pub use pool_config::{Network, PlacementPolicy, PoolConfig, Targets, Trunking, UsableSlots};
pub use problem::Problem;
pub use team::PoolId;
pub use time::Time;
