//! Tells a team's packets for the node's NodePorts from its replies to the node.
//!
//! A probe or a masqueraded client can have a port of the NodePort range too. If its request stayed on the node, so must
//! the reply.

use aya_ebpf::programs::TcContext;
use eniac_common::{Config, Protocol, SECOND_NS, Segment};

use crate::packet::{self, Ip, Side};
use crate::transport::{TcpTail, TransportHead};
use crate::version::Version;
use crate::{clock, maps};

/// The first of Linux's default ephemeral ports, from which a client's port is chosen.
const FIRST_EPHEMERAL_PORT: u16 = 32768;
/// How long after a local client's last packet the pod may answer it. Conntrack keeps a UDP flow for at least as long by
/// default, so such a packet cannot open a new flow to a NodePort.
const REPLY_TIMEOUT_NS: u64 = 30 * SECOND_NS;

/// A flow between a pod and the node.
struct NodeClient {
    /// The key of the map `node_clients`.
    key: [u32; 4],
    pod_port: u16,
}

/// Returns the packet's flow if the end at `node_side` is a port of the node in the NodePort range.
#[inline(always)]
fn read_flow<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    node_side: Side,
    config: &Config,
) -> Option<NodeClient> {
    let protocol = ip.protocol();
    let has_ports = protocol == Protocol::Tcp as u8
        || protocol == Protocol::Udp as u8
        || protocol == Protocol::Sctp as u8;
    let mut head = TransportHead::default();
    let node_address = ip.address(node_side);
    if !has_ports
        || !maps::is_node_owned(node_address)
        || ip.is_later_fragment()
        || !ip.read_head(ctx, &mut head)
    {
        return None;
    }
    let (node_port, pod_port) = match node_side {
        Side::Source => (head.source_port, head.destination_port),
        Side::Destination => (head.destination_port, head.source_port),
    };
    config.node_ports.contains(u16::from_be(node_port)).then(|| NodeClient {
        key: [
            packet::skb(ctx).ifindex(),
            u32::from_ne_bytes(node_address.to_address().ipv4),
            u32::from(node_port) << 16 | u32::from(pod_port),
            u32::from(A::IS_IPV6) << 8 | u32::from(protocol),
        ],
        pod_port: u16::from_be(pod_port),
    })
}

/// Call this for a packet that is delivered to a team's pod, and has not passed the VPC.
#[inline(always)]
pub fn note_local_client<A: Version>(ctx: &TcContext, ip: &Ip<A>) {
    if let Some(client) = maps::config().and_then(|config| read_flow(ctx, ip, Side::Source, config)) {
        // An LRU map makes room for the entry.
        let _ = maps::NODE_CLIENTS.insert(client.key, clock::nanoseconds(), 0);
    }
}

/// Whether a team's pod has sent this packet to one of the node's NodePorts.
#[inline(always)]
pub fn is_from_team_to_node_port<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> bool {
    maps::config().is_some_and(|config| config.teams && is_to_node_port(ctx, ip, config))
        && maps::pod_by_veth(packet::skb(ctx).ifindex()).is_some_and(|sender| sender.pool != 0)
}

/// Whether this packet from a pod is for a NodePort.
#[inline(always)]
pub fn is_to_node_port<A: Version>(ctx: &TcContext, ip: &Ip<A>, config: &Config) -> bool {
    let Some(flow) = read_flow(ctx, ip, Side::Destination, config) else { return false };
    if ip.protocol() == Protocol::Tcp as u8 {
        if !has_any_flag(ctx, ip, Segment::ACK) {
            return true;
        }
        // A TCP server may stay silent for any length of time, but its port is usually not ephemeral.
        if flow.pod_port < FIRST_EPHEMERAL_PORT {
            return false;
        }
    }
    // SAFETY: the value is only copied.
    let last_request = unsafe { maps::NODE_CLIENTS.get(flow.key) }.copied();
    last_request.is_none_or(|time| clock::nanoseconds() > time + REPLY_TIMEOUT_NS)
}

#[inline(always)]
pub fn has_any_flag<A: Version>(ctx: &TcContext, ip: &Ip<A>, flags: u8) -> bool {
    let mut tail = TcpTail::default();
    ip.read_payload(ctx, size_of::<TransportHead>() as u32, &mut tail) && tail.flags & flags != 0
}
