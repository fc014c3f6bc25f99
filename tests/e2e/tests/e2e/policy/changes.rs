//! What a change of policies or pods does to connections.

use eniac_e2e::policy::{Route, app, isolating, network_policy, port};
use eniac_e2e::{Connection, assert_mentions, eventually, quiet_period, under_traffic};
use serde_json::json;

use super::{CLOSED, SERVED, assert_no_problems, deny_all, only_served_port};
use crate::cache::CacheTestbed;
use crate::datapath::Testbed;
use crate::datapath::services::{EXTERNAL_SERVICE, NODE_PORT};

/// A route of each kind, all to the port [`SERVED`].
pub fn routes(testbed: &CacheTestbed) -> Vec<Route<'_, std::net::Ipv4Addr>> {
    let CacheTestbed { backend, .. } = testbed;
    let Testbed { pod, node, peer, client, internet, .. } = &**testbed;
    let mut routes =
        Vec::from([backend, peer, internet, node].map(|server| Route::direct(pod, server, SERVED)));
    routes.extend([peer, client].map(|client| Route::direct(client, backend, SERVED)));
    routes.extend([
        Route { client: pod, dialled: testbed.service(), server: backend, port: SERVED },
        Route { client: backend, dialled: testbed.service(), server: backend, port: SERVED },
        Route { client: peer, dialled: node.at(NODE_PORT), server: backend, port: SERVED },
        Route { client: pod, dialled: EXTERNAL_SERVICE.parse().unwrap(), server: internet, port: SERVED },
    ]);
    routes
}

#[test]
fn open_connections_outlast_the_first_policy_and_stop_once_they_are_denied() {
    let testbed = CacheTestbed::new();
    let lab = &testbed.lab;
    let routes = routes(&testbed);
    let mut busy: Vec<_> = routes.iter().map(Route::open_tcp).collect();
    let idle: Vec<_> = routes.iter().map(Route::open_tcp).collect();
    let datagrams = [Route::direct(&testbed.pod, &testbed.peer, SERVED).open_udp()];
    let from_node = Connection::open(&testbed.node, &testbed.backend);
    under_traffic(&mut busy, &datagrams, || {
        for _ in 0..3 {
            lab.apply_policies(&[only_served_port("web"), only_served_port("backend")]);
            lab.apply_policies(&[only_served_port("backend")]);
        }
        lab.apply_policies(&[only_served_port("web"), only_served_port("backend")]);
    });
    // The server speaks first, so its packet must be recognised as a reply.
    for mut connection in idle.into_iter().chain([from_node]) {
        connection.download(1);
        connection.close();
    }
    assert_eq!([lab.drops("policy_ingress"), lab.drops("policy_egress")], [0, 0]);

    busy.extend(routes.iter().map(Route::open_tcp));
    for index in [0, 1, 2, 6] {
        testbed.await_cached(|| busy[index].exchange());
    }
    busy.iter_mut().for_each(Connection::exchange);
    lab.apply_policies(&[deny_all("web"), deny_all("backend")]);
    std::thread::scope(|scope| {
        for connection in &busy {
            scope.spawn(|| connection.assert_cut());
        }
    });
    datagrams[0].assert_cut();
}

#[test]
fn a_cluster_whose_last_policy_is_deleted_is_open_and_keeps_no_entries() {
    let testbed = CacheTestbed::new();
    let lab = &testbed.lab;
    lab.apply_policies(&[only_served_port("web")]);
    let mut connections: Vec<_> = routes(&testbed).iter().map(Route::open_tcp).collect();
    under_traffic(&mut connections, &[], || lab.apply_policies(&[]));
    Route::direct(&testbed.pod, &testbed.peer, CLOSED).assert_allowed();
    for map in
        ["policy_pods", "policy_links", "policy_rules", "policy_peers", "policy_names", "policy_origins"]
    {
        assert_eq!(lab.map(map).len(), 0, "{map}");
    }
    assert_no_problems(&testbed);
}

#[test]
fn a_new_pod_has_its_policy_from_its_first_packet_and_inherits_nothing() {
    let testbed = Testbed::from(
        Testbed::plan().env("IP_COOLDOWN_PERIOD=0").env("MINIMUM_IP_TARGET=2").env("MAX_ENI=2"),
    );
    let lab = &testbed.lab;
    let from_friends = json!([{ "from": [{ "podSelector": app("friend") }] }]);
    lab.apply_policies(&[isolating("web", from_friends, json!([])), deny_all("closed")]);
    let closed = lab.add_app("closed", &[]);
    Route::direct(&closed, &testbed.peer, SERVED).assert_denied();
    lab.del_pod("closed");

    let friend = lab.add_app("friend", &[]);
    let server = testbed.pod.udp(SERVED);
    eniac_e2e::UdpFlow::through(friend.udp(4000), testbed.pod.at(SERVED), &server);
    lab.del_pod("friend");
    let mut number = 0;
    let heir = std::iter::repeat_with(|| {
        number += 1;
        lab.add_pod(&format!("stranger{number}"))
    });
    let heir = heir.take(13).find(|pod| pod.address == friend.address).expect("the address is used again");
    heir.udp(4000).send_to(b"ping", testbed.pod.at(SERVED)).unwrap();
    assert_eq!(eniac_e2e::receive(&server, eniac_e2e::quiet_period()), None);
}

#[test]
fn a_remote_pods_labels_decide_and_a_change_of_them_cuts_its_connection() {
    let Testbed { lab, pod, peer, .. } = &Testbed::new();
    let remote = |name: &str| {
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "remote", "labels": { "app": name } },
            "spec": { "nodeName": "node2" }, "status": { "phase": "Running", "podIPs": [{ "ip": peer.address() }] },
        })
    };
    let policy = isolating(
        "web",
        json!([{ "from": [{ "podSelector": app("friend") }], "ports": port(SERVED) }]),
        json!([]),
    );
    lab.apply_policies(&[policy.clone(), remote("friend")]);
    let route = Route::direct(peer, pod, SERVED);
    let connection = route.open_tcp();
    lab.apply_policies(&[policy, remote("stranger")]);
    connection.assert_cut();
    route.assert_denied();
}

#[test]
fn a_policy_that_does_not_fit_the_maps_denies_and_says_so() {
    let testbed = CacheTestbed::new();
    let lab = &testbed.lab;
    // Each of the 1,000 peers needs an entry for each of the 600 ports.
    let blocks = (0..999u32).map(|number| format!("192.168.{}.{}/32", number / 256, number % 256));
    let peers: Vec<_> =
        blocks.chain(["10.0.0.0/16".into()]).map(|cidr| json!({ "ipBlock": { "cidr": cidr } })).collect();
    let ports: Vec<_> = (0..600).map(|number| json!({ "port": SERVED + 2 * number })).collect();
    let huge = network_policy(
        "huge",
        json!({ "podSelector": app("web"), "ingress": [{ "from": peers, "ports": ports }] }),
    );
    lab.apply_policies(&[huge, only_served_port("backend")]);
    let (cause, _) = lab.await_problem("do not fit");
    assert_mentions(&cause, &["ingress policies of default/web", "denied"]);
    Route::direct(&testbed.peer, &testbed.pod, SERVED).assert_denied();
    Route::direct(&testbed.pod, &testbed.backend, SERVED).assert_allowed();

    lab.apply_policies(&[only_served_port("web")]);
    Route::direct(&testbed.peer, &testbed.pod, SERVED).assert_allowed();
    eventually("the problem has gone", || lab.status()["problems"] == json!([]));
}

#[test]
fn a_flow_that_was_denied_earlier_is_translated_once_it_is_allowed() {
    let testbed = CacheTestbed::new();
    let (lab, internet) = (&testbed.lab, &testbed.internet);
    lab.apply_policies(&[deny_all("web")]);
    testbed.pod.udp(4000).send_to(b"ping", internet.at(SERVED)).unwrap();
    lab.apply_policies(&[]);
    lab.apply_policies(&[only_served_port("web")]);
    eniac_e2e::UdpFlow::through(testbed.pod.udp(4000), internet.at(SERVED), &internet.udp(SERVED));
    testbed.assert_nothing_dropped();
}

#[test]
fn a_late_reply_to_the_node_is_no_denial_and_gets_its_reset() {
    let Testbed { lab, pod, node, .. } = &Testbed::new();
    lab.apply_policies(&[deny_all("web")]);
    node.run("sysctl net.ipv4.tcp_fin_timeout=1");
    let Connection { client, mut server, .. } = Connection::open(node, pod);
    drop(client);
    eventually("the node has no socket left", || {
        node.run("ss -Htn state fin-wait-1 state fin-wait-2").is_empty()
    });
    eventually("the pod gets a reset", || std::io::Write::write(&mut server, b"late").is_err());
    assert_eq!(lab.drops("policy_egress"), 0);
}

/// While policy is being turned on, a connection has no record yet. A reply then gets one of its own, which the flow
/// cache shares. Removing the records by hand makes that happen every time.
#[test]
fn a_service_connection_whose_reply_was_taken_for_a_new_one_can_still_be_cached() {
    const NAT: &str = "pinned /sys/fs/bpf/eniac/current/nat";
    let testbed = CacheTestbed::new();
    let node = &testbed.node;
    testbed.lab.apply_policies(&[isolating("backend", json!([{ "ports": port(SERVED) }]), json!([{}]))]);
    testbed.await_caching("web", "on");
    testbed.await_caching("backend", "on");
    let mut connection = testbed.call_service(0, &testbed.backend.listen(SERVED));
    // A delayed acknowledgement from the client would give the connection a record again.
    std::thread::sleep(quiet_period());
    let records: Vec<serde_json::Value> =
        serde_json::from_str(&node.run(&format!("bpftool --json map dump {NAT}"))).unwrap();
    for record in records {
        let bytes: Vec<String> = serde_json::from_value(record["key"].clone()).unwrap();
        node.run(&format!("bpftool map delete {NAT} key {}", bytes.join(" ")));
    }
    connection.download(1);

    testbed.lab.apply_policies(&[]);
    testbed.await_cached(|| connection.exchange());
}
