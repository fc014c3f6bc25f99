//! eniac's tc programs. `docs/architecture.md` follows a packet through them.
#![no_std]
#![no_main]
#![expect(clippy::needless_borrows_for_generic_args, reason = "a key that is passed by value is copied")]

mod cache;
mod clock;
mod egress;
mod ingress;
mod maps;
mod nat;
mod packet;
mod rewrite;
mod tag;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use aya_log_ebpf::debug;
use eniac_common::{Config, DropReason, LinkKind};

use crate::packet::{Ip, Side};
use crate::tag::Tag;

/// Any other verdict would hide the packet from the filters behind ours.
const CONTINUE: i32 = TC_ACT_UNSPEC;

/// On each ENI, after netfilter: picks the ENI that may send the packet, and translates flows to outside.
#[classifier]
pub fn to_eni(ctx: TcContext) -> i32 {
    let tag = Tag::take_from(&ctx);
    if tag.is_hit() {
        return CONTINUE;
    }
    let verdict = match tag.is_steered() {
        true => Ok(egress::check_macs(&ctx, tag)),
        false => with_ip(&ctx, |ip, config| egress::steer(&ctx, ip, config, tag)),
    };
    conclude(&ctx, unless_decided(verdict, || cache::leave(&ctx, LinkKind::Eni, tag).map(|()| CONTINUE)))
}

/// On each ENI, before netfilter: undoes the translation, and notes flows opened from outside.
#[classifier]
pub fn from_eni(ctx: TcContext) -> i32 {
    let receive = || with_ip(&ctx, |ip, config| ingress::receive(&ctx, ip, config));
    conclude(&ctx, unless_decided(cache::enter(&ctx, LinkKind::Eni), receive))
}

/// On a pod's veth, for the flow cache alone.
#[classifier]
pub fn from_pod(ctx: TcContext) -> i32 {
    conclude(&ctx, cache::enter(&ctx, LinkKind::Pod))
}

/// On a pod's veth, for the flow cache alone.
#[classifier]
pub fn to_pod(ctx: TcContext) -> i32 {
    conclude(&ctx, cache::leave(&ctx, LinkKind::Pod, Tag::take_from(&ctx)).map(|()| CONTINUE))
}

type Verdict = Result<i32, DropReason>;

#[inline(always)]
fn unless_decided(verdict: Verdict, next: impl FnOnce() -> Verdict) -> Verdict {
    if verdict == Ok(CONTINUE) { next() } else { verdict }
}

#[inline(always)]
fn with_ip(ctx: &TcContext, hook: impl FnOnce(&Ip, &Config) -> Verdict) -> Verdict {
    let mut ip = Ip::default();
    match maps::config() {
        Some(config) if ip.read_frame(ctx) => hook(&ip, config),
        _ => Ok(CONTINUE),
    }
}

#[inline(always)]
fn conclude(ctx: &TcContext, verdict: Verdict) -> i32 {
    verdict.unwrap_or_else(|reason| {
        report_drop(ctx, reason);
        TC_ACT_SHOT
    })
}

#[inline(never)]
fn report_drop(ctx: &TcContext, reason: DropReason) {
    maps::count_drop(reason);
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
