//! Hearing when the host undoes something.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::notification::{self, Disturbance};
use super::pins::PinWatch;
use crate::error::{Doing, Error};
use crate::pins::Pins;
use crate::raw_netlink::RawNetlink;

const GROUPS: [u32; 9] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
    libc::RTNLGRP_IPV4_RULE,
    libc::RTNLGRP_IPV6_RULE,
    libc::RTNLGRP_IPV4_NETCONF,
    libc::RTNLGRP_IPV6_NETCONF,
];
/// Nothing announces a detached link.
const PIN_PERIOD: Duration = Duration::from_millis(500);

pub struct Disturbances {
    socket: RawNetlink,
    pins: PinWatch,
    next_look: Instant,
}

impl Disturbances {
    pub fn subscribe() -> Result<Self, Error> {
        let socket =
            RawNetlink::subscribe(NETLINK_ROUTE, &GROUPS).doing("watch routes, filters and sysctls")?;
        Ok(Self { socket, pins: PinWatch::new(Pins::of_this_release()?), next_look: Instant::now() })
    }

    /// Blocks until there is one, and returns it with those of the following `period`.
    pub fn gather(&mut self, period: Duration) -> io::Result<Vec<Disturbance>> {
        let mut heard = Vec::new();
        while heard.is_empty() {
            if !self.receive_before(self.next_look, &mut heard)? {
                heard.extend(self.pins.look());
                self.next_look = Instant::now() + PIN_PERIOD;
            }
        }
        let end = Instant::now() + period;
        while self.receive_before(end, &mut heard)? {}
        Ok(heard)
    }

    /// Returns false once the time is up.
    fn receive_before(&self, end: Instant, heard: &mut Vec<Disturbance>) -> io::Result<bool> {
        let Some(left) = end.checked_duration_since(Instant::now()) else { return Ok(false) };
        let mut socket = [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)];
        if poll(&mut socket, left.as_millis() as u16).unwrap_or(0) == 0 {
            return Ok(false);
        }
        self.receive(heard).map(|()| true)
    }

    fn receive(&self, heard: &mut Vec<Disturbance>) -> io::Result<()> {
        match self.socket.receive(|kind, body| heard.extend(notification::read(kind, body))) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => heard.push(Disturbance::Unknown),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            received => received?,
        }
        Ok(())
    }
}
