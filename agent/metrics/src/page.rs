//! The text of one scrape of `/metrics` (a *page*), encoded by the `prometheus` crate.
//!
//! Most values are read at the time of the scrape, so the page is built from that crate's data model and needs no
//! registry. prometheus-client would not do: it has no summaries, and it appends `_total` to every counter's name,
//! whereas aws-node's names lack that suffix.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus::core::Metric as _;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType, Summary};
use prometheus::{Histogram, HistogramOpts, TextEncoder};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub type Labels = Vec<(&'static str, String)>;

/// Returns a list of one label.
pub fn by(name: &'static str, value: &dyn ToString) -> Labels {
    vec![(name, value.to_string())]
}

/// Returns a label's value, which is empty if it is not known.
pub(crate) fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Returns a histogram with these upper bounds, which must be in ascending order. [`Page::histogram`] names it.
pub fn histogram(bounds: &[f64]) -> Histogram {
    let options = HistogramOpts::new("unnamed", "The page names it").buckets(bounds.to_vec());
    Histogram::with_opts(options).expect("the bounds are constants in ascending order")
}

/// The count and the sum of some durations. The `prometheus` crate can encode a summary, but cannot collect one.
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

#[derive(Default)]
pub struct Page {
    /// The prefix of each metric's name.
    pub prefix: &'static str,
    pub text: String,
}

impl Page {
    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        self.counters(name, help, [(Labels::new(), value)]);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: usize) {
        self.gauges(name, help, [(Labels::new(), value)]);
    }

    pub fn gauges(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, usize)>) {
        let sums = sum_by_labels(values.into_iter().map(|(labels, value)| (labels, value as u64)));
        let metrics = sums.into_iter().map(|(labels, value)| {
            let mut gauge = Gauge::default();
            gauge.set_value(value as f64);
            labelled(Metric::from_gauge(gauge), labels)
        });
        self.family(name, help, MetricType::GAUGE, metrics.collect());
    }

    pub fn counters(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let metrics = sum_by_labels(values).into_iter().map(|(labels, value)| {
            let mut counter = Counter::default();
            counter.set_value(value as f64);
            let mut metric = Metric::default();
            metric.set_counter(counter);
            labelled(metric, labels)
        });
        self.family(name, help, MetricType::COUNTER, metrics.collect());
    }

    /// Writes one series for each entry of `values`, with the entry's key as the label `label`.
    pub fn counters_by(
        &mut self,
        name: &str,
        help: &str,
        label: &'static str,
        values: &BTreeMap<String, u64>,
    ) {
        self.counters(name, help, values.iter().map(|(key, value)| (by(label, key), *value)));
    }

    pub fn summaries_in_ms(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, Total)>,
    ) {
        let metrics = values.into_iter().map(|(labels, total)| {
            let mut summary = Summary::default();
            summary.set_sample_count(total.count);
            summary.set_sample_sum(total.time.as_secs_f64() * 1000.0);
            let mut metric = Metric::default();
            metric.set_summary(summary);
            labelled(metric, labels)
        });
        self.family(name, help, MetricType::SUMMARY, metrics.collect());
    }

    pub fn histogram(&mut self, name: &str, help: &str, labels: Labels, histogram: &Histogram) {
        self.family(name, help, MetricType::HISTOGRAM, vec![labelled(histogram.metric(), labels)]);
    }

    fn family(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        let name = format!("{}{name}", self.prefix);
        // The encoder refuses a family that has no series. The family's header is still written, to show which metrics
        // the agent has.
        if metrics.is_empty() {
            let kind = format!("{kind:?}").to_lowercase();
            self.text += &format!("# HELP {name} {help}.\n# TYPE {name} {kind}\n");
            return;
        }
        let mut family = MetricFamily::default();
        family.set_name(name);
        family.set_help(format!("{help}."));
        family.set_field_type(kind);
        family.set_metric(metrics);
        // The encoder fails only for a family without a name or without series.
        let _ = TextEncoder::new().encode_utf8(&[family], &mut self.text);
    }
}

/// A series may be on a page only once, so values that have the same labels are added up.
fn sum_by_labels(values: impl IntoIterator<Item = (Labels, u64)>) -> BTreeMap<Labels, u64> {
    let mut sums = BTreeMap::<Labels, u64>::new();
    for (labels, value) in values {
        let sum = sums.entry(labels).or_default();
        *sum = sum.saturating_add(value);
    }
    sums
}

fn labelled(mut metric: Metric, labels: Labels) -> Metric {
    let pair = |(name, value): (&str, String)| {
        let mut pair = LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value);
        pair
    };
    metric.set_label(labels.into_iter().map(pair).collect());
    metric
}

#[cfg(test)]
impl Page {
    pub fn samples(&self) -> Vec<&str> {
        self.text.lines().filter(|line| !line.starts_with('#')).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_label_can_break_the_page_or_repeat_a_series() {
        let mut page = Page::default();
        let odd = by("eni", &"a\"} 1\n\\");
        page.counters("count", "", [(odd.clone(), 2), (odd, 3)]);
        assert_eq!(page.samples(), [r#"count{eni="a\"} 1\n\\"} 5"#]);
    }

    #[test]
    fn a_bucket_counts_every_value_up_to_its_bound() {
        let mut page = Page::default();
        let histogram = histogram(&[0.5, 1.0]);
        [0.25, 0.5, 0.75, 2.0].into_iter().for_each(|seconds| histogram.observe(seconds));
        page.histogram("wait", "", Labels::new(), &histogram);
        let buckets =
            [r#"wait_bucket{le="0.5"} 2"#, r#"wait_bucket{le="1"} 3"#, r#"wait_bucket{le="+Inf"} 4"#];
        assert_eq!(page.samples(), [&buckets[..], &["wait_sum 3.5", "wait_count 4"]].concat());
    }
}
