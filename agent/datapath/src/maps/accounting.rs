//! The maps that tell the programs whose traffic a packet is, and where it goes.

use eniac_common::{Address, DestinationClass, MAX_CLASSIFIED_RANGES};
use eniac_linux::Error;
use eniac_model::datapath::{DesiredPod, DesiredState};

use super::entries::addresses_of;
use crate::pins::Pins;
use crate::synced_map::{SyncedMap, SyncedRanges};
use crate::traffic::TrafficMaps;

/// The map holds the old and the new ranges while they change. Only a VPC with about a thousand subnets has more.
const MAX_RANGES: usize = MAX_CLASSIFIED_RANGES / 2;

pub struct AccountingMaps {
    veth_indexes: SyncedMap<Address, u32>,
    veth_pods: SyncedMap<u32, Address>,
    classes: SyncedRanges<DestinationClass>,
    /// This is `None` after the first sync, since any later pod is counted from its start.
    traffic: Option<TrafficMaps>,
}

impl AccountingMaps {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        Ok(Self {
            veth_indexes: SyncedMap::open(pins, "veth_indexes")?,
            veth_pods: SyncedMap::open(pins, "veth_pods")?,
            classes: SyncedRanges::open(pins, "destination_classes")?,
            traffic: Some(TrafficMaps::open(pins)?),
        })
    }

    pub fn sync(&mut self, desired: &DesiredState<'_>) -> Result<(), Error> {
        let classes = &desired.destination_classes;
        let ranges = classes.ranges.iter().take(MAX_RANGES).map(|(range, class)| (*range, *class));
        if classes.is_complete { self.classes.sync(ranges) } else { self.classes.extend(ranges) }?;

        let linked = || desired.pods.iter().filter_map(|pod| Some((pod, pod.link?.index)));
        if let Some(traffic) = self.traffic.take() {
            let uncounted = linked().filter(|(_, index)| self.veth_pods.get(index).is_none());
            traffic.exclude_earlier_traffic(uncounted.map(|(pod, index)| (index, pod.veth)))?;
        }
        self.veth_pods.sync(linked().map(|(pod, index)| (index, pod.address.into())), |_| false)?;
        let indexes =
            linked().flat_map(|(pod, index)| addresses_of(pod).map(move |address| (address, index)));
        self.veth_indexes.sync(indexes, |_| false)
    }

    /// Writes the same entries as [`Self::sync`] for one pod.
    pub fn add_pod(&mut self, pod: &DesiredPod<'_>) -> Result<(), Error> {
        let Some(link) = pod.link else { return Ok(()) };
        self.veth_pods.write(link.index, pod.address.into())?;
        addresses_of(pod).try_for_each(|address| self.veth_indexes.write(address, link.index))
    }
}
