//! The result of `eniac explain`, as JSON and as text.

use std::net::IpAddr;
use std::slice;

use anstyle::AnsiColor;
use serde::Serialize;

use super::End;
use super::outcome::Outcome;
use super::policy::Verdict;
use super::service::ServiceReport;
use super::trace::{Path, Trace};
use eniac_output::text::{self, printable, sections, table};

#[derive(Serialize)]
pub struct Explanation {
    pub version: u32,
    /// The sender, or the receiver if the sender is not a pod of this node.
    pub pod: String,
    pub address: IpAddr,
    pub source: IpAddr,
    pub destination: End,
    pub protocol: String,
    #[serde(flatten)]
    pub trace: Trace,
    /// Whether the flow would skip the network stack from its first packet.
    pub direct_path: bool,
    /// The Service's current or recent endpoints. This is empty unless the path is `service`.
    pub endpoints: Vec<IpAddr>,
    pub network_policy: Vec<Verdict>,
    /// The Service that the destination belongs to, if the agent knows one.
    pub service: Option<ServiceReport>,
    #[serde(flatten)]
    pub outcome: Outcome,
}

pub fn render(explanation: &Explanation) -> String {
    let Explanation {
        pod, address, source, destination, protocol, trace, endpoints, service, outcome, ..
    } = explanation;
    let pod = printable(pod);
    let ends = if source == address {
        format!("{pod} ({address}) to {destination}")
    } else {
        format!("{source} to {pod} ({destination})")
    };
    let endpoints: Vec<_> = endpoints.iter().map(IpAddr::to_string).collect();
    let verdict = match trace.path {
        Path::Vpc => "through the VPC, under its own address".into(),
        Path::Excluded | Path::Untranslated => "under its own address".into(),
        Path::Translated => "translated to the node's address".into(),
        Path::Striped => format!("striped over {} lanes", trace.exits.len()),
        Path::LocalPod => "from veth to veth, without an ENI".into(),
        Path::Node => "to the node, without an ENI".into(),
        Path::OtherLink => "through a link that eniac does not manage".into(),
        Path::Service => match service {
            Some(service) => format!("to the Service {}", printable(&service.name)),
            None => format!("to a Service endpoint, recently {}", endpoints.join(", ")),
        },
        Path::Inbound => "delivered to the pod".into(),
        Path::Dropped => format!("dropped ({})", trace.drop_reason.unwrap_or("by the kernel")),
    };
    let (colour, verdict) = match outcome {
        Outcome::Forwarded => (AnsiColor::Green, verdict),
        Outcome::Dropped => (AnsiColor::Red, verdict),
        Outcome::Fails(_) => (AnsiColor::Red, verdict + ", and fails"),
        Outcome::Unknown(_) => (AnsiColor::Yellow, verdict + ", but the outcome is unknown"),
    };
    let exits = trace.exits.iter().map(|exit| {
        let vlan = exit.vlan.map_or("-".into(), |vlan| vlan.to_string());
        vec![
            exit.eni.clone(),
            exit.card.to_string(),
            exit.device.to_string(),
            exit.link.clone(),
            vlan,
            exit.source.to_string(),
        ]
    });
    sections([
        format!("{ends}, {protocol}: {}\n", text::paint(colour, &verdict)),
        outcome.problem().map(|problem| text::remarks("Cause", slice::from_ref(problem))).unwrap_or_default(),
        service.as_ref().map(ServiceReport::table).unwrap_or_default(),
        table("ENI CARD DEVICE LINK VLAN SOURCE", exits.collect()),
        trace.reasons.iter().map(|reason| format!("- {}\n", printable(reason))).collect(),
    ])
}
