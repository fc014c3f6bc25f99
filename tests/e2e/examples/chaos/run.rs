//! The state that the threads of a chaos run share: the lab, the counters that become its figures, and its end time.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use eniac_e2e::Lab;
use serde_json::{Value, json};

use crate::interrupt;
use crate::policy::Receivers;

/// These counters are reported even if they are zero.
const KEYS: [&str; 10] = [
    "pod_starts",
    "pod_starts_in_teams",
    "wrong_pools",
    "kills",
    "duplicates",
    "leaks",
    "broken_connections",
    "packets_let_through",
    "crashes",
    "false_faults",
];

pub struct Run {
    pub receivers: Receivers,
    pub lab: Lab,
    /// The pod that holds each address, from the end of its ADD to the start of its DEL.
    pub holders: Mutex<HashMap<Ipv4Addr, String>>,
    counts: Mutex<BTreeMap<&'static str, u64>>,
    end: Instant,
}

impl Run {
    pub fn new(lab: Lab, length: Duration) -> Self {
        let counts = Mutex::new(KEYS.map(|key| (key, 0)).into());
        Self {
            receivers: Receivers::new(&lab),
            lab,
            holders: Mutex::default(),
            counts,
            end: Instant::now() + length,
        }
    }

    pub fn is_running(&self) -> bool {
        interrupt::check();
        Instant::now() < self.end && !self.has_broken()
    }

    /// A broken connection ends the run, because each further connection could take 30 s to time out.
    pub fn has_broken(&self) -> bool {
        self.counts.lock().unwrap().get("broken_connections") != Some(&0)
    }

    pub fn count(&self, key: &'static str) {
        *self.counts.lock().unwrap().entry(key).or_default() += 1;
    }

    /// Prints `what` went wrong, and increments the counter `key`.
    pub fn fail(&self, key: &'static str, what: &str) {
        eprintln!("      {key}: {what}");
        self.count(key);
    }

    pub fn figures(&self) -> Value {
        json!(*self.counts.lock().unwrap())
    }
}
