//! Starting the tasks that read Kubernetes objects, and those that write to the API server and to `cluster.json`.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use eniac_config::Settings;
use eniac_core::{ClusterStore, HealthCheck};
use eniac_kube::{Api, Folder, NodeStatusPublisher, OptionalWatches, Watches, cni_node, node_name};
use eniac_model::Problem;
use eniac_model::cluster::{ClusterEvent, ClusterSnapshot, CniNodeFeatures, Kind, NodeStatus, PodEvent};
use eniac_model::policy::{Policy, PolicyMode};
use eniac_model::settings::{ApiAccess, LiveSettings, ObjectSource};
use tokio::sync::{mpsc, watch};

use crate::cluster_file::ClusterFile;
use crate::folder_watch::FolderWatch;
use crate::inbox::{Inbox, Message};

/// How long a starting agent waits for the API server before it falls back to `cluster.json`.
const FIRST_LIST_TIMEOUT: Duration = Duration::from_secs(2);
/// Further Events are dropped while this many wait for the API server.
const MAX_QUEUED_EVENTS: usize = 1024;

/// The channels to the tasks that write the Node's status, the CNINode and `cluster.json`. Each channel holds the
/// latest value for its task to write. Without an API server there are no such tasks.
#[derive(Default)]
pub struct ClusterWriters {
    pub api: Option<Api>,
    pub folder: Option<FolderWatch>,
    on_demand: Option<mpsc::UnboundedSender<BTreeSet<Kind>>>,
    pod_events: Option<mpsc::Sender<PodEvent>>,
    node_status: watch::Sender<NodeStatus>,
    cni_node: watch::Sender<Option<CniNodeFeatures>>,
    file: watch::Sender<Option<ClusterSnapshot>>,
}

impl ClusterWriters {
    pub fn publish_node_status(&self, status: NodeStatus) {
        self.node_status.send_replace(status);
    }

    pub fn create_pod_event(&self, event: PodEvent) {
        if let Some(Err(error)) = self.pod_events.as_ref().map(|queue| queue.try_send(event)) {
            tracing::warn!(pod = ?error.into_inner().pod, "dropped an Event, since too many are waiting for the API server");
        }
    }

    pub fn publish_cni_node(&self, features: CniNodeFeatures) {
        self.cni_node.send_replace(Some(features));
    }

    pub fn watch_on_demand(&self, kinds: BTreeSet<Kind>) {
        if let Some(on_demand) = &self.on_demand {
            // The receiver runs until the process ends.
            let _ = on_demand.send(kinds);
        }
    }

    pub fn report_policy(&self, policy: Arc<Policy>) {
        if let Some(problem) = policy.problem() {
            tracing::warn!("{problem}");
        }
        if let Some(api) = self.api.clone() {
            tokio::spawn(async move { api.report_policy(&policy).await });
        }
    }

    pub fn save(&self, objects: ClusterSnapshot) {
        self.file.send_replace(Some(objects));
    }
}

/// Starts the tasks, and returns the Kubernetes objects as they are known now. Later changes go to `inbox`.
pub async fn start(
    settings: &Settings,
    instance_id: &str,
    inbox: &Inbox,
) -> Result<(ClusterStore, ClusterWriters), Problem> {
    let mut writers = ClusterWriters::default();
    let events = match &settings.node.object_source {
        ObjectSource::Api(access) => {
            start_api_tasks(access, settings, instance_id, inbox, &mut writers).await?
        }
        ObjectSource::Folder(path) => {
            let mut folder = Folder::new(path.clone(), settings.node.node_name.clone());
            let first = folder.poll();
            writers.folder = Some(FolderWatch::start(folder, inbox.clone())?);
            first
        }
        ObjectSource::Nowhere => Vec::new(),
    };
    Ok((store_of(events), writers))
}

/// Returns the objects as they are now, and writes nothing.
pub async fn read_once(settings: &Settings) -> ClusterStore {
    store_of(match &settings.node.object_source {
        ObjectSource::Api(access) => {
            let name = node_name(&settings.node).unwrap_or_default();
            // Each watch either lists its objects or fails within its own timeout.
            Watches::start(&Api::new(access.clone()), &name, Vec::new(), OptionalWatches::default())
                .first_changes(Duration::MAX)
                .await
        }
        ObjectSource::Folder(path) => Folder::new(path.clone(), settings.node.node_name.clone()).poll(),
        ObjectSource::Nowhere => Vec::new(),
    })
}

/// Returns the settings that the Node's annotations can override, with those annotations applied.
pub fn live_settings(settings: &Settings, store: &ClusterStore) -> LiveSettings {
    settings.live(&store.node().map(|node| node.annotations.clone()).unwrap_or_default(), None)
}

fn store_of(events: Vec<ClusterEvent>) -> ClusterStore {
    let mut store = ClusterStore::default();
    for event in events {
        store.apply(event);
    }
    store
}

async fn start_api_tasks(
    access: &ApiAccess,
    settings: &Settings,
    instance_id: &str,
    inbox: &Inbox,
    writers: &mut ClusterWriters,
) -> Result<Vec<ClusterEvent>, Problem> {
    let name = node_name(&settings.node)?;
    let api = writers.api.insert(Api::new(access.clone())).clone();
    let file = ClusterFile::open(&settings.flags.state_dir, instance_id, &name);
    let mut events = file.events();
    let optional = OptionalWatches {
        policies: settings.node.network_policy != PolicyMode::Off && !settings.node.has_policy_agent,
        services: settings.node.direct_path,
    };
    let mut watches = Watches::start(&api, &name, file.eniconfig_names(), optional);
    writers.on_demand = Some(watches.on_demand.clone());

    let publisher = NodeStatusPublisher::new(api.clone(), name.clone(), settings.flags.taint);
    tokio::spawn(publisher.run(
        writers.node_status.subscribe(),
        &watches,
        inbox.reporter(HealthCheck::NodeStatus),
    ));
    let (pod_events, queue) = mpsc::channel(MAX_QUEUED_EVENTS);
    writers.pod_events = Some(pod_events);
    tokio::spawn(api.clone().create_pod_events(name.clone(), queue));
    tokio::spawn(cni_node::run(
        api,
        name,
        writers.cni_node.subscribe(),
        inbox.reporter(HealthCheck::ResourceController),
    ));
    tokio::spawn(keep_file_current(file, writers.file.subscribe(), inbox.reporter(HealthCheck::ClusterFile)));

    events.extend(watches.first_changes(FIRST_LIST_TIMEOUT).await);
    let inbox = inbox.clone();
    tokio::spawn(async move {
        while let Some(changes) = watches.changes.recv().await {
            inbox.send(Message::Cluster(changes));
        }
    });
    Ok(events)
}

/// Writes each value of `latest` to `cluster.json`. A failed write is retried until it succeeds or newer objects
/// arrive.
async fn keep_file_current(
    mut file: ClusterFile,
    mut latest: watch::Receiver<Option<ClusterSnapshot>>,
    report: impl Fn(Result<(), Problem>),
) {
    let mut delays = eniac_kube::backoff();
    let mut retry_after = Duration::MAX;
    while !matches!(tokio::time::timeout(retry_after, latest.changed()).await, Ok(Err(_))) {
        let Some(objects) = latest.borrow_and_update().clone() else { continue };
        let saved = tokio::task::block_in_place(|| file.save(objects));
        retry_after = if saved.is_ok() { Duration::MAX } else { delays.next().unwrap_or(Duration::MAX) };
        report(saved.map_err(|error| {
            Problem::new(
                format!("the Node and ENIConfigs cannot be stored in ENIAC_STATE_DIR: {error}"),
                "Free space there. Until then a restarted eniac needs the API server to serve new pods.",
            )
        }));
    }
}
