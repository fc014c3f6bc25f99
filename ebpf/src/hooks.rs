//! The order in which each tc program runs its stages. The documentation in `main.rs` has an overview.
//!
//! Each stage returns a tc action. Any action but `CONTINUE` ends the program.

use core::hint::cold_path;

use aya_ebpf::bindings::{__sk_buff, TC_ACT_SHOT};
use aya_ebpf::programs::TcContext;
use eniac_common::{Config, DropReason, LinkHeader, LinkKind};

use crate::drops::to_tc_action;
use crate::packet::{self, Ip};
use crate::tag::{Stage, Tag};
use crate::verdict::{CONTINUE, Verdict};
use crate::verifier::global_function;
use crate::version::{V4, V6, Version, has_ipv6};
use crate::{
    accounting, branch, budget, cache, direct, egress, guard, ingress, maps, packet_scratch, policy,
    redirect, source_check, teams,
};

/// If a packet is redirected to another ENI, `to_eni` runs again there, and the packet's [`Tag`] says which stages to
/// skip.
#[inline(always)]
pub fn to_eni<A: Version>(ctx: &TcContext) -> i32 {
    let is_counted = Tag::is_counted(ctx);
    let tag = Tag::take_from(ctx);
    if tag.is_at(Stage::Hit) {
        if tag == Tag::VIA_GATEWAY {
            cold_path();
            direct::gateway::note_macs::<A>(ctx.skb.skb);
        }
        return egress_budget_and_vlan::<A>(ctx);
    }
    cold_path();
    if tag.is_at(Stage::Routed) {
        accounting::stack::before_snat::<A>(ctx.skb.skb, is_counted);
        if direct::is_enabled() && direct_exit::<A>(ctx.skb.skb, LinkKind::Eni) != CONTINUE {
            return TC_ACT_SHOT;
        }
        if teams::exist() && isolate_to_eni::<A>(ctx.skb.skb, tag.without_policy().bits()) != CONTINUE {
            return TC_ACT_SHOT;
        }
    }
    let checks_policy = tag.is_at(Stage::Routed) && policy::is_on();
    let mut verdict = if tag.is_at(Stage::Routed) { CONTINUE } else { redirect::check_macs::<A>(ctx, tag) };
    if checks_policy {
        verdict = policy_to_eni::<A>(ctx.skb.skb, tag.bits());
    }
    if verdict == CONTINUE && !tag.is_at(Stage::Steered) {
        let is_untranslated = checks_policy && policy::has_found_untranslated();
        verdict = select_eni_and_snat::<A>(ctx.skb.skb, tag.bits(), is_untranslated);
    }
    if verdict == TC_ACT_SHOT || (checks_policy && policy_after_snat(ctx.skb.skb) != CONTINUE) {
        return TC_ACT_SHOT;
    }
    if tag.is_at(Stage::Routed) {
        accounting::stack::after_snat::<A>();
    }
    if verdict == CONTINUE {
        verdict = cache_learn_if_missed::<A>(ctx, LinkKind::Eni, tag);
    }
    if verdict == CONTINUE { egress_budget_and_vlan::<A>(ctx) } else { verdict }
}

#[inline(always)]
pub fn from_eni<A: Version>(ctx: &TcContext) -> i32 {
    let verdict = ingress_guard_and_vlan::<A>(ctx);
    if verdict != CONTINUE {
        cold_path();
        return verdict;
    }
    let mut verdict = bypass_stack::<A>(ctx, LinkKind::Eni);
    let mut is_untranslated = false;
    if verdict == CONTINUE && policy::is_on() {
        verdict = policy_from_eni::<A>(ctx.skb.skb);
        is_untranslated = policy::has_found_untranslated();
    }
    if verdict == CONTINUE {
        verdict = reverse_snat::<A>(ctx.skb.skb, is_untranslated);
    }
    if verdict == CONTINUE && teams::exist() {
        verdict = isolate_from_eni::<A>(ctx.skb.skb);
    }
    if verdict == CONTINUE {
        accounting::stack::from_eni::<A>(ctx.skb.skb);
    }
    verdict
}

/// Forwards the packet from the flow cache, or on the direct path. Returns `CONTINUE` if it takes the stack path.
#[inline(always)]
fn bypass_stack<A: Version>(ctx: &TcContext, from: LinkKind) -> i32 {
    // An inlined IPv6 lookup would leave its large key on the BPF stack while the later stages run.
    let verdict =
        if A::IS_IPV6 { cache_lookup_not_inlined::<A>(ctx.skb.skb) } else { cache_lookup::<A>(ctx) };
    if verdict != cache::MISS {
        return verdict;
    }
    cold_path();
    match direct::enter::<A>(ctx.skb.skb, from) {
        direct::NOT_DIRECT => to_tc_action(ctx, cache::note_miss::<A>(ctx, from).map(|()| CONTINUE)),
        verdict => verdict,
    }
}

#[inline(always)]
fn cache_lookup<A: Version>(ctx: &TcContext) -> i32 {
    to_tc_action(ctx, cache::lookup::<A>(ctx))
}

/// A cache hit needs no source check and no verdict. Entries are learned only from packets that passed both, an entry's
/// key includes the link, and the agent invalidates every entry when network policy changes.
#[inline(always)]
pub fn from_pod<A: Version>(ctx: &TcContext) -> i32 {
    // A pod with CAP_NET_ADMIN can put a tag on its packets.
    Tag::take_from(ctx);
    let mut verdict = bypass_stack::<A>(ctx, LinkKind::Pod);
    if verdict != CONTINUE {
        return verdict;
    }
    cold_path();
    if policy::is_on() {
        verdict = policy_from_pod::<A>(ctx.skb.skb);
    }
    if verdict == CONTINUE && (A::IS_IPV6 || has_branches() || has_ipv6() || teams::exist()) {
        verdict = check_source::<A>(ctx.skb.skb);
    }
    if verdict != TC_ACT_SHOT {
        accounting::stack::from_pod::<A>(ctx.skb.skb);
    }
    verdict
}

#[inline(always)]
pub fn to_pod<A: Version>(ctx: &TcContext) -> i32 {
    let is_counted = Tag::is_counted(ctx);
    let tag = Tag::take_from(ctx);
    if direct::is_enabled() && direct_exit::<A>(ctx.skb.skb, LinkKind::Pod) != CONTINUE {
        return TC_ACT_SHOT;
    }
    if policy::is_on() && policy_to_pod::<A>(ctx.skb.skb, tag.bits()) != CONTINUE {
        return TC_ACT_SHOT;
    }
    let tag = tag.without_policy();
    let trunk = maps::config().map_or(0, |config| config.trunk_ifindex);
    // A pod can forge the tag, but not the link on which a packet came in.
    let is_from_trunk = || packet::skb(ctx).ingress_ifindex() == trunk;
    let mut verdict = if trunk == 0 || (tag.is_at(Stage::Hit) && is_from_trunk()) {
        CONTINUE
    } else {
        let trusted_tag = if is_from_trunk() { tag } else { Tag::NONE };
        enforce_strict_mode::<A>(ctx.skb.skb, trusted_tag.bits())
    };
    if verdict == CONTINUE && teams::exist() {
        verdict = isolate_to_pod::<A>(ctx.skb.skb, tag.bits());
    }
    if verdict != CONTINUE {
        return verdict;
    }
    accounting::stack::to_pod::<A>(ctx, tag, is_counted);
    cache_learn_if_missed::<A>(ctx, LinkKind::Pod, tag)
}

#[inline(always)]
pub fn from_link(ctx: &TcContext) -> i32 {
    let Some(link_header) = third_party_link_header(ctx) else { return CONTINUE };
    if has_ipv6() && packet::has_ethertype::<V6>(ctx) {
        policy_from_link::<V6>(ctx.skb.skb, link_header)
    } else {
        policy_from_link::<V4>(ctx.skb.skb, link_header)
    }
}

#[inline(always)]
pub fn to_link(ctx: &TcContext) -> i32 {
    let Some(link_header) = third_party_link_header(ctx) else { return CONTINUE };
    if has_ipv6() && packet::has_ethertype::<V6>(ctx) {
        policy_to_link::<V6>(ctx.skb.skb, link_header)
    } else {
        policy_to_link::<V4>(ctx.skb.skb, link_header)
    }
}

#[inline(always)]
fn third_party_link_header(ctx: &TcContext) -> Option<LinkHeader> {
    maps::third_party_link(packet::skb(ctx).ifindex()).copied().filter(|_| policy::is_on())
}

/// Runs the flow cache's learning stage if the packet missed the cache when it came in.
#[inline(always)]
fn cache_learn_if_missed<A: Version>(ctx: &TcContext, to: LinkKind, tag: Tag) -> i32 {
    tag.snapshot_serial().map_or(CONTINUE, |serial| cache_learn::<A>(ctx.skb.skb, to, serial))
}

/// Runs the last stages of `to_eni`, for a packet that is certain to leave by this ENI.
#[inline(always)]
fn egress_budget_and_vlan<A: Version>(ctx: &TcContext) -> i32 {
    let Some(config) = maps::config().filter(|config| config.limiting || config.trunk_ifindex != 0) else {
        return CONTINUE;
    };
    cold_path();
    let verdict = if config.limiting { egress_budget(ctx.skb.skb) } else { CONTINUE };
    match verdict {
        CONTINUE if config.trunk_ifindex == packet::skb(ctx).ifindex() => push_vlan::<A>(ctx.skb.skb),
        verdict => verdict,
    }
}

/// Runs the first stages of `from_eni`.
#[inline(always)]
fn ingress_guard_and_vlan<A: Version>(ctx: &TcContext) -> i32 {
    let Some(config) = maps::config().filter(|config| config.limiting || config.trunk_ifindex != 0) else {
        return CONTINUE;
    };
    cold_path();
    let skb = packet::skb(ctx);
    let verdict = if config.limiting { ingress_guard_and_budget::<A>(ctx.skb.skb) } else { CONTINUE };
    match verdict {
        CONTINUE if config.trunk_ifindex == skb.ifindex() && skb.vlan_present() != 0 => {
            pop_vlan::<A>(ctx.skb.skb)
        }
        verdict => verdict,
    }
}

#[inline(always)]
fn has_branches() -> bool {
    maps::config().is_some_and(|config| config.trunk_ifindex != 0)
}

// The stages below are not inlined, so that their BPF stack frames do not add up, and so that a packet pays only for
// the stages that it needs.

#[inline(never)]
fn cache_lookup_not_inlined<A: Version>(skb: *mut __sk_buff) -> i32 {
    cache_lookup::<A>(&TcContext::new(skb))
}

#[inline(never)]
fn egress_budget(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, budget::charge_egress(&ctx).map(|()| CONTINUE))
}

#[inline(never)]
fn ingress_guard_and_budget<A: Version>(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, guard::in_tc::<A>(&ctx).map(|()| CONTINUE))
}

#[inline(never)]
fn push_vlan<A: Version>(skb: *mut __sk_buff) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, _| branch::push_vlan(ctx, ip))
}

#[inline(never)]
fn pop_vlan<A: Version>(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, branch::pop_vlan::<A>(&ctx))
}

#[inline(never)]
fn check_source<A: Version>(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, source_check::from_pod::<A>(&ctx))
}

#[inline(never)]
fn enforce_strict_mode<A: Version>(skb: *mut __sk_buff, tag: u16) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, _| branch::strict::to_pod(ctx, ip, Tag::from_bits(tag)))
}

global_function! {
    isolate_to_pod(skb: *mut __sk_buff, tag: u16) -> i32
        = isolate_to_pod_body as isolate_to_pod_ipv4, isolate_to_pod_ipv6
}

#[inline(always)]
fn isolate_to_pod_body<A: Version>(skb: *mut __sk_buff, tag: u16) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, _| teams::isolation::to_pod(ctx, ip, Tag::from_bits(tag)))
}

global_function! {
    isolate_to_eni(skb: *mut __sk_buff, tag: u16) -> i32
        = isolate_to_eni_body as isolate_to_eni_ipv4, isolate_to_eni_ipv6
}

#[inline(always)]
fn isolate_to_eni_body<A: Version>(skb: *mut __sk_buff, tag: u16) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, _| teams::isolation::to_eni(ctx, ip, Tag::from_bits(tag)))
}

global_function! {
    isolate_from_eni(skb: *mut __sk_buff) -> i32
        = isolate_from_eni_body as isolate_from_eni_ipv4, isolate_from_eni_ipv6
}

#[inline(always)]
fn isolate_from_eni_body<A: Version>(skb: *mut __sk_buff) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, _| teams::isolation::from_eni(ctx, ip))
}

global_function! {
    select_eni_and_snat(skb: *mut __sk_buff, tag: u16, is_untranslated: bool) -> i32
        = select_eni_and_snat_body as select_eni_and_snat_ipv4, select_eni_and_snat_ipv6
}

#[inline(always)]
fn select_eni_and_snat_body<A: Version>(skb: *mut __sk_buff, tag: u16, is_untranslated: bool) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, config| {
        egress::select_eni_and_snat(ctx, ip, config, Tag::from_bits(tag), is_untranslated)
    })
}

global_function! {
    reverse_snat(skb: *mut __sk_buff, is_untranslated: bool) -> i32
        = reverse_snat_body as reverse_snat_ipv4, reverse_snat_ipv6
}

#[inline(always)]
fn reverse_snat_body<A: Version>(skb: *mut __sk_buff, is_untranslated: bool) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, config| ingress::reverse_snat(ctx, ip, config, is_untranslated))
}

global_function! {
    cache_learn(skb: *mut __sk_buff, to: LinkKind, serial: u8) -> i32
        = cache_learn_body as cache_learn_ipv4, cache_learn_ipv6
}

#[inline(always)]
fn cache_learn_body<A: Version>(skb: *mut __sk_buff, to: LinkKind, serial: u8) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, cache::learn_from::<A>(&ctx, to, serial).map(|()| CONTINUE))
}

global_function! {
    direct_exit(skb: *mut __sk_buff, to: LinkKind) -> i32 = direct_exit_body as direct_exit_ipv4, direct_exit_ipv6
}

#[inline(always)]
fn direct_exit_body<A: Version>(skb: *mut __sk_buff, to: LinkKind) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, _| direct::exit::leave(ctx, ip, to).map(|()| CONTINUE))
}

global_function! {
    policy_from_pod(skb: *mut __sk_buff) -> i32
        = policy_from_pod_body as policy_from_pod_ipv4, policy_from_pod_ipv6
}

#[inline(always)]
fn policy_from_pod_body<A: Version>(skb: *mut __sk_buff) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, policy::from_pod::<A>(&ctx).map(|()| CONTINUE))
}

global_function! {
    policy_from_eni(skb: *mut __sk_buff) -> i32
        = policy_from_eni_body as policy_from_eni_ipv4, policy_from_eni_ipv6
}

#[inline(always)]
fn policy_from_eni_body<A: Version>(skb: *mut __sk_buff) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, config| policy::from_eni(ctx, ip, config).map(|()| CONTINUE))
}

global_function! {
    policy_to_eni(skb: *mut __sk_buff, tag: u16) -> i32
        = policy_to_eni_body as policy_to_eni_ipv4, policy_to_eni_ipv6
}

#[inline(always)]
fn policy_to_eni_body<A: Version>(skb: *mut __sk_buff, tag: u16) -> i32 {
    policy::forget_new_connection();
    with_ip_header::<A>(skb, |ctx, ip, _| policy::to_eni(ctx, ip, Tag::from_bits(tag)).map(|()| CONTINUE))
}

#[inline(always)]
fn policy_after_snat(skb: *mut __sk_buff) -> i32 {
    to_tc_action(&TcContext::new(skb), policy::record_new_connection().map(|()| CONTINUE))
}

global_function! {
    policy_to_pod(skb: *mut __sk_buff, tag: u16) -> i32
        = policy_to_pod_body as policy_to_pod_ipv4, policy_to_pod_ipv6
}

#[inline(always)]
fn policy_to_pod_body<A: Version>(skb: *mut __sk_buff, tag: u16) -> i32 {
    with_ip_header::<A>(skb, |ctx, ip, _| policy::to_pod(ctx, ip, Tag::from_bits(tag)))
}

#[inline(never)]
fn policy_from_link<A: Version>(skb: *mut __sk_buff, link_header: LinkHeader) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, policy::from_link::<A>(&ctx, link_header).map(|()| CONTINUE))
}

#[inline(never)]
fn policy_to_link<A: Version>(skb: *mut __sk_buff, link_header: LinkHeader) -> i32 {
    let ctx = TcContext::new(skb);
    to_tc_action(&ctx, policy::to_link::<A>(&ctx, link_header).map(|()| CONTINUE))
}

/// Parses the IP header into scratch memory and runs `stage`. A packet that is not of version `A` continues unchanged.
#[inline(always)]
fn with_ip_header<A: Version>(
    skb: *mut __sk_buff,
    stage: impl FnOnce(&TcContext, &Ip<A>, &Config) -> Verdict,
) -> i32 {
    let ctx = TcContext::new(skb);
    // SAFETY: no stage that runs through here borrows the IP header again, except as the borrowing rule in `scratch.rs`
    // describes for `release_held`.
    let (Some(config), Some(ip)) = (maps::config(), unsafe { packet_scratch::ip_header::<A>() }) else {
        return to_tc_action(&ctx, Err(DropReason::RewriteFailed));
    };
    if ip.read_frame(&ctx) { to_tc_action(&ctx, stage(&ctx, ip, config)) } else { CONTINUE }
}
