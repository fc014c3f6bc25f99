//! The agent's one subscription to the kernel's link events, and what the agent does with each event.
//!
//! A change of a link or of its filters stops the flow cache on that link at once, on this thread. Everything else is
//! passed to the event loop.

use std::sync::Arc;
use std::time::{Duration, Instant};

use eniac_linux::events::{Notification, Subscription, TcChange};
use eniac_linux::{Context, Error, threads};
use eniac_model::datapath::{DriftEvent, HostEvent, Part};

use crate::cache::{SharedControl, Worker};
use crate::pin_watch::PinWatch;
use crate::pins::Pins;
use crate::policy::ThirdPartyLinkWatch;

/// The programs use the flow cache only while this thread writes a heartbeat.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long drift events are collected before they are sent together. Each pod that starts or stops causes several.
const BATCH_DELAY: Duration = Duration::from_millis(100);
/// How often the pins are checked. The kernel sends no notification when a pin is removed or a tcx link is detached.
const PIN_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub type Notify = Arc<dyn Fn(HostEvent) + Send + Sync>;

pub fn start(
    subscription: Subscription,
    pins: &Pins,
    cache: Arc<SharedControl>,
    third_party_links: Arc<ThirdPartyLinkWatch>,
    notify: Notify,
) -> Result<(), Error> {
    let listener = Listener {
        subscription,
        cache,
        third_party_links,
        notify: Arc::clone(&notify),
        batch: Vec::new(),
        batch_due: None,
    };
    threads::spawn("link-events", move || listener.run())?;
    let mut pin_watch = PinWatch::new(pins.clone());
    threads::spawn("pin-watch", move || {
        loop {
            let lost = pin_watch.find_lost();
            if !lost.is_empty() {
                notify(HostEvent::Drift(lost));
            }
            std::thread::sleep(PIN_POLL_INTERVAL);
        }
    })
}

struct Listener {
    subscription: Subscription,
    cache: Arc<SharedControl>,
    third_party_links: Arc<ThirdPartyLinkWatch>,
    notify: Notify,
    batch: Vec<DriftEvent>,
    batch_due: Option<Instant>,
}

impl Listener {
    fn run(mut self) {
        // Cached packets bypass a newly added filter until this thread handles its notification.
        threads::raise_priority();
        let mut has_failed = false;
        loop {
            let outcome = self.listen(has_failed);
            has_failed = outcome.is_err();
            self.cache.lock().record(Worker::LinkEvents, outcome);
            if has_failed {
                std::thread::sleep(HEARTBEAT_INTERVAL);
            }
        }
    }

    /// Writes the heartbeat, and handles the next notifications. After a failure the heartbeat stops until caching on
    /// every link has been suspended. So the cache expires, and cannot hide packets from a filter whose notification
    /// was missed.
    fn listen(&mut self, has_failed: bool) -> Result<(), Error> {
        if self.batch_due.take_if(|due| Instant::now() >= *due).is_some() {
            (self.notify)(HostEvent::Drift(std::mem::take(&mut self.batch)));
        }
        if has_failed {
            self.handle(Notification::Overrun)?;
        }
        self.cache.lock().write_heartbeat()?;
        let timeout =
            self.batch_due.map_or(HEARTBEAT_INTERVAL, |due| due.saturating_duration_since(Instant::now()));
        // `poll` counts whole milliseconds, and would return at once for less.
        let received = self.subscription.receive(timeout.max(Duration::from_millis(1)));
        for notification in received.context("read notifications of links and filters")? {
            self.handle(notification)?;
        }
        Ok(())
    }

    fn handle(&mut self, notification: Notification) -> Result<(), Error> {
        if let Some(drift) = drift_of(notification) {
            self.batch.push(match drift {
                // The event loop repairs single links only if they are ENIs or pods' veths.
                DriftEvent::OnLink(link, Part::Filter) | DriftEvent::NewFilter(link)
                    if self.third_party_links.has_programs(link) =>
                {
                    DriftEvent::OnNode
                }
                drift => drift,
            });
            self.batch_due.get_or_insert_with(|| Instant::now() + BATCH_DELAY);
        }
        match notification {
            Notification::Link { link, mac, .. } => {
                let suspended = self.cache.suspend(Some(link));
                if let Some(mac) = mac {
                    (self.notify)(HostEvent::LinkChanged(mac));
                }
                if self.third_party_links.needs_sync(link) {
                    (self.notify)(HostEvent::ThirdPartyLinkChanged);
                }
                suspended
            }
            Notification::Tc { link, .. } => self.cache.suspend(link),
            Notification::Overrun => {
                if self.third_party_links.is_active() {
                    (self.notify)(HostEvent::ThirdPartyLinkChanged);
                }
                self.cache.suspend(None)
            }
            _ => Ok(()),
        }
    }
}

fn drift_of(notification: Notification) -> Option<DriftEvent> {
    let (link, part) = match notification {
        // The kernel removes the IPv4 routes of a link that goes down, and sends no notification for them: see
        // `skip_notify_on_dev_down` in Documentation/networking/ip-sysctl.rst.
        Notification::Link { link, has_gone_down: true, .. } => (Some(link), Part::Link),
        Notification::Tc { link, change: TcChange::FilterAdded } => return link.map(DriftEvent::NewFilter),
        Notification::Tc { link, change: TcChange::Removed } => (link, Part::Filter),
        Notification::AddressRemoved { link } => (link, Part::Address),
        Notification::RouteRemoved { link } => (link, Part::Route),
        Notification::RuleRemoved => (None, Part::Rule),
        Notification::SysctlChanged { link } => (link, Part::Sysctl),
        Notification::Overrun => return Some(DriftEvent::Unknown),
        Notification::Link { .. } | Notification::Tc { .. } => return None,
    };
    Some(link.map_or(DriftEvent::OnNode, |link| DriftEvent::OnLink(link, part)))
}
