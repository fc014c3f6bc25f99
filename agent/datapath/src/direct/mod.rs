//! The agent's part of the direct path. `docs/internals/direct-path.md` describes the design.
//!
//! - [`rules`] turns the node's rules into *exceptions*: the traffic that must take the stack path.
//! - [`watcher`] pauses new direct flows as soon as a rule changes, and [`manager`] then reads the rules again.
//! - [`review`] finds the open flows that may no longer be direct, and [`release`] gives them to conntrack.
//! - [`services`] writes the Services' endpoints to the maps.

mod control;
pub(crate) mod exceptions;
mod links;
mod manager;
mod release;
mod review;
mod rules;
mod scanner;
mod services;
mod stack_flows;
mod watcher;

use std::sync::{Arc, mpsc};

use eniac_common::DirectControl;
use eniac_linux::{Context, Error, in_flight, threads};
use eniac_model::Problem;
use eniac_model::datapath::DatapathStats;
use eniac_model::service::ServiceUpdate;

use self::control::Shared;
use self::manager::{Manager, Message};
use self::release::Releaser;
pub(crate) use self::stack_flows::StackFlows;
use self::watcher::Watcher;
use crate::cache::SharedControl;
use crate::pins::Pins;
use crate::typed_map::TypedMap;

pub(crate) struct DirectPath {
    pins: Pins,
    shared: Arc<Shared>,
    manager: mpsc::Sender<Message>,
}

impl DirectPath {
    /// Starts the threads. No new flow is direct until they have read the node's rules.
    pub fn start(pins: &Pins, veth_prefix: &str, cache: Arc<SharedControl>) -> Result<Self, Error> {
        let shared = Arc::new(Shared::open(pins)?);
        let (sender, messages) = mpsc::channel();
        // The subscriptions must exist before the rules are first read, or a change in between would be missed.
        let watcher = Watcher::open(pins, Arc::clone(&shared), sender.clone())?;
        let manager = Manager::open(pins, veth_prefix, Arc::clone(&shared), cache)?;
        threads::spawn("direct-watcher", move || watcher.run())?;
        threads::spawn("direct-manager", move || manager.run(&messages))?;
        Ok(Self { pins: pins.clone(), shared, manager: sender })
    }

    pub fn update_services(&self, update: ServiceUpdate) {
        if self.shared.update_services(update) {
            // The manager runs until the process ends.
            let _ = self.manager.send(Message::ReviewFlows);
        }
    }

    pub fn add_stats(&self, stats: &mut DatapathStats) {
        let (control, services) = (self.shared.control(), self.shared.services());
        let status = &mut stats.direct_path;
        status.enabled = stats.flow_cache.enabled && control.knows_rules();
        status.service_ports = services.served_ports();
        status.exceptions = control.exceptions.iter().map(exceptions::describe).collect();
        status.released = control.released;
        let failures = control.failure.iter().chain(&services.failure);
        stats.notices.extend(failures.map(|failure| {
            Problem::new(
                format!("flows take the stack path and not the direct path, since eniac {failure}"),
                "Only performance is affected. If this lasts, set ENIAC_DIRECT_PATH=off.",
            )
        }));
    }
}

/// Without the agent, a new rule would not reach the direct flows, so an agent that stops in order releases them.
impl Drop for DirectPath {
    fn drop(&mut self) {
        let stopped = self.shared.control().stop();
        if let Err(error) = stopped.and_then(|()| release_all(&self.pins)) {
            tracing::warn!("{error}");
        }
    }
}

/// Gives every direct flow to conntrack, and stops the programs from looking for such flows. No agent may be keeping the
/// direct path open.
pub(crate) fn turn_off(pins: &Pins) -> Result<(), Error> {
    // An interrupted start or removal may have left no such map, and then there are no direct flows.
    let Ok(map) = TypedMap::<u32, DirectControl>::open(pins, "direct_control") else { return Ok(()) };
    let Some(control) =
        map.get(&0).context("read the map direct_control")?.filter(|control| control.is_enabled)
    else {
        return Ok(());
    };
    let write = |control| map.replace(&0, &control).context("write the map direct_control");
    write(DirectControl { open_until_ns: 0, ..control })?;
    release_all(pins)?;
    write(DirectControl::default())
}

fn release_all(pins: &Pins) -> Result<(), Error> {
    in_flight::await_packets();
    let releaser = Releaser::open(pins)?;
    releaser.release(releaser.direct_flows(|_, _| true)?).map(drop)
}
