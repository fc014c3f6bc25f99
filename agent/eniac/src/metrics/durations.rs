//! How long things took, added up.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub count: u64,
    pub time: Duration,
}

impl Total {
    pub fn observe(&mut self, took: Duration) {
        self.count += 1;
        self.time = self.time.saturating_add(took);
    }
}

#[derive(Clone)]
pub struct Histogram {
    /// Seconds, and how many took no longer.
    pub buckets: Vec<(f64, u64)>,
    pub total: Total,
}

impl Histogram {
    pub fn new(bounds: &[f64]) -> Self {
        Self { buckets: bounds.iter().map(|bound| (*bound, 0)).collect(), total: Total::default() }
    }

    pub fn observe(&mut self, took: Duration) {
        self.buckets.iter_mut().for_each(|(bound, count)| *count += u64::from(took.as_secs_f64() <= *bound));
        self.total.observe(took);
    }
}
