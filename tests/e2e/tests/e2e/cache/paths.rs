//! What is cached, and what an operator sees of it.

use std::net::SocketAddrV4;

use eniac_e2e::{Connection, Host, Pod, UdpFlow};

use super::{CacheTestbed, PAST_CACHE_EXPIRY, octets_in};
use crate::datapath::Testbed;
use crate::datapath::services::{self, EXTERNAL_SERVICE, NODE_PORT};

fn every_path_is_cached_under(rules: fn(&Pod, &Host) -> String) {
    let testbed = CacheTestbed::under(Testbed::plan(), rules);
    let (pod, backend, node): (&Host, &Host, _) = (&testbed.pod, &testbed.backend, testbed.node.address());
    let servers = [&testbed.peer, &testbed.internet, backend].map(|host| (host.listen(8080), host.udp(8080)));
    let [peer, internet, local] = &servers;
    // Each path is a name, the client, the address that it calls, the server's sockets, and the source that the
    // server must see.
    let paths: [(&str, &Host, SocketAddrV4, _, _); 9] = [
        ("VPC", pod, testbed.peer.at(8080), peer, testbed.pod.address),
        ("internet", pod, testbed.internet.at(8080), internet, node),
        ("pod", pod, backend.at(8080), local, testbed.pod.address),
        ("Service", pod, testbed.service(), local, testbed.pod.address),
        ("Service outside", pod, EXTERNAL_SERVICE.parse().unwrap(), internet, node),
        ("hairpin", backend, testbed.service(), local, node),
        ("NodePort", &testbed.internet, testbed.node.at(NODE_PORT), local, node),
        ("from the VPC", &testbed.peer, backend.at(8080), local, testbed.peer.address()),
        ("from outside", &testbed.client, backend.at(8080), local, testbed.client.address()),
    ];
    let mut flows = paths.map(|(name, from, address, (listener, socket), source)| {
        let tcp = Connection::through(from, 0, address, listener);
        let udp = UdpFlow::through(from.udp(0), address, socket);
        assert_eq!([*tcp.seen.ip(), *udp.seen.ip()], [source; 2], "{name}");
        (name, tcp, udp)
    });
    for index in 0..flows.len() {
        // The other flows must not become idle meanwhile, or they would count as new again.
        flows.iter().for_each(|(_, _, udp)| udp.exchange(64));
        let (name, tcp, udp) = &mut flows[index];
        println!("{name}");
        testbed.await_cached(|| {
            tcp.exchange();
            udp.exchange(64);
        });
    }

    std::thread::sleep(PAST_CACHE_EXPIRY);
    for (_, mut tcp, _) in flows {
        tcp.upload(2);
        tcp.download(2);
        tcp.close();
    }
    testbed.assert_nothing_dropped();
}

#[test]
fn every_path_is_cached_beside_iptables_rules() {
    every_path_is_cached_under(services::iptables_rules);
}

#[test]
fn every_path_is_cached_beside_nftables_rules() {
    every_path_is_cached_under(services::nftables_rules);
}

#[test]
fn long_lived_flows_of_other_node_software_keep_their_path() {
    let testbed = CacheTestbed::new();
    // Imitate a node-local DNS cache, the Pod Identity agent, and kubelet's probes as Istio's ambient mode marks
    // them.
    testbed.node.run(&format!(
        "ip link add local0 type bridge; ip link set local0 up
         ip address add 169.254.170.23/32 dev local0; ip address add 172.20.0.53/32 dev local0
         iptables -t raw -A PREROUTING -d 172.20.0.53 -j NOTRACK; iptables -t raw -A OUTPUT -s 172.20.0.53 -j NOTRACK
         iptables -t nat -A POSTROUTING -d {} -j SNAT --to-source 169.254.7.127",
        testbed.pod.address
    ));
    let dns = "172.20.0.53:53".parse().unwrap();
    let cache = testbed.node.enter(|| std::net::UdpSocket::bind(dns)).unwrap();
    let queries = UdpFlow::through(testbed.pod.udp(0), dns, &cache);
    let identity =
        Connection::through(&testbed.pod, 0, "169.254.170.23:80".parse().unwrap(), &testbed.node.listen(80));
    let host_port =
        Connection::through(&testbed.peer, 0, testbed.node.at(8000), &testbed.backend.listen(8080));
    let mut connections = [identity, host_port, Connection::open(&testbed.node, &testbed.pod)];
    let sources = connections.each_ref().map(|connection| *connection.seen.ip());
    assert_eq!(sources, [testbed.pod.address, testbed.peer.address(), [169, 254, 7, 127].into()]);

    // Once this flow is cached, the other flows are old enough too.
    let control_flow = UdpFlow::open(&testbed.pod, &testbed.peer);
    testbed.await_cached(|| {
        control_flow.exchange(4);
        queries.exchange(40);
        connections.iter_mut().for_each(Connection::exchange);
    });
    connections.into_iter().for_each(Connection::close);
    testbed.assert_nothing_dropped();
}

#[test]
fn entries_and_counts_can_be_read() {
    let testbed = CacheTestbed::new();
    let mut connection = Connection::open(&testbed.pod, &testbed.internet);
    testbed.await_cached(|| connection.exchange());

    let flows = testbed.lab.map("flows");
    let entry = flows.iter().find(|entry| octets_in(&entry["key"]["source"]) == testbed.pod.address).unwrap();
    let out = &entry["value"]["out"];
    assert_eq!((flows.len(), &entry["key"]["protocol"]), (2, &"Tcp".into()));
    assert_eq!(
        (octets_in(&out["source"]), &out["source_port"], octets_in(&out["destination"])),
        (testbed.node.address(), &connection.seen.port().into(), testbed.internet.address())
    );

    assert!(testbed.pod.pings(testbed.peer.address(), ""));
    let counts = testbed.lab.status()["flow_cache"].clone();
    let count = |value: &serde_json::Value| value.as_u64().unwrap();
    let not_cached = counts["not_cached"].as_object().unwrap();
    assert!(count(&counts["hits"]) >= 72 && count(&counts["learned"]) >= 2, "{counts}");
    assert_eq!((count(&not_cached["unusual_packet"]), count(&not_cached["opening_or_closing"])), (2, 2));
    assert_eq!(
        count(&counts["misses"]),
        count(&counts["learned"]) + not_cached.values().map(count).sum::<u64>()
    );
    assert_eq!(count(&counts["misses"]), testbed.forwarded());
}

#[test]
fn an_idle_nodes_maps_take_at_most_32_mib_with_the_tables_of_two_cpus() {
    // These are the default sizes of the NAT tables on two CPUs.
    let plan = Testbed::plan().env("ENIAC_NAT_ENTRIES=147456").env("ENIAC_HOST_NAT_ENTRIES=131072");
    let mebibytes = Testbed::from(crate::ipv6::dual_stack(plan)).lab.maps_mib();
    println!("the maps take {mebibytes:.2} MiB");
    assert!((8.0..=32.0).contains(&mebibytes), "{mebibytes}");
}
