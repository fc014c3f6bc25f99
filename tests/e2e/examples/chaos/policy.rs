//! Changes network policies while denied packets are sent. Every version of the policies allows the pods' connections
//! and denies [`DENIED_PORT`], but each does so with other rules.

use std::net::{Ipv4Addr, UdpSocket};
use std::thread::sleep;
use std::time::Duration;

use eniac_e2e::policy::{list_of, network_policy, only};
use eniac_e2e::teams::Team;
use eniac_e2e::{Family, Host, Lab, receive};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::run::Run;

/// Connections use ports above this port, which the kernel chooses.
const DENIED_PORT: u16 = 999;

pub struct Policies {
    /// The folder of manifests is found once, because the policies change often.
    file: std::path::PathBuf,
    servers: [Ipv4Addr; 2],
    teams: Vec<Team>,
}

impl Policies {
    pub fn new(lab: &Lab, teams: &[Team]) -> Self {
        Self {
            file: lab.path("manifests").join("policies.json"),
            servers: ["peer", "internet"].map(|name| lab.host(name).address()),
            teams: teams.into(),
        }
    }

    pub fn change(&self, rng: &mut Rng) {
        let draft = self.file.with_extension("draft");
        std::fs::write(&draft, list_of(&self.random_version(rng))).unwrap();
        std::fs::rename(draft, &self.file).unwrap();
    }

    pub fn keep_changing(&self, run: &Run, rng: &mut Rng) {
        while run.is_running() {
            sleep(Duration::from_millis(rng.u64(..1000)));
            self.change(rng);
            run.count("policy_changes");
        }
    }

    fn random_version(&self, rng: &mut Rng) -> Vec<Value> {
        let first_port = rng.u16(DENIED_PORT + 1..10_000);
        let ports = json!([{ "protocol": "TCP", "port": first_port, "endPort": u16::MAX }]);
        let [peer, internet] = self.servers;
        // The host `peer` has a Pod object, so that it can be selected by a label that changes with the rule.
        let label = json!({ "version": format!("v{}", rng.u32(..)) });
        let remote = json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "peer", "labels": { "app": "peer", "version": label["version"] } },
            "spec": { "nodeName": "elsewhere" }, "status": { "phase": "Running", "podIPs": [{ "ip": peer }] },
        });
        let peers = match rng.u8(..4) {
            0 => json!([]),
            1 => json!([only(peer), only(internet)]),
            2 => json!([{ "ipBlock": { "cidr": "0.0.0.0/0", "except": ["192.168.0.0/16"] } }]),
            _ => {
                json!([{ "namespaceSelector": {}, "podSelector": { "matchLabels": { "app": "peer" } } }, only(internet)])
            }
        };
        let spec = json!({ "podSelector": {}, "policyTypes": ["Ingress", "Egress"], "egress": [{ "to": peers, "ports": ports }] });
        let mut objects = vec![remote, network_policy(&format!("main{}", rng.u8(..2)), spec)];
        for number in 0..rng.u8(..4) {
            let rule = json!({ "from": [{ "podSelector": { "matchLabels": label } }], "ports": [{ "port": rng.u16(1..DENIED_PORT) }] });
            objects.push(network_policy(
                &format!("extra{number}"),
                json!({ "podSelector": {}, "ingress": [rule] }),
            ));
        }
        for policy in objects.clone().iter().filter(|object| object["kind"] == "NetworkPolicy") {
            objects.extend(self.teams.iter().map(|team| {
                let mut copy = policy.clone();
                copy["metadata"]["namespace"] = team.namespace().into();
                copy
            }));
        }
        if rng.bool() {
            let protocols = json!([{ "udp": { "destinationPort": { "number": DENIED_PORT } } }]);
            let rule = json!({ "action": rng.choice(["Deny", "Pass"]), "to": [{ "networks": ["0.0.0.0/0"] }], "protocols": protocols });
            objects.push(json!({
                "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": { "name": "admin" },
                "spec": { "tier": "Admin", "priority": 1, "subject": { "namespaces": {} }, "egress": [rule] },
            }));
        }
        objects
    }
}

/// The sockets at which the pods' denied datagrams would arrive.
pub struct Receivers(Vec<(UdpSocket, Ipv4Addr)>);

impl Receivers {
    /// The first host also sends denied datagrams to the pods.
    pub fn new(lab: &Lab) -> Self {
        let open = |host: Host| (host.udp(DENIED_PORT), host.address());
        Self(["peer", "internet", "node1"].map(|name| open(lab.host(name))).into())
    }

    pub fn check(&self, run: &Run) {
        self.0.iter().for_each(|(socket, _)| count_arrivals(run, socket));
    }
}

/// A pod's socket, which sends denied datagrams and would receive them.
pub struct Prober {
    socket: UdpSocket,
    address: Ipv4Addr,
}

impl Prober {
    pub fn new(pod: &Host, address: Ipv4Addr) -> Self {
        Self { socket: pod.udp(DENIED_PORT), address }
    }

    pub fn probe(&self, run: &Run) {
        let Receivers(receivers) = &run.receivers;
        // A send fails while a fault has removed the route.
        let outbound =
            receivers.iter().map(|(_, address)| self.socket.send_to(b"out", address.at(DENIED_PORT)));
        let inbound = receivers[0].0.send_to(b"in", self.address.at(DENIED_PORT));
        outbound.chain([inbound]).flatten().for_each(|_| run.count("denied_packets_sent"));
        count_arrivals(run, &self.socket);
    }
}

fn count_arrivals(run: &Run, socket: &UdpSocket) {
    socket.set_nonblocking(true).unwrap();
    while let Some((_, sender)) = receive(socket, Duration::from_secs(1)) {
        run.fail("packets_let_through", &format!("from {sender}"));
    }
}
