//! Common software on a node costs the direct path only the traffic that it concerns.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};

use eniac_e2e::policy::Route;
use eniac_e2e::{Connection, UdpFlow, eventually};

use super::{DirectTestbed, LOCAL_SERVICE, PORT, service};

#[test]
fn node_local_dns_answers_at_its_own_address_and_at_the_services() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let dns = service::<Ipv4Addr>(LOCAL_SERVICE);
    let addresses = [dns, SocketAddrV4::new(Ipv4Addr::new(169, 254, 20, 10), dns.port())];
    // A bridge without ports stands in for the dummy link, which not every kernel has.
    testbed.node.run("ip link add nodelocaldns type bridge");
    for (address, port) in addresses.map(|address| (*address.ip(), address.port())) {
        testbed.node.run(&format!(
            "ip address add {address}/32 dev nodelocaldns
             for protocol in tcp udp; do
               iptables -t raw -A PREROUTING -p $protocol -d {address} --dport {port} -j NOTRACK
               iptables -t raw -A OUTPUT -p $protocol -s {address} --sport {port} -j NOTRACK
               iptables -A INPUT -p $protocol -d {address} --dport {port} -j ACCEPT
             done"
        ));
    }
    eventually("the agent has read the rules", || testbed.exceptions().len() == 4);
    for address in addresses {
        let cache = testbed.node.enter(|| UdpSocket::bind(address)).unwrap();
        UdpFlow::through(testbed.pod.udp(0), address, &cache);
        Connection::through(&testbed.pod, 0, address, &testbed.node.listen(address.port())).close();
    }
    for route in testbed.routes().iter().filter(|route| route.dialled != dns) {
        testbed.await_direct(route);
    }
}

#[test]
fn the_pod_identity_agent_istios_probe_rule_and_host_ports_cost_nothing() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let published =
        testbed.lab.try_add_pod("published", &["--port", "8000:8080", "--port", "8000:8080/udp"]).unwrap();
    // Istio selects its pods with an ipset, which not every kernel has.
    testbed.node.run(&format!(
        "ip link add pod-id-link0 type bridge; ip link set pod-id-link0 up
         ip address add 169.254.170.23/32 dev pod-id-link0
         iptables -t nat -N ISTIO_POSTRT; iptables -t nat -A POSTROUTING -j ISTIO_POSTRT
         iptables -t nat -A ISTIO_POSTRT -p tcp -m owner --socket-exists -d {} -j SNAT --to-source 169.254.7.127",
        testbed.pod.address()
    ));
    testbed.await_all_direct();
    testbed.await_direct(&testbed.to(&published));
    assert_eq!(testbed.exceptions(), [""; 0]);

    assert_eq!(Connection::open(&testbed.node, &testbed.pod).seen.ip().octets(), [169, 254, 7, 127]);
    let identity = Route { dialled: "169.254.170.23:8080".parse().unwrap(), ..testbed.to(&testbed.node) };
    assert_eq!(*identity.open_tcp().seen.ip(), testbed.pod.address());
    for client in [&testbed.pod, &testbed.peer, &published] {
        Route { client, dialled: testbed.node.at(8000), server: &published, port: PORT }.assert_allowed();
    }
    testbed.assert_nothing_dropped();
}
