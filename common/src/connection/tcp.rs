//! Tracks a TCP connection closely enough to know how long its record must last.
//!
//! Unlike conntrack, this code rejects no packet. A segment from the remote end changes the record only if its sequence
//! and acknowledgement numbers fit the connection, so a forged segment cannot end the connection. The local end is
//! trusted, because it can only harm itself, and its segments resynchronise a record that has missed packets.

use super::end::End;
use super::record::{Connection, Now, State};
use super::segment::{Segment, TcpPeer};
use crate::{CacheStage, CacheState, MIN_CACHED_TCP_AGE_MS};

/// How many bytes a remote segment may be ahead of the previous segment, because the segments between were lost.
const MAX_GAP: u32 = 1 << 26;
/// TCP's largest window. A segment that is further behind than this is not a retransmission.
const MAX_WINDOW: u32 = 1 << 30;
/// How far an acknowledgement may lag behind an earlier one. This is `MAXACKWINCONST` in
/// net/netfilter/nf_conntrack_proto_tcp.c.
const MAX_ACK_LAG: u32 = 66_000;
/// After this many unanswered repeats of a segment without data, such as a keepalive, the timeout is shortened. This is
/// the default of `tcp_max_retrans`, which `nf_conntrack_tcp_packet()` in the same file applies.
const MAX_REPEATS: u8 = 3;

/// Whether `number` is at most `distance` before `limit`, and not after it.
#[inline(always)]
fn is_within(number: u32, distance: u32, limit: u32) -> bool {
    limit.wrapping_sub(number) <= distance
}

impl Connection {
    /// Whether the segment opens a new connection on the same ports. The caller must then remove this record.
    #[inline(always)]
    pub fn is_replaced_by(&self, from: End, segment: &Segment) -> bool {
        segment.is_bare_syn() && (self.is_closed() || (from == End::Local && self.state != State::Opening))
    }

    /// Whether `syn` is the first SYN that the end `from` sends on this connection, or a retransmission of it.
    #[inline(always)]
    pub fn is_part_of_handshake(&self, from: End, syn: &Segment) -> bool {
        let peer = if from == End::Local { &self.local } else { &self.remote };
        self.state == State::Opening && (!peer.seen || peer.end == syn.end())
    }

    /// Whether a server that still has this connection in TIME_WAIT would accept `syn` on the same ports.
    #[inline(always)]
    pub fn time_wait_accepts(&self, syn: &Segment) -> bool {
        syn.sequence.wrapping_sub(self.local.end).cast_signed() > 0
    }

    /// Returns whether the segment belongs to the connection, and so restarts the record's timeout.
    #[inline(always)]
    pub(super) fn track_segment(&mut self, from: End, segment: &Segment, now: Now) -> bool {
        if !segment.has_valid_flags() {
            return false;
        }
        if segment.has(Segment::RST) {
            return self.track_reset(from, segment);
        }
        if from == End::Remote && !self.fits(segment) {
            return false;
        }
        if segment.has(Segment::SYN) && self.state != State::Opening {
            // The local end has accepted a SYN that the record ignored.
            self.state = State::Opening;
            self.opener = End::Remote;
            self.unassured = true;
            self.local = TcpPeer::default();
            self.remote = TcpPeer::default();
            self.cache = CacheState::default();
        }
        if self.state != State::Reset {
            self.update_tcp_peers(from, segment, now);
            self.update_state(from, segment);
        }
        true
    }

    /// Whether the flow cache may be forwarding this connection under another record, so that this record misses most
    /// of its segments. That is so for network policy's record of a translated connection, or of one between two pods.
    #[inline(always)]
    pub(super) fn sees_only_samples(&self, now: Now) -> bool {
        self.purpose.is_for_policy()
            && self.cache.last_packet == 0
            && !self.is_direct()
            && self.state != State::Opening
            && now.milliseconds.wrapping_sub(self.opened_ms) >= MIN_CACHED_TCP_AGE_MS
    }

    /// Follows a connection by its flags alone, because the sequence numbers cannot be checked after missed segments.
    /// The local end answers a forged reset with a challenge ACK, which makes the connection established again.
    #[inline(always)]
    pub(super) fn track_sample(&mut self, from: End, segment: &Segment) {
        if segment.has(Segment::RST) {
            self.state = State::Reset;
            return;
        }
        if self.state == State::Reset && !(from == End::Local && segment.is_plain_ack()) {
            return;
        }
        let (sender, receiver) = self.sender_and_receiver(from);
        sender.seen = true;
        sender.end = segment.end();
        sender.acked = segment.acknowledgement;
        sender.sent_fin |= segment.has(Segment::FIN);
        sender.stop_waiting();
        receiver.stop_waiting();
        self.update_state(from, segment);
    }

    /// Whether the numbers of a segment from the remote end fit the connection.
    #[inline(always)]
    fn fits(&self, segment: &Segment) -> bool {
        let (local, remote) = (&self.local, &self.remote);
        let in_flight = local.end.wrapping_sub(remote.acked).min(MAX_WINDOW);
        let ack_fits = !local.seen
            || !segment.has(Segment::ACK)
            || is_within(segment.acknowledgement, in_flight + MAX_ACK_LAG, local.end);
        if segment.has(Segment::SYN) {
            return self.state == State::Opening && ack_fits;
        }
        if !local.seen && !remote.seen {
            return segment.is_plain_ack();
        }
        if segment.has(Segment::FIN) && !self.follows_acknowledgement(segment.end()) {
            return false;
        }
        let sequence_fits = !remote.seen
            || is_within(segment.sequence, MAX_WINDOW + MAX_GAP, remote.end.wrapping_add(MAX_GAP));
        // The record sees only a sample of a cached connection's segments.
        (ack_fits && sequence_fits) || (segment.is_plain_ack() && self.cache.stage == CacheStage::Allowed)
    }

    /// Whether a sequence number of the remote end is at or shortly after the local end's last acknowledgement. A
    /// forged segment can move the remote end's recorded numbers, but not that acknowledgement.
    #[inline(always)]
    fn follows_acknowledgement(&self, number: u32) -> bool {
        !self.local.seen || number.wrapping_sub(self.local.acked) <= MAX_GAP
    }

    /// Returns whether the reset is accepted. A receiver accepts a reset only at the exact sequence number, and answers
    /// any other in its window with a challenge ACK (RFC 5961, section 3.2).
    #[inline(always)]
    fn track_reset(&mut self, from: End, segment: &Segment) -> bool {
        let local = &self.local;
        let remote = &self.remote;
        let sequence = segment.sequence;
        let is_exact = match self.state {
            _ if from == End::Local => true,
            State::Opening if !remote.seen => segment.has(Segment::ACK) && self.fits(segment),
            _ => {
                (local.seen && sequence == local.acked)
                    || (remote.seen
                        && is_within(sequence, remote.sent_fin.into(), remote.end)
                        && self.follows_acknowledgement(remote.end))
            }
        };
        if is_exact {
            self.state = State::Reset;
        }
        is_exact
    }

    /// Handles a reset that could not be verified, because the connection's last sequence numbers were lost with its
    /// cache entries. If the reset may be genuine, the record's timeout drops to five minutes. An end that is still
    /// alive sends a challenge ACK, which restores the timeout.
    #[inline(always)]
    pub fn note_possible_reset(&mut self, segment: &Segment, now: Now) {
        if self.local.seen && self.follows_acknowledgement(segment.sequence) {
            self.last_seen = now.seconds;
            self.remote.retransmitting = true;
        }
    }

    #[inline(always)]
    fn update_tcp_peers(&mut self, from: End, segment: &Segment, now: Now) {
        // The acknowledgement of this segment may be a cache hit, which the record does not see.
        let may_miss_ack = now.seconds <= self.cache.cached_until;
        let end = segment.end();
        let acknowledgement = segment.acknowledgement;
        let uses_sequence_space = end != segment.sequence;
        let (sender, receiver) = self.sender_and_receiver(from);

        let is_first = !sender.seen || segment.has(Segment::SYN);
        if is_first || !is_within(end, MAX_WINDOW, sender.end) {
            sender.end = end;
            sender.repeats = 0;
            sender.unacknowledged |= uses_sequence_space && !may_miss_ack;
        } else if acknowledgement == sender.acked && segment.window == sender.window {
            sender.repeats = sender.repeats.saturating_add(1);
            sender.retransmitting |= uses_sequence_space || sender.repeats >= MAX_REPEATS;
        }
        if is_first && (segment.has(Segment::SYN) || !receiver.seen) {
            receiver.acked = segment.sequence;
        }
        let window = segment.window;
        let is_window_closed = window == 0;
        sender.seen = true;
        sender.window = window;
        sender.zero_window = is_window_closed;
        sender.sent_fin |= segment.has(Segment::FIN);

        receiver.repeats = 0;
        receiver.retransmitting = false;
        receiver.zero_window = false;
        if segment.has(Segment::ACK) {
            sender.acked = acknowledgement;
            if !is_within(acknowledgement, MAX_WINDOW, receiver.end.wrapping_sub(1)) {
                receiver.end = acknowledgement;
                receiver.unacknowledged = false;
            }
        }
    }

    #[inline(always)]
    fn update_state(&mut self, from: End, segment: &Segment) {
        let local = &self.local;
        let remote = &self.remote;
        let before = self.state;
        let has_reply = local.seen & remote.seen;
        let completes_handshake = !segment.has(Segment::SYN)
            && (from == End::Local || from == self.opener || segment.data_length > 0);
        let state = match (
            local.sent_fin || matches!(before, State::ClosedInside | State::Closed),
            remote.sent_fin || matches!(before, State::ClosedOutside | State::Closed),
        ) {
            (true, true) => State::Closed,
            (true, false) => State::ClosedInside,
            (false, true) => State::ClosedOutside,
            _ if before == State::Opening && !completes_handshake => State::Opening,
            _ if local.retransmitting | remote.retransmitting => State::Retransmitting,
            _ => State::Established,
        };
        // The state is written only if it changes, so that a packet on one CPU does not undo a reset on another.
        if state != before {
            self.state = state;
        }
        if self.unassured && has_reply && state != State::Opening {
            self.unassured = false;
        }
    }
}
