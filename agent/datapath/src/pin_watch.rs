//! Detects that a pin was removed, and pins the same map or program again.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use eniac_linux::bpf::syscall;
use eniac_linux::{Context, Error};
use eniac_model::datapath::{DriftEvent, Part};

use crate::pins::{ENI_LINKS, NODE_LINKS, POD_LINKS, PROGRAMS, Pins, device_of};

/// Open descriptors of the pinned maps and programs. BPF links are not held open, since removing a link's pin must
/// detach it.
pub(crate) struct HeldPins {
    pins: Pins,
    held: Vec<(PathBuf, OwnedFd)>,
}

impl HeldPins {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        let paths =
            ["", PROGRAMS].into_iter().flat_map(|folder| pins.list(folder)).map(|name| pins.path(name));
        let open = |path: PathBuf| {
            syscall::open_pin(&path).context(format!("open {}", path.display())).map(|object| (path, object))
        };
        Ok(Self { pins: pins.clone(), held: paths.map(open).collect::<Result<_, _>>()? })
    }

    /// Pins the missing maps and programs again, and returns whether any pin was missing.
    pub fn restore(&self) -> Result<bool, Error> {
        self.pins.create()?;
        let missing: Vec<_> = self.held.iter().filter(|(path, _)| !path.exists()).collect();
        for (path, object) in &missing {
            syscall::pin(object.as_fd(), path).context(format!("pin {}", path.display()))?;
        }
        Ok(!missing.is_empty())
    }
}

pub(crate) struct PinWatch {
    pins: Pins,
    /// The pins that were intact at the last check.
    known: HashSet<PathBuf>,
}

impl PinWatch {
    pub fn new(pins: Pins) -> Self {
        Self { pins, known: HashSet::new() }
    }

    /// Returns a drift event for each pin that was intact at the last check, and is now missing or detached.
    pub fn find_lost(&mut self) -> Vec<DriftEvent> {
        let pins = &self.pins;
        // The BPF links on pods' veths are not opened. There are too many to open at each check.
        let is_attached = |pin: &PathBuf| {
            syscall::open_pin(&pins.path(pin))
                .and_then(|link| syscall::is_attached(link.as_fd()))
                .unwrap_or(false)
        };
        let present: HashSet<_> = (["", PROGRAMS, POD_LINKS]
            .into_iter()
            .flat_map(|folder| pins.list(folder)))
        .chain([ENI_LINKS, NODE_LINKS].into_iter().flat_map(|folder| pins.list(folder)).filter(is_attached))
        .chain(pins.are_current().then(|| Path::new("../current").into()))
        .collect();
        let drift = |pin: &PathBuf| {
            let eni_or_veth = device_of(pin).filter(|_| !pin.starts_with(NODE_LINKS));
            eni_or_veth.map_or(DriftEvent::OnNode, |index| DriftEvent::OnLink(index, Part::Pin))
        };
        let lost = self.known.difference(&present).map(drift).collect();
        self.known = present;
        lost
    }
}
