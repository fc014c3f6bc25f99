//! The flow log's table, which exists only while it has a reader.
//!
//! The first reader creates the table and puts it into the map `flow_log`. Each reader holds a shared lock, which the
//! kernel releases however the reader ends. Whoever can then take the lock exclusively removes the table.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;

use aya::maps::{HashMap, IterableMap, MapData, PerCpuHashMap};
use eniac_common::{Event, LoggedFlow, LoggedFlowKey, MAX_LOGGED_FLOWS};
use eniac_linux::bpf::byte_map::{ByteMap, When};
use eniac_linux::bpf::syscall;
use eniac_linux::{Context, Error, lock};
use eniac_model::Problem;
use eniac_model::flow_log::{FlowTracker, Update};

use crate::clock;
use crate::pins::{self, Pins};
use crate::traffic::TrafficMaps;
use crate::typed_map::TypedMap;

const LOCK: &str = "flow-log";
/// The table's pin has a folder of its own, because the agent restores any other pin that is removed.
const FOLDER: &str = "temporary";
const TABLE: &str = "temporary/flow_log_table";
const NO_PREALLOC: u32 = 1;
const ONLY_INDEX: [u8; 4] = [0; 4];

pub struct FlowLog {
    pins: Pins,
    /// This is `None` once the reader is being dropped.
    lock: Option<File>,
    table: TypedMap<LoggedFlowKey, LoggedFlow>,
    /// The inode of the table's pin.
    inode: Option<u64>,
    events: PerCpuHashMap<MapData, Event, u64>,
    traffic: TrafficMaps,
    tracker: FlowTracker,
    /// The entries at the last poll.
    entries: Vec<(LoggedFlowKey, LoggedFlow)>,
}

impl FlowLog {
    /// Makes the programs log connections until this value is dropped. The first poll reports the connections that
    /// another reader's log shows as open.
    pub(crate) fn open(pins: &Pins) -> Result<(Self, Update), Problem> {
        remove_if_unused(pins)?;
        let lock = lock::share(LOCK)?;
        let mut log = Self {
            pins: pins.clone(),
            lock: Some(lock),
            table: join(pins)?,
            inode: inode_of_table(pins),
            events: pins.open_as("events")?,
            traffic: TrafficMaps::open(pins)?,
            tracker: FlowTracker::default(),
            entries: Vec::new(),
        };
        let first = log.poll()?;
        log.tracker.restart_count(log.logged()?);
        Ok((log, first))
    }

    /// Returns what has changed since the last poll, which must be less than two seconds ago.
    pub fn poll(&mut self) -> Result<Update, Error> {
        // An agent that has enlarged its maps has replaced the folder of pins.
        if inode_of_table(&self.pins).is_none_or(|inode| Some(inode) != self.inode) {
            self.table = join(&Pins::of_this_release()?)?;
            self.inode = inode_of_table(&self.pins);
        }
        let logged = self.logged()?;
        self.entries.clear();
        self.table.for_each(|key, entry| self.entries.push((*key, *entry))).context("read the flow log")?;
        let veths = self.traffic.veths()?;
        let update =
            self.tracker.update(logged, &self.entries, |veth| veths.contains(&veth), clock::nanoseconds()?);
        for (key, expired) in &update.expired {
            self.table.remove_if(key, |entry| entry == expired).context("sweep the flow log")?;
        }
        Ok(update)
    }

    pub fn entries(&self) -> &[(LoggedFlowKey, LoggedFlow)] {
        &self.entries
    }

    fn logged(&self) -> Result<u64, Error> {
        Ok(self.events.get(&Event::FlowLogged, 0).context("read the map events")?.iter().sum())
    }
}

impl Drop for FlowLog {
    fn drop(&mut self) {
        self.lock = None;
        // If this fails, the agent's next sweep removes the table.
        let _ = remove_if_unused(&self.pins);
    }
}

fn inode_of_table(pins: &Pins) -> Option<u64> {
    pins.path(TABLE).metadata().ok().map(|pin| pin.ino())
}

/// Opens the table, after creating it if no other reader has.
fn join(pins: &Pins) -> Result<TypedMap<LoggedFlowKey, LoggedFlow>, Error> {
    let outer = ByteMap::open(&pins.path("flow_log")).context("open the map flow_log")?;
    if !pins.path(TABLE).exists() {
        fs::create_dir_all(pins.path(FOLDER)).context("create the folder of the flow log")?;
        let new = HashMap::<_, LoggedFlowKey, LoggedFlow>::create(MAX_LOGGED_FLOWS, NO_PREALLOC)
            .context("create the flow log")?;
        match syscall::pin(new.map().fd().as_fd(), &pins.path(TABLE)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            pinned => pinned.context("pin the flow log")?,
        }
    }
    let table = syscall::open_pin(&pins.path(TABLE)).context("open the flow log")?;
    outer
        .put(&ONLY_INDEX, &table.as_raw_fd().to_ne_bytes(), When::Always)
        .context("write the map flow_log")?;
    TypedMap::open(pins, TABLE)
}

/// Stops the logging and frees the table, unless it has a reader.
pub(crate) fn remove_if_unused(pins: &Pins) -> Result<(), Problem> {
    if !pins.path(TABLE).exists() {
        return Ok(());
    }
    let Some(_lock) = lock::try_take(LOCK)? else { return Ok(()) };
    let outer = ByteMap::open(&pins.path("flow_log")).context("open the map flow_log")?;
    outer.remove(&ONLY_INDEX).context("write the map flow_log")?;
    Ok(pins::remove_pin(&pins.path(TABLE))?)
}

/// Like [`remove_if_unused`], for the agent, which cleans up after a reader that was killed.
pub fn remove_unused_flow_log() -> Result<(), Problem> {
    remove_if_unused(&Pins::of_this_release()?)
}
