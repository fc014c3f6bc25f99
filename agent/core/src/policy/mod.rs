//! Compiles network policy. `docs/internals/network-policy.md` describes the design.
//!
//! [`objects`] holds what the watches deliver. [`compiler`] finds the policies of each [`subject`], which is a pod of
//! this node, and keeps the [`tables`] that the maps mirror.

mod blocks;
mod compiler;
mod objects;
mod peers;
mod ports;
mod rule_set;
mod selection;
mod subject;
mod tables;
#[cfg(test)]
pub(crate) mod tests;

pub(crate) use self::compiler::{Compiler, MAX_RULE_ENTRIES};
pub(crate) use self::objects::PolicyObjects;
pub(crate) use self::peers::namespace_of;
pub(crate) use self::subject::{LocalPod, Restriction};
