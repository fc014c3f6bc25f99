//! Translation state, and the rules by which it ages.

use crate::Address;

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Icmp = 1,
    Tcp = 6,
    Udp = 17,
}

/// Both directions of a flow, named from this node's side. An echo's identifier is its local port.
///
/// Aligned so that a program copies it in five words, which fit its registers.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub protocol: Protocol,
    pub local: Address,
    pub remote: Address,
    pub local_port: u16,
    pub remote_port: u16,
}

/// A value of `nat_index`: what the outside sees in place of a flow's local end.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Outside {
    pub local: Address,
    pub local_port: u16,
    pub _pad: [u8; 2],
}

impl Outside {
    #[inline(always)]
    pub fn of(flow: &Flow) -> Self {
        Self { local: flow.local, local_port: flow.local_port, _pad: [0; 2] }
    }

    #[inline(always)]
    pub fn is_local_of(&self, flow: &Flow) -> bool {
        self.local_port == flow.local_port && self.local.is(&flow.local)
    }

    /// The key of the mapping of `inside`.
    #[inline(always)]
    pub fn flow(&self, inside: &Flow) -> Flow {
        Flow { local: self.local, local_port: self.local_port, ..*inside }
    }
}

/// A value of `nat` and `host_nat`, which are keyed by the flow as the outside sees it.
///
/// This one entry holds a flow's port and its state, so the two directions live and die together.
/// `nat_index` only points to it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub inside: Address,
    pub inside_port: u16,
    pub state: State,
    /// Seconds on the monotonic clock. A cached flow counts as seen until its lease ends.
    pub last_seen: u32,
    /// The last TCP acknowledgement sent from inside, against which a FIN or RST from outside is checked.
    pub acked: u32,
}

#[repr(u16)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Not yet answered.
    Opening = 0,
    Established = 1,
    ClosedInside = 2,
    ClosedOutside = 3,
    Closed = 4,
    Reset = 5,
}

/// Idle seconds after which an established flow is forgotten. They also cap the other states' timeouts.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub tcp: u32,
    pub udp: u32,
}

impl Timeouts {
    #[inline(always)]
    fn of(self, protocol: Protocol, state: State) -> u32 {
        if protocol != Protocol::Tcp {
            let is_stream = protocol == Protocol::Udp && state == State::Established;
            return if is_stream { self.udp } else { self.udp.min(30) };
        }
        match state {
            State::Established => self.tcp,
            // kube-proxy gives conntrack the same hour for half-closed connections.
            State::ClosedInside | State::ClosedOutside => self.tcp.min(3600),
            // Linux leaves 64 s between its last two SYNs, and stays 60 s in TIME_WAIT.
            State::Opening | State::Closed => self.tcp.min(70),
            State::Reset => self.tcp.min(10),
        }
    }
}

impl Mapping {
    /// Whether the flow still holds its port. Once false, it stays false: the programs revive nothing.
    #[inline(always)]
    pub fn is_alive(&self, protocol: Protocol, timeouts: Timeouts, now: u32) -> bool {
        now <= self.last_seen.saturating_add(timeouts.of(protocol, self.state))
    }

    /// The flow `outside` as its owner sees it, which is its key in `nat_index`.
    #[inline(always)]
    pub fn inside_flow(&self, outside: &Flow) -> Flow {
        Flow { local: self.inside, local_port: self.inside_port, ..*outside }
    }
}

/// The one entry of `nat_load`. The programs keep count, and the agent corrects that at each sweep.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NatLoad {
    pub used: i64,
    /// That of `nat`, or 0 before the first sweep.
    pub capacity: i64,
}

impl NatLoad {
    /// Whether a pod that holds so many mappings may open another.
    ///
    /// The bound falls as the table fills. So a pod alone gets eight ninths of it, and however many are greedy,
    /// room is left for one that is not.
    #[inline(always)]
    pub fn admits(&self, held: i64) -> bool {
        self.capacity == 0 || held < 8 * (self.capacity - self.used).max(1)
    }
}

/// A key of `fragments`: what the fragments of one datagram share.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FragmentKey {
    pub source: Address,
    pub destination: Address,
    pub id: u32,
    pub protocol: u32,
}

/// The local address that a datagram's first fragment went on with.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Fragment {
    pub address: Address,
    pub last_seen: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lifetime(protocol: Protocol, state: State, timeouts: Timeouts) -> Option<u32> {
        let mapping =
            Mapping { inside: Address::v4([0; 4]), inside_port: 1, state, last_seen: 100, acked: 0 };
        (0..100_000).take_while(|idle| mapping.is_alive(protocol, timeouts, 100 + idle)).last()
    }

    #[test]
    fn a_mapping_lasts_as_long_as_its_state_allows() {
        let timeouts = Timeouts { tcp: 86_400, udp: 180 };
        for (protocol, state, seconds) in [
            (Protocol::Tcp, State::Opening, 70),
            (Protocol::Tcp, State::Established, 86_400),
            (Protocol::Tcp, State::ClosedOutside, 3600),
            (Protocol::Tcp, State::Closed, 70),
            (Protocol::Tcp, State::Reset, 10),
            (Protocol::Udp, State::Opening, 30),
            (Protocol::Udp, State::Established, 180),
            (Protocol::Icmp, State::Established, 30),
        ] {
            assert_eq!(lifetime(protocol, state, timeouts), Some(seconds), "{protocol:?} {state:?}");
        }
    }

    #[test]
    fn greedy_pods_leave_room_for_a_modest_one() {
        for (greedy, each, left) in [(1, 87_382, 10_922), (2, 46_261, 5782), (250, 393, 49)] {
            let mut load = NatLoad { used: 0, capacity: 98_304 };
            // They take turns.
            while load.admits(load.used / greedy) {
                load.used += 1;
            }
            assert_eq!((load.used / greedy, load.capacity - load.used), (each, left));
            assert!(load.admits(40));
        }
    }

    #[test]
    fn no_state_outlasts_the_established_one() {
        assert_eq!(lifetime(Protocol::Tcp, State::ClosedInside, Timeouts { tcp: 5, udp: 180 }), Some(5));
    }
}
