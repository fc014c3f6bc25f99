//! Clients for EC2 and IMDS that use the types of `eniac-model`. The SDK's types stay inside this crate.
//!
//! Calls return boxed futures, so that crates which use this one do not compile the SDK's futures again.
#![forbid(unsafe_code)]

mod convert;
mod diagnostics;
mod ec2;
mod errors;
mod imds;
mod prefix_lists;
mod proxy;

pub use diagnostics::{Group, Interfaces};
pub use ec2::Ec2;
pub use imds::{Imds, ImdsError};
