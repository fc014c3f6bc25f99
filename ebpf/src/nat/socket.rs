//! Asks the kernel whether a flow has a socket.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::helpers::{bpf_sk_lookup_tcp, bpf_sk_lookup_udp, bpf_sk_release};
use eniac_common::{Flow, Protocol};

use crate::packet_scratch;
use crate::socket_tuple::SocketTuple;
use crate::version::Version;

/// The namespace id that selects the network namespace of the packet's link.
pub const THIS_NAMESPACE: i32 = -1;

/// Whether a socket in the namespace `netns` is connected from the flow's local end to its remote end.
#[inline(always)]
pub fn is_connected<A: Version>(skb: *mut __sk_buff, flow: &Flow, netns: i32) -> bool {
    // SAFETY: only this function borrows this part of the scratch memory.
    let Some(tuple) = (unsafe { packet_scratch::socket_tuple::<A>() }) else { return false };
    // The tuple describes a packet that the socket would receive.
    tuple.source = A::from_address(&flow.remote);
    tuple.destination = A::from_address(&flow.local);
    tuple.source_port = flow.remote_port.to_be();
    tuple.destination_port = flow.local_port.to_be();
    let tuple = core::ptr::from_mut(tuple);
    let length = size_of::<SocketTuple<A>>() as u32;
    // SAFETY: the helpers only read the tuple, and the socket is not read after it is released.
    unsafe {
        let socket = match flow.protocol {
            Protocol::Tcp => bpf_sk_lookup_tcp(skb.cast(), tuple.cast(), length, netns as u64, 0),
            Protocol::Udp => bpf_sk_lookup_udp(skb.cast(), tuple.cast(), length, netns as u64, 0),
            _ => return false,
        };
        if socket.is_null() {
            return false;
        }
        // A socket that listens, or is not connected, matches any peer.
        let is_connected = (*socket).dst_port != 0;
        bpf_sk_release(socket.cast());
        is_connected
    }
}
