//! The agent's part in translation: seeding the tables, sweeping them, and forgetting an address.
//! All of it blocks, for as long as the tables are large.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::IpAddr;

use eniac_common::{Address, Flow, Mapping, NatLoad, Outside, Protocol, State, Timeouts};
use foldhash::HashMap;

use crate::conntrack::{Conntrack, Entry};
use crate::error::{Doing, Error};
use crate::pins::Pins;
use crate::raw_map::RawMap;
use crate::{Wanted, clock};

/// The programs' clock is coarse. Sweeping a little late keeps clear of a packet that just made it.
const SWEEP_MARGIN_SECONDS: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NatUsage {
    pub pod_flows: u32,
    pub pod_capacity: u32,
    pub host_flows: u32,
    pub host_capacity: u32,
}

pub struct NatTables {
    pods: RawMap<Flow, Mapping>,
    host: RawMap<Flow, Mapping>,
    index: RawMap<Flow, Outside>,
    inbound: RawMap<Flow, u32>,
    shares: RawMap<Address, i64>,
    load: RawMap<u32, NatLoad>,
}

impl NatTables {
    pub(crate) fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self {
            pods: RawMap::open(pins, "nat")?,
            host: RawMap::open(pins, "host_nat")?,
            index: RawMap::open(pins, "nat_index")?,
            inbound: RawMap::open(pins, "inbound")?,
            shares: RawMap::open(pins, "nat_shares")?,
            load: RawMap::open(pins, "nat_load")?,
        })
    }

    /// The tables' sizes, with no flows counted.
    pub fn empty_usage(&self) -> NatUsage {
        NatUsage {
            pod_capacity: self.pods.capacity(),
            host_capacity: self.host.capacity(),
            ..NatUsage::default()
        }
    }

    /// Records the flows that are older than the programs. A UDP packet does not say who began, but conntrack does.
    pub(crate) fn seed(&self, wanted: &Wanted<'_>) -> Result<(), Error> {
        let pods: HashSet<_> = wanted.pods.iter().map(|pod| IpAddr::V4(pod.address)).collect();
        let now = monotonic_seconds()?;
        // Whether pods' flows to it may be translated.
        let is_outside = |address| match address {
            IpAddr::V4(it) => {
                wanted.ipv4_egress || !wanted.direct.iter().any(|(range, _)| range.contains(&it))
            }
            IpAddr::V6(_) => wanted.ipv6_egress.is_some(),
        };
        let is_nodes =
            |address| address == wanted.node_address || Some(address) == wanted.ipv6_egress.map(IpAddr::V6);
        let seed = |entry: &Entry| {
            // What comes in from the wire is the original direction of an inbound flow, and the reply of an outbound.
            for (arriving, is_inbound) in [(entry.original, true), (entry.reply, false)] {
                let Some(flow) = arriving.as_arriving_flow().filter(|_| is_outside(arriving.source)) else {
                    continue;
                };
                if self.index.get(&flow).is_ok_and(|known| known.is_some()) {
                    continue;
                }
                if is_nodes(arriving.destination) {
                    let state = if entry.is_lasting() { State::Established } else { State::Opening };
                    let mapping = Mapping {
                        inside: flow.local,
                        inside_port: flow.local_port,
                        state,
                        last_seen: now,
                        acked: 0,
                    };
                    // A full table is no failure: the programs let the node's flows through unrecorded.
                    let _ = self
                        .host
                        .insert_new(&flow, &mapping)
                        .and_then(|()| self.index.insert_new(&flow, &Outside::of(&flow)));
                } else if is_inbound && flow.protocol == Protocol::Udp && pods.contains(&arriving.destination)
                {
                    let _ = self.inbound.insert_new(&flow, &now);
                }
            }
        };
        Conntrack::for_each(seed).doing("read conntrack")
    }

    /// Removes the mappings that have expired, and counts the others.
    pub fn sweep(&self, timeouts: Timeouts) -> Result<NatUsage, Error> {
        let cutoff = monotonic_seconds()?.saturating_sub(SWEEP_MARGIN_SECONDS);
        let has_expired = |flow: &Flow, mapping: &Mapping| !mapping.is_alive(flow.protocol, timeouts, cutoff);
        let (pod_flows, host_flows) = self.remove_where(has_expired).doing("sweep the NAT tables")?;
        Ok(NatUsage { pod_flows, host_flows, ..self.empty_usage() })
    }

    /// Ends every flow of some addresses, here and in conntrack, so that their next holders inherit none.
    pub fn forget(&self, is_gone: impl Fn(IpAddr) -> bool) -> Result<(), Error> {
        self.remove_where(|_, mapping| is_gone(mapping.inside.into()))
            .doing("remove an address's mappings")?;
        self.inbound
            .remove_where(|flow, _| is_gone(flow.local.into()))
            .doing("remove an address's inbound flows")?;
        Conntrack::remove_where(|entry| entry.addresses().into_iter().any(&is_gone))
            .doing("remove an address's conntrack entries")
    }

    /// Returns how many mappings of pods and of the host are left.
    fn remove_where(&self, is_dead: impl Fn(&Flow, &Mapping) -> bool) -> io::Result<(u32, u32)> {
        // Fingerprints, since a set of whole flows would be the agent's largest need of memory.
        let (hasher, mut live) = (RandomState::new(), Vec::new());
        let mut sweep = |table: &RawMap<Flow, Mapping>| {
            let (mut dead, mut held) = (Vec::new(), HashMap::<Address, i64>::default());
            table.for_each(|flow, mapping| {
                if is_dead(flow, mapping) {
                    dead.push(*flow);
                } else {
                    *held.entry(mapping.inside).or_default() += 1;
                    live.push(hasher.hash_one((mapping.inside_flow(flow), Outside::of(flow))));
                }
            })?;
            dead.iter().try_for_each(|flow| table.remove_if(flow, |mapping| is_dead(flow, mapping)))?;
            io::Result::Ok(held)
        };
        let of_pods = sweep(&self.pods)?;
        self.correct_shares(&of_pods)?;
        let of_host = sweep(&self.host)?;
        live.sort_unstable();

        let mut suspects = Vec::new();
        self.index.for_each(|inside, outside| {
            suspects
                .extend(live.binary_search(&hasher.hash_one((inside, outside))).is_err().then_some(*inside));
        })?;
        for inside in &suspects {
            // A flow may have opened since the tables were read. One that cannot be looked up is left alone.
            let points_nowhere = |outside: &Outside| {
                let outside = &outside.flow(inside);
                let lacks_it = |table: &RawMap<Flow, Mapping>| {
                    table
                        .get(outside)
                        .is_ok_and(|found| found.is_none_or(|it| it.inside_flow(outside) != *inside))
                };
                lacks_it(&self.pods) && lacks_it(&self.host)
            };
            self.index.remove_if(inside, points_nowhere)?;
        }
        Ok([of_pods, of_host].map(|held| held.values().sum::<i64>() as u32).into())
    }

    /// The flows that opened during the walk may be missed, until the next.
    fn correct_shares(&self, held: &HashMap<Address, i64>) -> io::Result<()> {
        self.shares.remove_where(|pod, _| !held.contains_key(pod))?;
        held.iter().try_for_each(|(pod, count)| self.shares.insert(pod, count))?;
        self.load.replace(&0, &NatLoad { used: held.values().sum(), capacity: self.pods.capacity().into() })
    }
}

fn monotonic_seconds() -> Result<u32, Error> {
    Ok(clock::monotonic()?.as_secs() as u32)
}
