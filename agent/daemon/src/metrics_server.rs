//! Serving `/metrics`.

use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use eniac_core::HealthCheck;
use eniac_linux::hardware::Hardware;
use eniac_metrics::{CONTENT_TYPE, Metrics};
use eniac_model::Problem;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::oneshot;

use crate::inbox::{Inbox, Message};
use crate::pod_readings::PodReadings;
use crate::web::{Listener, RateLimitedPage};

const BIND_RETRY_INTERVAL: Duration = Duration::from_secs(2);
const BACKLOG: u32 = 1024;

/// Pods do not depend on the metrics, so a port that is in use is reported and tried again.
pub async fn serve(
    metrics: Metrics,
    address: SocketAddr,
    names_pods: bool,
    hardware: Hardware,
    inbox: Inbox,
) {
    let report = inbox.reporter(HealthCheck::Metrics);
    let mut bound = bind(address);
    if let Err(error) = &bound {
        let fix = "Stop the process that listens there, or set ENIAC_METRICS_ADDRESS or DISABLE_METRICS. eniac keeps trying.";
        report(Err(Problem::new(format!("metrics cannot be served at {address}: {error}"), fix)));
    }
    let listener = loop {
        if let Ok(listener) = bound {
            break listener;
        }
        tokio::time::sleep(BIND_RETRY_INTERVAL).await;
        bound = bind(address);
    };
    report(Ok(()));
    let pods = names_pods.then(PodReadings::default);
    let page = RateLimitedPage::new(CONTENT_TYPE, move || {
        scrape(metrics.clone(), pods.clone(), hardware.clone(), inbox.clone())
    });
    Listener::Tcp(listener).serve_http(Router::new().route("/metrics", get(async move || page.get().await)));
}

async fn scrape(
    metrics: Metrics,
    pods: Option<PodReadings>,
    hardware: Hardware,
    inbox: Inbox,
) -> Option<String> {
    let (reply, status) = oneshot::channel();
    inbox.send(Message::Scrape(reply));
    let status = status.await.ok()?;
    let counts = metrics.snapshot();
    let write = move || {
        let pods = pods.zip(status.details.as_ref()).map(|(pods, details)| pods.read(details));
        eniac_metrics::page(&status, &counts, pods.as_ref(), &hardware).text
            + &eniac_aws_node::metrics::page(&status, &counts).text
    };
    // The page is built on a blocking thread, because reading a network device's counters waits for its firmware.
    tokio::task::spawn_blocking(write).await.ok()
}

/// Listens at `address`. A wildcard address of either family listens on both IPv4 and IPv6 if the kernel has IPv6, as
/// it does in Go programs such as aws-node.
fn bind(mut address: SocketAddr) -> io::Result<TcpListener> {
    let socket = match TcpSocket::new_v6() {
        Ok(socket) if address.ip().is_unspecified() => {
            setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
            address.set_ip(Ipv6Addr::UNSPECIFIED.into());
            socket
        }
        socket if address.is_ipv6() => socket?,
        _ => TcpSocket::new_v4()?,
    };
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
