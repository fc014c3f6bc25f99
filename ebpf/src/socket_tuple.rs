//! The argument of the helpers that look up a socket.

/// The helpers' `bpf_sock_tuple` for one family. They infer the family from its size: see `__bpf_skc_lookup()` in
/// net/core/filter.c.
#[repr(C)]
pub struct SocketTuple<A> {
    pub source: A,
    pub destination: A,
    pub source_port: u16,
    pub destination_port: u16,
}
