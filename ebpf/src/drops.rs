//! Reports the packets that a tc program drops.

use core::hint::cold_path;

use aya_ebpf::bindings::{__sk_buff, TC_ACT_SHOT};
use aya_ebpf::programs::TcContext;
use aya_log_ebpf::debug;
use eniac_common::DropReason;

use crate::ethernet::ETHERNET_LEN;
use crate::verdict::Verdict;
use crate::version::{V4, Version};
use crate::{accounting, maps, monitor, packet};

/// Returns the verdict's tc action. A drop is reported first.
#[inline(always)]
pub fn to_tc_action(ctx: &TcContext, verdict: Verdict) -> i32 {
    verdict.unwrap_or_else(|reason| {
        cold_path();
        report_drop(ctx.skb.skb, reason)
    })
}

/// Counts, records and logs a drop, and returns `TC_ACT_SHOT`. This is a [global function](crate::verifier).
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn report_drop(skb: *mut __sk_buff, reason: DropReason) -> i32 {
    let ctx = &TcContext::new(skb);
    maps::count_drop(reason);
    monitor::record(ctx, reason);
    accounting::drops::in_tc(skb, reason);
    let mut addresses = [[0u8; 4]; 2];
    if packet::has_ethertype::<V4>(ctx) {
        packet::load(ctx, ETHERNET_LEN + V4::SOURCE_OFFSET, &mut addresses);
    }
    let [source, destination] = addresses;
    debug!(ctx, "dropped {:i} > {:i}, reason {}", source, destination, reason as u32);
    core::hint::black_box(TC_ACT_SHOT)
}
