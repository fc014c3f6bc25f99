//! Looks a packet up in the kernel's routing table.

use aya_ebpf::bindings::{
    BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_NOT_FWDED, BPF_FIB_LKUP_RET_SUCCESS,
    BPF_FIB_LKUP_RET_UNSUPP_LWT, bpf_fib_lookup as Lookup,
};
use aya_ebpf::helpers::bpf_fib_lookup;
use aya_ebpf::programs::TcContext;

use crate::version::Version;

pub struct RouteQuery<'a, A> {
    /// The link on which the packet came in.
    pub ifindex: u32,
    pub source: &'a A,
    pub destination: &'a A,
    pub protocol: u8,
    pub source_port: u16,
    pub destination_port: u16,
    pub tos: u8,
}

/// The result of a lookup. Every field is always set, because the verifier rejects the uninitialised payload that an
/// enum's variant without data would have.
pub struct Route {
    result: u32,
    pub ifindex: u32,
}

impl Route {
    /// Whether the route forwards the packet by a link for whose ifindex `is_wanted` is true.
    #[inline(always)]
    pub fn leads_to(&self, is_wanted: impl FnOnce(u32) -> bool) -> bool {
        [BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LKUP_RET_NO_NEIGH].contains(&self.result)
            && is_wanted(self.ifindex)
    }

    /// Whether the kernel knows the MAC of the next hop.
    #[inline(always)]
    pub fn is_resolved(&self) -> bool {
        self.result == BPF_FIB_LKUP_RET_SUCCESS
    }

    /// Whether the kernel would not forward the packet. It then usually delivers the packet to the node.
    #[inline(always)]
    pub fn is_local(&self) -> bool {
        self.result == BPF_FIB_LKUP_RET_NOT_FWDED
    }

    /// Whether the route encapsulates the packet.
    #[inline(always)]
    pub fn is_tunnel(&self) -> bool {
        self.result == BPF_FIB_LKUP_RET_UNSUPP_LWT
    }
}

#[inline(always)]
pub fn look_up<A: Version>(ctx: &TcContext, query: RouteQuery<A>) -> Route {
    // SAFETY: zero is valid for every field.
    look_up_into(ctx, query, &mut unsafe { core::mem::zeroed() })
}

/// Like [`look_up`], and leaves the next hop, its MACs and the MTU in `lookup`, which must be zeroed.
#[inline(always)]
pub fn look_up_into<A: Version>(ctx: &TcContext, query: RouteQuery<A>, lookup: &mut Lookup) -> Route {
    lookup.l4_protocol = query.protocol;
    lookup.sport = query.source_port.to_be();
    lookup.dport = query.destination_port.to_be();
    lookup.ifindex = query.ifindex;
    // Given a length, the helper does not check the packet's real length against the MTU: see `bpf_skb_fib_lookup()` in
    // net/core/filter.c.
    lookup.__bindgen_anon_1.tot_len = 1;
    A::set_route(lookup, query.source, query.destination, query.tos);
    // SAFETY: the helper reads and writes only the structure that it is given.
    let result = unsafe { bpf_fib_lookup(ctx.skb.skb.cast(), lookup, size_of::<Lookup>() as i32, 0) };
    Route { result: result as u32, ifindex: lookup.ifindex }
}
