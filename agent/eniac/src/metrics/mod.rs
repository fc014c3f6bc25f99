//! `/metrics`. Gauges come from the same status as `eniac status`, so the two cannot disagree.

mod cards;
mod page;

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use eniac_cni::protocol::Problem;
use eniac_ipam::{Action, CallError};
use eniac_kernel::hardware::Sysfs;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use self::cards::Readings;
use self::page::{Labels, Page, by, label};
use crate::daemon::{Event, Events};
use crate::status::{FlowCache, Status};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// What is counted as it happens. Clones share their counts.
#[derive(Clone)]
pub struct Metrics {
    calls: Family<Labels, Counter>,
    adds: Family<Labels, Counter>,
    add_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        Self {
            calls: Family::default(),
            adds: Family::default(),
            add_seconds: Histogram::new(exponential_buckets(0.001, 4.0, 9)),
        }
    }
}

impl Metrics {
    pub fn call_ended(&self, action: Action, error: Option<&CallError>) {
        let code = error.map_or("OK", |error| &error.code);
        self.calls.get_or_create(&vec![("action", action.to_string()), ("code", label(code))]).inc();
    }

    pub fn add_ended(&self, succeeded: bool, waited: Duration) {
        self.adds
            .get_or_create(&vec![("result", if succeeded { "granted" } else { "refused" }.into())])
            .inc();
        self.add_seconds.observe(waited.as_secs_f64());
    }

    pub async fn serve(self, address: SocketAddr, sysfs: Sysfs, events: Events) -> Result<(), Problem> {
        let listener = TcpListener::bind(address).await.map_err(|error| {
            let fix =
                "Stop what listens there (aws-node does), or set ENIAC_METRICS_ADDRESS or DISABLE_METRICS.";
            Problem::new(format!("metrics cannot be served at {address}: {error}"), fix)
        })?;
        let scrape = async move || {
            let (reply, status) = oneshot::channel();
            events.send(Event::Scrape(reply));
            let status = status.await.ok();
            // The devices' counters come from their firmware.
            let text =
                tokio::task::spawn_blocking(move || self.encode(&status?, &sysfs)).await.ok().flatten();
            text.map(|text| ([(header::CONTENT_TYPE, OPEN_METRICS)], text))
                .ok_or(StatusCode::SERVICE_UNAVAILABLE)
        };
        tokio::spawn(axum::serve(listener, Router::new().route("/metrics", get(scrape))).into_future());
        Ok(())
    }

    fn encode(&self, status: &Status, sysfs: &Sysfs) -> Option<String> {
        let mut page = Page(Registry::with_prefix("eniac"));
        page.0.register("ec2_calls", "EC2 calls, by action and by error code or OK", self.calls.clone());
        page.0.register("adds", "Requests for a pod address", self.adds.clone());
        page.0.register(
            "add_duration_seconds",
            "How long the agent took to answer them",
            self.add_seconds.clone(),
        );
        page.gauges(
            "build_info",
            "The agent's version",
            [(vec![("version", env!("CARGO_PKG_VERSION").into())], 1)],
        );
        page.gauge("ready", "Whether a pod would get an address now", status.ready.into());
        page.gauge("problems", "Problems that `eniac status` lists", status.problems.len());

        if let Some(details) = &status.details {
            let (addresses, nat) = (&details.addresses, &details.nat);
            let states =
                [("assigned", addresses.assigned), ("free", addresses.free), ("cooling", addresses.cooling)];
            page.gauges(
                "addresses",
                "Pod addresses",
                states.map(|(state, count)| (by("state", &state), count)),
            );
            page.gauge("address_capacity", "Pods that this node's slots could address", addresses.capacity);
            page.gauge("adds_waiting", "Pods that are waiting for an address", addresses.waiting);
            page.gauge(
                "offerings_unavailable",
                "Cards, subnets and ENIs that are marked as failing",
                details.unavailable.len(),
            );
            page.cards(details, &Readings::take(details, sysfs));
            let enis = details.enis.iter().filter(|eni| eni.address.is_some());
            let pods = enis.map(|eni| {
                ([by("eni", &eni.id), by("card", &eni.card), by("device", &eni.device)].concat(), eni.pods)
            });
            page.gauges("eni_pods", "Pods on an ENI", pods);
            let tables = |pods: u32, host: u32| {
                [(by("table", &"pods"), pods as usize), (by("table", &"host"), host as usize)]
            };
            page.gauges(
                "nat_flows",
                "Flows in a NAT table at the last sweep",
                tables(nat.pod_flows, nat.host_flows),
            );
            page.gauges(
                "nat_capacity",
                "Flows that it can hold",
                tables(nat.pod_capacity, nat.host_capacity),
            );
            page.flow_cache(&details.flow_cache);
            page.counters_by(
                "dropped_packets",
                "Packets that the programs dropped",
                "reason",
                &details.drops,
            );
            page.counters_by(
                "datapath_events",
                "Other things that the programs count",
                "event",
                &details.events,
            );
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &page.0).ok().map(|()| text)
    }
}

impl Page {
    fn flow_cache(&mut self, cache: &FlowCache) {
        self.gauge("flow_cache_enabled", "Whether flows are being cached", cache.enabled.into());
        let tables = |flows: u32, connections: u32| {
            [("flows", flows), ("once_cached", connections)]
                .map(|(table, count)| (vec![("table", table.into())], count as usize))
        };
        self.gauges(
            "flow_cache_entries",
            "Live entries at the last sweep",
            tables(cache.entries, cache.connections),
        );
        self.gauges(
            "flow_cache_capacity",
            "Entries that fit",
            tables(cache.capacity, cache.connection_capacity),
        );
        self.counter("flow_cache_hits", "Packets that the cache forwarded", cache.hits);
        self.counter("flow_cache_misses", "Packets that it left to the stack", cache.misses);
        self.counter("flow_cache_learned", "Misses that made or renewed an entry", cache.learned);
        self.counters_by("flow_cache_not_cached", "Misses that did not", "reason", &cache.not_cached);
    }
}
