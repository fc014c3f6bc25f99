//! The lines of `eniac flows --follow`, and the options that select them.

use std::fmt::Write;
use std::net::IpAddr;
use std::time::Duration;

use anstyle::AnsiColor;
use clap::{Args, ValueEnum};
use eniac_model::flow_log::Ending;
use eniac_model::text::json_name;
use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::End;
use crate::text::{amount, json_line, paint, printable};

/// A reader that serves the kubectl plugin prints an empty line at its start, and after each such time without a line.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
pub struct Line {
    pub version: u32,
    pub time: Timestamp,
    /// Only the kubectl plugin names the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "kebab-case")]
pub enum Event {
    Open(Connection),
    /// eniac has begun to drop packets of a connection that was already open.
    Drop(Connection),
    End(Connection),
    /// `connections` were never seen, of any pod. `lines` were discarded, because the output was not read fast enough.
    Lost {
        connections: u64,
        lines: u64,
    },
}

/// A connection as one pod sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connection {
    pub pod: String,
    /// This is null for a TCP connection that was open before the log began.
    pub direction: Option<Direction>,
    pub protocol: String,
    pub local: End,
    /// The real peer: a Service's endpoint, or a client before any masquerade.
    pub peer: End,
    /// The peer's name, if it is a pod of the same node.
    pub peer_pod: Option<String>,
    pub service: Option<Service>,
    /// The client's address as the server sees it, if the node has translated it.
    pub translation: Option<End>,
    pub destination: String,
    pub card: Option<u16>,
    pub path: String,
    pub verdict: Verdict,
    pub drop_reason: Option<String>,
    pub policy: Option<String>,
    pub rule: Option<String>,
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub sent_packets: u64,
    pub received_packets: u64,
    pub duration_seconds: f64,
    pub ending: Option<Ending>,
}

/// The address that the client dialled, if the node has translated it or it is a Service's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Service {
    /// `namespace/name`, if the agent knows the Service.
    pub name: Option<String>,
    #[serde(flatten)]
    pub end: End,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Direction {
    Egress,
    Ingress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// eniac has dropped no packet.
    Forwarded,
    /// Network policy has denied the connection.
    Denied,
    /// Network policy would have denied it, but is in the mode audit.
    Audited,
    /// eniac has dropped a packet for another reason.
    Dropped,
}

#[derive(Args, Clone, Debug, Default)]
pub struct ConnectionFilter {
    /// Show only connections with an end, Service or translation at these addresses or ranges.
    #[arg(long, requires = "follow", value_delimiter = ',', value_parser = range)]
    address: Vec<IpNet>,
    /// Show only connections with an end, Service or translation at these ports.
    #[arg(long, requires = "follow", value_delimiter = ',')]
    port: Vec<u16>,
    /// Show only connections with these verdicts.
    #[arg(long, requires = "follow", value_delimiter = ',', ignore_case = true)]
    verdict: Vec<Verdict>,
}

fn range(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .or(Err("give an address, or a range such as 10.0.0.0/16"))
}

impl ConnectionFilter {
    pub fn matches(&self, connection: &Connection) -> bool {
        let Connection { local, peer, service, translation, verdict, .. } = connection;
        let ends = || {
            [local, peer].into_iter().chain(translation).chain(service.as_ref().map(|service| &service.end))
        };
        let has_address = |range: &IpNet| ends().any(|end| range.contains(&end.address));
        let has_port = |port: &u16| ends().any(|end| end.port == Some(*port));
        (self.address.is_empty() || self.address.iter().any(has_address))
            && (self.port.is_empty() || self.port.iter().any(has_port))
            && (self.verdict.is_empty() || self.verdict.contains(verdict))
    }

    /// Returns the arguments from which clap would parse this filter.
    pub fn arguments(&self) -> Vec<String> {
        let addresses = self.address.iter().map(|range| format!("--address={range}"));
        let ports = self.port.iter().map(|port| format!("--port={port}"));
        let verdicts = self.verdict.iter().map(|verdict| format!("--verdict={}", json_name(verdict)));
        addresses.chain(ports).chain(verdicts).collect()
    }
}

impl Line {
    pub fn format(&self, as_json: bool) -> String {
        if as_json {
            return json_line(self);
        }
        let description = match &self.event {
            Event::Open(connection) => connection.describe("open"),
            Event::Drop(connection) => connection.describe("drop"),
            Event::End(connection) => connection.describe("end "),
            Event::Lost { connections, lines } => format!(
                "{}  {connections} connections that were not seen in time, and {lines} lines that were not read in time",
                paint(AnsiColor::Yellow, "lost")
            ),
        };
        let node = self.node.as_ref().map(|node| printable(node) + "  ").unwrap_or_default();
        format!("{}  {node}{description}\n", self.time.strftime("%H:%M:%S%.3fZ"))
    }
}

impl Connection {
    fn describe(&self, event: &str) -> String {
        let arrow = match self.direction {
            Some(Direction::Egress) => ">",
            Some(Direction::Ingress) => "<",
            None => "<>",
        };
        let port = self.local.port.map(|port| format!(":{port}")).unwrap_or_default();
        let mut parts = vec![format!("{}{port} {arrow} {} {}", self.pod, self.peer_name(), self.protocol)];
        parts.extend(self.service.as_ref().map(|service| match &service.name {
            Some(name) => format!("Service {name} ({})", service.end),
            None => format!("dialled {}", service.end),
        }));
        parts.extend(self.translation.map(|end| format!("as {end}")));
        parts.extend(self.card.map(|card| format!("card {card}")));
        parts.extend([self.destination.clone(), self.path.clone()]);
        let mut outcome = String::new();
        let reasons: Vec<_> =
            [&self.drop_reason, &self.policy, &self.rule].into_iter().flatten().cloned().collect();
        if !reasons.is_empty() {
            let _ = write!(outcome, " ({})", reasons.join(": "));
        }
        if let Some(ending) = self.ending {
            let (sent, received) = (amount(self.sent_bytes), amount(self.received_bytes));
            let seconds = self.duration_seconds;
            let _ = write!(
                outcome,
                ", {} after {seconds:.3}s, sent {sent}B, received {received}B",
                json_name(ending)
            );
        }
        let colour = match self.verdict {
            Verdict::Forwarded => AnsiColor::Green,
            Verdict::Audited => AnsiColor::Yellow,
            Verdict::Denied | Verdict::Dropped => AnsiColor::Red,
        };
        let verdict = paint(colour, &json_name(self.verdict));
        format!("{event}  {}, {verdict}{}", printable(&parts.join(", ")), printable(&outcome))
    }

    /// Returns the peer's name and port if it is a pod of the same node, or else its address and port.
    pub fn peer_name(&self) -> String {
        match (&self.peer_pod, self.peer.port) {
            (Some(pod), Some(port)) => format!("{pod}:{port}"),
            (Some(pod), None) => pod.clone(),
            (None, _) => self.peer.to_string(),
        }
    }
}
