//! eniac's tc programs. Both sit on every ENI that has IP; `docs/architecture.md` follows a packet through them.
#![no_std]
#![no_main]

mod egress;
mod ingress;
mod maps;
mod nat;
mod packet;
mod rewrite;

use aya_ebpf::bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC};
use aya_ebpf::macros::classifier;
use aya_ebpf::programs::TcContext;
use aya_log_ebpf::debug;
use eniac_common::{Config, DropReason};

use crate::packet::{Ip, Side};

/// Any other verdict would hide the packet from the filters behind ours.
const CONTINUE: i32 = TC_ACT_UNSPEC;

/// After netfilter: picks the ENI that may send the packet, and translates flows to outside.
#[classifier]
pub fn to_eni(ctx: TcContext) -> i32 {
    judge(&ctx, egress::steer)
}

/// Before netfilter: undoes the translation, and notes flows opened from outside.
#[classifier]
pub fn from_eni(ctx: TcContext) -> i32 {
    judge(&ctx, ingress::receive)
}

#[inline(always)]
fn judge(ctx: &TcContext, hook: impl Fn(&TcContext, &Ip, &Config) -> Result<i32, DropReason>) -> i32 {
    let mut ip = Ip::default();
    let Some(config) = maps::config().filter(|_| ip.read_frame(ctx)) else { return CONTINUE };
    match hook(ctx, &ip, config) {
        Ok(verdict) => verdict,
        Err(reason) => {
            maps::count_drop(reason);
            debug!(
                ctx,
                "dropped {:i} > {:i}, reason {}",
                ip.address(Side::Source),
                ip.address(Side::Destination),
                reason as u32
            );
            TC_ACT_SHOT
        }
    }
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 4] = *b"GPL\0";
