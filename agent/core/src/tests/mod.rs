//! Tests of the core against a model of the node, in virtual time.
//!
//! They are unit tests because xtask builds those with overflow checks.

mod health;
mod life_cycle;
mod model;
mod policy;
mod property;
mod sizing;
