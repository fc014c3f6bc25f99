//! Stopping the cache on a link the moment that it, or a qdisc or filter on it, changes.

use std::io;
use std::os::fd::AsFd;

use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};
use rtnetlink::sys::protocols::NETLINK_ROUTE;

use super::gate::{Shared, Worker};
use crate::error::{Doing, Error};
use crate::raw_netlink::RawNetlink;
use crate::threads;

const HEARTBEAT_MS: u16 = 250;
/// What a filter of a block that several links share has in place of a link's index.
const SHARED_BLOCK: u32 = u32::MAX;

pub fn subscribe() -> io::Result<RawNetlink> {
    RawNetlink::subscribe(NETLINK_ROUTE, &[libc::RTNLGRP_LINK, libc::RTNLGRP_TC])
}

/// On a failure the sign of life is withheld, so the cache lapses rather than hide packets from a filter.
pub fn run(notifications: &RawNetlink, shared: &Shared) {
    // Until this thread runs, a new filter misses packets.
    threads::raise_priority();
    let mut has_failed = false;
    loop {
        let caught_up = if has_failed { shared.distrust(None) } else { Ok(()) };
        let outcome =
            caught_up.and_then(|()| shared.lock().attend()).and_then(|()| listen(notifications, shared));
        has_failed = outcome.is_err();
        shared.lock().note(Worker::Guard, outcome);
        if has_failed {
            std::thread::sleep(std::time::Duration::from_millis(HEARTBEAT_MS.into()));
        }
    }
}

fn listen(notifications: &RawNetlink, shared: &Shared) -> Result<(), Error> {
    if poll(&mut [PollFd::new(notifications.as_fd(), PollFlags::POLLIN)], HEARTBEAT_MS).unwrap_or(0) == 0 {
        return Ok(());
    }
    let mut links = Vec::new();
    // Messages about links and about tc both have the index here. Parsing the rest could only lose one.
    let index = |body: &[u8]| Some(u32::from_ne_bytes(*body.get(4..)?.first_chunk()?));
    match notifications.receive(|_, body| links.push(index(body).filter(|index| *index != SHARED_BLOCK))) {
        Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => links.push(None),
        received => received.doing("read notifications of links and filters")?,
    }
    links.into_iter().try_for_each(|link| shared.distrust(link))
}
