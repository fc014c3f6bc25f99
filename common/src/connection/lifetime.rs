//! How long a connection record lasts, and in which order records are evicted when their table is full. As in
//! conntrack, a flow is *assured* once it has proved to be two-way.

use super::record::{Connection, Purpose, State};
use crate::{CacheStage, Protocol};

// Idle timeouts in seconds. The TCP states and values are those of `tcp_timeouts` in
// net/netfilter/nf_conntrack_proto_tcp.c.
const TCP_SYN_SENT_TIMEOUT: u32 = 120;
const TCP_SYN_RECV_TIMEOUT: u32 = 60;
const TCP_UNACKED_TIMEOUT: u32 = 300;
const TCP_FIN_WAIT_TIMEOUT: u32 = 120;
/// This is kube-proxy's value. Linux's own is 60.
const TCP_CLOSE_WAIT_TIMEOUT: u32 = 3600;
const TCP_LAST_ACK_TIMEOUT: u32 = 30;
const TCP_TIME_WAIT_TIMEOUT: u32 = 120;
const TCP_CLOSE_TIMEOUT: u32 = 10;
/// The timeout of ICMP, and of UDP, GRE and SCTP flows that are not assured.
const UNASSURED_TIMEOUT: u32 = 30;
const GRE_STREAM_TIMEOUT: u32 = 180;
const SCTP_ESTABLISHED_TIMEOUT: u32 = 210;
/// The timeout of any other protocol, such as ESP.
const GENERIC_TIMEOUT: u32 = 600;

/// After this many idle seconds, a flow that is not assured is evicted before active flows. A DNS resolver has stopped
/// waiting for its reply by then.
const UNASSURED_EVICTION_DELAY: u32 = 5;
/// After this many idle seconds, a half-closed connection may be evicted. This is Linux's own timeout for it.
const HALF_CLOSED_EVICTION_DELAY: u32 = 60;

/// The idle seconds after which an assured flow expires. They also cap the timeouts of the other states.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub tcp: u32,
    pub udp: u32,
}

/// The order of eviction: a record of a lower rank is evicted before a record of a higher rank.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EvictionRank {
    Expired,
    Closed,
    /// The flow is idle and not assured, or only the flow cache uses its record.
    Idle,
    /// The flow is not assured, or is half closed and idle. Conntrack would evict it too: see
    /// `gc_worker_can_early_drop()` in net/netfilter/nf_conntrack_core.c.
    Unassured,
    Never,
}

impl Connection {
    /// Returns the idle seconds after which the record expires in its current state.
    #[inline(always)]
    pub fn timeout(&self, protocol: Protocol, timeouts: Timeouts) -> u32 {
        match protocol {
            Protocol::Tcp => self.tcp_timeout().min(timeouts.tcp),
            Protocol::Other => GENERIC_TIMEOUT,
            Protocol::Udp if !self.unassured && self.state != State::Opening => timeouts.udp,
            Protocol::Udp | Protocol::Icmp => UNASSURED_TIMEOUT.min(timeouts.udp),
            Protocol::Gre if self.unassured => UNASSURED_TIMEOUT,
            Protocol::Sctp if self.state == State::Opening => UNASSURED_TIMEOUT,
            Protocol::Gre => GRE_STREAM_TIMEOUT,
            Protocol::Sctp => SCTP_ESTABLISHED_TIMEOUT,
        }
    }

    #[inline(always)]
    fn tcp_timeout(&self) -> u32 {
        let (local, remote) = (&self.local, &self.remote);
        let is_waiting = local.is_waiting() | remote.is_waiting();
        match self.state {
            State::Established | State::Retransmitting if is_waiting | self.unassured => TCP_UNACKED_TIMEOUT,
            State::Established | State::Retransmitting => u32::MAX,
            State::Opening if local.seen & remote.seen => TCP_SYN_RECV_TIMEOUT,
            State::Opening => TCP_SYN_SENT_TIMEOUT,
            State::ClosedInside if local.unacknowledged => TCP_FIN_WAIT_TIMEOUT,
            State::ClosedOutside if remote.unacknowledged => TCP_FIN_WAIT_TIMEOUT,
            State::ClosedInside | State::ClosedOutside if is_waiting => TCP_UNACKED_TIMEOUT,
            State::ClosedInside | State::ClosedOutside => TCP_CLOSE_WAIT_TIMEOUT,
            State::Closed if self.purpose != Purpose::Nat && !self.is_direct() => TCP_CLOSE_TIMEOUT,
            State::Closed if local.unacknowledged | remote.unacknowledged => TCP_LAST_ACK_TIMEOUT,
            State::Closed if self.purpose != Purpose::Nat => TCP_CLOSE_TIMEOUT,
            State::Closed => TCP_TIME_WAIT_TIMEOUT,
            State::Reset => TCP_CLOSE_TIMEOUT,
        }
    }

    /// Whether the record has neither expired nor been removed. Once this is false it stays false, because the programs
    /// do not update an expired record.
    #[inline(always)]
    pub fn is_alive(&self, protocol: Protocol, timeouts: Timeouts, now: u32) -> bool {
        self.last_seen != 0 && now <= self.last_seen.saturating_add(self.timeout(protocol, timeouts))
    }

    /// Keeps the record of an established connection whose segment network policy has dropped. If the record expired,
    /// the server's next retransmission would be taken for a new connection, which the server's egress rules may allow.
    #[inline(always)]
    pub fn keep_while_denied(&mut self, now: u32) {
        if self.last_seen != 0 && !self.is_finished() {
            self.last_seen = now;
            for peer in [&mut self.local, &mut self.remote] {
                peer.stop_waiting();
            }
        }
    }

    /// Whether the connection has ended, and neither end waits for a last acknowledgement.
    #[inline(always)]
    pub fn is_finished(&self) -> bool {
        self.state == State::Reset
            || (self.state == State::Closed && !(self.local.unacknowledged | self.remote.unacknowledged))
    }

    #[inline(always)]
    pub fn eviction_rank(&self, protocol: Protocol, timeouts: Timeouts, now: u32) -> EvictionRank {
        let idle = now.saturating_sub(self.last_seen);
        if !self.is_alive(protocol, timeouts, now) {
            EvictionRank::Expired
        } else if self.is_finished() {
            EvictionRank::Closed
        } else if self.is_dispensable() && self.cache.stage != CacheStage::Allowed {
            EvictionRank::Idle
        } else if self.unassured || self.state == State::Closed {
            if idle >= UNASSURED_EVICTION_DELAY { EvictionRank::Idle } else { EvictionRank::Unassured }
        } else if matches!(self.state, State::ClosedInside | State::ClosedOutside)
            && idle >= HALF_CLOSED_EVICTION_DELAY
        {
            EvictionRank::Unassured
        } else {
            EvictionRank::Never
        }
    }
}
