//! The pools of teams. `docs/internals/teams.md` gives the rules.

pub mod isolation;
pub mod node_ports;
pub mod snat;

use crate::maps;

/// Whether the node has a team. If it has none, no other function of this module needs to run.
#[inline(always)]
pub fn exist() -> bool {
    maps::config().is_some_and(|config| config.teams)
}
