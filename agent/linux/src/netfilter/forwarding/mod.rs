//! Reads the rules that a forwarded packet can reach, from nftables and legacy iptables, into one form.
//!
//! The form describes a packet of TCP, UDP or ICMP that has no mark, and is neither from nor to the node. It keeps only the
//! conditions that are easy to check and leaves out all others, so a rule may match less than its [`Conditions`] say,
//! and never more.

mod conditions;
mod extensions;
mod legacy;
mod nft;
mod nft_rule;

use std::io;

pub use self::conditions::{Conditions, EndConditions, LinkPattern, Network};
pub use self::legacy::LegacyTable;
pub use self::nft::NftTable;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub conditions: Conditions,
    pub action: Action,
    /// The named set or verdict map in which the rule also looks the packet up.
    pub set: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Return,
    Jump(String),
    Goto(String),
    /// The rule gives a verdict, or changes, logs or counts the packet.
    Other,
}

/// A chain that is attached to a hook which forwarded packets pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseChain {
    pub name: String,
    pub has_drop_policy: bool,
    /// The links of an ingress or egress hook. The list is empty for any other hook.
    pub links: Vec<LinkPattern>,
}

/// An element of an nftables set or map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetElement {
    pub key: Vec<u8>,
    /// The chain to which a verdict map leads. It is empty for any other element.
    pub chain: String,
    /// The key is the first value after an interval.
    pub ends_interval: bool,
}

pub trait Table {
    fn name(&self) -> &str;

    /// Names the table in the words of the tool that lists it.
    fn describe(&self) -> String;

    /// The IP version of the packets that the table sees, or `None` for both.
    fn version(&self) -> Option<u8>;

    fn base_chains(&self) -> &[BaseChain];

    /// A chain that does not exist has no rules.
    fn rules(&self, chain: &str) -> io::Result<Vec<Rule>>;

    /// A set that does not exist has no elements.
    fn elements(&self, set: &str) -> io::Result<Vec<SetElement>>;
}
