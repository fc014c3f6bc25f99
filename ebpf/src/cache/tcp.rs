//! Notifies the agent of TCP connections whose conntrack entries it must change.
//!
//! Conntrack does not see cached packets, so it loses track of the sequence numbers. The agent must prepare the
//! conntrack entry before the connection is cached, and correct it afterwards.

use eniac_common::{CacheCount, CacheStage, Connection, Flow, Owner, RecordKey, Segment, State};

use super::forwarded::ForwardedPacket;
use super::packet_info::PacketInfo;
use super::table;
use crate::clock;
use crate::maps::{self, CACHE_REQUESTS};
use crate::version::Version;

/// For a slower connection, maintaining the conntrack entry would cost about as much as the cache saves.
const MIN_PACKETS_PER_SECOND: u8 = 16;
/// The agent is notified each time that a connection has carried this many bytes, and clears the last acknowledgement
/// in the conntrack entry. Otherwise conntrack would reject a reset that is 2 GiB past that acknowledgement: see
/// `td_maxack` in `nf_conntrack_tcp_packet()` in net/netfilter/nf_conntrack_proto_tcp.c.
pub const MAX_UNREPORTED_BYTES: u32 = 1 << 29;

/// Handles a segment that took the stack path. Returns the reason not to learn from it, if there is one.
#[inline(always)]
pub fn track<A: Version>(
    owner: Owner,
    record: &mut Connection,
    forwarded: &ForwardedPacket<A>,
) -> Option<CacheCount> {
    let segment = forwarded.segment;
    if record.cache.stage == CacheStage::Allowed {
        let has_progressed =
            progress(record).wrapping_sub(record.cache.reported_progress) >= MAX_UNREPORTED_BYTES;
        if has_progressed || segment.has(Segment::RST) {
            notify_agent(owner, forwarded.key, record);
        }
        // Another tc filter on one of the links may hide the other end's acknowledgements from the cache's programs.
        if forwarded.is_between_pods() && !forwarded.are_links_cacheable() {
            let (sender, _) = record.sender_and_receiver(forwarded.sender);
            sender.unacknowledged = false;
            sender.retransmitting = false;
        }
        // The record must see the segment that ends a retransmission, a zero window or a close, so the flow's cache
        // entries are removed.
        if record.state != State::Established || segment.window == 0 {
            forwarded.remove_both_entries();
        }
    }
    match record.state {
        State::Established if segment.window != 0 => None,
        State::Established | State::Retransmitting => Some(CacheCount::Stalled),
        _ => Some(CacheCount::OpeningOrClosing),
    }
}

/// Returns `None` if the conntrack entry is prepared for caching. Otherwise it returns the reason not to learn, and
/// asks the agent to prepare the entry if the connection is fast enough.
#[inline(always)]
pub fn require_conntrack(owner: Owner, key: &Flow, record: &mut Connection) -> Option<CacheCount> {
    match record.cache.stage {
        CacheStage::Allowed => return None,
        CacheStage::Uncached if record.cache.packets < MIN_PACKETS_PER_SECOND => {
            return Some(CacheCount::SlowFlow);
        }
        CacheStage::Uncached => {
            record.cache.stage = CacheStage::Requested;
            if !notify_agent(owner, key, record) {
                record.cache.stage = CacheStage::Uncached;
            }
        }
        CacheStage::Requested | CacheStage::Refused | CacheStage::ResetConfirmed => {}
    }
    Some(CacheCount::ConntrackUnprepared)
}

/// Whether the packet is a reset with a wrong sequence number that conntrack would accept, while the agent is down and
/// cannot correct conntrack.
///
/// Conntrack accepts such a reset until the reset's receiver next sends a segment on the stack path. From that segment,
/// conntrack learns which sequence number a reset must have: see `IP_CT_TCP_FLAG_MAXACK_SET` in
/// `nf_conntrack_tcp_packet()` in net/netfilter/nf_conntrack_proto_tcp.c.
#[inline(always)]
pub fn must_drop_reset<A: Version>(info: &PacketInfo<A>) -> bool {
    info.is_tcp() && info.flags & Segment::RST != 0 && is_inexact_while_agent_is_down(info)
}

/// Whether the agent's heartbeat has expired, and the cache entries show that the reset's sequence number is neither
/// the sender's next number nor the receiver's last acknowledgement.
#[inline(never)]
fn is_inexact_while_agent_is_down<A: Version>(reset: &PacketInfo<A>) -> bool {
    let (Some(control), Some(sender)) = (maps::cache_control(), table::find(reset.key())) else {
        return false;
    };
    clock::nanoseconds() > control.attended_until_ns
        && reset.sequence != sender.end
        && table::find(&sender.out.reversed()).is_some_and(|receiver| {
            receiver.expires_ns <= control.attended_until_ns && reset.sequence != receiver.acked
        })
}

/// Returns a wrapping count that grows with the bytes sent in both directions.
#[inline(always)]
fn progress(record: &Connection) -> u32 {
    record.local.end.wrapping_add(record.remote.end)
}

/// Sends the record's key to the agent through the ring buffer `cache_requests`. Returns false if that is full.
#[inline(never)]
fn notify_agent(owner: Owner, flow: &Flow, record: &mut Connection) -> bool {
    let Some(mut entry) = CACHE_REQUESTS.reserve(0) else { return false };
    entry.write(RecordKey { flow: *flow, owner, _pad: 0 });
    entry.submit(0);
    record.cache.reported_progress = progress(record);
    true
}
