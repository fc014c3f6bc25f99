//! Following a connection that has been cached, since conntrack can no longer tell a true reset from a stray one.

use aya_ebpf::bindings::BPF_NOEXIST;
use eniac_common::{CacheCount, DropReason, LEASE_SECONDS, LinkKind, OnceCached, Party, Reset, SECOND_NS};

use super::age;
use super::learn::Transit;
use crate::maps::{ONCE_CACHED, RESETS, YOUNG_FLOWS};
use crate::nat;
use crate::transport::Control;
use crate::version::Version;

/// How much data a receiver may have taken without acknowledging it yet.
const MOST_UNACKNOWLEDGED: u32 = 1 << 15;

/// Seconds after a reset for which a SYN waits for the agent, whatever keeps that from acting.
const LONGEST_HOLD: u32 = 5;

#[inline(always)]
pub fn find<A: Version>(transit: &Transit<A>) -> Option<&'static mut OnceCached> {
    if !transit.came.is_tcp() {
        return None;
    }
    // SAFETY: the entry's memory outlives this run, and every field is valid whichever CPU's write wins.
    ONCE_CACHED.get_ptr_mut(transit.flow).map(|connection| unsafe { &mut *connection })
}

/// Makes sure of a record, without which a connection is not cached.
#[inline(always)]
pub fn begin<A: Version>(transit: &Transit<A>) -> bool {
    let party = Party { last_seen: seconds(transit), ..Party::default() };
    let connection = OnceCached { far_end: transit.far_end, reset: Reset::No, local: party, remote: party };
    // This fails too if there is one.
    let _ = ONCE_CACHED.insert(transit.flow, &connection, BPF_NOEXIST.into());
    let Some(connection) = find(transit) else { return false };
    parties(connection, transit).0.acked = transit.came.acknowledgement;
    let _ = YOUNG_FLOWS.remove(transit.flow);
    true
}

/// Returns the reason not to learn from this packet, if there is one.
#[inline(always)]
pub fn follow<A: Version>(
    connection: &mut OnceCached,
    transit: &Transit<A>,
) -> Result<Option<CacheCount>, DropReason> {
    let came = transit.came;
    if came.has(Control::SYN) || connection.far_end != transit.far_end {
        if came.has(Control::SYN) && transit.is_attended() && confirm_reset(connection, transit) {
            // Conntrack has just sent it the way of the old connection. When it is sent again, it will not.
            return Err(DropReason::ResetPending);
        }
        transit.drop_both_directions();
        let _ = ONCE_CACHED.remove(transit.flow);
        return Ok(Some(age::begin(transit)));
    }

    let (now, was_open) = (seconds(transit), connection.is_open());
    // Whichever end this is from, it has not taken the reset or did not send it.
    if connection.reset == Reset::Likely && !came.has(Control::RST) {
        connection.reset = Reset::Doubted;
    }
    let (sender, receiver) = parties(connection, transit);
    // The answer may pass unseen while the receiver has a lease, or a foreign filter stands before the programs.
    if came.has_data && (!was_open || now > receiver.last_seen + LEASE_SECONDS) {
        sender.unanswered = transit.has_admitted_links();
    }
    receiver.unanswered &= came.has(Control::RST);
    sender.last_seen = now;
    sender.sent_fin |= came.has(Control::FIN);
    if came.acknowledges() {
        sender.acked = came.acknowledgement;
    }
    if came.has(Control::FIN | Control::RST) {
        end(connection, transit);
    }
    Ok((!connection.is_open() || !came.is_routine()).then_some(CacheCount::OpeningOrClosing))
}

#[inline(always)]
fn end<A: Version>(connection: &mut OnceCached, transit: &Transit<A>) {
    let (came, (sender, receiver)) = (transit.came, parties(connection, transit));
    // SAFETY: the entry's memory outlives this run.
    if let Some(answers) = unsafe { A::flows().get(transit.out.reversed()) } {
        receiver.acked = answers.acked;
    }
    let acked = receiver.acked;
    if transit.from == LinkKind::Eni {
        nat::reconsider_end::<A>(&came.crossing.as_receiver_sees_it(), came.flags, came.sequence, acked);
    }
    if came.has(Control::RST) {
        let ahead = came.sequence.wrapping_sub(acked);
        // The last acknowledgements may have gone with an evicted entry.
        sender.unanswered |= ahead < nat::PLAUSIBLE_IN_FLIGHT;
        match connection.reset {
            Reset::Pending | Reset::Done => {}
            _ if ahead == 0 => report_reset(connection, transit),
            _ if ahead <= MOST_UNACKNOWLEDGED => connection.reset = Reset::Likely,
            _ => connection.reset = Reset::Doubted,
        }
    }
    transit.drop_both_directions();
}

/// For a SYN: whether the connection whose ports it reuses was reset, and conntrack does not know yet.
#[inline(always)]
fn confirm_reset<A: Version>(connection: &mut OnceCached, transit: &Transit<A>) -> bool {
    if connection.reset == Reset::Likely && (connection.local.unanswered || connection.remote.unanswered) {
        report_reset(connection, transit);
    }
    let reset_at = connection.local.last_seen.max(connection.remote.last_seen);
    connection.reset == Reset::Pending && seconds(transit) <= reset_at + LONGEST_HOLD
}

#[inline(always)]
fn report_reset<A: Version>(connection: &mut OnceCached, transit: &Transit<A>) {
    connection.reset = Reset::Pending;
    // If the ring is full, the agent's sweep finds the record.
    let _ = RESETS.output(transit.flow, 0);
}

/// The packet's sender and its receiver.
#[inline(always)]
fn parties<'a, A: Version>(
    connection: &'a mut OnceCached,
    transit: &Transit<A>,
) -> (&'a mut Party, &'a mut Party) {
    let OnceCached { local, remote, .. } = connection;
    if transit.is_from_local { (local, remote) } else { (remote, local) }
}

#[inline(always)]
fn seconds<A: Version>(transit: &Transit<A>) -> u32 {
    (transit.now / SECOND_NS) as u32
}
