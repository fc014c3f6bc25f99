//! The agent's part in the flow cache. It runs beside the event loop, so that no disk or EC2 call delays it.
//!
//! [`gate`] holds what the programs obey. [`guard`] closes it to a link that has changed, [`keeper`] opens it to
//! those that are fit, and [`connections`] does for conntrack what it can no longer do for itself.

mod connections;
mod foreign;
mod gate;
mod guard;
mod keeper;
pub(crate) mod tables;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use aya::maps::{MapData, PerCpuArray};
use eniac_common::{CacheCount, LinkKind};

pub(crate) use self::connections::CachedConnections;
use self::connections::Upkeep;
use self::gate::Shared;
use self::keeper::Keeper;
use crate::Options;
use crate::error::{Doing, Error};
use crate::maps::typed;
use crate::pins::Pins;
use crate::threads::spawn;

/// A link that cached flows could use.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Candidate {
    /// Tells a pod's veth from that of its next sandbox, which has the same name. First, since it compares quickly.
    pub address: Ipv4Addr,
    pub name: String,
    pub kind: LinkKind,
    pub opts_out: bool,
    /// Such a pod has the programs from its start, whether or not it is cached.
    pub is_fenced: bool,
}

/// Whether a link's flows are cached, or why not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkCaching {
    On,
    /// The cache as a whole is.
    Off,
    /// It has just appeared or changed, or is down.
    Waiting,
    OptedOut,
    ForeignQdisc,
    ForeignFilter,
    Failed(String),
}

impl LinkCaching {
    pub fn label(&self) -> &'static str {
        match self {
            Self::On => "on",
            Self::Off => "off",
            Self::Waiting => "waiting",
            Self::OptedOut => "opted-out",
            Self::ForeignQdisc => "foreign-qdisc",
            Self::ForeignFilter => "foreign-filter",
            Self::Failed(_) => "failed",
        }
    }
}

/// Why nothing is cached, although the cache is wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CacheObstacle {
    /// The agent cannot reach conntrack, or cannot read the netfilter rules.
    Unreachable(String),
    /// A netfilter rule judges each packet, and a cached flow would hide most of them from it.
    PerPacketRule { extension: String, place: String },
}

#[derive(Clone, Debug, Default)]
pub struct CacheReport {
    pub is_on: bool,
    /// Why it is not, although it is wanted.
    pub obstacle: Option<CacheObstacle>,
    pub failures: Vec<String>,
    /// By the link's name.
    pub links: BTreeMap<String, LinkCaching>,
    pub usage: CacheUsage,
    pub hits: u64,
    pub misses: u64,
    pub learned: u64,
    pub not_cached: BTreeMap<&'static str, u64>,
}

/// As of the last sweep.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheUsage {
    /// Those whose lease was running.
    pub entries: u32,
    pub capacity: u32,
    pub connections: u32,
    pub connection_capacity: u32,
}

pub(crate) struct FlowCache {
    shared: Arc<Shared>,
    counts: PerCpuArray<MapData, u64>,
}

impl FlowCache {
    /// Nothing is cached from now until the links have been looked at.
    pub fn start(pins: &Pins, options: Options) -> Result<Self, Error> {
        let shared = Arc::new(Shared::open(pins)?);
        let notifications = guard::subscribe().doing("watch links and filters")?;
        let keeper = Keeper::open(pins, options.attach, Arc::clone(&shared))?;
        let upkeep = Upkeep::open(pins, options.nat_timeouts, Arc::clone(&shared))?;
        let guarded = Arc::clone(&shared);
        spawn("cache-guard", move || guard::run(&notifications, &guarded))?;
        spawn("cache-keeper", move || keeper.run())?;
        spawn("cache-sweeper", move || upkeep.run())?;
        Ok(Self { shared, counts: typed(pins, "cache_counts")? })
    }

    /// What is no longer wanted has stopped being used by the time this returns.
    pub fn want(&self, is_enabled: bool, candidates: Vec<Candidate>) -> Result<(), Error> {
        self.shared.want(is_enabled, candidates)
    }

    /// Stops caching on a link until it has been looked at again.
    pub fn distrust(&self, index: u32) -> Result<(), Error> {
        self.shared.distrust(Some(index))
    }

    /// Returns a function that voids every entry, for another thread to call.
    pub fn invalidator(&self) -> impl Fn() -> Result<(), Error> + Send + use<> {
        let shared = Arc::clone(&self.shared);
        move || shared.lock().void_entries()
    }

    /// The veths that someone had stripped of the programs, and that have got them back since the last call.
    pub fn take_restored(&self) -> Vec<String> {
        std::mem::take(&mut self.shared.lock().restored)
    }

    pub fn report(&self) -> Result<CacheReport, Error> {
        let total = |count: CacheCount| -> Result<u64, Error> {
            Ok(self.counts.get(&(count as u32), 0).doing("read a counter")?.iter().sum())
        };
        let reasons = CacheCount::ALL.iter().filter(|count| count.is_reason_not_to_cache());
        let mut report = self.shared.lock().report();
        report.not_cached =
            reasons.map(|count| Ok((count.label(), total(*count)?))).collect::<Result<_, _>>()?;
        (report.hits, report.misses) = (total(CacheCount::Hit)?, total(CacheCount::Miss)?);
        report.learned = total(CacheCount::Learned)?;
        Ok(report)
    }
}
