//! Whether a packet left the way that its route says. A copy that netfilter has sent to a mirror did not.

use aya_ebpf::bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS, bpf_fib_lookup as Lookup};
use aya_ebpf::helpers::bpf_fib_lookup;
use aya_ebpf::programs::TcContext;
use eniac_common::LinkKind;

use super::learn::Transit;
use crate::maps;
use crate::version::Version;

/// Any ENI will do for an ENI, since `to_eni` chooses among them.
#[inline(always)]
pub fn leads_here<A: Version>(ctx: &TcContext, transit: &Transit<A>) -> bool {
    // SAFETY: zero is valid for every field.
    let mut lookup: Lookup = unsafe { core::mem::zeroed() };
    lookup.l4_protocol = transit.out.crossing.protocol as u8;
    (lookup.sport, lookup.dport) =
        (transit.came.crossing.source_port.to_be(), transit.out.crossing.destination_port.to_be());
    lookup.ifindex = transit.came.crossing.ifindex;
    // With a length, the helper leaves the packet's own alone.
    lookup.__bindgen_anon_1.tot_len = 1;
    A::set_route(
        &mut lookup,
        &transit.came.crossing.source,
        &transit.out.crossing.destination,
        transit.came.tos,
    );
    // SAFETY: the helper reads and writes only the structure that it is given.
    let found = unsafe { bpf_fib_lookup(ctx.skb.skb.cast(), &raw mut lookup, size_of::<Lookup>() as i32, 0) };
    [BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LKUP_RET_NO_NEIGH].contains(&(found as u32))
        && match transit.to {
            LinkKind::Pod => lookup.ifindex == transit.out.crossing.ifindex,
            LinkKind::Eni => maps::eni(lookup.ifindex).is_some(),
        }
}
