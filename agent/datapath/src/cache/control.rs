//! The maps `cache_control` and `cache_links`, which tell the programs what they may cache, and the state behind them.
//!
//! A link is *admitted* while it is in `cache_links`, so that cached flows may use it. To *withdraw* a link is to
//! remove it from that map. A *draining* cache learns no new entry, but still tracks the connections that it cached
//! earlier. The *link manager* is the thread in `links.rs` that decides which links to admit.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use aya::maps::{Array, HashMap, MapData};
use eniac_common::{CacheControl, CacheMode, LinkKind};
use eniac_linux::{Context, Error};

use super::state::{CacheObstacle, CacheReport, CacheUsage, Candidate, LinkCaching};
use crate::clock;
use crate::pins::Pins;

/// How long the programs keep using the cache after the agent's last heartbeat.
const HEARTBEAT_LIFETIME: Duration = Duration::from_secs(2);
/// An ADD changes several links. This delay lets one pass handle all of the changes, without competing with the ADD for
/// CPU.
const BATCH_DELAY: Duration = Duration::from_millis(20);

pub struct SharedControl {
    control: Mutex<Control>,
    changed: Condvar,
}

pub struct Control {
    map: Array<MapData, CacheControl>,
    written: CacheControl,
    links: HashMap<MapData, u32, LinkKind>,
    admitted: BTreeMap<u32, Candidate>,
    /// The links that the event loop offers to the cache. This is `None` until the event loop knows the links.
    desired: Option<Arc<DesiredLinks>>,
    /// The changes since the link manager's last pass.
    changes: Changes,
    obstacle: Option<CacheObstacle>,
    pub link_caching: BTreeMap<String, LinkCaching>,
    pub usage: CacheUsage,
    /// Whether any flow may be on the direct path, which works only while the cache is not off.
    pub may_have_direct_flows: bool,
    has_direct_path: bool,
    failures: BTreeMap<Worker, String>,
}

/// A thread that works for the flow cache.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Worker {
    LinkEvents,
    LinkManager,
    Sweeper,
}

#[derive(PartialEq, Eq)]
pub struct DesiredLinks {
    pub is_enabled: bool,
    pub candidates: BTreeSet<Candidate>,
}

#[derive(Default, PartialEq, Eq)]
pub struct Changes {
    /// Whether the event loop has set new [`DesiredLinks`].
    pub desired_links: bool,
    /// The ifindexes of the links that the kernel has reported as changed.
    pub links: BTreeSet<u32>,
    /// Notifications were lost, so any link may have changed.
    pub any_link: bool,
}

impl Changes {
    pub fn affects(&self, index: u32) -> bool {
        self.any_link || self.links.contains(&index)
    }
}

impl SharedControl {
    pub fn open(pins: &Pins, has_direct_path: bool) -> Result<Self, Error> {
        let map: Array<_, CacheControl> = pins.open_as("cache_control")?;
        let mut control = Control {
            written: map.get(&0, 0).context("read the map cache_control")?,
            map,
            links: pins.open_as("cache_links")?,
            admitted: BTreeMap::new(),
            desired: None,
            changes: Changes::default(),
            obstacle: None,
            link_caching: BTreeMap::new(),
            usage: CacheUsage::default(),
            may_have_direct_flows: has_direct_path,
            has_direct_path,
            failures: BTreeMap::new(),
        };
        // Other programs may have added filters to these links while no agent ran, so each link must be inspected
        // again.
        let former: Vec<_> =
            control.links.keys().collect::<Result<_, _>>().context("read the map cache_links")?;
        control.remove_links(&former)?;
        control.drain()?;
        Ok(Self { control: Mutex::new(control), changed: Condvar::new() })
    }

    pub fn lock(&self) -> MutexGuard<'_, Control> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_desired(&self, is_enabled: bool, candidates: Vec<Candidate>) -> Result<(), Error> {
        let desired = DesiredLinks { is_enabled, candidates: candidates.into_iter().collect() };
        let mut control = self.lock();
        if control.desired.as_deref() == Some(&desired) {
            return Ok(());
        }
        control.withdraw(|_, link| !is_enabled || !desired.candidates.contains(link))?;
        if !is_enabled {
            control.drain()?;
        }
        control.desired = Some(Arc::new(desired));
        control.changes.desired_links = true;
        self.changed.notify_one();
        Ok(())
    }

    /// Stops caching on a link, or with `None` on all links, until the link manager has inspected it again.
    pub fn suspend(&self, link: Option<u32>) -> Result<(), Error> {
        let mut control = self.lock();
        control.changes.links.extend(link);
        control.changes.any_link |= link.is_none();
        self.changed.notify_one();
        control.withdraw(|index, _| link.is_none_or(|link| link == index))
    }

    /// Waits until shortly after the first change, or for `timeout`. Returns the desired links, and the changes since
    /// the last call.
    pub fn await_changes(&self, timeout: Duration) -> (Option<Arc<DesiredLinks>>, Changes) {
        let waited = self
            .changed
            .wait_timeout_while(self.lock(), timeout, |control| control.changes == Changes::default());
        // Release the lock before sleeping.
        drop(waited);
        std::thread::sleep(BATCH_DELAY);
        let mut control = self.lock();
        (control.desired.clone(), std::mem::take(&mut control.changes))
    }
}

impl Control {
    pub fn mode(&self) -> CacheMode {
        self.written.mode
    }

    /// Returns the admitted links by their ifindexes, or `None` until the event loop knows the links.
    pub fn admitted(&self) -> Option<&BTreeMap<u32, Candidate>> {
        self.desired.as_ref().map(|_| &self.admitted)
    }

    pub fn is_enabled(&self) -> bool {
        self.desired.as_ref().is_some_and(|desired| desired.is_enabled)
    }

    /// Turns the cache on if it is enabled and there is no obstacle. Otherwise the cache drains.
    pub fn set_obstacle(&mut self, obstacle: Option<CacheObstacle>) -> Result<(), Error> {
        self.obstacle = obstacle;
        if self.obstacle.is_none() && self.is_enabled() {
            return self.write(CacheControl { mode: CacheMode::On, ..self.written });
        }
        self.withdraw(|_, _| true)?;
        self.drain()
    }

    fn drain(&mut self) -> Result<(), Error> {
        let mode = if self.mode() == CacheMode::Off { CacheMode::Off } else { CacheMode::Draining };
        self.write(CacheControl { mode, ..self.written })
    }

    /// Turns a draining cache off. Call this when no cached connection is left.
    pub fn finish_draining(&mut self) -> Result<(), Error> {
        if self.mode() == CacheMode::On || self.may_have_direct_flows {
            return Ok(());
        }
        self.write(CacheControl { mode: CacheMode::Off, ..self.written })
    }

    pub fn write_heartbeat(&mut self) -> Result<(), Error> {
        let attended_until_ns = (clock::monotonic()? + HEARTBEAT_LIFETIME).as_nanos() as u64;
        self.write(CacheControl { attended_until_ns, ..self.written })
    }

    /// Allows caching on a link, unless the link has changed since it was inspected. Returns whether the link is
    /// admitted.
    pub fn admit(&mut self, index: u32, link: &Candidate) -> Result<bool, Error> {
        let is_desired = self.desired.as_ref().is_some_and(|desired| desired.candidates.contains(link));
        if !is_desired || self.mode() != CacheMode::On || self.changes.affects(index) {
            return Ok(false);
        }
        if self.admitted.get(&index) != Some(link) {
            self.links.insert(index, link.kind, 0).context("write the map cache_links")?;
            self.admitted.insert(index, link.clone());
            self.may_have_direct_flows = self.has_direct_path;
        }
        Ok(true)
    }

    /// Stops caching on the admitted links that match.
    pub fn withdraw(&mut self, should_withdraw: impl Fn(u32, &Candidate) -> bool) -> Result<(), Error> {
        let withdrawn = self.admitted.iter().filter(|(index, link)| should_withdraw(**index, link));
        self.remove_links(&withdrawn.map(|(index, _)| *index).collect::<Vec<_>>())
    }

    /// Removes links from `cache_links`, and invalidates the whole cache. Each flow on another link then sends one
    /// packet through the stack.
    fn remove_links(&mut self, indices: &[u32]) -> Result<(), Error> {
        if indices.is_empty() {
            return Ok(());
        }
        for index in indices {
            // An operator may have removed the entry from the map.
            if self.links.get(index, 0).is_ok() {
                self.links.remove(index).context("remove from the map cache_links")?;
            }
            self.admitted.remove(index);
        }
        self.invalidate_entries()
    }

    /// Starts a new generation, which invalidates every entry in one step.
    pub fn invalidate_entries(&mut self) -> Result<(), Error> {
        self.write(CacheControl { generation: self.written.generation.wrapping_add(1), ..self.written })
    }

    fn write(&mut self, control: CacheControl) -> Result<(), Error> {
        if control != self.written {
            self.map.set(0, control, 0).context("write the map cache_control")?;
            self.written = control;
        }
        Ok(())
    }

    /// Records a worker's outcome. A failure is reported until the same worker next succeeds.
    pub fn record(&mut self, worker: Worker, outcome: Result<(), Error>) {
        self.failures.remove(&worker);
        if let Err(error) = outcome {
            self.failures.insert(worker, error.to_string());
        }
    }

    pub fn report(&self) -> CacheReport {
        let is_enabled = self.is_enabled();
        let admitted: BTreeSet<_> = self.admitted.values().collect();
        let caching = |link: &Candidate| match self.link_caching.get(&link.name) {
            _ if admitted.contains(link) => LinkCaching::On,
            _ if !is_enabled || self.obstacle.is_some() => LinkCaching::Off,
            _ if link.opts_out => LinkCaching::OptedOut,
            None | Some(LinkCaching::On | LinkCaching::Off | LinkCaching::OptedOut) => LinkCaching::Waiting,
            Some(caching) => caching.clone(),
        };
        let candidates = self.desired.iter().flat_map(|desired| &desired.candidates);
        CacheReport {
            is_on: self.mode() == CacheMode::On,
            obstacle: if is_enabled { self.obstacle.clone() } else { None },
            failures: self.failures.values().cloned().collect(),
            links: candidates.map(|link| (link.name.clone(), caching(link))).collect(),
            usage: self.usage,
        }
    }
}
