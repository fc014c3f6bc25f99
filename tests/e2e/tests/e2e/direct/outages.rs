//! What happens to direct flows when the agent stops, is reconfigured, or is removed.

use std::net::Ipv4Addr;
use std::time::Duration;

use eniac_e2e::{Family, eventually, receive_any, repeat_during};

use super::fallback::move_to_stack;
use super::{DirectTestbed, Flows, LOCAL_SERVICE, PORT, REMOTE_SERVICE};

in_both_families! {
    open_flows_outlive_the_agent_and_new_flows_go_to_kube_proxy,
    an_agent_that_stops_in_order_gives_its_flows_to_conntrack,
    the_setting_off_gives_the_last_agents_flows_to_conntrack,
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
