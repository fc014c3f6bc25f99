//! Follows a pod's flow to one endpoint of a Service.

use std::net::IpAddr;

use eniac_datapath::live::{Live, PolicyView};
use eniac_model::Problem;
use eniac_model::policy::PortProtocol;
use eniac_model::service_lookup::{ChosenEndpoint, ServiceDescription};
use serde::Serialize;

use super::probe::Probe;
use crate::inspect::Node;
use crate::inspect::outcome::Outcome;
use crate::inspect::policy::{self, Attempt, Verdict};
use crate::inspect::trace::{self, Packet, Path, Trace};

#[derive(Serialize)]
pub struct EndpointReport {
    pub address: IpAddr,
    pub port: u16,
    pub node: Option<String>,
    #[serde(flatten)]
    pub trace: Trace,
    network_policy: Vec<Verdict>,
    pub probe: Probe,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// What the endpoints of one flow have in common.
pub struct Flow<'a> {
    pub live: &'a Live,
    pub node: &'a Node,
    pub policy: &'a PolicyView,
    pub service: &'a ServiceDescription,
    /// The pod's packet, whose destination is still the Service's.
    pub packet: &'a Packet<'a>,
    pub veth: u32,
    pub protocol: PortProtocol,
    pub probes: bool,
}

impl Flow<'_> {
    pub async fn follow(&self, endpoint: &ChosenEndpoint) -> Result<EndpointReport, Problem> {
        let (client, address, port) =
            (self.packet.pod.address, endpoint.address.ip(), endpoint.address.port());
        let mut trace = self.trace(address).await?;
        let mut network_policy = Vec::new();
        if trace.path != Path::Dropped {
            let attempt =
                Attempt { client, server: address, protocol: self.packet.protocol, port: Some(port) };
            network_policy = policy::judge(self.policy, self.node, &attempt)?;
            trace.apply_verdicts(&network_policy);
        }
        let probe = if self.probes && trace.path != Path::Dropped {
            Probe::send(endpoint.address, self.protocol).await
        } else {
            Probe::NotSent
        };
        let outcome = self.outcome(endpoint, &trace, probe);
        let node = Some(endpoint.node.clone()).filter(|node| !node.is_empty());
        Ok(EndpointReport { address, port, node, trace, network_policy, probe, outcome })
    }

    async fn trace(&self, destination: IpAddr) -> Result<Trace, Problem> {
        let client = self.packet.pod.address;
        if destination == client {
            let reason = "The endpoint is the pod itself, so kube-proxy masquerades the flow.";
            return Ok(Trace::without_exits(Path::LocalPod, vec![reason.into()]));
        }
        // A flow to a Service is never striped.
        let entry = eniac_common::Pod { striped_netns: -1, ..*self.packet.entry };
        let packet = Packet { destination, entry: &entry, ..*self.packet };
        let route = self.live.route(self.veth, (client, destination), packet.is_strict()).await?;
        let trace = trace::follow(self.node, &packet, &route);
        if self.service.is_external && !trace.exits.is_empty() {
            let reason = "kube-proxy masquerades the flow, so the endpoint sees the node's address.";
            return Ok(Trace::without_exits(Path::Translated, vec![reason.into()]));
        }
        Ok(trace)
    }

    fn stays_in_pool(&self, endpoint: IpAddr) -> bool {
        self.node.tables.pods.get(&endpoint.into()).is_some_and(|pod| pod.pool == self.packet.entry.pool)
    }

    fn outcome(&self, endpoint: &ChosenEndpoint, trace: &Trace, probe: Probe) -> Outcome {
        let ChosenEndpoint { address, node } = endpoint;
        let client = self.packet.pod.address;
        let is_remote_pod =
            !node.is_empty() && !self.node.pods.contains_key(&address.ip()) && trace.path != Path::Node;
        if trace.path == Path::Dropped {
            let reason = trace.reasons.last().map_or("", |reason| reason.trim_end_matches('.'));
            Outcome::Fails(Problem::new(
                format!("the flow to the endpoint {address} is dropped: {reason}"),
                format!("Run `eniac explain {client} {address}` for each step."),
            ))
        } else if probe == Probe::Refused {
            Outcome::Fails(Problem::new(
                format!("nothing listens at the endpoint {address}"),
                "Set the Service's targetPort to the port on which its pods listen. They must not listen on localhost alone.",
            ))
        } else if self.service.is_external && self.packet.is_strict() {
            Outcome::Fails(Problem::new(
                "kube-proxy masquerades this flow, which would bypass the security groups of a pod in strict mode",
                "Use the Service's ClusterIP.",
            ))
        } else if self.service.is_external && self.packet.entry.pool != 0 && !self.stays_in_pool(address.ip())
        {
            Outcome::Unknown(Problem::new(
                "kube-proxy masquerades this flow of a team's pod. It is dropped, unless it is for a NodePort that the \
                 node's security groups open to the pod",
                "Use the Service's ClusterIP.",
            ))
        } else if let Some(enforcer) = &self.service.other_enforcer {
            Outcome::Unknown(Problem::new(
                format!("network policy is enforced by {enforcer}, whose verdicts eniac does not know"),
                "Check the pods' policies with that program's tools.",
            ))
        } else if is_remote_pod && self.service.may_deny_ingress {
            let client =
                if self.service.is_external { "THIS-NODES-ADDRESS".into() } else { client.to_string() };
            Outcome::Unknown(Problem::new(
                format!("a network policy may select the endpoint {address}, and only its own node can tell"),
                format!("Run `eniac explain {client} {address}` on the node {node}."),
            ))
        } else if probe == Probe::NoAnswer {
            Outcome::Unknown(Problem::new(
                format!("the endpoint {address} does not answer this node"),
                "Check the security groups and the network policy of the endpoint. They may allow the pod and not the node.",
            ))
        } else {
            Outcome::Forwarded
        }
    }
}
