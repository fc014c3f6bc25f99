//! Asks the kernel how it routes a pod's packet.

use std::net::IpAddr;

use eniac_common::STRICT_MARK;
use eniac_linux::netlink::{Netlink, family_of, full_length};
use eniac_linux::{Context, Error};
use futures::TryStreamExt;
use rtnetlink::packet_route::route::{RouteAttribute, RouteMessage, RouteType};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    /// The packet is delivered to the node itself.
    Local,
    /// The packet leaves by the link with this ifindex.
    Link(u32),
    /// The kernel does not forward the packet, for this reason.
    Refused(String),
}

/// Looks up the route of a packet that arrives on the link with the ifindex `veth`.
pub(crate) async fn look_up(
    netlink: &Netlink,
    veth: u32,
    (source, destination): (IpAddr, IpAddr),
    is_strict: bool,
) -> Result<Route, Error> {
    let mut request = RouteMessage::default();
    let header = &mut request.header;
    header.address_family = family_of(source);
    header.source_prefix_length = full_length(source);
    header.destination_prefix_length = full_length(source);
    request.attributes.extend([
        RouteAttribute::Source(source.into()),
        RouteAttribute::Destination(destination.into()),
        RouteAttribute::Iif(veth),
    ]);
    if is_strict {
        request.attributes.push(RouteAttribute::Mark(STRICT_MARK));
    }
    let answer = match netlink.0.route().get(request).execute().try_next().await {
        Err(rtnetlink::Error::NetlinkError(reply)) => {
            return Ok(Route::Refused(reply.to_io().to_string()));
        }
        answer => answer.context("look up a route")?,
    };
    let Some(answer) = answer else { return Ok(Route::Refused("it gave no answer".into())) };
    let link = answer.attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Oif(index) => Some(*index),
        _ => None,
    });
    Ok(match (answer.header.kind, link) {
        (RouteType::Local | RouteType::Broadcast, _) => Route::Local,
        (RouteType::Unicast, Some(link)) => Route::Link(link),
        (kind, _) => Route::Refused(format!("its route is of the type {kind:?}")),
    })
}
