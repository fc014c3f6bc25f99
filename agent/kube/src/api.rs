//! The connection to the API server, and the problems that describe its failures to the operator.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use eniac_model::Problem;
use eniac_model::settings::{ApiAccess, NodeSettings};
use http::header::USER_AGENT;
use http::{HeaderValue, StatusCode, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use kube::api::{PatchParams, PostParams};
use kube::client::ClientBuilder;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use serde_json::Value;
use tokio::sync::Mutex;
use tower::limit::RateLimitLayer;
use tower::timeout::TimeoutLayer;

/// How long the API server may take to answer a request, or to begin a watch.
pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Error messages are cut to this length, since a proxy may answer with a whole web page.
const MAX_MESSAGE_BYTES: usize = 400;
/// The advice for an API server that cannot be reached.
const REACH_FIX: &str = "Check that this node can reach it, or set CLUSTER_ENDPOINT if the Service's address does not \
                         work yet. eniac keeps trying, and uses the last state that it saw.";

#[derive(Debug)]
pub(crate) struct Failure {
    /// The status code, if the API server answered.
    pub code: Option<StatusCode>,
    pub problem: Problem,
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self { code: None, problem }
    }
}

impl Failure {
    pub fn of_error(error: &kube::Error, url: &Uri) -> Self {
        match error {
            kube::Error::Api(status) => Self::of_status(status.code, &status.message),
            kube::Error::SerdeError(error) => {
                Problem::new(format!("the API server's answer cannot be read: {error}"), REACH_FIX).into()
            }
            _ => Self::unreachable(url, &root_cause(error)),
        }
    }

    pub fn timed_out(url: &Uri) -> Self {
        Self::unreachable(url, &format!("the request timed out after {REQUEST_TIMEOUT:?}"))
    }

    pub fn unreachable(url: &Uri, reason: &str) -> Self {
        Problem::new(format!("the API server at {url} does not answer: {reason}"), REACH_FIX).into()
    }

    pub fn of_status(code: u16, message: &str) -> Self {
        let code = StatusCode::from_u16(code).ok();
        let fix = match code {
            Some(StatusCode::UNAUTHORIZED) => "Give eniac valid credentials, and check the node's clock.",
            Some(StatusCode::FORBIDDEN) => {
                "Allow the request in eniac's ClusterRole; docs/kubernetes.md lists the verbs."
            }
            _ => "eniac keeps trying. If the error persists, check the API server's health.",
        };
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let shown_code = code.as_ref().map_or("with an invalid status", StatusCode::as_str);
        Self { code, problem: Problem::new(format!("the API server answers {shown_code}: {message}"), fix) }
    }

    /// Returns the problem with `what`, which says what could not be done, in front of its cause.
    pub fn with_context(self, what: &str) -> Problem {
        Problem::new(format!("{what}: {}", self.problem.cause), self.problem.fix)
    }
}

#[derive(Clone)]
pub struct Api {
    access: Arc<ApiAccess>,
    /// The client is created on demand and dropped after a failure, so that late or renewed credentials are picked up.
    connection: Arc<Mutex<Option<(Client, Uri)>>>,
}

impl Api {
    pub fn new(access: ApiAccess) -> Self {
        Self { access: Arc::new(access), connection: Arc::default() }
    }

    /// Makes one request, within [`REQUEST_TIMEOUT`].
    pub(crate) async fn call<T, F>(&self, request: impl FnOnce(Client) -> F) -> Result<T, Failure>
    where
        F: Future<Output = kube::Result<T>>,
    {
        let (client, url) = self.connect().await?;
        let failure = match tokio::time::timeout(REQUEST_TIMEOUT, request(client)).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => Failure::of_error(&error, &url),
            Err(_) => Failure::timed_out(&url),
        };
        if matches!(failure.code, None | Some(StatusCode::UNAUTHORIZED)) {
            *self.connection.lock().await = None;
        }
        Err(failure)
    }

    /// Succeeds too if the Event exists already, as it does after an earlier attempt that got no answer.
    pub(crate) async fn create_event(&self, namespace: &str, event: &Value) -> Result<(), Failure> {
        let create = async |client: Client| {
            let events = kube::core::Request::new(format!("/api/v1/namespaces/{}/events", escape(namespace)));
            let request = events.create(&PostParams::default(), event.to_string().into());
            client.request::<Value>(request.map_err(kube::Error::BuildRequest)?).await
        };
        match self.call(create).await {
            Ok(_) | Err(Failure { code: Some(StatusCode::CONFLICT), .. }) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    /// Returns a new client for one watch, with the server's URL. It makes at most `requests` requests in `period`.
    pub(crate) async fn watch_client(
        &self,
        (requests, period): (u64, Duration),
    ) -> Result<(Client, Uri), Problem> {
        let config = self.config().await?;
        let url = config.cluster_url.clone();
        let builder = ClientBuilder::try_from(config).map_err(|error| self.credentials_problem(&error))?;
        let builder = builder.with_layer(&TimeoutLayer::new(REQUEST_TIMEOUT));
        Ok((builder.with_layer(&RateLimitLayer::new(requests, period)).build(), url))
    }

    async fn connect(&self) -> Result<(Client, Uri), Problem> {
        let mut connection = self.connection.lock().await;
        if let Some(connection) = &*connection {
            return Ok(connection.clone());
        }
        let config = self.config().await?;
        let url = config.cluster_url.clone();
        let client = Client::try_from(config).map_err(|error| self.credentials_problem(&error))?;
        Ok(connection.insert((client, url)).clone())
    }

    async fn config(&self) -> Result<Config, Problem> {
        let mut config = self.read_credentials().await?;
        // Only an explicit endpoint needs a proxy from the environment. A kubeconfig names its own proxy, and no proxy
        // can reach the Service's address.
        if let Some(endpoint) = &self.access.endpoint {
            config.cluster_url = endpoint.parse().map_err(|error| self.credentials_problem(&error))?;
            config.proxy_url = proxy_for(&config.cluster_url);
        }
        config.default_retry = false;
        config
            .headers
            .push((USER_AGENT, HeaderValue::from_static(concat!("eniac/", env!("CARGO_PKG_VERSION")))));
        Ok(config)
    }

    async fn read_credentials(&self) -> Result<Config, Problem> {
        if self.access.kubeconfigs.is_empty() {
            return Config::incluster().map_err(|error| self.credentials_problem(&error));
        }
        let merged = (self.access.kubeconfigs.iter())
            .try_fold(Kubeconfig::default(), |merged, path| merged.merge(Kubeconfig::read_from(path)?))
            .map_err(|error| self.credentials_problem(&error))?;
        let config = Config::from_custom_kubeconfig(merged, &KubeConfigOptions::default()).await;
        let config = config.map_err(|error| self.credentials_problem(&error))?;
        if config.auth_info.exec.is_some() || config.auth_info.auth_provider.is_some() {
            return Err(self.credentials_problem(&"its credentials come from a program, and eniac runs none"));
        }
        Ok(config)
    }

    fn credentials_problem(&self, reason: &dyn std::fmt::Display) -> Problem {
        // The rest of a parser's message quotes the file, which holds secrets.
        let reason = reason.to_string();
        let reason = reason.lines().next().unwrap_or_default();
        match self.access.kubeconfigs.as_slice() {
            [] => Problem::new(
                format!("the pod's service account cannot be used: {reason}"),
                "Mount the service account's token in eniac's pod, or pass --kubeconfig.",
            ),
            paths => Problem::new(
                format!("the kubeconfig {paths:?} cannot be used: {reason}"),
                "Give it a current context whose user has a token, a tokenFile or a client certificate. eniac \
                 keeps trying.",
            ),
        }
    }
}

fn proxy_for(url: &Uri) -> Option<Uri> {
    let proxy = Matcher::from_env().intercept(url)?;
    // The matcher removes the user and password from the proxy's URL, but kube's client needs them in the URL.
    let as_written =
        ["HTTPS_PROXY", "https_proxy"].into_iter().find_map(|name| std::env::var(name).ok()?.parse().ok());
    match as_written {
        Some(url) if proxy.basic_auth().is_some() => Some(url),
        _ => Some(proxy.uri().clone()),
    }
}

/// The parameters of every patch. The field manager shows in the object who wrote a field.
pub(crate) fn patch_params() -> PatchParams {
    PatchParams { field_manager: Some("eniac".into()), ..PatchParams::default() }
}

/// Returns MY_NODE_NAME, or else the host's name, which is kubelet's own default for the Node's name.
pub fn node_name(settings: &NodeSettings) -> Result<String, Problem> {
    if let Some(name) = &settings.node_name {
        return Ok(name.clone());
    }
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname").map_err(|error| {
        Problem::new(format!("the host's name cannot be read: {error}"), "Set MY_NODE_NAME.")
    })?;
    Ok(name.trim().to_lowercase())
}

fn root_cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error).to_string()
}

/// Makes a name safe as part of a URL's path. The `kube` crate does not escape names.
pub(crate) fn escape(name: &str) -> String {
    let escaped = |byte: u8| {
        if byte.is_ascii_alphanumeric() || b"-.".contains(&byte) {
            char::from(byte).to_string()
        } else {
            format!("%{byte:02X}")
        }
    };
    name.bytes().map(escaped).collect()
}
