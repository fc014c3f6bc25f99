//! Following a TCP connection, closely enough to know how long its record must last.
//!
//! Unlike conntrack this rejects no packet. A segment from the remote end changes the record only if its numbers
//! fit the connection, so a forged one cannot end it. The local end is trusted, since it can only harm itself, and
//! its segments bring a record that has missed packets back in step.

use super::{Connection, End, Now, State};
use crate::CacheStage;

/// How far a remote segment may lie beyond the last one, because those between were lost.
const MAX_GAP: u32 = 1 << 26;
/// TCP's largest window. A segment that is further behind than this is not a retransmission.
const MAX_WINDOW: u32 = 1 << 30;
/// How far an acknowledgement may lag behind an earlier one. The value is conntrack's.
const MAX_ACK_LAG: u32 = 66_000;
/// After so many repeats of a probe without an answer, conntrack shortens its timeout.
const MAX_REPEATS: u8 = 3;

/// The parts of a TCP header that the record follows.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledgement: u32,
    pub data_length: u32,
    pub window: u16,
    pub flags: u8,
}

impl Segment {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    #[inline(always)]
    pub fn has(&self, any_of: u8) -> bool {
        self.flags & any_of != 0
    }

    #[inline(always)]
    fn control_flags(&self) -> u8 {
        self.flags & (Self::FIN | Self::SYN | Self::RST | Self::ACK)
    }

    #[inline(always)]
    pub fn is_bare_syn(&self) -> bool {
        self.control_flags() == Self::SYN
    }

    /// Whether it acknowledges, and neither opens nor closes. It may carry data.
    #[inline(always)]
    pub fn is_plain_ack(&self) -> bool {
        self.control_flags() == Self::ACK
    }

    /// Whether conntrack would create an entry for it. A plain ACK picks a connection up half way.
    #[inline(always)]
    pub fn can_open(&self) -> bool {
        self.is_bare_syn() || self.is_plain_ack()
    }

    #[inline(always)]
    fn has_valid_flags(&self) -> bool {
        const SYN_ACK: u8 = Segment::SYN | Segment::ACK;
        const RST_ACK: u8 = Segment::RST | Segment::ACK;
        const FIN_ACK: u8 = Segment::FIN | Segment::ACK;
        matches!(self.control_flags(), Self::SYN | SYN_ACK | Self::RST | RST_ACK | FIN_ACK | Self::ACK)
    }

    /// The sequence number that follows it.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.sequence.wrapping_add(self.data_length).wrapping_add(self.has(Self::SYN | Self::FIN).into())
    }
}

/// What one end of a TCP connection has sent.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Party {
    /// The sequence number that follows all that it has sent.
    pub end: u32,
    /// Its last acknowledgement of the other end's data.
    pub acked: u32,
    /// The window of its last segment, unscaled.
    pub window: u16,
    /// How often it has repeated that segment since the other end last sent one.
    pub repeats: u8,
    pub seen: bool,
    pub sent_fin: bool,
    /// The other end has yet to acknowledge some of its data.
    pub unacknowledged: bool,
    /// It has sent something again, and the other end has sent nothing since.
    pub retransmitting: bool,
    /// Its last segment closed its window, and the other end has sent nothing since.
    pub zero_window: bool,
}

impl Party {
    /// Whether a live peer would soon send something. If none does, the connection is dead.
    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.unacknowledged | self.retransmitting | self.zero_window
    }
}

/// Whether `number` is at most `distance` before `limit`, and not after it.
#[inline(always)]
fn is_within(number: u32, distance: u32, limit: u32) -> bool {
    limit.wrapping_sub(number) <= distance
}

impl Connection {
    /// Whether the segment opens a new connection on the ports of this one, whose record must then be removed.
    #[inline(always)]
    pub fn is_replaced_by(&self, from: End, segment: &Segment) -> bool {
        segment.is_bare_syn() && (self.is_closed() || (from == End::Local && self.state != State::Opening))
    }

    /// Whether a server that still has this connection in TIME_WAIT would accept `syn` on the same ports.
    #[inline(always)]
    pub fn is_older_than(&self, syn: &Segment) -> bool {
        syn.sequence.wrapping_sub(self.local.end).cast_signed() > 0
    }

    /// Returns whether the segment belongs to the connection, and so prolongs it.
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
            (self.state, self.opener, self.unassured) = (State::Opening, End::Remote, true);
            (self.local, self.remote, self.cache) = Default::default();
        }
        if self.state != State::Reset {
            self.update_parties(from, segment, now);
            self.update_state(from, segment);
        }
        true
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

    /// Whether a number of the remote end is at or shortly after the last that the local end acknowledged. Unlike the
    /// remote end's own numbers, that one cannot be moved by a forged segment.
    #[inline(always)]
    fn follows_acknowledgement(&self, number: u32) -> bool {
        !self.local.seen || number.wrapping_sub(self.local.acked) <= MAX_GAP
    }

    /// A receiver takes a reset only at the exact sequence number, and challenges any other (RFC 5961).
    #[inline(always)]
    fn track_reset(&mut self, from: End, segment: &Segment) -> bool {
        let (local, remote, sequence) = (&self.local, &self.remote, segment.sequence);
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

    /// For a reset that was not exact, on a connection whose last numbers were lost with its cache entries. If the
    /// reset may be true, the record waits five minutes for the challenge that a live end would send.
    #[inline(always)]
    pub fn note_possible_reset(&mut self, segment: &Segment, now: Now) {
        if self.local.seen && self.follows_acknowledgement(segment.sequence) {
            (self.last_seen, self.remote.retransmitting) = (now.seconds, true);
        }
    }

    #[inline(always)]
    fn update_parties(&mut self, from: End, segment: &Segment, now: Now) {
        // The acknowledgement of this segment may pass unseen through the cache.
        let may_miss_answer = now.seconds <= self.cache.leased_until;
        let (end, acknowledgement) = (segment.end(), segment.acknowledgement);
        let takes_space = end != segment.sequence;
        let (sender, receiver) = self.parties(from);

        let is_first = !sender.seen || segment.has(Segment::SYN);
        if is_first || !is_within(end, MAX_WINDOW, sender.end) {
            (sender.end, sender.repeats) = (end, 0);
            sender.unacknowledged |= takes_space && !may_miss_answer;
        } else if acknowledgement == sender.acked && segment.window == sender.window {
            sender.repeats = sender.repeats.saturating_add(1);
            sender.retransmitting |= takes_space || sender.repeats >= MAX_REPEATS;
        }
        if is_first && (segment.has(Segment::SYN) || !receiver.seen) {
            receiver.acked = segment.sequence;
        }
        (sender.seen, sender.window, sender.zero_window) = (true, segment.window, segment.window == 0);
        sender.sent_fin |= segment.has(Segment::FIN);

        (receiver.repeats, receiver.retransmitting, receiver.zero_window) = (0, false, false);
        if segment.has(Segment::ACK) {
            sender.acked = acknowledgement;
            if !is_within(acknowledgement, MAX_WINDOW, receiver.end.wrapping_sub(1)) {
                (receiver.end, receiver.unacknowledged) = (acknowledgement, false);
            }
        }
    }

    #[inline(always)]
    fn update_state(&mut self, from: End, segment: &Segment) {
        let (local, remote, before) = (&self.local, &self.remote, self.state);
        let is_answered = local.seen & remote.seen;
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
        // Writing only a change keeps a packet on one CPU from undoing a reset on another.
        if state != before {
            self.state = state;
        }
        if self.unassured && is_answered && state != State::Opening {
            self.unassured = false;
        }
    }
}
