//! Network policy. `docs/internals/network-policy.md` describes the design.
//!
//! A connection is judged where its first packet *leaves* the network stack, because netfilter has applied any DNAT by
//! then. The verdict is stored in the connection record, whose key is the flow at that place. A reply has the same
//! flow where it *enters* the network stack, so it is recognised there, and gets a tag that lets it leave.
//!
//! ```text
//! first packet   client ─▶ entry ─▶ netfilter ─▶ exit: judge, and create the record ─▶ server
//! reply          client ◀─ exit ◀─ netfilter ◀─ entry: find the record, and tag ◀───── server
//! ```

mod check;
pub mod direct;
mod entry;
mod exit;
mod fragments;
mod node;
mod record;
mod rules;
mod sctp_to_node;
mod third_party_link;

use eniac_common::PolicyMode;

use self::check::Check;
pub use self::entry::{from_eni, from_pod};
pub use self::exit::{forget_new_connection, record_new_connection, to_eni, to_pod};
pub use self::node::to_node;
pub use self::third_party_link::{from_link, to_link};
use crate::maps;

#[inline(always)]
pub fn is_on() -> bool {
    maps::policy_control().is_some_and(|control| control.mode != PolicyMode::Off)
}

/// Whether [`to_eni`] or [`from_eni`] has just found that SNAT has nothing to do for the packet. The result has no
/// meaning for a fragment.
#[inline(always)]
pub fn has_found_untranslated() -> bool {
    // SAFETY: the borrow lasts for one read.
    unsafe { Check::current() }.is_ok_and(|check| check.is_untranslated)
}

/// Whether the link has network policy's programs.
#[inline(always)]
fn has_programs(ifindex: u32) -> bool {
    maps::eni(ifindex).is_some()
        || maps::policy_link(ifindex).is_some()
        || maps::third_party_link(ifindex).is_some()
}
