//! Applies SNAT to an outgoing packet, after netfilter. [`crate::connections`] defines *owner* and *outside* flow, and
//! [`fragments`] defines *held* fragments.

use core::num::NonZeroU32;

use aya_ebpf::programs::TcContext;
use eniac_common::{Config, DropReason, End, Event, Family, Owner, Purpose};

use super::fragments::{self, LaterFragment, Pass};
use super::{
    Scope, can_open, ipsec, is_mid_stream, is_node_address, is_snat_address, is_translated_if_opened, ports,
    scope, stripe,
};
use crate::connections::new::{Insertion, Need, NewRecord};
use crate::packet::Side::{Destination, Source};
use crate::packet::{self, Ip};
use crate::transport::{PacketKind, Transport};
use crate::version::{V4, Version};
use crate::{clock, connections, maps, packet_scratch, rewrite, sctp, teams};

pub enum Outcome {
    /// The packet keeps its source address.
    Untranslated,
    /// The packet must leave by the ENI with this ifindex. It has been rewritten only if it is already on that ENI.
    Translated(NonZeroU32),
    /// The packet is replaced by a copy, which is sent now or later.
    Consumed,
}

/// Translates the packet if its flow needs that.
///
/// If the packet must leave by another ENI, the caller redirects it, and this runs again there with `is_first_pass`
/// false. The packet is rewritten only on that last pass, so a translated packet is never mistaken for the node's own.
#[inline(always)]
pub fn translate<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    owner: Owner,
    is_first_pass: bool,
    config: &Config,
) -> Result<Outcome, DropReason> {
    let source = ip.address(Source);
    let tracks_fragments = ip.is_fragment() && owner == Owner::Pod;
    if tracks_fragments && ip.is_later_fragment() {
        return translate_later_fragment(ctx, ip, config);
    }
    if tracks_fragments && fragments::release_held(ctx.skb.skb, ip, Source) {
        return Ok(Outcome::Consumed);
    }

    // SAFETY: only a fragment that `record_first` sends can borrow this again, and the function then returns at once.
    let (kind, transport) =
        unsafe { packet_scratch::parse_transport(ctx, ip, Source) }.ok_or(DropReason::RewriteFailed)?;
    match kind {
        PacketKind::Flow => track_flow(ctx, transport, owner, is_first_pass, config)?,
        PacketKind::Error => translate_icmp_error(source, owner, transport, config),
        PacketKind::Opaque => {}
    }
    let is_rewritten = kind != PacketKind::Opaque && transport.is_translated();
    let address = if is_rewritten { A::from_address(&transport.translated.local) } else { source };
    let out_ifindex = if address.is_same(&source) { None } else { NonZeroU32::new(eni_of(address, config)?) };
    let is_refused = out_ifindex
        .is_some_and(|out_ifindex| ipsec::covers(ctx.skb.skb, ip, transport, kind, out_ifindex.get()));
    let is_last_pass = out_ifindex.is_none_or(|out_ifindex| out_ifindex.get() == packet::skb(ctx).ifindex());
    let pass = if is_last_pass { Pass::Leaving } else { Pass::Redirected };
    if tracks_fragments
        && is_rewritten
        && !is_refused
        && sctp::needs_length(kind, transport)
        && fragments::hold_first(ctx.skb.skb, ip)?
    {
        return Ok(Outcome::Consumed);
    }
    if tracks_fragments && fragments::record_first(ctx.skb.skb, ip, &address, is_refused, pass) {
        return Ok(Outcome::Consumed);
    }
    if is_refused {
        return Err(DropReason::IpsecPolicy);
    }
    if is_rewritten && is_last_pass {
        rewrite::flow(ctx, ip, kind, transport, Source)?;
    }
    Ok(out_ifindex.map_or(Outcome::Untranslated, Outcome::Translated))
}

#[inline(always)]
fn translate_later_fragment<A: Version>(
    ctx: &TcContext,
    ip: &Ip<A>,
    config: &Config,
) -> Result<Outcome, DropReason> {
    let source = ip.address(Source);
    let destination = ip.address(Destination);
    let may_be_translated = is_translated_if_opened(source, destination, config);
    // SAFETY: nothing below looks the datagram's entry up again.
    let datagram = match unsafe { fragments::handle_later(ctx, ip, Source, may_be_translated) }? {
        LaterFragment::FirstSeen(datagram) => datagram,
        LaterFragment::Held => return Ok(Outcome::Consumed),
        LaterFragment::Unknown => return Ok(Outcome::Untranslated),
    };
    if datagram.is_refused {
        return Err(DropReason::IpsecPolicy);
    }
    let address = A::from_address(&datagram.address);
    let out_ifindex = if address.is_same(&source) { None } else { NonZeroU32::new(eni_of(address, config)?) };
    if out_ifindex.is_none_or(|out_ifindex| out_ifindex.get() == packet::skb(ctx).ifindex()) {
        fragments::count_forwarded(ip, datagram);
        if out_ifindex.is_some() {
            rewrite::address(ctx, ip, Source, &address)?;
        }
    }
    Ok(out_ifindex.map_or(Outcome::Untranslated, Outcome::Translated))
}

/// Returns the ifindex of the ENI that owns the translated source address.
#[inline(always)]
pub fn eni_of<A: Version>(outside: A, config: &Config) -> Result<u32, DropReason> {
    if is_node_address(outside, config) {
        return Ok(config.primary_ifindex);
    }
    maps::owned_address(outside).map(|owned| owned.eni_ifindex).ok_or(DropReason::EniDown)
}

/// Finds or creates the flow's record and updates it. `transport.translated` is then the outside flow.
#[inline(always)]
fn track_flow<A: Version>(
    ctx: &TcContext,
    transport: &mut Transport<A>,
    owner: Owner,
    is_first_pass: bool,
    config: &Config,
) -> Result<(), DropReason> {
    let Transport { flow, translated, segment, .. } = transport;
    // The record is looked up before the settings, so that a change of the settings does not affect an open flow.
    // SAFETY: nothing in this block looks up another record.
    if let Some(record) = unsafe { connections::by_inside(owner, flow, translated) } {
        if record.purpose != Purpose::Nat || !is_first_pass {
            return Ok(());
        }
        let must_move = config.striping && stripe::must_move(flow, translated, segment);
        if !must_move && !record.is_replaced_by(End::Local, segment) {
            connections::track(record, flow.protocol, End::Local, segment);
            return Ok(());
        }
        connections::remove_for_reuse(owner, translated, record)?;
        *translated = *flow;
    }
    if !can_open(flow, segment) {
        return Ok(());
    }
    let is_opened = match owner {
        Owner::Pod => open_for_pod::<A>(ctx, transport, config)?,
        Owner::Host => super::must_hold_port::<A>(flow, config) && open_for_host(ctx, transport)?,
    };
    let Transport { flow, translated, segment, .. } = transport;
    if is_opened {
        // Another CPU may have opened the same flow first, so the record is looked up rather than assumed.
        // SAFETY: the earlier reference is no longer in use.
        let record =
            unsafe { connections::by_inside(owner, flow, translated) }.ok_or(DropReason::NatTableFull)?;
        connections::track(record, flow.protocol, End::Local, segment);
    }
    Ok(())
}

/// Creates the record of a pod's new flow, with a lane's address, the node's address or no translation. Returns whether
/// the flow now has a record.
#[inline(always)]
fn open_for_pod<A: Version>(
    ctx: &TcContext,
    transport: &Transport<A>,
    config: &Config,
) -> Result<bool, DropReason> {
    let Transport { flow, segment, .. } = transport;
    let remote = A::from_address(&flow.remote);
    let is_mid_stream = is_mid_stream(flow, segment);
    let scope = scope(A::from_address(&flow.local), remote, config);
    let is_striped = !is_mid_stream && maps::is_striped(remote, config);
    let lane = if is_striped { stripe::next_lane(ctx.skb.skb, flow) } else { 0 };
    if lane != 0 {
        maps::count(Event::FlowStriped);
    }
    // Before `pickup_from`, a mid-stream segment may belong to an untranslated connection that was opened before the
    // programs kept records.
    let may_be_older_than_records =
        is_mid_stream && (config.pickup_from == 0 || clock::seconds() < config.pickup_from);
    let needs_node_address = scope == Scope::Translated
        && (!may_be_older_than_records || A::from_address(&flow.local).is_egress_only())
        && !A::node_address(config).is_same(&A::UNSPECIFIED);

    if lane == 0 && !needs_node_address {
        let new = || NewRecord::prepare(flow, Owner::Pod, End::Local, Purpose::Nat, Need::Optional);
        return Ok(scope != Scope::Vpc && new().is_ok_and(|new| new.insert() == Insertion::Done));
    }
    let new = NewRecord::prepare(flow, Owner::Pod, End::Local, Purpose::Nat, Need::Required)?;
    // SAFETY: the reference is not used once `claim` has borrowed the record.
    let key = &mut unsafe { new.borrow() }.key;
    match lane {
        0 => teams::snat::set_translated_source::<A>(key, config),
        lane => key.local = V4::to_address(lane.to_ne_bytes()),
    }
    ports::claim::<A>(ctx.skb.skb, new, segment).map(|()| true)
}

/// Reserves the port of a flow of the node, and returns whether the flow now has a record. If the table is full, the
/// flow continues without a record, unless a pod's connection has the same ports, is open, and is assured (has proved
/// to be two-way).
#[inline(always)]
fn open_for_host<A: Version>(ctx: &TcContext, transport: &Transport<A>) -> Result<bool, DropReason> {
    let Transport { flow, segment, .. } = transport;
    let need = if is_mid_stream(flow, segment) { Need::Optional } else { Need::Required };
    let claimed = NewRecord::prepare(flow, Owner::Host, End::Local, Purpose::Nat, need)
        .and_then(|new| ports::claim::<A>(ctx.skb.skb, new, segment));
    if claimed.is_err() {
        // The replies would go to the pod whose flow has the same ports, so that flow is evicted.
        // SAFETY: the search has ended, and the caller holds no record.
        if let Some(record) = unsafe { connections::get(Owner::Pod, flow) } {
            if !record.unassured && !record.is_closed() {
                return claimed.map(|()| false);
            }
            connections::remove(Owner::Pod, flow, record);
        }
        maps::count(Event::HostFlowUntracked);
    }
    Ok(claimed.is_ok())
}

/// Sets `transport.translated` for an ICMP error about a translated flow. The flow's pod may have sent the error, or
/// the node on the pod's behalf.
#[inline(always)]
fn translate_icmp_error<A: Version>(source: A, sender: Owner, transport: &mut Transport<A>, config: &Config) {
    let Transport { flow, translated, .. } = transport;
    if sender == Owner::Host || source.is_same(&A::from_address(&flow.local)) {
        let owner =
            if is_snat_address(A::from_address(&flow.local), config) { Owner::Host } else { Owner::Pod };
        // SAFETY: the reference is discarded at once. Only `translated` is needed.
        unsafe { connections::by_inside(owner, flow, translated) };
    }
}
