//! Translates between a dialled flow and its record's key, for a packet that passes through the network stack.

use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, Flow};

use super::fragments;
use crate::packet::{Ip, Side};
use crate::rewrite;
use crate::transport::{PacketKind, Transport};
use crate::version::Version;

/// Rewrites the packet's flow from `from` to `to`, which both have the client as their local end. `client` is the
/// client's side of the packet.
#[inline(always)]
pub fn rewrite_flow<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    kind: PacketKind,
    transport: &mut Transport<A>,
    client: Side,
    (from, to): (&Flow, &Flow),
) -> Result<(), DropReason> {
    // Each rewrite changes one end, which it takes for the local end.
    if from.remote_port != to.remote_port || !from.remote.is(&to.remote) {
        transport.flow = from.reversed();
        transport.translated = transport.flow;
        transport.translated.local = to.remote;
        transport.translated.local_port = to.remote_port;
        rewrite::flow(ctx, ip, kind, transport, client.opposite())?;
        if ip.is_fragment() {
            fragments::remember(ip, &to.remote);
        }
    }
    if from.local_port != to.local_port {
        transport.flow = *from;
        transport.translated = *from;
        transport.translated.local_port = to.local_port;
        rewrite::flow(ctx, ip, kind, transport, client)?;
    }
    Ok(())
}
