//! Generates a cluster's objects. Few names, labels and ports are used, so that selectors and rules often match.

use std::net::IpAddr;

use fastrand::Rng;
use ipnet::IpNet;
use serde_json::{Value, json};

pub const NAMESPACES: [&str; 3] = ["red", "green", "blue"];
pub const PORTS: [u16; 4] = [79, 80, 255, 1024];
/// The first five are pods of another node, and the others belong to no pod.
pub const REMOTE_ADDRESSES: [[&str; 2]; 7] = [
    ["10.0.64.1", "2001:db8:7::1"],
    ["10.0.64.2", "2001:db8:7::2"],
    ["10.0.64.3", "2001:db8:7::3"],
    ["10.0.65.4", "2001:db8:7:1::4"],
    ["10.0.65.5", "2001:db8:7:1::5"],
    ["10.0.64.9", "2001:db8:7::9"],
    ["198.51.100.77", "2001:db8:8::77"],
];
const REMOTE_PODS: usize = 5;
const KEYS: [&str; 2] = ["app", "tier"];
const VALUES: [&str; 2] = ["a", "b"];
const PORT_NAMES: [&str; 2] = ["http", "metrics"];
const PROTOCOLS: [&str; 3] = ["TCP", "UDP", "SCTP"];

struct Generator<'a> {
    rng: &'a mut Rng,
    addresses: Vec<IpAddr>,
}

/// `local` has the addresses of the pods `local0`, `local1` and so on, which alternate between the first two
/// namespaces.
pub fn objects(rng: &mut Rng, local: &[[IpAddr; 2]]) -> Vec<Value> {
    let remote = REMOTE_ADDRESSES.map(|pair| pair.map(|address| address.parse::<IpAddr>().unwrap()));
    let mut generator = Generator { rng, addresses: [local, &remote].concat().concat() };
    let mut objects = Vec::from(NAMESPACES.map(|name| generator.namespace(name)));
    for (number, addresses) in local.iter().enumerate() {
        objects.push(generator.pod(&format!("local{number}"), NAMESPACES[number % 2], "node1", addresses));
    }
    for (number, addresses) in remote[..REMOTE_PODS].iter().enumerate() {
        objects.push(generator.pod(&format!("remote{number}"), NAMESPACES[number % 3], "node2", addresses));
    }
    objects.extend((0..generator.rng.usize(1..5)).map(|number| generator.network_policy(number)));
    // The API leaves the order of equal priorities open, so each policy has its own.
    let mut priorities = [0, 1, 20, 1000];
    generator.rng.shuffle(&mut priorities);
    objects.extend(
        (0..generator.rng.usize(..5)).map(|number| generator.cluster_policy(number, priorities[number])),
    );
    objects
}

impl Generator<'_> {
    fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }

    fn list(&mut self, lengths: std::ops::Range<usize>, mut item: impl FnMut(&mut Self) -> Value) -> Value {
        (0..self.rng.usize(lengths)).map(|_| item(self)).collect()
    }

    fn labels(&mut self) -> Value {
        let mut labels = json!({});
        for key in KEYS {
            if self.rng.u8(..4) > 0 {
                labels[key] = self.pick(VALUES).into();
            }
        }
        labels
    }

    fn namespace(&mut self, name: &str) -> Value {
        let mut labels = self.labels();
        labels["kubernetes.io/metadata.name"] = name.into();
        json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } })
    }

    fn pod(&mut self, name: &str, namespace: &str, node: &str, addresses: &[IpAddr; 2]) -> Value {
        let containers = PORT_NAMES.map(|name| {
            let port =
                json!({ "name": name, "containerPort": self.pick(PORTS), "protocol": self.pick(PROTOCOLS) });
            json!({ "name": name, "ports": self.list(0..2, |_| port.clone()) })
        });
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": { "name": name, "namespace": namespace, "labels": self.labels() },
            "spec": { "nodeName": node, "containers": containers },
            "status": { "phase": "Running", "podIPs": addresses.map(|ip| json!({ "ip": ip })) },
        })
    }

    fn selector(&mut self) -> Value {
        let (key, value) = (self.pick(KEYS), self.pick(VALUES));
        let operator = self.pick(["In", "NotIn", "Exists", "DoesNotExist"]);
        let mut expression = json!({ "key": key, "operator": operator });
        if operator.ends_with("In") {
            expression["values"] = self.list(1..3, |this| this.pick(VALUES).into());
        }
        match self.rng.u8(..7) {
            0..3 => json!({}),
            3 => json!({ "matchLabels": { key: value } }),
            4 => json!({ "matchLabels": { "tier": value }, "matchExpressions": [expression] }),
            _ => json!({ "matchExpressions": [expression] }),
        }
    }

    fn namespace_selector(&mut self) -> Value {
        let by_name = json!({ "matchLabels": { "kubernetes.io/metadata.name": self.pick(NAMESPACES) } });
        if self.rng.u8(..4) == 0 { by_name } else { self.selector() }
    }

    fn range(&mut self) -> IpNet {
        let address = self.addresses[self.rng.usize(..self.addresses.len())];
        let lengths = if address.is_ipv4() { [0, 16, 24, 30, 32] } else { [0, 48, 64, 126, 128] };
        IpNet::new(address, self.pick(lengths)).unwrap().trunc()
    }

    fn port_range(&mut self) -> [u16; 2] {
        let first = self.pick(PORTS);
        [first, self.pick(PORTS).max(first + 1)]
    }

    fn network_peer(&mut self) -> Value {
        match self.rng.u8(..5) {
            0 => json!({ "podSelector": self.selector() }),
            1 => json!({ "namespaceSelector": self.namespace_selector() }),
            2 => json!({ "namespaceSelector": self.namespace_selector(), "podSelector": self.selector() }),
            _ => {
                let cidr = self.range();
                let except: Vec<_> = (0..6)
                    .map(|_| self.range())
                    .filter(|inner| cidr.contains(inner) && *inner != cidr)
                    .collect();
                json!({ "ipBlock": { "cidr": cidr, "except": except } })
            }
        }
    }

    fn network_port(&mut self) -> Value {
        let [first, last] = self.port_range();
        let protocol = self.pick(PROTOCOLS);
        match self.rng.u8(..5) {
            0 => json!({ "protocol": protocol }),
            1 => json!({ "port": first }),
            2 => json!({ "protocol": protocol, "port": first, "endPort": last }),
            3 => json!({ "protocol": protocol, "port": first }),
            _ => json!({ "protocol": protocol, "port": self.pick(PORT_NAMES) }),
        }
    }

    fn network_policy(&mut self, number: usize) -> Value {
        let mut spec = json!({ "podSelector": self.selector() });
        for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
            spec[direction] = self.list(0..4, |this| {
                json!({ peers: this.list(0..3, Self::network_peer), "ports": this.list(0..3, Self::network_port) })
            });
        }
        spec["policyTypes"] = json!(self.pick([&[][..], &["Ingress"], &["Egress"], &["Ingress", "Egress"]]));
        let metadata = json!({ "name": format!("policy{number}"), "namespace": self.pick(NAMESPACES) });
        json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec })
    }

    fn cluster_pods(&mut self) -> Value {
        if self.rng.bool() {
            return json!({ "namespaces": self.namespace_selector() });
        }
        json!({ "pods": { "namespaceSelector": self.namespace_selector(), "podSelector": self.selector() } })
    }

    fn cluster_port(&mut self, is_eks: bool) -> Value {
        let [start, end] = self.port_range();
        let (protocol, name) = (self.pick(PROTOCOLS), self.pick(PORT_NAMES));
        match (is_eks, self.rng.u8(..3)) {
            (true, 0) => json!({ "namedPort": name }),
            (true, 1) => json!({ "portNumber": { "protocol": protocol, "port": start } }),
            (true, _) => json!({ "portRange": { "protocol": protocol, "start": start, "end": end } }),
            (false, 0) => json!({ "destinationNamedPort": name }),
            (false, 1) => json!({ protocol.to_lowercase(): { "destinationPort": { "number": start } } }),
            (false, _) => {
                json!({ protocol.to_lowercase(): { "destinationPort": { "range": { "start": start, "end": end } } } })
            }
        }
    }

    fn cluster_policy(&mut self, number: usize, priority: u16) -> Value {
        let is_eks = self.rng.bool();
        let mut spec = json!({ "tier": self.pick(["Admin", "Baseline"]), "priority": priority, "subject": self.cluster_pods() });
        for (direction, peers) in [("ingress", "from"), ("egress", "to")] {
            let peer = |this: &mut Self| match this.rng.u8(..3) {
                0 if direction == "egress" => json!({ "networks": [this.range()] }),
                _ => this.cluster_pods(),
            };
            spec[direction] = self.list(0..4, |this| {
                let ports = if is_eks { "ports" } else { "protocols" };
                let action = this.pick(["Accept", "Deny", "Pass"]);
                json!({ "action": action, peers: this.list(1..3, peer), ports: this.list(0..3, |this| this.cluster_port(is_eks)) })
            });
        }
        let version =
            if is_eks { "networking.k8s.aws/v1alpha1" } else { "policy.networking.k8s.io/v1alpha2" };
        json!({ "apiVersion": version, "kind": "ClusterNetworkPolicy", "metadata": { "name": format!("policy{number}") }, "spec": spec })
    }
}
