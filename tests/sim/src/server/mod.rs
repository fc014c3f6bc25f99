//! Runs a lab's *server*, its one long-lived process. The server builds the lab, keeps the nodes' mount
//! namespaces open, and serves EC2, IMDS and kubelet's PodResources API.

mod control;
mod http;
mod kubelet;
mod nodes;
mod simulation;
mod sysfs;

use std::fs;
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

use nodes::Nodes;
use simulation::Simulation;
use sysfs::Sysfs;

use crate::lab::Lab;
use crate::vpc::Vpc;

/// The size of the thread pool. Every EC2 call that the `latency` or `hold-reply` fault delays blocks a
/// thread, and IMDS must still get a thread.
const MAX_BLOCKING_THREADS: usize = 8192;

pub fn run(lab: &Lab) -> Result<()> {
    let config = lab.config()?;
    let cloud = config.launch()?;
    let vpc = Vpc::build(lab, &cloud)?;
    // From here on, no thread of this process is in the real machine's network namespace.
    vpc.switch().enter()?;
    let instances = cloud.instances.clone();
    let simulation = Arc::new(Simulation::new(cloud, vpc, Sysfs::new(lab))?);

    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let nodes = Nodes::boot(lab.clone(), config, simulation.clone(), runtime.handle().clone())?;
    let _context = runtime.enter();
    instances.into_iter().try_for_each(|instance| kubelet::serve(lab, instance, simulation.clone()))?;

    // `up` treats the lab as built once the socket exists, so the socket gets its name only after it is
    // listening.
    let temporary_path = lab.socket().with_extension("new");
    let commands = UnixListener::bind(&temporary_path).context("cannot open the control socket")?;
    fs::rename(temporary_path, lab.socket())?;
    let for_timers = simulation.clone();
    thread::spawn(move || for_timers.run_timers());
    thread::spawn(move || control::serve(&commands, &simulation, &nodes));
    runtime.block_on(std::future::pending())
}
