//! Watches objects with kube-runtime, and reports each object that changes.
//!
//! An *outage* of a kind of object is a problem because of which the agent's objects of that kind may be out of date or
//! missing. `ClusterEvent::Outage` reports an outage, or with `None` its end.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use eniac_model::Problem;
use eniac_model::cluster::{ClusterEvent, Kind};
use eniac_model::policy::PolicyKind;
use futures::StreamExt;
use http::{StatusCode, Uri};
use kube::core::{ApiResource, DynamicObject, GroupVersionKind};
use kube::runtime::watcher::{self, Event, watcher};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::api::{Api, Failure, REQUEST_TIMEOUT};
use crate::backoff::{backoff, wait};
use crate::known::Known;
use crate::node_view::NodeView;
use crate::services::HEADLESS_LABEL;
use crate::slim::{
    ClusterPolicies, EksClusterPolicies, EndpointSlices, EniConfigs, Namespaces, NetworkPolicies, Nodes,
    PeerNodes, PeerPods, Pods, ResourceKind, Services, Slim,
};

/// The range from which each watch request's timeout is chosen at random. A connection that has died silently is also
/// detected at that timeout.
const WATCH_SECONDS: std::ops::Range<u32> = 120..180;
/// The same for Services and EndpointSlices. kube-runtime waits 5 s longer, and kube-proxy detects such a connection
/// within 45 s.
const SERVICE_WATCH_SECONDS: std::ops::Range<u32> = 30..40;
/// kube-runtime does not report that a watch has begun. So an outage ends when no error has followed a list for this long.
const RECOVERY_DELAY: Duration = Duration::from_secs(1);
/// A watch that has lasted this long resets the backoff.
const STABLE_AFTER: Duration = Duration::from_secs(30);
/// The most requests that one watch may make in a period. kube-runtime renews an ended watch at once, so the limit
/// protects a server or proxy that ends every watch immediately.
const MAX_WATCH_REQUESTS: (u64, Duration) = (3, Duration::from_secs(3));
/// The same limit for a watch of a numerous kind, whose list takes a request for every 500 objects.
const MAX_PAGE_REQUESTS: (u64, Duration) = (20, Duration::from_secs(1));
/// How often a kind of policy without a CRD is asked for, if the CRD cannot be watched.
const CRD_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A new CRD takes a few seconds to be served. After this many attempts, it is taken to serve other versions only.
const MAX_MISSING_VERSION_COUNT: u32 = 6;

/// The watches. Those that do not run on demand run until the process ends.
pub struct Watches {
    /// Each message holds the changes of one watch event, or of one list.
    pub changes: mpsc::UnboundedReceiver<Vec<ClusterEvent>>,
    /// Takes the kinds that network policy needs now, of `PeerPod` and `PeerNode`.
    pub on_demand: mpsc::UnboundedSender<BTreeSet<Kind>>,
    pub(crate) node: watch::Receiver<Option<NodeView>>,
    /// The kinds that a starting agent waits for.
    kinds: Vec<Kind>,
}

/// What to watch besides the Node, its Pods, the ENIConfigs and the Namespaces.
#[derive(Clone, Copy, Debug, Default)]
pub struct OptionalWatches {
    pub policies: bool,
    pub services: bool,
}

impl Watches {
    /// `remembered_eniconfigs` names the ENIConfigs that the caller knows from an earlier run. Those that no longer
    /// exist are reported as deleted.
    pub fn start(
        api: &Api,
        node_name: &str,
        remembered_eniconfigs: Vec<String>,
        optional: OptionalWatches,
    ) -> Self {
        let (sender, changes) = mpsc::unbounded_channel();
        let (node_sender, node) = watch::channel(None);
        let output = Output { changes: sender, node: node_sender, node_name: node_name.into() };
        // The API server finds a node's pods in its cache by an index. In etcd it would read every pod of the cluster.
        let pods_config =
            watcher::Config::default().fields(&format!("spec.nodeName={node_name}")).any_semantic();
        let node_config = watcher::Config::default().fields(&format!("metadata.name={node_name}"));
        tokio::spawn(Watch::<Nodes>::new(api, node_config, &output, Vec::new()).run());
        tokio::spawn(Watch::<Pods>::new(api, pods_config, &output, Vec::new()).run());
        tokio::spawn(
            Watch::<EniConfigs>::new(api, watcher::Config::default(), &output, remembered_eniconfigs).run(),
        );
        tokio::spawn(Watch::<Namespaces>::new(api, unpaged(), &output, Vec::new()).run());
        let mut kinds = vec![Kind::Node, Kind::EniConfig, Kind::Pod, Kind::Namespace];
        if optional.services {
            let paged = watcher::Config::default();
            tokio::spawn(Watch::<Services>::new(api, paged.clone(), &output, Vec::new()).run());
            let not_headless = paged.labels(&format!("!{HEADLESS_LABEL}"));
            tokio::spawn(Watch::<EndpointSlices>::new(api, not_headless, &output, Vec::new()).run());
        }
        if optional.policies {
            tokio::spawn(Watch::<NetworkPolicies>::new(api, unpaged(), &output, Vec::new()).run());
            tokio::spawn(Watch::<ClusterPolicies>::new(api, unpaged(), &output, Vec::new()).run());
            tokio::spawn(Watch::<EksClusterPolicies>::new(api, unpaged(), &output, Vec::new()).run());
            kinds.extend(PolicyKind::ALL.map(Kind::Policy));
        }
        let (on_demand, demands) = mpsc::unbounded_channel();
        tokio::spawn(watch_on_demand(api.clone(), output, demands));
        Self { changes, on_demand, node, kinds }
    }

    /// Returns the changes until every watch has listed its objects or failed, or until `limit` has passed.
    pub async fn first_changes(&mut self, limit: Duration) -> Vec<ClusterEvent> {
        let unanswered = Problem::new("the API server has not answered yet", "Wait a few seconds.");
        let mut awaited = self.kinds.clone();
        let mut events: Vec<_> =
            awaited.iter().map(|kind| ClusterEvent::Outage(*kind, Some(unanswered.clone()))).collect();
        let collect = async {
            while !awaited.is_empty()
                && let Some(changes) = self.changes.recv().await
            {
                for change in &changes {
                    if let ClusterEvent::Outage(answered, _) = change {
                        awaited.retain(|kind| kind != answered);
                    }
                }
                events.extend(changes);
            }
        };
        let _ = timeout(limit, collect).await;
        events
    }
}

/// Lists all objects in one request, which the API server answers from its cache.
fn unpaged() -> watcher::Config {
    watcher::Config { page_size: None, ..watcher::Config::default() }
}

/// Starts and stops watches. A watch has reported its objects as deleted before the next watch of its kind starts.
async fn watch_on_demand(api: Api, output: Output, mut demands: mpsc::UnboundedReceiver<BTreeSet<Kind>>) {
    let mut running = BTreeMap::<Kind, (oneshot::Sender<()>, JoinHandle<()>)>::new();
    while let Some(kinds) = demands.recv().await {
        for (_, (stop, task)) in running.extract_if(.., |kind, _| !kinds.contains(kind)).collect::<Vec<_>>() {
            drop(stop);
            let _ = task.await;
        }
        for kind in kinds {
            running.entry(kind).or_insert_with(|| {
                let (stop, stopped) = oneshot::channel();
                let paged = watcher::Config::default();
                let task = if kind == Kind::PeerPod {
                    let config = paged.fields("status.phase!=Succeeded,status.phase!=Failed");
                    tokio::spawn(Watch::<PeerPods>::new(&api, config, &output, Vec::new()).run_until(stopped))
                } else {
                    tokio::spawn(Watch::<PeerNodes>::new(&api, paged, &output, Vec::new()).run_until(stopped))
                };
                (stop, task)
            });
        }
    }
}

#[derive(Clone)]
struct Output {
    changes: mpsc::UnboundedSender<Vec<ClusterEvent>>,
    node: watch::Sender<Option<NodeView>>,
    node_name: String,
}

struct Watch<K: ResourceKind> {
    api: Api,
    config: watcher::Config,
    output: Output,
    known: Known<K>,
    /// The names of objects that the agent remembers from an earlier run, and that `known` does not have yet. The first
    /// list shows which still exist.
    remembered: Vec<String>,
    /// Whether an outage has been reported, and its end has not.
    has_failed: bool,
}

impl<K: ResourceKind> Watch<K> {
    fn new(api: &Api, config: watcher::Config, output: &Output, remembered: Vec<String>) -> Self {
        Self {
            api: api.clone(),
            config,
            output: output.clone(),
            known: Known::new(),
            remembered,
            has_failed: false,
        }
    }

    async fn run(mut self) {
        self.watch_for_ever().await;
    }

    /// Runs until `stop` is sent or dropped, and then reports every object as deleted.
    async fn run_until(mut self, stop: oneshot::Receiver<()>) {
        tokio::select! {
            () = self.watch_for_ever() => {}
            _ = stop => {}
        }
        self.known.apply(&Event::Init, "");
        let deleted = self.known.apply(&Event::InitDone, "");
        self.send(deleted);
    }

    async fn watch_for_ever(&mut self) {
        let mut delays = backoff();
        let mut missing_version_count = 0;
        loop {
            let began = Instant::now();
            let Err(failure) = self.watch_until_failure().await;
            let needs_crd = matches!(K::KIND, Kind::Policy(kind) if kind != PolicyKind::Network);
            if needs_crd && failure.code == Some(StatusCode::NOT_FOUND) {
                self.handle_missing_kind(&mut missing_version_count).await;
            } else {
                self.report_failure(failure);
            }
            if began.elapsed() > STABLE_AFTER {
                delays = backoff();
                missing_version_count = 0;
            }
            wait(&mut delays).await;
        }
    }

    /// A proxy may answer 404 during an outage. So policies are taken to be gone only if the API server says so too, by
    /// listing no CRD for them or by refusing that list.
    async fn handle_missing_kind(&mut self, missing_version_count: &mut u32) {
        match self.wait_for_crd().await {
            Ok(()) => {
                *missing_version_count += 1;
                if *missing_version_count >= MAX_MISSING_VERSION_COUNT {
                    self.report_no_policies(true);
                }
            }
            Err(failure) if failure.code == Some(StatusCode::FORBIDDEN) => {
                self.report_no_policies(false);
                tokio::time::sleep(CRD_POLL_INTERVAL).await;
            }
            Err(failure) => self.report_failure(failure),
        }
    }

    /// A cluster that does not serve a kind of policy has no such policies, unless it has them in another version.
    fn report_no_policies(&mut self, has_other_version: bool) {
        self.has_failed = has_other_version;
        self.apply(&Event::Init);
        self.apply(&Event::InitDone);
        if has_other_version {
            let problem = Problem::new(
                format!(
                    "the CRD {}.{} does not serve {}, so its policies are not enforced",
                    K::PLURAL,
                    K::GROUP,
                    K::VERSION
                ),
                "Install a release of the CRD that serves that version, or upgrade eniac.",
            );
            self.send(vec![ClusterEvent::Outage(K::KIND, Some(problem))]);
        }
    }

    /// Returns once this kind's CRD exists. If it does not exist yet, this reports that there are no such policies.
    async fn wait_for_crd(&mut self) -> Result<(), Failure> {
        let (client, url) = self.api.watch_client(MAX_WATCH_REQUESTS).await?;
        let crds = GroupVersionKind::gvk("apiextensions.k8s.io", "v1", "CustomResourceDefinition");
        let crds = kube::Api::<DynamicObject>::all_with(client, &ApiResource::from_gvk(&crds));
        let config = watcher::Config::default().fields(&format!("metadata.name={}.{}", K::PLURAL, K::GROUP));
        let mut events = watcher(crds, config.timeout(fastrand::u32(WATCH_SECONDS))).boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::InitApply(_) | Event::Apply(_)) => break,
                Ok(Event::InitDone) => self.report_no_policies(false),
                Ok(Event::Init | Event::Delete(_)) => {}
                Err(error) => ignore_routine_error(error, &url)?,
            }
        }
        Ok(())
    }

    async fn watch_until_failure(&mut self) -> Result<Infallible, Failure> {
        let (client, url) = self
            .api
            .watch_client(if K::IS_NUMEROUS { MAX_PAGE_REQUESTS } else { MAX_WATCH_REQUESTS })
            .await?;
        let seconds = if matches!(K::KIND, Kind::Service | Kind::EndpointSlice) {
            SERVICE_WATCH_SECONDS
        } else {
            WATCH_SECONDS
        };
        let config = self.config.clone().timeout(fastrand::u32(seconds));
        let mut events = watcher(kube::Api::<Slim<K>>::all(client), config).boxed();
        let mut is_listing = true;
        loop {
            let limit = match (is_listing, self.has_failed) {
                (true, _) => 2 * REQUEST_TIMEOUT,
                (false, true) => RECOVERY_DELAY,
                (false, false) => Duration::MAX,
            };
            match timeout(limit, events.next()).await {
                Ok(Some(Ok(event))) => {
                    is_listing = matches!(event, Event::Init | Event::InitApply(_));
                    self.apply(&event);
                }
                Ok(Some(Err(error))) => ignore_routine_error(error, &url)?,
                Err(_) if !is_listing => {
                    self.has_failed = false;
                    self.send(vec![self.outage()]);
                }
                Ok(None) | Err(_) => return Err(Failure::timed_out(&url)),
            }
        }
    }

    fn apply(&mut self, event: &Event<Slim<K>>) {
        let lacked_node = self.lacks_node();
        let mut changes = self.known.apply(event, &self.output.node_name);
        if matches!(event, Event::Init | Event::InitApply(_)) {
            return self.send(changes);
        }
        if K::KIND == Kind::Node
            && let Some(view) = self.known.objects().first().and_then(|node| node.node_view.as_deref())
        {
            self.output.node.send_replace(Some(view.clone()));
        }
        let is_list = matches!(event, Event::InitDone);
        if is_list {
            let listed = self.known.objects();
            let gone =
                self.remembered.drain(..).filter(|name| listed.iter().all(|object| object.key() != *name));
            changes.extend(gone.map(|name| ClusterEvent::Deleted(K::KIND, name)));
        }
        // A watch event ends an outage. A successful list does not, since the watch that follows it may still be
        // forbidden.
        let has_recovered = !is_list && std::mem::take(&mut self.has_failed);
        let node_came_or_went = lacked_node != self.lacks_node();
        if !self.has_failed && (is_list || has_recovered || node_came_or_went) {
            changes.push(self.outage());
        }
        self.send(changes);
    }

    fn lacks_node(&self) -> bool {
        K::KIND == Kind::Node && self.known.objects().is_empty()
    }

    /// Returns the `Outage` event for a watch that works. It has no problem, unless this node's Node does not exist.
    fn outage(&self) -> ClusterEvent {
        let problem = self.lacks_node().then(|| {
            Problem::new(
                format!("the API server has no Node {:?}", self.output.node_name),
                "Wait for kubelet to register it, or set MY_NODE_NAME to the name of this node's Node.",
            )
        });
        ClusterEvent::Outage(K::KIND, problem)
    }

    fn report_failure(&mut self, Failure { code, mut problem }: Failure) {
        self.has_failed = true;
        if K::KIND == Kind::EniConfig && code == Some(StatusCode::NOT_FOUND) {
            self.apply(&Event::Init);
            self.apply(&Event::InitDone);
            problem = Problem::new(
                "the cluster lacks the CRD eniconfigs.crd.k8s.amazonaws.com",
                "Install it, as eniac's chart does, and create the ENIConfig.",
            );
        }
        self.send(vec![ClusterEvent::Outage(K::KIND, Some(problem))]);
    }

    fn send(&self, changes: Vec<ClusterEvent>) {
        if !changes.is_empty() {
            let _ = self.output.changes.send(changes);
        }
    }
}

/// Returns `Ok` for the routine errors from which kube-runtime recovers by itself.
fn ignore_routine_error(error: watcher::Error, url: &Uri) -> Result<(), Failure> {
    let failure = match error {
        // The connection broke. The next request either resumes the watch or shows what is wrong.
        watcher::Error::WatchFailed(kube::Error::ReadEvents(_)) => return Ok(()),
        // The server no longer has the changes since our resource version, so the watcher lists again.
        watcher::Error::WatchError(status) if status.code == StatusCode::GONE => return Ok(()),
        watcher::Error::WatchError(status) => Failure::of_status(status.code, &status.message),
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => Failure::of_error(&error, url),
        watcher::Error::NoResourceVersion => Failure::unreachable(url, "its reply has no resource version"),
    };
    Err(failure)
}

#[cfg(test)]
mod tests;
