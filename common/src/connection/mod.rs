//! The one record that eniac keeps for a connection, and the rules by which it ages.
//!
//! The states and timeouts are those of Linux's conntrack, with the values that kube-proxy sets.

mod lifetime;
mod tcp;
#[cfg(test)]
mod tests;

pub use lifetime::{EvictionRank, Timeouts};
pub use tcp::{Party, Segment};

use crate::{Address, CacheState, Flow, LEASE_SECONDS, Protocol, SECOND_NS};

/// Conntrack takes a datagram flow for a stream once it is answered and still in use after this long.
const STREAM_AGE_MS: u32 = 2000;

/// A reading of the monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub seconds: u32,
    /// This wraps after 49 days, so only differences have a meaning.
    pub milliseconds: u32,
}

impl Now {
    #[inline(always)]
    pub fn from_nanoseconds(nanoseconds: u64) -> Self {
        Self { seconds: (nanoseconds / SECOND_NS) as u32, milliseconds: (nanoseconds / 1_000_000) as u32 }
    }
}

/// Whose connection it is, and so which table has its record.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    /// The record is in `nat`.
    Pod = 0,
    /// The record is in `host_nat`. The node owns its sockets' flows and those that netfilter masquerades.
    Host = 1,
}

impl Owner {
    pub const ALL: [Self; 2] = [Self::Pod, Self::Host];

    #[inline(always)]
    pub fn other(self) -> Self {
        if self == Self::Pod { Self::Host } else { Self::Pod }
    }
}

/// One end of a connection.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Local = 0,
    Remote = 1,
}

/// Why a connection has a record.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The record holds a port, or says that the flow must stay untranslated. The ENIs' programs update it.
    Nat = 0,
    /// Only the flow cache uses the record, and updates it. Without it the flow takes the stack.
    Cache = 1,
    /// As `Cache`, for a flow between two pods of this node. The key is the flow as the lower pod sees it.
    CacheBetweenPods = 2,
}

#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The flow is not answered yet, or TCP's handshake is not complete.
    Opening = 0,
    Established = 1,
    /// Only the local end has sent its FIN.
    ClosedInside = 2,
    /// Only the remote end has sent its FIN.
    ClosedOutside = 3,
    Closed = 4,
    Reset = 5,
    /// The connection is established, but one end is sending a segment again and has had no answer.
    Retransmitting = 6,
}

/// A value of `nat` and `host_nat`, which are keyed by the flow as the outside sees it.
///
/// Both directions use this one record, so they live and expire together. `nat_index` only points to it.
/// CPUs update it without a lock. Each field is valid whichever write wins, and the next packet corrects it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The local address and port as the owner sees them.
    pub inside: Address,
    pub inside_port: u16,
    pub state: State,
    /// Seconds on the monotonic clock. A cached flow counts as seen until its lease ends.
    /// Whoever removes the record sets this to 0 first, so that only one CPU does.
    pub last_seen: u32,
    pub opened_ms: u32,
    /// One more than the record's index in `nat_slots`, or 0 if it has none.
    pub slot: u32,
    /// The remote port that the owner is shown because the real one clashes with another flow, or 0.
    pub inside_remote_port: u16,
    pub opener: End,
    pub purpose: Purpose,
    /// True until conntrack would call the connection assured. Such a record may be evicted.
    pub unassured: bool,
    pub _pad: [u8; 3],
    pub local: Party,
    pub remote: Party,
    pub cache: CacheState,
}

impl Connection {
    /// The record of a flow whose first packet has yet to be given to [`Self::track`].
    #[inline(always)]
    pub fn new(inside: &Flow, opener: End, purpose: Purpose, now: Now) -> Self {
        Self {
            inside: inside.local,
            inside_port: inside.local_port,
            state: State::Opening,
            last_seen: now.seconds,
            opened_ms: now.milliseconds,
            slot: 0,
            inside_remote_port: 0,
            opener,
            purpose,
            unassured: true,
            _pad: [0; 3],
            local: Party::default(),
            remote: Party::default(),
            cache: CacheState::default(),
        }
    }

    /// The flow as its owner sees it. `outside` is the record's key.
    #[inline(always)]
    pub fn inside_flow(&self, outside: &Flow) -> Flow {
        let remote_port = self.remote_port_inside(outside);
        Flow { local: self.inside, local_port: self.inside_port, remote_port, ..*outside }
    }

    #[inline(always)]
    pub fn remote_port_inside(&self, outside: &Flow) -> u16 {
        if self.inside_remote_port == 0 { outside.remote_port } else { self.inside_remote_port }
    }

    /// Whether the owner of the record at `outside` sees its flow as `inside`.
    #[inline(always)]
    pub fn is_seen_as(&self, outside: &Flow, inside: &Flow) -> bool {
        self.inside_port == inside.local_port
            && self.remote_port_inside(outside) == inside.remote_port
            && self.inside.is(&inside.local)
    }

    /// Whether the flow's packets are rewritten. Only such a flow has an entry in `nat_index`.
    #[inline(always)]
    pub fn is_translated(&self, outside: &Flow) -> bool {
        !self.is_seen_as(outside, outside)
    }

    /// Whether the record reserves a port of one of the node's addresses, for a pod's flow or for the node's own.
    pub fn holds_node_port(&self, owner: Owner, outside: &Flow) -> bool {
        if owner == Owner::Pod { self.inside != outside.local } else { self.purpose == Purpose::Nat }
    }

    /// Updates the record for a packet from one end. `segment` is read only for TCP.
    #[inline(always)]
    pub fn track(&mut self, protocol: Protocol, from: End, segment: &Segment, now: Now) {
        if protocol != Protocol::Tcp {
            self.track_datagram(protocol, from, now);
        } else if !self.track_segment(from, segment, now) {
            return;
        }
        if self.last_seen < now.seconds {
            self.last_seen = now.seconds;
        }
    }

    #[inline(always)]
    fn track_datagram(&mut self, protocol: Protocol, from: End, now: Now) {
        if self.state == State::Opening {
            if from != self.opener {
                self.state = State::Established;
            }
        } else if self.unassured && protocol != Protocol::Icmp {
            self.unassured =
                protocol == Protocol::Udp && now.milliseconds.wrapping_sub(self.opened_ms) <= STREAM_AGE_MS;
        }
    }

    /// Notes that the packets from one end bypass the stack until a lease of the flow cache ends.
    #[inline(always)]
    pub fn note_lease(&mut self, from: End, now: u32) {
        (self.last_seen, self.cache.leased_until) = (now + LEASE_SECONDS, now + LEASE_SECONDS);
        // The record will not see the acknowledgements of the other end's data.
        self.parties(from).1.unacknowledged = false;
    }

    /// The sender of a packet from `from`, and then its receiver.
    #[inline(always)]
    pub fn parties(&mut self, from: End) -> (&mut Party, &mut Party) {
        let Self { local, remote, .. } = self;
        if from == End::Local { (local, remote) } else { (remote, local) }
    }

    /// Whether both ends have sent a FIN, or one a reset.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed | State::Reset)
    }
}

/// What the agent asks of the program `edit_record`, which changes a record in place. A write from user space
/// would replace the whole record, and undo what a packet has just done to it.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct EditRequest {
    pub flow: Flow,
    pub owner: Owner,
    pub edit: Edit,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    Remove = 0,
    RemoveIfExpired = 1,
    /// Answers a request to cache the connection.
    AllowCaching = 2,
    RefuseCaching = 3,
    /// Says that conntrack has been told of the connection's reset.
    ConfirmReset = 4,
    /// Marks a connection that the programs of an earlier release have cached.
    AdoptCached = 5,
    RemoveIfFinished = 6,
}
