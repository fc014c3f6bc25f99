//! The source check: a pod may send only from its own addresses. The kernel's reverse-path filter checks IPv4 sources,
//! but Linux has no such filter for IPv6.

use aya_ebpf::programs::TcContext;
use eniac_common::DropReason;

use crate::packet::{self, Ip, Side};
use crate::verdict::{CONTINUE, Verdict};
use crate::version::Version;
use crate::{branch, ethernet, maps, packet_scratch, teams};

/// Checks a frame that a pod has sent and that is about to take the stack path. It then applies strict mode, or the
/// rules for teams.
#[inline(always)]
pub fn from_pod<A: Version>(ctx: &TcContext) -> Verdict {
    let ifindex = packet::skb(ctx).ifindex();
    // SAFETY: nothing that this function calls borrows the IP header.
    let Some(ip) = (unsafe { packet_scratch::ip_header::<A>() }) else {
        return Err(DropReason::RewriteFailed);
    };
    // Tagged frames are checked too, because the kernel treats a frame of VLAN 0 as untagged: see
    // `__netif_receive_skb_core()` in net/core/dev.c.
    let is_ip = packet::has_ethertype::<A>(ctx) && ip.read_tagged_frame(ctx);
    if is_ip {
        check_addresses(ip, ifindex)?;
    } else if could_evade_check::<A>(ctx) {
        return Err(DropReason::ForgedSource);
    }
    match (maps::strict_pod_by_veth(ifindex), maps::config()) {
        (Some(own), _) => branch::strict::from_pod(ctx, is_ip.then_some(&*ip), own),
        (None, Some(config)) if config.teams && is_ip => teams::isolation::from_pod(ctx, ip, config),
        _ => Ok(CONTINUE),
    }
}

#[inline(always)]
fn check_addresses<A: Version>(ip: &Ip<A>, ifindex: u32) -> Result<(), DropReason> {
    let source = ip.address(Side::Source).to_address();
    let destination = ip.address(Side::Destination);
    if A::IS_IPV6
        && !source.stays_on_link()
        && !maps::pod_ipv6_by_veth(ifindex).is_some_and(|own| own.is(&source))
    {
        return Err(DropReason::ForgedSource);
    }
    // A single-stack pod has an egress-only address in the family that it lacks, which works only through SNAT. A
    // packet from such an address to a pod on this node would not be translated, so the reply could not return. A
    // strict-mode pod is the exception, because packets to it go through the VPC.
    let stays_untranslated = || maps::pod(destination).is_some_and(|pod| pod.branch.strict_veth == 0);
    let misuses_egress_only =
        destination.is_egress_only() || (ip.address(Side::Source).is_egress_only() && stays_untranslated());
    if misuses_egress_only { Err(DropReason::EgressOnly) } else { Ok(()) }
}

/// Whether a frame that could not be parsed must be dropped: it is malformed IPv6, or has a nested VLAN tag. The kernel
/// strips nested tags of VLAN 0 (`__netif_receive_skb_core()` in net/core/dev.c), and would then forward a packet that
/// was never checked.
#[inline(always)]
fn could_evade_check<A: Version>(ctx: &TcContext) -> bool {
    A::IS_IPV6 || ethernet::is_vlan(packet::skb(ctx).protocol() as u16)
}
