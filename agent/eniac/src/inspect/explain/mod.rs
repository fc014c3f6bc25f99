//! `eniac explain`: the path that a packet from or to a pod would take, and what network policy decides for it.

mod to_service;

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::ExitCode;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use eniac_common::Protocol;
use eniac_datapath::live::{Live, ServiceView};
use eniac_model::Problem;
use eniac_model::policy::PortProtocol;
use eniac_model::service_lookup::ServiceQuery;
use ipnet::Ipv4Net;

use super::direct::{self, NewFlow};
use super::explanation::{Explanation, render};
use super::outcome::Outcome;
use super::policy::{self, Attempt};
use super::service;
use super::trace::{self, Packet, Path, Trace};
use super::{End, Node, PROTOCOLS, Pod, VERSION, protocol_name};
use eniac_output::text;

const EXAMPLES: &str = "\
Examples:
  eniac explain default/web 10.0.64.10
  eniac explain loader 52.92.128.1:443 --json
  eniac explain web db:53 --protocol udp
  eniac explain web svc/api:http
  eniac explain 10.0.64.10 web:8080

It exits with 0 if the packet would be forwarded, 1 if it would be dropped or a Service would fail, and 2 if it cannot tell.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Flags {
    /// A pod of this node (NAMESPACE/NAME, NAME or its address), or any address if the destination is such a pod.
    source: String,
    /// An address, a pod of this node, or a Service (svc/NAME or NAME.NAMESPACE), with or without :PORT.
    destination: String,
    #[arg(long, default_value = "tcp", ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(PROTOCOLS.map(|(_, name)| name)).map(protocol))]
    protocol: Protocol,
    /// Do not check from the node that a Service's endpoints listen.
    #[arg(long)]
    no_probe: bool,
    /// Assume that the destination is not a Service, if the agent cannot tell.
    #[arg(long)]
    not_a_service: bool,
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

impl Flags {
    pub async fn run(self) -> Result<ExitCode, Problem> {
        let live = super::open()?;
        let mut explanation = self.explain(&live, &Node::read(&live).await?).await?;
        if explanation.trace.path == Path::Dropped {
            explanation.outcome = Outcome::Dropped;
        }
        text::print_report(&explanation, self.json, render)?;
        Ok(explanation.outcome.exit_code())
    }

    async fn explain(&self, live: &Live, node: &Node) -> Result<Explanation, Problem> {
        // The source's port is of no use, but may have been copied from `eniac monitor`.
        let source = parse_address(self.source.trim()).map(|(address, _)| address);
        let find_pod = || node.find(&source.map_or_else(|| self.source.clone(), |source| source.to_string()));
        let Some((destination, port)) = self.destination(node)? else {
            return self.explain_named_service(live, node, find_pod()?).await;
        };
        match source {
            Some(source) if !node.pods.contains_key(&source) && node.pods.contains_key(&destination) => {
                self.explain_inbound(live, node, source, (destination, port))
            }
            _ => {
                let pod = find_pod()?;
                let mut explanation = self.explain_outbound(live, node, pod, (destination, port)).await?;
                if let Some(name) = self.service_with_pods_name(pod) {
                    let hint = format!(
                        "The destination was taken as a pod. For the Service of that name, give svc/{name}."
                    );
                    explanation.trace.reasons.push(hint);
                }
                Ok(explanation)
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
        let (packet, veth) = self.packet(node, pod, destination)?;
        let pod = packet.pod;
        if destination == pod.address {
            return Err(Problem::new(
                format!("{destination} is the pod's own address"),
                "Give another destination.",
            ));
        }
        let dialled = service::port_protocol(self.protocol).zip(port);
        let query = ServiceQuery::Destination {
            address: destination,
            port: dialled,
            is_node: node.has_address(destination),
        };
        let lookup = if node.pods.contains_key(&destination) { Ok(None) } else { service::look_up(query) };
        if let Ok(Some(service)) = &lookup {
            // An external port may differ from the Service's port that it leads to.
            let service_port = port.filter(|_| !service.is_external).map(|port| port.to_string());
            return self
                .explain_service(live, node, (&packet, veth), service, (port, service_port.as_deref()))
                .await;
        }
        let service = live.service(destination, self.protocol, port)?;
        let mut endpoints: BTreeSet<_> =
            service.iter().flat_map(|service| &service.endpoints).map(SocketAddr::ip).collect();
        if endpoints.is_empty() {
            // These are the addresses to which conntrack shows the destination being rewritten, as for a Service.
            endpoints = live.rewritten_to(destination, port)?;
        }
        let route = live.route(veth, (pod.address, destination), packet.is_strict()).await;
        let trace = trace::follow(node, &packet, &route?);
        let is_node_port = port.is_some_and(|port| node.tables.config.node_ports.contains(port));
        let leaves_vpc =
            matches!(trace.path, Path::Translated | Path::Untranslated | Path::Excluded | Path::Striped);
        let may_be_service = service.is_some()
            || (leaves_vpc && is_private(destination))
            || (trace.path == Path::Node && is_node_port);
        let mut explanation = self.explanation(pod, pod.address, (destination, port), trace);

        // If no port is given, a conntrack entry for the node's own address shows only that some NodePort is in use.
        if !endpoints.is_empty() && (port.is_some() || !node.has_address(destination)) {
            let reason = format!("The node rewrites connections to {destination}, as for a Service.");
            explanation.trace = Trace::without_exits(Path::Service, vec![reason]);
            explanation.endpoints = endpoints.into_iter().collect();
            explanation.outcome = Outcome::Unknown(lookup.err().unwrap_or_else(|| {
                Problem::new(
                    "the agent knows no Service at that address",
                    "Run this again with an endpoint as the destination.",
                )
            }));
        } else if explanation.trace.path != Path::Dropped {
            self.apply_policy(live, node, &mut explanation)?;
            let doubt = match lookup {
                Err(Problem { cause, fix, .. }) if may_be_service => Some(Problem::new(
                    format!("eniac cannot tell whether the destination is a Service: {cause}"),
                    format!("{fix} If it is not a Service, pass --not-a-service."),
                )),
                _ if explanation.trace.path == Path::Vpc && is_node_port => {
                    other_nodes_node_port(destination, dialled)
                }
                _ => None,
            };
            if let Some(doubt) = doubt.filter(|_| !self.not_a_service) {
                explanation.outcome = Outcome::Unknown(doubt);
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

    /// Returns the pod's packet to the destination, and the ifindex of the pod's veth.
    fn packet<'a>(
        &self,
        node: &'a Node,
        pod: &Pod,
        destination: IpAddr,
    ) -> Result<(Packet<'a>, u32), Problem> {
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
        Ok((Packet { pod, entry, destination, protocol: self.protocol }, veth))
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
            destination: End::new(address, port.unwrap_or(0)),
            protocol: protocol_name(self.protocol as u32),
            trace,
            direct_path: false,
            endpoints: Vec::new(),
            network_policy: Vec::new(),
            service: None,
            outcome: Outcome::Forwarded,
        }
    }

    fn apply_policy(&self, live: &Live, node: &Node, explanation: &mut Explanation) -> Result<(), Problem> {
        let End { address: server, port } = explanation.destination;
        let attempt = Attempt { client: explanation.source, server, protocol: self.protocol, port };
        explanation.network_policy = policy::judge(&live.policy()?, node, &attempt)?;
        explanation.trace.apply_verdicts(&explanation.network_policy);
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

    /// Returns `None` if the destination is neither an address nor a pod of this node.
    fn destination(&self, node: &Node) -> Result<Option<(IpAddr, Option<u16>)>, Problem> {
        let given = self.destination.trim();
        let with_port =
            given.rsplit_once(':').and_then(|(name, port)| Some((name, Some(port.parse().ok()?))));
        let (name, port) = with_port.unwrap_or((given, None));
        match parse_address(given) {
            Some((IpAddr::V6(address), _)) if address.is_unicast_link_local() => Err(Problem::new(
                format!("{address} is link-local, so it never leaves the pod's veth"),
                "Give another destination.",
            )),
            Some(destination) => Ok(Some(destination)),
            None if node.pods.values().any(|pod| pod.is_called(&name.to_lowercase())) => {
                Ok(Some((node.find(name)?.address, port)))
            }
            None => Ok(None),
        }
    }
}

/// Parses `ADDRESS` or `ADDRESS:PORT`.
fn parse_address(text: &str) -> Option<(IpAddr, Option<u16>)> {
    let with_port = text.parse::<SocketAddr>().map(|socket| (socket.ip(), Some(socket.port())));
    let (address, port) = with_port.or_else(|_| text.parse().map(|address| (address, None))).ok()?;
    Some((address.to_canonical(), port))
}

/// The agent does not know the other nodes' addresses, so any address of the VPC may have the NodePorts.
fn other_nodes_node_port(address: IpAddr, port: Option<(PortProtocol, u16)>) -> Option<Problem> {
    let name = service::look_up(ServiceQuery::Destination { address, port, is_node: true }).ok()??.name;
    Some(Problem::new(
        format!(
            "if {address} is a node, the port is a NodePort of the Service {name}, and that node chooses the endpoint"
        ),
        format!("Give svc/{name} as the destination. If the address is not a node's, pass --not-a-service."),
    ))
}

/// Whether the address is in a range from which clusters take their ClusterIPs.
fn is_private(address: IpAddr) -> bool {
    const SHARED_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10);
    match address {
        IpAddr::V4(address) => address.is_private() || SHARED_RANGE.contains(&address),
        IpAddr::V6(address) => address.is_unique_local(),
    }
}
