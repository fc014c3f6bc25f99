//! How the direct path picks a Service's endpoint, and what it leaves to kube-proxy.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use eniac_e2e::kube_proxy::{Mode, manifests};
use eniac_e2e::policy::Route;
use eniac_e2e::{Family, assert_mentions, eventually, receive_any, wait_timeout};

use super::{DirectTestbed, Flows, LOCAL_SERVICE, PORT, REMOTE_SERVICE, service};
use crate::datapath::Testbed;

in_both_families! {
    a_udp_flow_follows_a_removed_endpoint_and_a_connection_stays,
    what_eniac_does_not_implement_goes_to_kube_proxy,
}

#[test]
fn every_endpoint_of_a_large_service_gets_its_share() {
    const ENDPOINTS: usize = 40;
    const FLOWS_EACH: usize = 100;
    let testbed = DirectTestbed::<Ipv4Addr>::with(Testbed::plan(), Mode::Nftables);
    // A port has one number on all endpoints, so each endpoint is a pod's own address.
    let pods = testbed.lab.add_pods(0..ENDPOINTS);
    let servers: Vec<_> = pods.iter().map(|pod| pod.udp(PORT)).collect();
    let address = service::<Ipv4Addr>(LOCAL_SERVICE);
    testbed.set_services(&[(LOCAL_SERVICE, &pods.iter().map(|pod| &**pod).collect::<Vec<_>>())]);
    testbed.lab.await_veth_programs();
    for pod in &pods {
        testbed.await_direct(&Route::direct(&testbed.pod, pod, PORT + 1));
    }

    let mut counts = BTreeMap::<usize, usize>::new();
    servers.iter().for_each(|server| server.set_nonblocking(true).unwrap());
    let forwarded = testbed.forwarded_during(|| {
        testbed.pod.enter(|| {
            for port in (10_000..).take(ENDPOINTS * FLOWS_EACH) {
                UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port)).unwrap().send_to(b"ping", address).unwrap();
                let mut arrivals = (0..ENDPOINTS).cycle().take(1_000_000);
                let index = arrivals.find(|index| servers[*index].recv(&mut [0; 4]).is_ok());
                *counts.entry(index.expect("a datagram was lost")).or_default() += 1;
            }
        });
    });
    assert_eq!(forwarded, 0);
    // Each count has a standard deviation of 10.
    assert!(
        counts.len() == ENDPOINTS && counts.values().all(|count| (40..170).contains(count)),
        "{counts:?}"
    );
}

fn a_udp_flow_follows_a_removed_endpoint_and_a_connection_stays<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let Flows(mut tcp, udp) = Flows::open(&testbed.through(LOCAL_SERVICE, &testbed.backend));
    // The flow is busy enough to have cache entries.
    (0..100).for_each(|_| udp.exchange(100));
    let successor = testbed.peer.udp(PORT);
    testbed.set_services(&[(LOCAL_SERVICE, &[&testbed.peer])]);
    let mut arrived = None;
    eventually("the flow reaches the new endpoint", || {
        udp.client.send(b"ping").unwrap();
        arrived = receive_any(&successor, Duration::from_millis(10));
        arrived.is_some()
    });
    successor.send_to(b"pong", arrived.unwrap().1).unwrap();
    assert_eq!(receive_any(&udp.client, wait_timeout()).unwrap().0, b"pong");
    assert_eq!(testbed.forwarded_during(|| tcp.exchange()), 0);

    testbed.set_services(&[]);
    tcp.exchange();
    tcp.close();
}

fn what_eniac_does_not_implement_goes_to_kube_proxy<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let explain =
        |number| testbed.node.run(&format!("eniac explain --no-probe web '{}'", service::<A>(number)));
    assert_mentions(
        &explain(REMOTE_SERVICE),
        &["takes the direct path", &testbed.peer.address().to_string()],
    );

    // kube-proxy masquerades a pod that reaches itself.
    let hairpin = Route { client: &testbed.backend, ..testbed.through(LOCAL_SERVICE, &testbed.backend) };
    assert_ne!(A::of(hairpin.open_tcp().seen), testbed.backend.address());
    let from_node = Route { client: &testbed.node, ..testbed.through(LOCAL_SERVICE, &testbed.backend) };
    from_node.assert_allowed();

    for endpoint in [&testbed.internet, &testbed.node] {
        testbed.set_services(&[(REMOTE_SERVICE, &[endpoint])]);
        testbed.through(REMOTE_SERVICE, endpoint).assert_allowed();
    }

    testbed.set_services(&[(REMOTE_SERVICE, &[])]);
    let refusal = testbed.pod.dial(0, service::<A>(REMOTE_SERVICE), wait_timeout()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);

    testbed.set_services(&[(REMOTE_SERVICE, &[&testbed.peer])]);
    let plain = manifests(&testbed.set_rules(&[(REMOTE_SERVICE, &[&testbed.peer])]));
    let with_affinity = plain.replace(r#""clusterIP""#, r#""sessionAffinity":"ClientIP","clusterIP""#);
    testbed.lab.write_manifest("services.json", &with_affinity);
    eventually("the agent serves no Service", || testbed.lab.map("services").is_empty());
    testbed.await_stack(&testbed.through(REMOTE_SERVICE, &testbed.peer));
    assert_mentions(&explain(REMOTE_SERVICE), &["takes the stack path", "session affinity"]);
    testbed.assert_nothing_dropped();
}

#[test]
fn a_service_that_kube_proxy_has_no_rules_for_is_not_served() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    testbed.node.run("iptables-nft -t nat -F KUBE-SERVICES");
    eventually("the Service is unreachable", || !testbed.through(REMOTE_SERVICE, &testbed.peer).connects());
    assert_eq!(testbed.lab.map("kube_proxy_addresses").len(), 0);
}

#[test]
fn kube_proxy_decides_on_a_udp_flow_whose_service_has_no_endpoint() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let flow = testbed.through(REMOTE_SERVICE, &testbed.peer).open_udp();
    testbed.set_services(&[(REMOTE_SERVICE, &[])]);
    eventually("conntrack has the flow", || testbed.forwarded_during(|| flow.exchange(100)) == 2);
}

#[test]
fn a_connection_that_is_older_than_its_service_reaches_it() {
    let testbed = DirectTestbed::<Ipv4Addr>::with(Testbed::plan(), Mode::LegacyIptables);
    let _listener = testbed.backend.listen(PORT);
    let opened = || testbed.lab.status()["direct_path"]["opened"].as_u64();
    let before = opened();
    std::thread::scope(|scope| {
        let client = scope.spawn(|| testbed.pod.dial(0, service::<Ipv4Addr>(12), wait_timeout()));
        eventually("the first SYN has left", || opened() > before);
        testbed.set_services(&[(12, &[&testbed.backend])]);
        client.join().unwrap().unwrap();
    });
}
