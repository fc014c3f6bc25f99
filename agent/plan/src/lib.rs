//! Works out how many pods a node can run and what a fleet of nodes needs, before either is launched.
//!
//! This crate does not duplicate the pool's rules: its figures come from running [`eniac_ipam::Ipam`] in a
//! simulation.
#![forbid(unsafe_code)]

mod file;
mod fleet;
mod launch;
mod launcher;
mod layout;
mod limit;
mod node;
mod parse;
mod simulation;
mod subnet;
mod throttles;

pub use file::read_fleet;
pub use fleet::{Fleet, FleetPlan, Group, GroupPlan};
pub use launch::Launch;
pub use launcher::Launcher;
pub use layout::Layout;
pub use limit::Limit;
pub use node::{Node, NodePlan, SlotPlan, TeamPlan};
pub use parse::ParseValue;
pub use subnet::{Subnet, SubnetPlan};
pub use throttles::StartupDelay;

/// The version of the JSON format of [`NodePlan`] and [`FleetPlan`].
const VERSION: u32 = 1;
