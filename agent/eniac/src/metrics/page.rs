//! One scrape, in Prometheus's text format. It is written here because prometheus-client has no summaries, and
//! ends every counter's name in `_total`, which aws-node's do not.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use super::durations::{Histogram, Total};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub type Labels = Vec<(&'static str, String)>;

pub fn by(name: &'static str, value: &dyn ToString) -> Labels {
    vec![(name, value.to_string())]
}

#[derive(Default)]
pub struct Page {
    /// Goes before the names that are written next.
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
        self.sums(name, "gauge", help, values.into_iter().map(|(labels, value)| (labels, value as u64)));
    }

    pub fn counters(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        self.sums(name, "counter", help, values);
    }

    pub fn counters_by(&mut self, name: &str, help: &str, key: &'static str, values: &BTreeMap<String, u64>) {
        self.counters(name, help, values.iter().map(|(label, value)| (by(key, label), *value)));
    }

    pub fn summaries_in_ms(
        &mut self,
        name: &str,
        help: &str,
        values: impl IntoIterator<Item = (Labels, Total)>,
    ) {
        self.header(name, "summary", help);
        for (labels, total) in values {
            self.sample(name, "_sum", &labels, total.time.as_secs_f64() * 1000.0);
            self.sample(name, "_count", &labels, total.count);
        }
    }

    pub fn histogram(&mut self, name: &str, help: &str, labels: Labels, histogram: &Histogram) {
        self.header(name, "histogram", help);
        let Total { count, time } = histogram.total;
        let bounded = histogram.buckets.iter().map(|(bound, count)| (by("le", bound), *count));
        for (bound, count) in bounded.chain([(by("le", &"+Inf"), count)]) {
            self.sample(name, "_bucket", &[labels.clone(), bound].concat(), count);
        }
        self.sample(name, "_sum", &labels, time.as_secs_f64());
        self.sample(name, "_count", &labels, count);
    }

    /// Values with the same labels add up, since a series may be on a page only once.
    fn sums(&mut self, name: &str, kind: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let mut sums = BTreeMap::<Labels, u64>::new();
        for (labels, value) in values {
            let sum = sums.entry(labels).or_default();
            *sum = sum.saturating_add(value);
        }
        self.header(name, kind, help);
        sums.iter().for_each(|(labels, sum)| self.sample(name, "", labels, sum));
    }

    fn header(&mut self, name: &str, kind: &str, help: &str) {
        let _ = writeln!(self.text, "# HELP {0}{name} {help}.\n# TYPE {0}{name} {kind}", self.prefix);
    }

    fn sample(&mut self, name: &str, suffix: &str, labels: &Labels, value: impl Display) {
        let pairs: Vec<_> = labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escape(text))).collect();
        let labels = if pairs.is_empty() { String::new() } else { format!("{{{}}}", pairs.join(",")) };
        let _ = writeln!(self.text, "{}{name}{suffix}{labels} {value}", self.prefix);
    }
}

/// Some values come from the cloud or from drivers.
fn escape(text: &str) -> String {
    text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n")
}

#[cfg(test)]
impl Page {
    pub fn samples(&self) -> Vec<&str> {
        self.text.lines().filter(|line| !line.starts_with('#')).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn no_label_can_break_the_page_or_repeat_a_series() {
        let (mut page, odd) = (Page::default(), by("eni", &"a\"} 1\n\\"));
        page.counters("count", "", [(odd.clone(), 2), (odd, 3)]);
        assert_eq!(page.samples(), [r#"count{eni="a\"} 1\n\\"} 5"#]);
    }

    #[test]
    fn a_bucket_counts_all_up_to_its_bound() {
        let (mut page, mut histogram) = (Page::default(), Histogram::new(&[0.5, 1.0]));
        [250, 500, 750, 2000].into_iter().for_each(|ms| histogram.observe(Duration::from_millis(ms)));
        page.histogram("wait", "", Labels::new(), &histogram);
        assert_eq!(
            page.samples(),
            [
                r#"wait_bucket{le="0.5"} 2"#,
                r#"wait_bucket{le="1"} 3"#,
                r#"wait_bucket{le="+Inf"} 4"#,
                "wait_sum 3.5",
                "wait_count 4"
            ]
        );
    }
}
