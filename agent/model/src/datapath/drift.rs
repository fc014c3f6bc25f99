//! Changes on the node that may have undone what eniac set up, and their repair.

use std::net::IpAddr;

use crate::{Mac, Sandbox};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostEvent {
    /// The link with this MAC has appeared, changed or gone.
    LinkChanged(Mac),
    /// A link that is neither an ENI nor a pod's veth may have appeared or gone. Network policy has programs on it.
    ThirdPartyLinkChanged,
    Drift(Vec<DriftEvent>),
}

/// Something has changed that eniac may have set up. Links are named by their ifindex.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DriftEvent {
    /// An object of this kind has changed on the link.
    OnLink(u32, Part),
    /// A tc filter was added to a link. It may be eniac's own, or it may run before eniac's and hide packets.
    NewFilter(u32),
    /// Something has changed that belongs to no single link.
    OnNode,
    /// Notifications were lost, so anything may have changed.
    Unknown,
}

/// A request to restore one part of a pod's veth, if that part is missing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VethRepair {
    pub veth: String,
    /// The pod's next sandbox has a veth of the same name, which must not get this sandbox's routes.
    pub sandbox: Sandbox,
    pub part: Part,
    /// The addresses that are routed to the veth.
    pub addresses: Vec<IpAddr>,
}

/// A kind of kernel object that eniac maintains. Repairs are counted by part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Address,
    Filter,
    Link,
    Pin,
    Route,
    Rule,
    Sysctl,
}

impl Part {
    pub const ALL: [Self; 7] =
        [Self::Address, Self::Filter, Self::Link, Self::Pin, Self::Route, Self::Rule, Self::Sysctl];

    pub fn label(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Filter => "filter",
            Self::Link => "link",
            Self::Pin => "pin",
            Self::Route => "route",
            Self::Rule => "rule",
            Self::Sysctl => "sysctl",
        }
    }
}
