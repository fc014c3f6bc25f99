//! Checks that a packet is leaving by the link that its route names. A duplicate that netfilter sends to a traffic
//! mirror fails the check.

use aya_ebpf::programs::TcContext;
use eniac_common::LinkKind;

use super::forwarded::ForwardedPacket;
use crate::maps;
use crate::route::{self, RouteQuery};
use crate::version::Version;

/// Whether a route lookup gives the link by which the packet is leaving. All ENIs count as the same link, because
/// `to_eni` selects among them after routing.
#[inline(always)]
pub fn matches_outgoing_link<A: Version>(ctx: &TcContext, forwarded: &ForwardedPacket<A>) -> bool {
    let incoming = forwarded.incoming.key();
    let outgoing = forwarded.outgoing.key();
    let query = RouteQuery {
        ifindex: incoming.ifindex,
        source: &incoming.source,
        destination: &outgoing.destination,
        protocol: outgoing.protocol as u8,
        source_port: incoming.source_port,
        destination_port: outgoing.destination_port,
        tos: forwarded.incoming.tos,
    };
    route::look_up(ctx, query).leads_to(|ifindex| match forwarded.to {
        LinkKind::Pod => ifindex == outgoing.ifindex,
        LinkKind::Eni => maps::eni(ifindex).is_some(),
    })
}
