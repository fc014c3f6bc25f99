//! What the commands and the metrics say about pools.

use eniac_e2e::{Connection, assert_mentions, eventually};
use serde_json::{Value, json};

use super::{BLUE, RED, plan};
use crate::operator::run;

#[test]
fn status_explain_top_and_the_metrics_show_pools() {
    let lab = plan().up_with_teams(&[RED, BLUE]);
    let [red, blue] = [(RED, "red"), (BLUE, "blue")].map(|(team, name)| lab.add_team_pod(team, name));
    lab.add_pod("other");
    let (node, name) = (lab.node(), RED.eniconfig());
    Connection::open(&red, &lab.host("internet")).upload(1);

    let status = lab.status();
    let pool = &status["pools"][1];
    assert_eq!(
        ["team", "subnets", "security_groups", "snat", "pods"].map(|key| &pool[key]),
        [&json!(name), &json!([RED.subnet()]), &json!([RED.group()]), &json!("none"), &json!(1)]
    );
    let text = node.run("eniac status");
    eprintln!("{text}");
    assert_mentions(&text, &["POOL", &name, &RED.subnet(), &RED.group()]);

    let eni = lab.eni_of(red.address).id;
    for destination in [blue.address.to_string(), "198.51.100.10".into()] {
        let command = format!("eniac explain team1/red {destination}");
        let explanation = run(&lab, &format!("{command} --json")).json();
        let exit = &explanation["exits"][0];
        assert_eq!((&exit["eni"], &exit["source"]), (&json!(eni), &json!(red.address)), "{explanation:#}");
        let text = node.run(&command);
        eprintln!("{text}");
        assert_mentions(&text, &[&name]);
    }

    let sample = run(&lab, "eniac top --json --sort total").json();
    assert_eq!((&sample["pods"][0]["pod"], &sample["pods"][0]["team"]), (&json!("team1/red"), &json!(name)));
    let text = node.run("eniac top");
    eprintln!("{text}");
    assert_mentions(&text, &["POOL", &name]);

    let series = [("enis", ""), ("addresses", r#",state="assigned""#)]
        .map(|(series, state)| format!("eniac_pool_{series}{{team=\"{name}\"{state}}} 1\n"));
    assert_mentions(&lab.scrape(), &series.each_ref().map(String::as_str));
}

#[test]
fn doctor_finds_a_teams_mistakes_before_any_pod_starts() {
    let lab = plan().up_with_teams(&[RED]);
    let findings = || -> Vec<String> {
        let report = run(&lab, "eniac doctor --json").json();
        let findings = report["findings"].as_array().unwrap().iter().map(Value::to_string);
        findings.filter(|finding| finding.contains("team1")).collect()
    };
    assert_eq!(findings(), [""; 0]);
    for (spec, words) in [
        ("subnet: subnet-absent".into(), "subnet-absent"),
        (format!("subnet: {}, securityGroups: [sg-absent]", RED.subnet()), "sg-absent"),
    ] {
        lab.write_eniconfig(&RED.eniconfig(), &spec);
        eventually(&format!("doctor names {words}"), || findings().concat().contains(words));
    }
    lab.write_namespace(&RED.namespace(), "absent");
    eventually("doctor names the ENIConfig", || findings().concat().contains("does not exist"));

    // A file that cannot be read must not pass for a cluster without teams.
    lab.write_team(RED);
    lab.write_eniconfig(&RED.eniconfig(), &format!("subnet: {}", RED.subnet()));
    lab.write_manifest("tabs.yaml", "kind: Namespace\nmetadata:\n\tannotations: {eniac.io/eniconfig: x}\n");
    eventually("doctor names the file", || {
        let report = run(&lab, "eniac doctor").out;
        report.lines().any(|line| line.starts_with("skipped  teams") && line.contains("tabs.yaml"))
    });
}

#[test]
fn a_hand_back_lists_a_teams_pods() {
    let lab = plan().up_with_teams(&[RED]);
    lab.add_team_pod(RED, "red");
    lab.add_pod("other");
    lab.sim("agent stop", &[]);
    let result = run(&lab, "eniac uninstall --hand-back");
    let text = result.out + &result.errors;
    eprintln!("{text}");
    assert_mentions(&text, &["team1/red", &RED.eniconfig()]);
    assert!(!text.contains("default/other"), "{text}");
}
