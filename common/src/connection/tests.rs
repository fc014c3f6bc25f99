//! Tests the states, timeouts and eviction ranks that a connection record goes through.

use super::*;
use crate::{Address, CacheStage, Flow, Protocol};

use End::{Local, Remote};

const TIMEOUTS: Timeouts = Timeouts { tcp: 86_400, udp: 120 };
const FIN: u8 = Segment::FIN | Segment::ACK;
const SYN: u8 = Segment::SYN;
const RST: u8 = Segment::RST;
const ACK: u8 = Segment::ACK;

/// A connection record, with the real sequence numbers of both ends and a clock.
struct TestConnection {
    record: Connection,
    protocol: Protocol,
    /// The next sequence number of each end, indexed by `End`.
    next: [u32; 2],
    now_ms: u64,
}

impl TestConnection {
    fn new(protocol: Protocol, opener: End) -> Self {
        let address = Address::v4([10, 0, 16, 5]);
        let flow = Flow { protocol, local: address, remote: address, local_port: 1, remote_port: 2 };
        let now_ms = 1_000_000;
        let record = Connection::new(&flow, opener, Purpose::Nat, Now::from_nanoseconds(now_ms * 1_000_000));
        // The local end's sequence numbers wrap during a test.
        Self { record, protocol, next: [u32::MAX - 5, 2_000_000_000], now_ms }
    }

    fn established(opener: End) -> Self {
        let mut tcp = Self::new(Protocol::Tcp, opener);
        let other = if opener == Local { Remote } else { Local };
        tcp.send(opener, SYN, 0).send(other, SYN | ACK, 0).send(opener, ACK, 0);
        tcp
    }

    fn now(&self) -> Now {
        Now::from_nanoseconds(self.now_ms * 1_000_000)
    }

    fn wait(&mut self, milliseconds: u64) -> &mut Self {
        self.now_ms += milliseconds;
        self
    }

    /// Returns the segment that the end `from` would send next.
    fn segment(&self, from: End, flags: u8, data_length: u32) -> Segment {
        let sequence = self.next[from as usize];
        let acknowledgement = self.next[1 - from as usize];
        Segment { sequence, acknowledgement, data_length, window: 500, flags }
    }

    fn send(&mut self, from: End, flags: u8, data_length: u32) -> &mut Self {
        let segment = self.segment(from, flags, data_length);
        self.next[from as usize] = segment.end();
        self.inject(from, segment)
    }

    /// Passes a segment to the record without advancing the real sequence numbers.
    fn inject(&mut self, from: End, segment: Segment) -> &mut Self {
        self.record.track(self.protocol, from, &segment, self.now());
        self
    }

    fn state_and_timeout(&self) -> (State, u32) {
        (self.record.state, self.record.timeout(self.protocol, TIMEOUTS))
    }

    fn rank(&self) -> EvictionRank {
        self.record.eviction_rank(self.protocol, TIMEOUTS, self.now().seconds)
    }
}

#[test]
fn each_step_of_a_connection_has_conntracks_timeout() {
    for (client, server, half_closed) in
        [(Local, Remote, State::ClosedInside), (Remote, Local, State::ClosedOutside)]
    {
        let mut tcp = TestConnection::new(Protocol::Tcp, client);
        for (from, flags, data_length, state, timeout) in [
            (client, SYN, 0, State::Opening, 120),
            (server, SYN | ACK, 0, State::Opening, 60),
            (client, ACK, 0, State::Established, 86_400),
            (client, ACK, 100, State::Established, 300),
            (server, ACK, 0, State::Established, 86_400),
            (client, FIN, 0, half_closed, 120),
            (server, ACK, 0, half_closed, 3600),
            (server, ACK, 100, half_closed, 300),
            (server, FIN, 0, State::Closed, 30),
            (client, ACK, 0, State::Closed, 120),
        ] {
            assert_eq!(
                tcp.send(from, flags, data_length).state_and_timeout(),
                (state, timeout),
                "{from:?} {flags:#x}"
            );
        }
    }
}

#[test]
fn a_silent_peer_shortens_the_timeout_and_a_reply_restores_it() {
    let mut tcp = TestConnection::established(Local);
    let request = tcp.segment(Local, ACK, 14);
    assert_eq!(
        tcp.send(Local, ACK, 14).inject(Local, request).state_and_timeout(),
        (State::Retransmitting, 300)
    );
    assert_eq!(tcp.send(Remote, ACK, 0).state_and_timeout(), (State::Established, 86_400));

    let keepalive = Segment { sequence: tcp.next[0].wrapping_sub(1), ..tcp.segment(Local, ACK, 0) };
    assert_eq!(tcp.inject(Local, keepalive).inject(Local, keepalive).state_and_timeout().1, 86_400);
    assert_eq!(tcp.inject(Local, keepalive).state_and_timeout(), (State::Retransmitting, 300));

    let closed_window = Segment { window: 0, ..tcp.segment(Remote, ACK, 0) };
    assert_eq!(tcp.inject(Remote, closed_window).state_and_timeout(), (State::Established, 300));
    assert_eq!(tcp.send(Remote, ACK, 0).state_and_timeout().1, 86_400);
}

#[test]
fn an_out_of_window_segment_does_not_change_the_record() {
    for (flags, sequence_offset, ack_offset) in [
        (RST, 1, 0),
        (RST, u32::MAX, 0),
        (FIN, 1 << 31, 0),
        (FIN, 0, 1),
        (ACK, 10, 0u32.wrapping_sub(70_000)),
        (SYN, 0, 0),
        (SYN | ACK, 0, 0),
        (SYN | FIN, 0, 0),
    ] {
        let mut tcp = TestConnection::established(Local);
        let before = tcp.record;
        let mut forged = tcp.segment(Remote, flags, 0);
        forged.sequence = forged.sequence.wrapping_add(sequence_offset);
        forged.acknowledgement = forged.acknowledgement.wrapping_add(ack_offset);
        assert_eq!(tcp.wait(5000).inject(Remote, forged).record, before, "{forged:?}");
    }
}

#[test]
fn a_valid_reset_ends_a_connection_in_every_state() {
    let mut refused = TestConnection::new(Protocol::Tcp, Local);
    let mut behind_data = TestConnection::established(Local);
    let mut answering_data = TestConnection::established(Remote);
    refused.send(Local, SYN, 0).send(Remote, RST | ACK, 0);
    behind_data.send(Remote, ACK, 100).send(Remote, RST, 0).send(Local, ACK, 0);
    answering_data.send(Local, ACK, 100).send(Remote, RST, 0);
    for tcp in [refused, behind_data, answering_data] {
        assert_eq!((tcp.state_and_timeout(), tcp.rank()), ((State::Reset, 10), EvictionRank::Closed));
    }
}

#[test]
fn a_connection_picked_up_mid_stream_is_assured_by_its_first_reply() {
    for (first, second) in [(Local, Remote), (Remote, Local)] {
        let mut tcp = TestConnection::new(Protocol::Tcp, first);
        assert_eq!(tcp.send(first, ACK, 0).state_and_timeout(), (State::Established, 300));
        assert_eq!(tcp.rank(), EvictionRank::Unassured);
        assert_eq!(tcp.send(second, ACK, 0).state_and_timeout(), (State::Established, 86_400));
        assert_eq!(tcp.rank(), EvictionRank::Never);
    }
}

#[test]
fn a_record_that_missed_packets_resynchronises_from_the_local_end() {
    for missed in [70_000, 1 << 29, 1 << 31] {
        let mut tcp = TestConnection::established(Local);
        tcp.next = tcp.next.map(|next| next.wrapping_add(missed));
        tcp.send(Remote, ACK, 10).send(Local, ACK, 0).send(Remote, ACK, 0);
        assert_eq!(tcp.state_and_timeout(), (State::Established, 86_400), "{missed}");
        assert_eq!(tcp.send(Remote, FIN, 0).state_and_timeout().0, State::ClosedOutside, "{missed}");
    }
}

#[test]
fn a_record_upgraded_from_layout_1_keeps_its_timeout_and_learns_the_sequence_numbers() {
    let mut tcp = TestConnection::new(Protocol::Tcp, Local);
    tcp.record.state = State::Established;
    tcp.record.unassured = false;
    let fin = tcp.segment(Remote, FIN, 0);
    tcp.inject(Remote, Segment { flags: RST, ..Segment::default() }).inject(Remote, fin);
    assert_eq!(tcp.state_and_timeout(), (State::Established, 86_400));
    assert_eq!(tcp.send(Local, ACK, 0).send(Remote, RST, 0).state_and_timeout().0, State::Reset);
}

#[test]
fn data_does_not_count_as_unacknowledged_while_its_ack_may_hit_the_cache() {
    let mut tcp = TestConnection::established(Local);
    tcp.record.cache.stage = CacheStage::Allowed;
    tcp.record.cache.cached_until = tcp.now().seconds + 1;
    assert_eq!(tcp.send(Local, ACK, 10).state_and_timeout().1, 86_400);
    assert_eq!(tcp.wait(2000).send(Local, ACK, 10).state_and_timeout().1, 300);
}

#[test]
fn a_syn_replaces_a_record_only_if_its_connection_is_over() {
    let mut tcp = TestConnection::new(Protocol::Tcp, Local);
    let syn = tcp.segment(Local, SYN, 0);
    let replaced = |tcp: &TestConnection| [Local, Remote].map(|from| tcp.record.is_replaced_by(from, &syn));
    assert_eq!(replaced(tcp.send(Local, SYN, 0)), [false, false]);
    assert_eq!(replaced(tcp.send(Remote, SYN | ACK, 0).send(Local, ACK, 0)), [true, false]);
    assert_eq!(replaced(tcp.send(Local, FIN, 0).send(Remote, FIN, 0)), [true, true]);
}

#[test]
fn a_restarted_client_reuses_the_record_of_its_old_connection() {
    let mut tcp = TestConnection::established(Remote);
    tcp.next = [7, 3_500_000_000];
    tcp.send(Remote, SYN, 0).send(Local, SYN | ACK, 0).send(Remote, ACK, 0);
    assert_eq!((tcp.state_and_timeout(), tcp.rank()), ((State::Established, 86_400), EvictionRank::Never));
}

#[test]
fn datagrams_have_conntracks_timeouts() {
    // The three timeouts are those before any reply, after the reply, and after another packet 3 s later.
    for (protocol, timeouts) in [
        (Protocol::Udp, [30, 30, 120]),
        (Protocol::Icmp, [30, 30, 30]),
        (Protocol::Gre, [30, 30, 180]),
        (Protocol::Sctp, [30, 210, 210]),
        (Protocol::Other, [600, 600, 600]),
    ] {
        let mut flow = TestConnection::new(protocol, Local);
        let steps = [(0, Local), (10, Remote), (3000, Local)];
        assert_eq!(
            steps.map(|(pause, from)| flow.wait(pause).send(from, 0, 0).state_and_timeout().1),
            timeouts
        );
    }
}

#[test]
fn records_are_evicted_in_order() {
    let mut query = TestConnection::new(Protocol::Udp, Local);
    assert_eq!(query.send(Local, 0, 0).send(Remote, 0, 0).rank(), EvictionRank::Unassured);
    assert_eq!(query.wait(5000).rank(), EvictionRank::Idle);
    assert_eq!(query.wait(25_000).rank(), EvictionRank::Idle);
    assert_eq!(query.wait(1000).rank(), EvictionRank::Expired);

    let mut connection = TestConnection::established(Local);
    assert_eq!(connection.wait(86_400_000).rank(), EvictionRank::Never);
    assert_eq!(connection.send(Local, FIN, 0).send(Remote, FIN, 0).rank(), EvictionRank::Unassured);
    assert_eq!(connection.send(Local, ACK, 0).rank(), EvictionRank::Closed);
}

#[test]
fn the_established_timeout_caps_the_other_states_timeouts() {
    let mut tcp = TestConnection::established(Local);
    tcp.send(Local, FIN, 0).send(Remote, ACK, 0);
    assert_eq!(tcp.record.timeout(Protocol::Tcp, Timeouts { tcp: 5, udp: 120 }), 5);
}

#[test]
fn a_forged_ack_does_not_let_a_forged_fin_or_reset_end_the_connection() {
    for (distance, flags) in [(1 << 29, RST), (1 << 29, FIN), (-1000, FIN)] {
        let mut tcp = TestConnection::established(Local);
        tcp.record.cache.stage = CacheStage::Allowed;
        let real_ack = tcp.segment(Remote, ACK, 0);
        let forged = Segment { sequence: real_ack.sequence.wrapping_add_signed(distance), ..real_ack };
        tcp.inject(Remote, forged).inject(Remote, Segment { flags, ..forged });
        assert_eq!(
            tcp.send(Local, ACK, 0).state_and_timeout().0,
            State::Established,
            "{distance} away, flags {flags}"
        );
    }
}

#[test]
fn an_inexact_reset_does_not_end_an_idle_connection_that_was_cached() {
    let mut tcp = TestConnection::established(Local);
    tcp.record.cache.stage = CacheStage::Allowed;
    let exact = tcp.segment(Remote, RST, 0);
    let inexact = Segment { sequence: exact.sequence + 100_000, ..exact };
    assert_eq!(tcp.wait(1_000_000).inject(Remote, inexact).state_and_timeout(), (State::Established, 86_400));

    tcp.record.note_possible_reset(&inexact, tcp.now());
    assert_eq!((tcp.state_and_timeout().1, tcp.rank()), (300, EvictionRank::Never));
    assert_eq!(tcp.send(Local, ACK, 0).state_and_timeout(), (State::Established, 86_400));
}

/// Network policy's record of a connection that the flow cache has forwarded under another record for a while.
fn sampled_connection() -> TestConnection {
    let mut tcp = TestConnection::established(Remote);
    tcp.record.purpose = Purpose::PolicyOnVeth;
    tcp.wait(5000).next = [1 << 30, 3 << 30];
    tcp
}

#[test]
fn a_record_that_has_missed_most_segments_still_follows_its_connection_to_the_end() {
    let mut tcp = sampled_connection();
    tcp.send(Remote, ACK, 100);
    assert_eq!(tcp.state_and_timeout(), (State::Established, TIMEOUTS.tcp));
    assert_eq!(tcp.record.last_seen, tcp.now().seconds);
    tcp.send(Remote, FIN, 0).send(Local, FIN, 0).send(Remote, ACK, 0);
    assert_eq!(tcp.rank(), EvictionRank::Closed);
}

#[test]
fn a_forged_reset_of_such_a_record_is_undone_by_the_challenge_ack() {
    let mut tcp = sampled_connection();
    tcp.send(Remote, RST, 0).send(Remote, ACK, 0);
    assert_eq!(tcp.record.state, State::Reset);
    tcp.send(Local, ACK, 0);
    assert_eq!(tcp.state_and_timeout(), (State::Established, TIMEOUTS.tcp));
}

#[test]
fn a_denied_connection_keeps_its_record_although_its_data_is_never_acknowledged() {
    let mut tcp = TestConnection::established(Remote);
    tcp.send(Local, ACK, 100).wait(1000);
    assert_eq!(tcp.state_and_timeout().1, 300);
    let now = tcp.now().seconds;
    tcp.record.keep_while_denied(now);
    assert!(tcp.record.is_alive(Protocol::Tcp, TIMEOUTS, now + TIMEOUTS.tcp));
}
