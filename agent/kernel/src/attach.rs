//! Putting the programs on a link so that they stay when the agent exits.

use std::path::{Path, PathBuf};

use aya::programs::links::{FdLink, Link, PinnedLink};
use aya::programs::tc::{
    self, NlOptions, SchedClassifierLink, SchedClassifierLinkId, TcAttachOptions, TcHandle,
};
use aya::programs::{LinkOrder, SchedClassifier, TcAttachType};
use aya::util::KernelVersion;
use eniac_common::LinkKind;

use crate::error::{Doing, Error};
use crate::pins::{self, Pins};

/// Never 1: to detach, AWS's network policy agent deletes the first filter with that handle.
pub(crate) const HANDLE: TcHandle = TcHandle::new(0, 0xe1ac);

/// The two programs of a kind of link, and where they stand among others.
#[derive(Clone, Copy)]
pub(crate) struct Programs {
    /// Of ingress, then of egress.
    pub names: [&'static str; 2],
    /// Fixed, so that a later start finds the filter.
    pub priority: u16,
    order: fn() -> LinkOrder,
    /// Where tcx links are pinned.
    pub folder: &'static str,
}

impl Programs {
    /// Early, but leaving the priorities that others default to.
    pub const OF_ENIS: Self =
        Self { names: ["from_eni", "to_eni"], priority: 7, order: LinkOrder::first, folder: pins::ENI_LINKS };
    pub const OF_PODS: Self = Self {
        names: ["from_pod", "to_pod"],
        priority: 65000,
        order: LinkOrder::last,
        folder: pins::POD_LINKS,
    };
    /// The same programs, where nothing may stand before them.
    pub const OF_STRICT_PODS: Self = Self { priority: 1, order: LinkOrder::first, ..Self::OF_PODS };

    fn pin(&self, pins: &Pins, index: u32, name: &str) -> PathBuf {
        pins.link(self.folder, index, name)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub index: u32,
    pub name: &'a str,
}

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
    kind: Programs,
    hooks: [Hook; 2],
    pins: Pins,
    mode: AttachMode,
}

struct Hook {
    name: &'static str,
    side: TcAttachType,
    program: SchedClassifier,
}

impl Attacher {
    pub fn open(pins: &Pins, kind: Programs, mode: AttachMode) -> Result<Self, Error> {
        let hook = |name, side| {
            let program = SchedClassifier::from_pin(pins.program(name)).doing(format!("open {name}"))?;
            Ok::<_, Error>(Hook { name, side, program })
        };
        // Ingress first, so that nothing is translated before its reply can be.
        let hooks = [hook(kind.names[0], TcAttachType::Ingress)?, hook(kind.names[1], TcAttachType::Egress)?];
        Ok(Self { kind, hooks, pins: pins.clone(), mode })
    }

    /// Swapping in the program that is there already changes nothing, so this also repairs a lost filter.
    /// Returns whether either was missing.
    pub fn ensure(&mut self, link: Target<'_>, has_ingress_qdisc: bool) -> Result<bool, Error> {
        let mut was_missing = false;
        for hook in &mut self.hooks {
            let (pin, priority) = (self.kind.pin(&self.pins, link.index, hook.name), self.kind.priority);
            // A link keeps the way in which it was first attached: changing over would mean a gap, or
            // translating twice.
            if swap_tcx(&mut hook.program, &pin)?
                || (!has_ingress_qdisc && swap_filter(hook, link, priority)?)
            {
                continue;
            }
            was_missing = true;
            let in_the_way = |obstacle| Error::HookTaken { link: link.name.into(), obstacle };
            match self.mode {
                AttachMode::Tcx => attach_tcx(hook, link, (self.kind.order)(), &pin)?,
                // That qdisc would accept an egress filter, and run it on ingress.
                AttachMode::Clsact if has_ingress_qdisc => {
                    return Err(in_the_way("it has an ingress qdisc".into()));
                }
                AttachMode::Clsact => {
                    attach_filter(hook, link, priority).map_err(|error| in_the_way(error.to_string()))?
                }
            }
        }
        Ok(was_missing)
    }

    /// Replaces the programs that are there, and returns whether both were.
    pub fn swap(&mut self, link: Target<'_>) -> Result<bool, Error> {
        self.hooks.iter_mut().try_fold(true, |both, hook| {
            let pin = self.kind.pin(&self.pins, link.index, hook.name);
            Ok((swap_tcx(&mut hook.program, &pin)? || swap_filter(hook, link, self.kind.priority)?) && both)
        })
    }

    /// Whether eniac's programs are on a link of either kind by tcx.
    pub fn has_tcx_link(&self, index: u32, kind: LinkKind) -> bool {
        let programs = if kind == LinkKind::Pod { Programs::OF_PODS } else { Programs::OF_ENIS };
        programs.pin(&self.pins, index, programs.names[0]).exists()
    }

    /// Removes the pins of links that no longer exist. The kernel is not asked about those that are `known`.
    pub fn prune(&self, known: impl Fn(u32) -> bool) -> Result<(), Error> {
        let exists = |index: u32| nix::net::if_::if_indextoname(index).is_ok_and(|name| !name.is_empty());
        for pin in self.pins.list(self.kind.folder) {
            if pins::device_of(&pin).is_some_and(|index| !known(index) && !exists(index)) {
                pins::remove_pin(&self.pins.path(pin))?;
            }
        }
        Ok(())
    }
}

/// Returns whether the link had any of these programs as a filter.
pub(crate) fn remove_filters(link: Target<'_>, kind: Programs) -> bool {
    let remove = |side| {
        SchedClassifierLink::attached(link.name, side, kind.priority, HANDLE, None)
            .is_ok_and(|it| it.detach().is_ok())
    };
    // Egress first, so that nothing is translated whose reply could not be.
    [TcAttachType::Egress, TcAttachType::Ingress].map(remove).contains(&true)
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
            pins::remove_pin(pin).map(|()| false)
        }
        Err(error) => Err(error).doing(format!("swap the program of {}", pin.display())),
    }
}

fn swap_filter(
    Hook { side, program, .. }: &mut Hook,
    link: Target<'_>,
    priority: u16,
) -> Result<bool, Error> {
    let filter = SchedClassifierLink::attached(link.name, *side, priority, HANDLE, None);
    // Replacing fails where there is nothing to replace.
    match program.attach_to_link(filter.doing(format!("find {}", link.name))?) {
        Ok(id) => leave_filter(program, id).map(|()| true),
        Err(_) => Ok(false),
    }
}

fn attach_tcx(hook: &mut Hook, link: Target<'_>, order: LinkOrder, pin: &Path) -> Result<(), Error> {
    let Hook { side, program, .. } = hook;
    let attached = program.attach_with_options(link.name, *side, TcAttachOptions::TcxOrder(order));
    let id = attached.doing(format!("attach to {} by tcx", link.name))?;
    let owned = FdLink::try_from(take(program, id)?).doing("take a tcx link")?;
    owned.pin(pin).map(drop).doing(format!("pin {}", pin.display()))
}

fn attach_filter(
    Hook { side, program, .. }: &mut Hook,
    link: Target<'_>,
    priority: u16,
) -> Result<(), Error> {
    // It may be there already. If it cannot be added, neither can the filter.
    let _ = tc::qdisc_add_clsact(link.name);
    let options = TcAttachOptions::Netlink(NlOptions { priority, handle: HANDLE, classid: None });
    let id = program.attach_with_options(link.name, *side, options).doing("add a filter")?;
    leave_filter(program, id)
}

/// aya removes a filter when its handle is dropped.
fn leave_filter(program: &mut SchedClassifier, id: SchedClassifierLinkId) -> Result<(), Error> {
    take(program, id).map(std::mem::forget)
}

fn take(program: &mut SchedClassifier, id: SchedClassifierLinkId) -> Result<SchedClassifierLink, Error> {
    program.take_link(id).doing("take over an attachment")
}
