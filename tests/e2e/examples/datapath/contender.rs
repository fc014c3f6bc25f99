//! A contender is one setup under comparison: a pod and a far side, with one kind of node between them, or no node. The
//! *far side* is the namespace that stands in for the VPC and the internet.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use eniac_e2e::aws_node::{AwsNode, Iptables, Sandbox};
use eniac_e2e::{Eni, Lab, Plan};
use ipnet::{Ipv4AddrRange, Ipv4Net};

use crate::case::{self, Case, INTERNET, PEER, Version};
use crate::name::Name;
use crate::namespace::Namespace;
use crate::{far, kube_proxy, policy};

/// The scenario's name. The constants below repeat values from the scenario.
const SCENARIO: &str = "m5-metal-prefixes";
const VPC: &str = "10.0.0.0/16";
const NODE_SUBNET: &str = "10.0.128.0/20";
const POD_SUBNET: &str = "10.0.16.0/20";
const IPV6_GATEWAY: &str = "fe80:ec2::1";

pub struct Pod {
    pub namespace: Namespace,
    pub address: IpAddr,
}

pub struct Contender {
    pub name: Name,
    pub pod: Pod,
    pub far: Namespace,
    pub node: Option<Node>,
}

pub struct Node {
    pub lab: Lab,
    pub namespace: Namespace,
    address: IpAddr,
    /// The measured pod's veth, the primary, and the pod's ENI.
    pub links: [String; 3],
    /// The pod that is the server in [`Case::Pod`].
    neighbour: Pod,
    _idle_pods: Vec<Pod>,
}

/// The path that a case's packets must take.
pub struct Path<'a> {
    pub client: &'a Namespace,
    pub server: &'a Namespace,
    /// The address that the client connects to.
    pub dialled: SocketAddr,
    /// The address that the server listens on. It differs from `dialled` only for a Service.
    pub served: SocketAddr,
    /// The source that the server must see.
    pub source: IpAddr,
    /// The far side's link at which the packets must arrive, or `None` if they stay on the node.
    pub far_port: Option<&'static str>,
}

impl Contender {
    pub fn build(name: Name) -> Self {
        let (lab, pods) = match name {
            Name::Bare | Name::Ipv6Bare => return Self::bare(name),
            Name::Rules(pods) | Name::Iptables(pods) | Name::Nftables(pods) => aws_node(pods),
            Name::Stack(pods) => eniac(pods, Plan::new(SCENARIO).env("ENIAC_FLOW_CACHE=false")),
            Name::Cache(pods) | Name::Services(pods) | Name::Policy(pods) => eniac(pods, Plan::new(SCENARIO)),
            Name::Ipv6Cache(pods) => eniac(pods, Plan::new(SCENARIO).env("ENABLE_IPv6=true")),
        };
        if matches!(name, Name::Policy(_)) {
            policy::apply(&lab);
        }
        Self::with_node(name, lab, pods)
    }

    fn bare(name: Name) -> Self {
        let version = name.version();
        let nodad = name.version().pick("", "nodad");
        let address = version.of(Ipv4Addr::new(10, 0, 16, 16));
        let gateway = version.pick("169.254.1.1", "fe80::1").parse().unwrap();
        let pod_mac = "02:00:00:00:00:01";
        let far_mac = "02:00:00:00:00:02";
        let namespace = Namespace::new();
        let far = far::create(version);
        namespace.run(&format!(
            "ip link add eth0 address {pod_mac} mtu 9001 type veth peer name {} address {far_mac} mtu 9001 netns {}
             ip link set eth0 up
             ip address add {address} dev eth0 {nodad}
             ip route add {gateway} dev eth0 scope link
             ip route add default via {gateway} dev eth0
             ip neighbour add {gateway} lladdr {far_mac} dev eth0 nud permanent",
            far::SECONDARY,
            far.path()
        ));
        far::serve(&far, far::SECONDARY, gateway, address, pod_mac);
        Self { name, pod: Pod { namespace, address }, far, node: None }
    }

    /// Takes the middle pod as the measured one, and gives the node kube-proxy's rules and a far side.
    fn with_node(name: Name, lab: Lab, mut pods: Vec<(Pod, String)>) -> Self {
        let middle = pods.len() / 2;
        let (pod, veth) = pods.remove(middle);
        let (neighbour, _) = pods.remove(middle - 1);
        let primary = lab.primary();
        let secondary = lab.eni_of(pod.address);
        assert_ne!(primary.id, secondary.id, "the measured pod of {name} is on the primary ENI");

        let namespace = Namespace::of(&lab.node());
        let version = name.version();
        let far = far::create(version);
        let address = if version == Version::V4 {
            primary.addresses[0].into()
        } else {
            primary.ipv6_addresses[0].into()
        };
        kube_proxy::install(name, &lab, &namespace);
        for (port, eni, address) in
            [(far::PRIMARY, &primary, address), (far::SECONDARY, &secondary, pod.address)]
        {
            far::take_port(&far, port, &lab, &eni.link);
            let gateway =
                version.pick(subnet_of(eni).hosts().next().unwrap().into(), IPV6_GATEWAY.parse().unwrap());
            far::serve(&far, port, gateway, address, eni.json["mac"].as_str().unwrap());
        }
        let links = [veth, primary.link, secondary.link];
        let _idle_pods = pods.into_iter().map(|(pod, _)| pod).collect();
        Self { name, pod, far, node: Some(Node { lab, namespace, address, links, neighbour, _idle_pods }) }
    }

    /// The lab, if eniac runs in it.
    pub fn agent(&self) -> Option<&Lab> {
        let has_agent = self.name.bypasses_stack() || matches!(self.name, Name::Stack(_));
        self.node.as_ref().filter(|_| has_agent).map(|node| &node.lab)
    }

    pub fn path(&self, case: Case, port_index: u16) -> Path<'_> {
        let version = self.name.version();
        let peer = version.of(PEER);
        let internet = version.of(INTERNET);
        let to = |address| Path {
            client: &self.pod.namespace,
            server: &self.far,
            dialled: SocketAddr::new(address, case.server_port(port_index)),
            served: SocketAddr::new(address, case.server_port(port_index)),
            source: self.pod.address,
            far_port: Some(far::SECONDARY),
        };
        match (case, &self.node) {
            (Case::Vpc, _) => to(peer),
            (Case::Snat, None) => to(internet),
            (Case::Snat, Some(_)) if version == Version::V6 => to(internet),
            (Case::Snat, Some(node)) => {
                Path { source: node.address, far_port: Some(far::PRIMARY), ..to(internet) }
            }
            (Case::Service, Some(_)) => Path { dialled: case::service(version, port_index), ..to(peer) },
            (Case::Pod, Some(Node { neighbour, .. })) => {
                Path { server: &neighbour.namespace, far_port: None, ..to(neighbour.address) }
            }
            (Case::Service | Case::Pod, None) => panic!("the bare veth has no case {case}"),
        }
    }
}

fn subnet_of(eni: &Eni) -> Ipv4Net {
    if eni.subnet == "subnet-pod" { POD_SUBNET } else { NODE_SUBNET }.parse().unwrap()
}

/// Starts a lab with eniac and `count` pods. Returns the lab, and each pod with the name of its veth.
fn eniac(count: usize, plan: Plan) -> (Lab, Vec<(Pod, String)>) {
    // The pool has a fixed size, because the simulator cannot change an ENI once the far side has taken the other end
    // of its link.
    let lab = plan.env(&format!("MINIMUM_IP_TARGET={count}")).up();
    let pods = lab.add_pods(0..count).into_iter();
    let address_of = |pod: &eniac_e2e::Pod| {
        if pod.address.is_unspecified() { pod.ipv6().address().into() } else { pod.address.into() }
    };
    let pods = pods
        .map(|pod| (Pod { namespace: Namespace::of(&pod), address: address_of(&pod) }, pod.veth))
        .collect();
    lab.await_no_mutating_calls(Duration::from_secs(1));
    (lab, pods)
}

/// Like [`eniac`], but the node has aws-node's rules and no agent.
fn aws_node(count: usize) -> (Lab, Vec<(Pod, String)>) {
    let lab = Plan::new(SCENARIO).up_without_agent();
    let secondary = || lab.enis_in("subnet-pod").remove(0);
    lab.call_ec2_on(
        "AssignPrivateIpAddresses",
        &secondary(),
        &[&format!("Ipv4PrefixCount={}", count.div_ceil(16))],
    );
    let prefixes = secondary().prefixes.into_iter();
    let addresses = prefixes.flat_map(|prefix| Ipv4AddrRange::new(prefix.network(), prefix.broadcast()));
    let pod = |address: Ipv4Addr| {
        (
            Pod { namespace: Namespace::new(), address: address.into() },
            format!("eni{:011x}", address.to_bits()),
        )
    };
    let pods: Vec<_> = addresses.clone().take(count).map(pod).collect();
    let sandbox = |((pod, veth), address): (&(Pod, String), _)| Sandbox {
        netns: pod.namespace.path().into(),
        veth: veth.clone(),
        address,
    };
    let sandboxes: Vec<_> = pods.iter().zip(addresses).map(sandbox).collect();
    AwsNode::start(&lab, Iptables::Nft, &[VPC.parse().unwrap()], subnet_of).add_pods(&sandboxes);
    (lab, pods)
}
