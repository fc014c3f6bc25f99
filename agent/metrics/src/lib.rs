//! Counts what the agent does, and writes the `eniac_` series of `/metrics`.
//!
//! Gauges come from the same status as `eniac status`, so the two cannot disagree. docs/metrics.md describes each series,
//! and a test checks that it names them all.
#![forbid(unsafe_code)]

mod calls;
mod cards;
mod counts;
mod devices;
mod page;
mod series;
mod traffic;

pub use counts::{Counts, Metrics, Start};
pub use page::{CONTENT_TYPE, Labels, Page, Total, by, histogram};
pub use series::page;
