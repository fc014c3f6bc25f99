//! The fields of a connection record. The [parent module](super) defines *owner*, *inside*, *outside* and *assured*.

use super::direct::{DirectState, FlowPath};
use super::end::End;
use super::segment::TcpPeer;
use crate::{Address, CACHE_LIFETIME_SECONDS, CacheState, Flow, Owner, PolicyState, SECOND_NS};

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

/// Why a connection has a record. A flow on the direct path has the purpose that it would have on the stack path.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The record reserves a port, or keeps the flow untranslated. The programs `to_eni` and `from_eni` update it.
    Nat = 0,
    /// Only the flow cache uses and updates the record. Without the record, the flow takes the stack path.
    Cache = 1,
    /// Like `Cache`, for a record whose key is the flow on a pod's veth. That is a flow between two pods of this node,
    /// whose local end is the pod whose address and port sort lower, or a `PolicyOnVeth` that policy has released.
    CacheOnVeth = 2,
    /// Network policy needs the record of a flow that a pod opened through an ENI or a third-party link. That link's
    /// programs update it.
    PolicyOnEni = 3,
    /// Network policy needs the record of a flow to a pod, or from a pod to the node or to a link that lacks the
    /// programs. `to_pod` and `from_pod` update it.
    PolicyOnVeth = 4,
}

impl Purpose {
    #[inline(always)]
    pub fn is_only_for_cache(self) -> bool {
        matches!(self, Self::Cache | Self::CacheOnVeth)
    }

    #[inline(always)]
    pub fn is_for_policy(self) -> bool {
        matches!(self, Self::PolicyOnEni | Self::PolicyOnVeth)
    }
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The flow has had no reply yet, or TCP's handshake is not complete.
    Opening = 0,
    Established = 1,
    /// Only the local end has sent its FIN.
    ClosedInside = 2,
    /// Only the remote end has sent its FIN.
    ClosedOutside = 3,
    Closed = 4,
    Reset = 5,
    /// The connection is established, but one end is retransmitting a segment and has had no reply.
    Retransmitting = 6,
}

/// A connection record. This is the value of the maps `nat` and `host_nat`, which are keyed by the outside flow.
///
/// Both directions use one record, so they expire together. The map `nat_index` only points to the record. CPUs update
/// the record without a lock: each field is valid whichever write wins, and the next packet corrects it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connection {
    /// The local address and port as the owner sees them.
    pub inside: Address,
    pub inside_port: u16,
    /// The remote port that the owner sees, if the real port clashes with another flow. Otherwise 0.
    pub inside_remote_port: u16,
    /// When a packet was last seen, in seconds on the monotonic clock. A cached flow counts as seen until its cache
    /// entry expires. A CPU that removes the record first sets this to 0 atomically, so that only one CPU removes it.
    pub last_seen: u32,
    /// When the record was created, in wrapping milliseconds.
    pub opened_ms: u32,
    /// One more than the record's index in the map `nat_slots`, or 0 if that map does not list the record.
    pub slot: u32,
    pub state: State,
    /// The end that sent the first packet.
    pub opener: End,
    pub purpose: Purpose,
    /// True until conntrack would call the connection assured. While this is true, the record may be evicted.
    pub unassured: bool,
    pub policy: PolicyState,
    pub local: TcpPeer,
    pub remote: TcpPeer,
    pub cache: CacheState,
    pub direct: DirectState,
}

impl Connection {
    /// Creates the record of a new flow. The caller must still pass the flow's first packet to [`Self::track`].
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
            policy: PolicyState::default(),
            local: TcpPeer::default(),
            remote: TcpPeer::default(),
            cache: CacheState::default(),
            direct: DirectState::NONE,
        }
    }

    /// Returns the flow as its owner sees it. `outside` is the record's key.
    #[inline(always)]
    pub fn inside_flow(&self, outside: &Flow) -> Flow {
        let remote_port = self.remote_port_inside(outside);
        Flow { local: self.inside, local_port: self.inside_port, remote_port, ..*outside }
    }

    #[inline(always)]
    pub fn remote_port_inside(&self, outside: &Flow) -> u16 {
        if self.inside_remote_port == 0 { outside.remote_port } else { self.inside_remote_port }
    }

    /// Whether `inside` is this record's inside flow. `outside` is the record's key.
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

    /// Records that the flow cache has just learned an entry for the packets that the end `from` sends. They bypass the
    /// network stack, and this record, until the entry expires.
    #[inline(always)]
    pub fn mark_cached(&mut self, from: End, now: u32) {
        self.last_seen = now + CACHE_LIFETIME_SECONDS;
        self.cache.cached_until = now + CACHE_LIFETIME_SECONDS;
        // The record will not see the acknowledgements of the other end's data.
        self.sender_and_receiver(from).1.unacknowledged = false;
    }

    /// Returns the TCP state of the end `from`, and then the state of the other end.
    #[inline(always)]
    pub fn sender_and_receiver(&mut self, from: End) -> (&mut TcpPeer, &mut TcpPeer) {
        let Self { local, remote, .. } = self;
        if from == End::Local { (local, remote) } else { (remote, local) }
    }

    /// Whether both ends have sent a FIN, or either end has sent a reset.
    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed | State::Reset)
    }

    /// Whether the programs forward the flow by this record, so that conntrack has no entry for it.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        self.direct.path != FlowPath::Stack
    }

    /// Whether the flow would still be forwarded correctly without its record.
    #[inline(always)]
    pub fn is_dispensable(&self) -> bool {
        self.purpose.is_only_for_cache() && !self.is_direct()
    }

    /// Returns a direct flow as its opener sends it, and as it is after the translation of any Service. Both have the
    /// opener as their local end, and neither has SNAT applied.
    pub fn before_and_after_dnat(&self, key: &Flow) -> (Flow, Flow) {
        let inside = self.inside_flow(key);
        let opener = self.direct.client().unwrap_or(self.opener);
        let after = if opener == End::Local { inside } else { inside.reversed() };
        (if self.direct.client().is_some() { self.direct.dialled_flow(key) } else { after }, after)
    }
}
