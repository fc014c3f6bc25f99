//! Tests `Ipam` against a model of EC2. The model checks the safety invariants at every step of every test.

mod cards;
mod denials;
mod faults;
mod ipv6;
mod model;
mod neighbours;
mod placement;
mod property;
mod single_node;
mod sizing;
mod teams;
mod trunk;
mod waiting;
