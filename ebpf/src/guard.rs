//! Dropping what a card should not take in, before the stack spends anything on it.

use aya_ebpf::helpers::bpf_xdp_get_buff_len;
use aya_ebpf::programs::{TcContext, XdpContext};
use eniac_common::{AddressUse, DropReason, Guard};

use crate::packet::{self, ETHERNET_LEN, ETHERTYPE_IPV4, Frame, Ip, Side};
use crate::{budget, maps};

#[inline(always)]
pub fn in_xdp(ctx: &XdpContext) -> Result<(), DropReason> {
    let Some(eni) = maps::eni(ctx.ifindex()).filter(|eni| eni.guard == Guard::Xdp) else {
        return Ok(());
    };
    let (mut ethertype, mut destination) = (0u16, [0; 4]);
    if !ctx.load(ETHERNET_LEN - 2, &mut ethertype) || !packet::is_ip(ethertype) {
        return Ok(());
    }
    if ethertype == ETHERTYPE_IPV4.to_be() && ctx.load(ETHERNET_LEN + 16, &mut destination) {
        check_held(destination)?;
    }
    // SAFETY: the helper takes the context alone.
    budget::receive(eni, unsafe { bpf_xdp_get_buff_len(ctx.ctx) } as u32)
}

/// The ingress budget holds here too where there is no guard.
#[inline(always)]
pub fn in_tc(ctx: &TcContext) -> Result<(), DropReason> {
    let skb = packet::skb(ctx);
    let Some(eni) = maps::eni(skb.ifindex).filter(|eni| eni.guard != Guard::Xdp) else { return Ok(()) };
    let mut ip = Ip::default();
    if eni.guard == Guard::Tc && ip.read_frame(ctx) {
        check_held(ip.address(Side::Destination))?;
    }
    if packet::is_ip(skb.protocol as u16) { budget::receive(eni, skb.wire_len) } else { Ok(()) }
}

/// An address that is not known to be of the pool may be anyone's.
#[inline(always)]
fn check_held(address: [u8; 4]) -> Result<(), DropReason> {
    let is_unheld = maps::pod(address).is_none()
        && maps::owned_address(address).is_some_and(|owned| owned.used_by == AddressUse::Pods);
    if is_unheld { Err(DropReason::Unheld) } else { Ok(()) }
}
