//! Expires cache entries, and computes their fields.

use eniac_common::{FlowAction, FlowKey};

use crate::clock;
use crate::rewrite::fold;
use crate::version::Version;

/// Expires the entry of a packet that takes the stack path. That packet may wait in a queue, and later packets must not
/// overtake it by hitting the cache.
#[inline(always)]
pub fn expire<A: Version>(action: &mut FlowAction<A>) {
    action.expires_ns = clock::nanoseconds();
    // This makes the next packet check the expiry, even within the same kernel tick.
    action.leased_tick = 0;
}

/// Returns the priority that forwarding derives from the TOS: see `ip_forward()` in net/ipv4/ip_forward.c. The constant
/// packs the values of `ip_tos2prio` in net/ipv4/route.c, one in each hex digit.
#[inline(always)]
pub fn priority_of(tos: u8) -> u32 {
    0x4620 >> ((tos >> 3 & 3) * 4) & 0xf
}

/// Returns what a checksum gains when a packet's addresses change from those of `before` to those of `after`.
#[inline(always)]
pub fn address_change<A: Version>(before: &FlowKey<A>, after: &FlowKey<A>) -> u16 {
    change(address_sum(before), address_sum(after))
}

/// Like [`address_change`], for the ports.
#[inline(always)]
pub fn port_change<A: Version>(before: &FlowKey<A>, after: &FlowKey<A>) -> u16 {
    change(port_sum(before), port_sum(after))
}

#[inline(always)]
fn address_sum<A: Version>(flow_key: &FlowKey<A>) -> u16 {
    let sum = |address: A| u32::from(fold(address.sum()));
    fold(sum(flow_key.source) + sum(flow_key.destination))
}

#[inline(always)]
fn port_sum<A: Version>(flow_key: &FlowKey<A>) -> u16 {
    fold(u32::from(flow_key.source_port.to_be()) + u32::from(flow_key.destination_port.to_be()))
}

/// Returns `after` minus `before` in ones' complement, which is 0 if they are equal.
#[inline(always)]
fn change(before: u16, after: u16) -> u16 {
    let change = fold(u32::from(!before) + u32::from(after));
    if change == 0xffff { 0 } else { change }
}
