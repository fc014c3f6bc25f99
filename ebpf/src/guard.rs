//! Dropping what a card should not take in, before the stack spends anything on it.

use aya_ebpf::helpers::bpf_xdp_get_buff_len;
use aya_ebpf::programs::{TcContext, XdpContext};
use eniac_common::{AddressUse, DropReason, Guard};

use crate::packet::{self, ETHERNET_LEN, Frame};
use crate::version::{V4, V6, Version};
use crate::{budget, maps};

#[inline(always)]
pub fn in_xdp(ctx: &XdpContext) -> Result<(), DropReason> {
    let Some(eni) = maps::eni(ctx.ifindex()).filter(|eni| eni.guard == Guard::Xdp) else {
        return Ok(());
    };
    let mut ethertype = 0u16;
    if !ctx.load(ETHERNET_LEN - 2, &mut ethertype) || !packet::is_ip(ethertype) {
        return Ok(());
    }
    if ethertype == V4::ETHERTYPE.to_be() {
        check_held::<V4>(ctx)?;
    } else if ethertype == V6::ETHERTYPE.to_be() {
        check_held::<V6>(ctx)?;
    }
    // SAFETY: the helper takes the context alone.
    budget::receive(eni, unsafe { bpf_xdp_get_buff_len(ctx.ctx) } as u32)
}

/// The ingress budget holds here too where there is no guard.
#[inline(always)]
pub fn in_tc<A: Version>(ctx: &TcContext) -> Result<(), DropReason> {
    let skb = packet::skb(ctx);
    let Some(eni) = maps::eni(skb.ifindex).filter(|eni| eni.guard != Guard::Xdp) else { return Ok(()) };
    if eni.guard == Guard::Tc && packet::is_of::<A>(ctx) {
        check_held::<A>(ctx)?;
    }
    if packet::is_ip(skb.protocol as u16) { budget::receive(eni, skb.wire_len) } else { Ok(()) }
}

/// An address that is not known to be of the pool may be anyone's.
#[inline(always)]
fn check_held<A: Version>(frame: &impl Frame) -> Result<(), DropReason> {
    let mut address = A::UNSPECIFIED;
    let is_unheld = frame.load(ETHERNET_LEN + A::DESTINATION_OFFSET, &mut address)
        && maps::pod(address).is_none()
        && maps::owned_address(address).is_some_and(|owned| owned.used_by == AddressUse::Pods);
    if is_unheld { Err(DropReason::Unheld) } else { Ok(()) }
}
