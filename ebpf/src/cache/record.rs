//! Finds and updates the connection record of a flow whose packet has taken the stack path.

use eniac_common::{CacheStage, Connection, DropReason, End, FlowKey, Owner, Purpose, Segment};

use super::forwarded::ForwardedPacket;
use super::table;
use crate::connections::new::{Need, NewRecord};
use crate::version::Version;
use crate::{connections, maps};

/// Returns the flow's record, and creates it if the cache needs one. This function updates a record that only the cache
/// uses. The stages of SNAT and network policy update their own.
///
/// # Safety
/// As for [`connections::get`].
#[inline(always)]
pub unsafe fn find_and_update<A: Version>(
    forwarded: &ForwardedPacket<A>,
) -> Result<Option<(Owner, &'static mut Connection)>, DropReason> {
    let ForwardedPacket { key, segment, sender, .. } = *forwarded;
    // SAFETY: this reference is either returned, or is last used before `open` looks the record up again.
    let (owner, record) = match unsafe { connections::by_outside(Owner::Pod, key) } {
        // The packet is of another flow that has the same addresses and ports, which ends soon.
        Some((_, record)) if record.is_direct() => return Ok(None),
        Some((owner, record))
            if !record.purpose.is_only_for_cache() || !record.is_replaced_by(sender, segment) =>
        {
            (owner, record)
        }
        found => {
            if let Some((owner, record)) = found {
                connections::remove_for_reuse(owner, key, record)?;
            }
            // SAFETY: the earlier reference is no longer in use, and the caller rules out other references to the
            // record.
            let Some(opened) = (unsafe { open(forwarded) }) else { return Ok(None) };
            opened
        }
    };
    // SNAT or network policy checked this segment against sequence numbers that cache hits have made stale, so the
    // segment is tracked again with the current numbers.
    let ends_cached_connection =
        record.cache.stage == CacheStage::Allowed && segment.has(Segment::FIN | Segment::RST);
    if ends_cached_connection && !record.is_closed() {
        copy_sequence_numbers(record, sender, forwarded.incoming.key(), forwarded.reply_key);
    }
    // `was_missed` means that the earlier stage may have ignored this segment: it is an RST, or a FIN that the record
    // does not show yet.
    let was_missed = segment.has(Segment::RST) || !record.sender_and_receiver(sender).0.sent_fin;
    if record.purpose.is_only_for_cache() || (ends_cached_connection && was_missed) {
        connections::track(record, key.protocol, sender, segment);
    }
    // `copy_sequence_numbers` has set `cached_until` to 0 if it found the local end's numbers.
    if ends_cached_connection
        && segment.has(Segment::RST)
        && record.cache.cached_until != 0
        && !record.is_closed()
    {
        record.note_possible_reset(segment, forwarded.now);
    }
    Ok(Some((owner, record)))
}

/// Creates a record that only the cache uses.
///
/// # Safety
/// As for [`connections::get`].
#[inline(always)]
unsafe fn open<A: Version>(forwarded: &ForwardedPacket<A>) -> Option<(Owner, &'static mut Connection)> {
    if !forwarded.may_learn() || (forwarded.incoming.is_tcp() && !forwarded.segment.can_open()) {
        return None;
    }
    let (owner, purpose) = if forwarded.is_between_pods() {
        (Owner::Pod, Purpose::CacheOnVeth)
    } else if maps::pod_at(&forwarded.key.local).is_some() {
        (Owner::Pod, Purpose::Cache)
    } else {
        (Owner::Host, Purpose::Cache)
    };
    NewRecord::prepare(forwarded.key, owner, forwarded.sender, purpose, Need::Optional).ok()?.insert();
    // SAFETY: the caller rules out other references to the record.
    unsafe { connections::get(owner, forwarded.key) }.map(|record| (owner, record))
}

/// Copies the latest sequence numbers, which only the cache entries have, into the record.
#[inline(always)]
pub fn copy_sequence_numbers<A: Version>(
    record: &mut Connection,
    sender: End,
    sender_key: &FlowKey<A>,
    reply_key: &FlowKey<A>,
) {
    for (end, flow_key) in [(sender, sender_key), (sender.other(), reply_key)] {
        if let Some(action) = table::find(flow_key) {
            let (peer, _) = record.sender_and_receiver(end);
            if !peer.sent_fin {
                (peer.end, peer.acked) = (action.end, action.acked);
            }
            if end == End::Local {
                record.cache.cached_until = 0;
            }
        }
    }
}
