//! A read-only copy of something, which trails the truth as Describe calls and IMDS do.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Default)]
pub struct Staleness {
    pub lag: Duration,
    pub frozen: bool,
    /// Each read picks its own moment within the lag, like a request that lands on any of many replicas.
    pub erratic: bool,
}

pub struct Lagged<T> {
    shown: T,
    /// Later states, each with the time from which it is shown.
    pending: VecDeque<(Instant, T)>,
    staleness: Staleness,
}

impl<T> Lagged<T> {
    pub fn new(shown: T) -> Self {
        Self { shown, pending: VecDeque::new(), staleness: Staleness::default() }
    }

    pub fn latest(&self) -> &T {
        self.pending.back().map_or(&self.shown, |(_, latest)| latest)
    }

    pub fn set_staleness(&mut self, now: Instant, staleness: Staleness) {
        self.catch_up(now);
        self.staleness = staleness;
        // A shortened lag also holds for what is already waiting.
        self.pending.iter_mut().for_each(|(due, _)| *due = (now + staleness.lag).min(*due));
    }

    /// Takes note of the present state, to be shown once the lag has passed.
    pub fn push(&mut self, now: Instant, state: T) {
        self.pending.push_back((now + self.staleness.lag, state));
        // A thaw shows only the newest state that is due, so a long freeze need not keep the others.
        while self.staleness.frozen && self.pending.get(1).is_some_and(|(due, _)| *due <= now) {
            self.pending.pop_front();
        }
    }

    pub fn read(&mut self, now: Instant) -> &T {
        self.catch_up(now);
        let Staleness { lag, frozen, erratic } = self.staleness;
        if frozen || !erratic {
            return &self.shown;
        }
        let horizon = now + lag.mul_f64(fastrand::f64());
        self.pending.iter().rfind(|(due, _)| *due <= horizon).map_or(&self.shown, |(_, state)| state)
    }

    fn catch_up(&mut self, now: Instant) {
        while let Some((_, state)) =
            self.pending.pop_front_if(|(due, _)| !self.staleness.frozen && *due <= now)
        {
            self.shown = state;
        }
    }
}
