//! Reads the programs' counts of pods' traffic, and removes those of pods that have gone.

use std::collections::{BTreeMap, HashSet};

use eniac_common::{
    Address, CpuTraffic, DestinationClass, Pod, TrafficCounts, TrafficKey, Volume, characters,
};
use eniac_linux::bpf::byte_map::ByteMap;
use eniac_linux::hardware::{Traffic, link_traffic};
use eniac_linux::{Context, Error};
use eniac_model::CardIndex;
use eniac_model::traffic::{Counts, PodTraffic, TrafficGroup, VethCounters};
use nix::net::if_::if_indextoname;

use crate::from_bytes::from_bytes;
use crate::pins::Pins;
use crate::typed_map::TypedMap;

type CountsByVeth = BTreeMap<u32, BTreeMap<TrafficGroup, TrafficCounts>>;

pub struct TrafficMaps {
    cpus: ByteMap,
    counts: TypedMap<TrafficKey, TrafficCounts>,
    veths: TypedMap<u32, Address>,
    pods: TypedMap<Address, Pod>,
}

/// The traffic of one of a pod's interfaces.
pub struct VethTraffic {
    /// The name of the host veth.
    pub veth: String,
    pub traffic: PodTraffic,
}

impl TrafficMaps {
    /// Opens the maps of this release, whether or not the agent is running.
    pub fn find() -> Result<Self, Error> {
        Self::open(&Pins::of_this_release()?)
    }

    pub(crate) fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self {
            cpus: ByteMap::open(&pins.path("cpu_traffic")).context("open the map cpu_traffic")?,
            counts: TypedMap::open(pins, "pod_traffic")?,
            veths: TypedMap::open(pins, "veth_pods")?,
            pods: TypedMap::open(pins, "pods")?,
        })
    }

    /// Returns the traffic of all pods that have ever run on the node, by the label of its destination class.
    pub fn totals(&self) -> Result<BTreeMap<String, Counts>, Error> {
        let mut totals = [TrafficCounts::default(); DestinationClass::ALL.len()];
        self.for_each_cpu(|cpu| totals.iter_mut().zip(cpu.totals).for_each(|(sum, counts)| sum.add(counts)))?;
        Ok(DestinationClass::ALL.map(|class| (class.label().into(), totals[class as usize].into())).into())
    }

    /// Returns the traffic of each pod's veth, by the veth's ifindex.
    pub fn by_veth(&self) -> Result<BTreeMap<u32, VethTraffic>, Error> {
        let names = self.veth_names()?;
        let links = link_traffic();
        let counted = self.read_counts()?;
        let mut veths = BTreeMap::new();
        for (index, veth) in names {
            let Some(mut counters) = links.get(&veth).map(veth_counters) else { continue };
            let earlier = self.counts.get(&TrafficKey::of_earlier_traffic(index));
            if let Some(earlier) = earlier.context("read the map pod_traffic")? {
                counters.sent = counters.sent.since(earlier.sent);
                counters.received = counters.received.since(earlier.received_by_veth);
            }
            let traffic = PodTraffic::new(counters, counted.get(&index).unwrap_or(&BTreeMap::new()));
            veths.insert(index, VethTraffic { veth, traffic });
        }
        Ok(veths)
    }

    /// Stores what these veths, given by ifindex and name, have carried so far. Its destinations are unknown, and it
    /// would otherwise be taken for traffic within the node.
    pub(crate) fn exclude_earlier_traffic<'a>(
        &self,
        veths: impl Iterator<Item = (u32, &'a str)>,
    ) -> Result<(), Error> {
        let links = link_traffic();
        for (index, VethCounters { sent, received }) in
            veths.filter_map(|(index, name)| Some((index, veth_counters(links.get(name)?))))
        {
            let counts = TrafficCounts { sent, received_by_veth: received, ..TrafficCounts::default() };
            if counts != TrafficCounts::default() {
                self.counts
                    .insert(&TrafficKey::of_earlier_traffic(index), &counts)
                    .context("write the map pod_traffic")?;
            }
        }
        Ok(())
    }

    fn veth_names(&self) -> Result<BTreeMap<u32, String>, Error> {
        let mut names = BTreeMap::new();
        let read = self.veths.try_for_each(|index, address| {
            names.extend(self.pods.get(address)?.map(|pod| (*index, characters(&pod.veth).collect())));
            Ok(())
        });
        read.context("read the map veth_pods").map(|()| names)
    }

    /// A reading misses the counts that a CPU moves to `pod_traffic` meanwhile, so this takes the larger of two.
    fn read_counts(&self) -> Result<CountsByVeth, Error> {
        let mut larger = self.read_counts_once()?;
        for (veth, groups) in self.read_counts_once()? {
            for (group, mut counts) in groups {
                let words = larger.entry(veth).or_default().entry(group).or_default().words_mut();
                words
                    .iter_mut()
                    .zip(counts.words_mut())
                    .for_each(|(word, other)| *word = (*word).max(*other));
            }
        }
        Ok(larger)
    }

    fn read_counts_once(&self) -> Result<CountsByVeth, Error> {
        let mut sums = CountsByVeth::new();
        let mut add = |key: &TrafficKey, counts: &TrafficCounts| {
            if *key == TrafficKey::of_earlier_traffic(key.veth_ifindex) {
                return;
            }
            let group =
                TrafficGroup { card: key.card.try_into().ok().map(CardIndex), destination: key.destination };
            sums.entry(key.veth_ifindex).or_default().entry(group).or_default().add(*counts);
        };
        self.counts.for_each(&mut add).context("read the map pod_traffic")?;
        self.for_each_cpu(|cpu| {
            cpu.pending
                .iter()
                .filter(|slot| slot.key.veth_ifindex != 0)
                .for_each(|slot| add(&slot.key, &slot.counts));
        })?;
        Ok(sums)
    }

    fn for_each_cpu(&self, mut visit: impl FnMut(&CpuTraffic)) -> Result<(), Error> {
        let copies =
            self.cpus.get(&0_u32.to_ne_bytes()).context("read the map cpu_traffic")?.unwrap_or_default();
        copies.chunks(size_of::<CpuTraffic>()).filter_map(from_bytes).for_each(|cpu| visit(&cpu));
        Ok(())
    }

    /// Returns the ifindexes of the pods' veths.
    pub fn veths(&self) -> Result<HashSet<u32>, Error> {
        let mut veths = HashSet::new();
        self.veths.for_each(|index, _| veths.extend([*index])).context("read the map veth_pods")?;
        Ok(veths)
    }

    /// Removes the counts of the veths that no longer exist.
    pub fn sweep(&self) -> Result<(), Error> {
        let veths = self.veths()?;
        let exists =
            |index| veths.contains(&index) || if_indextoname(index).is_ok_and(|name| !name.is_empty());
        self.counts.remove_where(|key, _| !exists(key.veth_ifindex)).context("sweep the map pod_traffic")
    }
}

/// The host's end of a veth receives what the pod sends.
fn veth_counters(of_host_end: &[Traffic; 2]) -> VethCounters {
    let [sent, received] = of_host_end.map(|Traffic { bytes, packets }| Volume { packets, bytes });
    VethCounters { sent, received }
}
