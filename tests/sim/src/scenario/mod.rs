//! Defines the scenario file, which describes a VPC, its nodes and the hosts that the nodes talk to.

mod check;
mod groups;
mod ipv6;
mod pairs;
mod parse;

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

pub use check::{check_name, check_vpc_cidr};
pub use groups::{Ports, Protocol, Rule, SecurityGroup};
pub use ipv6::VPC_RANGE;
pub use pairs::{Pairs, parse_pair};

pub const REGION: &str = "us-west-2";
/// The internet gateway's own address. It is the source of that gateway's ICMP errors, and the next hop of
/// hosts outside the VPC.
pub const INTERNET_GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    pub vpc: Vpc,
    #[serde(default, rename = "subnet")]
    pub subnets: Vec<Subnet>,
    #[serde(default, rename = "security_group")]
    pub security_groups: Vec<SecurityGroup>,
    #[serde(default, rename = "eniconfig")]
    pub eniconfigs: Vec<EniConfig>,
    #[serde(default, rename = "instance_type")]
    pub instance_types: Vec<InstanceType>,
    #[serde(default, rename = "node")]
    pub nodes: Vec<Node>,
    #[serde(default, rename = "host")]
    pub hosts: Vec<Host>,
}

impl Scenario {
    pub fn subnet(&self, id: &str) -> Option<&Subnet> {
        self.subnets.iter().find(|subnet| subnet.id == id)
    }
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vpc {
    #[serde(default = "default_vpc")]
    pub id: String,
    pub cidrs: Vec<Ipv4Net>,
    /// Whether the VPC has IPv6. By default it does if a node's environment enables IPv6.
    ipv6: Option<bool>,
    #[serde(skip)]
    pub ipv6_cidr: Option<Ipv6Net>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Subnet {
    pub id: String,
    pub cidr: Ipv4Net,
    #[serde(default = "default_zone")]
    pub zone: String,
    #[serde(default)]
    pub tags: Pairs,
    /// How many addresses stay free after the nodes launch. Other users of the subnet hold the rest.
    pub free: Option<usize>,
    /// Whether other users of the subnet hold an address in every /28, so that no prefix can be assigned.
    #[serde(default)]
    pub fragmented: bool,
    /// The public address of the NAT gateway through which the subnet reaches the internet, if it has one.
    pub nat_gateway: Option<Ipv4Addr>,
    /// With `false`, the subnet has no IPv6 range even if the VPC has one.
    ipv6: Option<bool>,
    #[serde(skip)]
    pub ipv6_cidr: Option<Ipv6Net>,
}

impl Subnet {
    pub fn gateway(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.cidr.network().to_bits() + 1)
    }

    /// Whether AWS can assign this address. AWS reserves a subnet's first four addresses and its last
    /// ("Subnet CIDR blocks" in the VPC User Guide).
    pub fn can_assign(&self, address: Ipv4Addr) -> bool {
        self.cidr.contains(&address)
            && address.to_bits() - self.cidr.network().to_bits() >= 4
            && address != self.cidr.broadcast()
    }
}

/// An ENIConfig object. Its subnet and groups need not exist, because a real API server does not check them.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EniConfig {
    pub name: String,
    pub subnet: String,
    #[serde(default)]
    pub security_groups: Vec<String>,
    #[serde(default)]
    pub annotations: Pairs,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InstanceType {
    pub name: String,
    pub addresses_per_interface: usize,
    /// The network cards. If there are none, all limits except `addresses_per_interface` come from the
    /// built-in type of the same name.
    #[serde(default)]
    pub cards: Vec<Card>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    /// How many ENIs the card can hold.
    pub slots: u32,
    /// The interface types that the card supports. The default is `interface`, `efa` and `efa-only`.
    pub types: Option<Vec<InterfaceKind>>,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    pub name: String,
    #[serde(rename = "type")]
    pub instance_type: String,
    pub subnet: String,
    #[serde(default = "default_max_pods")]
    pub max_pods: u32,
    #[serde(default)]
    pub security_groups: Vec<String>,
    #[serde(default)]
    pub labels: Pairs,
    #[serde(default)]
    pub annotations: Pairs,
    #[serde(default)]
    pub env: Pairs,
    #[serde(default = "primary_only")]
    pub interfaces: Vec<Interface>,
}

/// An entry of a node's `interfaces`. At launch it attaches one ENI to each of `cards`.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interface {
    pub cards: Cards,
    pub device: u32,
    #[serde(default, rename = "type")]
    pub kind: InterfaceKind,
    pub subnet: Option<String>,
    #[serde(default)]
    pub security_groups: Vec<String>,
    #[serde(default)]
    pub description: String,
    #[serde(default)]
    pub tags: Pairs,
    /// How many secondary addresses the ENI starts with.
    #[serde(default)]
    pub addresses: usize,
    /// Whether the node's OS configures the link before the agent starts. The default is true, except for
    /// `efa-only`.
    pub configured: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq, Eq)]
#[serde(rename_all = "kebab-case")]
pub enum InterfaceKind {
    #[default]
    Interface,
    Efa,
    EfaOnly,
    Trunk,
    /// A branch ENI, which only the VPC resource controller can create.
    #[serde(skip_deserializing)]
    Branch,
}

impl InterfaceKind {
    /// The types that CreateNetworkInterface accepts.
    pub const CREATABLE: [Self; 4] = [Self::Interface, Self::Efa, Self::EfaOnly, Self::Trunk];

    pub fn has_ip(self) -> bool {
        self != Self::EfaOnly
    }

    pub fn has_efa(self) -> bool {
        matches!(self, Self::Efa | Self::EfaOnly)
    }
}

impl fmt::Display for InterfaceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Interface => "interface",
            Self::Efa => "efa",
            Self::EfaOnly => "efa-only",
            Self::Trunk => "trunk",
            Self::Branch => "branch",
        })
    }
}

/// Card indexes, written like "0", "1-31" or "0,4,8-11".
#[derive(Debug, Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Cards(pub Vec<u32>);

impl TryFrom<String> for Cards {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let mut cards = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse::<u8>(), last.trim().parse::<u8>()) {
                (Ok(first), Ok(last)) if first <= last => cards.extend((first..=last).map(u32::from)),
                _ => return Err(format!(r#"{text:?} names no cards; write "0", "1-31" or "0,4,8-11""#)),
            }
        }
        Ok(Self(cards))
    }
}

/// A machine that is not a node. It is in a `subnet`, or in a peered network (`routed`), or else on the
/// internet.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Host {
    pub name: String,
    pub address: Ipv4Addr,
    pub subnet: Option<String>,
    #[serde(default)]
    pub routed: bool,
    #[serde(skip)]
    pub ipv6_address: Option<Ipv6Addr>,
}

impl Host {
    pub fn is_on_internet(&self) -> bool {
        self.subnet.is_none() && !self.routed
    }
}

/// Parses a boolean environment variable as aws-node does.
pub fn is_true(value: &str) -> bool {
    ["1", "t", "true"].contains(&value.to_lowercase().as_str())
}

fn default_vpc() -> String {
    "vpc-0example".into()
}

fn default_zone() -> String {
    format!("{REGION}a")
}

fn default_max_pods() -> u32 {
    110
}

fn primary_only() -> Vec<Interface> {
    vec![Interface { cards: Cards(vec![0]), ..Interface::default() }]
}
