//! The part of `eniac explain` for a destination that is a Service.

use std::net::IpAddr;

use eniac_datapath::live::{Live, Route};
use eniac_model::Problem;
use eniac_model::service_lookup::{ServiceDescription, ServiceQuery};

use super::Flags;
use crate::inspect::explanation::Explanation;
use crate::inspect::outcome::Outcome;
use crate::inspect::service::{self, ServiceName, ServiceReport};
use crate::inspect::trace::{Packet, Path, Trace};
use crate::inspect::{Node, Pod};

impl Flags {
    /// Returns the Service that the destination names too, although it has been taken as a pod's name.
    pub(super) fn service_with_pods_name(&self, source: &Pod) -> Option<String> {
        let ServiceName { name, .. } = ServiceName::parse(&self.destination, namespace_of(source))?;
        Some(service::look_up(ServiceQuery::Name(name)).ok()??.name)
    }

    pub(super) async fn explain_named_service(
        &self,
        live: &Live,
        node: &Node,
        pod: &Pod,
    ) -> Result<Explanation, Problem> {
        let given = self.destination.trim();
        let unknown = || {
            Problem::new(
                format!(
                    "the destination {given:?} is neither an address nor a pod of this node, nor a Service with a ClusterIP"
                ),
                "Give ADDRESS, ADDRESS:PORT or SERVICE.NAMESPACE. Resolve a host name or a headless Service inside the pod, whose \
                 DNS may differ from the node's.",
            )
        };
        let ServiceName { name, port } = ServiceName::parse(given, namespace_of(pod)).ok_or_else(unknown)?;
        let service = service::look_up(ServiceQuery::Name(name))?.ok_or_else(unknown)?;
        let addresses = service.frontends.iter().map(|frontend| frontend.address.ip());
        let is_in_own_family =
            |address: &IpAddr| node.in_family(pod, address.is_ipv6()).is_some_and(|pod| !pod.is_egress_only);
        let address = addresses.min_by_key(|address| !is_in_own_family(address)).ok_or_else(unknown)?;
        let (packet, veth) = self.packet(node, pod, address)?;
        let number = port.as_ref().and_then(|port| port.parse().ok());
        self.explain_service(live, node, (&packet, veth), &service, (number, port.as_deref())).await
    }

    /// `dialled` is the destination's port, and `port` selects the Service's port by its number or its name.
    pub(super) async fn explain_service(
        &self,
        live: &Live,
        node: &Node,
        (packet, veth): (&Packet<'_>, u32),
        service: &ServiceDescription,
        (dialled, port): (Option<u16>, Option<&str>),
    ) -> Result<Explanation, Problem> {
        let Packet { pod, destination, protocol, .. } = *packet;
        let frontend = service::choose_frontend(service, destination, protocol, port);
        let dialled = dialled.or(frontend.as_ref().ok().map(|frontend| frontend.address.port()));
        let trace = Trace::without_exits(Path::Service, Vec::new());
        let mut explanation = self.explanation(pod, pod.address, (destination, dialled), trace);
        let mut report = ServiceReport { name: service.name.clone(), endpoints: Vec::new() };
        let route = live.route(veth, (pod.address, destination), packet.is_strict()).await?;
        let is_held_by_node = !service.is_external && matches!(route, Route::Local);
        let chosen = frontend.and_then(|frontend| {
            Ok((frontend.protocol, frontend.endpoints.as_ref().map_err(|none| Outcome::Fails(none.clone()))?))
        });
        match service.doubt.clone().map_or(chosen, |doubt| Err(Outcome::Unknown(doubt))) {
            Err(outcome) => explanation.outcome = outcome,
            Ok(_) if is_held_by_node => {
                explanation.outcome = Outcome::Unknown(Problem::new(
                    format!(
                        "the node itself has the address {destination}, as with a DNS cache or kube-proxy's IPVS mode"
                    ),
                    "Check that program, or give one of the Service's endpoints as the destination.",
                ));
            }
            Ok((port_protocol, endpoints)) => {
                let (policy, probes) = (&live.policy()?, !self.no_probe);
                let flow = service::Flow {
                    live,
                    node,
                    policy,
                    service,
                    packet,
                    veth,
                    protocol: port_protocol,
                    probes,
                };
                report.follow(&flow, endpoints).await?;
                explanation.outcome = report.outcome();
                explanation.endpoints = endpoints.iter().map(|endpoint| endpoint.address.ip()).collect();
                if report.endpoints.len() < endpoints.len() {
                    let sample = format!(
                        "Only {} of the {} endpoints were checked.",
                        report.endpoints.len(),
                        endpoints.len()
                    );
                    explanation.trace.reasons.push(sample);
                }
                if report.has_silent_endpoint() {
                    let caveat = "A UDP endpoint that stays silent may be listening, or a security group may block it.";
                    explanation.trace.reasons.push(caveat.into());
                }
                let view = live.service(destination, protocol, dialled)?;
                let lacks_rules = view.is_none() && !service.is_external && live.direct_path()?.is_open;
                if lacks_rules && explanation.outcome.problem().is_none() {
                    explanation.outcome = Outcome::Unknown(Problem::new(
                        format!(
                            "eniac finds no rule of kube-proxy for {destination}, and the Service does not work without one"
                        ),
                        "Check that kube-proxy runs on this node, and read its log.",
                    ));
                }
                self.apply_direct_path(live, node, view.as_ref(), &mut explanation)?;
            }
        }
        explanation.service = Some(report);
        Ok(explanation)
    }
}

fn namespace_of(pod: &Pod) -> &str {
    pod.name.split('/').next().unwrap_or_default()
}
