//! `eniac explain`: the path that a packet from or to a pod would take, and what network policy decides for it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use anstyle::AnsiColor;
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use eniac_common::{DropReason, PolicyDirection, Protocol};
use eniac_datapath::live::{Live, ServiceView};
use eniac_model::Problem;
use serde::Serialize;

use super::direct::{self, NewFlow};
use super::policy::{self, Action, Attempt, Verdict};
use super::trace::{self, Packet, Path, Trace};
use super::{End, Node, PROTOCOLS, Pod, VERSION, protocol_name};
use crate::text::{self, printable, sections, table};

const EXAMPLES: &str = "\
Examples:
  eniac explain default/web 10.0.64.10
  eniac explain loader 52.92.128.1:443 --json
  eniac explain web db:53 --protocol udp
  eniac explain 10.0.64.10 web:8080

It exits with 0 if the packet would be forwarded, 1 if it would be dropped, and 2 if it cannot tell.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// A pod of this node (NAMESPACE/NAME, NAME or its address), or any address if the destination is such a pod.
    source: String,
    /// An address or a pod of this node, with or without :PORT.
    destination: String,
    #[arg(long, default_value = "tcp", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(PROTOCOLS.map(|(_, name)| name)).map(protocol))]
    protocol: Protocol,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

fn protocol(name: String) -> Protocol {
    PROTOCOLS
        .iter()
        .find(|(_, known)| known.eq_ignore_ascii_case(&name))
        .map_or(Protocol::Tcp, |known| known.0)
}

#[derive(Serialize)]
struct Explanation {
    version: u32,
    /// The sender, or the receiver if the sender is not a pod of this node.
    pod: String,
    address: IpAddr,
    source: IpAddr,
    destination: End,
    protocol: String,
    #[serde(flatten)]
    trace: Trace,
    /// Whether the flow would skip the network stack from its first packet.
    direct_path: bool,
    /// The Service's current or recent endpoints. This is empty unless the path is `service`.
    endpoints: Vec<IpAddr>,
    network_policy: Vec<Verdict>,
}

impl Flags {
    pub async fn run(self) -> Result<ExitCode, Problem> {
        let live = super::open()?;
        let explanation = self.explain(&live, &Node::read(&live).await?).await?;
        text::print(&if self.json { text::json(&explanation)? } else { render(&explanation) });
        Ok(if explanation.trace.path == Path::Dropped { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }

    async fn explain(&self, live: &Live, node: &Node) -> Result<Explanation, Problem> {
        let (destination, port) = self.destination(node)?;
        // The source's port is of no use, but may have been copied from `eniac monitor`.
        let source = parse_address(self.source.trim()).map(|(address, _)| address);
        match source {
            Some(source) if !node.pods.contains_key(&source) && node.pods.contains_key(&destination) => {
                self.explain_inbound(live, node, source, (destination, port))
            }
            _ => {
                let pod =
                    node.find(&source.map_or_else(|| self.source.clone(), |source| source.to_string()))?;
                self.explain_outbound(live, node, pod, (destination, port)).await
            }
        }
    }

    fn explain_inbound(
        &self,
        live: &Live,
        node: &Node,
        source: IpAddr,
        (destination, port): (IpAddr, Option<u16>),
    ) -> Result<Explanation, Problem> {
        let pod = &node.pods[&destination];
        let pod =
            node.in_family(pod, source.is_ipv6()).filter(|pod| !pod.is_egress_only).ok_or_else(|| {
                Problem::new(
                    format!("{} accepts no connections in the IP family of {source}", pod.name),
                    "Give a source in the other family.",
                )
            })?;
        let mut explanation = self.explanation(
            pod,
            source,
            (pod.address, port),
            Trace::without_exits(Path::Inbound, Vec::new()),
        );
        if node.has_address(source) {
            explanation.trace.reasons.push(
                "The node's own connections are always allowed. A NodePort's client that kube-proxy masquerades to this address is not: it is judged by the address.".into(),
            );
        } else {
            self.apply_policy(live, node, &mut explanation)?;
            let others = "Security groups and the sender's node may drop the packet before it gets here.";
            explanation.trace.reasons.push(others.into());
        }
        self.apply_direct_path(live, node, None, &mut explanation)?;
        Ok(explanation)
    }

    async fn explain_outbound(
        &self,
        live: &Live,
        node: &Node,
        pod: &Pod,
        (destination, port): (IpAddr, Option<u16>),
    ) -> Result<Explanation, Problem> {
        let pod = node.in_family(pod, destination.is_ipv6()).ok_or_else(|| {
            let (family, setting) = if destination.is_ipv6() { ("IPv6", "V6") } else { ("IPv4", "V4") };
            Problem::new(
                format!("{} has no {family}", pod.name),
                format!("With ENABLE_{setting}_EGRESS, new pods reach {family} destinations through the node's address."),
            )
        })?;
        let (Some(entry), Some(veth)) = (node.tables.pods.get(&pod.address.into()), pod.veth) else {
            return Err(Problem::new(
                format!("the veth of {} no longer exists", pod.name),
                "Restart the pod.",
            ));
        };
        if destination == pod.address {
            return Err(Problem::new(
                format!("{destination} is the pod's own address"),
                "Give another destination.",
            ));
        }
        let packet = Packet { pod, entry, destination, protocol: self.protocol };
        let service = live.service(destination, self.protocol, port)?;
        let mut endpoints: BTreeSet<_> =
            service.iter().flat_map(|service| &service.endpoints).map(SocketAddr::ip).collect();
        if endpoints.is_empty() {
            // These are the addresses to which conntrack shows the destination being rewritten, as for a Service.
            endpoints = live.rewritten_to(destination, port)?;
        }
        let route = live.route(veth, (pod.address, destination), packet.is_strict()).await;
        let trace = trace::follow(node, &packet, &route?);
        let may_be_service =
            matches!(trace.path, Path::Translated | Path::Untranslated) && is_private(destination);
        let mut explanation = self.explanation(pod, pod.address, (destination, port), trace);

        // If no port is given, a conntrack entry for the node's own address shows only that some NodePort is in use.
        if !endpoints.is_empty() && (port.is_some() || !node.has_address(destination)) {
            let reasons = vec![
                format!("The node rewrites connections to {destination}, as for a Service."),
                "Run this again with an endpoint as the destination, which is also what network policy judges. Such a flow is never striped, and kube-proxy may masquerade it."
                    .into(),
            ];
            explanation.trace = Trace::without_exits(Path::Service, reasons);
            explanation.endpoints = endpoints.into_iter().collect();
        } else if explanation.trace.path != Path::Dropped {
            self.apply_policy(live, node, &mut explanation)?;
            if may_be_service {
                let caveat = "This does not apply if the destination is a Service's address. In that case, give one of its endpoints.";
                explanation.trace.reasons.push(caveat.into());
            }
        }
        self.apply_direct_path(live, node, service.as_ref(), &mut explanation)?;
        if node.pods.values().any(|other| other.name == pod.name && other.veth != pod.veth) {
            explanation.trace.reasons.push(
                "The pod has other interfaces. To trace one of them, give its address in place of the pod's name.".into(),
            );
        }
        Ok(explanation)
    }

    fn explanation(
        &self,
        pod: &Pod,
        source: IpAddr,
        (address, port): (IpAddr, Option<u16>),
        trace: Trace,
    ) -> Explanation {
        Explanation {
            version: VERSION,
            pod: pod.name.clone(),
            address: pod.address,
            source,
            destination: End::new(address.into(), port.unwrap_or(0)),
            protocol: protocol_name(self.protocol as u32),
            trace,
            direct_path: false,
            endpoints: Vec::new(),
            network_policy: Vec::new(),
        }
    }

    fn apply_policy(&self, live: &Live, node: &Node, explanation: &mut Explanation) -> Result<(), Problem> {
        let End { address: server, port } = explanation.destination;
        let attempt = Attempt { client: explanation.source, server, protocol: self.protocol, port };
        explanation.network_policy = policy::judge(&live.policy()?, node, &attempt)?;
        for verdict in &explanation.network_policy {
            explanation.trace.reasons.push(verdict.sentence());
            if verdict.action == Action::Deny {
                explanation.trace.drop_as(match verdict.direction {
                    PolicyDirection::Ingress => DropReason::PolicyIngress,
                    PolicyDirection::Egress => DropReason::PolicyEgress,
                });
            }
        }
        Ok(())
    }

    fn apply_direct_path(
        &self,
        live: &Live,
        node: &Node,
        service: Option<&ServiceView>,
        explanation: &mut Explanation,
    ) -> Result<(), Problem> {
        let Explanation { source, destination, trace, direct_path, .. } = explanation;
        if trace.path == Path::Dropped {
            return Ok(());
        }
        let server = SocketAddr::new(destination.address, destination.port.unwrap_or(0));
        let flow = NewFlow { client: *source, server, protocol: self.protocol, trace, service };
        let obstacle = direct::obstacle(&live.direct_path()?, node, &flow);
        *direct_path = obstacle.is_none();
        trace.reasons.push(obstacle.map_or_else(
            || "The flow takes the direct path, so netfilter and conntrack do not see it.".into(),
            |obstacle| format!("The flow takes the stack path, since {obstacle}."),
        ));
        Ok(())
    }

    fn destination(&self, node: &Node) -> Result<(IpAddr, Option<u16>), Problem> {
        let given = self.destination.trim();
        let with_port =
            given.rsplit_once(':').and_then(|(name, port)| Some((name, Some(port.parse().ok()?))));
        let (name, port) = with_port.unwrap_or((given, None));
        match parse_address(given) {
            Some((IpAddr::V6(address), _)) if address.is_unicast_link_local() => Err(Problem::new(
                format!("{address} is link-local, so it never leaves the pod's veth"),
                "Give another destination.",
            )),
            Some(destination) => Ok(destination),
            None if node.pods.values().any(|pod| pod.is_called(&name.to_lowercase())) => {
                Ok((node.find(name)?.address, port))
            }
            None => Err(Problem::new(
                format!("the destination {given:?} is neither an address nor a pod of this node"),
                "Give ADDRESS or ADDRESS:PORT. Resolve a host name inside the pod, whose DNS may differ from the node's.",
            )),
        }
    }
}

/// Parses `ADDRESS` or `ADDRESS:PORT`.
fn parse_address(text: &str) -> Option<(IpAddr, Option<u16>)> {
    let with_port = text.parse::<SocketAddr>().map(|socket| (socket.ip(), Some(socket.port())));
    let (address, port) = with_port.or_else(|_| text.parse().map(|address| (address, None))).ok()?;
    Some((address.to_canonical(), port))
}

fn is_private(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_private(),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}

fn render(explanation: &Explanation) -> String {
    let Explanation { pod, address, source, destination, protocol, trace, endpoints, .. } = explanation;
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
        Path::Service => format!("to a Service endpoint, recently {}", endpoints.join(", ")),
        Path::Inbound => "delivered to the pod".into(),
        Path::Dropped => format!("dropped ({})", trace.drop_reason.unwrap_or("by the kernel")),
    };
    let colour = if trace.path == Path::Dropped { AnsiColor::Red } else { AnsiColor::Green };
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
        table("ENI CARD DEVICE LINK VLAN SOURCE", exits.collect()),
        trace.reasons.iter().map(|reason| format!("- {}\n", printable(reason))).collect(),
    ])
}
