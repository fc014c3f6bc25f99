//! Decides whether a device's error counter is rising faster than a healthy device's does.

use std::collections::BTreeMap;

use eniac_model::Time;
use eniac_model::hardware::Counters;

/// The counters that show a fault, and by how much each may rise in a minute. The figures are eniac's own choice. A
/// healthy device counts a few errors too, for example when a peer restarts.
const TOLERANCES: [(&str, u32); 11] = [
    ("unresponsive_remote_events", 10),
    ("impaired_remote_conn_events", 10),
    ("rdma_read_wr_err", 10),
    ("rdma_write_wr_err", 10),
    ("retrans_timeout_events", 100),
    ("rx_drops", 100),
    ("conntrack_allowance_exceeded", 10),
    ("linklocal_allowance_exceeded", 10),
    ("bw_in_allowance_exceeded", 1000),
    ("bw_out_allowance_exceeded", 1000),
    ("pps_allowance_exceeded", 1000),
];

pub fn is_error_counter(name: &str) -> bool {
    TOLERANCES.iter().any(|(counter, _)| *counter == name)
}

/// A leaky bucket for one counter. It holds one minute's tolerance, and drains in a minute.
struct Bucket {
    value: u64,
    level: f64,
    has_overflowed: bool,
}

#[derive(Default)]
pub struct CounterWatch {
    /// The buckets, by the names of the device and of the counter.
    buckets: BTreeMap<(String, &'static str), Bucket>,
    sampled_at: Time,
}

impl CounterWatch {
    /// A counter's first value only sets its baseline, and so does a value that has fallen after a reset.
    pub fn record<'a>(&mut self, devices: impl Iterator<Item = (&'a String, &'a Counters)>, now: Time) {
        let minutes = now.since(std::mem::replace(&mut self.sampled_at, now)).as_secs_f64() / 60.0;
        let previous = std::mem::take(&mut self.buckets);
        for (device, counters) in devices {
            for (counter, tolerance) in TOLERANCES.map(|(counter, tolerance)| (counter, f64::from(tolerance)))
            {
                let Some(&value) = counters.get(counter) else { continue };
                let key = (device.clone(), counter);
                let level = previous.get(&key).map_or(0.0, |before| {
                    (before.level - tolerance * minutes).max(0.0) + value.saturating_sub(before.value) as f64
                });
                self.buckets.insert(
                    key,
                    Bucket { value, level: level.min(tolerance), has_overflowed: level > tolerance },
                );
            }
        }
    }

    /// Returns a counter of the device that was rising too fast at the last sample.
    pub fn rising(&self, device: &str) -> Option<&'static str> {
        let of_device =
            self.buckets.range((device.to_owned(), "")..).take_while(|((name, _), _)| name == device);
        of_device.filter(|(_, bucket)| bucket.has_overflowed).map(|((_, counter), _)| *counter).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples the values two seconds apart, and returns the positions at which the counter is rising too fast.
    fn alarms(values: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let mut watch = CounterWatch::default();
        let mut is_alarm = |(position, value): &(u64, u64)| {
            let counters = Counters::from([("unresponsive_remote_events".into(), *value)]);
            watch.record([(&"efa".to_owned(), &counters)].into_iter(), Time(position * 2000));
            watch.rising("efa").is_some()
        };
        (0..).zip(values).filter(|sample| is_alarm(sample)).map(|(position, _)| position).collect()
    }

    #[test]
    fn an_old_total_a_reset_and_a_few_errors_are_no_fault() {
        assert_eq!(alarms([900_000, 900_000, 0, 0, 3, 3, 9]), [0; 0]);
        assert_eq!(alarms((0..1000).map(|sample| sample / 4)), [0; 0]);
    }

    #[test]
    fn a_jump_is_a_fault_at_once_and_a_slow_rise_after_a_while() {
        assert_eq!(alarms([0, 0, 900_000, 900_000]), [2]);
        assert_eq!(alarms(0..18), [15, 16, 17]);
    }
}
