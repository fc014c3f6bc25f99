//! The thread that pauses new direct flows when the kernel reports a change of nftables or of the IPsec policies. It also
//! passes the programs' requests on to the manager.

use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use eniac_linux::netfilter::nftables;
use eniac_linux::raw_netlink::RawNetlink;
use eniac_linux::{Context, Error, threads};
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::control::Shared;
use super::manager::Message;
use crate::from_bytes::from_bytes;
use crate::ipsec::xfrm;
use crate::pins::Pins;
use crate::policy::FALLBACK_TABLE;

const RETRY_DELAY: Duration = Duration::from_millis(250);

pub struct Watcher {
    nftables: Option<RawNetlink>,
    xfrm: Option<RawNetlink>,
    requests: RingBuf<MapData>,
    shared: Arc<Shared>,
    manager: mpsc::Sender<Message>,
}

impl Watcher {
    pub fn open(pins: &Pins, shared: Arc<Shared>, manager: mpsc::Sender<Message>) -> Result<Self, Error> {
        Ok(Self {
            nftables: nftables::subscribe().context("watch the nftables rules")?,
            xfrm: xfrm::subscribe_to_policies().context("watch IPsec policies")?,
            requests: pins.open_as("direct_requests")?,
            shared,
            manager,
        })
    }

    /// A failure to send is ignored, since the manager runs until the process ends.
    pub fn run(mut self) {
        // New flows bypass a new rule until this thread handles its notification.
        threads::raise_priority();
        loop {
            if self.wait_for_change() {
                if let Err(error) = self.shared.control().pause() {
                    tracing::warn!("{error}");
                }
                let _ = self.manager.send(Message::RulesChanged);
            }
            while let Some(request) = self.requests.next() {
                let _ = from_bytes(&request).map(|key| self.manager.send(Message::Release(key)));
            }
        }
    }

    /// Blocks until a notification or a request arrives. Returns whether any rule may have changed.
    fn wait_for_change(&self) -> bool {
        // Network policy's own table changes with each pod, and affects only links that no direct flow uses.
        let is_foreign: fn(u16, &[u8]) -> bool =
            |kind, body| nftables::changed_table(kind, body).is_some_and(|table| table != FALLBACK_TABLE);
        let sources = [(&self.nftables, is_foreign), (&self.xfrm, |_, _| true)];
        let sources: Vec<_> = sources
            .into_iter()
            .filter_map(|(socket, is_change)| Some((socket.as_ref()?, is_change)))
            .collect();
        let descriptors = sources.iter().map(|(socket, _)| socket.as_fd()).chain([self.requests.as_fd()]);
        let mut polled: Vec<_> =
            descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN)).collect();
        let _ = poll(&mut polled, PollTimeout::NONE);

        let mut has_changed = false;
        for ((socket, is_change), _) in
            sources.iter().zip(&polled).filter(|(_, polled)| polled.any() == Some(true))
        {
            let mut received = socket.receive(|kind, body| has_changed |= is_change(kind, body));
            // The rules are about to be read as a whole, so the other notifications add nothing.
            if has_changed || received.is_err() {
                has_changed = true;
                received = socket.discard_waiting();
            }
            if received.is_err_and(|error| error.raw_os_error() != Some(libc::ENOBUFS)) {
                std::thread::sleep(RETRY_DELAY);
            }
        }
        has_changed
    }
}
