//! Network policy for a pod's SCTP association that a Service leads to the node itself.
//!
//! SCTP runs no socket lookup program, so the association is judged when the node answers the pod's INIT. An INIT
//! carries no data and creates no state, and the pod cannot go on without the cookie in the INIT ACK (RFC 9260, 5.1).

use aya_ebpf::bindings::{__sk_buff, bpf_sock};
use aya_ebpf::helpers::bpf_sk_fullsock;
use aya_ebpf::programs::TcContext;
use eniac_common::{Address, DropReason, End, Protocol};

use super::check::{Check, Contents};
use super::record;
use crate::maps;
use crate::packet::{self, Ip, Side};
use crate::route::{self, RouteQuery};
use crate::version::Version;

pub const INIT: u8 = 1;
pub const INIT_ACK: u8 = 2;
const COMMON_HEADER_LEN: u32 = 12;
const SOCK_RAW: u32 = 3;

/// Reads a field of a socket. The verifier accepts only a plain load of each field, at a constant offset.
macro_rules! field {
    ($socket:ident.$($field:tt)+) => {
        // SAFETY: the packet holds a reference to its socket until the program returns.
        unsafe { (&raw const (*$socket).$($field)+).read_volatile() }
    };
}

/// Returns the type of the packet's first chunk, or 0 if it has none.
#[inline(always)]
pub fn first_chunk<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> u8 {
    let mut chunk_type = 0;
    packet::load(ctx, ip.payload + COMMON_HEADER_LEN, &mut chunk_type);
    chunk_type
}

/// Judges the association that the node's INIT ACK belongs to, and stores its verdict. This borrows the [`Check`].
#[inline(always)]
pub fn judge_init_ack<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> Result<(), DropReason> {
    describe_association(ctx.skb.skb, ip);
    record::judge_new()?;
    record::store()
}

/// Turns the [`Check`] of the INIT ACK into that of the pod's INIT. Netfilter has given the INIT ACK the source that
/// the pod dialled, which may be a Service's. The socket that sent it has the real server.
#[inline(never)]
fn describe_association<A: Version>(skb: *mut __sk_buff, ip: &Ip<A>) {
    let ctx = &TcContext::new(skb);
    let is_from_node_address = is_node_address(ctx, ip);
    // SAFETY: nothing that this function calls from here on borrows the check.
    let Ok(check) = (unsafe { Check::current() }) else { return };
    let Check { query, flow, .. } = check;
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
        // A program that speaks SCTP over a raw socket has no port in the kernel.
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

/// Returns the packet's socket if it is one of the kernel's SCTP sockets, and otherwise null.
#[inline(always)]
fn sctp_socket(ctx: &TcContext) -> *mut bpf_sock {
    // SAFETY: the context is valid until the program returns, and the helper gets a socket that is not null.
    let socket = unsafe {
        let socket = (&raw const (*ctx.skb.skb).__bindgen_anon_2.sk).read_volatile();
        if socket.is_null() { socket } else { bpf_sk_fullsock(socket) }
    };
    let is_sctp = !socket.is_null()
        && field!(socket.protocol) == Protocol::Sctp as u32
        && field!(socket.type_) != SOCK_RAW;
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
