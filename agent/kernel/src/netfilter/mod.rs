//! Reading the node's netfilter rules, from nftables and from legacy iptables.

pub(crate) mod nftables;
pub(crate) mod per_packet;
pub(crate) mod xtables;
pub(crate) mod xtables_entries;
