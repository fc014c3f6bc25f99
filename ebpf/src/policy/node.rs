//! Network policy for a pod's connection to the node. Such a packet leaves by no link, so it is judged in the node's
//! socket lookup, which sees the address after DNAT too.

use aya_ebpf::programs::SkLookupContext;
use eniac_common::{Address, DropReason, End, Owner, PolicyState, Protocol, Segment};

use super::check::{Check, Contents, Place};
use super::record::{self, Relation};
use crate::{accounting, maps};

const AF_INET: u32 = 2;

/// Reads a field of the context. The verifier accepts only a plain load of each field, at a constant offset.
macro_rules! field {
    ($ctx:ident.$($field:tt)+) => {
        // SAFETY: the context is valid until the program returns.
        unsafe { (&raw const (*$ctx.lookup).$($field)+).read_volatile() }
    };
}

/// Returns false if the packet must not reach a socket.
#[inline(always)]
pub fn to_node(ctx: &SkLookupContext) -> bool {
    let ifindex = field!(ctx.ingress_ifindex);
    let Some(link) = maps::policy_link(ifindex) else { return true };
    let mut source = Address::v4(field!(ctx.remote_ip4).to_ne_bytes());
    let mut destination = Address::v4(field!(ctx.local_ip4).to_ne_bytes());
    if field!(ctx.family) != AF_INET {
        source = Address::from_words([
            field!(ctx.remote_ip6[0]),
            field!(ctx.remote_ip6[1]),
            field!(ctx.remote_ip6[2]),
            field!(ctx.remote_ip6[3]),
        ]);
        destination = Address::from_words([
            field!(ctx.local_ip6[0]),
            field!(ctx.local_ip6[1]),
            field!(ctx.local_ip6[2]),
            field!(ctx.local_ip6[3]),
        ]);
    }
    // Any other source is a Service's address in a reply to the node, or a link-local address, which `from_pod` judges.
    if !source.is(&link.ipv4) && !source.is(&link.ipv6) {
        return true;
    }
    // SAFETY: the reference is not used once `judge` has run. No tc program runs a socket lookup for a packet from a
    // pod's veth while it uses the check.
    let Ok(check) = (unsafe { Check::current() }) else { return false };
    check.ifindex = ifindex;
    check.query.client = source;
    check.query.server = destination;
    check.query.client_port = u16::from_be(field!(ctx.remote_port));
    check.query.server_port = field!(ctx.local_port) as u16;
    check.query.protocol = field!(ctx.protocol);
    describe_flow(check);
    let verdict = judge();
    accounting::drops::in_socket_lookup(ifindex, verdict);
    let Err(reason) = verdict else { return true };
    maps::count_drop(reason);
    // SAFETY: the borrow lasts for one write.
    if let Ok(check) = unsafe { Check::current() } {
        check.has_refused_last = true;
    }
    false
}

/// Fills the rest of `check` from its query.
///
/// The record's key must be the flow as it is on the veth, because only there can the connection's later packets be
/// seen. That flow is the one that `from_pod` has just seen, unless the packet has waited in a queue since.
#[inline(always)]
fn describe_flow(check: &mut Check) {
    let Check { query, flow, last_from_pod, last_flags, .. } = check;
    let is_tcp = query.protocol == Protocol::Tcp as u32;
    flow.protocol = if is_tcp { Protocol::Tcp } else { Protocol::Udp };
    flow.local = query.client;
    flow.local_port = query.client_port;
    flow.remote = query.server;
    flow.remote_port = query.server_port;
    // The kernel looks for a listening socket only for a segment that belongs to no open connection.
    let mut flags = Segment::SYN;
    if last_from_pod.protocol == flow.protocol
        && last_from_pod.local_port == flow.local_port
        && last_from_pod.local.is(&flow.local)
    {
        *flow = *last_from_pod;
        flags = *last_flags;
    }
    let has_origin = flow.remote_port != query.server_port || !flow.remote.is(&query.server);
    check.state = PolicyState { has_origin, ..PolicyState::default() };
    check.segment = Segment { flags: if is_tcp { flags } else { 0 }, ..Segment::default() };
    check.contents = Contents::Flow;
    check.place = Place::Socket;
    check.sender = End::Local;
    check.owner = Owner::Pod;
    check.is_restricted = false;
}

#[inline(always)]
fn judge() -> Result<(), DropReason> {
    if record::follow()? != Relation::New {
        return Ok(());
    }
    record::judge_new()?;
    record::store()
}
