//! Decides which ENIs and addresses a node holds, and which pod gets which address.
//!
//! [`Ipam`] does no I/O and reads no clock. The caller passes in events and the current time, and [`Ipam::plan`]
//! returns the EC2 calls to make. If the caller stores the [`Record`] before it makes those calls or replies to a
//! pod, a crash at any point loses nothing.
//!
//! Start reading at `state.rs`, which defines [`Ipam`] and its entry points, and `pool.rs`, which defines the view of
//! one [`Pool`]. Most other files add methods to the two.
#![forbid(unsafe_code)]

mod attached;
mod attributes;
mod capacity;
mod card_filter;
mod cards;
mod eni_lifecycle;
mod eni_listing;
mod grants;
mod grow;
mod ipv6;
mod lanes;
mod lease_table;
mod leases;
mod offerings;
mod pending_op;
mod placement;
mod pool;
mod pool_state;
mod read_schedule;
mod reads;
mod record;
mod scheduler;
mod shortage;
mod shrink;
mod slots;
mod spread;
mod state;
mod swap;
mod trunk;
mod watermarks;

pub use attached::{AttachedEni, Link};
pub use cards::CardObstacle;
pub use grants::{Counts, Grant, Placement};
pub use leases::LeaseChange;
pub use offerings::{RecentFailure, Scope};
pub use placement::EniExclusion;
pub use pool::Pool;
pub use pool_state::Demand;
pub use record::Record;
pub use shortage::Shortage;
pub use state::{Instance, Ipam};
pub use trunk::{BranchInUse, TrunkState};
