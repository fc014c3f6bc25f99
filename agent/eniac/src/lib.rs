//! The commands of the `eniac` executable, each in a file or folder of its own.
#![deny(unsafe_code)]

mod agent;
mod allocator;
mod command;
pub mod doctor;
mod inspect;
mod plan;
mod uninstall;
mod verify;

pub use command::run_command_line;
