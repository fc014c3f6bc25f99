//! Describes the flow log's entries, with the names of their pods, Services and rules.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use eniac_common::{
    DestinationClass, DropReason, Flow, LoggedFlow, LoggedFlowKey, Opener, PacketPath, Protocol,
};
use eniac_datapath::live::{ClassView, Live, PolicyView};
use eniac_model::Problem;
use eniac_model::protocol::Request;
use eniac_model::service_lookup::{ServiceDescription, ServiceQuery};
use eniac_output::flow_log::{Connection, Direction, Service, Verdict};

use super::policy::RuleName;
use super::service::port_protocol;
use super::{End, Node, protocol_name};
use crate::agent::ask;

/// How long the agent's answers about Services are kept.
const SERVICE_LIFETIME: Duration = Duration::from_secs(30);
/// The most time that one batch of entries waits for the agent. Any further Service is shown without its name.
const MAX_LOOKUP_TIME: Duration = Duration::from_millis(200);

pub struct Describer<'a> {
    live: &'a Live,
    pub node: Node,
    policy: PolicyView,
    classes: ClassView,
    /// The pods' names by the ifindexes of their veths. A deleted pod stays while the log has its entries.
    pods: HashMap<u32, String>,
    services: HashMap<(End, Protocol), Option<String>>,
    services_since: Instant,
    lookup_time_left: Duration,
}

impl<'a> Describer<'a> {
    pub async fn new(live: &'a Live) -> Result<Self, Problem> {
        let mut describer = Self {
            live,
            node: Node::read(live).await?,
            policy: live.policy()?,
            classes: live.destination_classes()?,
            pods: HashMap::new(),
            services: HashMap::new(),
            services_since: Instant::now(),
            lookup_time_left: MAX_LOOKUP_TIME,
        };
        describer.learn_pods();
        Ok(describer)
    }

    /// Prepares for a batch of `entries`. It reads the node again if one of them is of a new pod or ENI.
    pub async fn prepare(&mut self, entries: &[(LoggedFlowKey, LoggedFlow)]) -> Result<(), Problem> {
        self.lookup_time_left = MAX_LOOKUP_TIME;
        if self.services_since.elapsed() > SERVICE_LIFETIME {
            self.services.clear();
            self.services_since = Instant::now();
        }
        let is_known = |(key, entry): &(LoggedFlowKey, LoggedFlow)| {
            self.pods.contains_key(&key.veth_ifindex)
                && (entry.eni_ifindex == 0
                    || self.node.tables.enis.contains_key(&entry.eni_ifindex)
                    || self.node.pod_behind(key.veth_ifindex).is_none())
        };
        if entries.iter().all(is_known) {
            return Ok(());
        }
        self.reread_node(entries).await
    }

    pub async fn reread_node(&mut self, entries: &[(LoggedFlowKey, LoggedFlow)]) -> Result<(), Problem> {
        self.node = Node::read(self.live).await?;
        let mut earlier = std::mem::take(&mut self.pods);
        self.learn_pods();
        for (key, _) in entries {
            // A pod that was deleted before this process saw it is known only by its address.
            let name = || {
                earlier.remove(&key.veth_ifindex).unwrap_or_else(|| End::new(key.flow.local, 0).to_string())
            };
            self.pods.entry(key.veth_ifindex).or_insert_with(name);
        }
        Ok(())
    }

    fn learn_pods(&mut self) {
        self.pods.extend(self.node.pods.values().filter_map(|pod| Some((pod.veth?, pod.name.clone()))));
    }

    pub fn pod_name(&self, key: &LoggedFlowKey) -> &str {
        self.pods.get(&key.veth_ifindex).map_or("", String::as_str)
    }

    pub fn describe(&mut self, key: &LoggedFlowKey, entry: &LoggedFlow) -> Connection {
        let (local, remote) = ends(&key.flow);
        let (outer_local, peer) = ends(if entry.has_outer { &entry.outer } else { &key.flow });
        let (service, translation) =
            self.service_and_translation(key.flow.protocol, entry, [local, remote], [outer_local, peer]);
        let drop_reason = DropReason::ALL.iter().find(|reason| **reason as u32 == entry.drop_reason);
        let verdict = match drop_reason {
            Some(reason) if reason.is_policy() => Verdict::Denied,
            Some(_) => Verdict::Dropped,
            None if entry.is_audited => Verdict::Audited,
            None => Verdict::Forwarded,
        };
        let is_by_policy = matches!(verdict, Verdict::Denied | Verdict::Audited);
        let RuleName { policy, rule } =
            if is_by_policy { RuleName::of(&self.policy, entry.rule) } else { RuleName::default() };
        let peer_pod = self.node.pods.get(&peer.address).map(|pod| pod.name.clone());
        // A dropped packet has crossed no ENI, wherever it was going.
        let is_local = drop_reason.is_none() || peer_pod.is_some() || self.node.has_address(peer.address);
        let class = if entry.eni_ifindex == 0 && is_local {
            DestinationClass::SameNode
        } else {
            self.classes.of(peer.address)
        };
        Connection {
            pod: self.pod_name(key).into(),
            direction: match entry.opener {
                Opener::Pod => Some(Direction::Egress),
                Opener::Peer => Some(Direction::Ingress),
                Opener::Unknown => None,
            },
            protocol: protocol_name(key.flow.protocol as u32),
            local,
            peer,
            peer_pod,
            service,
            translation,
            destination: class.label().into(),
            card: self.node.tables.enis.get(&entry.eni_ifindex).map(|eni| eni.card),
            path: match entry.path {
                PacketPath::Stack => "stack",
                PacketPath::Cached => "cached",
                PacketPath::Direct => "direct",
            }
            .into(),
            verdict,
            drop_reason: drop_reason.map(|reason| reason.label().into()),
            policy,
            rule,
            sent_bytes: entry.sent.bytes,
            received_bytes: entry.received.bytes,
            sent_packets: entry.sent.packets,
            received_packets: entry.received.packets,
            duration_seconds: Duration::from_nanos(entry.last_ns.saturating_sub(entry.first_ns))
                .as_secs_f64(),
            ending: None,
        }
    }

    /// Compares the pod's view of a connection with the view beyond the node. The server's end differs for a Service,
    /// and the client's end differs under SNAT or a masquerade.
    fn service_and_translation(
        &mut self,
        protocol: Protocol,
        entry: &LoggedFlow,
        [local, remote]: [End; 2],
        [outer_local, outer_remote]: [End; 2],
    ) -> (Option<Service>, Option<End>) {
        let differs = |end: End, other: End| (end != other).then_some(end);
        let (at_local, at_remote) = (differs(outer_local, local), differs(remote, outer_remote));
        let (dialled, translation) = match entry.opener {
            Opener::Peer => (at_local, at_remote),
            Opener::Pod => (at_remote, at_local),
            // Only the agent's Services can tell which end was dialled.
            Opener::Unknown => {
                let mut is_service =
                    |end: Option<End>| end.and_then(|end| self.service_name(end, protocol)).is_some();
                if is_service(at_remote) {
                    (at_remote, at_local)
                } else if is_service(at_local) {
                    (at_local, at_remote)
                } else {
                    (None, at_local.filter(|_| at_remote.is_none()))
                }
            }
        };
        let service = match dialled {
            Some(end) => Some(Service { name: self.service_name(end, protocol), end }),
            // kube-proxy rejects a connection to a Service that has no endpoints, so its packet never leaves.
            None if entry.opener == Opener::Pod && !entry.has_outer => {
                self.service_name(remote, protocol).map(|name| Service { name: Some(name), end: remote })
            }
            None => None,
        };
        (service, translation)
    }

    fn service_name(&mut self, end: End, protocol: Protocol) -> Option<String> {
        if let Some(name) = self.services.get(&(end, protocol)) {
            return name.clone();
        }
        if self.lookup_time_left.is_zero() {
            return None;
        }
        let port = port_protocol(protocol).zip(end.port)?;
        let query = ServiceQuery::Destination {
            address: end.address,
            port: Some(port),
            is_node: self.node.has_address(end.address),
        };
        let began = Instant::now();
        let answer = ask::<Option<ServiceDescription>>(Request::Service { query }, MAX_LOOKUP_TIME);
        self.lookup_time_left = self.lookup_time_left.saturating_sub(began.elapsed());
        let name = answer.ok()?.map(|service| service.name);
        self.services.insert((end, protocol), name.clone());
        name
    }
}

/// Returns a flow's local and remote ends. An ICMP echo has no ports.
fn ends(flow: &Flow) -> (End, End) {
    let port = |port| if flow.protocol.has_ports() { port } else { 0 };
    (End::new(flow.local, port(flow.local_port)), End::new(flow.remote, port(flow.remote_port)))
}
