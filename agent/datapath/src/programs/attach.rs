//! Putting the programs on a link so that they stay when the agent exits.
//!
//! aya would find the link by its name, which a pod's next veth may have taken by then. So this module uses the
//! ifindex. To *swap* a program is to replace an attached one atomically.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use eniac_linux::bpf::syscall::{self, TcxOrder};
use eniac_linux::tc::{Classifier, Direction, FilterPlace, Tc, TcHandle};
use eniac_linux::{Context, Error};
use eniac_model::datapath::AttachMode;

use crate::pins::{self, Pins};

/// The handle of eniac's filters. It must not be 1, because AWS's network policy agent detaches its program by deleting
/// the first filter with that handle.
pub(crate) const HANDLE: TcHandle = TcHandle { major: 0, minor: 0xe1ac };

/// The two programs for a kind of link, and their position among other programs.
#[derive(Clone, Copy)]
pub(crate) struct Programs {
    /// The ingress program, then the egress program.
    pub names: [&'static str; 2],
    /// The tc filter priority. It is fixed, so that the next agent finds the filter.
    pub priority: u16,
    handle: TcHandle,
    order: TcxOrder,
    /// Where tcx links are pinned.
    pub folder: &'static str,
}

impl Programs {
    /// The ENIs' programs run early, but leave free the priorities that other programs use by default.
    pub const FOR_ENIS: Self = Self {
        names: ["from_eni", "to_eni"],
        priority: 7,
        handle: HANDLE,
        order: TcxOrder::First,
        folder: pins::ENI_LINKS,
    };
    pub const FOR_PODS: Self = Self {
        names: ["from_pod", "to_pod"],
        priority: 65000,
        handle: HANDLE,
        order: TcxOrder::Last,
        folder: pins::POD_LINKS,
    };
    /// The same programs as `FOR_PODS`, for a veth on which no other program may run before them.
    pub const REQUIRED_FOR_PODS: Self = Self { priority: 1, order: TcxOrder::First, ..Self::FOR_PODS };
    /// These have a handle of their own, so that they are never taken for a veth's programs of the same priority.
    pub const FOR_THIRD_PARTY_LINKS: Self = Self {
        names: ["from_link", "to_link"],
        priority: 1,
        handle: TcHandle { minor: HANDLE.minor + 1, ..HANDLE },
        order: TcxOrder::First,
        folder: pins::NODE_LINKS,
    };

    fn pin(&self, pins: &Pins, index: u32, name: &str) -> PathBuf {
        pins.link(self.folder, index, name)
    }

    fn filter_place(&self, index: u32, direction: Direction) -> FilterPlace {
        FilterPlace { index, direction, priority: self.priority, handle: self.handle }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LinkRef<'a> {
    pub index: u32,
    /// The name is used only in messages.
    pub name: &'a str,
}

pub(super) struct Attacher {
    kind: Programs,
    hooks: [Hook; 2],
    pins: Pins,
    mode: AttachMode,
}

struct Hook {
    name: &'static str,
    direction: Direction,
    program: OwnedFd,
}

impl Hook {
    fn classifier(&self) -> Classifier<'_> {
        Classifier { name: self.name, program: self.program.as_fd() }
    }
}

impl Attacher {
    pub fn open(pins: &Pins, kind: Programs, mode: AttachMode) -> Result<Self, Error> {
        let hook = |name, direction| {
            let program = syscall::open_pin(&pins.program(name)).context(format!("open {name}"))?;
            Ok::<_, Error>(Hook { name, direction, program })
        };
        // Ingress is attached first, so that no packet is translated before its reply can be translated back.
        let hooks = [hook(kind.names[0], Direction::Ingress)?, hook(kind.names[1], Direction::Egress)?];
        Ok(Self { kind, hooks, pins: pins.clone(), mode })
    }

    /// Attaches or replaces both programs, and returns whether either was missing. Replacing a program with itself
    /// changes nothing, so this also repairs a lost filter.
    pub fn ensure(&self, link: LinkRef<'_>, has_ingress_qdisc: bool) -> Result<bool, Error> {
        let mut was_missing = false;
        for hook in &self.hooks {
            let pin = self.kind.pin(&self.pins, link.index, hook.name);
            // A link keeps the attach mode that it first had. Switching modes would leave a gap, or translate packets
            // twice.
            if swap_pinned_link(hook.program.as_fd(), &pin)?
                || (!has_ingress_qdisc && self.swap_filter(hook, link)?)
            {
                continue;
            }
            was_missing = true;
            match self.mode {
                AttachMode::Tcx => self.attach_tcx(hook, link, &pin)?,
                // An ingress qdisc would accept an egress filter, and run it on ingress: see `ingress_tcf_block()` in
                // net/sched/sch_ingress.c.
                AttachMode::Clsact if has_ingress_qdisc => {
                    return Err(hook_taken(link, self.kind, "it has an ingress qdisc".into()));
                }
                AttachMode::Clsact => self.attach_filter(hook, link)?,
            }
        }
        Ok(was_missing)
    }

    /// Replaces the attached programs, and returns whether both were attached.
    pub fn swap(&self, link: LinkRef<'_>) -> Result<bool, Error> {
        self.hooks.iter().try_fold(true, |both, hook| {
            let pin = self.kind.pin(&self.pins, link.index, hook.name);
            Ok((swap_pinned_link(hook.program.as_fd(), &pin)? || self.swap_filter(hook, link)?) && both)
        })
    }

    /// Puts the programs ahead of any filter whose verdict could hide packets from them. Returns whether they were
    /// missing. `are_current` says that any programs on the link are this agent's, and need no replacing.
    pub fn ensure_first(&self, link: LinkRef<'_>, are_current: bool) -> Result<bool, Error> {
        if self.has_tcx_link(link.index) {
            return self.ensure(link, false);
        }
        let action = || format!("list the filters of {}", link.name);
        let tc = Tc::connect().context(action())?;
        if self.runs_first(&tc, link.index).context(action())? {
            return if are_current { Ok(false) } else { self.ensure(link, false) };
        }
        let qdiscs = tc.qdiscs().context(action())?;
        let has_ingress_qdisc = qdiscs.iter().any(|qdisc| qdisc.is_ingress_qdisc_of(link.index));
        // Of two filters with one priority, the newer runs first (`cls_bpf_change` in net/sched/cls_bpf.c).
        remove_filters(link, self.kind)?;
        self.ensure(link, has_ingress_qdisc)
    }

    /// Whether these programs are the first filters in both directions.
    fn runs_first(&self, tc: &Tc, index: u32) -> io::Result<bool> {
        for direction in [Direction::Ingress, Direction::Egress] {
            let filters = tc.filters(index, direction)?;
            let first = filters.iter().find(|filter| filter.handle != TcHandle::UNSPEC);
            if first.is_none_or(|filter| filter.handle != self.kind.handle) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn detach(&self, link: LinkRef<'_>) -> Result<(), Error> {
        for hook in &self.hooks {
            pins::remove_pin(&self.kind.pin(&self.pins, link.index, hook.name))?;
        }
        remove_filters(link, self.kind).map(drop)
    }

    pub fn has_tcx_link(&self, index: u32) -> bool {
        self.kind.pin(&self.pins, index, self.kind.names[0]).exists()
    }

    /// Removes the pins of links that no longer exist. The kernel is not asked about links that are `known` to exist.
    pub fn prune(&self, known: impl Fn(u32) -> bool) -> Result<(), Error> {
        let exists = |index: u32| nix::net::if_::if_indextoname(index).is_ok_and(|name| !name.is_empty());
        for pin in self.pins.list(self.kind.folder) {
            if pins::device_of(&pin).is_some_and(|index| !known(index) && !exists(index)) {
                pins::remove_pin(&self.pins.path(pin))?;
            }
        }
        Ok(())
    }

    fn attach_tcx(&self, hook: &Hook, link: LinkRef<'_>, pin: &Path) -> Result<(), Error> {
        let attached = syscall::attach_tcx(hook.program.as_fd(), link.index, hook.direction, self.kind.order);
        let attached = attached.context(format!("attach to {} by tcx", link.name))?;
        syscall::pin(attached.as_fd(), pin).context(format!("pin {}", pin.display()))
    }

    fn attach_filter(&self, hook: &Hook, link: LinkRef<'_>) -> Result<(), Error> {
        let tc = connect(link)?;
        let place = self.kind.filter_place(link.index, hook.direction);
        // The qdisc may exist already. After any other failure, adding the filter fails too and reports the error.
        let _ = tc.add_clsact(link.index);
        tc.add_filter(place, hook.classifier()).map_err(|error| {
            let filters = tc.filters(link.index, hook.direction).unwrap_or_default();
            let reason = match filters.iter().find(|filter| filter.priority == place.priority) {
                Some(other) if error.raw_os_error() == Some(nix::libc::EINVAL) => {
                    format!("a {} filter has its priority", String::from_utf8_lossy(&other.kind))
                }
                _ => error.to_string(),
            };
            hook_taken(link, self.kind, format!("could not add a filter: {reason}"))
        })
    }

    /// Replaces the program of eniac's clsact filter. Returns false if that fails, as it does when there is no filter.
    fn swap_filter(&self, hook: &Hook, link: LinkRef<'_>) -> Result<bool, Error> {
        let place = self.kind.filter_place(link.index, hook.direction);
        Ok(connect(link)?.replace_filter(place, hook.classifier()).is_ok())
    }
}

/// Returns whether the link had any of these programs as a filter.
pub(super) fn remove_filters(link: LinkRef<'_>, kind: Programs) -> Result<bool, Error> {
    let tc = connect(link)?;
    let remove = |direction| tc.remove_filter(kind.filter_place(link.index, direction)).is_ok();
    // Egress is removed first, so that no packet is translated whose reply could not be translated back.
    Ok([Direction::Egress, Direction::Ingress].map(remove).contains(&true))
}

/// Replaces the program of the BPF link that is pinned at `pin`. Returns false if no such link is attached.
pub(crate) fn swap_pinned_link(program: BorrowedFd<'_>, pin: &Path) -> Result<bool, Error> {
    match syscall::open_pin(pin).and_then(|link| syscall::update_link(link.as_fd(), program)) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        // Another program has detached the BPF link, or its device is gone.
        Err(error) if error.raw_os_error() == Some(nix::libc::ENOLINK) => {
            pins::remove_pin(pin).map(|()| false)
        }
        Err(error) => Err(error).context(format!("swap the program of {}", pin.display())),
    }
}

fn connect(link: LinkRef<'_>) -> Result<Tc, Error> {
    Tc::connect().context(format!("change the filters of {}", link.name))
}

/// Returns the error for a link on which `obstacle`, such as another program's qdisc or filter, prevents attaching.
fn hook_taken(link: LinkRef<'_>, kind: Programs, obstacle: String) -> Error {
    let name = link.name;
    let priority = kind.priority;
    Error::new(
        format!("the programs cannot be put on {name}: {obstacle}"),
        format!(
            "Give {name} a clsact qdisc in place of any ingress one, and move other filters off priority {priority}."
        ),
    )
}
