//! The flow cache. It learns what the network stack did to a flow's packet, and repeats that for later packets for one
//! second, without the network stack. `docs/internals/flow-cache.md` gives the rules.
//!
//! [`lookup`] runs where a packet comes in. On a hit, [`hit`] rewrites and redirects the packet. On a miss, the
//! packet's headers are saved as an ingress [`snapshot`], and the packet takes the stack path. [`learn_from`] runs
//! where the packet leaves, compares it with the snapshot, and stores the difference as a cache entry.

mod age;
pub mod entries;
mod forwarded;
pub mod hit;
mod learn;
pub mod packet_info;
pub mod record;
mod route;
mod snapshot;
pub mod table;
mod tcp;

use core::hint::cold_path;

use aya_ebpf::bindings::__sk_buff;
use aya_ebpf::programs::TcContext;
use eniac_common::{
    CacheControl, CacheCount, CacheMode, DropReason, FlowAction, FlowKey, LinkKind, PacketPath, Protocol,
    SECOND_NS,
};

use self::entries::expire;
pub use self::forwarded::LearnScratch;
use self::packet_info::{PacketInfo, Parsed};
pub use self::snapshot::SnapshotRing;
use crate::verdict::CONTINUE;
use crate::version::Version;
use crate::{clock, maps, packet_scratch};

/// What [`lookup`] returns in place of a tc action if the cache is on, and has no valid entry for the packet.
pub const MISS: i32 = -2;

/// Whether the agent's heartbeat is current.
#[inline(always)]
pub fn is_agent_running() -> bool {
    maps::cache_control().is_some_and(|control| clock::nanoseconds() < control.attended_until_ns)
}

/// Returns how long ago the agent's heartbeat expired, or 0 if it is current.
#[inline(always)]
pub fn seconds_without_agent() -> u32 {
    let expired_ns = maps::cache_control().map_or(0, |control| control.attended_until_ns);
    (clock::nanoseconds().saturating_sub(expired_ns) / SECOND_NS) as u32
}

/// Forwards the packet if the cache has a valid entry for it.
///
/// The calls to `cold_path` make the compiler lay out the code for a hit without jumps. The CPU runs a whole TCP stack
/// between two packets, so its branch predictor does not remember this program's branches.
#[inline(always)]
pub fn lookup<A: Version>(ctx: &TcContext) -> Result<i32, DropReason> {
    let Some(control) = maps::cache_control().filter(|control| control.mode != CacheMode::Off) else {
        cold_path();
        return Ok(CONTINUE);
    };
    let mut key = PacketInfo::<A>::empty().crossing;
    if packet_info::is_routable::<A>(ctx)
        && packet_info::read_key(ctx, &mut key) == Parsed::Plain
        // SAFETY: the only other entry that a hit looks up is that of the opposite direction.
        && let Some(action) = unsafe { table::find_mut(&key) }
    {
        // Each protocol gets its own copy of the code, which then never branches on the protocol.
        if key.protocol == Protocol::Tcp {
            return use_entry(ctx, action, FlowKey { protocol: Protocol::Tcp, ..key }, control);
        }
        return use_entry(ctx, action, FlowKey { protocol: Protocol::Udp, ..key }, control);
    }
    cold_path();
    Ok(MISS)
}

/// Forwards the packet by its flow's entry, or expires the entry if it does not apply.
#[inline(always)]
fn use_entry<A: Version>(
    ctx: &TcContext,
    action: &mut FlowAction<A>,
    key: FlowKey<A>,
    control: &CacheControl,
) -> Result<i32, DropReason> {
    let mut info = PacketInfo::with_key(key);
    if !info.read_fields(ctx) {
        cold_path();
        return Ok(MISS);
    }
    if info.is_data_or_ack() {
        let applies = hit::applies(action, &info, control.generation);
        action.acked = info.acknowledgement;
        action.end = info.end();
        if applies {
            maps::count_hit();
            return hit::forward(ctx, action, &info, PacketPath::Cached);
        }
    }
    cold_path();
    expire(action);
    Ok(MISS)
}

/// Prepares to learn from a packet that missed the cache, and is about to take the stack path.
#[inline(always)]
pub fn note_miss<A: Version>(ctx: &TcContext, from: LinkKind) -> Result<(), DropReason> {
    if save_snapshot::<A>(ctx.skb.skb, from) { Ok(()) } else { Err(DropReason::InexactReset) }
}

/// Returns false if the packet must be dropped.
#[inline(never)]
fn save_snapshot<A: Version>(skb: *mut __sk_buff, from: LinkKind) -> bool {
    let ctx = &TcContext::new(skb);
    if !packet_info::is_routable::<A>(ctx) {
        return true;
    }
    // SAFETY: nothing else that this function calls borrows the snapshots.
    let Some(ring) = (unsafe { packet_scratch::snapshots::<A>() }) else { return true };
    let snapshot = ring.next_snapshot();
    maps::count_cache(CacheCount::Miss);
    packet_info::pull_headers::<A>(ctx);
    match snapshot.sample.read(ctx) {
        Parsed::Plain if tcp::must_drop_reset(&snapshot.sample) => return false,
        Parsed::Plain => {
            snapshot.attach_to(ctx, from, maps::cache_control().map_or(0, |control| control.generation));
            return true;
        }
        Parsed::FirstFragment => {
            // SAFETY: `expire` looks up no entry.
            if let Some(action) = unsafe { table::find_mut(snapshot.sample.key()) } {
                expire(action);
            }
        }
        Parsed::Unusual => {}
    }
    maps::count_cache(CacheCount::UnusualPacket);
    true
}

/// Tries to learn a cache entry from a packet that is leaving by this link and will not be changed again. `serial`
/// identifies its ingress snapshot.
#[inline(always)]
pub fn learn_from<A: Version>(ctx: &TcContext, to: LinkKind, serial: u8) -> Result<(), DropReason> {
    learn::learn_from_packet::<A>(ctx, to, serial).map(maps::count_cache)
}
