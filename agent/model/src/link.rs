//! What the kernel shows of the node's links.

use std::net::{Ipv4Addr, Ipv6Addr};

/// A link with its host routes. A pod's veth is recognised by its alias or by its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutedLink {
    pub name: String,
    pub alias: Option<String>,
    /// The destination of the main table's /32 route over this link.
    pub address: Option<Ipv4Addr>,
    /// The destination of the main table's /128 route over this link.
    pub ipv6: Option<Ipv6Addr>,
    pub id: LinkId,
}

/// The ifindex and namespace id by which the eBPF programs identify a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkId {
    pub index: u32,
    /// The network namespace of a veth's other end.
    pub peer_netns: Option<NetnsId>,
}

/// The id (nsid) that another network namespace has within the node's network namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NetnsId(pub i32);
