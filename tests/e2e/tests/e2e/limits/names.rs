//! Names and annotations that contain paths, shell syntax or control characters.

use eniac_e2e::{assert_mentions, eventually};
use serde_json::json;

use super::{empty_namespace, memory_limited_lab, memory_limited_plugin};
use crate::datapath::Testbed;

/// A pod name with a path, metric and shell syntax, and invisible Unicode characters. It has no control character,
/// because the plugin would refuse one.
const NAME: &str = "../../x\"} 1 \\ $(id) %n \u{202e}\u{2066}\u{200b}\u{2028}end";
/// [`NAME`] as eniac prints it.
const SHOWN: &str = "../../x\"} 1 \\ $(id) %n ????end";
/// Text that would fake a log line and clear the terminal if it were printed unescaped.
const FORGERY: &str = "a\nFORGED\r\0\x1b[2J\u{9b}2J\x7f\u{202e}";

/// Asserts that `output` is printable ASCII, and has no line that [`FORGERY`] faked.
#[track_caller]
fn assert_is_text(what: &str, output: &str) {
    let is_plain = output.chars().all(|it| it == '\n' || (' '..='~').contains(&it));
    assert!(is_plain && !output.contains("\nFORGED"), "{what}: {output:?}");
}

#[test]
fn a_hostile_name_is_refused_or_stays_text_everywhere() {
    let lab = memory_limited_lab(Testbed::plan());
    let node = lab.node();
    let netns = empty_namespace(&lab);
    let add = |variable: &str, annotations| {
        let config = json!({
            "cniVersion": "1.0.0",
            "runtimeConfig": { "io.kubernetes.cri.pod-annotations": annotations },
        });
        let valid = ["CNI_COMMAND=ADD", "CNI_CONTAINERID=abc", "CNI_IFNAME=eth0", &netns, variable];
        memory_limited_plugin(&lab, &valid, &config.to_string())
    };
    let named = |name: &str| format!("CNI_ARGS=K8S_POD_NAMESPACE=shop;K8S_POD_NAME={name}");
    // No variable can hold a NUL.
    let forgery = FORGERY.replace('\0', "");
    for (variable, annotations, words) in [
        (named(&forgery), json!({}), "without control characters"),
        (named(".."), json!({}), "K8S_POD_NAME"),
        (format!("CNI_CONTAINERID={forgery}"), json!({}), "CNI_CONTAINERID"),
        ("CNI_CONTAINERID=../../etc".into(), json!({}), "CNI_CONTAINERID"),
        ("CNI_IFNAME=../all".into(), json!({}), "CNI_IFNAME"),
        ("CNI_IFNAME=eth\u{202e}".into(), json!({}), "CNI_IFNAME"),
        (named("web"), json!({ "eniac.io/card": FORGERY }), "eniac.io/card"),
    ] {
        let error = add(&variable, annotations).unwrap_err();
        let message = format!("{}. {}", error.cause, error.fix);
        assert_mentions(&message, &[words]);
        assert_is_text(&variable, &message);
    }

    let result = add(&named(NAME), json!({ FORGERY: FORGERY })).unwrap();
    let address = result["ips"][0]["address"].as_str().unwrap().trim_end_matches("/32");
    lab.host("empty").udp(0).send_to(b"ping", lab.host("internet").at(9)).unwrap();
    // The error about this Pod quotes the key verbatim.
    let pod = json!({ "kind": "Pod", "metadata": { "name": "web", "annotations": { FORGERY: [] } } });
    lab.write_manifest("pod.json", &pod.to_string());
    lab.await_problem(FORGERY);
    eventually("the fault is logged", || lab.log().contains("FORGED"));
    assert_is_text("the log", &lab.log());

    let explain = format!("eniac explain {address} 198.51.100.10");
    let follow = |format| {
        format!(
            "ping -i 0.2 -w 60 {address} >/dev/null & eniac flows --follow --seconds 3 {format} 2>&1; kill $!"
        )
    };
    for (command, words) in [
        ("ip link", SHOWN),
        ("eniac status", SHOWN),
        ("eniac status", "a?FORGED"),
        ("eniac status --json", "\\u202e\\u2066"),
        ("eniac doctor", "a?FORGED"),
        ("eniac doctor --json", "\\u009b"),
        (&explain, "../../x"),
        (&format!("{explain} --json"), "../../x"),
        ("eniac flows", "../../x"),
        ("eniac flows --json", "../../x"),
        ("eniac top", "????end"),
        ("eniac top --json", "../../x"),
        (&follow(""), "../../x"),
        (&follow("--json"), "../../x"),
        ("eniac uninstall --dry-run", SHOWN),
        ("eniac doctor --host-root \"$(printf 'a\\nFORGED')\"", "a?FORGED"),
    ] {
        // Without `CLICOLOR_FORCE`, escape sequences are stripped from output to a pipe, though not from output to a
        // terminal.
        let output = node.run(&format!("export CLICOLOR_FORCE=1; {command} 2>&1 || true"));
        let own_styles = ["0", "1", "2", "31", "32", "33", "36", "90"].map(|style| format!("\x1b[{style}m"));
        assert_is_text(
            command,
            &own_styles.iter().fold(output.clone(), |text, style| text.replace(style, "")),
        );
        assert_mentions(&output, &[words]);
    }
    assert_mentions(&lab.status()["pods"].to_string(), &["\u{202e}\u{2066}"]);
    let scrape = lab.scrape();
    assert!(scrape.contains("eniac_problems 1") && !scrape.contains("shop") && !scrape.contains("FORGED"));
    // The journal is removed two seconds after the last change.
    eniac_e2e::eventually("no file is named after a pod", || {
        node.run("ls -A /var/lib/eniac /run/eniac | grep -v :$ | xargs")
            == "eniac.lock eniac.sock flow-log.lock checkpoint.json\n"
    });
}
