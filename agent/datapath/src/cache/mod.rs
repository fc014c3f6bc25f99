//! The agent's part of the flow cache. It runs on threads of its own, so that no disk write or EC2 call delays it.
//!
//! - [`control`] holds the maps that tell the programs what they may cache.
//! - [`links`] allows caching on each link that has no filter from another program. `host_events` suspends caching on
//!   a link when the link changes.
//! - [`connections`] keeps conntrack's entries right for the connections whose packets bypass conntrack.

mod connections;
mod control;
mod foreign;
mod links;
mod notices;
mod state;
pub(crate) mod tables;

use std::sync::Arc;

use aya::maps::{MapData, PerCpuArray};
use eniac_common::{CacheCount, CacheCounts};
use eniac_linux::{Context, Error, threads};
use eniac_model::datapath::DatapathStats;
use eniac_model::status;

pub(crate) use self::connections::CachedConnections;
use self::connections::Sweeper;
pub(crate) use self::control::{Control, SharedControl, Worker};
use self::links::LinkManager;
pub(crate) use self::state::Candidate;
use crate::load::Options;
use crate::pins::Pins;
use crate::programs::LinkPrograms;

pub(crate) struct FlowCache {
    pub control: Arc<SharedControl>,
    counts: PerCpuArray<MapData, CacheCounts>,
}

impl FlowCache {
    /// Starts the cache's threads. Nothing is cached until they have inspected the links.
    pub fn start(pins: &Pins, options: Options, programs: Arc<LinkPrograms>) -> Result<Self, Error> {
        let control = Arc::new(SharedControl::open(pins, options.direct_path)?);
        let links = LinkManager::open(pins, options, Arc::clone(&control), programs)?;
        let sweeper = Sweeper::open(pins, options.nat_timeouts, Arc::clone(&control))?;
        threads::spawn("cache-links", move || links.run())?;
        threads::spawn("cache-sweeper", move || sweeper.run())?;
        Ok(Self { control, counts: pins.open_as("cache_counts")? })
    }

    /// Returns a function that invalidates every entry, for another thread to call.
    pub fn invalidator(&self) -> impl Fn() -> Result<(), Error> + Send + use<> {
        let control = Arc::clone(&self.control);
        move || control.lock().invalidate_entries()
    }

    /// `is_eni` returns whether the link with that name belongs to an ENI.
    pub fn add_stats(&self, stats: &mut DatapathStats, is_eni: impl Fn(&str) -> bool) -> Result<(), Error> {
        let cpus = self.counts.get(&0, 0).context("read the map cache_counts")?;
        let total = |count: CacheCount| -> u64 { cpus.iter().map(|counts| counts.get(count)).sum() };
        let reasons = CacheCount::ALL.iter().filter(|count| count.is_reason_not_to_cache());
        let not_cached = reasons.map(|count| (count.label().to_owned(), total(*count)));
        let report = self.control.lock().report();
        stats.flow_cache = status::FlowCache {
            enabled: report.is_on,
            entries: report.usage.entries,
            capacity: report.usage.capacity,
            connections: report.usage.connections,
            connection_capacity: report.usage.connection_capacity,
            hits: total(CacheCount::Hit),
            misses: total(CacheCount::Miss),
            learned: total(CacheCount::Learned),
            not_cached: not_cached.collect(),
        };
        stats.direct_path.opened = total(CacheCount::DirectOpened);
        stats.direct_path.packets = total(CacheCount::Direct);
        stats.notices.extend(notices::cache_notices(&report, is_eni));
        stats.link_caching =
            report.links.into_iter().map(|(link, caching)| (link, caching.label())).collect();
        Ok(())
    }
}
