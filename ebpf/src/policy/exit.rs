//! Network policy where a packet leaves the network stack by a link: `to_eni` and `to_pod`.

use aya_ebpf::programs::TcContext;
use eniac_common::{Address, AddressUse, DropReason, Owner, PolicyVerdict, Protocol, Segment};

use super::check::{Check, Contents, Place};
use super::record::{self, Relation};
use super::{fragments, sctp_to_node};
use crate::maps;
use crate::packet::{self, Ip, Side};
use crate::tag::{Stage, Tag};
use crate::transport::TransportHead;
use crate::verdict::{CONSUMED, CONTINUE, Verdict};
use crate::version::Version;

/// Judges a pod's packet before SNAT. For a new connection, [`record_new_connection`] must run after SNAT.
#[inline(always)]
pub fn to_eni<A: Version>(ctx: &TcContext, ip: &Ip<A>, tag: Tag) -> Result<(), DropReason> {
    if is_unchanged_since_allowed(ctx, ip) {
        return Ok(());
    }
    // SAFETY: the borrow lasts for one write.
    unsafe { Check::current() }?.is_untranslated = false;
    let sender = sending_pod::<A>(ctx);
    if sender.is_none() && !tag.is_fragment_from_pod() && maps::pod(ip.address(Side::Source)).is_none() {
        return Ok(());
    }
    if !is_allowed_already(ctx, tag) && read_and_judge(ctx, ip, Side::Source, Place::EniEgress, sender, tag)?
    {
        // SAFETY: the borrow lasts for one write.
        unsafe { Check::current() }?.awaits_record = true;
    }
    note_first_fragment(ip);
    Ok(())
}

/// Whether `from_pod` has just found this segment's connection to be allowed, and netfilter has translated nothing.
#[inline(always)]
fn is_unchanged_since_allowed<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> bool {
    // SAFETY: nothing that this function calls borrows the check.
    let Ok(check) = (unsafe { Check::current() }) else { return false };
    let flow = &check.last_from_pod;
    let mut head = TransportHead::default();
    core::mem::take(&mut check.has_allowed_last)
        && maps::policy_control().is_some_and(|control| control.generation == check.last_generation)
        && packet::skb(ctx).ingress_ifindex() == check.ifindex
        && ip.protocol() == Protocol::Tcp as u8
        && !ip.is_fragment()
        && ip.address(Side::Source).to_address().is(&flow.local)
        && ip.address(Side::Destination).to_address().is(&flow.remote)
        && ip.read_head(ctx, &mut head)
        && u16::from_be(head.source_port) == flow.local_port
        && u16::from_be(head.destination_port) == flow.remote_port
}

/// Discards a connection that `to_eni` allowed, and whose packet the SNAT stage then dropped.
#[inline(always)]
pub fn forget_new_connection() {
    // SAFETY: the borrow lasts for one write.
    if let Ok(check) = unsafe { Check::current() } {
        check.awaits_record = false;
    }
}

/// Stores the verdict on a connection that [`to_eni`] has just allowed. The SNAT stage has run since, and has created
/// the record if it needs one, so that the connection has only one record.
#[inline(always)]
pub fn record_new_connection() -> Result<(), DropReason> {
    // SAFETY: the borrow ends before `store` runs.
    let awaits_record = core::mem::take(&mut unsafe { Check::current() }?.awaits_record);
    if awaits_record { record::store() } else { Ok(()) }
}

#[inline(always)]
pub fn to_pod<A: Version>(ctx: &TcContext, ip: &Ip<A>, tag: Tag) -> Verdict {
    if is_from_node(ctx, ip, tag) {
        return from_node(ctx, ip);
    }
    if !is_allowed_already(ctx, tag)
        && read_and_judge(ctx, ip, Side::Destination, Place::Veth, sending_pod::<A>(ctx), tag)?
    {
        record::store()?;
    }
    note_first_fragment(ip);
    Ok(CONTINUE)
}

/// Returns the address of the pod by whose veth the packet came in. Netfilter may have masqueraded the source since.
#[inline(always)]
fn sending_pod<A: Version>(ctx: &TcContext) -> Option<&'static Address> {
    let link = maps::policy_link(packet::skb(ctx).ingress_ifindex())?;
    Some(if A::IS_IPV6 { &link.ipv6 } else { &link.ipv4 })
}

/// Whether the packet was allowed where it came in. A tag from a link without the programs could be forged.
#[inline(always)]
fn is_allowed_already(ctx: &TcContext, tag: Tag) -> bool {
    let ifindex = packet::skb(ctx).ingress_ifindex();
    tag.is_allowed_by_policy() && (ifindex == 0 || super::has_programs(ifindex))
}

/// Fails if the packet is denied. Returns true if it opens a connection, whose verdict the caller must store.
#[inline(always)]
fn read_and_judge<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    local: Side,
    place: Place,
    sender: Option<&Address>,
    tag: Tag,
) -> Result<bool, DropReason> {
    // SAFETY: the reference is not used once `follow` has run.
    let check = unsafe { Check::current() }?;
    if ip.is_later_fragment() {
        check.query.client = sender.copied().unwrap_or(ip.address(Side::Source).to_address());
        return fragments::check_later(ip, &check.query.client).map(|()| false);
    }
    check.read(ctx, ip, local, place)?;
    match sender {
        Some(sender) if !sender.is(&check.query.client) => {
            check.query.client = *sender;
            check.state.has_origin = true;
            if place == Place::EniEgress {
                check.owner = Owner::Host;
            }
        }
        // The fragment is from some pod, but has been masqueraded and has lost its link, so its policy is unknown.
        None if tag.is_fragment_from_pod() && maps::pod_at(&check.query.client).is_none() => {
            return Err(DropReason::PolicyEgress);
        }
        _ => {}
    }
    if record::follow()? != Relation::New {
        return Ok(false);
    }
    record::judge_new().map(|()| true)
}

#[inline(always)]
fn note_first_fragment<A: Version>(ip: &Ip<A>) {
    if ip.is_fragment() && !ip.is_later_fragment() {
        fragments::allow_rest(ip);
    }
}

/// Whether the node itself sent the packet. A NodePort's client has the node's address too once it is masqueraded, but
/// its packets came in by a link.
#[inline(always)]
fn is_from_node<A: Version>(ctx: &TcContext, ip: &Ip<A>, tag: Tag) -> bool {
    let ingress_ifindex = packet::skb(ctx).ingress_ifindex();
    if ingress_ifindex != 0 {
        // A packet with the node's address reaches a strict-mode pod or a team's pod through the VPC, and was judged
        // before it left.
        return tag.is_at(Stage::Hit) && maps::eni(ingress_ifindex).is_some();
    }
    let has_node_address = || {
        maps::owned_address(ip.address(Side::Source)).is_some_and(|owned| owned.used_by == AddressUse::Node)
    };
    tag == Tag::NONE && (!A::IS_IPV6 || !ip.is_fragment() || has_node_address())
}

/// Lets the node open any connection to a pod, and records it so that the pod can reply. The node's replies to a
/// connection that the pod opened depend on that connection's verdict.
#[inline(always)]
fn from_node<A: Version>(ctx: &TcContext, ip: &Ip<A>) -> Verdict {
    if ip.is_later_fragment() || !ip.address(Side::Destination).is_unicast() {
        return Ok(CONTINUE);
    }
    // SAFETY: the reference is not used once `follow` has run.
    let check = unsafe { Check::current() }?;
    check.read(ctx, ip, Side::Destination, Place::Veth)?;
    // The kernel answers a packet that `to_node` refuses as if the port were closed. A denied packet gets no answer.
    let is_rejection = check.contents == Contents::Error || check.segment.has(Segment::RST);
    if check.has_refused_last
        && is_rejection
        && check.flow.local.is(&check.last_from_pod.local)
        && check.flow.local_port == check.last_from_pod.local_port
    {
        check.has_refused_last = false;
        return Ok(CONSUMED);
    }
    match record::follow() {
        Ok(Relation::New) => {}
        Ok(Relation::Request) => return Ok(CONTINUE),
        reply_or_denial => {
            let recorded = sctp_to_node::record_any_path::<A>(ctx);
            return reply_or_denial.and(recorded).map(|()| CONTINUE);
        }
    }
    // SAFETY: the earlier reference is no longer in use, and this one is not used once `store` has run.
    let check = unsafe { Check::current() }?;
    let is_known = check.state.verdict == PolicyVerdict::FromNode;
    let opens_connection = match check.flow.protocol {
        Protocol::Tcp => check.segment.is_bare_syn(),
        Protocol::Sctp if !is_known && sctp_to_node::is_answer(ctx, ip, check.contents) => {
            return sctp_to_node::judge_answer(ctx, ip).map(|()| CONTINUE);
        }
        _ => true,
    };
    if is_known || opens_connection {
        check.state.verdict = PolicyVerdict::FromNode;
        record::store()?;
    }
    Ok(CONTINUE)
}
