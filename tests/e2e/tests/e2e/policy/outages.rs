//! Enforcement goes on without the agent, through its restart and through an upgrade.

use std::time::Duration;

use eniac_e2e::policy::Route;
use eniac_e2e::{eventually, quiet_period, receive, repeat_during, under_traffic};

use super::changes::routes;
use super::{CLOSED, SERVED, only_served_port};
use crate::cache::CacheTestbed;
use crate::datapath::Testbed;
use crate::loading::attach_modes;
use crate::upgrade::{other_object, other_release};

/// Sends denied datagrams in both directions during `work`, and asserts that none arrives.
pub fn assert_nothing_gets_through(pod: &eniac_e2e::Host, others: &[&eniac_e2e::Host], work: impl FnOnce()) {
    let own = pod.udp(CLOSED);
    let sockets: Vec<_> = others.iter().map(|other| (other.udp(CLOSED), other.at(CLOSED))).collect();
    let own_address = pod.at(CLOSED);
    let send = || {
        for (socket, address) in &sockets {
            own.send_to(b"out", address).unwrap();
            if others.iter().all(|other| other.name != "node1") {
                socket.send_to(b"in", own_address).unwrap();
            }
        }
    };
    repeat_during([send], Duration::from_micros(500), work);
    for socket in sockets.iter().map(|(socket, _)| socket).chain([&own]) {
        assert_eq!(receive(socket, quiet_period()), None);
    }
}

#[test]
fn no_packet_gets_through_or_is_lost_while_the_agent_is_killed_restarted_and_upgraded() {
    for mode in attach_modes() {
        let testbed = CacheTestbed::from(Testbed::plan().env(mode));
        let lab = &testbed.lab;
        lab.apply_policies(&[only_served_port("web"), only_served_port("backend")]);
        let routes = routes(&testbed);
        let mut connections: Vec<_> = routes.iter().map(Route::open_tcp).collect();
        let datagrams = [Route::direct(&testbed.pod, &testbed.client, SERVED).open_udp()];
        let rule_count = lab.map("policy_rules").len();
        let disturb = || {
            lab.kill_agent();
            routes.iter().for_each(|route| route.open_tcp().close());
            lab.start_agent(&[]);
            lab.kill_agent();
            testbed.node.run(&other_release(&other_object()));
            routes.iter().for_each(|route| route.open_tcp().close());
            lab.start_agent(&[]);
            eventually("the earlier agents' rules are removed", || {
                lab.map("policy_rules").len() == rule_count
            });
        };
        assert_nothing_gets_through(&testbed.pod, &[&testbed.peer, &testbed.backend], || {
            let to_node = &[&testbed.node];
            assert_nothing_gets_through(&lab.add_app("web2", &["--label", "app=web"]), to_node, || {
                under_traffic(&mut connections, &datagrams, disturb);
            });
        });
    }
}

#[test]
fn a_change_that_the_agent_missed_applies_when_it_starts() {
    let testbed = CacheTestbed::new();
    let lab = &testbed.lab;
    lab.apply_policies(&[only_served_port("web")]);
    let connection = Route::direct(&testbed.peer, &testbed.backend, CLOSED).open_tcp();
    lab.kill_agent();
    lab.write_policies(&[only_served_port("backend")]);
    lab.start_agent(&[]);
    connection.assert_cut();
    Route::direct(&testbed.peer, &testbed.pod, CLOSED).assert_allowed();

    lab.restart_agent(&["ENIAC_NETWORK_POLICY=off"]);
    Route::direct(&testbed.peer, &testbed.backend, CLOSED).assert_allowed();
}

#[test]
fn a_policy_file_that_cannot_be_read_opens_nothing() {
    let Testbed { lab, pod, peer, .. } = &Testbed::new();
    lab.apply_policies(&[only_served_port("web")]);
    assert_nothing_gets_through(pod, &[peer], || {
        lab.write_manifest("policies.json", "{ \"kind\": ");
        lab.await_problem("policies.json cannot be used");
        lab.restart_agent(&[]);
        lab.await_problem("policies.json cannot be used");
    });
    Route::direct(peer, pod, SERVED).assert_allowed();
}

#[test]
fn policy_holds_with_the_flow_cache_off_and_its_programs_are_repaired() {
    for mode in attach_modes() {
        let Testbed { lab, pod, peer, node, .. } =
            &Testbed::from(Testbed::plan().env(mode).env("ENIAC_FLOW_CACHE=false"));
        lab.apply_policies(&[only_served_port("web")]);
        let denied = [Route::direct(peer, pod, CLOSED), Route::direct(pod, node, CLOSED)];
        denied.iter().for_each(Route::assert_denied);
        Route::direct(peer, pod, SERVED).assert_allowed();

        let pins = "/sys/fs/bpf/eniac/current";
        node.run(&format!(
            "tc qdisc del dev {} clsact || true; rm -f {pins}/pod_links/* {pins}/node_links/*",
            pod.veth
        ));
        eventually("the programs are back", || denied.iter().all(|route| !route.connects()));
        denied.iter().for_each(Route::assert_denied);
    }
}
