//! The main stage of `to_eni`: selecting the ENI and applying SNAT.
//!
//! The VPC accepts a source address only from the ENI that owns it. So if the routing table chose another ENI, the
//! packet is redirected to the owner.

use aya_ebpf::helpers::bpf_redirect;
use aya_ebpf::programs::TcContext;
use eniac_common::{AddressUse, Config, DropReason, EniRole, Owner, STRICT_MARK};

use crate::nat;
use crate::nat::outbound::{self, Outcome};
use crate::packet::{self, Ip, Side};
use crate::redirect::redirect_to_eni;
use crate::tag::{Stage, Tag};
use crate::verdict::CONTINUE;
use crate::version::Version;
use crate::{accounting, branch, clock, maps};

/// How long the map `addresses` is trusted after the agent's heartbeat, a deadline that the running agent keeps
/// extending, has expired.
const POOL_TRUST_TIMEOUT_NS: u64 = 10_000_000_000;

/// Returns `CONTINUE` if the packet may leave by the link that it is on, and otherwise redirects it.
/// `is_untranslated` says that network policy has already found a record without a translation.
#[inline(always)]
pub fn select_eni_and_snat<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    config: &Config,
    tag: Tag,
    is_untranslated: bool,
) -> Result<i32, DropReason> {
    let source = ip.address(Side::Source);
    let ifindex = packet::skb(ctx).ifindex();
    let pod = maps::pod(source);
    let on_primary = ifindex == config.primary_ifindex;
    let is_strict = config.trunk_ifindex != 0 && packet::skb(ctx).mark() & STRICT_MARK != 0;
    if is_strict {
        // Strict mode's packet mark has selected the route, and is no longer needed. A marked packet would not be
        // cached.
        packet::skb(ctx).set_mark(packet::skb(ctx).mark() & !STRICT_MARK);
        branch::strict::check_not_masqueraded(ctx, ip)?;
    }
    if pod.is_none() && !on_primary && maps::eni(ifindex).is_none_or(|eni| eni.role == EniRole::Foreign) {
        return Ok(CONTINUE);
    }
    let destination = ip.address(Side::Destination);
    // Neighbour discovery must stay on the link on which it was sent.
    if A::IS_IPV6 && !destination.is_unicast() {
        return Ok(CONTINUE);
    }
    // An address of the pool that no pod holds has no local route, and the VPC would only send the packet back to this
    // node. The exception is a strict-mode pod's packet to a local pod, which is meant to go through the VPC.
    if maps::owned_address(destination).is_some_and(|owned| owned.used_by == AddressUse::Pods)
        && !(is_strict && maps::pod(destination).is_some())
        && is_pool_current()
    {
        return Err(DropReason::NoPod);
    }
    let (own_eni, may_be_translated) = match pod {
        // A strict-mode pod is never translated, because its security groups must apply to all of its traffic.
        Some(pod) => {
            (pod.eni_ifindex, pod.branch.strict_veth == 0 && (!A::IS_IPV6 || source.is_egress_only()))
        }
        None if nat::is_node_address(source, config) => (config.primary_ifindex, true),
        None => match maps::owned_address(source) {
            Some(address) => {
                (address.eni_ifindex, !A::IS_IPV6 && config.striping && address.used_by == AddressUse::Node)
            }
            None => return Ok(CONTINUE),
        },
    };
    if pod.is_some() {
        // The veth's queue number would put all of a pod's flows on one queue of the ENI: see `skb_tx_hash()` in
        // net/core/dev.c.
        packet::skb(ctx).clear_queue_mapping();
    }

    let owner = if pod.is_some() { Owner::Pod } else { Owner::Host };
    let outcome = if may_be_translated && (!is_untranslated || ip.is_fragment()) {
        outbound::translate(ctx, ip, owner, !tag.is_at(Stage::Redirected), config)?
    } else {
        Outcome::Untranslated
    };
    let (out_ifindex, stage) = match outcome {
        Outcome::Consumed => {
            accounting::stack::note_exit(0, false);
            return Ok(consume());
        }
        Outcome::Translated(out_ifindex) => (out_ifindex.get(), Stage::Redirected),
        Outcome::Untranslated if source.is_egress_only() => return Err(DropReason::EgressOnly),
        Outcome::Untranslated => (own_eni, Stage::Steered),
    };
    accounting::stack::note_exit(out_ifindex, stage == Stage::Redirected);
    if out_ifindex == ifindex {
        return Ok(CONTINUE);
    }
    redirect_to_eni::<A>(ctx, out_ifindex, tag.with_stage(stage))
}

/// Whether the map `addresses` can be trusted. While the agent is down, aws-node may be reinstalled and release an
/// address, which a pod on another node may then get.
#[inline(always)]
fn is_pool_current() -> bool {
    maps::cache_control()
        .is_some_and(|control| clock::nanoseconds() < control.attended_until_ns + POOL_TRUST_TIMEOUT_NS)
}

/// Returns the verdict for an outgoing packet that is replaced by a copy, which is sent now or later.
///
/// After a drop, the kernel would not send the rest of a datagram's fragments (`ip_do_fragment()` in
/// net/ipv4/ip_output.c). A redirect to ifindex 0 frees the packet (`skb_do_redirect()` in net/core/filter.c), but
/// counts as sent (`sch_handle_egress()` in net/core/dev.c).
#[inline(always)]
fn consume() -> i32 {
    // SAFETY: the helper takes two integers.
    unsafe { bpf_redirect(0, 0) as i32 }
}
