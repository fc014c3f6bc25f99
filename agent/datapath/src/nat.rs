//! The agent's part in SNAT: seeding the NAT tables, sweeping them, and flushing an address.
//!
//! These calls block for a time that grows with the tables. The programs evict records by themselves, so they do not
//! depend on the sweep.
//!
//! To *seed* the tables is to add records for the flows that conntrack already has. `nat_index` leads from a translated
//! flow's original form to its record. `nat_load` counts each table's records, and `nat_shares` counts each pod's.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::IpAddr;

use eniac_common::{
    Address, Connection, Edit, End, EvictionRank, Flow, NatLoad, Outside, Owner, Purpose, State, Timeouts,
};
use eniac_linux::conntrack::{Conntrack, Entry};
use eniac_linux::{Context, Error};
use eniac_model::datapath::{DesiredState, NatUsage, TableUsage};
use foldhash::HashMap;

use crate::clock;
use crate::pins::Pins;
use crate::record_count::RecordCount;
use crate::records::Records;
use crate::tuples::arriving_flow;
use crate::typed_map::TypedMap;

pub struct NatTables {
    records: Records,
    shares: TypedMap<Address, i64>,
    load: TypedMap<u32, NatLoad>,
}

/// Hashes of the entries that `nat_index` should have. A set of whole flows would take five times the memory.
#[derive(Default)]
struct IndexEntries {
    hasher: RandomState,
    fingerprints: Vec<u64>,
}

impl NatTables {
    pub(crate) fn open(pins: &Pins) -> Result<Self, Error> {
        let shares = TypedMap::open(pins, "nat_shares")?;
        let load = TypedMap::open(pins, "nat_load")?;
        let tables = Self { records: Records::open(pins)?, shares, load };
        for owner in Owner::ALL {
            let used = tables.read_load(owner).context("read the map nat_load")?;
            tables.write_load(owner, used).context("write the map nat_load")?;
        }
        Ok(tables)
    }

    /// The tables' sizes, with no flows counted.
    pub fn empty_usage(&self) -> NatUsage {
        let [pods, host] = Owner::ALL.map(|owner| self.empty_table_usage(owner));
        NatUsage { pods, host }
    }

    fn empty_table_usage(&self, owner: Owner) -> TableUsage {
        TableUsage { capacity: self.records.table(owner).capacity(), ..TableUsage::default() }
    }

    /// Adds records for the flows that began before the programs were attached. A packet does not show which end opened
    /// its flow, but conntrack does.
    pub(crate) fn seed(&self, desired: &DesiredState<'_>) -> Result<(), Error> {
        let pods: HashSet<_> = desired.pods.iter().map(|pod| IpAddr::V4(pod.address)).collect();
        let now = clock::now()?;
        // Whether pods' flows to this address may be translated.
        let is_outside = |address| match address {
            IpAddr::V4(ipv4) => {
                desired.ipv4_egress || !desired.direct.iter().any(|(range, _)| range.contains(&ipv4))
            }
            IpAddr::V6(_) => desired.ipv6_egress.is_some(),
        };
        let is_node_address =
            |address| address == desired.node_address || Some(address) == desired.ipv6_egress.map(IpAddr::V6);
        let seed = |entry: &Entry| {
            // Packets from the network match the original tuple of an inbound flow, and the reply tuple of an outbound
            // flow.
            for (arriving, opener) in [(entry.original, End::Remote), (entry.reply, End::Local)] {
                let Some(flow) = arriving_flow(&arriving).filter(|_| is_outside(arriving.source)) else {
                    continue;
                };
                let owner = match arriving.destination {
                    local if is_node_address(local) => Owner::Host,
                    local if opener == End::Remote && pods.contains(&local) => Owner::Pod,
                    _ => continue,
                };
                let mut record = Connection::new(&flow, opener, Purpose::Nat, now);
                if entry.is_lasting() {
                    record.state = State::Established;
                    record.unassured = false;
                }
                self.records.add_existing(owner, &flow, &record)?;
            }
            Ok(())
        };
        Conntrack::try_for_each(seed).context("record the flows that conntrack has")
    }

    /// Removes the records that have expired, and counts the others.
    pub fn sweep(&self, timeouts: Timeouts) -> Result<NatUsage, Error> {
        let now = clock::now()?.seconds;
        let mut index = IndexEntries::default();
        let mut sweep = || {
            let pods = self.sweep_table(Owner::Pod, timeouts, now, &mut index)?;
            let host = self.sweep_table(Owner::Host, timeouts, now, &mut index)?;
            self.sweep_index(&mut index).map(|()| NatUsage { pods, host })
        };
        sweep().context("sweep the NAT tables")
    }

    fn sweep_table(
        &self,
        owner: Owner,
        timeouts: Timeouts,
        now: u32,
        index: &mut IndexEntries,
    ) -> io::Result<TableUsage> {
        let mut usage = self.empty_table_usage(owner);
        let mut total = RecordCount { before: self.read_load(owner)?, ..RecordCount::default() };
        let mut by_pod = HashMap::<Address, RecordCount>::default();
        if owner == Owner::Pod {
            self.shares
                .for_each(|pod, count_in_map| by_pod.entry(*pod).or_default().before = *count_in_map)?;
        }
        self.records.table(owner).try_for_each(|flow, record| {
            let rank = record.eviction_rank(flow.protocol, timeouts, now);
            let pod_count = by_pod.entry(record.inside).or_default();
            if rank == EvictionRank::Expired {
                total.expired += 1;
                pod_count.expired += 1;
                return self.records.edit(owner, flow, Edit::RemoveIfExpired).map(drop);
            }
            total.live += 1;
            pod_count.live += 1;
            let inside = record.inside_flow(flow);
            if record.direct.client().is_some() {
                let entry = (record.direct.dialled_flow(flow), Outside::of_dialled(flow));
                index.fingerprints.push(index.hasher.hash_one(entry));
            } else if inside != *flow {
                index.fingerprints.push(index.hasher.hash_one((inside, Outside::between(&inside, flow))));
            }
            usage.flows += u32::from(record.holds_node_port(owner, flow));
            usage.established += u32::from(rank == EvictionRank::Never);
            Ok(())
        })?;
        if owner == Owner::Pod {
            by_pod.iter().try_for_each(|(pod, count)| self.correct_share(pod, *count))?;
        }
        let used = self.read_load(owner)?;
        let corrected = total.corrected(used);
        if corrected != used {
            self.write_load(owner, corrected)?;
        }
        // The programs look for a record to evict by random probes. If over three quarters of the table is established,
        // the probes would miss the few records of finished connections, so remove those here.
        if usage.established > usage.capacity / 4 * 3 {
            self.remove_where(owner, Edit::RemoveIfFinished, |_, record| record.is_finished())?;
        }
        Ok(usage)
    }

    fn correct_share(&self, pod: &Address, count: RecordCount) -> io::Result<()> {
        let count_in_map = self.shares.get(pod)?.unwrap_or(0);
        match count.corrected(count_in_map) {
            0 => self.shares.remove_if(pod, |current| *current == count_in_map),
            corrected if corrected == count_in_map => Ok(()),
            corrected => self.shares.insert(pod, &corrected),
        }
    }

    fn read_load(&self, owner: Owner) -> io::Result<i64> {
        Ok(self.load.get(&(owner as u32))?.map_or(0, |load| load.used))
    }

    fn write_load(&self, owner: Owner, used: i64) -> io::Result<()> {
        self.load.replace(
            &(owner as u32),
            &NatLoad { used, capacity: self.records.table(owner).capacity().into() },
        )
    }

    /// Removes the entries of `nat_index` that point to no record. The programs remove an entry with its record, so
    /// such entries are rare.
    fn sweep_index(&self, IndexEntries { hasher, fingerprints }: &mut IndexEntries) -> io::Result<()> {
        fingerprints.sort_unstable();
        self.records.index.try_for_each(|inside, outside| {
            if fingerprints.binary_search(&hasher.hash_one((inside, outside))).is_ok() {
                return Ok(());
            }
            // A flow may have opened since the tables were read, so look its record up again. If the lookup fails, keep
            // the entry.
            self.records.index.remove_if(inside, |outside| {
                let key = &outside.flow(inside);
                let is_of_entry = |record: Connection| {
                    if outside.is_of_dialled() {
                        record.direct.is_dialled_as(key, inside)
                    } else {
                        record.is_seen_as(key, inside)
                    }
                };
                let lacks_record = |owner| {
                    self.records.table(owner).get(key).is_ok_and(|found| !found.is_some_and(is_of_entry))
                };
                key == inside || Owner::ALL.into_iter().all(lacks_record)
            })
        })
    }

    /// Removes the connection records and conntrack entries of released addresses, so that the next pod with such an
    /// address inherits no flow.
    pub fn flush(&self, is_released: impl Fn(IpAddr) -> bool) -> Result<(), Error> {
        // The record of a connection between two pods has one of them as its remote end.
        let is_of_released = |flow: &Flow, record: &Connection| {
            is_released(record.inside.into()) || is_released(flow.remote.into())
        };
        self.remove_where(Owner::Pod, Edit::Remove, is_of_released)
            .context("remove an address's connections")?;
        Conntrack::remove_where(|entry| entry.addresses().into_iter().any(&is_released))
            .context("remove an address's conntrack entries")
    }

    fn remove_where(
        &self,
        owner: Owner,
        edit: Edit,
        matches: impl Fn(&Flow, &Connection) -> bool,
    ) -> io::Result<()> {
        self.records.table(owner).try_for_each(|flow, record| {
            if matches(flow, record) {
                self.records.edit(owner, flow, edit)?;
            }
            Ok(())
        })
    }
}
