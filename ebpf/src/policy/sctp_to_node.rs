//! Network policy for a pod's SCTP association with the node itself, directly or through a Service.
//!
//! SCTP runs no socket lookup program, so the association is judged when the node answers the pod's INIT. An INIT
//! carries no data and creates no state, and the pod cannot go on without the cookie in the INIT ACK (RFC 9260, 5.1).
//!
//! The pod can then send to the same association at any of the node's addresses (RFC 9260, 6.4), and the node need not
//! answer from that address. So the association has a second record, with the unspecified address in place of the
//! node's. That record holds no verdict. It shows that no DNAT will send such a packet elsewhere, so that `from_pod` can
//! judge it.

use aya_ebpf::bindings::{__sk_buff, bpf_sock};
use aya_ebpf::helpers::bpf_sk_fullsock;
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, DropReason, End, Owner, PolicyState, Protocol};

use super::check::{Check, Contents};
use super::record;
use crate::packet::{self, Ip, Side};
use crate::route::{self, RouteQuery};
use crate::version::Version;
use crate::{connections, maps};

const INIT: u8 = 1;
const SACK: u8 = 3;
/// The ICMP type and code with which a node answers if it has not loaded the SCTP module (RFC 792, and RFC 4443, 3.4).
const PROTOCOL_UNREACHABLE: [u8; 2] = [3, 2];
const UNRECOGNIZED_NEXT_HEADER: [u8; 2] = [4, 1];
const COMMON_HEADER_LEN: u32 = 12;
const SOCK_RAW: u32 = 3;

/// Reads a field of a socket. The verifier accepts only a plain load of each field, at a constant offset.
macro_rules! field {
    ($socket:ident.$($field:tt)+) => {
        // SAFETY: the packet holds a reference to its socket until the program returns.
        unsafe { (&raw const (*$socket).$($field)+).read_volatile() }
    };
}

/// Whether the node's packet answers a pod's SCTP packet. Any SCTP packet but an INIT does, such as an INIT ACK or an
/// ABORT. Other ICMP errors are not answers, since they may be about an association that the node only forwards.
#[inline(always)]
pub fn is_answer<A: Version>(ctx: &TcContext, ip: &Ip<A>, contents: Contents) -> bool {
    if contents == Contents::Error {
        let mut type_and_code = 0_u16;
        packet::load(ctx, ip.payload, &mut type_and_code);
        let refusal = if A::IS_IPV6 { UNRECOGNIZED_NEXT_HEADER } else { PROTOCOL_UNREACHABLE };
        return type_and_code == u16::from_ne_bytes(refusal);
    }
    contents == Contents::Flow && first_chunk_type(ctx, ip) != INIT
}

#[inline(always)]
fn first_chunk_type<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> u8 {
    let mut chunk_type = 0;
    packet::load(ctx, ip.payload + COMMON_HEADER_LEN, &mut chunk_type);
    chunk_type
}

/// Judges the association that the node's answer belongs to, and stores its verdict. This borrows the [`Check`].
#[inline(always)]
pub fn judge_answer<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> Result<(), DropReason> {
    describe_association(ctx.skb.skb, ip);
    let verdict = record::judge_new();
    // A SACK shows that the association is open already. With a record of the denial, `from_pod` drops its data.
    if verdict.is_ok() || first_chunk_type(ctx, ip) == SACK {
        record::store()?;
        record_any_path::<A>(ctx)?;
    }
    verdict
}

/// Creates or refreshes the second record of the pod's association, if the node's packet is from an SCTP socket. This
/// borrows the [`Check`], and changes its flow.
#[inline(always)]
pub fn record_any_path<A: Version>(ctx: &TcContext) -> Result<(), DropReason> {
    // SAFETY: the reference is not used once `store_as_answered` has run.
    let check = unsafe { Check::current() }?;
    if check.flow.protocol != Protocol::Sctp {
        return Ok(());
    }
    let socket = sctp_socket(ctx);
    if socket.is_null() {
        return Ok(());
    }
    check.flow.remote = A::UNSPECIFIED.to_address();
    check.flow.remote_port = field!(socket.src_port) as u16;
    check.sender = End::Local;
    check.state = PolicyState::default();
    record::store_as_answered()
}

/// Whether the pod's packet has the ports of an association that it has with the node. This changes `Check::key`.
#[inline(always)]
pub fn has_association<A: Version>(check: &mut Check) -> bool {
    check.key = check.flow;
    check.key.remote = A::UNSPECIFIED.to_address();
    // SAFETY: the reference to the record is discarded at once, and the caller holds no other.
    unsafe { connections::get_unexpired(Owner::Pod, &check.key) }.is_some()
}

/// Turns the [`Check`] of the answer into that of the pod's INIT. Netfilter has given the answer the source that the pod
/// dialled, which may be a Service's. The socket that sent it has the real server.
#[inline(never)]
fn describe_association<A: Version>(skb: *mut __sk_buff, ip: &Ip<A>) {
    let ctx = &TcContext::new(skb);
    let is_from_node_address = is_node_address(ctx, ip);
    // SAFETY: nothing that this function calls from here on borrows the check.
    let Ok(check) = (unsafe { Check::current() }) else { return };
    let Check { query, flow, .. } = check;
    query.protocol = Protocol::Sctp as u32;
    query.client = flow.local;
    query.client_port = flow.local_port;
    query.server = flow.remote;
    query.server_port = flow.remote_port;
    let socket = sctp_socket(ctx);
    if !socket.is_null() {
        query.server_port = field!(socket.src_port) as u16;
        let is_translated = !is_from_node_address || query.server_port != flow.remote_port;
        if is_translated && !read_bound_address::<A>(socket, &mut query.server) {
            query.server = primary_address::<A>();
        }
    } else if !is_from_node_address {
        // Nothing shows the Service's endpoint: the port is closed, or its program uses a raw socket.
        check.contents = Contents::Unreadable;
    }
    check.state.has_origin = query.server_port != flow.remote_port || !query.server.is(&flow.remote);
    check.sender = End::Local;
}

#[inline(always)]
fn is_node_address<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> bool {
    let query = RouteQuery {
        ifindex: packet::skb(ctx).ifindex(),
        source: &ip.address(Side::Destination),
        destination: &ip.address(Side::Source),
        protocol: ip.protocol(),
        source_port: 0,
        destination_port: 0,
        tos: 0,
    };
    route::look_up(ctx, query).is_local()
}

/// Returns the packet's socket if it is one of the kernel's SCTP sockets, and otherwise null. The socket that answers
/// for closed ports has no port, and does not count: see `sctp_ootb_pkt_new()` in net/sctp/sm_statefuns.c.
#[inline(always)]
fn sctp_socket(ctx: &TcContext) -> *mut bpf_sock {
    // SAFETY: the context is valid until the program returns, and the helper gets a socket that is not null.
    let socket = unsafe {
        let socket = (&raw const (*ctx.skb.skb).__bindgen_anon_2.sk).read_volatile();
        if socket.is_null() { socket } else { bpf_sk_fullsock(socket) }
    };
    let is_sctp = !socket.is_null()
        && field!(socket.protocol) == Protocol::Sctp as u32
        && field!(socket.type_) != SOCK_RAW
        && field!(socket.src_port) != 0;
    if is_sctp { socket } else { core::ptr::null_mut() }
}

/// Returns false if the socket listens on every address.
#[inline(always)]
fn read_bound_address<A: Version>(socket: *mut bpf_sock, into: &mut Address) -> bool {
    if A::IS_IPV6 {
        *into = Address::from_words([
            field!(socket.src_ip6[0]),
            field!(socket.src_ip6[1]),
            field!(socket.src_ip6[2]),
            field!(socket.src_ip6[3]),
        ]);
        return !into.is(&Address::NONE);
    }
    let address = field!(socket.src_ip4);
    *into = Address::v4(address.to_ne_bytes());
    address != 0
}

/// Returns the address that a host-network pod has as a Service's endpoint.
#[inline(always)]
fn primary_address<A: Version>() -> Address {
    if A::IS_IPV6 {
        maps::families().map_or(Address::NONE, |families| families.ipv6_node)
    } else {
        maps::config().map_or(Address::NONE, |config| config.node_address)
    }
}
