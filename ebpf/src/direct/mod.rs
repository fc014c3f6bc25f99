//! The direct path, which forwards a flow from its first packet without the network stack.
//! `docs/internals/direct-path.md` gives the rules.
//!
//! [`enter`] runs for each packet that has missed the flow cache. [`forward`] sends the packet on by its connection
//! record, and gives a busy flow a cache entry. A flow gets its record from [`open`], and [`recheck`] renews the record
//! once a second.
//!
//! An *unusual* packet of a direct flow needs the network stack: it is a fragment, is too large, or has no TTL left.
//! [`unusual`] translates such a packet before the stack, and [`exit`] after it.

mod collisions;
mod exceptions;
pub mod exit;
mod forward;
mod fragments;
pub mod gateway;
mod hops;
mod open;
mod outcome;
mod recheck;
mod record;
mod service;
mod stack_flows;
mod translate;
mod unusual;
mod working_data;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{CacheMode, LinkKind};

pub use self::outcome::NOT_DIRECT;
use self::outcome::{MAY_OPEN, NEEDS_RECHECK, READY, UNUSUAL};
pub use self::working_data::DirectScratch;
use crate::drops::to_tc_action;
use crate::maps;
use crate::verifier::global_function;
use crate::version::Version;

#[inline(always)]
pub fn is_enabled() -> bool {
    maps::direct_control().is_some_and(|control| control.is_enabled)
        && maps::cache_control().is_some_and(|control| control.mode != CacheMode::Off)
}

/// Handles a packet that came in by a link of the kind `from`. Returns [`NOT_DIRECT`], or a tc action. The action is
/// `CONTINUE` for an unusual packet of a direct flow.
///
/// The steps are global functions that do not call each other, so that their BPF stack frames do not add up.
#[inline(always)]
pub fn enter<A: Version>(skb: *mut __sk_buff, from: LinkKind) -> i32 {
    if !maps::direct_control().is_some_and(|control| control.is_enabled) {
        return NOT_DIRECT;
    }
    let mut outcome = direct_forward::<A>(skb, from, false);
    if outcome == MAY_OPEN {
        outcome = direct_open::<A>(skb, from);
    } else if outcome == NEEDS_RECHECK {
        outcome = direct_recheck::<A>(skb);
    }
    if outcome == READY {
        outcome = direct_forward::<A>(skb, from, true);
    }
    match outcome {
        UNUSUAL => direct_unusual::<A>(skb, from),
        MAY_OPEN => NOT_DIRECT,
        outcome => outcome,
    }
}

global_function! {
    direct_forward(skb: *mut __sk_buff, from: LinkKind, is_checked: bool) -> i32
        = forward_body as direct_forward_ipv4, direct_forward_ipv6
}

#[inline(always)]
fn forward_body<A: Version>(skb: *mut __sk_buff, from: LinkKind, is_checked: bool) -> i32 {
    let ctx = &TcContext::new(skb);
    to_tc_action(ctx, forward::forward::<A>(ctx, from, is_checked))
}

global_function! {
    direct_open(skb: *mut __sk_buff, from: LinkKind) -> i32 = open_body as direct_open_ipv4, direct_open_ipv6
}

#[inline(always)]
fn open_body<A: Version>(skb: *mut __sk_buff, from: LinkKind) -> i32 {
    let ctx = &TcContext::new(skb);
    to_tc_action(ctx, open::open::<A>(ctx, from))
}

global_function! {
    direct_recheck(skb: *mut __sk_buff) -> i32 = recheck_body as direct_recheck_ipv4, direct_recheck_ipv6
}

#[inline(always)]
fn recheck_body<A: Version>(skb: *mut __sk_buff) -> i32 {
    let ctx = &TcContext::new(skb);
    to_tc_action(ctx, recheck::recheck::<A>(ctx).map(|()| READY))
}

global_function! {
    direct_unusual(skb: *mut __sk_buff, from: LinkKind) -> i32
        = unusual_body as direct_unusual_ipv4, direct_unusual_ipv6
}

#[inline(always)]
fn unusual_body<A: Version>(skb: *mut __sk_buff, from: LinkKind) -> i32 {
    let ctx = &TcContext::new(skb);
    to_tc_action(ctx, unusual::enter::<A>(ctx, from))
}
