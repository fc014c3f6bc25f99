//! Turns what is wrong at each moment (the *symptoms*) into findings that do not flap.

use std::collections::BTreeMap;
use std::time::Duration;

use eniac_model::fault::{Fault, Finding};
use eniac_model::{CardIndex, Time};

/// How long a device must stay in a bad state. A driver that resets its device recovers sooner.
const RAISE_DELAY: Duration = Duration::from_secs(4);
/// How long a finding outlasts its symptom. The delay grows each time that the fault returns within `MAX_CLEAR_DELAY`.
const FIRST_CLEAR_DELAY: Duration = Duration::from_secs(8);
/// A counter may jump only once, and its finding must last long enough for Prometheus to scrape it.
const FIRST_COUNTER_CLEAR_DELAY: Duration = Duration::from_secs(60);
const CLEAR_DELAY_FACTOR: u32 = 4;
const MAX_CLEAR_DELAY: Duration = Duration::from_secs(30 * 60);

/// What distinguishes one finding from the others.
pub type FaultKey = (Fault, Option<CardIndex>, Option<String>);

pub fn key_of(finding: &Finding) -> FaultKey {
    (finding.fault, finding.card, finding.device.clone())
}

struct Raised {
    finding: Finding,
    last_seen: Time,
    clear_delay: Duration,
}

#[derive(Default)]
pub struct Debouncer {
    /// Since when each current symptom has been there.
    symptoms: BTreeMap<FaultKey, Time>,
    raised: BTreeMap<FaultKey, Raised>,
    /// When each recent finding cleared, and after which delay.
    cleared: BTreeMap<FaultKey, (Time, Duration)>,
}

impl Debouncer {
    pub fn findings(&self) -> impl Iterator<Item = &Finding> {
        self.raised.values().map(|raised| &raised.finding)
    }

    pub fn observe(&mut self, symptoms: Vec<Finding>, now: Time) {
        self.cleared.retain(|_, (cleared_at, _)| now.since(*cleared_at) < MAX_CLEAR_DELAY);
        let earlier = std::mem::take(&mut self.symptoms);
        for finding in symptoms {
            let key = key_of(&finding);
            let since = earlier.get(&key).copied().unwrap_or(now);
            self.symptoms.insert(key.clone(), since);
            // A counter's tolerance has already filtered its symptom. Its finding keeps naming the first counter.
            let is_counted = matches!(finding.fault, Fault::EfaErrors | Fault::AllowanceExceeded);
            if let Some(raised) = self.raised.get_mut(&key) {
                raised.last_seen = now;
                if !is_counted {
                    raised.finding = finding;
                }
            } else if is_counted || now.since(since) >= RAISE_DELAY {
                tracing::warn!(fault = finding.fault.label(), device = finding.device, "reporting a fault");
                let longer = |(_, delay): (_, Duration)| (delay * CLEAR_DELAY_FACTOR).min(MAX_CLEAR_DELAY);
                let first = if is_counted { FIRST_COUNTER_CLEAR_DELAY } else { FIRST_CLEAR_DELAY };
                let clear_delay = self.cleared.remove(&key).map_or(first, longer);
                self.raised.insert(key, Raised { finding, last_seen: now, clear_delay });
            }
        }
        for (key, raised) in
            self.raised.extract_if(.., |_, raised| now.since(raised.last_seen) >= raised.clear_delay)
        {
            tracing::info!("no longer true: {}", raised.finding.problem.cause);
            self.cleared.insert(key, (now, raised.clear_delay));
        }
    }
}

#[cfg(test)]
mod tests {
    use eniac_model::Problem;

    use super::*;

    /// Returns each second at which the finding is raised or cleared.
    fn changes(seconds: u64, is_down: impl Fn(u64) -> bool) -> Vec<u64> {
        let symptom = Finding {
            fault: Fault::EfaPortDown,
            card: None,
            device: None,
            problem: Problem::new("down", ""),
        };
        let mut debouncer = Debouncer::default();
        let has_changed = |second: &u64| {
            let before = debouncer.findings().count();
            debouncer.observe(
                is_down(*second).then(|| symptom.clone()).into_iter().collect(),
                Time(second * 1000),
            );
            debouncer.findings().count() != before
        };
        (0..seconds).filter(has_changed).collect()
    }

    #[test]
    fn a_brief_symptom_is_ignored_and_a_lasting_one_is_reported_once() {
        assert_eq!(changes(100, |second| (10..13).contains(&second)), [0; 0]);
        assert_eq!(changes(100, |second| (10..50).contains(&second)), [14, 57]);
    }

    #[test]
    fn a_fault_that_keeps_returning_soon_stays_raised() {
        assert_eq!(changes(7200, |second| second % 60 < 10), [4, 17, 64, 101, 124]);
    }

    #[test]
    fn a_fault_that_returns_after_a_long_time_clears_quickly_again() {
        assert_eq!(changes(7200, |second| second % 3600 < 10), [4, 17, 3604, 3617]);
    }
}
