//! The checks of `eniac doctor` that call AWS. A running agent performs them, since they must use its IAM role.

mod capacity;
mod cloud;
mod context;
mod networks;

pub use cloud::not_examined;
pub use context::DoctorContext;
