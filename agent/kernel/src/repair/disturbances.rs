//! Hearing when the host undoes something.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use rtnetlink::packet_core::NlasIterator;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::Part;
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
const NETCONFA_IFINDEX: u16 = 1;
const ROUTE_HEADER_LEN: usize = 12;
const NETCONF_HEADER_LEN: usize = 4;

/// Something has changed that may have been eniac's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Disturbance {
    /// On the link of this ifindex.
    On(u32, Part),
    /// On the link of this ifindex. It may be eniac's own, or hide packets from that.
    NewFilter(u32),
    OfNode,
    /// Notifications were lost.
    Unknown,
}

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
        match self.socket.receive(|kind, body| heard.extend(read(kind, body))) {
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => heard.push(Disturbance::Unknown),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            received => received?,
        }
        Ok(())
    }
}

fn read(kind: u16, body: &[u8]) -> Option<Disturbance> {
    let word = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
    let attribute = |header: usize, wanted| {
        let mut all = NlasIterator::new(body.get(header..)?).map_while(Result::ok);
        Some(u32::from_ne_bytes(*all.find(|it| it.kind() == wanted)?.value().first_chunk()?))
    };
    let (part, link) = match kind {
        // Its flags, and those that have changed. A link that goes down loses its routes unannounced.
        libc::RTM_NEWLINK if !word(8)? & word(12)? & libc::IFF_UP as u32 != 0 => (Part::Link, word(4)),
        libc::RTM_DELADDR => (Part::Address, word(4)),
        libc::RTM_NEWTFILTER => return word(4).map(Disturbance::NewFilter),
        libc::RTM_DELQDISC | libc::RTM_DELTFILTER => (Part::Filter, word(4)),
        libc::RTM_DELROUTE => (Part::Route, attribute(ROUTE_HEADER_LEN, libc::RTA_OIF)),
        libc::RTM_DELRULE => (Part::Rule, None),
        libc::RTM_NEWNETCONF => (Part::Sysctl, attribute(NETCONF_HEADER_LEN, NETCONFA_IFINDEX)),
        _ => return None,
    };
    // `all` and `default` have negative indexes, and IPv6 puts a blackhole on the loopback, whose index is 1.
    Some(
        link.filter(|index| index.cast_signed() > 1)
            .map_or(Disturbance::OfNode, |it| Disturbance::On(it, part)),
    )
}
