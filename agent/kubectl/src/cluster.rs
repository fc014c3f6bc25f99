//! The connection to the API server, and the few fields that the plugin reads of Pods and Nodes.

use std::env;
use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use eniac_model::Problem;
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::Request;
use kube::{Client, Config};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::options::Options;

/// A list of a large cluster's pods can take this long.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Cluster {
    pub client: Client,
    pub options: Options,
}

#[derive(Deserialize)]
struct List<T> {
    items: Vec<T>,
}

#[derive(Deserialize)]
struct Node {
    metadata: Metadata,
}

#[derive(Clone, Deserialize)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    #[serde(default)]
    pub status: PodStatus,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    #[serde(default)]
    pub namespace: String,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    #[serde(default)]
    pub host_network: bool,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodStatus {
    #[serde(rename = "podIP")]
    pub pod_ip: Option<std::net::IpAddr>,
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Deserialize)]
pub struct ContainerStatus {
    pub name: String,
    #[serde(default)]
    pub state: serde_json::Value,
}

impl Pod {
    /// Returns `namespace/name`.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }
}

impl Cluster {
    /// Uses the kubeconfig's credentials, and runs its exec plugin if it has one.
    pub async fn connect(options: Options) -> Result<Self, Problem> {
        let unusable = |error: &dyn Error| {
            Problem::new(
                format!("the kubeconfig cannot be used: {}", causes(error)),
                "Check that `kubectl get nodes` works with the same --kubeconfig and --context.",
            )
        };
        let choice = KubeConfigOptions { context: options.context.clone(), ..KubeConfigOptions::default() };
        let files = kubeconfig_files(&options);
        // In a pod, kubectl uses the service account unless it is told otherwise.
        let config = if files.is_empty() && options.context.is_none() {
            Config::incluster().map_err(|_| {
                Problem::new("there is no kubeconfig", "Give one with --kubeconfig or KUBECONFIG.")
            })?
        } else {
            let merge = |merged: Kubeconfig, file| merged.merge(Kubeconfig::read_from(file)?);
            let kubeconfig =
                files.iter().try_fold(Kubeconfig::default(), merge).map_err(|error| unusable(&error))?;
            Config::from_custom_kubeconfig(kubeconfig, &choice).await.map_err(|error| unusable(&error))?
        };
        Ok(Self { client: Client::try_from(config).map_err(|error| unusable(&error))?, options })
    }

    /// Returns the namespace in which a pod's bare name is looked up.
    pub fn namespace(&self) -> &str {
        self.options.namespace.as_deref().unwrap_or(self.client.default_namespace())
    }

    /// Lists the pods of a namespace, or with `None` of all namespaces.
    pub async fn pods(&self, namespace: Option<&str>, params: &ListParams) -> Result<Vec<Pod>, Problem> {
        let Some(namespace) = namespace else { return self.list("/api/v1/pods", params, "pods").await };
        if namespace.is_empty() || !namespace.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        {
            return Err(Problem::new(
                format!("{namespace:?} is not a namespace's name"),
                "Use letters, digits and -.",
            ));
        }
        self.list(
            &format!("/api/v1/namespaces/{namespace}/pods"),
            params,
            &format!("the pods in {namespace}"),
        )
        .await
    }

    /// Lists the pods that match `-l`, or all pods without it, unless they have finished.
    pub async fn selected_pods(&self, namespace: Option<&str>) -> Result<Vec<Pod>, Problem> {
        let params = ListParams { label_selector: self.options.selector.clone(), ..ListParams::default() };
        self.pods(namespace, &params.fields("status.phase!=Succeeded,status.phase!=Failed")).await
    }

    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Pod, Problem> {
        let found = self
            .pods(Some(namespace), &ListParams::default().fields(&format!("metadata.name={name}")))
            .await?;
        found.into_iter().next().ok_or_else(|| {
            Problem::new(
                format!("there is no pod {name:?} in the namespace {namespace}"),
                "Give its namespace with -n, or a node as node/NAME.",
            )
        })
    }

    pub async fn node_names(&self, params: &ListParams) -> Result<Vec<String>, Problem> {
        let nodes: Vec<Node> = self.list("/api/v1/nodes", params, "nodes").await?;
        Ok(nodes.into_iter().map(|node| node.metadata.name).collect())
    }

    async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        params: &ListParams,
        what: &str,
    ) -> Result<Vec<T>, Problem> {
        let failed = |reason| {
            Problem::new(
                format!("could not list {what}: {reason}"),
                "Check the selector, and that `kubectl get` can list them.",
            )
        };
        let request = Request::new(path).list(params).map_err(|error| failed(causes(&error)))?;
        let timeout = self.options.request_timeout.unwrap_or_default().max(LIST_TIMEOUT);
        match tokio::time::timeout(timeout, self.client.request::<List<T>>(request)).await {
            Ok(Ok(list)) => Ok(list.items),
            Ok(Err(kube::Error::Api(status))) => Err(failed(status.message)),
            Ok(Err(error)) => Err(failed(causes(&error))),
            Err(_) => Err(failed(format!("the API server did not answer within {timeout:?}"))),
        }
    }
}

/// As in kubectl, a file that does not exist is an error only if `--kubeconfig` names it.
fn kubeconfig_files(options: &Options) -> Vec<PathBuf> {
    if let Some(file) = &options.kubeconfig {
        return vec![file.clone()];
    }
    let mut files: Vec<_> = match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list).collect(),
        None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
    };
    files.retain(|file| file.exists());
    files
}

/// Returns an error's message, followed by those of its sources that it does not already quote.
pub fn causes(error: &dyn Error) -> String {
    let sources = std::iter::successors(error.source(), |error| (*error).source()).map(ToString::to_string);
    sources.fold(
        error.to_string(),
        |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") },
    )
}
