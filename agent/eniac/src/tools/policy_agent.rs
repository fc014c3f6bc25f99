//! Calls to AWS's network policy agent.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use eniac_cni::protocol::Problem;
use tokio::sync::Mutex;
use tonic::transport::{Channel, Endpoint};

use super::rpc::np_backend_client::NpBackendClient;
use super::rpc::{DeleteRequest, EnforceRequest};
use crate::settings::{Origin, PolicyMode, Settings};

const SOCKET: &str = "/var/run/aws-node/npa.sock";
const URL: &str = "unix:///var/run/aws-node/npa.sock";
const DIAL: Duration = Duration::from_secs(2);
/// It loads programs for a pod before it answers.
const PATIENCE: Duration = Duration::from_secs(15);
const MOST_OWED: usize = 4096;

#[derive(Clone)]
pub struct PolicyAgent {
    mode: PolicyMode,
    /// aws-node's manifest says `standard` whether or not policy is in use, and without an API server there are
    /// no policies. So on such a node the agent is needed only once its socket has been seen.
    is_expected: Arc<AtomicBool>,
    /// Pods whose deletion it has not answered. It goes by name, so it could take their next veth as done.
    owed: Arc<Mutex<HashSet<(String, String)>>>,
}

impl PolicyAgent {
    /// `None` if network policy is off.
    pub fn new(settings: &Settings) -> Option<Self> {
        let mode = settings.policy_mode?;
        let is_expected = mode == PolicyMode::Strict || matches!(settings.kubernetes.origin, Origin::Api(_));
        Some(Self { mode, is_expected: Arc::new(is_expected.into()), owed: Arc::default() })
    }

    pub fn is_expected(&self) -> bool {
        let is_there = !matches!(Path::new(SOCKET).try_exists(), Ok(false));
        self.is_expected.fetch_or(is_there, Ordering::Relaxed) || is_there
    }

    pub fn notice(&self) -> Option<Problem> {
        let cause = format!(
            "NETWORK_POLICY_ENFORCING_MODE asks for network policy, but there is no API server and no policy agent \
             at {SOCKET}, so pods start without any"
        );
        (!self.is_expected()).then(|| Problem::new(cause, "Start the policy agent, or remove the setting."))
    }

    pub async fn enforce(&self, namespace: &str, name: &str, interfaces: u16) -> Result<(), Problem> {
        if self.owed.lock().await.contains(&(namespace.into(), name.into())) {
            self.delete(namespace, name).await?;
        }
        let request = EnforceRequest {
            pod_name: name.into(),
            pod_namespace: namespace.into(),
            network_policy_mode: self.mode.name().into(),
            interface_count: interfaces.into(),
        };
        let reason = match self.dial().await?.enforce_np_to_pod(request).await {
            Ok(outcome) if outcome.get_ref().success => return Ok(()),
            Ok(_) => "it reports failure".into(),
            Err(status) => status.message().to_owned(),
        };
        Err(failed(&format!("protect {namespace}/{name}"), &reason))
    }

    pub async fn delete(&self, namespace: &str, name: &str) -> Result<(), Problem> {
        let request = DeleteRequest { pod_name: name.into(), pod_namespace: namespace.into() };
        let answered = async {
            let outcome = self.dial().await?.delete_pod_np(request).await;
            outcome
                .map(drop)
                .map_err(|status| failed(&format!("forget {namespace}/{name}"), status.message()))
        };
        let outcome = answered.await;
        let (mut owed, pod) = (self.owed.lock().await, (namespace.into(), name.into()));
        if outcome.is_ok() {
            owed.remove(&pod);
        } else if owed.len() < MOST_OWED {
            owed.insert(pod);
        }
        outcome
    }

    /// Anew for each call, and with a moment's patience, since the agent restarts on its own.
    async fn dial(&self) -> Result<NpBackendClient<Channel>, Problem> {
        let endpoint = Endpoint::from_static(URL).connect_timeout(DIAL).timeout(PATIENCE);
        let deadline = tokio::time::Instant::now() + DIAL;
        loop {
            match endpoint.connect().await {
                Ok(channel) => return Ok(NpBackendClient::new(channel)),
                Err(_) if tokio::time::Instant::now() < deadline => tokio::time::sleep(DIAL / 10).await,
                Err(error) => {
                    let reason =
                        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                    return Err(Problem::new(
                        format!("the network policy agent does not answer at {SOCKET}: {reason}"),
                        "Run it on this node, with that folder shared. If the cluster uses no network policy of \
                         AWS's, unset NETWORK_POLICY_ENFORCING_MODE.",
                    ));
                }
            }
        }
    }
}

fn failed(doing: &str, reason: &str) -> Problem {
    Problem::new(format!("the network policy agent could not {doing}: {reason}"), "Read its log.")
}
