//! The one owner of the tc programs on the node's links. No other module attaches, replaces or detaches them.
//!
//! An ENI's link always has the programs. A pod's veth has them for one of two reasons:
//!
//! - They are *required* where they enforce something: on a strict branch pod's veth, and on every veth of a node with
//!   IPv6 or network policy. They are attached before the pod starts, and run before any other filter.
//! - They are *optional* where they only serve the flow cache. They are attached later, and run after other filters.
//!
//! The node's other links have programs only while the node has network policy.

mod attach;
pub(crate) mod guard;

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use aya::util::KernelVersion;
use eniac_common::LinkKind;
use eniac_linux::{Context, Error};
use eniac_model::datapath::AttachMode;
use nix::net::if_::if_nameindex;

use self::attach::Attacher;
pub(crate) use self::attach::{HANDLE, LinkRef, Programs, swap_pinned_link};
use crate::pins::Pins;

/// Returns tcx where the kernel has it, which is from Linux 6.6.
pub fn best_attach_mode() -> AttachMode {
    let has_tcx = KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0));
    if has_tcx { AttachMode::Tcx } else { AttachMode::Clsact }
}

/// The state of the optional programs on a veth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Optional {
    Absent,
    Attached,
    /// The programs were attached, and something else has removed them.
    Removed,
}

/// Attaches the programs to ENIs and veths. The event loop and the flow cache's thread share one instance.
pub(crate) struct LinkPrograms {
    on_enis: Attacher,
    on_third_party_links: Attacher,
    required: Attacher,
    optional: Attacher,
    veths: Mutex<Veths>,
    /// Held while programs are attached to a veth. The programs must never be on a veth twice, as they would be if they
    /// became required while the flow cache's thread attached them as optional.
    attaching: Mutex<()>,
}

/// The state of the programs on each veth that this agent has handled, by ifindex.
#[derive(Default)]
struct Veths {
    required: HashSet<u32>,
    optional: HashMap<u32, Optional>,
    /// The names of the veths whose programs were restored, until the event loop has counted those repairs.
    restored: Vec<String>,
}

impl LinkPrograms {
    pub fn open(pins: &Pins, mode: AttachMode) -> Result<Self, Error> {
        Ok(Self {
            on_enis: Attacher::open(pins, Programs::FOR_ENIS, mode)?,
            on_third_party_links: Attacher::open(pins, Programs::FOR_THIRD_PARTY_LINKS, mode)?,
            required: Attacher::open(pins, Programs::REQUIRED_FOR_PODS, mode)?,
            optional: Attacher::open(pins, Programs::FOR_PODS, mode)?,
            veths: Mutex::default(),
            attaching: Mutex::default(),
        })
    }

    /// The lock is never held during a call to the kernel, since attaching can take many milliseconds.
    fn veths(&self) -> MutexGuard<'_, Veths> {
        self.veths.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Attaches or replaces an ENI's programs, and returns whether one was missing.
    pub fn attach_to_eni(&self, link: LinkRef<'_>, has_ingress_qdisc: bool) -> Result<bool, Error> {
        self.on_enis.ensure(link, has_ingress_qdisc)
    }

    /// Removes the pins of ENI links that no longer exist.
    pub fn prune_enis(&self) -> Result<(), Error> {
        self.on_enis.prune(|_| false)
    }

    /// Attaches or replaces network policy's programs on a link that is neither an ENI nor a pod's veth, and returns
    /// whether one was missing. `are_current` says that any programs on the link are this agent's.
    pub fn attach_to_third_party_link(&self, link: LinkRef<'_>, are_current: bool) -> Result<bool, Error> {
        self.on_third_party_links.ensure_first(link, are_current)
    }

    /// Removes network policy's programs from a third-party link. This succeeds even if the link no longer exists.
    pub fn detach_from_third_party_link(&self, index: u32) -> Result<(), Error> {
        self.on_third_party_links.detach(LinkRef { index, name: &format!("the link with the index {index}") })
    }

    pub fn has_required(&self, index: u32) -> bool {
        self.veths().required.contains(&index)
    }

    /// Attaches the programs as required ones. On a veth that has had them, this checks and repairs them.
    pub fn attach_required(&self, veth: LinkRef<'_>) -> Result<(), Error> {
        let _attaching = self.attaching.lock().unwrap_or_else(PoisonError::into_inner);
        let had_programs = self.veths().required.remove(&veth.index);
        let was_missing = self.required.ensure_first(veth, had_programs)?;
        if !had_programs && !self.required.has_tcx_link(veth.index) {
            attach::remove_filters(veth, Programs::FOR_PODS)?;
        }
        let mut veths = self.veths();
        veths.optional.remove(&veth.index);
        veths.required.insert(veth.index);
        if had_programs && was_missing {
            veths.restored.push(veth.name.into());
        }
        Ok(())
    }

    /// Moves required programs ahead of a new filter that eniac expected, such as the network policy agent's. That does
    /// not count as a repair.
    pub fn move_to_front(&self, veth: LinkRef<'_>) -> Result<(), Error> {
        self.required.ensure_first(veth, true).map(drop)
    }

    pub fn retain_required(&self, is_in_use: impl Fn(u32) -> bool) {
        self.veths().required.retain(|index| is_in_use(*index));
    }

    /// Replaces any programs that an earlier agent left on the veth, or that were required while the node had network
    /// policy. The kernel reports a replacement as a change of the link, so each veth's programs are replaced only
    /// once.
    pub fn adopt_optional(&self, veth: LinkRef<'_>) -> Result<Optional, Error> {
        if let Some(state) = self.veths().optional.get(&veth.index) {
            return Ok(*state);
        }
        let has_programs = self.optional.swap(veth)? || self.required.swap(veth)?;
        let state = if has_programs { Optional::Attached } else { Optional::Absent };
        self.veths().optional.insert(veth.index, state);
        Ok(state)
    }

    pub fn mark_optional_removed(&self, index: u32) {
        self.veths().optional.insert(index, Optional::Removed);
    }

    pub fn attach_optional(&self, veth: LinkRef<'_>) -> Result<(), Error> {
        let _attaching = self.attaching.lock().unwrap_or_else(PoisonError::into_inner);
        if self.has_required(veth.index) {
            return Ok(());
        }
        self.optional.ensure(veth, false)?;
        let mut veths = self.veths();
        if veths.optional.insert(veth.index, Optional::Attached) == Some(Optional::Removed) {
            veths.restored.push(veth.name.into());
        }
        Ok(())
    }

    pub fn retain_optional(&self, is_in_use: impl Fn(u32) -> bool) {
        self.veths().optional.retain(|index, _| is_in_use(*index));
    }

    /// Removes the pins of veths that no longer exist. The kernel is not asked about veths that are `known` to exist.
    pub fn prune_veths(&self, known: impl Fn(u32) -> bool) -> Result<(), Error> {
        self.optional.prune(known)
    }

    /// Whether the programs are attached to the link by tcx.
    pub fn has_tcx_link(&self, index: u32, kind: LinkKind) -> bool {
        let attacher = if kind == LinkKind::Pod { &self.optional } else { &self.on_enis };
        attacher.has_tcx_link(index)
    }

    /// Returns the names of the veths whose programs were restored since the last call.
    pub fn take_restored(&self) -> Vec<String> {
        std::mem::take(&mut self.veths().restored)
    }
}

/// Replaces the programs with those of `pins`, on each chosen link that has some. An upgrade calls this.
///
/// A failure on one link is ignored here. The first reconcile pass fails in the same way, and reports the error.
pub(crate) fn replace_all(
    pins: &Pins,
    mode: AttachMode,
    kinds: &[Programs],
    is_chosen: impl Fn(u32) -> bool,
) -> Result<(), Error> {
    let links = if_nameindex().context("list the links")?;
    for kind in kinds {
        let attacher = Attacher::open(pins, *kind, mode)?;
        for link in links.iter().filter(|link| is_chosen(link.index())) {
            let _ = attacher.swap(LinkRef { index: link.index(), name: &link.name().to_string_lossy() });
        }
    }
    Ok(())
}

/// Removes all of eniac's filters from a link, and returns whether it had any. An uninstall calls this.
pub(crate) fn remove_filters(link: LinkRef<'_>) -> Result<bool, Error> {
    let mut had_filters = false;
    for kind in
        [Programs::FOR_PODS, Programs::REQUIRED_FOR_PODS, Programs::FOR_ENIS, Programs::FOR_THIRD_PARTY_LINKS]
    {
        had_filters |= attach::remove_filters(link, kind)?;
    }
    Ok(had_filters)
}
