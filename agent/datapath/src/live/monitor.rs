//! Makes the programs record the flows whose packets they drop, and reads the new drops.

use std::collections::HashMap;

use aya::maps::{Array, MapData, PerCpuHashMap};
use eniac_common::{DropReason, DropStats, DroppedFlow, SECOND_NS};
use eniac_linux::{Context, Error};

use super::Live;
use crate::clock;
use crate::counters::totals;
use crate::typed_map::TypedMap;

/// Recording stops this long after the last poll. An idle entry of `dropped_flows` is kept for the same time, so that
/// every running [`Monitor`] sees it.
const RECORDING_TIMEOUT_NS: u64 = 3 * SECOND_NS;

pub struct Monitor {
    until: Array<MapData, u64>,
    flows: TypedMap<DroppedFlow, DropStats>,
    counters: PerCpuHashMap<MapData, DropReason, u64>,
    seen: HashMap<DroppedFlow, DropStats>,
    /// The sum of the drop counters at the last poll.
    counted: u64,
    /// The counted drops that no flow entry accounts for. This is negative while the entries are ahead of the counters.
    unrecorded: i64,
}

#[derive(Clone, Copy, Debug)]
pub struct Dropped {
    pub flow: DroppedFlow,
    pub packets: u64,
}

/// The drops since the last poll.
#[derive(Debug, Default)]
pub struct Drops {
    pub flows: Vec<Dropped>,
    /// The number of dropped packets whose flows did not fit in the map `dropped_flows`.
    pub unrecorded: u64,
}

impl Live {
    pub fn monitor(&self) -> Result<Monitor, Error> {
        let mut monitor = Monitor {
            until: self.pins.open_as("monitored_until")?,
            flows: TypedMap::open(&self.pins, "dropped_flows")?,
            counters: self.pins.open_as("drops")?,
            seen: HashMap::new(),
            counted: 0,
            unrecorded: 0,
        };
        // Discard the drops from before this monitor started.
        monitor.poll()?;
        monitor.unrecorded = 0;
        Ok(monitor)
    }
}

impl Monitor {
    pub fn poll(&mut self) -> Result<Drops, Error> {
        let now = clock::nanoseconds()?;
        self.until.set(0, now + RECORDING_TIMEOUT_NS, 0).context("write the map monitored_until")?;
        let counted: u64 = totals(&self.counters, DropReason::ALL, DropReason::label)?.values().sum();
        let before = std::mem::take(&mut self.seen);
        let mut flows = Vec::new();
        let read = self.flows.remove_where(|flow, stats| {
            let known = before.get(flow).filter(|known| known.first_ns == stats.first_ns);
            let packets = stats.packets.saturating_sub(known.map_or(0, |known| known.packets));
            if packets > 0 {
                flows.push((stats.first_ns, Dropped { flow: *flow, packets }));
            }
            self.seen.insert(*flow, *stats);
            stats.last_ns + RECORDING_TIMEOUT_NS < now
        });
        read.context("read the map dropped_flows")?;

        let drops = flows.iter().filter(|(_, dropped)| !dropped.flow.audited);
        let recorded: u64 = drops.map(|(_, dropped)| dropped.packets).sum();
        self.unrecorded += counted.saturating_sub(self.counted) as i64 - recorded as i64;
        self.counted = counted;
        let unrecorded = self.unrecorded.max(0);
        self.unrecorded -= unrecorded;
        flows.sort_by_key(|(first_ns, _)| *first_ns);
        Ok(Drops {
            flows: flows.into_iter().map(|(_, dropped)| dropped).collect(),
            unrecorded: unrecorded as u64,
        })
    }
}
