//! Keeps network policy's programs on the *third-party links*: the links that are neither ENIs nor pods' veths, such as
//! tunnels. A Service may lead a pod's connection out by any of them, and only there is its endpoint known.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use eniac_common::LinkHeader;
use eniac_linux::Error;
use eniac_linux::netlink::{Link, LinkClass};
use eniac_model::branch::STRICT_PREFIX;
use eniac_model::veth;
use nix::net::if_::if_indextoname;

use crate::pins::Pins;
use crate::programs::{LinkPrograms, LinkRef};
use crate::synced_map::SyncedMap;

pub(crate) struct ThirdPartyLinks {
    /// The links that have the programs. The programs do nothing on a link that is not in this map.
    map: SyncedMap<u32, LinkHeader>,
    programs: Arc<LinkPrograms>,
    watch: Arc<ThirdPartyLinkWatch>,
    /// The links that could not get the programs, and whose failure has been logged.
    failed: HashSet<u32>,
}

/// Tells the thread that hears link events which of them call for [`ThirdPartyLinks::sync`].
pub(crate) struct ThirdPartyLinkWatch {
    veth_prefix: String,
    /// This is `None` while network policy is off.
    known: Mutex<Option<KnownLinks>>,
}

#[derive(Default)]
struct KnownLinks {
    with_programs: HashSet<u32>,
    /// The ENIs and the pods' veths.
    own: HashSet<u32>,
}

impl ThirdPartyLinks {
    pub fn open(pins: &Pins, programs: Arc<LinkPrograms>, veth_prefix: &str) -> Result<Self, Error> {
        let watch =
            Arc::new(ThirdPartyLinkWatch { veth_prefix: veth_prefix.into(), known: Mutex::default() });
        Ok(Self { map: SyncedMap::open(pins, "third_party_links")?, programs, watch, failed: HashSet::new() })
    }

    pub fn watch(&self) -> Arc<ThirdPartyLinkWatch> {
        Arc::clone(&self.watch)
    }

    /// Call this before listing the links for [`Self::sync`], so that a link which appears meanwhile is noticed.
    pub fn start_watching(&self) {
        self.watch.known().get_or_insert_default();
    }

    pub fn indexes(&self) -> impl Iterator<Item = u32> {
        self.map.keys()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.map.written(&index).is_some()
    }

    /// Attaches the programs to the third-party links among `links`, and detaches them from any other. Returns the
    /// names of the links that had lost them. `own` lists the ENIs and the pods' veths, some of which may be named with
    /// an earlier prefix.
    pub fn sync(&mut self, links: &[Link], own: HashSet<u32>) -> Result<Vec<String>, Error> {
        let is_third_party = |link: &&Link| !own.contains(&link.index) && !self.watch.is_veth(&link.name);
        let third_party =
            links.iter().filter(is_third_party).filter_map(|link| Some((link, header_of(link)?)));
        let failed_before = std::mem::take(&mut self.failed);
        let mut entries = Vec::new();
        let mut repaired = Vec::new();
        for (link, header) in third_party.collect::<Vec<_>>() {
            let had_programs = self.contains(link.index);
            let target = LinkRef { index: link.index, name: &link.name };
            match self.programs.attach_to_third_party_link(target, had_programs) {
                Ok(was_missing) => {
                    if was_missing && had_programs {
                        repaired.push(link.name.clone());
                    }
                    entries.push((link.index, header));
                }
                Err(error) => {
                    // One of the two programs may have been attached.
                    self.programs.detach_from_third_party_link(link.index)?;
                    self.failed.insert(link.index);
                    if !failed_before.contains(&link.index) {
                        tracing::warn!(
                            fix = error.fix(),
                            "pods with egress rules cannot reach Services' endpoints behind a link: {error}"
                        );
                    }
                }
            }
        }
        let with_programs = self.replace_entries(entries)?;
        *self.watch.known() = Some(KnownLinks { with_programs, own });
        Ok(repaired)
    }

    pub fn detach_all(&mut self) -> Result<(), Error> {
        *self.watch.known() = None;
        self.replace_entries(Vec::new()).map(drop)
    }

    /// Returns the links that are in the map afterwards. A link leaves the map before it loses the programs, because
    /// `from_pod` leaves a packet unjudged if the packet's link is in the map.
    fn replace_entries(&mut self, entries: Vec<(u32, LinkHeader)>) -> Result<HashSet<u32>, Error> {
        let kept: HashSet<_> = entries.iter().map(|(index, _)| *index).collect();
        let removed: Vec<_> = self.map.keys().filter(|index| !kept.contains(index)).collect();
        self.map.sync(entries, |_| false)?;
        for index in removed {
            self.programs.detach_from_third_party_link(index)?;
        }
        Ok(kept)
    }
}

impl ThirdPartyLinkWatch {
    fn known(&self) -> MutexGuard<'_, Option<KnownLinks>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_veth(&self, name: &str) -> bool {
        veth::is_name(&self.veth_prefix, name) || veth::is_name(STRICT_PREFIX, name)
    }

    /// Whether the node has network policy, so that third-party links need the programs.
    pub fn is_active(&self) -> bool {
        self.known().is_some()
    }

    pub fn has_programs(&self, index: u32) -> bool {
        self.known().as_ref().is_some_and(|known| known.with_programs.contains(&index))
    }

    /// Whether a link that has just changed may need the programs, or had them and is gone.
    pub fn needs_sync(&self, index: u32) -> bool {
        if self.known().as_ref().is_none_or(|known| known.own.contains(&index)) {
            return false;
        }
        match if_indextoname(index).ok().filter(|name| !name.is_empty()) {
            Some(name) => !self.has_programs(index) && !self.is_veth(&name.to_string_lossy()),
            None => self.has_programs(index),
        }
    }
}

/// Returns `None` for a link that no route leads a pod's packet to.
fn header_of(link: &Link) -> Option<LinkHeader> {
    match link.class {
        LinkClass::Ethernet => Some(LinkHeader::Ethernet),
        LinkClass::Other => Some(LinkHeader::Other),
        LinkClass::Loopback | LinkClass::Port | LinkClass::Ifb => None,
    }
}
