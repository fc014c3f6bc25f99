//! The maps `direct_control` and `direct_exceptions`, and the state that the direct path's threads share.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use eniac_common::{DirectControl, Exception};
use eniac_linux::{Context, Error};
use eniac_model::service::ServiceUpdate;

use super::services::{Freshness, Services};
use crate::clock;
use crate::pins::Pins;
use crate::typed_map::TypedMap;

/// How long new flows take the direct path after the agent's last heartbeat.
const HEARTBEAT_LIFETIME: Duration = Duration::from_millis(1500);

pub struct Shared {
    control: Mutex<Control>,
    /// This has a lock of its own, so that a large update does not delay a pause.
    services: Mutex<Services>,
}

pub struct Control {
    map: TypedMap<u32, DirectControl>,
    exception_map: TypedMap<u32, Exception>,
    written: DirectControl,
    /// How many changes of the node's rules have been notified, and how many had been when the rules were last read.
    changes: u64,
    changes_read: Option<u64>,
    is_stopped: bool,
    pub exceptions: Vec<Exception>,
    pub released: u64,
    pub failure: Option<String>,
}

impl Shared {
    pub fn open(pins: &Pins) -> Result<Self, Error> {
        let mut control = Control {
            map: TypedMap::open(pins, "direct_control")?,
            exception_map: TypedMap::open(pins, "direct_exceptions")?,
            written: DirectControl::default(),
            changes: 0,
            changes_read: None,
            is_stopped: false,
            exceptions: Vec::new(),
            released: 0,
            failure: None,
        };
        control.write(DirectControl { is_enabled: true, ..DirectControl::default() })?;
        Ok(Self { control: Mutex::new(control), services: Mutex::new(Services::open(pins)?) })
    }

    pub fn control(&self) -> MutexGuard<'_, Control> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn services(&self) -> MutexGuard<'_, Services> {
        self.services.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether the update may affect open flows.
    pub fn update_services(&self, update: ServiceUpdate) -> bool {
        let mut services = self.services();
        let affects_flows = services.update(update);
        let has_current_services = services.freshness == Freshness::Current;
        drop(services);
        let mut control = self.control();
        let updated = DirectControl { has_current_services, ..control.written };
        if let Err(error) = control.write(updated) {
            tracing::warn!("{error}");
        }
        affects_flows
    }
}

impl Control {
    /// Leaves new flows to the stack path until the rules have been read again.
    pub fn pause(&mut self) -> Result<(), Error> {
        self.changes += 1;
        self.close()
    }

    /// Leaves new flows to the stack path until the next heartbeat.
    pub fn close(&mut self) -> Result<(), Error> {
        self.write(DirectControl { open_until_ns: 0, ..self.written })
    }

    pub fn stop(&mut self) -> Result<(), Error> {
        self.is_stopped = true;
        self.pause()
    }

    /// Returns a number to pass to [`Self::mark_read`] if the rules have changed since they were last read.
    pub fn unread_changes(&self) -> Option<u64> {
        (self.changes_read != Some(self.changes)).then_some(self.changes)
    }

    pub fn mark_read(&mut self, changes: u64) {
        self.changes_read = Some(changes);
    }

    pub fn knows_rules(&self) -> bool {
        self.changes_read.is_some() && self.failure.is_none()
    }

    /// New flows must be paused, and no packet may still be reading the exceptions.
    pub fn set_exceptions(&mut self, exceptions: Vec<Exception>) -> Result<(), Error> {
        // If a write fails, the next call must not find the list unchanged.
        self.exceptions.clear();
        for (index, exception) in (0..).zip(&exceptions) {
            self.exception_map.replace(&index, exception).context("write the map direct_exceptions")?;
        }
        self.write(DirectControl { exceptions: exceptions.len() as u32, ..self.written })?;
        self.exceptions = exceptions;
        Ok(())
    }

    /// Lets new flows take the direct path for a while longer, unless the rules have changed since they were read.
    pub fn write_heartbeat(&mut self) -> Result<(), Error> {
        if self.is_stopped || self.unread_changes().is_some() {
            return Ok(());
        }
        let open_until_ns = (clock::monotonic()? + HEARTBEAT_LIFETIME).as_nanos() as u64;
        self.write(DirectControl { open_until_ns, ..self.written })
    }

    pub fn set_udp_timeout_excess(&mut self, udp_timeout_excess: u16) -> Result<(), Error> {
        self.write(DirectControl { udp_timeout_excess, ..self.written })
    }

    fn write(&mut self, control: DirectControl) -> Result<(), Error> {
        if control != self.written {
            self.map.replace(&0, &control).context("write the map direct_control")?;
            self.written = control;
        }
        Ok(())
    }
}
