//! Hearing when the host undoes something, and counting what is put back.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use rtnetlink::packet_core::NlasIterator;
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use crate::error::{Doing, Error};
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
const NETCONFA_IFINDEX: u16 = 1;
const ROUTE_HEADER_LEN: usize = 12;
const NETCONF_HEADER_LEN: usize = 4;

/// A kind of thing that eniac keeps in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Address,
    Filter,
    Link,
    Route,
    Rule,
    Sysctl,
}

impl Part {
    const ALL: [Self; 6] = [Self::Address, Self::Filter, Self::Link, Self::Route, Self::Rule, Self::Sysctl];

    pub fn label(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Filter => "filter",
            Self::Link => "link",
            Self::Route => "route",
            Self::Rule => "rule",
            Self::Sysctl => "sysctl",
        }
    }
}

/// How often each part had to be changed.
#[derive(Clone, Debug, Default)]
pub struct Changes(BTreeMap<Part, u64>);

impl Changes {
    pub(crate) fn of(part: Part, has_changed: bool) -> Self {
        Self(has_changed.then_some((part, 1)).into_iter().collect())
    }

    pub(crate) fn note(&mut self, part: Part, has_changed: bool) {
        if has_changed {
            *self.0.entry(part).or_default() += 1;
        }
    }

    /// Takes changes that were made to something which had been in order.
    pub(crate) fn add_repairs(&mut self, changes: Self, place: &str) {
        for (part, count) in changes.0 {
            tracing::warn!(place, part = part.label(), "put back what something had undone");
            *self.0.entry(part).or_default() += count;
        }
    }

    pub fn by_part(&self) -> impl Iterator<Item = (Part, u64)> {
        Part::ALL.into_iter().map(|part| (part, self.0.get(&part).copied().unwrap_or(0)))
    }
}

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

pub struct Disturbances(RawNetlink);

impl Disturbances {
    pub fn subscribe() -> Result<Self, Error> {
        RawNetlink::subscribe(NETLINK_ROUTE, &GROUPS).map(Self).doing("watch routes, filters and sysctls")
    }

    /// Blocks until there is one, and returns it with those of the following `period`.
    pub fn gather(&self, period: Duration) -> io::Result<Vec<Disturbance>> {
        let mut heard = Vec::new();
        while heard.is_empty() {
            self.receive(&mut heard)?;
        }
        let end = Instant::now() + period;
        while let Some(left) = end.checked_duration_since(Instant::now())
            && poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], left.as_millis() as u16)
                .unwrap_or(0)
                > 0
        {
            self.receive(&mut heard)?;
        }
        Ok(heard)
    }

    fn receive(&self, heard: &mut Vec<Disturbance>) -> io::Result<()> {
        match self.0.receive(|kind, body| heard.extend(read(kind, body))) {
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
