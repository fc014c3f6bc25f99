//! Attaches the program `to_node` to the socket lookup of the node's network namespace.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use eniac_linux::bpf::syscall;
use eniac_linux::{Context, Error};

use crate::pins::{self, Pins};
use crate::programs::swap_pinned_link;

pub(crate) const PROGRAM: &str = "to_node";

pub(super) struct NodeHook {
    program: OwnedFd,
    pin: PathBuf,
}

impl NodeHook {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        let program = syscall::open_pin(&pins.program(PROGRAM)).context(format!("open {PROGRAM}"))?;
        Ok(Self { program, pin: pins.path(pins::NODE_LINKS).join(PROGRAM) })
    }

    /// Attaches or replaces the program, and returns whether it was missing.
    pub fn ensure(&self) -> Result<bool, Error> {
        if swap_pinned_link(self.program.as_fd(), &self.pin)? {
            return Ok(false);
        }
        let namespace =
            File::open("/proc/thread-self/ns/net").context("open the node's network namespace")?;
        let link = syscall::attach_socket_lookup(self.program.as_fd(), namespace.as_fd());
        let link = link.context(format!("attach {PROGRAM} to the socket lookup"))?;
        syscall::pin(link.as_fd(), &self.pin).context(format!("pin {}", self.pin.display())).map(|()| true)
    }

    pub fn detach(&self) -> Result<(), Error> {
        pins::remove_pin(&self.pin)
    }
}
