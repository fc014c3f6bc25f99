//! Tests of the core against a model of the node, in virtual time.
//!
//! They are unit tests because xtask builds those with overflow checks.

mod faults;
mod gpu_placement;
mod health;
mod life_cycle;
mod model;
mod policy;
mod prefix_lists;
mod property;
mod sizing;
mod teams;
