//! Calls to AWS's network policy agent.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use eniac_model::Problem;
use eniac_model::settings::{NodeSettings, PolicyAgentMode};
use tonic::Code;
use tonic::transport::{Channel, Endpoint};

use crate::rpc::np_backend_client::NpBackendClient;
use crate::rpc::{DeleteRequest, EnforceRequest};

const SOCKET: &str = "/var/run/aws-node/npa.sock";
/// The policy agent listens at the Unix socket. Its versions up to v1.2.5 listen at the TCP port instead
/// (aws/aws-network-policy-agent#465).
const URLS: [&str; 2] = ["unix:///var/run/aws-node/npa.sock", "http://127.0.0.1:50052"];
/// The policy agent pins this map only if network policy is enabled.
const PINNED_MAP: &str = "/sys/fs/bpf/globals/aws/maps/global_aws_conntrack_map";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// This timeout is long because the policy agent loads programs for a pod before it answers.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct PolicyAgent {
    mode: PolicyAgentMode,
    /// Whether pods must wait for the policy agent.
    ///
    /// aws-node's manifest (config/master/aws-k8s-cni.yaml) sets the mode `standard` whether or not network policy is
    /// in use, and a node without an API server has no network policies. So a node in that mode without an API server
    /// needs the policy agent only after the policy agent's socket has been seen.
    is_expected: Arc<AtomicBool>,
}

impl PolicyAgent {
    /// `None` if network policy is off.
    pub fn new(settings: &NodeSettings) -> Option<Self> {
        let mode = settings.policy_agent_mode?;
        let is_expected =
            mode == PolicyAgentMode::Strict || settings.has_api_server() || Self::has_enforced();
        Some(Self { mode, is_expected: Arc::new(is_expected.into()) })
    }

    /// Whether the policy agent has enforced network policy on this node since the node booted.
    pub fn has_enforced() -> bool {
        Path::new(PINNED_MAP).exists()
    }

    pub fn is_expected(&self) -> bool {
        let has_socket = !matches!(Path::new(SOCKET).try_exists(), Ok(false));
        self.is_expected.fetch_or(has_socket, Ordering::Relaxed) || has_socket
    }

    pub fn notice(&self) -> Option<Problem> {
        let cause = format!(
            "NETWORK_POLICY_ENFORCING_MODE asks for AWS's policy agent, but there is no API server and no policy \
             agent at {SOCKET}, so pods start without it"
        );
        (!self.is_expected()).then(|| Problem::new(cause, "Start the policy agent, or remove the setting."))
    }

    pub async fn enforce(&self, namespace: &str, name: &str, interfaces: u16) -> Result<(), Problem> {
        // The policy agent attaches nothing to the veth of a pod whose name it remembers (`AttacheBPFProbes` in its
        // pkg/ebpf/bpf_client.go), and it may have missed the deletion of an earlier pod with this name.
        self.delete(namespace, name).await?;
        let request = EnforceRequest {
            pod_name: name.into(),
            pod_namespace: namespace.into(),
            network_policy_mode: self.mode.name().into(),
            interface_count: interfaces.into(),
        };
        let reason = match self.connect().await?.enforce_np_to_pod(request).await {
            Ok(outcome) if outcome.get_ref().success => return Ok(()),
            Ok(_) => "it reports failure".into(),
            Err(status) => status.message().to_owned(),
        };
        Err(failed(&format!("protect {namespace}/{name}"), &reason))
    }

    pub async fn delete(&self, namespace: &str, name: &str) -> Result<(), Problem> {
        let request = DeleteRequest { pod_name: name.into(), pod_namespace: namespace.into() };
        match self.connect().await?.delete_pod_np(request).await {
            // Before v1.2.0 the policy agent does not have this call.
            Err(status) if status.code() != Code::Unimplemented => {
                Err(failed(&format!("forget {namespace}/{name}"), status.message()))
            }
            _ => Ok(()),
        }
    }

    /// Opens a new connection for each call and retries briefly, since the policy agent restarts independently of
    /// eniac.
    async fn connect(&self) -> Result<NpBackendClient<Channel>, Problem> {
        let [socket, port] =
            URLS.map(|url| Endpoint::from_static(url).connect_timeout(CONNECT_TIMEOUT).timeout(CALL_TIMEOUT));
        let deadline = tokio::time::Instant::now() + CONNECT_TIMEOUT;
        loop {
            let connected = match socket.connect().await {
                Err(error) => port.connect().await.map_err(|_| error),
                connected => connected,
            };
            match connected {
                Ok(channel) => return Ok(NpBackendClient::new(channel)),
                Err(_) if tokio::time::Instant::now() < deadline => {
                    tokio::time::sleep(CONNECT_TIMEOUT / 10).await
                }
                Err(error) => {
                    let reason =
                        std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                    return Err(Problem::new(
                        format!("the network policy agent does not answer at {SOCKET}: {reason}"),
                        "Run it on this node, with that folder shared. If the cluster does not use AWS's network policy \
                         agent, unset NETWORK_POLICY_ENFORCING_MODE.",
                    ));
                }
            }
        }
    }
}

fn failed(context: &str, reason: &str) -> Problem {
    Problem::new(format!("the network policy agent could not {context}: {reason}"), "Read its log.")
}
