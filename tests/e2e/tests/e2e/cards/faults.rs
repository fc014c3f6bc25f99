//! What the node's own commands show of a broken EFA or ENI. The Kubernetes tests cover conditions, Events and alerts.

use eniac_e2e::{assert_mentions, eventually, repeat_during};
use serde_json::{Value, json};

use super::{p4d, pod_with};

#[test]
fn doctor_names_the_card_of_a_fault_and_the_node_stays_ready() {
    let lab = p4d().fault("efa-missing=2").up();
    eventually("the fault is found", || lab.status()["faults"] != json!([]));
    let status = lab.status();
    assert_eq!(
        json!([status["ready"], status["faults"][0]["fault"], status["faults"][0]["card"]]),
        json!([true, "efa_device_missing", 2])
    );
    assert_eq!(status["problems"][0]["cause"], status["faults"][0]["cause"]);
    assert_mentions(&lab.log(), &["reporting a fault"]);

    let report: Value = serde_json::from_str(&lab.node().run("eniac doctor --json || true")).unwrap();
    let is_of_agent = |finding: &&Value| finding["check"] == "cards" || finding["check"] == "agent";
    let findings: Vec<_> = report["findings"].as_array().unwrap().iter().filter(is_of_agent).collect();
    assert_eq!(findings.len(), 1, "{findings:?}");
    assert_eq!(
        [&findings[0]["severity"], &findings[0]["cause"]],
        [&json!("error"), &status["faults"][0]["cause"]]
    );
}

#[test]
fn the_monitor_names_the_link_that_is_down_and_not_the_primary() {
    let lab = p4d().up();
    let pod = pod_with(&lab, "web", "card=3");
    let eni = lab.eni_of(pod.address);
    lab.sim("link", &[&eni.id, "down"]);
    lab.await_problem("on card 3");
    let (socket, peer) = (pod.udp(0), lab.host("peer").at(9));
    let mut output = String::new();
    let send = || drop(socket.send_to(b"lost", peer));
    repeat_during([send], std::time::Duration::from_millis(50), || {
        output = lab.node().run("eniac monitor --reason eni_down --seconds 1 --json || true");
    });
    let line: Value = serde_json::from_str(output.lines().next().unwrap()).unwrap();
    assert_eq!(json!([line["link"], line["eni"], line["card"]]), json!([eni.json["link"], eni.id, 3]));
}
