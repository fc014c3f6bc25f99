//! Reads each pod's traffic for the metrics.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use eniac_datapath::{TrafficMaps, VethTraffic};
use eniac_model::status::Details;
use eniac_model::traffic::PodTraffic;

/// The last reading of each veth, by its ifindex. Prometheus takes any decrease of a counter for a reset, so no count
/// may be lower than at the last scrape.
#[derive(Clone, Default)]
pub struct PodReadings(Arc<Mutex<BTreeMap<u32, VethTraffic>>>);

impl PodReadings {
    /// Returns the traffic by `namespace/name`. If the maps cannot be read, this is the last reading.
    pub fn read(&self, details: &Details) -> BTreeMap<String, PodTraffic> {
        let mut last = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match TrafficMaps::find().and_then(|maps| maps.by_veth()) {
            Ok(mut veths) => {
                for (index, veth) in &mut veths {
                    last.get(index).inspect(|earlier| veth.traffic.raise_to(&earlier.traffic));
                }
                *last = veths;
            }
            Err(error) => tracing::warn!("{error}"),
        }
        let by_name: HashMap<_, _> = last.values().map(|veth| (&veth.veth, &veth.traffic)).collect();
        let mut pods = BTreeMap::<_, PodTraffic>::new();
        for pod in &details.pods {
            if let Some(traffic) = by_name.get(&pod.veth) {
                pods.entry(if pod.name.is_empty() { &pod.veth } else { &pod.name }.clone())
                    .or_default()
                    .add(traffic);
            }
        }
        pods
    }
}
