//! The compiled programs on seeded packets, against a model of their own.
//!
//! `ENIAC_PACKET_SEED` chooses other packets, and `ENIAC_PACKET_CASES` how many cases each test draws.

mod anatomy;
mod cases;
mod conversation;
mod corners;
mod damage;
mod draw;
mod expected;
mod guard;
mod hits;
mod model;
mod program;
mod translation;
mod translator;
