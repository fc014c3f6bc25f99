//! Runs the compiled programs on seeded packets, and compares the results with an independent model.
//!
//! `ENIAC_PACKET_SEED` chooses other packets, and `ENIAC_PACKET_CASES` how many cases each test generates.

mod cases;
mod conversation;
mod damage;
mod edge_cases;
mod expected;
mod generate;
mod guard;
mod hits;
mod model;
mod parse;
pub mod program;
mod translation;
mod translator;
