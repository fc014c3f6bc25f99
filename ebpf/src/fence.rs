//! What a pod may send. For IPv4 the kernel checks its source, but for IPv6 it has no way to.

use aya_ebpf::programs::TcContext;
use eniac_common::DropReason;

use crate::packet::{self, Ip, Side};
use crate::version::Version;
use crate::{CONTINUE, Verdict, branch, maps};

/// On any pod's veth, for a frame that is about to take the stack.
#[inline(always)]
pub fn from_pod<A: Version>(ctx: &TcContext) -> Verdict {
    let (link, Some(rooms)) = (packet::skb(ctx).ifindex, A::rooms()) else {
        return Err(DropReason::RewriteFailed);
    };
    // The kernel takes a frame of VLAN 0 as if it had no tag.
    let is_ip = packet::has_ethertype::<A>(ctx) && rooms.ip.read_tagged_frame(ctx);
    if is_ip {
        check_addresses(&rooms.ip, link)?;
    } else if is_disguised::<A>(ctx) {
        return Err(DropReason::ForgedSource);
    }
    match maps::strict_pod_on(link) {
        Some(own) => branch::strict::from_pod(ctx, is_ip.then_some(&rooms.ip), own),
        None => Ok(CONTINUE),
    }
}

#[inline(always)]
fn check_addresses<A: Version>(ip: &Ip<A>, link: u32) -> Result<(), DropReason> {
    let (source, destination) = (ip.address(Side::Source).widened(), ip.address(Side::Destination));
    if A::IS_IPV6 && !source.stays_on_link() && !maps::ipv6_on(link).is_some_and(|own| own.is(&source)) {
        return Err(DropReason::ForgedSource);
    }
    // Nothing would translate it on the way to a neighbour, whose answer could then not come back.
    let stays_untranslated = || maps::pod(destination).is_some_and(|pod| pod.branch.strict_veth == 0);
    let is_astray =
        destination.is_for_egress() || (ip.address(Side::Source).is_for_egress() && stays_untranslated());
    if is_astray { Err(DropReason::EgressOnly) } else { Ok(()) }
}

/// The kernel would take further tags of VLAN 0 off too, and find a packet that was never checked.
#[inline(always)]
fn is_disguised<A: Version>(ctx: &TcContext) -> bool {
    A::IS_IPV6 || packet::is_tag(packet::skb(ctx).protocol as u16)
}
