//! What the commands print, as text and as JSON. `eniac` and its kubectl plugin share this crate, so it reads nothing
//! from a node.
#![forbid(unsafe_code)]

mod address;
pub mod doctor;
pub mod flow_log;
mod pod_filter;
pub mod status;
pub mod text;
pub mod top;
mod width;

pub use address::End;
pub use pod_filter::PodFilter;

/// The version of the commands' JSON.
pub const VERSION: u32 = 1;
