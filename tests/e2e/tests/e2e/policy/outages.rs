//! Enforcement goes on without the agent, through its restart and through an upgrade.

use std::io::{Read, Write};
use std::process::Stdio;
use std::time::Duration;

use eniac_e2e::policy::Route;
use eniac_e2e::{assert_mentions, eventually, quiet_period, receive, repeat_during, under_traffic};
use serde_json::json;

use super::changes::routes;
use super::{CLOSED, SERVED, deny_all, only_served_port};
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
        lab.write_manifest("policies.json", "");
        lab.await_problem("is now empty");
        lab.write_manifest("policies.json", r#"{ "kind": "NetworkPolicy", "#);
        lab.write_manifest("kustomization.yaml", "resources: []");
        lab.await_problem("kustomization.yaml cannot be used");
        lab.kill_agent();
        lab.start_unready_agent(&["ENIAC_ADD_TIMEOUT=1"]);
        lab.await_problem("policies.json cannot be used");
        assert_mentions(&lab.try_add_pod("early", &[]).unwrap_err().cause, &["policies.json cannot be used"]);
        lab.write_manifest("policies.json", "");
        lab.await_problem("is now empty");
        lab.apply_policies(&[only_served_port("web")]);
    });
    lab.add_pod("late");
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

#[test]
fn a_sandbox_whose_pod_object_is_gone_is_still_a_member_of_its_namespace() {
    let Testbed { lab, pod, .. } = &Testbed::new();
    let tenant = lab.add_app("tenant", &["--namespace", "tenant"]);
    let named = |name| json!({ "namespaces": { "matchLabels": { "kubernetes.io/metadata.name": name } } });
    let rule = json!({ "action": "Deny", "from": [named("tenant")] });
    lab.apply_policies(&[json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": { "name": "guard" },
        "spec": { "tier": "Admin", "priority": 1, "subject": named("default"), "ingress": [rule] },
    })]);
    std::fs::remove_file(lab.path("manifests").join("pod-tenant.yaml")).unwrap();
    lab.restart_agent(&[]);
    Route::direct(&tenant, pod, SERVED).assert_denied();
}

#[test]
fn a_proxy_that_answers_404_in_place_of_the_api_server_opens_nothing() {
    let Testbed { lab, pod, peer, node, .. } = &Testbed::new();
    lab.apply_policies(&[only_served_port("web")]);
    lab.kill_agent();
    let listener = peer.listen(6443);
    listener.set_nonblocking(true).unwrap();
    let answer = || {
        for mut stream in listener.incoming().map_while(Result::ok) {
            let _ = stream.read(&mut [0; 4096]);
            let _ = stream.write_all(
                b"HTTP/1.1 404 Not Found\r\nConnection: close\r\nContent-Length: 10\r\n\r\nno backend",
            );
        }
    };
    let kubeconfig = json!({
        "current-context": "lab", "contexts": [{ "name": "lab", "context": { "cluster": "lab", "user": "lab" } }],
        "clusters": [{ "name": "lab", "cluster": { "server": format!("http://{}", peer.at(6443)) } }],
        "users": [{ "name": "lab", "user": { "token": "dummy" } }],
    });
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    repeat_during([answer], Duration::from_millis(10), || {
        let mut command = node.command();
        command.args(["eniac", "run", "--kubeconfig"]).arg(file.path()).stderr(Stdio::null());
        let mut agent = command.spawn().unwrap();
        let is_settled =
            || node.run("eniac status || true").contains("previous agent's network policy rules");
        assert_nothing_gets_through(pod, &[peer], || {
            eventually("the agent keeps the previous rules", is_settled);
            std::thread::sleep(4 * quiet_period());
            assert!(is_settled());
        });
        agent.kill().unwrap();
        agent.wait().unwrap();
    });
}

#[test]
fn a_deleted_pod_leaves_no_pins_with_the_flow_cache_off() {
    let lab = Testbed::plan().env("ENIAC_FLOW_CACHE=false").up();
    lab.add_app("web", &[]);
    lab.apply_policies(&[deny_all("web")]);
    lab.del_pod("web");
    let pins = || lab.node().run("find /sys/fs/bpf/eniac/current/ -path '*pod_links/*'");
    eventually("the veth's pins are removed", || pins().is_empty());
}
