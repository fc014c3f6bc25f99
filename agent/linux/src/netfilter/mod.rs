//! The node's netfilter rules, in nftables and in legacy iptables.

pub mod forwarding;
pub mod nftables;
pub mod per_packet;
pub mod xtables;
pub mod xtables_entries;

use std::io;

use nix::libc;

use self::xtables::{Summary, Table};
use self::xtables_entries::Family;

/// Whether the filter table of iptables, legacy or not, has a chain of this name in either IP family.
pub fn has_filter_chain(name: &str) -> io::Result<bool> {
    for (family, number) in [(Family::Ipv4, libc::NFPROTO_IPV4), (Family::Ipv6, libc::NFPROTO_IPV6)] {
        if nftables::has_chain(number as u8, "filter", name)? {
            return Ok(true);
        }
        for summary in Summary::list_tables(family, |table| table == "filter")? {
            if Table::read(&summary)?.entries.has_chain(name) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
