//! The direct path. The kernel's count of forwarded packets, not the agent's own report, shows whether a packet took the
//! stack path.

mod fallback;
mod neighbours;
mod outages;
mod packets;
mod paths;
mod rules;
mod services;

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use eniac_e2e::kube_proxy::{Mode, ServicePort, manifests};
use eniac_e2e::policy::Route;
use eniac_e2e::{Connection, Family, Host, Lab, Plan, UdpFlow, address_in, eventually};

use crate::datapath::Testbed;

/// The port of every server, and of every Service's endpoints.
const PORT: u16 = 8080;
/// The numbers of the Services whose only endpoint is at first the backend, and the peer.
const LOCAL_SERVICE: u8 = 10;
const REMOTE_SERVICE: u8 = 11;

/// A node with kube-proxy's rules and two pods, `web` and `backend`, which have only the IP family `A`.
pub struct DirectTestbed<A: Family = Ipv4Addr> {
    pub pod: Host<A>,
    pub backend: Host<A>,
    pub node: Host<A>,
    pub peer: Host<A>,
    internet: Host<A>,
    /// The name of the veth of `pod`.
    veth: String,
    mode: Mode,
    has_rules: Cell<bool>,
    pub lab: Lab,
}

/// A TCP connection and a UDP flow on one route.
struct Flows<A: Family>(Connection<A>, UdpFlow<A>);

impl<A: Family> Flows<A> {
    /// The server's UDP port stays bound until the flows are dropped.
    #[track_caller]
    fn open(route: &Route<A>) -> Self {
        Self(route.open_tcp(), route.open_udp())
    }

    #[track_caller]
    fn exchange(&mut self) {
        self.0.exchange();
        self.1.exchange(100);
    }
}

/// Returns the address of the Service that has this number.
pub fn service<A: Family>(number: u8) -> A::Endpoint {
    let text =
        if A::IS_IPV6 { format!("[fd00:10:96::{number}]:80") } else { format!("172.20.0.{number}:80") };
    A::endpoint(text.parse().unwrap())
}

impl<A: Family> DirectTestbed<A> {
    pub fn new() -> Self {
        Self::with(Testbed::plan(), Mode::Iptables)
    }

    fn with(plan: Plan, mode: Mode) -> Self {
        let testbed = Self::unready(plan, mode);
        testbed.await_all_direct();
        testbed
    }

    /// Like `with`, but does not wait for the direct path, which the plan may turn off.
    pub fn unready(plan: Plan, mode: Mode) -> Self {
        let Testbed { pod, node, peer, internet, lab, .. } = Testbed::from(crate::ipv6::with_only::<A>(plan));
        let testbed = Self {
            backend: lab.add_app("backend", &[]).with_family(),
            pod: pod.with_family(),
            node: node.with_family(),
            peer: peer.with_family(),
            internet: internet.with_family(),
            veth: pod.veth,
            mode,
            has_rules: Cell::new(false),
            lab,
        };
        let ports =
            testbed.set_rules(&[(LOCAL_SERVICE, &[&testbed.backend]), (REMOTE_SERVICE, &[&testbed.peer])]);
        testbed.lab.write_manifest("services.json", &manifests(&ports));
        testbed
    }

    /// Replaces the Services, each of which is given by its number and its endpoints, and waits for the agent.
    fn set_services(&self, services: &[(u8, &[&Host<A>])]) {
        let ports = self.set_rules(services);
        self.lab.write_manifest("services.json", &manifests(&ports));
        let last_bytes = |endpoint: &SocketAddr| match endpoint.ip() {
            IpAddr::V4(address) => address,
            IpAddr::V6(address) => Ipv4Addr::from_bits(address.to_bits() as u32),
        };
        let mut expected: Vec<_> = ports.iter().flat_map(|port| &port.endpoints).map(last_bytes).collect();
        expected.sort();
        eventually("the agent has the endpoints", || {
            let mut found = Vec::new();
            for entry in self.lab.map("services") {
                let count = entry["value"]["count"].as_u64().unwrap() as usize;
                found.extend(
                    (0..count).map(|index| address_in(&entry["value"]["endpoints"][index]["address"])),
                );
            }
            found.sort();
            found == expected
        });
    }

    /// Like `set_services`, for kube-proxy's rules alone.
    fn set_rules(&self, services: &[(u8, &[&Host<A>])]) -> Vec<ServicePort> {
        let ports = services.iter().flat_map(|(number, hosts)| {
            let endpoints: Vec<SocketAddr> = hosts.iter().map(|host| host.at(PORT).into()).collect();
            ServicePort::tcp_and_udp(service::<A>(*number).into(), &endpoints)
        });
        let ports: Vec<_> = ports.collect();
        let rules = self.mode.rules(A::IS_IPV6, &ports, !self.has_rules.replace(true));
        self.node.run(&format!("{} <<END\n{rules}END", self.mode.loader(A::IS_IPV6)));
        ports
    }

    /// The command `iptables` for the testbed's family and backend.
    fn iptables(&self) -> String {
        let backend = if self.mode == Mode::LegacyIptables { "legacy" } else { "nft" };
        format!("{}-{backend}", if A::IS_IPV6 { "ip6tables" } else { "iptables" })
    }

    fn to<'a>(&'a self, server: &'a Host<A>) -> Route<'a, A> {
        Route::direct(&self.pod, server, PORT)
    }

    fn through<'a>(&'a self, number: u8, endpoint: &'a Host<A>) -> Route<'a, A> {
        Route { client: &self.pod, dialled: service::<A>(number), server: endpoint, port: PORT }
    }

    /// One route of each kind that the direct path serves.
    pub fn routes(&self) -> [Route<'_, A>; 6] {
        [
            self.to(&self.peer),
            Route::direct(&self.peer, &self.pod, PORT),
            self.to(&self.internet),
            self.to(&self.backend),
            self.through(LOCAL_SERVICE, &self.backend),
            self.through(REMOTE_SERVICE, &self.peer),
        ]
    }

    /// Opens flows on every route. Only one socket can have a server's UDP port, so the routes without a Service get
    /// other ports.
    fn open_all(&self) -> [Flows<A>; 6] {
        self.routes().map(|route| {
            let has_service = route.dialled != route.server.at(PORT);
            Flows::open(&if has_service {
                route
            } else {
                Route::direct(route.client, route.server, PORT + 1)
            })
        })
    }

    /// Returns how many packets the node's network stack forwards during `work`.
    pub fn forwarded_during(&self, work: impl FnOnce()) -> u64 {
        let before = forwarded(&self.node);
        work();
        forwarded(&self.node) - before
    }

    fn is_direct(&self, route: &Route<A>) -> bool {
        self.forwarded_during(|| route.assert_allowed()) == 0
    }

    /// The first flow to a neighbour takes the stack path, which resolves the neighbour's MAC.
    #[track_caller]
    fn await_direct(&self, route: &Route<A>) {
        self.lab.await_veth_programs();
        eventually(&format!("new flows to {} are direct", route.dialled), || self.is_direct(route));
    }

    #[track_caller]
    fn await_all_direct(&self) {
        for route in self.routes() {
            self.await_direct(&route);
        }
    }

    #[track_caller]
    fn await_stack(&self, route: &Route<A>) {
        eventually(&format!("new flows to {} take the stack path", route.dialled), || {
            self.forwarded_during(|| route.open_udp().exchange(100)) == 4
        });
    }

    /// Returns the traffic and the rule of each exception in the status.
    fn exceptions(&self) -> Vec<String> {
        let status = self.lab.status();
        let text = |it: &serde_json::Value| {
            format!("{}: {}", it["traffic"].as_str().unwrap(), it["rule"].as_str().unwrap())
        };
        status["direct_path"]["exceptions"].as_array().unwrap().iter().map(text).collect()
    }

    /// Asserts that neither kube-proxy's rule against INVALID packets nor the VPC has dropped anything.
    #[track_caller]
    fn assert_nothing_dropped(&self) {
        if self.mode != Mode::Nftables {
            let rule =
                self.node.run(&format!("{} --list KUBE-FORWARD 1 --verbose --numeric", self.iptables()));
            assert_eq!(rule.split_whitespace().next(), Some("0"), "{rule}");
        }
        self.lab.assert_vpc_dropped_nothing();
    }
}

/// How many packets of its IP family the node's network stack has forwarded.
fn forwarded<A: Family>(node: &Host<A>) -> u64 {
    let read =
        |file| node.enter(|| std::fs::read_to_string(format!("/proc/thread-self/net/{file}"))).unwrap();
    let text = read(if A::IS_IPV6 { "snmp6" } else { "snmp" });
    let count = if A::IS_IPV6 {
        text.split_whitespace().skip_while(|word| *word != "Ip6OutForwDatagrams").nth(1)
    } else {
        let mut rows = text.lines().map(str::split_whitespace);
        let mut columns = rows.next().unwrap().zip(rows.next().unwrap());
        columns.find(|(name, _)| *name == "ForwDatagrams").map(|(_, count)| count)
    };
    count.unwrap().parse().unwrap()
}
