//! How the switch's sets hold addresses.
//!
//! Hash sets, unlike interval sets, stay exact while they change. So a /28 is listed address by address,
//! and a /80 is in a set of its own kind, which is asked for an address with its last 48 bits cleared.

use ipnet::IpNet;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Ipv4,
    Ipv6,
}

#[derive(Clone, Copy)]
pub enum Key {
    Ipv4,
    Ipv6,
    Ipv6Prefix,
}

impl Family {
    /// Those of a lab with or without IPv6.
    pub fn all(ipv6: bool) -> impl Iterator<Item = Self> {
        [Self::Ipv4].into_iter().chain(ipv6.then_some(Self::Ipv6))
    }

    pub fn of(range: IpNet) -> Self {
        if range.addr().is_ipv4() { Self::Ipv4 } else { Self::Ipv6 }
    }

    /// What nft calls its header.
    pub fn header(self) -> &'static str {
        if self == Self::Ipv4 { "ip" } else { "ip6" }
    }

    /// The name of this family's chain or set.
    pub fn name(self, name: &str) -> String {
        self.keys()[0].set(name)
    }

    pub fn keys(self) -> &'static [Key] {
        if self == Self::Ipv4 { &[Key::Ipv4] } else { &[Key::Ipv6, Key::Ipv6Prefix] }
    }
}

impl Key {
    pub fn all(ipv6: bool) -> impl Iterator<Item = Self> {
        Family::all(ipv6).flat_map(Family::keys).copied()
    }

    pub fn of(unit: IpNet) -> Self {
        match unit {
            IpNet::V4(_) => Self::Ipv4,
            IpNet::V6(unit) if unit.prefix_len() == 128 => Self::Ipv6,
            IpNet::V6(_) => Self::Ipv6Prefix,
        }
    }

    pub fn set(self, name: &str) -> String {
        match self {
            Self::Ipv4 => name.into(),
            Self::Ipv6 => format!("v6_{name}"),
            Self::Ipv6Prefix => format!("p80_{name}"),
        }
    }

    pub fn data_type(self) -> &'static str {
        if matches!(self, Self::Ipv4) { "ipv4_addr" } else { "ipv6_addr" }
    }

    /// Asks the set about `saddr` or `daddr`. The operator is `==`, `!=` or `vmap`.
    pub fn look_up(self, field: &str, operator: &str, set: &str) -> String {
        let key = match self {
            Self::Ipv4 => format!("ip {field}"),
            Self::Ipv6 => format!("ip6 {field}"),
            Self::Ipv6Prefix => format!("ip6 {field} & ffff:ffff:ffff:ffff:ffff::"),
        };
        format!("{key} {operator} @{}", self.set(set))
    }
}
