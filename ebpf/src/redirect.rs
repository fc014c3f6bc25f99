//! Redirects a packet to an ENI, with that ENI's gateway as the next hop.

use aya_ebpf::bindings::bpf_redir_neigh;
use aya_ebpf::helpers::bpf_redirect_neigh;
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, Eni};

use crate::tag::Tag;
use crate::verdict::CONTINUE;
use crate::version::Version;
use crate::{maps, packet};

/// Puts `tag` on the packet and redirects the packet to the ENI whose ifindex is `out_ifindex`.
#[inline(always)]
pub fn redirect_to_eni<A: Version>(ctx: &TcContext, out_ifindex: u32, tag: Tag) -> Result<i32, DropReason> {
    // The ENI is checked first, because a redirect fails only after the program has returned (`skb_do_redirect()` in
    // net/core/filter.c), and nothing would count that drop.
    maps::eni(out_ifindex)
        .filter(|eni| eni.up)
        .map(|eni| redirect::<A>(ctx, out_ifindex, eni, tag))
        .ok_or(DropReason::EniDown)
}

/// Redirects a packet again if an earlier redirect left it with the wrong MACs.
///
/// On Linux 6.1 at least, a redirected packet that had to wait for ARP gets the MACs of the link to which it
/// was first routed: see `__neigh_update()` in net/core/neighbour.c. The gateway's MAC is known by now, so the second
/// redirect sets them correctly.
#[inline(always)]
pub fn check_macs<A: Version>(ctx: &TcContext, tag: Tag) -> i32 {
    let ifindex = packet::skb(ctx).ifindex();
    match maps::eni(ifindex) {
        Some(eni) if !packet::is_sent_from(ctx, &eni.mac) => redirect::<A>(ctx, ifindex, eni, tag),
        _ => CONTINUE,
    }
}

#[inline(always)]
fn redirect<A: Version>(ctx: &TcContext, ifindex: u32, eni: &Eni, tag: Tag) -> i32 {
    redirect_to_neighbour(ctx, ifindex, &A::gateway(eni), tag)
}

/// Puts `tag` on the packet and redirects the packet to a neighbour, whose MAC the kernel finds.
#[inline(always)]
pub fn redirect_to_neighbour<A: Version>(ctx: &TcContext, ifindex: u32, neighbour: &A, tag: Tag) -> i32 {
    tag.put_on(ctx);
    // SAFETY: zero is valid for every field, and the helper only reads the structure that it is given.
    let verdict = unsafe {
        let mut next_hop: bpf_redir_neigh = core::mem::zeroed();
        neighbour.set_as_next_hop(&mut next_hop);
        bpf_redirect_neigh(ifindex, &raw mut next_hop, size_of::<bpf_redir_neigh>() as i32, 0)
    };
    verdict as i32
}
