//! The thread that keeps the direct path open for as long as it knows the node's rules, and releases the flows that may
//! no longer be direct.

use std::collections::HashSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use eniac_common::{Address, Exception, Flow};
use eniac_linux::{Error, in_flight};

use super::control::Shared;
use super::exceptions;
use super::links::UsableLinks;
use super::release::Releaser;
use super::review::{Review, Verdict};
use super::rules::Findings;
use super::scanner::Scanner;
use super::stack_flows::{self, StackFlows};
use crate::cache::SharedControl;
use crate::pins::Pins;
use crate::synced_map::SyncedMap;

/// How often the heartbeat is written, and the links and the tables of legacy iptables are checked.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);
/// After a pass, the thread rests for this multiple of the pass's duration, but at most for `MAX_REST`. That limits its
/// CPU time while the rules or the Services keep changing.
const REST_FACTOR: u32 = 2;
const MAX_REST: Duration = Duration::from_millis(250);

pub enum Message {
    RulesChanged,
    ReviewFlows,
    /// The programs ask that the flow with this key be released.
    Release(Flow),
}

pub struct Manager {
    shared: Arc<Shared>,
    cache: Arc<SharedControl>,
    scanner: Scanner,
    links: UsableLinks,
    kube_proxy_map: SyncedMap<Address, u32>,
    kube_proxy_addresses: HashSet<Address>,
    releaser: Releaser,
    stack_flows: StackFlows,
    needs_review: bool,
    next_sweep: Instant,
}

impl Manager {
    pub fn open(
        pins: &Pins,
        veth_prefix: &str,
        shared: Arc<Shared>,
        cache: Arc<SharedControl>,
    ) -> Result<Self, Error> {
        Ok(Self {
            shared,
            cache,
            scanner: Scanner::new(veth_prefix),
            links: UsableLinks::default(),
            kube_proxy_map: SyncedMap::open(pins, "kube_proxy_addresses")?,
            kube_proxy_addresses: HashSet::new(),
            releaser: Releaser::open(pins)?,
            stack_flows: StackFlows::open(pins)?,
            // The rules may have changed while no agent ran.
            needs_review: true,
            next_sweep: Instant::now(),
        })
    }

    pub fn run(mut self, messages: &mpsc::Receiver<Message>) {
        let mut requests = Vec::new();
        loop {
            let began = Instant::now();
            let outcome = self.run_pass(std::mem::take(&mut requests));
            self.shared.control().failure = outcome.err().map(|error| error.to_string());
            std::thread::sleep((began.elapsed() * REST_FACTOR).min(MAX_REST));
            let first = messages.recv_timeout(POLL_INTERVAL.saturating_sub(began.elapsed()));
            for message in first.into_iter().chain(messages.try_iter()) {
                match message {
                    Message::RulesChanged => {}
                    Message::ReviewFlows => self.needs_review = true,
                    Message::Release(key) => requests.push(key),
                }
            }
        }
    }

    fn run_pass(&mut self, requests: Vec<Flow>) -> Result<(), Error> {
        self.needs_review |= self.links.refresh(&self.cache.lock());
        let read = self.read_rules();
        if read.is_ok() {
            self.shared.control().write_heartbeat()?;
        }
        self.release(requests)?;
        if self.needs_review {
            self.review_flows()?;
            self.needs_review = false;
        }
        if Instant::now() >= self.next_sweep {
            self.next_sweep = Instant::now() + SWEEP_INTERVAL;
            let excess = stack_flows::timeout_excess();
            self.shared.control().set_udp_timeout_excess(excess)?;
            self.stack_flows.sweep(excess)?;
        }
        read
    }

    /// Reads the rules that may have changed. If that fails, any rule may be there, so no flow stays direct.
    fn read_rules(&mut self) -> Result<(), Error> {
        let changes = self.shared.control().unread_changes();
        let scanned = self.scanner.scan(changes.is_some(), self.links.eni_names());
        let outcome = scanned.and_then(|findings| findings.map_or(Ok(()), |findings| self.apply(findings)));
        let mut control = self.shared.control();
        match (&outcome, changes) {
            (Ok(()), Some(changes)) => control.mark_read(changes),
            (Ok(()), None) => {}
            (Err(_), _) => {
                control.pause()?;
                drop(control);
                self.set_exceptions(vec![exceptions::everything("the node's rules cannot be read")])?;
            }
        }
        outcome
    }

    fn apply(&mut self, Findings { exceptions, kube_proxy_addresses }: Findings) -> Result<(), Error> {
        if kube_proxy_addresses != self.kube_proxy_addresses || self.kube_proxy_addresses.is_empty() {
            self.kube_proxy_map.sync(kube_proxy_addresses.iter().map(|address| (*address, 0)), |_| false)?;
            self.needs_review |= !kube_proxy_addresses.is_subset(&self.kube_proxy_addresses);
            self.kube_proxy_addresses = kube_proxy_addresses;
        }
        self.set_exceptions(exceptions::condense(exceptions))
    }

    fn set_exceptions(&mut self, exceptions: Vec<Exception>) -> Result<(), Error> {
        let mut control = self.shared.control();
        if control.exceptions == exceptions {
            return Ok(());
        }
        // No notification announces a change of legacy iptables, so new flows may not be paused yet.
        control.close()?;
        drop(control);
        in_flight::await_packets();
        self.needs_review = true;
        self.shared.control().set_exceptions(exceptions)
    }

    fn review_flows(&mut self) -> Result<(), Error> {
        // A flow that is being opened under the old state must be in the table before that is read.
        in_flight::await_packets();
        let exceptions = self.shared.control().exceptions.clone();
        let services = self.shared.services().udp_endpoints();
        let review = Review {
            exceptions: &exceptions,
            links: &self.links,
            services: &services,
            kube_proxy_addresses: &self.kube_proxy_addresses,
        };
        let mut obsolete = Vec::new();
        let keys = self.releaser.direct_flows(|key, record| {
            let verdict = review.verdict(key, record);
            obsolete.extend((verdict == Verdict::Remove).then_some(*key));
            verdict == Verdict::Release
        })?;
        let has_changes = !keys.is_empty() || !obsolete.is_empty();
        let outcome = self.releaser.remove(&obsolete).and_then(|()| self.release(keys));
        let mut cache = self.cache.lock();
        if has_changes {
            cache.invalidate_entries()?;
        }
        outcome?;
        self.links.note_review(&mut cache);
        Ok(())
    }

    fn release(&self, keys: Vec<Flow>) -> Result<(), Error> {
        let released = self.releaser.release(keys)?;
        self.shared.control().released += released;
        Ok(())
    }
}
