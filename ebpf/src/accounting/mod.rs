//! Counts each pod's traffic, and fills the flow log. `docs/internals/accounting.md` gives the rules.
//!
//! [`fast_path`] handles the packets that skip the network stack, [`stack`] the others, and [`drops`] those that the
//! programs drop. Each adds to the [`counters`], and passes the packet to the [`flow_log`] while that has a reader.

mod classes;
mod connections;
mod counters;
pub mod drops;
pub mod fast_path;
mod flow_log;
pub mod stack;
mod working_data;

pub use self::classes::classify;
pub use self::flow_log::is_on as is_logging;
