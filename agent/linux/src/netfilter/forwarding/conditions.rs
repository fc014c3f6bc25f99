//! What a packet must look like for a rule to match it.

use std::net::IpAddr;
use std::ops::RangeInclusive;

use ipnet::IpNet;
use nix::libc;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Conditions {
    /// No forwarded packet of TCP or UDP can match.
    pub is_impossible: bool,
    /// The IP version.
    pub version: Option<u8>,
    pub protocol: Option<u8>,
    pub source: EndConditions,
    pub destination: EndConditions,
    /// Every pattern must match.
    pub incoming_link: Vec<LinkPattern>,
    pub outgoing_link: Vec<LinkPattern>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EndConditions {
    pub network: Option<Network>,
    pub ports: Option<RangeInclusive<u16>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    pub range: IpNet,
    pub is_negated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LinkPattern {
    pub name: String,
    /// Any name that starts with `name` matches.
    pub is_prefix: bool,
    pub is_negated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Source,
    Destination,
}

impl Network {
    /// Returns `None` unless `mask` is a prefix. `address` and `mask` may be the first bytes of an address.
    pub(super) fn parse(version: u8, address: &[u8], mask: &[u8], is_negated: bool) -> Option<Self> {
        let widen = |bytes: &[u8]| {
            let mut whole = [0; 16];
            whole.get_mut(..bytes.len())?.copy_from_slice(bytes);
            Some(if version == 4 { IpAddr::from(*whole.first_chunk::<4>()?) } else { whole.into() })
        };
        Some(Self { range: IpNet::with_netmask(widen(address)?, widen(mask)?).ok()?.trunc(), is_negated })
    }

    /// Returns the address if the network is that one address.
    pub fn single_address(&self) -> Option<IpAddr> {
        (!self.is_negated && self.range.prefix_len() == self.range.max_prefix_len())
            .then(|| self.range.addr())
    }
}

impl LinkPattern {
    /// Reads the bytes with which the kernel compares a link's name. They end with a NUL unless they are a prefix.
    pub(super) fn parse(bytes: &[u8], is_negated: bool) -> Self {
        let name = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        Self { name: String::from_utf8_lossy(name).into(), is_prefix: name.len() == bytes.len(), is_negated }
    }

    /// Whether the pattern matches some name that starts with `prefix`.
    pub fn may_match(&self, prefix: &str) -> bool {
        let matches_all = self.is_prefix && prefix.starts_with(&self.name);
        if self.is_negated { !matches_all } else { matches_all || self.name.starts_with(prefix) }
    }
}

impl Conditions {
    /// Adds the conditions of a rule in a chain that only packets with these conditions reach.
    pub fn and(mut self, other: &Self) -> Self {
        self.is_impossible |= other.is_impossible;
        if let Some(version) = other.version {
            self.require_version(version);
        }
        if let Some(protocol) = other.protocol {
            self.require_protocol(protocol);
        }
        for (end, conditions) in [(End::Source, &other.source), (End::Destination, &other.destination)] {
            self.require_network(end, conditions.network);
            if let Some(ports) = &conditions.ports {
                self.require_ports(end, ports.clone());
            }
        }
        self.incoming_link.extend_from_slice(&other.incoming_link);
        self.outgoing_link.extend_from_slice(&other.outgoing_link);
        self
    }

    pub(super) fn require_version(&mut self, version: u8) {
        self.is_impossible |= *self.version.get_or_insert(version) != version;
    }

    pub(super) fn require_protocol(&mut self, protocol: u8) {
        self.is_impossible |= *self.protocol.get_or_insert(protocol) != protocol
            || ![libc::IPPROTO_TCP, libc::IPPROTO_UDP, libc::IPPROTO_ICMP, libc::IPPROTO_ICMPV6]
                .contains(&protocol.into());
    }

    /// Of two networks, this keeps the one that says more.
    pub(super) fn require_network(&mut self, end: End, new: Option<Network>) {
        let Some(new) = new.filter(|new| new.is_negated || new.range.prefix_len() != 0) else { return };
        self.require_version(if new.range.addr().is_ipv4() { 4 } else { 6 });
        self.is_impossible |=
            !new.is_negated && new.range.addr().is_loopback() && new.range.prefix_len() >= 8;
        let old = self.end(end).network.get_or_insert(new);
        if old.is_negated || (!new.is_negated && old.range.contains(&new.range)) {
            *old = new;
        } else if !new.is_negated && !new.range.contains(&old.range) {
            self.is_impossible = true;
        }
    }

    pub(super) fn require_ports(&mut self, end: End, new: RangeInclusive<u16>) {
        if new == (0..=u16::MAX) {
            return;
        }
        let ports = self.end(end).ports.get_or_insert(new.clone());
        *ports = *ports.start().max(new.start())..=*ports.end().min(new.end());
        let is_empty = ports.start() > ports.end();
        self.is_impossible |= is_empty;
    }

    fn end(&mut self, end: End) -> &mut EndConditions {
        if end == End::Source { &mut self.source } else { &mut self.destination }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to(range: &str, is_negated: bool) -> Conditions {
        let mut conditions = Conditions::default();
        conditions
            .require_network(End::Destination, Some(Network { range: range.parse().unwrap(), is_negated }));
        conditions
    }

    #[test]
    fn two_networks_give_the_narrower_one_or_nothing() {
        let (wide, narrow) = (to("10.0.0.0/8", false), to("10.1.0.0/16", false));
        assert_eq!(wide.clone().and(&narrow), narrow);
        assert_eq!(narrow.clone().and(&wide), narrow);
        assert_eq!(to("10.2.0.0/16", true).and(&wide), wide);
        assert_eq!(wide.clone().and(&to("10.2.0.0/16", true)), wide);
        assert!(narrow.and(&to("10.2.0.0/16", false)).is_impossible);
        assert!(wide.and(&to("fd00::/8", false)).is_impossible);
    }

    #[test]
    fn a_link_pattern_is_ruled_out_only_if_no_name_with_the_prefix_matches() {
        for (bytes, is_negated, may_match) in [
            (&b"eni"[..], false, true),
            (b"e", false, true),
            (b"eni123\0", false, true),
            (b"e\0", false, false),
            (b"docker0\0", false, false),
            (b"eni", true, false),
            (b"eni1", true, true),
            (b"docker0\0", true, true),
        ] {
            assert_eq!(LinkPattern::parse(bytes, is_negated).may_match("eni"), may_match, "{bytes:?}");
        }
    }
}
