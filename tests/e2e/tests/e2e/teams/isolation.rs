//! Security groups apply between pools, on one node as across nodes.

use std::net::{Ipv4Addr, SocketAddr};

use eniac_e2e::kube_proxy::{Mode, ServicePort, manifests};
use eniac_e2e::policy::{Route, network_policy};
use eniac_e2e::teams::Team;
use eniac_e2e::wire::{Packet, UDP, Wire};
use eniac_e2e::{Connection, Family, Host, Lab, Plan, UdpFlow, eventually, quiet_period, receive};
use serde_json::json;

use super::{BLUE, RED, plan};
use crate::branches::reaches;
use crate::datapath::services::{self, NODE_PORT};
use crate::ipv6::with_only;

/// The red team's group lets anyone reach the first port. Only the team itself reaches the second.
const OPEN_PORT: u16 = 8080;
const CLOSED_PORT: u16 = 9090;
/// The group of this team allows nothing out.
const MUTE: Team = Team(3);

in_both_families! {
    groups_apply_on_the_direct_path,
    groups_apply_with_the_flow_cache_alone,
    groups_apply_on_the_stack_path_under_clsact,
    groups_apply_to_fragments_and_with_the_agent_down,
    a_masqueraded_service_does_not_give_a_team_the_nodes_groups,
}

fn guarded(plan: Plan) -> Lab {
    let open = ["0.0.0.0/0", "::/0"].map(|cidr| {
        ["tcp", "udp"].map(|it| format!("{{ cidr = '{cidr}', protocol = '{it}', ports = '{OPEN_PORT}' }}"))
    });
    let rules = format!("ingress = [{{ group = '{}' }}, {}]", RED.group(), open.concat().join(", "));
    let lab = plan.team(RED, &rules).team(MUTE, "egress = []").up_with_teams(&[BLUE]);
    [RED, MUTE].into_iter().for_each(|team| lab.write_team(team));
    lab
}

/// Returns the address of the Service that leads to this port of the server.
fn service<A: Family>(port: u16) -> A::Endpoint {
    crate::direct::service::<A>((port % 100) as u8)
}

/// Gives every node kube-proxy's rules, and a Service for each of the two ports.
fn add_services<A: Family>(lab: &Lab, nodes: &[&str], server: &Host<A>, mode: Mode) {
    let ports = [OPEN_PORT, CLOSED_PORT].map(|port| {
        let endpoint: SocketAddr = server.at(port).into();
        ServicePort::tcp_and_udp(service::<A>(port).into(), &[endpoint])
    });
    let ports = ports.concat();
    let rules = mode.rules(A::IS_IPV6, &ports, true);
    for node in nodes {
        lab.host(node).run(&format!("{} <<END\n{rules}END", mode.loader(A::IS_IPV6)));
    }
    lab.write_manifest_everywhere("services.json", &manifests(&ports));
}

/// Checks the server's ports from a client of each pool on each of two nodes, directly and through Services.
fn check_all_routes<A: Family>(settings: &[&str], mode: Mode, is_warm: impl Fn(&Lab) -> bool) {
    let second_node = "name = 'node2'\ntype = 'c5.4xlarge'\nsubnet = 'subnet-node'";
    let plan = settings.iter().fold(plan().add("node", second_node), |plan, setting| plan.env(setting));
    let lab = guarded(with_only::<A>(plan));
    let server = lab.add_team_pod(RED, "server").with_family::<A>();
    add_services(&lab, &["node1", "node2"], &server, mode);
    let clients = ["node1", "node2"].map(|node| {
        [Some(RED), Some(BLUE), None].map(|team| {
            let namespace = team.map_or("default".into(), Team::namespace);
            let pod =
                lab.try_add_pod(&format!("{namespace}-{node}"), &["--node", node, "--namespace", &namespace]);
            (pod.unwrap().with_family::<A>(), team == Some(RED))
        })
    });
    let mute = lab.add_team_pod(MUTE, "mute").with_family::<A>();
    lab.await_veth_programs();
    // The flow cache takes only flows that last, so these are kept busy throughout.
    let mut lasting =
        clients.each_ref().map(|clients| Route::direct(&clients[1].0, &server, OPEN_PORT).open_tcp());
    let mut exchange = || lasting.iter_mut().for_each(|connection| connection.upload(1));
    // Until flows take the path under test, the checks would prove nothing about it.
    eventually("the path is in use", || {
        Route::direct(&clients[0][0].0, &server, OPEN_PORT).assert_allowed();
        exchange();
        is_warm(&lab)
    });
    for (client, is_of_red) in clients.iter().flatten() {
        for port in [OPEN_PORT, CLOSED_PORT] {
            for dialled in [server.at(port), service::<A>(port)] {
                let route = Route { client, dialled, server: &server, port };
                exchange();
                route.assert_is(port == OPEN_PORT || *is_of_red);
                if port == OPEN_PORT {
                    let mut connection = route.open_tcp();
                    assert_eq!(A::of(connection.seen), client.address());
                    connection.upload(1);
                    connection.download(1);
                }
            }
        }
        // The groups are stateful, so replies pass both ways.
        Route::direct(&server, client, CLOSED_PORT).assert_allowed();
        Route::direct(client, &mute, CLOSED_PORT).assert_allowed();
    }
    for (client, _) in &clients[0] {
        Route::direct(&mute, client, OPEN_PORT).assert_denied();
    }
    Route { client: &mute, dialled: service::<A>(OPEN_PORT), server: &server, port: OPEN_PORT }
        .assert_denied();
    assert_eq!(lab.state()["dropped"]["source_check"], 0);
    assert_eq!(lab.drops("bypasses_groups"), 0);
}

fn groups_apply_on_the_direct_path<A: Family>() {
    check_all_routes::<A>(&[], Mode::Iptables, |lab| lab.status()["direct_path"]["opened"] != 0);
}

fn groups_apply_with_the_flow_cache_alone<A: Family>() {
    let has_hits = |lab: &Lab| lab.status()["flow_cache"]["hits"] != 0;
    check_all_routes::<A>(&["ENIAC_DIRECT_PATH=off"], Mode::Nftables, has_hits);
}

fn groups_apply_on_the_stack_path_under_clsact<A: Family>() {
    let settings = ["ENIAC_DIRECT_PATH=off", "ENIAC_FLOW_CACHE=false", "ENIAC_ATTACH=clsact"];
    check_all_routes::<A>(&settings, Mode::Iptables, |_| true);
}

fn groups_apply_to_fragments_and_with_the_agent_down<A: Family>() {
    const BYTES: usize = 20_000;
    let lab = guarded(with_only::<A>(plan()));
    let [red, blue] = [(RED, "red"), (BLUE, "blue")].map(|(team, name)| lab.add_team_pod(team, name));
    let [red, blue, other] = [red, blue, lab.add_pod("other")].map(|pod| pod.with_family::<A>());
    add_services(&lab, &["node1"], &red, Mode::Iptables);
    lab.kill_agent();
    for client in [&blue, &other] {
        for dialled in [red.at(OPEN_PORT), service::<A>(OPEN_PORT)] {
            Route { client, dialled, server: &red, port: OPEN_PORT }.open_udp().exchange(BYTES);
        }
        UdpFlow::open(&red, client).exchange(BYTES);
        let server = red.udp(CLOSED_PORT);
        for dialled in [red.at(CLOSED_PORT), service::<A>(CLOSED_PORT)] {
            client.udp(0).send_to(&[0; BYTES], dialled.into()).unwrap();
        }
        assert_eq!(eniac_e2e::receive_any(&server, quiet_period()), None, "from {}", client.name);
    }
}

#[test]
fn groups_and_network_policy_both_apply() {
    let lab = guarded(plan());
    let [red, blue] = [(RED, "red"), (BLUE, "blue")].map(|(team, name)| lab.add_team_pod(team, name));
    let other = lab.add_pod("other");
    let from_blue = json!({ "namespaceSelector": { "matchLabels": { "kubernetes.io/metadata.name": BLUE.namespace() } } });
    let mut policy =
        network_policy("red", json!({ "podSelector": {}, "ingress": [{ "from": [from_blue] }] }));
    policy["metadata"]["namespace"] = RED.namespace().into();
    lab.apply_policies(&[policy]);
    Route::direct(&blue, &red, OPEN_PORT).assert_allowed();
    Route::direct(&blue, &red, CLOSED_PORT).assert_denied();
    Route::direct(&other, &red, OPEN_PORT).assert_denied();
    Route::direct(&red, &other, CLOSED_PORT).assert_allowed();
}

#[test]
fn probes_and_node_local_dns_work_whatever_the_groups_say() {
    let lab = guarded(plan());
    let node = lab.node();
    node.run(
        "ip link add nodelocaldns type bridge; ip link set nodelocaldns up
         ip address add 169.254.20.10/32 dev nodelocaldns; ip address add 172.20.0.53/32 dev nodelocaldns
         iptables -t raw -A PREROUTING -d 169.254.20.10,172.20.0.53 -j NOTRACK
         iptables -t raw -A OUTPUT -s 169.254.20.10,172.20.0.53 -j NOTRACK",
    );
    for pod in [lab.add_team_pod(RED, "red"), lab.add_team_pod(MUTE, "mute")] {
        Route::direct(&node, &pod, CLOSED_PORT).assert_allowed();
        // A probe's own port may be in the NodePort range.
        Connection::through(&node, NODE_PORT, pod.at(CLOSED_PORT), &pod.listen(CLOSED_PORT)).download(1);
        for address in ["169.254.20.10:53", "172.20.0.53:53"].map(|text| text.parse().unwrap()) {
            let server = node.enter(|| std::net::UdpSocket::bind(address)).unwrap();
            UdpFlow::through(pod.udp(0), address, &server).exchange(100);
            assert_eq!(*Connection::through(&pod, 0, address, &node.listen(53)).seen.ip(), pod.address);
        }
    }
}

#[test]
fn a_node_port_does_not_bypass_groups() {
    // This team's group lets in only the team itself.
    const PRIVATE: Team = Team(4);
    let rules = format!("ingress = [{{ group = '{}' }}]", PRIVATE.group());
    let lab = guarded(plan().team(PRIVATE, &rules));
    lab.write_team(PRIVATE);
    let [node, peer, internet] = ["node1", "peer", "internet"].map(|name| lab.host(name));
    let [red, blue, mute, private] = [(RED, "red"), (BLUE, "blue"), (MUTE, "mute"), (PRIVATE, "private")]
        .map(|(team, name)| lab.add_team_pod(team, name));
    let other = lab.add_pod("other");
    for (backend, is_open) in [(&red, true), (&other, true), (&private, false)] {
        node.run("iptables -t nat -F KUBE-SEP || true");
        node.run(&services::iptables_rules(backend, &internet));
        let route = |client| Route { client, dialled: node.at(NODE_PORT), server: backend, port: OPEN_PORT };
        for client in [&peer, &blue, &other] {
            eprintln!("{} calls {}", client.name, backend.name);
            route(client).assert_is(is_open);
        }
        route(&mute).assert_denied();
        // A pod reaches itself through its own Service.
        Route { dialled: services::CLUSTER_IP.parse().unwrap(), ..route(backend) }.assert_allowed();
    }
}

#[test]
fn a_host_port_and_a_forged_source_do_not_bypass_groups() {
    let lab = guarded(plan());
    let red = lab.try_add_team_pod(RED, "red", &["--port", &format!("8000:{CLOSED_PORT}/udp")]).unwrap();
    let [friend, blue] = [(RED, "friend"), (BLUE, "blue")].map(|(team, name)| lab.add_team_pod(team, name));
    let [node, peer] = ["node1", "peer"].map(|name| lab.host(name));
    let other = lab.add_pod("other");
    let server = red.udp(CLOSED_PORT);
    for client in [&peer, &blue, &other] {
        client.udp(0).send_to(b"ping", node.at(8000)).unwrap();
    }
    // A node's reverse-path filter may be off.
    node.run("for it in /proc/sys/net/ipv4/conf/*/rp_filter; do echo 0 > $it; done");
    for forger in [&blue, &other] {
        let mut wire = Wire::open(forger);
        peer.udp(0).send_to(b"hello", forger.at(9)).unwrap();
        wire.expect(UDP);
        for source in [friend.address, node.address(), Ipv4Addr::new(169, 254, 20, 10)] {
            wire.send_back(&Packet::udp(
                std::net::SocketAddrV4::new(source, 9),
                red.at(CLOSED_PORT),
                b"forged",
            ));
        }
    }
    assert_eq!(receive(&server, quiet_period()), None);
    assert_eq!(lab.drops("forged_source"), 6);
    assert!(reaches(&friend, &red));
}

#[test]
fn the_address_of_a_teams_eni_does_not_lead_to_the_node() {
    let lab = guarded(plan());
    lab.add_team_pod(BLUE, "blue");
    let other = lab.try_add_pod("other", &["--port", "8000:8080", "--port", "8000:8080/udp"]).unwrap();
    let [node, peer, internet] = ["node1", "peer", "internet"].map(|name| lab.host(name));
    node.run(&services::iptables_rules(&other, &internet));
    let address = lab.enis_in(&BLUE.subnet())[0].addresses[0];
    for (port, server) in [(8000, &*other), (NODE_PORT, &other), (OPEN_PORT, &node)] {
        let route = |dialled| Route { client: &peer, dialled, server, port: OPEN_PORT };
        route(node.at(port)).assert_allowed();
        route(address.at(port)).assert_denied();
    }
}

#[test]
fn a_team_that_lets_nothing_in_reaches_a_host_port_of_its_node() {
    let lab = guarded(plan());
    let red = lab.add_team_pod(RED, "red");
    let collector =
        lab.try_add_pod("collector", &["--port", "8125:8080", "--port", "8125:8080/udp"]).unwrap();
    let route = |client| Route { client, dialled: lab.node().at(8125), server: &collector, port: OPEN_PORT };
    route(&red).assert_allowed();
    route(&lab.add_team_pod(MUTE, "mute")).assert_denied();
}

fn a_masqueraded_service_does_not_give_a_team_the_nodes_groups<A: Family>() {
    let lab = guarded(with_only::<A>(plan()));
    let [mute, other] =
        [lab.add_team_pod(MUTE, "mute"), lab.add_pod("other")].map(|pod| pod.with_family::<A>());
    let [node, peer] = ["node1", "peer"].map(|name| lab.host(name).with_family::<A>());
    let iptables = if A::IS_IPV6 { "ip6tables" } else { "iptables" };
    for server in [&other, &peer] {
        node.run(&format!(
            "{iptables} -t nat -F; for protocol in tcp udp; do
               {iptables} -t nat -A PREROUTING -p $protocol --dport 80 -j DNAT --to {}
               {iptables} -t nat -A POSTROUTING -p $protocol --dport {OPEN_PORT} -j MASQUERADE
             done",
            server.at(OPEN_PORT)
        ));
        let balancer = service::<A>(OPEN_PORT);
        Route { client: &mute, dialled: balancer, server, port: OPEN_PORT }.assert_denied();
        assert!(!Route { client: &mute, dialled: node.at(80), server, port: OPEN_PORT }.connects());
        let socket = server.udp(OPEN_PORT);
        mute.udp(0).send_to(&[0; 20_000], balancer.into()).unwrap();
        assert_eq!(eniac_e2e::receive_any(&socket, quiet_period()), None, "at {}", server.name);
    }
    assert!(lab.drops("bypasses_groups") >= 8);
}

#[test]
fn a_client_that_is_masqueraded_to_a_port_of_the_node_port_range_gets_its_replies() {
    let lab = guarded(plan());
    let [red, blue, mute] =
        [(RED, "red"), (BLUE, "blue"), (MUTE, "mute")].map(|(team, name)| lab.add_team_pod(team, name));
    let other = lab.add_pod("other");
    let [node, peer] = ["node1", "peer"].map(|name| lab.host(name));
    // A server's own port may be an ephemeral one.
    for (server, port) in [(&red, OPEN_PORT), (&blue, 50051), (&mute, OPEN_PORT)] {
        let endpoint = server.at(port);
        node.run(&format!(
            "iptables -t nat -F; for protocol in tcp udp; do
               iptables -t nat -A PREROUTING -p $protocol -m multiport --dports 80,{NODE_PORT} -j DNAT --to {endpoint}
               iptables -t nat -A OUTPUT -p $protocol --dport 80 -j DNAT --to {endpoint}
               iptables -t nat -A POSTROUTING -p $protocol -m conntrack --ctstate DNAT -j MASQUERADE --to-ports 30000-30999
             done"
        ));
        for client in [&peer, &red, &blue, &other] {
            eprintln!("{} calls {}", client.name, server.name);
            Route { client, dialled: node.at(NODE_PORT), server, port }.assert_allowed();
        }
        // These requests do not leave the node.
        for client in [&node, server] {
            Route { client, dialled: services::CLUSTER_IP.parse().unwrap(), server, port }.assert_allowed();
        }
    }
}
