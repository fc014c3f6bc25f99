//! The agent's part in the map `stack_flows`, which lists the UDP flows that must not move to the direct path.

use std::io;

use eniac_common::{Address, Flow, Pod, StackFlow};
use eniac_linux::conntrack::{Conntrack, Entry};
use eniac_linux::{Context, Error};

use crate::clock;
use crate::pins::Pins;
use crate::tuples::arriving_flow;
use crate::typed_map::TypedMap;

/// Conntrack's timeout for a UDP flow that is not a stream.
const SHORT_TIMEOUT: u32 = 30;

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
        let adopt_all = || {
            let mut outcome = Ok(());
            Conntrack::connect()?.for_each_udp(|entry| {
                if outcome.is_ok() {
                    outcome = self.adopt(entry, now);
                }
            })?;
            outcome
        };
        adopt_all().context("read conntrack's UDP flows")
    }

    /// Each of the two tuples is the flow as one of its ends sends it.
    fn adopt(&self, entry: &Entry, now: u32) -> io::Result<()> {
        for sent in
            [&entry.original, &entry.reply].into_iter().filter_map(arriving_flow).map(|flow| flow.reversed())
        {
            if self.pods.get(&sent.local)?.is_some() {
                let first_seen = if entry.seconds_left > SHORT_TIMEOUT { 0 } else { now };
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
                self.incomplete_until.replace(&0, &(entry.last_seen + StackFlow::MAX_TIMEOUT))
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
