//! Holding a card's IP traffic to a rate. Each packet moves the card's meter on by the time that it takes at that rate.

use aya_ebpf::helpers::{bpf_ktime_get_ns, bpf_skb_set_tstamp};
use aya_ebpf::programs::TcContext;
use eniac_common::{DropReason, Eni, EniRole, SECOND_NS};

use crate::maps::{self, EGRESS_METERS, INGRESS_METERS, Meters};
use crate::{atomic, packet};

const MILLISECOND_NS: u64 = SECOND_NS / 1000;
const BPF_SKB_TSTAMP_DELIVERY_MONO: u32 = 1;

/// How far a meter may be from the present.
#[derive(Clone, Copy)]
struct Slack {
    /// Unused time that is saved up for a burst.
    behind_ns: u64,
    /// The longest that a packet is made to wait.
    ahead_ns: u64,
}

/// TCP meets a burst of drops with a timeout of 200 ms. With less saved up than that, it would miss the budget.
const POLICED: Slack = Slack { behind_ns: 250 * MILLISECOND_NS, ahead_ns: 0 };
const PACED: Slack = Slack { behind_ns: 2 * MILLISECOND_NS, ahead_ns: 50 * MILLISECOND_NS };

/// For a packet that is about to leave by this link.
#[inline(always)]
pub fn send(ctx: &TcContext) -> Result<(), DropReason> {
    let skb = packet::skb(ctx);
    let Some(eni) = maps::eni(skb.ifindex).filter(|eni| eni.role != EniRole::Foreign) else { return Ok(()) };
    let Some(card) = maps::card(eni.card).filter(|_| packet::is_ip(skb.protocol as u16)) else {
        return Ok(());
    };
    let slack = if card.paced { PACED } else { POLICED };
    let due = charge(&EGRESS_METERS, eni, card.egress_budget, skb.wire_len, slack)?;
    // The sender may be pacing itself too.
    if due > skb.tstamp {
        // SAFETY: the helper takes the context and two numbers.
        unsafe { bpf_skb_set_tstamp(ctx.skb.skb, due, BPF_SKB_TSTAMP_DELIVERY_MONO) };
    }
    Ok(())
}

#[inline(always)]
pub fn receive(eni: &Eni, bytes: u32) -> Result<(), DropReason> {
    match maps::card(eni.card).filter(|_| eni.role != EniRole::Foreign) {
        Some(card) => charge(&INGRESS_METERS, eni, card.ingress_budget, bytes, POLICED).map(drop),
        None => Ok(()),
    }
}

/// Returns when the packet is due, or 0 for at once.
#[inline(always)]
fn charge(meters: &Meters, eni: &Eni, budget: u64, bytes: u32, slack: Slack) -> Result<u64, DropReason> {
    let Some(meter) = meters.get_ptr_mut(eni.card.into()).filter(|_| budget != 0) else { return Ok(0) };
    let cost_ns = (u64::from(bytes) * 8 * SECOND_NS + budget / 2) / budget;
    // SAFETY: the meter is the map's for good, and its fields are aligned words. A store that races with
    // another CPU's addition forgives one packet, and only while the card is below its budget.
    unsafe {
        let (now, busy_until) = (bpf_ktime_get_ns(), &raw mut (*meter).busy_until_ns);
        let due = busy_until.read_volatile();
        if due > now + slack.ahead_ns {
            atomic::add(&raw mut (*meter).dropped, 1);
            return Err(DropReason::OverBudget);
        }
        if due + slack.behind_ns < now {
            busy_until.write_volatile(now - slack.behind_ns + cost_ns);
        } else {
            atomic::add(busy_until, cost_ns);
        }
        Ok(if due > now { due } else { 0 })
    }
}
