//! A branch pod's packets on the trunk. Within the node they have no tag, and are like any pod's.

mod arp;
pub mod strict;

use aya_ebpf::helpers::{bpf_skb_change_type, bpf_skb_vlan_pop, bpf_skb_vlan_push};
use aya_ebpf::programs::TcContext;
use eniac_common::{Branch, DropReason, Pod};

use crate::packet::{self, ETHERTYPE_VLAN, Ip, PACKET_HOST, Side};
use crate::version::Version;
use crate::{CONTINUE, Verdict, maps, rewrite};

const ETHERTYPE_ARP: u16 = 0x0806;

/// The last thing that is done to a packet on the trunk. Its source alone chooses the tag, and no pod can forge that.
#[inline(always)]
pub fn send<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> Verdict {
    let Some(Pod { branch, .. }) = maps::pod(ip.address(Side::Source)).filter(|pod| pod.branch.vlan != 0)
    else {
        return Ok(CONTINUE);
    };
    let router =
        maps::vlan_router(branch.vlan).filter(|router| packet::is_same_mac(&router.branch_mac, &branch.mac));
    // The entry is the frame's first twelve bytes as they must be.
    rewrite::store(ctx, 0, router.ok_or(DropReason::NoVlanRouter)?)?;
    // SAFETY: the helper takes the context and two numbers.
    match unsafe { bpf_skb_vlan_push(ctx.skb.skb, ETHERTYPE_VLAN.to_be(), branch.vlan) } {
        0 => Ok(CONTINUE),
        _ => Err(DropReason::RewriteFailed),
    }
}

/// For a tagged frame. One that is not for the pod of its VLAN keeps its tag, and the kernel drops it.
#[inline(always)]
pub fn receive<A: Version>(ctx: &TcContext) -> Verdict {
    if !A::IS_IPV6 && packet::skb(ctx).protocol as u16 == ETHERTYPE_ARP.to_be() {
        return arp::receive(ctx);
    }
    let Some(ip) = A::rooms().map(|rooms| &mut rooms.ip) else { return Ok(CONTINUE) };
    if !packet::has_ethertype::<A>(ctx) || !ip.read_tagged_frame(ctx) {
        return Ok(CONTINUE);
    }
    let Some(branch) = of_this_vlan(ctx, ip.address(Side::Destination)) else { return Ok(CONTINUE) };
    // SAFETY: the helpers take the context and a number. The frame is to the branch's MAC, which is no link's.
    if unsafe { bpf_skb_vlan_pop(ctx.skb.skb) != 0 || bpf_skb_change_type(ctx.skb.skb, PACKET_HOST) != 0 } {
        return Err(DropReason::RewriteFailed);
    }
    Ok(strict::from_vlan(ctx, ip, branch))
}

#[inline(always)]
fn of_this_vlan<A: Version>(ctx: &TcContext, address: A) -> Option<&'static Branch> {
    let vlan = packet::skb(ctx).vlan_tci as u16 & 0xfff;
    maps::pod(address).map(|pod| &pod.branch).filter(|branch| branch.vlan != 0 && branch.vlan == vlan)
}
