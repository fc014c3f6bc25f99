//! The entries of the map `lanes`. The striped pods of an ENI mostly have the same lanes, so they share the ENI's entry.
//! A pod whose lanes differ has an entry of its own.

use std::collections::BTreeMap;

use eniac_common::{Lanes, MAX_LANE_ENTRIES, MAX_LANES};
use eniac_linux::netlink::Link;
use eniac_model::EniId;
use eniac_model::datapath::DesiredPod;

/// Returns the entries in the order in which to write them. A pod's own entry is written before its ENI's entry changes.
pub fn entries(pods: &[DesiredPod<'_>], links: &BTreeMap<EniId, Link>) -> Vec<(u32, Lanes)> {
    // The keys of the pods, by the ifindex of their ENI and by the ifindexes of their lanes.
    let mut keys = BTreeMap::<u32, BTreeMap<Vec<u32>, Vec<u32>>>::new();
    for pod in pods.iter().filter(|pod| pod.is_striped) {
        let Some(own) = pod.eni.and_then(|eni| links.get(eni)) else { continue };
        let lanes = pod.lanes.iter().filter_map(|lane| links.get(*lane).filter(|link| link.has_carrier));
        let key = pod.link.and_then(|link| link.peer_netns).map(|netns| Lanes::key_of_pod(netns.0));
        keys.entry(own.index)
            .or_default()
            .entry(lanes.map(|lane| lane.index).collect())
            .or_default()
            .extend(key);
    }

    let mut of_pods = Vec::new();
    let mut of_enis = Vec::new();
    for (eni, by_lanes) in keys {
        let mut by_lanes: Vec<_> = by_lanes.into_iter().collect();
        by_lanes.sort_by_key(|(_, pods)| pods.len());
        of_enis.extend(by_lanes.pop().map(|(most_common, _)| (eni, entry(&most_common))));
        for (lanes, pods) in by_lanes {
            of_pods.extend(pods.into_iter().map(|key| (key, entry(&lanes))));
        }
    }
    // A failed write would stop every new pod. So a pod that does not fit uses its ENI's entry.
    of_pods.truncate(MAX_LANE_ENTRIES.saturating_sub(of_enis.len()));
    [of_pods, of_enis].concat()
}

fn entry(ifindexes: &[u32]) -> Lanes {
    let mut entry = Lanes { count: 0, ifindexes: [0; MAX_LANES] };
    for (slot, ifindex) in entry.ifindexes.iter_mut().zip(ifindexes) {
        *slot = *ifindex;
        entry.count += 1;
    }
    entry
}
