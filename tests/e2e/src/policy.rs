//! Builds network policies, and tries connections that a policy may deny.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use crate::{Connection, Family, Host, Lab, UdpFlow, quiet_period, receive_any, retry_on_eintr};

/// Selects the pods that have the label `app=NAME`.
pub fn app(name: &str) -> Value {
    json!({ "matchLabels": { "app": name } })
}

/// A peer of a NetworkPolicy that is one address.
pub fn only(address: impl Family) -> Value {
    json!({ "ipBlock": { "cidr": ipnet::IpNet::from(address.into()) } })
}

/// The `ports` of a NetworkPolicy's rule that are one port number in TCP and UDP.
pub fn port(number: u16) -> Value {
    json!([{ "protocol": "TCP", "port": number }, { "protocol": "UDP", "port": number }])
}

pub fn network_policy(name: &str, spec: Value) -> Value {
    let metadata = json!({ "name": name, "namespace": "default" });
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec })
}

/// A policy named after its app. It isolates the app's pods in both directions, and allows what these rules match.
pub fn isolating(name: &str, ingress: Value, egress: Value) -> Value {
    let types = ["Ingress", "Egress"];
    network_policy(
        name,
        json!({ "podSelector": app(name), "policyTypes": types, "ingress": ingress, "egress": egress }),
    )
}

pub fn list_of(objects: &[Value]) -> String {
    json!({ "apiVersion": "v1", "kind": "List", "items": objects }).to_string()
}

impl Lab {
    /// Replaces the objects that the last call wrote.
    pub fn write_policies(&self, objects: &[Value]) {
        self.write_manifest("policies.json", &list_of(objects));
    }

    /// Like `write_policies`, and waits until the agent has written the objects' rules to the maps.
    #[track_caller]
    pub fn apply_policies(&self, objects: &[Value]) {
        // Policies that select no pod change the count in the status, which shows that the agent has read the file.
        let count = || self.status()["network_policy"]["policies"].as_u64().unwrap() as usize;
        let is_policy = |object: &&Value| object["kind"].as_str().unwrap().ends_with("Policy");
        let mut expected = objects.iter().filter(is_policy).count();
        let mut objects = objects.to_vec();
        if count() == expected {
            objects.push(isolating("no-such-app", json!([]), json!([])));
            expected += 1;
        }
        self.write_policies(&objects);
        crate::eventually("the agent has read the policies", || count() == expected);
        // The agent answers a DEL, even of an unknown pod, only at the end of a reconcile pass.
        self.del_pod("no-such-pod");
    }

    #[track_caller]
    pub fn add_app(&self, name: &str, options: &[&str]) -> crate::Pod {
        self.try_add_pod(name, &[&["--label", &format!("app={name}")], options].concat()).unwrap()
    }
}

/// One way from a client to a server that listens on `port`.
pub struct Route<'a, A: Family> {
    pub client: &'a Host<A>,
    /// The address that the client connects to, which may be a Service's.
    pub dialled: A::Endpoint,
    pub server: &'a Host<A>,
    pub port: u16,
}

impl<'a, A: Family> Route<'a, A> {
    pub fn direct(client: &'a Host<A>, server: &'a Host<A>, port: u16) -> Self {
        Self { client, dialled: server.at(port), server, port }
    }

    #[track_caller]
    pub fn open_tcp(&self) -> Connection<A> {
        Connection::through(self.client, 0, self.dialled, &self.server.listen(self.port))
    }

    #[track_caller]
    pub fn open_udp(&self) -> UdpFlow<A> {
        UdpFlow::between(self.client.udp(0), self.dialled, &self.server.udp(self.port))
    }

    /// Asserts that TCP and UDP both get through and are answered.
    #[track_caller]
    pub fn assert_allowed(&self) {
        self.open_tcp().close();
        self.open_udp().exchange(100);
    }

    /// Asserts that neither TCP nor UDP gets through, and that the client gets no answer at all.
    #[track_caller]
    pub fn assert_denied(&self) {
        let what = format!("{} to {} at {}", self.client.name, self.server.name, self.dialled);
        let _listener = self.server.listen(self.port);
        let receiver = self.server.udp(self.port);
        self.client.udp(0).send_to(b"ping", self.dialled.into()).unwrap();
        let outcome = self.client.dial(0, self.dialled, quiet_period());
        assert_eq!(
            outcome.map(drop).map_err(|error| error.kind()),
            Err(ErrorKind::TimedOut),
            "TCP from {what}"
        );
        assert_eq!(receive_any(&receiver, std::time::Duration::from_millis(1)), None, "UDP from {what}");
    }

    #[track_caller]
    pub fn assert_is(&self, allowed: bool) {
        if allowed { self.assert_allowed() } else { self.assert_denied() }
    }

    /// Whether a TCP connection opens within the quiet period. A busy machine may make this false.
    pub fn connects(&self) -> bool {
        let _listener = self.server.listen(self.port);
        self.client.dial(0, self.dialled, quiet_period()).is_ok()
    }
}

impl<A: Family> Connection<A> {
    /// Asserts that no data arrives in either direction.
    #[track_caller]
    pub fn assert_cut(&self) {
        let ends: [&TcpStream; 2] = [&self.server, &self.client];
        for mut end in ends {
            end.write_all(b"lost").unwrap();
        }
        for mut end in ends {
            end.set_read_timeout(Some(quiet_period())).unwrap();
            let read = retry_on_eintr(|| end.read(&mut [0])).map_err(|error| error.kind());
            assert_eq!(read, Err(ErrorKind::WouldBlock), "the connection from {} goes on", self.seen);
        }
    }
}

impl<A: Family> UdpFlow<A> {
    /// Asserts that no datagram arrives in either direction.
    #[track_caller]
    pub fn assert_cut(&self) {
        self.server.send_to(b"lost", self.seen.into()).unwrap();
        self.client.send(b"lost").unwrap();
        for end in [&self.client, &self.server] {
            assert_eq!(receive_any(end, quiet_period()), None, "the flow from {} goes on", self.seen);
        }
    }
}
