//! Explains a flow to a Service: which port it is for, which endpoints it may get, and what happens at each.

mod endpoint;
mod name;
mod probe;

use std::net::IpAddr;
use std::time::Duration;

use eniac_common::Protocol;
use eniac_model::Problem;
use eniac_model::policy::PortProtocol;
use eniac_model::protocol::Request;
use eniac_model::service_lookup::{ChosenEndpoint, FrontendDescription, ServiceDescription, ServiceQuery};
use eniac_model::text::json_name;
use futures::future::try_join_all;
use serde::Serialize;

use self::endpoint::EndpointReport;
pub use self::endpoint::Flow;
pub use self::name::ServiceName;
use self::probe::Probe;
use super::outcome::Outcome;
use super::protocol_name;
use crate::agent;
use eniac_output::text::table;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);
/// Each endpoint that is followed gets a probe, so a large Service is sampled.
const MAX_FOLLOWED_ENDPOINTS: usize = 32;

#[derive(Serialize)]
pub struct ServiceReport {
    pub name: String,
    pub endpoints: Vec<EndpointReport>,
}

/// Returns `None` if the agent knows that there is no such Service.
pub fn look_up(query: ServiceQuery) -> Result<Option<ServiceDescription>, Problem> {
    agent::ask(Request::Service { query }, LOOKUP_TIMEOUT)
}

pub fn port_protocol(protocol: Protocol) -> Option<PortProtocol> {
    [PortProtocol::Tcp, PortProtocol::Udp, PortProtocol::Sctp]
        .into_iter()
        .find(|known| *known as u32 == protocol as u32)
}

/// Returns the frontend in the family of `address` that has the `port`, which is a number or a name. The port may be left
/// out if the Service has only one for the protocol.
pub fn choose_frontend<'a>(
    service: &'a ServiceDescription,
    address: IpAddr,
    protocol: Protocol,
    port: Option<&str>,
) -> Result<&'a FrontendDescription, Outcome> {
    let in_family =
        service.frontends.iter().filter(|frontend| frontend.address.is_ipv6() == address.is_ipv6());
    let is_dialled = |frontend: &&FrontendDescription| {
        Some(frontend.protocol) == port_protocol(protocol)
            && port.is_none_or(|port| port == frontend.name || port.parse() == Ok(frontend.address.port()))
    };
    let ports: Vec<_> = in_family.clone().map(describe_port).collect();
    let (name, protocol) = (&service.name, protocol_name(protocol as u32));
    match in_family.filter(is_dialled).collect::<Vec<_>>()[..] {
        [only] => Ok(only),
        [] if ports.is_empty() => Err(Outcome::Fails(Problem::new(
            format!("the Service {name} has no ClusterIP in the IP family of {address}"),
            "Connect in the other family, or set the Service's ipFamilyPolicy to PreferDualStack.",
        ))),
        [] => Err(Outcome::Fails(Problem::new(
            match port {
                Some(port) => format!("the Service {name} has no port {port}/{protocol}"),
                None => format!("the Service {name} has no {protocol} port"),
            },
            format!("Connect to one of its ports, or add this one. It has {}.", ports.join(", ")),
        ))),
        _ => Err(Outcome::Unknown(Problem::new(
            format!("the Service {name} has several ports: {}", ports.join(", ")),
            "Add :PORT to the destination.",
        ))),
    }
}

fn describe_port(frontend: &FrontendDescription) -> String {
    let name = if frontend.name.is_empty() { String::new() } else { format!(" ({})", frontend.name) };
    format!("{}/{}{name}", frontend.address.port(), protocol_name(frontend.protocol as u32))
}

impl ServiceReport {
    /// Follows the flow to the endpoints, starting with those on this node.
    pub async fn follow(&mut self, flow: &Flow<'_>, endpoints: &[ChosenEndpoint]) -> Result<(), Problem> {
        let mut sample: Vec<_> = endpoints.iter().collect();
        sample.sort_by_key(|endpoint| !flow.node.pods.contains_key(&endpoint.address.ip()));
        sample.truncate(MAX_FOLLOWED_ENDPOINTS);
        self.endpoints = try_join_all(sample.into_iter().map(|endpoint| flow.follow(endpoint))).await?;
        Ok(())
    }

    /// One failing endpoint fails the Service, because it gets its share of the connections.
    pub fn outcome(&self) -> Outcome {
        let outcomes = self.endpoints.iter().map(|endpoint| &endpoint.outcome);
        let failure = outcomes.clone().find(|outcome| matches!(outcome, Outcome::Fails(_)));
        let worst = failure.or_else(|| outcomes.clone().find(|outcome| outcome.problem().is_some()));
        worst.cloned().unwrap_or(Outcome::Forwarded)
    }

    pub fn has_silent_endpoint(&self) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.probe == Probe::NotRefused)
    }

    pub fn table(&self) -> String {
        let row = |endpoint: &EndpointReport| {
            let EndpointReport { address, port, node, trace, probe, outcome, .. } = endpoint;
            vec![
                std::net::SocketAddr::new(*address, *port).to_string(),
                node.clone().unwrap_or("-".into()),
                trace
                    .drop_reason
                    .map_or_else(|| json_name(trace.path), |reason| format!("dropped ({reason})")),
                trace.exits.first().map_or("-".into(), |exit| exit.card.to_string()),
                probe.label().into(),
                match outcome {
                    Outcome::Forwarded => "ok",
                    Outcome::Dropped | Outcome::Fails(_) => "fails",
                    Outcome::Unknown(_) => "unknown",
                }
                .into(),
            ]
        };
        table("ENDPOINT NODE PATH CARD PROBE RESULT", self.endpoints.iter().map(row).collect())
    }
}
