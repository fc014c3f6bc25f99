//! eniac's tc and XDP programs. `docs/architecture.md` follows a packet through them.
#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![expect(internal_features, reason = "an atomic addition is to be had in no other way")]
#![expect(clippy::needless_borrows_for_generic_args, reason = "a key that is passed by value is copied")]

mod atomic;
mod branch;
mod budget;
mod cache;
mod clock;
mod egress;
mod guard;
mod ingress;
mod maps;
mod monitor;
mod nat;
mod packet;
mod rewrite;
mod scratch;
mod tag;

use core::hint::cold_path;

use aya_ebpf::bindings::{__sk_buff, TC_ACT_SHOT, TC_ACT_UNSPEC, xdp_action};
use aya_ebpf::macros::{classifier, xdp};
use aya_ebpf::programs::{TcContext, XdpContext};
use aya_log_ebpf::debug;
use eniac_common::{Config, DropReason, LinkKind};

use crate::packet::{Ip, Side};
use crate::tag::{Stage, Tag};

/// Any other verdict would hide the packet from the filters behind ours.
const CONTINUE: i32 = TC_ACT_UNSPEC;

/// On each ENI, after netfilter: picks the ENI that may send the packet, and translates flows to outside.
#[classifier]
pub fn to_eni(ctx: TcContext) -> i32 {
    let tag = Tag::take_from(&ctx);
    if tag.is_at(Stage::Hit) {
        return depart(&ctx);
    }
    cold_path();
    let mut verdict = if tag.is_at(Stage::Routed) { CONTINUE } else { egress::check_macs(&ctx, tag) };
    if verdict == CONTINUE && !tag.is_at(Stage::Steered) {
        verdict = steer(ctx.skb.skb, tag);
    }
    if verdict == CONTINUE {
        verdict = leave(&ctx, LinkKind::Eni, tag);
    }
    if verdict == CONTINUE { depart(&ctx) } else { verdict }
}

/// On each ENI, before netfilter: undoes the translation, and notes flows opened from outside.
#[classifier]
pub fn from_eni(ctx: TcContext) -> i32 {
    let verdict = arrive(&ctx);
    if verdict != CONTINUE {
        cold_path();
        return verdict;
    }
    match cache::enter(&ctx, LinkKind::Eni) {
        Ok(CONTINUE) => receive(ctx.skb.skb),
        verdict => conclude(&ctx, verdict),
    }
}

/// In the driver of a guarded ENI. Without `frags`, no driver would take it at a jumbo MTU.
#[xdp(frags)]
pub fn guard_eni(ctx: XdpContext) -> u32 {
    guard::in_xdp(&ctx).map_or_else(
        |reason| {
            maps::count_drop(reason);
            monitor::record(&ctx, reason);
            xdp_action::XDP_DROP
        },
        |()| xdp_action::XDP_PASS,
    )
}

/// On a pod's veth, for the flow cache and for strict branch pods.
#[classifier]
pub fn from_pod(ctx: TcContext) -> i32 {
    match cache::enter(&ctx, LinkKind::Pod) {
        Ok(CONTINUE) if has_branches() => from_strict(ctx.skb.skb),
        verdict => conclude(&ctx, verdict),
    }
}

/// On a pod's veth, for the same two.
#[classifier]
pub fn to_pod(ctx: TcContext) -> i32 {
    let tag = Tag::take_from(&ctx);
    let verdict = if has_branches() && !tag.is_at(Stage::Hit) { to_strict(ctx.skb.skb) } else { CONTINUE };
    if verdict == CONTINUE { leave(&ctx, LinkKind::Pod, tag) } else { verdict }
}

type Verdict = Result<i32, DropReason>;

#[inline(always)]
fn leave(ctx: &TcContext, to: LinkKind, tag: Tag) -> i32 {
    tag.note().map_or(CONTINUE, |serial| observe(ctx.skb.skb, to, serial))
}

/// For a packet that is sure to leave by this ENI.
#[inline(always)]
fn depart(ctx: &TcContext) -> i32 {
    let Some(config) = maps::config().filter(|config| config.limiting || config.trunk_ifindex != 0) else {
        return CONTINUE;
    };
    cold_path();
    match if config.limiting { limit_egress(ctx.skb.skb) } else { CONTINUE } {
        CONTINUE if config.trunk_ifindex == packet::skb(ctx).ifindex => to_vlan(ctx.skb.skb),
        verdict => verdict,
    }
}

#[inline(always)]
fn arrive(ctx: &TcContext) -> i32 {
    let Some(config) = maps::config().filter(|config| config.limiting || config.trunk_ifindex != 0) else {
        return CONTINUE;
    };
    cold_path();
    let skb = packet::skb(ctx);
    match if config.limiting { limit_ingress(ctx.skb.skb) } else { CONTINUE } {
        CONTINUE if config.trunk_ifindex == skb.ifindex && skb.vlan_present != 0 => from_vlan(ctx.skb.skb),
        verdict => verdict,
    }
}

#[inline(always)]
fn has_branches() -> bool {
    maps::config().is_some_and(|config| config.trunk_ifindex != 0)
}

// These are functions of their own, so that their stacks do not add up, and a packet pays only for those it needs.

#[inline(never)]
fn limit_egress(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    conclude(&ctx, budget::send(&ctx).map(|()| CONTINUE))
}

#[inline(never)]
fn limit_ingress(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    conclude(&ctx, guard::in_tc(&ctx).map(|()| CONTINUE))
}

#[inline(never)]
fn to_vlan(skb: *mut __sk_buff) -> i32 {
    on_stack_path(skb, |ctx, ip, _| branch::send(ctx, ip))
}

#[inline(never)]
fn from_vlan(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    conclude(&ctx, branch::receive(&ctx))
}

#[inline(never)]
fn from_strict(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    conclude(&ctx, branch::strict::from_pod(&ctx))
}

#[inline(never)]
fn to_strict(skb: *mut __sk_buff) -> i32 {
    on_stack_path(skb, |ctx, ip, _| branch::strict::to_pod(ctx, ip))
}

#[inline(never)]
fn steer(skb: *mut __sk_buff, tag: Tag) -> i32 {
    on_stack_path(skb, |ctx, ip, config| egress::steer(ctx, ip, config, tag))
}

#[inline(never)]
fn receive(skb: *mut __sk_buff) -> i32 {
    on_stack_path(skb, ingress::receive)
}

#[inline(never)]
fn observe(skb: *mut __sk_buff, to: LinkKind, serial: u8) -> i32 {
    let ctx = TcContext::new(skb);
    conclude(&ctx, cache::leave(&ctx, to, serial).map(|()| CONTINUE))
}

#[inline(always)]
fn on_stack_path(skb: *mut __sk_buff, hook: impl FnOnce(&TcContext, &Ip, &Config) -> Verdict) -> i32 {
    let (ctx, mut ip) = (TcContext::new(skb), Ip::default());
    match maps::config() {
        Some(config) if ip.read_frame(&ctx) => conclude(&ctx, hook(&ctx, &ip, config)),
        _ => CONTINUE,
    }
}

#[inline(always)]
fn conclude(ctx: &TcContext, verdict: Verdict) -> i32 {
    verdict.unwrap_or_else(|reason| {
        cold_path();
        report_drop(ctx.skb.skb, reason);
        TC_ACT_SHOT
    })
}

#[inline(never)]
fn report_drop(skb: *mut __sk_buff, reason: DropReason) {
    let ctx = &TcContext::new(skb);
    maps::count_drop(reason);
    monitor::record(ctx, reason);
    let mut ip = Ip::default();
    ip.read_frame(ctx);
    let (source, destination) = (ip.address(Side::Source), ip.address(Side::Destination));
    debug!(ctx, "dropped {:i} > {:i}, reason {}", source, destination, reason as u32);
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 4] = *b"GPL\0";
