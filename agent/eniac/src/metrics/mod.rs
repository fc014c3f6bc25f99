//! `/metrics`. Gauges come from the same status as `eniac status`, so the two cannot disagree.
//! `docs/metrics.md` describes each series, and a test holds it to that.

mod aws_node;
mod calls;
mod cards;
mod drift;
mod durations;
mod own;
mod page;
mod tally;

use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use eniac_cni::protocol::Problem;
use eniac_kernel::hardware::Sysfs;
pub use tally::Metrics;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use crate::events::{Event, Events};
use crate::web::{Listener, Paced};

impl Metrics {
    pub async fn serve(self, address: SocketAddr, sysfs: Sysfs, events: Events) -> Result<(), Problem> {
        let listener = TcpListener::bind(address).await.map_err(|error| {
            let fix =
                "Stop what listens there (aws-node does), or set ENIAC_METRICS_ADDRESS or DISABLE_METRICS.";
            Problem::new(format!("metrics cannot be served at {address}: {error}"), fix)
        })?;
        let page = Paced::new(page::CONTENT_TYPE, move || self.clone().scrape(sysfs.clone(), events.clone()));
        Listener::Tcp(listener)
            .serve_http(Router::new().route("/metrics", get(async move || page.get().await)));
        Ok(())
    }

    async fn scrape(self, sysfs: Sysfs, events: Events) -> Option<String> {
        let (reply, status) = oneshot::channel();
        events.send(Event::Scrape(reply));
        let status = status.await.ok()?;
        let tally = self.tally().clone();
        let write = move || own::page(&status, &tally, &sysfs).text + &aws_node::page(&status, &tally).text;
        // The devices' counters come from their firmware.
        tokio::task::spawn_blocking(write).await.ok()
    }
}
