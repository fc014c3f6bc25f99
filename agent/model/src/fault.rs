//! The faults of a node's EFAs and ENIs, and the Node conditions that report them.

use serde::{Deserialize, Serialize};

use crate::{CardIndex, Problem};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    EfaDriverMissing,
    EfaDeviceMissing,
    EfaPortDown,
    EfaUnresponsive,
    EfaErrors,
    AllowanceExceeded,
    EniDown,
}

impl Fault {
    pub const ALL: [Self; 7] = [
        Self::EfaDriverMissing,
        Self::EfaDeviceMissing,
        Self::EfaPortDown,
        Self::EfaUnresponsive,
        Self::EfaErrors,
        Self::AllowanceExceeded,
        Self::EniDown,
    ];

    /// The name in JSON and in the metrics.
    pub fn label(self) -> String {
        crate::text::json_name(self)
    }

    /// The reason of the Node condition and of the Events.
    pub fn reason(self) -> &'static str {
        match self {
            Self::EfaDriverMissing => "EFADriverMissing",
            Self::EfaDeviceMissing => "EFADeviceMissing",
            Self::EfaPortDown => "EFAPortDown",
            Self::EfaUnresponsive => "EFAUnresponsive",
            Self::EfaErrors => "EFAErrors",
            Self::AllowanceExceeded => "ENAAllowanceExceeded",
            Self::EniDown => "ENIDown",
        }
    }

    pub fn condition(self) -> FaultCondition {
        match self {
            Self::EfaDriverMissing | Self::EfaDeviceMissing | Self::EfaPortDown | Self::EfaUnresponsive => {
                FaultCondition::EfaUnavailable
            }
            Self::EfaErrors | Self::AllowanceExceeded => FaultCondition::NetworkDegraded,
            Self::EniDown => FaultCondition::EniUnavailable,
        }
    }
}

/// The Node conditions are separate, because an operator replaces a node for some faults and only watches others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultCondition {
    EfaUnavailable,
    EniUnavailable,
    NetworkDegraded,
}

impl FaultCondition {
    pub const ALL: [Self; 3] = [Self::EfaUnavailable, Self::EniUnavailable, Self::NetworkDegraded];

    /// The condition's type.
    pub fn name(self) -> &'static str {
        match self {
            Self::EfaUnavailable => "eniac.io/EFAUnavailable",
            Self::EniUnavailable => "eniac.io/ENIUnavailable",
            Self::NetworkDegraded => "eniac.io/NetworkDegraded",
        }
    }
}

/// A fault that the node has now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub fault: Fault,
    /// The card is null for a fault of the whole node.
    pub card: Option<CardIndex>,
    /// The RDMA device or the ENI.
    pub device: Option<String>,
    #[serde(flatten)]
    pub problem: Problem,
}
