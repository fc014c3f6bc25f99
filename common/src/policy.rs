//! Network policy as the maps hold it, and the function that applies it to a connection.
//! `docs/internals/network-policy.md` describes the design.
//!
//! A *rule set* holds all rules for one direction of a pod. A *peer class* stands for all addresses that the node's
//! policies treat alike. [`judge`] finds the peer's class, and then the rule for that class and the port.

use crate::{Address, Connection, End, Flow, Text, text};

/// The capacities of the maps `policy_peers`, `policy_rules` and `policy_names`.
pub const MAX_POLICY_PEERS: usize = 1 << 20;
pub const MAX_POLICY_RULES: usize = 1 << 21;
pub const MAX_POLICY_NAMES: usize = 16_384;

/// The only entry of the map `policy_control`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyControl {
    /// The first id that no agent has used for a peer table, peer class, rule set or rule name. An agent starts here,
    /// so that its entries can exist beside those of the previous agent.
    pub next_id: u32,
    /// The agent changes this after each change of the rules. A connection's verdict is valid for one generation.
    pub generation: u16,
    pub mode: PolicyMode,
    pub cluster: ClusterPolicies,
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PolicyMode {
    #[default]
    Off = 0,
    /// A connection that policy denies is counted, and is forwarded.
    Audit = 1,
    Enforce = 2,
}

impl PolicyMode {
    pub fn label(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Audit => "audit",
            Self::Enforce => "enforce",
        }
    }
}

/// Whether the cluster had any policy when an agent last knew. An agent that starts while the API server is down
/// serves new pods only if it had none.
#[repr(u8)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClusterPolicies {
    #[default]
    Unknown = 0,
    Absent = 1,
    Present = 2,
}

/// The addresses of the pod behind a veth. This is the value of the map `policy_links`, which is keyed by ifindex.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyLink {
    pub ipv4: Address,
    /// All zeros if the pod has no IPv6 address.
    pub ipv6: Address,
}

/// What precedes the IP header on a link that is neither an ENI nor a pod's veth. This is the value of the map
/// `third_party_links`, which is keyed by ifindex.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkHeader {
    Ethernet = 0,
    Other = 1,
}

/// The policy of a pod that some policy selects. This is the value of the map `policy_pods`, which is keyed by
/// address. Replacing the entry replaces the pod's whole policy atomically.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyPod {
    /// The part of the map `policy_peers` whose classes the two rule sets refer to.
    pub peer_table: u32,
    pub ingress: RuleSet,
    pub egress: RuleSet,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleSet {
    /// The id under which `policy_rules` has the rules, or 0 if there are none.
    pub id: u32,
    /// The decision for a connection that no rule matches.
    pub default: Decision,
}

impl RuleSet {
    /// The rule set of a direction that no policy restricts.
    pub const OPEN: Self = Self { id: 0, default: Decision::UNRESTRICTED };

    /// The rule set of a direction whose real rules could not be installed. `rule` names the reason.
    pub const fn closed(rule: u32) -> Self {
        Self { id: 0, default: Decision { rule, action: PolicyAction::Deny } }
    }

    pub fn is_closed(&self) -> bool {
        self.id == 0 && self.default.action == PolicyAction::Deny
    }
}

/// What a rule does with a connection. This is the value of the map `policy_rules`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    /// The rule's key in the map `policy_names`, or 0 if no rule applies.
    pub rule: u32,
    pub action: PolicyAction,
}

impl Decision {
    pub const UNRESTRICTED: Self = Self { rule: 0, action: PolicyAction::Allow };
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyAction {
    Deny = 0,
    Allow = 1,
}

/// The value of the map `policy_names`, which only `eniac explain` and `eniac monitor` read.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleName {
    /// The policy's kind and name.
    pub policy: Text<320>,
    pub rule: Text<120>,
}

impl RuleName {
    pub fn new(policy: &str, rule: &str) -> Self {
        Self { policy: text(policy), rule: text(rule) }
    }
}

/// The key of the longest-prefix-match map `policy_peers`, whose value is the address's peer class.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerKey {
    pub table: u32,
    /// 4 or 6. Without this field, the range `::/0` would contain the IPv4 addresses in their mapped form.
    pub family: u32,
    pub address: Address,
}

impl PeerKey {
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;

    #[inline(always)]
    pub fn new(table: u32, address: &Address) -> Self {
        Self { table, family: if address.is_ipv4() { 4 } else { 6 }, address: *address }
    }
}

/// The key of the longest-prefix-match map `policy_rules`. A prefix covers at least `rule_set` and `class`, so an entry
/// stands for all protocols, for one protocol, or for an aligned range of its ports.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RuleKey {
    pub rule_set: u32,
    /// A peer class, or [`Self::ANY_PEER`].
    pub class: u32,
    pub protocol: u8,
    /// The destination port, high byte first.
    pub port: [u8; 2],
    pub _pad: u8,
}

impl RuleKey {
    /// The prefix length that selects a single port.
    pub const BITS: u32 = 88;
    /// The class of the rules that apply where the peer's own class has no entry.
    pub const ANY_PEER: u32 = 0;
}

/// A connection as policy sees it: from the client's real address to the endpoint's address after DNAT. This is also
/// the value of the map `policy_origins`.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PolicyQuery {
    pub client: Address,
    pub server: Address,
    /// Both ports are 0 for a protocol that has none.
    pub client_port: u16,
    pub server_port: u16,
    /// The IP protocol number.
    pub protocol: u32,
}

impl PolicyQuery {
    /// Describes the connection of a record whose key is `outside`.
    #[inline(always)]
    pub fn set_from_record(&mut self, outside: &Flow, record: &Connection) {
        let has_ports = outside.protocol.has_ports();
        let local_port = if has_ports { record.inside_port } else { 0 };
        let remote_port = if has_ports { record.remote_port_inside(outside) } else { 0 };
        self.protocol = outside.protocol_number();
        if record.opener == End::Local {
            self.client = record.inside;
            self.server = outside.remote;
            self.client_port = local_port;
            self.server_port = remote_port;
        } else {
            self.client = outside.remote;
            self.server = record.inside;
            self.client_port = remote_port;
            self.server_port = local_port;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PolicyDirection {
    Ingress,
    Egress,
}

impl PolicyDirection {
    pub const ALL: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn label(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
        }
    }
}

/// Longest-prefix-match lookups in the maps `policy_peers` and `policy_rules`.
pub trait PolicyTables {
    fn class_of(&self, peer: &PeerKey) -> Option<u32>;

    fn decision(&self, key: &RuleKey) -> Option<Decision>;
}

/// Applies one direction of a pod's policy to a connection. The programs and `eniac explain` both use this function.
#[inline(always)]
pub fn judge(
    tables: &impl PolicyTables,
    pod: &PolicyPod,
    direction: PolicyDirection,
    query: &PolicyQuery,
) -> Decision {
    let (rules, peer) = match direction {
        PolicyDirection::Ingress => (pod.ingress, &query.client),
        PolicyDirection::Egress => (pod.egress, &query.server),
    };
    if rules.id == 0 {
        return rules.default;
    }
    let mut key = RuleKey {
        rule_set: rules.id,
        class: tables.class_of(&PeerKey::new(pod.peer_table, peer)).unwrap_or(RuleKey::ANY_PEER),
        protocol: query.protocol as u8,
        port: query.server_port.to_be_bytes(),
        _pad: 0,
    };
    if key.class != RuleKey::ANY_PEER
        && let Some(decision) = tables.decision(&key)
    {
        return decision;
    }
    key.class = RuleKey::ANY_PEER;
    tables.decision(&key).unwrap_or(rules.default)
}
