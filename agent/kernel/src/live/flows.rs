//! The entries of the NAT tables and of the flow cache that are in force.

use eniac_common::{CacheControl, Config, Flow, Mapping, State};

use super::Live;
use crate::cache::tables::{CachedFlow, FlowTables};
use crate::clock;
use crate::error::{Doing, Error};
use crate::raw_map::RawMap;

#[derive(Clone, Copy, Debug)]
pub struct Translation {
    pub inside: Flow,
    pub outside: Flow,
    pub is_nodes: bool,
    pub state: State,
    pub idle_seconds: u32,
}

impl Live {
    pub fn translations(&self) -> Result<Vec<Translation>, Error> {
        let Config { timeouts, .. } = self.element("config", 0)?;
        let (now, mut found) = (clock::monotonic()?.as_secs() as u32, Vec::new());
        for (map, is_nodes) in [("nat", false), ("host_nat", true)] {
            let note = |outside: &Flow, mapping: &Mapping| {
                found.extend(mapping.is_alive(outside.protocol, timeouts, now).then(|| Translation {
                    inside: mapping.inside_flow(outside),
                    outside: *outside,
                    is_nodes,
                    state: mapping.state,
                    idle_seconds: now.saturating_sub(mapping.last_seen),
                }));
            };
            RawMap::open(&self.pins, map)?.for_each(note).doing(format!("read the map {map}"))?;
        }
        Ok(found)
    }

    /// The pod's side of a flow that the outside sees in this form.
    pub fn inside_of(&self, outside: &Flow) -> Result<Option<Flow>, Error> {
        let mapping =
            RawMap::<Flow, Mapping>::open(&self.pins, "nat")?.get(outside).doing("read the map nat")?;
        Ok(mapping.map(|mapping| mapping.inside_flow(outside)))
    }

    pub fn cached_flows(&self) -> Result<Vec<CachedFlow>, Error> {
        let CacheControl { generation, .. } = self.element("cache_control", 0)?;
        let (now, mut found) = (clock::nanoseconds()?, Vec::new());
        let read = FlowTables::open(&self.pins)?.remove_where(|flow| {
            found.extend((flow.generation == generation && now < flow.expires_ns).then_some(*flow));
            false
        });
        read.doing("read the map flows").map(|()| found)
    }
}
