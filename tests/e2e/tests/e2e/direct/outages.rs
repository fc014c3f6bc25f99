//! What happens to direct flows when the agent stops, is reconfigured, or is removed.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};

use eniac_e2e::{Connection, Family, UdpFlow, eventually, receive_any, repeat_during, wait_timeout, within};

use super::fallback::move_to_stack;
use super::{DirectTestbed, Flows, LOCAL_SERVICE, PORT, REMOTE_SERVICE};

in_both_families! {
    open_flows_outlive_the_agent_and_new_flows_go_to_kube_proxy,
    an_agent_that_stops_in_order_gives_its_flows_to_conntrack,
    the_setting_off_gives_the_last_agents_flows_to_conntrack,
    without_the_agent_kube_proxy_may_give_a_new_flow_the_ports_of_an_open_one,
}

fn open_flows_outlive_the_agent_and_new_flows_go_to_kube_proxy<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    let [to_peer, from_peer, to_internet, to_backend, to_local_service, _] = testbed.open_all();
    let mut flows = [to_peer, from_peer, to_internet, to_backend, to_local_service];
    repeat_during([|| flows.iter_mut().for_each(Flows::exchange)], Duration::from_millis(1), || {
        testbed.lab.kill_agent();
        // Only kube-proxy learns of this change.
        testbed.set_rules(&[(LOCAL_SERVICE, &[&testbed.backend]), (REMOTE_SERVICE, &[&testbed.internet])]);
        let route = testbed.through(REMOTE_SERVICE, &testbed.internet);
        eventually("new connections follow kube-proxy", || route.connects());
        testbed.await_stack(&testbed.to(&testbed.peer));
        let mut begun_on_stack = Flows::open(&route);
        testbed.lab.start_agent(&[]);
        testbed.await_direct(&testbed.to(&testbed.peer));
        begun_on_stack.exchange();
    });
    // Earlier flows may still be closing on the stack path.
    eventually("the flows are direct", || {
        testbed.forwarded_during(|| flows.iter_mut().for_each(Flows::exchange)) == 0
    });
    testbed.assert_nothing_dropped();
}

fn an_agent_that_stops_in_order_gives_its_flows_to_conntrack<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    move_to_stack(&testbed, || drop(testbed.lab.sim("agent stop", &[])));
}

fn the_setting_off_gives_the_last_agents_flows_to_conntrack<A: Family>() {
    let testbed = DirectTestbed::<A>::new();
    move_to_stack(&testbed, || testbed.lab.restart_agent(&["ENIAC_DIRECT_PATH=off"]));
    assert_eq!(testbed.lab.status()["direct_path"]["enabled"], false);
    testbed.routes().iter().for_each(|route| testbed.await_stack(route));
}

fn without_the_agent_kube_proxy_may_give_a_new_flow_the_ports_of_an_open_one<A: Family>() {
    const CLIENT_PORT: u16 = 20_000;
    let testbed = DirectTestbed::<A>::new();
    let client = testbed.pod.udp(CLIENT_PORT);
    let open_udp = |to, server: &_| UdpFlow::<A>::between(client.try_clone().unwrap(), to, server).seen;
    let servers =
        [(LOCAL_SERVICE, &testbed.backend), (REMOTE_SERVICE, &testbed.peer)].map(|(number, host)| {
            let (listener, receiver) = (host.listen(PORT), host.udp(PORT));
            let old = Connection::through(&testbed.pod, CLIENT_PORT, host.at(PORT), &listener);
            open_udp(host.at(PORT), &receiver);
            (super::service::<A>(number), host.at(PORT), listener, receiver, old)
        });
    testbed.lab.kill_agent();
    testbed.await_stack(&eniac_e2e::policy::Route::direct(&testbed.pod, &testbed.peer, PORT + 1));

    let mut connections = Vec::new();
    for (service, endpoint, listener, receiver, mut old) in servers {
        let new = Connection::through(&testbed.pod, CLIENT_PORT, service, &listener);
        assert_ne!(old.seen, new.seen);
        old.exchange();
        connections.extend([old, new]);
        // The connection has opened only once the agent's heartbeat had expired, so the programs know that it is down.
        assert_ne!(open_udp(service, &receiver), open_udp(endpoint, &receiver));
    }
    testbed.lab.start_agent(&["ENIAC_DIRECT_PATH=off"]);
    connections.iter_mut().for_each(Connection::exchange);
    connections.into_iter().for_each(Connection::close);
}

#[test]
fn a_rule_that_was_added_while_no_agent_ran_reaches_open_flows() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    move_to_stack(&testbed, || {
        testbed.lab.kill_agent();
        testbed.node.run("iptables-nft -t mangle -A FORWARD -m comment --comment accounting");
        testbed.lab.start_agent(&[]);
    });
}

#[test]
fn without_the_agent_a_udp_flow_leaves_an_endpoint_that_has_stopped_answering() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let flow = testbed.through(LOCAL_SERVICE, &testbed.backend).open_udp();
    let successor = testbed.peer.udp(PORT);
    testbed.lab.kill_agent();
    testbed.set_rules(&[(LOCAL_SERVICE, &[&testbed.peer])]);
    eventually("the flow reaches the new endpoint", || {
        flow.client.send(b"ping").unwrap();
        receive_any(&successor, Duration::from_millis(10)).is_some()
    });
}

#[test]
fn without_the_agent_a_one_way_udp_flow_leaves_a_removed_endpoint() {
    const ONE_WAY_TIMEOUT: Duration = Duration::from_secs(30);
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let (first, successor) = (testbed.backend.udp(PORT), testbed.peer.udp(PORT));
    let send = |client: &UdpSocket| {
        _ = client.send_to(b"sample", super::service::<Ipv4Addr>(LOCAL_SERVICE)).unwrap()
    };
    let mut client = testbed.pod.udp(0);
    eventually("a new flow is direct", || {
        client = testbed.pod.udp(0);
        testbed.forwarded_during(|| {
            send(&client);
            assert!(receive_any(&first, wait_timeout()).is_some());
        }) == 0
    });
    let killed = Instant::now();
    testbed.lab.kill_agent();
    testbed.set_rules(&[(LOCAL_SERVICE, &[&testbed.peer])]);
    within(ONE_WAY_TIMEOUT + wait_timeout(), "the flow reaches the new endpoint", || {
        send(&client);
        receive_any(&successor, Duration::from_millis(100)).is_some()
    });
    assert!(killed.elapsed() >= ONE_WAY_TIMEOUT - Duration::from_secs(2), "a restart would move the flow");
}

#[test]
fn a_hand_back_after_a_crash_gives_open_service_flows_to_conntrack() {
    let testbed = DirectTestbed::<Ipv4Addr>::new();
    let routes =
        [testbed.through(LOCAL_SERVICE, &testbed.backend), testbed.through(REMOTE_SERVICE, &testbed.peer)];
    let mut busy = routes.each_ref().map(Flows::open);
    let idle = routes.each_ref().map(|route| route.open_tcp());
    repeat_during([|| busy.iter_mut().for_each(Flows::exchange)], Duration::from_micros(200), || {
        testbed.lab.kill_agent();
        testbed.node.run("eniac uninstall --hand-back");
    });
    assert!(testbed.node.succeeds("eniac probe uninstalled"));
    for mut connection in idle {
        connection.download(1);
        connection.close();
    }
    testbed.assert_nothing_dropped();
}
