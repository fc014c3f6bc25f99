//! The maps that tell the programs which new flows may take the direct path. `docs/internals/direct-path.md` describes
//! the design.

use crate::{Address, Flow, PortRange, Protocol, Text};

/// The size of the map `direct_exceptions`. A node that needs more exceptions has no direct path.
pub const MAX_EXCEPTIONS: usize = 64;
/// The size of the map `kube_proxy_addresses`.
pub const MAX_KUBE_PROXY_ADDRESSES: usize = 32_768;

/// The only entry of the map `direct_control`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DirectControl {
    /// New flows may take the direct path until this time, in nanoseconds on the monotonic clock. The agent keeps
    /// extending it for as long as it knows the node's rules.
    pub open_until_ns: u64,
    /// How many entries of the map `direct_exceptions` are in force.
    pub exceptions: u32,
    /// Whether the programs look for direct flows, and fill the map `stack_flows`.
    pub is_enabled: bool,
    /// Whether the map `services` is up to date.
    pub has_current_services: bool,
    /// The seconds by which the node's conntrack timeouts for UDP exceed those that [`StackFlow`] assumes.
    pub udp_timeout_excess: u16,
}

/// Which flows an [`Exception`] is for.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ExceptionScope {
    AllFlows = 0,
    ServiceFlows = 1,
    OtherFlows = 2,
}

/// A network and a range of ports. An IPv4 network is in its mapped form, so its mask starts with 96 ones.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EndMatch {
    pub network: Address,
    pub mask: Address,
    pub ports: PortRange,
    /// The address must be outside the network.
    pub is_negated: bool,
    pub _pad: [u8; 3],
}

impl EndMatch {
    pub const ANY: Self = Self {
        network: Address::NONE,
        mask: Address::NONE,
        ports: PortRange { first: 0, last: u16::MAX },
        is_negated: false,
        _pad: [0; 3],
    };

    #[inline(always)]
    fn matches(&self, address: &Address, port: u16) -> bool {
        self.ports.contains(port) && address.is_in(&self.network, &self.mask) != self.is_negated
    }
}

/// The traffic that one of the node's rules could affect, and that therefore takes the stack path. This is the value of
/// the map `direct_exceptions`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    pub source: EndMatch,
    pub destination: EndMatch,
    /// The IP version, or 0 for both.
    pub version: u8,
    /// The IP protocol number, or 0 for any protocol.
    pub protocol: u8,
    pub scope: ExceptionScope,
    pub _pad: u8,
    /// Where the rule is, for `eniac status` and `eniac explain`.
    pub rule: Text<160>,
}

impl Exception {
    /// Whether the rule could affect a packet of `flow`, in either direction. A flow to a Service must be checked both
    /// with the Service's address and with the endpoint's.
    #[inline(always)]
    pub fn covers(&self, flow: &Flow, is_service: bool) -> bool {
        let excluded = if is_service { ExceptionScope::OtherFlows } else { ExceptionScope::ServiceFlows };
        let version = if flow.local.is_ipv4() { 4 } else { 6 };
        let is_from_local = |from: &EndMatch, to: &EndMatch| {
            from.matches(&flow.local, flow.local_port) && to.matches(&flow.remote, flow.remote_port)
        };
        self.scope != excluded
            && (self.version == 0 || self.version == version)
            && (self.protocol == 0 || u32::from(self.protocol) == flow.protocol as u32)
            && (is_from_local(&self.source, &self.destination)
                || (self.scope == ExceptionScope::AllFlows && is_from_local(&self.destination, &self.source)))
    }
}

/// One page of the endpoints of a Service's port. This is the key of the map `services`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ServiceKey {
    pub address: Address,
    pub protocol: Protocol,
    pub port: u16,
    pub page: u16,
}

impl ServiceKey {
    /// Returns a hash of everything but the page, which is cheap rather than strong.
    #[inline(always)]
    pub fn digest(&self) -> u32 {
        let [a, b, c, d] = self.address.words();
        (a ^ b ^ c).wrapping_add(d).wrapping_mul(0x9e37_79b9)
            ^ (u32::from(self.port) << 8 | self.protocol as u32)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceEndpoint {
    pub address: Address,
    pub port: u16,
    pub _pad: u16,
}

/// The value of the map `services`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServicePage {
    /// [`ServiceKey::digest`] of the entry's key. It changes when the kernel reuses the memory for another Service.
    pub key_digest: u32,
    /// The number of endpoints on all pages.
    pub total: u32,
    /// The number of endpoints on this page.
    pub count: u32,
    /// New flows go to kube-proxy until this second on the monotonic clock. The programs set it on page 0 when they
    /// pick an endpoint that needs the stack path, so that this endpoint still gets its share of the flows.
    pub stack_until: u32,
    /// The seconds for which `stack_until` was last set.
    pub backoff: u32,
    pub endpoints: [ServiceEndpoint; ServicePage::ENDPOINTS],
}

impl ServicePage {
    pub const ENDPOINTS: usize = 16;
}

/// When a UDP flow used the stack path, in seconds on the monotonic clock. This is the value of the map `stack_flows`.
///
/// Any datagram could be the first of a flow. So a flow that conntrack may be translating needs an entry, or its next
/// datagram would open a direct flow.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StackFlow {
    pub first_seen: u32,
    pub last_seen: u32,
}

impl StackFlow {
    /// Conntrack's timeouts for UDP are 30 s, and 120 s (180 s before Linux 5.0) for a flow that has lasted 2 s.
    pub const SHORT_TIMEOUT: u32 = 31;
    const MAX_TIMEOUT: u32 = 180;

    /// Returns for how long an entry can stay alive without a datagram.
    #[inline(always)]
    pub fn max_timeout(timeout_excess: u16) -> u32 {
        Self::MAX_TIMEOUT + u32::from(timeout_excess)
    }

    /// Returns [`DirectControl::udp_timeout_excess`] for conntrack's two timeouts.
    pub fn timeout_excess(timeout: u32, stream_timeout: u32) -> u16 {
        let excess = timeout
            .saturating_sub(Self::SHORT_TIMEOUT - 1)
            .max(stream_timeout.saturating_sub(Self::MAX_TIMEOUT));
        excess.try_into().unwrap_or(u16::MAX)
    }

    #[inline(always)]
    pub fn is_alive(&self, now: u32, timeout_excess: u16) -> bool {
        let now = now.saturating_sub(timeout_excess.into());
        let is_stream = self.last_seen >= self.first_seen.saturating_add(2);
        now <= self.last_seen.saturating_add(if is_stream { Self::MAX_TIMEOUT } else { Self::SHORT_TIMEOUT })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text;

    const POD: Address = Address::v4([10, 0, 16, 5]);
    const DNS: Address = Address::v4([169, 254, 20, 10]);
    const QUERY: Flow =
        Flow { protocol: Protocol::Udp, local: POD, remote: DNS, local_port: 40_000, remote_port: 53 };

    fn to_dns() -> Exception {
        let ports = PortRange { first: 53, last: 53 };
        Exception {
            source: EndMatch::ANY,
            destination: EndMatch { network: DNS, mask: Address::v6([0xff; 16]), ports, ..EndMatch::ANY },
            version: 4,
            protocol: 17,
            scope: ExceptionScope::AllFlows,
            _pad: 0,
            rule: text(""),
        }
    }

    #[test]
    fn an_exception_covers_both_directions_of_its_flows_and_no_others() {
        let exception = to_dns();
        assert!(exception.covers(&QUERY, false) && exception.covers(&QUERY.reversed(), true));
        for other in [
            Flow { protocol: Protocol::Tcp, ..QUERY },
            Flow { remote_port: 54, ..QUERY },
            Flow { remote: POD, ..QUERY },
            Flow { local_port: 53, remote_port: 40_000, ..QUERY },
        ] {
            assert!(!exception.covers(&other, false), "{other:?}");
        }
        assert!(!Exception { version: 6, ..exception }.covers(&QUERY, false));
    }

    #[test]
    fn an_exception_for_service_flows_looks_only_at_the_request() {
        let outside_pods =
            EndMatch { network: POD, mask: Address::v6([0xff; 16]), is_negated: true, ..EndMatch::ANY };
        let masquerade = Exception {
            source: outside_pods,
            destination: EndMatch::ANY,
            scope: ExceptionScope::ServiceFlows,
            ..to_dns()
        };
        assert!(!masquerade.covers(&QUERY, true));
        assert!(masquerade.covers(&QUERY.reversed(), true) && !masquerade.covers(&QUERY.reversed(), false));
    }

    #[test]
    fn a_stack_flow_outlasts_its_conntrack_entry() {
        let query = StackFlow { first_seen: 100, last_seen: 100 };
        let stream = StackFlow { first_seen: 98, last_seen: 100 };
        assert_eq!([130, 140].map(|now| query.is_alive(now, 0)), [true, false]);
        assert_eq!([280, 290].map(|now| stream.is_alive(now, 0)), [true, false]);
        assert_eq!(StackFlow::timeout_excess(30, 120), 0);
        assert!(stream.is_alive(700, StackFlow::timeout_excess(60, 600)));
    }
}
