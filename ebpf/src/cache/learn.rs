//! Comparing a packet that leaves with how it came in, and keeping the difference.

use aya_ebpf::programs::TcContext;
use eniac_common::{
    CacheControl, CacheCount, CacheMode, Crossing, DropReason, Flow, LEASE_SECONDS, LinkKind, SECOND_NS,
    Shortcut,
};

use super::note::Note;
use super::sample::{Sample, Shape};
use super::{age, connection, route};
use crate::rewrite::fold;
use crate::version::Version;
use crate::{clock, maps, nat, packet};

/// No link of a node has a smaller MTU.
const SMALLEST_MTU: u16 = 576;

#[repr(C)]
pub struct Lesson<A> {
    out: Sample<A>,
    flow: Flow,
    shortcut: Shortcut<A>,
}

/// A packet's way through the stack.
pub struct Transit<'a, A> {
    pub came: &'a Sample<A>,
    pub out: &'a Crossing<A>,
    pub from: LinkKind,
    pub to: LinkKind,
    /// The key of `young_flows` and `once_cached`, which both directions share.
    pub flow: &'a Flow,
    pub is_from_local: bool,
    pub far_end: u32,
    pub now: u64,
    pub control: &'a CacheControl,
}

impl<A: Version> Transit<'_, A> {
    #[inline(always)]
    pub fn is_attended(&self) -> bool {
        self.now < self.control.attended_until_ns
    }

    #[inline(always)]
    pub fn may_learn(&self) -> bool {
        self.control.mode == CacheMode::On && self.is_attended()
    }

    #[inline(always)]
    pub fn has_admitted_links(&self) -> bool {
        maps::may_cache_on(self.came.crossing.ifindex) && maps::may_cache_on(self.out.ifindex)
    }

    #[inline(always)]
    pub fn drop_both_directions(&self) {
        let _ = A::flows().remove(&self.came.crossing);
        let _ = A::flows().remove(self.out.reversed());
    }
}

#[inline(always)]
pub fn observe<A: Version>(ctx: &TcContext, to: LinkKind, serial: u8) -> Result<CacheCount, DropReason> {
    let Some(Lesson { out, flow, shortcut }) = A::rooms().map(|rooms| &mut rooms.lesson) else {
        return Ok(CacheCount::OtherPacket);
    };
    *out = Sample::empty();
    if !packet::is_of::<A>(ctx) || out.read(ctx) != Shape::Plain {
        return Ok(CacheCount::OtherPacket);
    }
    let (Some(note), Some(control)) = (Note::on(ctx, out, serial), maps::cache_control()) else {
        return Ok(CacheCount::OtherPacket);
    };
    if core::mem::replace(&mut note.is_spent, true) {
        // Netfilter has sent a copy elsewhere, and an entry can repeat only one of the two.
        let _ = A::flows().remove(&note.sample.crossing);
        return Ok(CacheCount::OtherPacket);
    }
    let (came, from) = (&note.sample, note.from);
    let is_from_local = match (from, to) {
        (LinkKind::Eni, LinkKind::Eni) => return Ok(CacheCount::NoPod),
        (LinkKind::Pod, LinkKind::Pod) => {
            rank(came.crossing.source, came.crossing.source_port)
                < rank(out.crossing.destination, out.crossing.destination_port)
        }
        _ => from == LinkKind::Pod,
    };
    *flow =
        if is_from_local { came.crossing.as_sender_sees_it() } else { out.crossing.as_receiver_sees_it() };
    let transit = Transit {
        came,
        out: &out.crossing,
        from,
        to,
        flow,
        is_from_local,
        far_end: digest(if is_from_local { &out.crossing } else { &came.crossing }),
        now: clock::nanoseconds(),
        control,
    };

    let obstacle = match age::find(&transit) {
        Some(young) => age::follow(young, &transit),
        None => match connection::find(&transit) {
            Some(connection) => connection::follow(connection, &transit)?,
            None => Some(age::begin(&transit)),
        },
    };
    Ok(match obstacle {
        Some(reason) => reason,
        None => learn(ctx, &transit, out, note.generation, shortcut),
    })
}

#[inline(always)]
fn rank<A: Version>(address: A, port: u16) -> u64 {
    u64::from(u32::from_be(address.sum())) << 16 | u64::from(port)
}

/// The same for both directions. Nothing is learned from a packet whose two ends were not paired like this before.
#[inline(always)]
fn digest<A: Version>(crossing: &Crossing<A>) -> u32 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |address: A, port| {
        let product = rank(address, port).wrapping_mul(GOLDEN);
        (product >> 32) as u32 ^ product as u32
    };
    mix(crossing.source, crossing.source_port)
        .wrapping_add(mix(crossing.destination, crossing.destination_port))
}

#[inline(always)]
fn learn<A: Version>(
    ctx: &TcContext,
    transit: &Transit<A>,
    out: &Sample<A>,
    generation: u32,
    shortcut: &mut Shortcut<A>,
) -> CacheCount {
    let (came, skb) = (transit.came, packet::skb(ctx));
    if !transit.may_learn() {
        return CacheCount::Paused;
    }
    if !transit.has_admitted_links() {
        return CacheCount::LinkExcluded;
    }
    let priority = skb.priority;
    if u32::from(out.ttl) + 1 != u32::from(came.ttl)
        || out.tos != came.tos
        || out.acknowledgement != came.acknowledgement
        || out.size != came.size
        || skb.mark != 0
        || (priority != 0 && priority != priority_of(out.tos))
    {
        return CacheCount::Mangled;
    }
    if !route::leads_here(ctx, transit) {
        return CacheCount::OtherPacket;
    }
    let Some(&mut [destination_mac, source_mac]) = packet::in_place::<[[u8; 6]; 2]>(ctx, 0) else {
        return CacheCount::OtherPacket;
    };
    if came.is_tcp() && !connection::begin(transit) {
        return CacheCount::TableFull;
    }

    let (before, after) = (&came.crossing, &out.crossing);
    let expires_ns =
        transit.control.attended_until_ns.min(transit.now + u64::from(LEASE_SECONDS) * SECOND_NS);
    // SAFETY: the entry's memory outlives this run.
    let of_same_list = unsafe { A::flows().get(before) }.filter(|earlier| earlier.expires_ns == expires_ns);
    let known_to_fit = of_same_list.map_or(SMALLEST_MTU, |earlier| earlier.largest);
    *shortcut = Shortcut {
        key_digest: before.digest(),
        expires_ns,
        leased_tick: 0,
        queued_ns: transit.now,
        generation,
        acked: came.acknowledgement,
        // Only a packet can show the MTU of the route, whatever chose it. A larger one takes the stack.
        largest: known_to_fit.max(came.size.min(u16::MAX.into()) as u16),
        dscp: came.dscp(),
        ttl: came.ttl,
        priority: priority as u8,
        to_pod: transit.to == LinkKind::Pod,
        address_change: change(address_sum(before), address_sum(after)),
        port_change: change(port_sum(before), port_sum(after)),
        _pad: [0; 2],
        destination_mac,
        source_mac,
        out: *after,
    };
    if A::flows().insert(before, &*shortcut, 0).is_err() {
        return CacheCount::TableFull;
    }
    // A FIN or RST on another CPU may have looked for this entry a moment too early.
    if came.is_tcp() && !connection::find(transit).is_some_and(|connection| connection.is_open()) {
        let _ = A::flows().remove(before);
        return CacheCount::OpeningOrClosing;
    }
    if transit.to == LinkKind::Eni {
        nat::keep_for_a_lease::<A>(&after.as_sender_sees_it());
    } else if transit.from == LinkKind::Eni {
        nat::keep_for_a_lease::<A>(&before.as_receiver_sees_it());
    }
    CacheCount::Learned
}

/// The priority that forwarding itself gives a packet.
#[inline(always)]
fn priority_of(tos: u8) -> u32 {
    0x4620 >> ((tos >> 3 & 3) * 4) & 0xf
}

#[inline(always)]
fn address_sum<A: Version>(crossing: &Crossing<A>) -> u16 {
    let sum = |address: A| u32::from(fold(address.sum()));
    fold(sum(crossing.source) + sum(crossing.destination))
}

#[inline(always)]
fn port_sum<A: Version>(crossing: &Crossing<A>) -> u16 {
    fold(u32::from(crossing.source_port.to_be()) + u32::from(crossing.destination_port.to_be()))
}

/// In ones' complement, and 0 for no change.
#[inline(always)]
fn change(before: u16, after: u16) -> u16 {
    let change = fold(u32::from(!before) + u32::from(after));
    if change == 0xffff { 0 } else { change }
}
