//! Whom the measured pod talks to.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};

pub const PEER: Ipv4Addr = Ipv4Addr::new(10, 0, 64, 10);
pub const INTERNET: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 10);
const CLUSTER_IP: Ipv4Addr = Ipv4Addr::new(172, 20, 0, 100);

/// Each case has this many destination ports. Closed connections then leave most source ports free, and no
/// figure hangs on where one flow happens to lie in memory.
pub const LANES: u16 = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Case {
    Vpc,
    Snat,
    /// A ClusterIP whose endpoint is the peer.
    Service,
    /// Another pod of the node.
    Pod,
}

impl Case {
    pub const ALL: [Self; 4] = [Self::Vpc, Self::Snat, Self::Service, Self::Pod];
    pub const IN_RATIOS: [Self; 3] = [Self::Vpc, Self::Snat, Self::Service];

    /// No two cases share one, or conntrack would have to move a Service's connection to another source port.
    pub fn server_port(self, lane: u16) -> u16 {
        8000 + 100 * self as u16 + lane
    }
}

pub fn service(lane: u16) -> SocketAddrV4 {
    SocketAddrV4::new(CLUSTER_IP, 80 + lane)
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Vpc => "vpc",
            Self::Snat => "snat",
            Self::Service => "service",
            Self::Pod => "pod",
        })
    }
}
