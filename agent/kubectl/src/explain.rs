//! `kubectl eniac explain`: runs `eniac explain` on the node that can tell.

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;
use std::time::Duration;

use clap::Args;
use eniac_model::Problem;
use eniac_output::End;

use crate::agents::Agents;
use crate::cluster::{Cluster, Pod};
use crate::relay::{self, Run};
use crate::scope::{Target, node_of};

/// `eniac explain` waits a second for a Service's endpoints, and several for the agent.
const WORK: Duration = Duration::from_secs(10);

const EXAMPLES: &str = "\
Examples:
  kubectl eniac explain pod/web-0 svc/api:80
  kubectl eniac explain -n shop web-0 pod/db-0:5432
  kubectl eniac explain -l app=web 52.92.128.1:443
  kubectl eniac explain 10.0.64.10 pod/web-0:8080

For a pod on another node, that node's view of the connection is shown too.";

#[derive(Args)]
#[command(after_help = EXAMPLES, allow_missing_positional = true)]
pub struct Flags {
    /// A pod (pod/NAME, NAME or NAMESPACE/NAME), or an address. Leave it out to select the pods with -l.
    source: Option<String>,
    /// An address, a pod (pod/NAME), or a Service (svc/NAME or NAME.NAMESPACE), with or without :PORT.
    destination: String,
    #[arg(long, default_value = "tcp")]
    protocol: String,
    /// Do not check from the node that a Service's endpoints listen.
    #[arg(long)]
    no_probe: bool,
    /// Assume that the destination is not a Service, if the agent cannot tell.
    #[arg(long)]
    not_a_service: bool,
}

/// The source of a connection.
enum Client {
    Pod(Pod),
    Address(IpAddr),
}

impl Flags {
    pub async fn run(self, cluster: &Cluster) -> Result<ExitCode, Problem> {
        let clients = self.clients(cluster).await?;
        let server = self.server(cluster).await?;
        let destination =
            server.as_ref().map_or_else(|| self.destination.clone(), |(_, end)| end.to_string());
        let mut runs = Vec::new();
        for client in &clients {
            let (pod, address) = match client {
                Client::Pod(pod) => (Some(pod), pod.status.pod_ip),
                Client::Address(address) => (None, Some(*address)),
            };
            let client_node = pod.map(node_of).transpose()?;
            runs.extend(
                pod.zip(client_node)
                    .map(|(pod, node)| self.command(node, pod, pod.full_name(), &destination)),
            );
            // Only the server's node knows the server's ingress rules.
            if let Some(((server, _), address)) = server.as_ref().zip(address)
                && Some(node_of(server)?) != client_node
            {
                runs.push(self.command(node_of(server)?, server, address.to_string(), &destination));
            }
        }
        if runs.is_empty() {
            return Err(Problem::new(
                "neither end is a pod",
                "Give the source or the destination as pod/NAME.",
            ));
        }
        relay::run(cluster, &Agents::find(cluster, None).await?, runs, WORK).await
    }

    async fn clients(&self, cluster: &Cluster) -> Result<Vec<Client>, Problem> {
        let options = &cluster.options;
        match (&self.source, &options.selector) {
            (Some(source), None) => Ok(vec![match parse_address(source) {
                Some(address) => Client::Address(address),
                None => Client::Pod(find_pod(cluster, source).await?),
            }]),
            (None, Some(selector)) => {
                let namespace = (!options.all_namespaces).then(|| cluster.namespace());
                let mut pods = cluster.selected_pods(namespace).await?;
                pods.retain(|pod| pod.status.pod_ip.is_some());
                if pods.is_empty() {
                    return Err(Problem::new(
                        format!("no running pod matches {selector:?}"),
                        "Check the selector and the namespace.",
                    ));
                }
                Ok(pods.into_iter().map(Client::Pod).collect())
            }
            _ => Err(Problem::new(
                "there must be exactly one kind of source",
                "Give either a source before the destination, or -l.",
            )),
        }
    }

    /// Returns the pod that the destination names as `pod/NAME`, with its address and the port.
    async fn server(&self, cluster: &Cluster) -> Result<Option<(Pod, End)>, Problem> {
        let text = self.destination.trim();
        if !["pod/", "pods/", "po/"].iter().any(|prefix| text.to_lowercase().starts_with(prefix)) {
            return Ok(None);
        }
        let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
        let port = port.map(str::parse).transpose().map_err(|_| {
            Problem::new(format!("{text:?} has no valid port"), "Give the port as a number from 1 to 65535.")
        })?;
        let pod = find_pod(cluster, name).await?;
        let address = pod.status.pod_ip.ok_or_else(|| {
            Problem::new(
                format!("the pod {} has no address yet", pod.full_name()),
                "`kubectl describe pod` says what it waits for.",
            )
        })?;
        Ok(Some((pod, End { address, port })))
    }

    fn command(&self, node: &str, pod: &Pod, source: String, destination: &str) -> Run {
        let mut arguments = vec!["explain".into(), format!("--protocol={}", self.protocol)];
        arguments.extend(self.no_probe.then(|| "--no-probe".into()));
        arguments.extend(self.not_a_service.then(|| "--not-a-service".into()));
        arguments.extend(["--".into(), source, destination.into()]);
        Run { node: node.into(), pod: Some(pod.full_name()), arguments }
    }
}

/// The source's port is of no use, but may have been copied from the flow log.
fn parse_address(text: &str) -> Option<IpAddr> {
    text.trim().parse().or_else(|_| text.trim().parse().map(|address: SocketAddr| address.ip())).ok()
}

async fn find_pod(cluster: &Cluster, text: &str) -> Result<Pod, Problem> {
    match text.parse() {
        Ok(Target::Pod { namespace, name }) => {
            cluster.pod(namespace.as_deref().unwrap_or(cluster.namespace()), &name).await
        }
        _ => Err(Problem::new(
            format!("{text:?} does not name a pod"),
            "Give pod/NAME or NAMESPACE/NAME, or select pods with -l.",
        )),
    }
}
