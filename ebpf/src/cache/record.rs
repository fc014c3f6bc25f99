//! Finding and updating the record of a flow whose packet has taken the stack.

use eniac_common::{CacheStage, Connection, DropReason, End, Owner, Purpose, Segment};

use super::learn::Transit;
use crate::connections::new::{Need, NewRecord};
use crate::version::Version;
use crate::{connections, maps};

/// The ENIs' programs update a record that translation needs. The cache adds and updates those of other flows.
#[inline(always)]
pub fn follow<A: Version>(
    transit: &Transit<A>,
) -> Result<Option<(Owner, &'static mut Connection)>, DropReason> {
    let Transit { key, segment, sender, .. } = *transit;
    let (owner, record) = match connections::by_outside(Owner::Pod, key) {
        Some((owner, record))
            if record.purpose == Purpose::Nat || !record.is_replaced_by(sender, segment) =>
        {
            (owner, record)
        }
        found => {
            if let Some((owner, record)) = found {
                connections::retire(owner, key, record)?;
            }
            let Some(opened) = open(transit) else { return Ok(None) };
            opened
        }
    };
    // The ENI's program has judged this segment by numbers that the cache has overtaken, so it is judged again.
    let ends_cached_connection =
        record.cache.stage == CacheStage::Allowed && segment.has(Segment::FIN | Segment::RST);
    if ends_cached_connection && !record.is_closed() {
        catch_up(record, transit);
    }
    let was_missed = segment.has(Segment::RST) || !record.parties(sender).0.sent_fin;
    if record.purpose != Purpose::Nat || (ends_cached_connection && was_missed) {
        connections::track(record, key.protocol, sender, segment);
    }
    // `catch_up` ends the lease where it finds the numbers.
    if ends_cached_connection
        && segment.has(Segment::RST)
        && record.cache.leased_until != 0
        && !record.is_closed()
    {
        record.note_possible_reset(segment, transit.now);
    }
    Ok(Some((owner, record)))
}

#[inline(always)]
fn open<A: Version>(transit: &Transit<A>) -> Option<(Owner, &'static mut Connection)> {
    if !transit.may_learn() || (transit.came.is_tcp() && !transit.segment.can_open()) {
        return None;
    }
    let (owner, purpose) = match transit.is_between_pods() {
        true => (Owner::Pod, Purpose::CacheBetweenPods),
        false if maps::pod_mut(&transit.key.local).is_some() => (Owner::Pod, Purpose::Cache),
        false => (Owner::Host, Purpose::Cache),
    };
    NewRecord::prepare(transit.key, owner, transit.sender, purpose, Need::Optional).ok()?.insert();
    connections::get(owner, transit.key).map(|record| (owner, record))
}

/// Copies the sequence numbers that only the cache has seen into the record.
#[inline(always)]
fn catch_up<A: Version>(record: &mut Connection, transit: &Transit<A>) {
    let other = if transit.sender == End::Local { End::Remote } else { End::Local };
    for (end, crossing) in [(transit.sender, &transit.came.crossing), (other, transit.answers)] {
        // SAFETY: the entry's memory outlives this run.
        if let Some(shortcut) = unsafe { A::flows().get(crossing) } {
            let (party, _) = record.parties(end);
            if !party.sent_fin {
                (party.end, party.acked) = (shortcut.end, shortcut.acked);
            }
            if end == End::Local {
                record.cache.leased_until = 0;
            }
        }
    }
}
