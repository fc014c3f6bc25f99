//! Comparing a packet that leaves with how it came in, and keeping the difference.

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{
    CacheControl, CacheCount, CacheMode, Connection, Crossing, DropReason, End, Flow, LEASE_SECONDS,
    LinkKind, Now, Owner, SECOND_NS, Segment, Shortcut, State,
};

use super::note::Note;
use super::sample::{Sample, Shape};
use super::{age, record, route, tcp};
use crate::rewrite::fold;
use crate::version::Version;
use crate::{clock, maps, packet};

/// No link of a node has a smaller MTU.
const SMALLEST_MTU: u16 = 576;
const DNS_PORT: u16 = 53;

#[repr(C)]
pub struct Lesson<A> {
    out: Sample<A>,
    answers: Crossing<A>,
    segment: Segment,
    key: Flow,
    shortcut: Shortcut<A>,
}

/// A packet's way through the stack.
pub struct Transit<'a, A> {
    pub came: &'a Sample<A>,
    pub out: &'a Sample<A>,
    /// How the other direction's packets come in.
    pub answers: &'a Crossing<A>,
    pub segment: &'a Segment,
    /// The key of the flow's record: the flow as it crosses its ENI, or as the lower of two pods sees it.
    pub key: &'a Flow,
    pub control: &'a CacheControl,
    pub now_ns: u64,
    pub now: Now,
    /// A digest of the flow as it crosses the link by which it is not keyed.
    pub far_end: u32,
    pub from: LinkKind,
    pub to: LinkKind,
    /// The end of the record from which the packet is.
    pub sender: End,
}

impl<A: Version> Transit<'_, A> {
    #[inline(always)]
    pub fn may_learn(&self) -> bool {
        self.control.mode == CacheMode::On && self.now_ns < self.control.attended_until_ns
    }

    #[inline(always)]
    pub fn is_between_pods(&self) -> bool {
        self.from == self.to
    }

    #[inline(always)]
    pub fn has_admitted_links(&self) -> bool {
        maps::may_cache_on(self.came.crossing.ifindex) && maps::may_cache_on(self.out.crossing.ifindex)
    }

    #[inline(always)]
    pub fn drop_both_directions(&self) {
        let _ = A::flows().remove(&self.came.crossing);
        let _ = A::flows().remove(self.answers);
    }
}

#[inline(always)]
pub fn observe<A: Version>(ctx: &TcContext, to: LinkKind, serial: u8) -> Result<CacheCount, DropReason> {
    let Some(Lesson { out, answers, segment, key, shortcut }) = A::rooms().map(|rooms| &mut rooms.lesson)
    else {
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
    if is_dns(&came.crossing) || is_dns(&out.crossing) {
        return Ok(CacheCount::Dns);
    }
    let (sender, is_keyed_as_it_came) = match (from, to) {
        (LinkKind::Eni, LinkKind::Eni) => return Ok(CacheCount::NoPod),
        (LinkKind::Eni, LinkKind::Pod) => (End::Remote, true),
        (LinkKind::Pod, LinkKind::Eni) => (End::Local, false),
        (LinkKind::Pod, LinkKind::Pod) => {
            let is_from_lower = rank(came.crossing.source, came.crossing.source_port)
                < rank(out.crossing.destination, out.crossing.destination_port);
            (if is_from_lower { End::Local } else { End::Remote }, is_from_lower)
        }
    };
    let (keyed, far) =
        if is_keyed_as_it_came { (&came.crossing, &out.crossing) } else { (&out.crossing, &came.crossing) };
    name_flow(keyed, sender, key);
    (*answers, *segment) = (out.crossing.reversed(), came.segment());
    let now_ns = clock::nanoseconds();
    let (now, far_end) = (Now::from_nanoseconds(now_ns), digest(far));
    let transit =
        Transit { came, out, answers, segment, key, control, now_ns, now, far_end, from, to, sender };

    let Some((owner, record)) = record::follow(&transit)? else {
        return Ok(match transit.may_learn() {
            false => CacheCount::Paused,
            true if came.is_routine() => CacheCount::TableFull,
            true => CacheCount::OpeningOrClosing,
        });
    };
    let of_tcp = if came.is_tcp() { tcp::follow(owner, record, &transit) } else { None };
    Ok(match age::follow(&mut record.cache, &transit).or(of_tcp) {
        Some(reason) => reason,
        None => {
            shortcut.generation = note.generation;
            learn(ctx.skb.skb, &transit, owner, record, shortcut)
        }
    })
}

#[inline(always)]
fn is_dns<A>(crossing: &Crossing<A>) -> bool {
    crossing.source_port == DNS_PORT || crossing.destination_port == DNS_PORT
}

#[inline(never)]
fn name_flow<A: Version>(crossing: &Crossing<A>, sender: End, flow: &mut Flow) {
    *flow = if sender == End::Local { crossing.as_sender_sees_it() } else { crossing.as_receiver_sees_it() };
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

/// `shortcut` is scratch memory, in which the caller has set the generation.
#[inline(never)]
fn learn<A: Version>(
    skb: *mut __sk_buff,
    transit: &Transit<A>,
    owner: Owner,
    record: &mut Connection,
    shortcut: &mut Shortcut<A>,
) -> CacheCount {
    let ctx = &TcContext::new(skb);
    let (came, out, skb) = (transit.came, transit.out, packet::skb(ctx));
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
    if came.is_tcp()
        && let Some(reason) = tcp::require_conntrack(owner, transit.key, record)
    {
        return reason;
    }

    let (before, after) = (&came.crossing, &out.crossing);
    let expires_ns =
        transit.control.attended_until_ns.min(transit.now_ns + u64::from(LEASE_SECONDS) * SECOND_NS);
    // SAFETY: the entry's memory outlives this run.
    let of_same_list = unsafe { A::flows().get(before) }.filter(|earlier| earlier.expires_ns == expires_ns);
    let known_to_fit = of_same_list.map_or(SMALLEST_MTU, |earlier| earlier.largest);
    *shortcut = Shortcut {
        key_digest: before.digest(),
        expires_ns,
        leased_tick: 0,
        queued_ns: transit.now_ns,
        generation: shortcut.generation,
        acked: came.acknowledgement,
        end: came.end(),
        first_progress: came.acknowledgement.wrapping_add(came.end()),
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
    if came.is_tcp() && core::hint::black_box(&*record).state != State::Established {
        let _ = A::flows().remove(before);
        return CacheCount::OpeningOrClosing;
    }
    record.note_lease(transit.sender, transit.now.seconds);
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
