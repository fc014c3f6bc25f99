//! Loads the eBPF programs, and keeps them, their maps and the node's links in the desired state.
//!
//! [`Datapath`] reconciles the kernel with a desired state, so a start, a repair and a change all run the same code.
//! The programs and maps are pinned, so traffic goes on without the agent.

mod branches;
mod cache;
mod clock;
mod counters;
mod direct;
mod flow_log;
mod from_bytes;
mod host_events;
mod installation;
mod ipsec;
mod kernel_layout;
mod limiting;
pub mod live;
mod load;
mod map_types;
mod maps;
mod meters;
mod nat;
mod pacing;
mod pin_watch;
mod pins;
mod policy;
mod programs;
mod reconcile;
mod record_count;
mod records;
mod repairs;
mod route;
mod synced_map;
pub mod sysctls;
mod traffic;
mod tuples;
mod typed_map;
mod upgrade;

pub use flow_log::{FlowLog, remove_unused_flow_log};
pub use installation::{EmptyClsact, Installation, InstalledEni, InstalledPod};
pub use ipsec::xfrm;
pub use load::{Object, Options, cpu_count, try_programs};
pub use nat::NatTables;
pub use pins::check_pins;
pub use programs::best_attach_mode;
pub use reconcile::Datapath;
pub use traffic::{TrafficMaps, VethTraffic};
pub use tuples::arriving_flow;
pub use upgrade::load_or_upgrade;
