//! Tests the limits on requests and connections to the agent's Unix socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use eniac_e2e::{assert_mentions, eventually, wait_timeout};
use serde_json::{Value, json};

use super::{memory_limited_lab, on_node};
use crate::datapath::Testbed;

const SOCKET: &str = "/run/eniac/eniac.sock";

fn send(socket: &Path, text: &str) -> UnixStream {
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.set_read_timeout(Some(wait_timeout())).unwrap();
    stream.set_write_timeout(Some(wait_timeout())).unwrap();
    // The agent may refuse before it has read everything.
    let _ = stream.write_all(text.as_bytes());
    stream
}

fn answer(stream: &UnixStream) -> String {
    BufReader::new(stream).lines().next().and_then(Result::ok).unwrap_or_default()
}

/// A valid ADD request. Its `claim` names the sandbox that owns the veth.
fn add() -> Value {
    let claim = json!({ "container_id": "abc", "interface": "eth0", "pod": "" });
    json!({ "version": 1, "command": "add", "claim": claim, "veth": "eni0" })
}

#[test]
fn long_malformed_slow_and_surplus_requests_are_refused_with_a_reason() {
    let lab = memory_limited_lab(Testbed::plan());
    let socket = on_node(&lab, SOCKET);
    let ask = |line: String| answer(&send(&socket, &(line + "\n")));
    // This returns a liveness request, padded with spaces so that it is `bytes` long with its newline.
    let live = |bytes: usize| format!("{:1$}", r#"{"version":1,"command":"live"}"#, bytes - 1);
    assert_eq!(ask(live(16 << 10)), r#""done""#);
    assert_mentions(&ask(live((16 << 10) + 1)), &["longer than 16 KiB"]);
    assert_mentions(&ask(" ".repeat(8 << 20)), &["longer than 16 KiB"]);
    assert_mentions(&ask(format!("{{\"a\":{}", "[".repeat(10_000))), &["cannot read the request"]);
    for (place, name, words) in [
        ("/veth", "../all", "is not a valid veth"),
        ("/claim/interface", "eth\0", "is not a valid interface"),
        ("/claim/container_id", "a b", "is not a valid container id"),
        ("/claim/pod", "a/b\n", "is not a valid pod"),
        ("/claim/pod", &"x".repeat(508), "is not a valid pod"),
    ] {
        let mut request = add();
        *request.pointer_mut(place).unwrap() = name.into();
        assert_mentions(&ask(request.to_string()), &[words]);
    }
    assert_eq!(lab.status()["addresses"]["assigned"], 0);

    let unfinished: Vec<_> =
        (0..1024).map(|number| send(&socket, &" ".repeat(number % 2 * 16_000))).collect();
    assert_mentions(
        &lab.node().run("! eniac status 2>&1"),
        &["already has 1024 connections", "fix: Try again"],
    );
    for stream in &unfinished {
        assert_mentions(&answer(stream), &["did not come within 10s"]);
    }
    lab.add_pod("web");
}

#[test]
fn adds_that_wait_leave_room_for_dels_and_probes() {
    let lab = memory_limited_lab(Testbed::plan().env("ENABLE_POD_ENI=true").env("ENIAC_CREATE_TRUNK=true"));
    lab.add_pod("web");
    // No controller gives this pod its branch.
    let container = json!({ "resources": { "limits": { "vpc.amazonaws.com/pod-eni": "1" } } });
    let spec = json!({ "nodeName": "node1", "containers": [container] });
    lab.write_manifest(
        "db.json",
        &json!({ "kind": "Pod", "metadata": { "name": "db" }, "spec": spec }).to_string(),
    );
    let socket = on_node(&lab, SOCKET);
    let ask = json!({ "version": 1, "command": "branch", "pod": "default/db" });
    // At most 768 ADDs may wait, so the agent refuses one of these.
    let adds: Vec<_> = (0..769).map(|_| send(&socket, &format!("{ask}\n"))).collect();
    adds.iter().for_each(|stream| stream.set_nonblocking(true).unwrap());
    eventually("one ADD is refused", || adds.iter().any(|it| answer(it).contains("768 ADDs are waiting")));
    let error = lab.try_add_pod("surplus", &[]).unwrap_err();
    assert!(error.code == 11 && error.cause.contains("768 ADDs are waiting"), "{error:?}");
    lab.node().run("eniac probe live");
    lab.del_pod("web");
    // The lease would be released with the veth even if the DEL were refused.
    assert_mentions(&lab.scrape(), &["awscni_del_ip_req_count{reason=\"PodDeleted\"} 1\n"]);
    assert_eq!(lab.status()["pods"], json!([]));
    drop(adds);
    eventually("the ADDs are withdrawn", || lab.try_add_pod("surplus", &[]).is_ok());
}
