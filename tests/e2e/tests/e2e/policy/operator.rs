//! What `explain`, `monitor`, `status`, `doctor` and the metrics say about network policy.

use eniac_e2e::assert_mentions;
use eniac_e2e::policy::{Route, app, isolating, port};
use serde_json::{Value, json};

use super::{CLOSED, SERVED, only_served_port};
use crate::cache::CacheTestbed;
use crate::datapath::Testbed;
use crate::operator::monitor::Monitor;
use crate::operator::run;

fn admin_policy(rule: Value) -> Value {
    json!({
        "apiVersion": "policy.networking.k8s.io/v1alpha2", "kind": "ClusterNetworkPolicy", "metadata": { "name": "guard" },
        "spec": { "tier": "Admin", "priority": 1, "subject": { "namespaces": {} }, "egress": [rule] },
    })
}

#[test]
fn explain_and_monitor_name_the_policy_and_the_rule() {
    let testbed = CacheTestbed::new();
    let lab = &testbed.lab;
    let from_web = json!([{ "from": [{ "podSelector": app("web") }], "ports": port(SERVED) }]);
    let no_internet =
        json!({ "name": "no-internet", "action": "Deny", "to": [{ "networks": ["198.51.100.0/24"] }] });
    lab.apply_policies(&[isolating("backend", from_web, json!([])), admin_policy(no_internet)]);

    let backend = "NetworkPolicy default/backend";
    let cases = [
        ("web backend:8080", 0, "allow", backend, "ingress[0]"),
        ("web backend:9090", 1, "deny", backend, "none of its ingress rules"),
        ("10.0.64.10 backend:8080", 1, "deny", backend, "none of its ingress rules"),
        ("backend 10.0.64.10", 1, "deny", backend, "none of its egress rules"),
        ("web 198.51.100.10:443", 1, "deny", "ClusterNetworkPolicy guard", "egress[0] (no-internet)"),
    ];
    for (arguments, code, action, policy, rule) in cases {
        let result = run(lab, &format!("eniac explain --json {arguments}"));
        let json = result.json();
        let verdict = json["network_policy"].as_array().unwrap().last().unwrap();
        assert_eq!(
            (result.code, &verdict["action"], &verdict["policy"]),
            (code, &json!(action), &json!(policy)),
            "{json}"
        );
        assert_mentions(verdict["rule"].as_str().unwrap(), &[rule]);
        assert_mentions(&run(lab, &format!("eniac explain {arguments}")).out, &[policy, rule]);
    }
    assert_eq!(run(lab, &format!("eniac explain {} backend:9090", testbed.node.address())).code, 0);
    let without_port = run(lab, "eniac explain web backend");
    assert_eq!(without_port.code, 2);
    assert_mentions(&without_port.errors, &["only to the tcp ports 8080", ":PORT"]);

    let monitor = Monitor::start(lab, "backend --json");
    testbed.pod.udp(4000).send_to(b"ping", testbed.backend.at(CLOSED)).unwrap();
    let event = monitor.event();
    let fields =
        ["event", "reason", "from_pod", "to_pod", "policy"].map(|field| event[field].as_str().unwrap());
    assert_eq!(fields, ["drop", "policy_ingress", "default/web", "default/backend", backend]);
    assert_eq!(event["source"], json!({ "address": testbed.pod.address, "port": 4000 }));
    assert_mentions(
        &lab.scrape(),
        &["eniac_dropped_packets_total{reason=\"policy_ingress\"} 1", "eniac_network_policies 2"],
    );
}

#[test]
fn audit_forwards_and_reports_what_would_be_denied() {
    let Testbed { lab, pod, peer, internet, .. } =
        &Testbed::from(Testbed::plan().env("ENIAC_NETWORK_POLICY=audit"));
    lab.apply_policies(&[only_served_port("web")]);
    let monitor = Monitor::start(lab, "");
    let mut allowed = Route::direct(peer, pod, SERVED).open_tcp();
    // The monitor prints the flows of one kernel tick in any order, so each line is read before the next connection.
    let cases = [(peer, &**pod, "policy_ingress (audit)"), (pod, internet, "policy_egress (audit)")];
    let audited = cases.map(|(client, server, reason)| {
        let connection = Route::direct(client, server, CLOSED).open_tcp();
        assert_mentions(&monitor.line(), &[reason, "default/web", "NetworkPolicy default/web"]);
        connection
    });
    assert_eq!([lab.events("policy_ingress_audited"), lab.events("policy_egress_audited")], [1, 1]);
    assert_mentions(&lab.status()["notices"].to_string(), &["only audited"]);
    let explained = run(lab, "eniac explain --json 10.0.64.10 web:9090");
    assert_eq!((explained.code, &explained.json()["network_policy"][0]["action"]), (0, &json!("audit")));

    lab.restart_agent(&["ENIAC_NETWORK_POLICY=enforce"]);
    audited.iter().for_each(|connection| connection.assert_cut());
    allowed.exchange();
}

#[test]
fn a_field_that_eniac_does_not_implement_fails_closed_and_is_reported() {
    let Testbed { lab, pod, peer, .. } = &Testbed::new();
    lab.apply_policies(&[admin_policy(
        json!({ "action": "Deny", "to": [{ "domainNames": ["example.com"] }] }),
    )]);
    Route::direct(pod, peer, SERVED).assert_denied();
    for command in ["eniac status", "eniac doctor"] {
        assert_mentions(
            &run(lab, command).out,
            &["ClusterNetworkPolicy guard", "denies everything", "domainNames"],
        );
    }
}
