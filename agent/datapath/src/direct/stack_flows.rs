//! The agent's part in the map `stack_flows`, which lists the UDP flows that must not move to the direct path.

use std::io;

use eniac_common::{Address, Flow, Pod, StackFlow};
use eniac_linux::conntrack::{Conntrack, Entry};
use eniac_linux::{Context, Error, sysctl};

use crate::clock;
use crate::pins::Pins;
use crate::tuples::arriving_flow;
use crate::typed_map::TypedMap;

/// Returns by how many seconds the node's conntrack timeouts for UDP exceed those that [`StackFlow`] assumes.
pub fn timeout_excess() -> u16 {
    // Without these sysctls the kernel has no conntrack, and so no entries that could outlast eniac's.
    sysctl::conntrack_udp_timeouts().map_or(0, |(short, stream)| StackFlow::timeout_excess(short, stream))
}

pub(crate) struct StackFlows {
    flows: TypedMap<Flow, StackFlow>,
    pods: TypedMap<Address, Pod>,
    incomplete_until: TypedMap<u32, u32>,
}

impl StackFlows {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self {
            flows: TypedMap::open(pins, "stack_flows")?,
            pods: TypedMap::open(pins, "pods")?,
            incomplete_until: TypedMap::open(pins, "stack_flows_incomplete_until")?,
        })
    }

    /// Adds the pods' flows that conntrack has.
    pub fn adopt_from_conntrack(&self) -> Result<(), Error> {
        let now = clock::now()?.seconds;
        let adopted = Conntrack::connect()
            .and_then(|conntrack| conntrack.try_for_each_udp(|entry| self.adopt(entry, now)));
        adopted.context("read conntrack's UDP flows")
    }

    /// Each of the two tuples is the flow as one of its ends sends it.
    fn adopt(&self, entry: &Entry, now: u32) -> io::Result<()> {
        for sent in
            [&entry.original, &entry.reply].into_iter().filter_map(arriving_flow).map(|flow| flow.reversed())
        {
            if self.pods.get(&sent.local)?.is_some() {
                let first_seen = if entry.seconds_left >= StackFlow::SHORT_TIMEOUT { 0 } else { now };
                self.insert(&sent, StackFlow { first_seen, last_seen: now })?;
            }
        }
        Ok(())
    }

    /// Adds a flow that may have lasted for any time.
    pub fn add(&self, flow: &Flow, now: u32) -> io::Result<()> {
        self.insert(flow, StackFlow { first_seen: 0, last_seen: now })
    }

    fn insert(&self, flow: &Flow, entry: StackFlow) -> io::Result<()> {
        match self.flows.insert(flow, &entry) {
            // This is E2BIG, which means that the map is full.
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                let timeout = StackFlow::max_timeout(timeout_excess());
                self.incomplete_until.replace(&0, &(entry.last_seen + timeout))
            }
            inserted => inserted,
        }
    }

    pub fn sweep(&self, timeout_excess: u16) -> Result<(), Error> {
        let now = clock::now()?.seconds;
        let swept = self.flows.try_for_each(|flow, entry| {
            if entry.is_alive(now, timeout_excess) {
                Ok(())
            } else {
                self.flows.remove_if(flow, |entry| !entry.is_alive(now, timeout_excess))
            }
        });
        swept.context("sweep the map stack_flows")
    }
}
