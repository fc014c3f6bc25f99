//! Sends the same traffic to Services with the direct path on and off, while their endpoints are replaced and the agent
//! is killed. With the direct path off, the real kube-proxy decides every outcome.

use std::collections::BTreeSet;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddrV4, TcpListener, TcpStream, UdpSocket};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use eniac_e2e::{Host, quiet_period, receive, repeat_during, wait_timeout};
use eniac_kubernetes::{Cluster, PORT, Pod, eventually};
use serde_json::{Value, json};

/// With this many flows, the chance that one of four endpoints gets none is 1 in 25,000.
const SAMPLE_FLOWS: usize = 40;
/// The chart's DaemonSet avoids a node that has this label.
const NO_AGENT_LABEL: &str = "eks.amazonaws.com/compute-type";
const ENDPOINTS: [(&str, &str); 4] =
    [("old-near", "node1"), ("old-far", "node2"), ("new-near", "node1"), ("new-far", "node2")];

#[test]
fn services_have_the_same_outcomes_as_in_iptables_mode() {
    compare_with_kube_proxy("iptables");
}

#[test]
fn services_have_the_same_outcomes_as_in_nftables_mode() {
    compare_with_kube_proxy("nftables");
}

fn compare_with_kube_proxy(proxy_mode: &str) {
    let cluster = Cluster::with_eniac(proxy_mode, &[]);
    let opened = || cluster.status_of("node1")["direct_path"]["opened"].as_u64().unwrap();
    let with_direct_path = Run::play(&cluster, "auto");
    cluster.deploy(&["--set-string=env.ENIAC_DIRECT_PATH=off"]);
    let direct_flows = opened();
    assert_eq!(with_direct_path, Run::play(&cluster, "off"));
    assert!(direct_flows > 500 && opened() == direct_flows, "{direct_flows} flows were direct");
    assert!(!cluster.agent_logs().contains("forbidden"), "the chart's role lacks something");
    cluster.assert_vpc_dropped_nothing();
}

/// An endpoint, which answers each request with its name and the source that it sees.
struct Server {
    name: &'static str,
    listener: TcpListener,
    socket: UdpSocket,
    connections: Vec<TcpStream>,
}

impl Server {
    fn new(name: &'static str, pod: &Pod) -> Self {
        let (listener, socket) = (pod.listen(PORT), pod.udp(PORT));
        listener.set_nonblocking(true).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self { name, listener, socket, connections: Vec::new() }
    }

    fn answer(&mut self) {
        while let Ok((_, client)) = self.socket.recv_from(&mut [0; 4]) {
            let _ = self.socket.send_to(format!("{} {}", self.name, client.ip()).as_bytes(), client);
        }
        while let Ok((connection, _)) = self.listener.accept() {
            connection.set_nonblocking(true).unwrap();
            self.connections.push(connection);
        }
        self.connections.retain_mut(|connection| {
            match (connection.read(&mut [0; 4]), connection.peer_addr()) {
                (Ok(1..), Ok(client)) => {
                    connection.write_all(format!("{} {}", self.name, client.ip()).as_bytes()).is_ok()
                }
                (read, _) => read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
            }
        });
    }
}

/// A TCP connection and a UDP flow to a Service.
struct Flows(Result<TcpStream, ErrorKind>, UdpSocket);

impl Flows {
    fn open(client: &Host, service: SocketAddrV4, timeout: Duration) -> Self {
        // A port that came again could belong to an earlier flow, whose endpoint has gone.
        static NEXT_PORT: AtomicU16 = AtomicU16::new(0);
        let socket = client.udp(2000 + NEXT_PORT.fetch_add(1, Ordering::Relaxed) % 28_000);
        socket.connect(service).unwrap();
        Self(client.dial(0, service, timeout).map_err(|error| error.kind()), socket)
    }

    /// Returns the answer or the error of each protocol.
    fn ask(&self, timeout: Duration) -> [String; 2] {
        let over_tcp = self.0.as_ref().map_err(|kind| *kind).and_then(|mut stream| {
            let mut answer = [0; 64];
            stream.set_read_timeout(Some(timeout)).unwrap();
            let length = stream.write_all(b"name").and_then(|()| stream.read(&mut answer));
            length
                .map(|length| String::from_utf8_lossy(&answer[..length]).into_owned())
                .map_err(|error| error.kind())
        });
        let _ = self.1.send(b"name");
        let over_udp = receive(&self.1, timeout).map(|(answer, _)| String::from_utf8(answer).unwrap());
        [over_tcp.unwrap_or_else(|kind| format!("{kind:?}")), over_udp.unwrap_or("NoAnswer".into())]
    }
}

/// One pass through the test's steps. The names of its objects start with the direct path's setting.
struct Run<'a> {
    cluster: &'a Cluster,
    setting: &'a str,
    client: Pod,
    outcomes: Mutex<Vec<String>>,
}

impl<'a> Run<'a> {
    /// Returns every outcome that the client has seen.
    fn play(cluster: &'a Cluster, setting: &'a str) -> Vec<String> {
        let manifest = |(name, node)| {
            let mut pod = Pod::manifest(&format!("{setting}-{name}"), node);
            // A deleted pod goes on serving until it is removed by force.
            pod["spec"]["terminationGracePeriodSeconds"] = json!(600);
            pod["spec"]["containers"][0]["lifecycle"] = json!({ "preStop": { "sleep": { "seconds": 600 } } });
            pod
        };
        let [a, b, c, d] = ENDPOINTS;
        let [client, endpoints @ ..] = cluster.start_pods([("client", "node1"), a, b, c, d].map(manifest));
        let mut servers: Vec<_> =
            ENDPOINTS.iter().zip(&endpoints).map(|((name, _), pod)| Server::new(name, pod)).collect();
        let run = Self { cluster, setting, client, outcomes: Mutex::default() };
        let serve = || servers.iter_mut().for_each(Server::answer);
        repeat_during([serve], Duration::from_micros(500), || run.replace_endpoints());
        run.outcomes.into_inner().unwrap()
    }

    fn replace_endpoints(&self) {
        let any = self.create_service("any", json!({}));
        let local = self.create_service("local", json!({ "internalTrafficPolicy": "Local" }));
        let close = self.create_service("close", json!({ "trafficDistribution": "PreferSameNode" }));
        let sticky = self.create_service("sticky", json!({ "sessionAffinity": "ClientIP" }));
        self.add_endpoints(["old-near", "old-far"]);
        self.expect(any, &["old-far", "old-near"]);
        self.expect(local, &["old-near"]);
        self.expect(close, &["old-near"]);
        let answers = self.sample(&self.client, sticky);
        let servers: BTreeSet<_> = answers.iter().map(|answer| answer.split(' ').next()).collect();
        // Each port of a Service has its own affinity.
        self.note("session affinity", answers.len() <= 2 && servers.len() == answers.len());
        let first = Flows::open(&self.client, local, wait_timeout());
        self.note("open flows", self.ask(&first, wait_timeout()));

        let mut failures = Vec::new();
        let call = || {
            let answers = Flows::open(&self.client, any, wait_timeout()).ask(wait_timeout());
            failures.extend(answers.into_iter().filter(|answer| !answer.contains(' ')));
        };
        repeat_during([call], Duration::from_millis(20), || {
            self.add_endpoints(["new-near", "new-far"]);
            self.expect(any, &["new-far", "new-near", "old-far", "old-near"]);
            self.terminate("old-near");
            self.expect(any, &["new-far", "new-near", "old-far"]);
            self.expect(local, &["new-near"]);
            self.note("open flows to a terminating endpoint", self.ask(&first, wait_timeout()));
            self.remove("old-near");
            let moved = Flows(Err(ErrorKind::NotConnected), first.1.try_clone().unwrap());
            eventually("the UDP flow has moved", || self.ask(&moved, quiet_period())[1] == "new-near client");

            let second = Flows::open(&self.client, local, wait_timeout());
            self.note("open flows", self.ask(&second, wait_timeout()));
            self.without_agent(|| {
                self.terminate("old-far");
                self.expect(any, &["new-far", "new-near"]);
                self.note("open flows without the agent", self.ask(&second, wait_timeout()));
                self.remove("old-far");
            });
            self.note("open flows under the next agent", self.ask(&second, wait_timeout()));

            self.terminate("new-near");
            self.expect(any, &["new-far"]);
            self.expect(close, &["new-far"]);
            self.expect(local, &["new-near"]);
        });
        assert_eq!(failures, [""; 0], "with the direct path {}", self.setting);

        self.remove("new-near");
        self.expect(local, &["NoAnswer", "TimedOut"]);
        self.remove("new-far");
        self.expect(any, &["ConnectionRefused", "NoAnswer"]);
    }

    fn create_service(&self, name: &str, mut spec: Value) -> SocketAddrV4 {
        let name = format!("{}-{name}", self.setting);
        let port = |protocol: &str| json!({ "name": protocol.to_lowercase(), "protocol": protocol, "port": 80, "targetPort": PORT });
        spec["selector"] = json!({ "serves": self.setting });
        spec["ports"] = json!([port("TCP"), port("UDP")]);
        let service =
            json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": name }, "spec": spec });
        self.cluster.apply(&service.to_string());
        let address = self.cluster.get(&["service", &name])["spec"]["clusterIP"].take();
        SocketAddrV4::new(serde_json::from_value(address).unwrap(), 80)
    }

    fn add_endpoints(&self, names: [&str; 2]) {
        let [first, second] = names.map(|name| format!("{}-{name}", self.setting));
        self.cluster.kubectl(&["label", "pod", &first, &second, &format!("serves={}", self.setting)]);
    }

    fn terminate(&self, name: &str) {
        self.cluster.kubectl(&["delete", "pod", &format!("{}-{name}", self.setting), "--wait=false"]);
    }

    fn remove(&self, name: &str) {
        self.cluster.kubectl(&[
            "delete",
            "pod",
            &format!("{}-{name}", self.setting),
            "--force",
            "--grace-period=0",
        ]);
    }

    /// Kills the agent of the client's node, and keeps kubelet from restarting it until `work` is done.
    fn without_agent(&self, work: impl FnOnce()) {
        let node = self.cluster.node();
        let listener = node.run("ss --no-header --listening --tcp --processes sport = :61678");
        let process = listener.split_once("pid=").unwrap().1.split(',').next().unwrap();
        // A stopped process cannot handle kubelet's SIGTERM.
        node.run(&format!("kill -STOP {process}"));
        self.cluster.kubectl(&["label", "node", "node1", &format!("{NO_AGENT_LABEL}=fargate")]);
        eventually("the agent's pod is being deleted", || {
            self.cluster.agents().iter().any(|pod| !pod["metadata"]["deletionTimestamp"].is_null())
        });
        node.run(&format!("kill -KILL {process}"));
        eventually("the agent's pod is gone", || self.cluster.agents().len() == 1);
        work();
        self.cluster.kubectl(&["label", "node", "node1", &format!("{NO_AGENT_LABEL}-")]);
        eventually("the agent's pod is back", || self.cluster.agents().len() == 2);
        self.cluster.await_rollout();
    }

    fn ask(&self, flows: &Flows, timeout: Duration) -> [String; 2] {
        flows.ask(timeout).map(|answer| answer.replace(&self.client.address.to_string(), "client"))
    }

    /// Returns the distinct answers to new flows. It stops at the first flow that gets no answer.
    fn sample(&self, client: &Host, service: SocketAddrV4) -> BTreeSet<String> {
        let mut seen = BTreeSet::new();
        for _ in 0..SAMPLE_FLOWS {
            seen.extend(self.ask(&Flows::open(client, service, quiet_period()), quiet_period()));
            if seen.iter().any(|answer| !answer.contains(' ')) {
                break;
            }
        }
        seen
    }

    /// Waits until the pod's new flows reach exactly these endpoints, or have these errors. The node's own flows, which
    /// kube-proxy always serves, must do the same.
    #[track_caller]
    fn expect(&self, service: SocketAddrV4, expected: &[&str]) {
        let mut answers = BTreeSet::new();
        for client in [&self.cluster.node(), &self.client] {
            eventually(&format!("{} gets {expected:?} from {service}", client.name), || {
                answers = self.sample(client, service);
                answers.iter().map(|answer| answer.split(' ').next().unwrap()).eq(expected.iter().copied())
            });
        }
        self.note("new flows", answers);
    }

    fn note(&self, what: &str, outcome: impl std::fmt::Debug) {
        let line = format!("{what}: {outcome:?}");
        eprintln!("{}: {line}", self.setting);
        self.outcomes.lock().unwrap().push(line);
    }
}
