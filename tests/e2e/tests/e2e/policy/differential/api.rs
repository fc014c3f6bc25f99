//! Decides a connection from the objects' JSON, as the API's documentation describes it. This shares no code with
//! eniac.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

#[derive(Clone, Copy, Debug)]
pub struct Attempt {
    pub client: IpAddr,
    pub server: IpAddr,
    pub protocol: &'static str,
    pub port: u16,
}

pub struct Cluster<'a> {
    pub objects: &'a [Value],
    /// The node under test. The policies of other nodes' pods are enforced by those nodes.
    pub node: &'a str,
}

/// The names that differ between the directions.
struct Direction {
    policy_type: &'static str,
    rules: &'static str,
    peers: &'static str,
}

const INGRESS: Direction = Direction { policy_type: "Ingress", rules: "ingress", peers: "from" };
const EGRESS: Direction = Direction { policy_type: "Egress", rules: "egress", peers: "to" };

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn contains(cidr: &Value, address: IpAddr) -> bool {
    cidr.as_str().unwrap().parse::<IpNet>().unwrap().contains(&address)
}

fn selects(selector: &Value, object: &Value) -> bool {
    let labels = &object["metadata"]["labels"];
    let mut pairs = selector["matchLabels"].as_object().into_iter().flatten();
    pairs.all(|(key, value)| labels[key] == *value)
        && items(&selector["matchExpressions"]).iter().all(|expression| {
            let value = &labels[expression["key"].as_str().unwrap()];
            match expression["operator"].as_str().unwrap() {
                "In" => items(&expression["values"]).contains(value),
                "NotIn" => !items(&expression["values"]).contains(value),
                "Exists" => !value.is_null(),
                _ => value.is_null(),
            }
        })
}

fn is_between(port: u16, first: &Value, last: &Value) -> bool {
    (first.as_u64().unwrap()..=last.as_u64().unwrap()).contains(&port.into())
}

/// An omitted protocol is TCP.
fn has_protocol(object: &Value, attempt: &Attempt) -> bool {
    object["protocol"].as_str().unwrap_or("TCP") == attempt.protocol
}

impl Cluster<'_> {
    pub fn allows(&self, attempt: &Attempt) -> bool {
        self.direction_allows(&EGRESS, attempt.client, attempt.server, attempt)
            && self.direction_allows(&INGRESS, attempt.server, attempt.client, attempt)
    }

    fn direction_allows(&self, direction: &Direction, own: IpAddr, peer: IpAddr, attempt: &Attempt) -> bool {
        let Some(pod) = self.pod_at(own).filter(|pod| pod["spec"]["nodeName"] == self.node) else {
            return true;
        };
        self.tier("Admin", direction, pod, peer, attempt)
            .or_else(|| self.network_policies(direction, pod, peer, attempt))
            .or_else(|| self.tier("Baseline", direction, pod, peer, attempt))
            .unwrap_or(true)
    }

    fn of_kind(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |object| object["kind"] == kind)
    }

    fn pod_at(&self, address: IpAddr) -> Option<&Value> {
        self.of_kind("Pod").find(|pod| {
            items(&pod["status"]["podIPs"]).iter().any(|entry| entry["ip"] == address.to_string())
        })
    }

    fn namespace_of(&self, pod: &Value) -> &Value {
        self.of_kind("Namespace")
            .find(|namespace| namespace["metadata"]["name"] == pod["metadata"]["namespace"])
            .unwrap()
    }

    fn is_named_port(&self, name: &Value, attempt: &Attempt) -> bool {
        let containers = self.pod_at(attempt.server).map_or(&[][..], |pod| items(&pod["spec"]["containers"]));
        let mut ports = containers.iter().flat_map(|container| items(&container["ports"]));
        ports.any(|port| {
            port["name"] == *name && port["containerPort"] == attempt.port && has_protocol(port, attempt)
        })
    }

    /// Returns `None` if no NetworkPolicy isolates the pod.
    fn network_policies(
        &self,
        direction: &Direction,
        pod: &Value,
        peer: IpAddr,
        attempt: &Attempt,
    ) -> Option<bool> {
        let isolates = |policy: &&Value| {
            let spec = &policy["spec"];
            let has_type = match items(&spec["policyTypes"]) {
                [] => direction.rules == "ingress" || !items(&spec["egress"]).is_empty(),
                types => types.iter().any(|name| name == direction.policy_type),
            };
            has_type
                && policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
                && selects(&spec["podSelector"], pod)
        };
        let has_peer = |item: &Value| match (&item["ipBlock"], self.pod_at(peer)) {
            (Value::Null, None) => false,
            (Value::Null, Some(other)) => {
                let has_namespace = match &item["namespaceSelector"] {
                    Value::Null => other["metadata"]["namespace"] == pod["metadata"]["namespace"],
                    selector => selects(selector, self.namespace_of(other)),
                };
                has_namespace && selects(&item["podSelector"], other)
            }
            (block, _) => {
                contains(&block["cidr"], peer)
                    && !items(&block["except"]).iter().any(|cidr| contains(cidr, peer))
            }
        };
        let has_port = |item: &Value| {
            has_protocol(item, attempt)
                && match &item["port"] {
                    Value::Null => true,
                    Value::String(_) => self.is_named_port(&item["port"], attempt),
                    first => is_between(attempt.port, first, item.get("endPort").unwrap_or(first)),
                }
        };
        let matches = |rule: &Value| {
            let (peers, ports) = (items(&rule[direction.peers]), items(&rule["ports"]));
            (peers.is_empty() || peers.iter().any(has_peer))
                && (ports.is_empty() || ports.iter().any(has_port))
        };
        let policies: Vec<_> = self.of_kind("NetworkPolicy").filter(isolates).collect();
        let mut rules = policies.iter().flat_map(|policy| items(&policy["spec"][direction.rules]));
        (!policies.is_empty()).then(|| rules.any(matches))
    }

    /// Whether a subject or a peer of a ClusterNetworkPolicy selects the pod.
    fn cluster_selects(&self, item: &Value, pod: &Value) -> bool {
        let namespace = self.namespace_of(pod);
        match (item.get("namespaces"), item.get("pods")) {
            (Some(selector), _) => selects(selector, namespace),
            (_, Some(both)) => {
                selects(&both["namespaceSelector"], namespace) && selects(&both["podSelector"], pod)
            }
            _ => false,
        }
    }

    /// Whether an item of upstream's `protocols` or of EKS's `ports` matches.
    fn cluster_port_matches(&self, item: &Value, attempt: &Attempt) -> bool {
        let (field, value) = item.as_object().unwrap().iter().next().unwrap();
        match field.as_str() {
            "destinationNamedPort" | "namedPort" => self.is_named_port(value, attempt),
            "portNumber" => has_protocol(value, attempt) && value["port"] == attempt.port,
            "portRange" => {
                has_protocol(value, attempt) && is_between(attempt.port, &value["start"], &value["end"])
            }
            protocol => {
                let port = &value["destinationPort"];
                let is_in_range = port
                    .get("range")
                    .is_some_and(|range| is_between(attempt.port, &range["start"], &range["end"]));
                protocol.to_uppercase() == attempt.protocol && (port["number"] == attempt.port || is_in_range)
            }
        }
    }

    /// Returns `None` if no rule of the tier matches, or the first that does is a Pass.
    fn tier(
        &self,
        tier: &str,
        direction: &Direction,
        pod: &Value,
        peer: IpAddr,
        attempt: &Attempt,
    ) -> Option<bool> {
        let mut specs: Vec<_> = self.of_kind("ClusterNetworkPolicy").map(|policy| &policy["spec"]).collect();
        specs.retain(|spec| spec["tier"] == tier && self.cluster_selects(&spec["subject"], pod));
        specs.sort_by_key(|spec| spec["priority"].as_u64());
        let has_peer = |item: &Value| {
            items(&item["networks"]).iter().any(|cidr| contains(cidr, peer))
                || self.pod_at(peer).is_some_and(|other| self.cluster_selects(item, other))
        };
        let matches = |rule: &&Value| {
            let ports = [items(&rule["protocols"]), items(&rule["ports"])].concat();
            items(&rule[direction.peers]).iter().any(has_peer)
                && (ports.is_empty() || ports.iter().any(|item| self.cluster_port_matches(item, attempt)))
        };
        let rule = specs.iter().flat_map(|spec| items(&spec[direction.rules])).find(matches)?;
        (rule["action"] != "Pass").then(|| rule["action"] == "Accept")
    }
}
