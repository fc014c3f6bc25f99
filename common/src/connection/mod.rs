//! The connection record, which is eniac's counterpart of a conntrack entry, and the rules by which it expires.
//!
//! The states and timeouts are those of Linux's conntrack, with the values that kube-proxy sets.
//!
//! A connection's *owner* is the pod or the node at its local end. Its *inside* flow has the addresses and ports that
//! the owner sees, and its *outside* flow has those on the wire. They differ if the flow is translated. As in
//! conntrack, a connection is *assured* once it has proved to be two-way, and is then not evicted while it is open.

mod direct;
mod edit;
mod end;
mod lifetime;
mod record;
mod segment;
mod tcp;
#[cfg(test)]
mod tests;
mod track;
mod verdict;

pub use direct::{DirectState, FlowPath, Hop, NextHop};
pub use edit::{Edit, EditRequest};
pub use end::End;
pub use lifetime::{EvictionRank, Timeouts};
pub use record::{Connection, Now, Purpose, State};
pub use segment::{Segment, TcpPeer};
pub use verdict::{PolicyState, PolicyVerdict};
