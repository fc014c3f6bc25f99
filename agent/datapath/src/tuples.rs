//! Converting between the programs' flows and conntrack's tuples.

use std::net::SocketAddr;

use eniac_common::{Flow, Protocol};
use eniac_linux::conntrack::{Ends, Tuple};
use nix::libc;

/// Returns the flow whose packets reach this node as `tuple`. Returns `None` for ICMP, since its conntrack entries last
/// only seconds.
pub fn arriving_flow(tuple: &Tuple) -> Option<Flow> {
    let ports = (tuple.destination_port, tuple.source_port);
    let (protocol, (local_port, remote_port)) = match tuple.protocol.into() {
        libc::IPPROTO_TCP => (Protocol::Tcp, ports),
        libc::IPPROTO_UDP => (Protocol::Udp, ports),
        libc::IPPROTO_SCTP => (Protocol::Sctp, ports),
        libc::IPPROTO_GRE => (Protocol::Gre, (0, 0)),
        libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6 => return None,
        // For a protocol without ports, `remote_port` holds the protocol's number.
        _ => (Protocol::Other, (0, tuple.protocol.into())),
    };
    Some(Flow {
        protocol,
        local: tuple.destination.into(),
        remote: tuple.source.into(),
        local_port,
        remote_port,
    })
}

/// Returns the source and destination of a flow as its local end sends it.
pub fn ends_of(flow: &Flow) -> Ends {
    Ends {
        source: SocketAddr::new(flow.local.into(), flow.local_port),
        destination: SocketAddr::new(flow.remote.into(), flow.remote_port),
    }
}
