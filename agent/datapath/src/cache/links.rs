//! Deciding which links the cache may use, and when a pod's veth gets the *optional* programs: `from_pod` and `to_pod`,
//! where only the flow cache needs them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use eniac_common::{CacheMode, LinkKind};
use eniac_linux::conntrack::Conntrack;
use eniac_linux::netfilter::per_packet::{PerPacketRule, Scanner};
use eniac_linux::{Context, Error};
use eniac_model::datapath::AttachMode;
use nix::net::if_::if_nametoindex;

use super::control::{Changes, DesiredLinks, SharedControl, Worker};
use super::foreign::{self, QdiscSnapshot};
use super::state::{CacheObstacle, Candidate, LinkCaching};
use super::tables::{CachedFlow, FlowTables};
use crate::direct::StackFlows;
use crate::load::Options;
use crate::pins::Pins;
use crate::programs::{LinkPrograms, LinkRef, Optional, best_attach_mode};

/// How often tcx programs and netfilter rules are checked for changes.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How soon a link in the state `LinkCaching::Waiting` is inspected again.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// How often a link is inspected if no notification has come for it.
const RESYNC_INTERVAL: Duration = Duration::from_secs(10);
/// Attaching by tcx holds the kernel's lock on links (`tcx_link_attach()` in kernel/bpf/tcx.c), so attaching is delayed
/// until no pod has been added for this long, but at most for `MAX_ADD_WAIT`.
const DEBOUNCE: Duration = Duration::from_millis(500);
const MAX_ADD_WAIT: Duration = Duration::from_secs(10);
/// How long a new veth is left to the rest of the CNI chain. A clsact qdisc would keep a chained plugin from adding an
/// ingress qdisc.
const CNI_CHAIN_DELAY: Duration = Duration::from_secs(3);
/// How long to wait after eniac's qdisc was removed. The program that removed it may be about to add its own.
const REATTACH_DELAY: Duration = Duration::from_secs(1);
/// After this time, a pass leaves the remaining attachments to the next pass, so that new changes are handled promptly.
const MAX_ATTACH_TIME_PER_PASS: Duration = Duration::from_millis(200);

struct Link {
    index: Option<u32>,
    /// When the link was first seen without eniac's programs.
    without_programs_since: Instant,
    changed: Instant,
    inspected: Option<Instant>,
    caching: LinkCaching,
    /// Whether the map `stack_flows` has been filled from conntrack since the link's state became `On`.
    has_known_flows: bool,
}

/// The thread that inspects each link, and *admits* it (allows cached flows to use it) if nothing prevents that.
pub struct LinkManager {
    shared: Arc<SharedControl>,
    programs: Arc<LinkPrograms>,
    mode: AttachMode,
    has_tcx: bool,
    flows: FlowTables,
    rules: Scanner,
    /// This is `None` if the direct path is off.
    stack_flows: Option<StackFlows>,
    /// Whether netfilter has been checked since the cache was turned on.
    is_checked: bool,
    /// What the last check of netfilter found that keeps the cache off.
    obstacle: Option<CacheObstacle>,
    links: BTreeMap<Candidate, Link>,
    last_link_added: Instant,
    /// The links that cache entries may refer to, as of the last call of [`Self::purge`].
    in_use: Option<BTreeSet<u32>>,
}

/// The state of one pass over the links.
struct Pass {
    began: Instant,
    is_on: bool,
    qdiscs: Option<QdiscSnapshot>,
    /// Whether this pass polls tcx and netfilter. That happens once per `POLL_INTERVAL`, however often links change.
    polls_tcx: bool,
}

impl LinkManager {
    pub fn open(
        pins: &Pins,
        options: Options,
        shared: Arc<SharedControl>,
        programs: Arc<LinkPrograms>,
    ) -> Result<Self, Error> {
        Ok(Self {
            shared,
            programs,
            mode: options.attach,
            has_tcx: best_attach_mode() == AttachMode::Tcx,
            flows: FlowTables::open(pins)?,
            rules: Scanner::default(),
            stack_flows: options.direct_path.then(|| StackFlows::open(pins)).transpose()?,
            is_checked: false,
            obstacle: None,
            links: BTreeMap::new(),
            last_link_added: Instant::now(),
            in_use: None,
        })
    }

    pub fn run(mut self) {
        let mut last_poll = Instant::now();
        loop {
            let is_waiting = self.links.values().any(|link| link.caching == LinkCaching::Waiting);
            let timeout =
                if is_waiting { RETRY_DELAY } else { POLL_INTERVAL.saturating_sub(last_poll.elapsed()) };
            let (desired, changes) = self.shared.await_changes(timeout);
            let polls_tcx = last_poll.elapsed() >= POLL_INTERVAL;
            if polls_tcx {
                last_poll = Instant::now();
            }
            let outcome = desired.map_or(Ok(()), |desired| self.run_pass(&desired, &changes, polls_tcx));
            self.shared.lock().record(Worker::LinkManager, outcome);
        }
    }

    fn run_pass(&mut self, desired: &DesiredLinks, changes: &Changes, polls_tcx: bool) -> Result<(), Error> {
        let mut links = std::mem::take(&mut self.links);
        links.retain(|candidate, _| desired.candidates.contains(candidate));
        for candidate in &desired.candidates {
            let link = links.entry(candidate.clone()).or_insert_with(|| {
                self.last_link_added = Instant::now();
                Link::new()
            });
            if link.index.is_some_and(|index| changes.affects(index)) {
                link.inspected = None;
                link.changed = Instant::now();
            }
        }
        let is_on = self.check_netfilter(desired, polls_tcx);
        let mut pass =
            Pass { began: Instant::now(), is_on: matches!(is_on, Ok(true)), qdiscs: None, polls_tcx };
        for (candidate, link) in &mut links {
            let caching = self.reconcile_link(candidate, link, &mut pass);
            link.set_caching(caching);
        }
        self.admit_links(&mut links);
        self.links = links;
        let indexes: BTreeSet<_> = self.links.values().filter_map(|link| link.index).collect();
        self.programs.retain_optional(|index| indexes.contains(&index));

        let link_caching = self
            .links
            .iter()
            .map(|(candidate, link)| (candidate.name.clone(), link.caching.clone()))
            .collect();
        let mut control = self.shared.lock();
        control
            .withdraw(|_, link| self.links.get(link).is_none_or(|link| link.caching != LinkCaching::On))?;
        control.link_caching = link_caching;
        drop(control);
        self.purge()?;
        is_on?;
        Ok(())
    }

    /// Turns the cache on or off, according to its setting and to netfilter's rules. Returns whether the cache is on.
    fn check_netfilter(&mut self, desired: &DesiredLinks, is_due: bool) -> Result<bool, Error> {
        if !desired.is_enabled {
            self.is_checked = false;
            self.obstacle = None;
        } else if is_due || !self.is_checked {
            self.is_checked = true;
            self.obstacle = self.find_obstacle();
        }
        let mut control = self.shared.lock();
        // The cache may have been turned on since `desired` was read. It then waits for the check of the next pass.
        if self.is_checked || !control.is_enabled() {
            control.set_obstacle(self.obstacle.clone())?;
        }
        Ok(control.mode() == CacheMode::On)
    }

    fn find_obstacle(&mut self) -> Option<CacheObstacle> {
        match Conntrack::probe().context("reach conntrack by netlink").and_then(|()| self.rules.find()) {
            Ok(None) => None,
            Ok(Some(PerPacketRule { extension, place })) => {
                Some(CacheObstacle::PerPacketRule { extension, place })
            }
            Err(error) => Some(CacheObstacle::Unreachable(error.to_string())),
        }
    }

    /// Admits the links whose state is `On`. That also opens the direct path on them, so the programs must first know
    /// the UDP flows that began before they were attached.
    fn admit_links(&self, links: &mut BTreeMap<Candidate, Link>) {
        let is_new = |link: &Link| link.caching == LinkCaching::On && !link.has_known_flows;
        let adopted = match &self.stack_flows {
            Some(stack_flows) if links.values().any(is_new) => stack_flows.adopt_from_conntrack(),
            _ => Ok(()),
        };
        for (candidate, link) in links {
            let (LinkCaching::On, Some(index)) = (&link.caching, link.index) else { continue };
            if let (Err(error), false) = (&adopted, link.has_known_flows) {
                link.caching = LinkCaching::Failed(error.to_string());
                continue;
            }
            let admitted = self.shared.lock().admit(index, candidate);
            link.has_known_flows = true;
            link.set_caching(
                admitted.map(|is_admitted| if is_admitted { LinkCaching::On } else { LinkCaching::Waiting }),
            );
        }
    }

    /// Returns the link's new state.
    fn reconcile_link(
        &mut self,
        candidate: &Candidate,
        link: &mut Link,
        pass: &mut Pass,
    ) -> Result<LinkCaching, Error> {
        let is_due = link.inspected.is_none_or(|at| at.elapsed() >= RESYNC_INTERVAL);
        let caching = match &link.caching {
            LinkCaching::Off if pass.is_on => self.inspect(candidate, link, pass)?,
            LinkCaching::Waiting => self.inspect(candidate, link, pass)?,
            _ if is_due => self.inspect(candidate, link, pass)?,
            LinkCaching::On if pass.polls_tcx && self.has_foreign_tcx(candidate, link)? => {
                LinkCaching::ForeignFilter
            }
            caching => caching.clone(),
        };
        Ok(if pass.is_on { caching } else { LinkCaching::Off })
    }

    fn inspect(
        &mut self,
        candidate: &Candidate,
        link: &mut Link,
        pass: &mut Pass,
    ) -> Result<LinkCaching, Error> {
        let Candidate { name, kind, .. } = candidate;
        let index = if_nametoindex(name.as_str()).ok();
        if link.index.is_some() && link.index != index {
            *link = Link::new();
        }
        link.index = index;
        let Some(index) = index else { return Ok(LinkCaching::Waiting) };
        let veth = LinkRef { index, name };
        // The programs that an earlier agent left are replaced even where nothing is to be cached.
        let is_optional = *kind == LinkKind::Pod && !candidate.has_required_programs;
        let programs = if is_optional { Some(self.programs.adopt_optional(veth)?) } else { None };
        let needs_programs = matches!(programs, Some(Optional::Absent | Optional::Removed));
        let was_removed = programs == Some(Optional::Removed);
        link.inspected = Some(Instant::now());
        if !pass.is_on || candidate.opts_out {
            return Ok(if pass.is_on { LinkCaching::OptedOut } else { LinkCaching::Off });
        }
        if needs_programs && !self.is_time_to_attach(link, pass, was_removed) {
            return Ok(LinkCaching::Waiting);
        }

        let qdiscs = match &mut pass.qdiscs {
            Some(qdiscs) => qdiscs,
            none => none.insert(QdiscSnapshot::take().context("list qdiscs")?),
        };
        let findings = qdiscs.inspect(index, *kind).context(format!("list the filters of {name}"))?;
        if programs == Some(Optional::Attached)
            && !findings.has_our_filters
            && !self.programs.has_tcx_link(index, *kind)
        {
            self.programs.mark_optional_removed(index);
            link.without_programs_since = Instant::now();
            link.changed = Instant::now();
            return Ok(LinkCaching::Waiting);
        }
        if let Some(obstacle) = findings.obstacle {
            return Ok(obstacle);
        }
        // Another program has added a clsact qdisc, and is probably about to add its filter. Wait for that filter.
        if is_optional && findings.has_empty_clsact && link.changed.elapsed() < attach_delay(was_removed) {
            return Ok(LinkCaching::Waiting);
        }
        if needs_programs {
            self.programs.attach_optional(veth)?;
        }
        Ok(if self.has_foreign_tcx(candidate, link)? { LinkCaching::ForeignFilter } else { LinkCaching::On })
    }

    fn is_time_to_attach(&self, link: &Link, pass: &Pass, was_removed: bool) -> bool {
        let age = link.without_programs_since.elapsed();
        pass.began.elapsed() < MAX_ATTACH_TIME_PER_PASS
            && (self.last_link_added.elapsed() >= DEBOUNCE || age >= MAX_ADD_WAIT || was_removed)
            && (self.mode == AttachMode::Tcx || age >= attach_delay(was_removed))
    }

    fn has_foreign_tcx(&self, candidate: &Candidate, link: &Link) -> Result<bool, Error> {
        if !self.has_tcx {
            return Ok(false);
        }
        let Some(index) = link.index else { return Ok(false) };
        let present = foreign::tcx_programs(index, candidate.kind);
        let present = present.context(format!("list the programs of {}", candidate.name))?;
        Ok(present > u32::from(self.programs.has_tcx_link(index, candidate.kind)))
    }

    /// Removes the cache entries and pins of links that are gone or can no longer be cached. Those entries are already
    /// invalid.
    fn purge(&mut self) -> Result<(), Error> {
        let kept =
            self.links.values().filter(|link| matches!(link.caching, LinkCaching::On | LinkCaching::Waiting));
        let in_use: BTreeSet<_> = kept.filter_map(|link| link.index).collect();
        if self.in_use.as_ref().is_none_or(|before| !before.is_subset(&in_use)) {
            let is_invalid = |flow: &CachedFlow| {
                !in_use.contains(&flow.comes.ifindex) || !in_use.contains(&flow.goes.ifindex)
            };
            self.flows.remove_where(is_invalid).context("remove cached flows")?;
            self.programs.prune_veths(|index| in_use.contains(&index))?;
        }
        self.in_use = Some(in_use);
        Ok(())
    }
}

/// How long a veth is left without a clsact qdisc, so that another program can add its own qdisc or filter.
fn attach_delay(was_removed: bool) -> Duration {
    if was_removed { REATTACH_DELAY } else { CNI_CHAIN_DELAY }
}

impl Link {
    fn new() -> Self {
        Self {
            index: None,
            without_programs_since: Instant::now(),
            changed: Instant::now(),
            inspected: None,
            caching: LinkCaching::Waiting,
            has_known_flows: false,
        }
    }

    fn set_caching(&mut self, caching: Result<LinkCaching, Error>) {
        self.caching = caching.unwrap_or_else(|error| {
            self.inspected = Some(Instant::now());
            LinkCaching::Failed(error.to_string())
        });
        self.has_known_flows &= self.caching == LinkCaching::On;
    }
}
