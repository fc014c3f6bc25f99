//! Connections that leave the node by a link which eniac does not manage.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use eniac_e2e::policy::{Route, isolating, network_policy, only, port};
use eniac_e2e::wire::tun;
use eniac_e2e::{Family, Host, Lab, Pod, assert_mentions, eventually, quiet_period, receive_any};
use nix::poll::{PollFd, PollFlags, poll};
use serde_json::json;

use super::{CLOSED, SERVED, deny_all, endpoint, only_served_port};
use crate::datapath::Testbed;
use crate::ipv6::dual_stack;
use crate::loading::attach_modes;

const LINK: &str = "tunnel0";
const SERVER: [&str; 2] = ["192.0.2.2:8080", "[2001:db8:99::2]:8080"];
const SERVICE: [&str; 2] = ["172.20.0.1:443", "[fd00:10:96::1]:443"];
/// A Service with the same endpoint, whose clients are masqueraded.
const MASQUERADING_SERVICE: [&str; 2] = ["172.20.0.1:444", "[fd00:10:96::1]:444"];

/// A pod, and a host that the node reaches by the link [`LINK`].
pub struct Tunnel {
    pub lab: Lab,
    pod: Pod,
    pub node: Host,
    pub far_end: Host,
}

impl Tunnel {
    pub fn without_link(attach_mode: &str) -> Self {
        let lab = dual_stack(Testbed::plan()).env(attach_mode).up();
        let pod = lab.add_app("web", &[]);
        let node = lab.node();
        node.run(&format!(
            "nft 'table inet services {{
                chain before {{
                    type nat hook prerouting priority dstnat
                    ip daddr 172.20.0.1 meta l4proto {{ tcp, udp }} dnat ip to {}
                    ip6 daddr fd00:10:96::1 meta l4proto {{ tcp, udp }} dnat ip6 to {}
                }}
                chain after {{
                    type nat hook postrouting priority srcnat
                    meta l4proto {{ tcp, udp }} ct original proto-dst 444 masquerade fully-random
                }}
            }}'",
            SERVER[0], SERVER[1]
        ));
        Self { far_end: lab.host("peer"), lab, pod, node }
    }

    /// Adds the link at both ends. `options` returns the options of `ip link add`, given the two ends' addresses.
    pub fn add_link(&self, options: impl Fn(Ipv4Addr, Ipv4Addr) -> String) {
        for (own, other) in [(&self.node, &self.far_end), (&self.far_end, &self.node)] {
            own.run(&format!("ip link add {LINK} {}", options(own.address(), other.address())));
        }
        self.configure_link();
    }

    fn add_vxlan_link(&self) {
        self.add_link(|local, remote| format!("type vxlan id 9 local {local} remote {remote} dstport 4789"));
    }

    fn configure_link(&self) {
        for (host, number) in [(&self.node, 1), (&self.far_end, 2)] {
            host.run(&format!(
                "ip link set {LINK} up
                ip address add 192.0.2.{number}/24 dev {LINK}
                ip address add 2001:db8:99::{number}/64 dev {LINK} nodad"
            ));
        }
        self.far_end.run(&format!(
            "ip route add {} via 192.0.2.1; ip route add {} via 2001:db8:99::1",
            self.pod.address,
            self.pod.ipv6().address()
        ));
    }

    pub fn assert_policy_holds<A: Family>(&self) {
        let client = self.pod.with_family::<A>();
        let server = self.far_end.with_family::<A>();
        let [direct, service, masqueraded] =
            [SERVER, SERVICE, MASQUERADING_SERVICE].map(|[ipv4, ipv6]| endpoint::<A>(ipv4, ipv6));
        let routes = [direct, service, masqueraded].map(|dialled| Route {
            client: &client,
            dialled,
            server: &server,
            port: SERVED,
        });
        // The pod has no ingress rule, and must get its replies.
        let to_server = json!([{ "to": [only(A::of(direct))], "ports": port(SERVED) }]);
        self.lab.apply_policies(&[isolating("web", json!([]), to_server)]);
        routes.iter().for_each(Route::assert_allowed);
        // The link has a smaller MTU, which the pod must learn from an ICMP error.
        eventually("a large datagram arrives", || {
            let receiver = server.udp(SERVED);
            client.udp(0).send_to(&[0; 20_000], service.into()).unwrap();
            receive_any(&receiver, quiet_period()).is_some()
        });
        routes[1].open_udp().exchange(20_000);
        Route::direct(&server, &client, SERVED).assert_denied();
        let mut connections = routes.each_ref().map(Route::open_tcp);

        self.lab.apply_policies(&[only_served_port("web")]);
        connections.iter_mut().for_each(|connection| connection.exchange());
        Route::direct(&server, &client, SERVED).assert_allowed();
        Route::direct(&server, &client, CLOSED).assert_denied();

        // A rule for the Service's address does not allow its endpoint.
        self.lab.apply_policies(&[isolating("web", json!([]), json!([{ "to": [only(A::of(service))] }]))]);
        routes.iter().for_each(Route::assert_denied);
        connections[1..].iter().for_each(|connection| connection.assert_cut());
    }

    fn to_service(&self) -> Route<'_, Ipv4Addr> {
        Route { client: &self.pod, dialled: SERVICE[0].parse().unwrap(), server: &self.far_end, port: SERVED }
    }
}

/// Returns the indexes of the third-party links that have the programs. It leaves out the links that a tunnel module
/// adds to every network namespace, since another test may have loaded one.
pub fn links_with_programs(lab: &Lab) -> Vec<u64> {
    let entries = lab.map("third_party_links");
    let of_modules = lab.node().run(
        "for link in gre0 gretap0 erspan0 tunl0 sit0 ip6tnl0 ip6gre0 ip_vti0 ip6_vti0; do
            cat /sys/class/net/$link/ifindex 2>/dev/null || true
        done",
    );
    let indexes = entries.iter().map(|entry| entry["key"].as_u64().unwrap());
    indexes.filter(|index| of_modules.lines().all(|line| line != index.to_string())).collect()
}

/// Copies packets between two TUN devices while `work` runs.
fn with_relay(devices: [File; 2], work: impl FnOnce() + Send) {
    let is_running = AtomicBool::new(true);
    let relay = |mut from: &File, mut to: &File| {
        let mut packet = [0; 2000];
        while is_running.load(Ordering::Relaxed) {
            if poll(&mut [PollFd::new(from.as_fd(), PollFlags::POLLIN)], 100_u8) == Ok(1) {
                let length = from.read(&mut packet).unwrap();
                // The write fails while the other link is down.
                let _ = to.write(&packet[..length]);
            }
        }
    };
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| relay(&devices[0], &devices[1]));
        scope.spawn(|| relay(&devices[1], &devices[0]));
        let outcome = scope.spawn(work).join();
        is_running.store(false, Ordering::Relaxed);
        outcome
    });
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

#[test]
fn an_endpoint_behind_a_vxlan_link_is_judged() {
    let tunnel = Tunnel::without_link(attach_modes()[0]);
    tunnel.add_vxlan_link();
    // This connection is older than the first policy, and its server sends first.
    let mut connection = tunnel.to_service().open_tcp();
    tunnel.lab.apply_policies(&[only_served_port("web")]);
    connection.download(1);

    tunnel.assert_policy_holds::<Ipv4Addr>();
    tunnel.assert_policy_holds::<Ipv6Addr>();
}

#[test]
fn an_endpoint_behind_a_link_without_ethernet_headers_is_judged() {
    let tunnel = Tunnel::without_link(attach_modes()[0]);
    let devices = [&tunnel.node, &tunnel.far_end].map(|host| host.enter(|| tun(LINK)));
    tunnel.configure_link();
    with_relay(devices, || {
        tunnel.assert_policy_holds::<Ipv4Addr>();
        tunnel.assert_policy_holds::<Ipv6Addr>();
    });
}

#[test]
fn a_new_link_has_the_programs_only_while_the_node_has_policy() {
    for mode in attach_modes() {
        let tunnel = Tunnel::without_link(mode);
        let Tunnel { lab, node, .. } = &tunnel;
        // tcx programs run before any filter, and filters are listed in the order in which they run.
        let runs_first = || {
            let programs = node
                .run(&format!("ls /sys/fs/bpf/eniac/current/node_links; tc filter show dev {LINK} egress"));
            programs.split("bytecode").next().unwrap().contains("to_link")
        };
        lab.apply_policies(&[deny_all("web")]);
        node.run("ip link add gone0 type bridge");
        eventually("the first link has the programs", || links_with_programs(lab).len() == 1);
        node.run("ip link delete gone0");
        tunnel.add_vxlan_link();
        let index: u64 = node.run(&format!("cat /sys/class/net/{LINK}/ifindex")).trim().parse().unwrap();
        eventually("only the tunnel has the programs", || links_with_programs(lab) == [index]);

        node.run(&format!(
            "tc qdisc delete dev {LINK} clsact || true; rm -f /sys/fs/bpf/eniac/current/node_links/*-to_link"
        ));
        eventually("the programs are restored", runs_first);
        // This filter accepts every packet, and so would hide it from any later filter.
        node.run(&format!(
            "tc qdisc add dev {LINK} clsact || true
            tc filter add dev {LINK} egress pref 1 bpf da bytecode '1,6 0 0 0'"
        ));
        eventually("the programs run first", runs_first);
        lab.kill_agent();
        tunnel.to_service().assert_denied();

        lab.start_agent(&[]);
        lab.apply_policies(&[]);
        assert!(!runs_first());
        assert!(links_with_programs(lab).is_empty());
        tunnel.to_service().assert_allowed();
    }
}

#[test]
fn a_link_that_appears_while_the_agent_is_down_opens_nothing() {
    let tunnel = Tunnel::without_link(attach_modes()[0]);
    let Tunnel { lab, node, pod, far_end } = &tunnel;
    let tables = || node.run("nft list tables");
    let no_egress = |app| isolating(app, json!([{}]), json!([]));
    lab.apply_policies(&[no_egress("web"), no_egress("later")]);
    node.run("nft flush table inet eniac-policy");
    eventually("the rule is restored", || lab.status()["repairs"]["rule"] == 1);
    let later = lab.add_app("later", &[]);
    let open = lab.add_app("open", &[]);
    assert_mentions(&node.run("nft list set inet eniac-policy restricted_veths"), &[&pod.veth, &later.veth]);

    lab.kill_agent();
    tunnel.add_vxlan_link();
    far_end.run(&format!("ip route add {} via 192.0.2.1", open.address));
    far_end.run(&format!("ip route add {} via 2001:db8:99::1", open.ipv6().address()));
    let from_open = Route { client: &open, ..tunnel.to_service() };
    from_open.assert_allowed();
    tunnel.to_service().assert_denied();
    Route { client: &later, ..tunnel.to_service() }.assert_denied();
    let dialled = SERVICE[1].parse().unwrap();
    Route { client: &open.ipv6(), dialled, server: &far_end.ipv6(), port: SERVED }.assert_allowed();
    Route { client: &pod.ipv6(), dialled, server: &far_end.ipv6(), port: SERVED }.assert_denied();
    // A restricted pod still answers a client that DNAT brings in by the link.
    node.run(&format!(
        "nft add rule inet services before meta l4proto {{ tcp, udp }} th dport 31000 dnat ip to {}",
        pod.at(SERVED)
    ));
    let dialled = "192.0.2.1:31000".parse().unwrap();
    Route { client: far_end, dialled, server: pod, port: SERVED }.assert_allowed();

    lab.start_agent(&[]);
    lab.apply_policies(&[only_served_port("web")]);
    tunnel.to_service().assert_allowed();
    lab.apply_policies(&[network_policy("ingress", json!({ "podSelector": {} }))]);
    assert!(!tables().contains("eniac"), "no pod has egress rules");

    lab.apply_policies(&[deny_all("web")]);
    lab.kill_agent();
    assert_mentions(&tables(), &["eniac-policy"]);
    node.run("eniac uninstall --force");
    assert!(!tables().contains("eniac"));
}
