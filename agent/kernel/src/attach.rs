//! Putting the programs on a link so that they stay when the agent exits.

use std::fs;
use std::path::{Path, PathBuf};

use aya::Ebpf;
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::tc::{
    self, NlOptions, SchedClassifierLink, SchedClassifierLinkId, TcAttachOptions, TcHandle,
};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use aya::util::KernelVersion;

use crate::error::{Doing, Error};
use crate::load::{self, FROM_ENI, TO_ENI};
use crate::netlink::Link;

/// Fixed, so that a later start finds the filter. Early, but leaving the priorities that others default to.
pub(crate) const PRIORITY: u16 = 7;
const HANDLE: TcHandle = TcHandle::new(0, 0xe1ac);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttachMode {
    Tcx,
    Clsact,
}

impl AttachMode {
    /// tcx where the kernel has it.
    pub fn best() -> Self {
        let has_tcx = KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0));
        if has_tcx { Self::Tcx } else { Self::Clsact }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcx => "tcx",
            Self::Clsact => "clsact",
        }
    }
}

pub(crate) struct Attacher {
    ebpf: Ebpf,
    pins: PathBuf,
    mode: AttachMode,
}

impl Attacher {
    pub fn new(ebpf: Ebpf, pins: PathBuf, mode: AttachMode) -> Self {
        Self { ebpf, pins, mode }
    }

    /// Swapping in the program that is there already changes nothing, so this also repairs a lost filter.
    pub fn ensure(&mut self, link: &Link, has_ingress_qdisc: bool) -> Result<(), Error> {
        // Ingress first, so that nothing is translated before its reply can be.
        for (name, hook) in [(FROM_ENI, TcAttachType::Ingress), (TO_ENI, TcAttachType::Egress)] {
            let pin = self.pins.join(format!("{}-{name}", link.index));
            let program = load::classifier(&mut self.ebpf, name)?;
            // A link keeps the way in which it was first attached: changing over would mean a gap, or
            // translating twice.
            if swap_tcx(program, &pin)? || (!has_ingress_qdisc && swap_filter(program, link, hook)?) {
                continue;
            }
            let in_the_way = |obstacle| Error::HookTaken { link: link.name.clone(), obstacle };
            match self.mode {
                AttachMode::Tcx => attach_tcx(program, link, hook, &pin)?,
                // That qdisc would accept an egress filter, and run it on ingress.
                AttachMode::Clsact if has_ingress_qdisc => {
                    return Err(in_the_way("it has an ingress qdisc".into()));
                }
                AttachMode::Clsact => {
                    attach_filter(program, link, hook).map_err(|error| in_the_way(error.to_string()))?
                }
            }
        }
        Ok(())
    }

    /// Removes the pins of links that no longer exist.
    pub fn prune(&self) -> Result<(), Error> {
        let exists = |index: u32| nix::net::if_::if_indextoname(index).is_ok_and(|name| !name.is_empty());
        for pin in fs::read_dir(&self.pins).doing("list the pinned links")?.flatten() {
            let index = pin.file_name().to_str().and_then(|name| name.split('-').next()?.parse().ok());
            if index.is_some_and(|index| !exists(index)) {
                load::remove_pin(&pin.path())?;
            }
        }
        Ok(())
    }
}

fn swap_tcx(program: &mut SchedClassifier, pin: &Path) -> Result<bool, Error> {
    if !pin.exists() {
        return Ok(false);
    }
    let pinned = PinnedLink::from_pin(pin).doing(format!("open {}", pin.display()))?;
    let link = SchedClassifierLink::try_from(FdLink::from(pinned)).doing(format!("use {}", pin.display()))?;
    match program.attach_to_link(link) {
        // Dropping closes our descriptor; the pin holds the link.
        Ok(id) => take(program, id).map(|_| true),
        // Its device is gone, and this one has the same index.
        Err(aya::programs::ProgramError::SyscallError(error))
            if error.io_error.raw_os_error() == Some(nix::libc::ENOLINK) =>
        {
            load::remove_pin(pin).map(|()| false)
        }
        Err(error) => Err(error).doing(format!("swap the program of {}", pin.display())),
    }
}

fn swap_filter(program: &mut SchedClassifier, link: &Link, hook: TcAttachType) -> Result<bool, Error> {
    let filter = SchedClassifierLink::attached(&link.name, hook, PRIORITY, HANDLE, None);
    // Replacing fails where there is nothing to replace.
    match program.attach_to_link(filter.doing(format!("find {}", link.name))?) {
        Ok(id) => leave_filter(program, id).map(|()| true),
        Err(_) => Ok(false),
    }
}

fn attach_tcx(
    program: &mut SchedClassifier,
    link: &Link,
    hook: TcAttachType,
    pin: &Path,
) -> Result<(), Error> {
    let attached =
        program.attach_with_options(&link.name, hook, TcAttachOptions::TcxOrder(LinkOrder::first()));
    let id = attached.doing(format!("attach to {} by tcx", link.name))?;
    let owned = FdLink::try_from(take(program, id)?).doing("take a tcx link")?;
    owned.pin(pin).map(drop).doing(format!("pin {}", pin.display()))
}

fn attach_filter(program: &mut SchedClassifier, link: &Link, hook: TcAttachType) -> Result<(), Error> {
    // It may be there already. If it cannot be added, neither can the filter.
    let _ = tc::qdisc_add_clsact(&link.name);
    let options = TcAttachOptions::Netlink(NlOptions { priority: PRIORITY, handle: HANDLE, classid: None });
    let id = program.attach_with_options(&link.name, hook, options).doing("add a filter")?;
    leave_filter(program, id)
}

/// aya removes a filter when its handle is dropped.
fn leave_filter(program: &mut SchedClassifier, id: SchedClassifierLinkId) -> Result<(), Error> {
    take(program, id).map(std::mem::forget)
}

fn take(program: &mut SchedClassifier, id: SchedClassifierLinkId) -> Result<SchedClassifierLink, Error> {
    program.take_link(id).doing("take over an attachment")
}
