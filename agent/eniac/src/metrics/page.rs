//! One scrape's series.

use std::collections::BTreeMap;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

pub type Labels = Vec<(&'static str, String)>;

/// The encoder does not escape label values, and some come from the cloud or from drivers.
pub fn label(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric() && !".-_".contains(c), "_")
}

pub fn by(name: &'static str, value: &dyn ToString) -> Labels {
    vec![(name, label(&value.to_string()))]
}

pub struct Page(pub Registry);

impl Page {
    pub fn counter(&mut self, name: &str, help: &str, value: u64) {
        let counter: Counter = Counter::default();
        counter.inc_by(value);
        self.0.register(name, help, counter);
    }

    pub fn gauge(&mut self, name: &str, help: &str, value: usize) {
        let gauge: Gauge = Gauge::default();
        gauge.set(value as i64);
        self.0.register(name, help, gauge);
    }

    pub fn gauges(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, usize)>) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value as i64);
        }
        self.0.register(name, help, family);
    }

    pub fn counters(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, u64)>) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }

    pub fn counters_by(&mut self, name: &str, help: &str, key: &'static str, values: &BTreeMap<String, u64>) {
        self.counters(name, help, values.iter().map(|(label, value)| (by(key, label), *value)));
    }
}
