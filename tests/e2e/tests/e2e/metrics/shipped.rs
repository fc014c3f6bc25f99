//! Compares the metrics reference, the alerts and the dashboard with what the agent really serves.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::Ipv4Addr;

use eniac_e2e::{Family, Plan, eventually};
use serde_json::{Value, json};

use super::promtool::{self, checkout};
use super::scrape::Scrape;

const ALERTS: &str = "deploy/chart/monitoring/alerts.yaml";
const ALERT_TESTS: &str = "tests/e2e/tests/e2e/metrics/alerts.yaml";
const DASHBOARD: &str = "deploy/chart/monitoring/dashboard.json";
const REFERENCE: &str = "docs/metrics.md";

fn read(path: &str) -> String {
    fs::read_to_string(checkout(path)).unwrap()
}

fn rules() -> Vec<Value> {
    let file: Value = serde_saphyr::from_str(&read(ALERTS)).unwrap();
    file["groups"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|group| group["rules"].as_array().unwrap().clone())
        .collect()
}

/// The cells of the reference's rows that begin with one of `beginnings`.
fn rows(beginnings: &[&str]) -> Vec<Vec<String>> {
    let text = read(REFERENCE).replace('`', "");
    let rows = text.lines().filter_map(|line| line.strip_prefix("| "));
    let rows = rows.filter(|row| beginnings.iter().any(|beginning| row.starts_with(beginning)));
    rows.map(|row| row.split('|').map(|cell| cell.trim().to_owned()).collect()).collect()
}

/// A query's selectors of the agent's series. A selector that matches several values is also returned once for each
/// value.
fn selectors(query: &str) -> Vec<String> {
    let starts = query.match_indices("eniac_").chain(query.match_indices("awscni_"));
    let each = starts.flat_map(|(start, _)| {
        let rest = &query[start..];
        let name = rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next().unwrap();
        let matchers =
            rest[name.len()..].strip_prefix('{').map_or("", |rest| rest.split_once('}').unwrap().0);
        let choices = matchers.split(',').filter_map(|matcher| matcher.split_once("=~"));
        let choices = choices.flat_map(move |(label, values)| {
            values.trim_matches('"').split('|').map(move |value| format!("{name}{{{label}=\"{value}\"}}"))
        });
        choices.chain([format!("{name}{{{matchers}}}")])
    });
    each.collect()
}

/// One lab serves all four checks, because a p5 takes a while to build.
#[test]
fn a_live_scrape_is_well_formed_is_documented_and_answers_every_query() {
    let lab = Plan::new("p5-card0-full").env("ENIAC_CARD_BUDGETS=1=20G").env("ENIAC_POD_METRICS=true").up();
    let pod = lab.try_add_pod("trainer", &["--efas=2"]).unwrap();
    pod.udp(0).send_to(b"ping", (Ipv4Addr::INTERNET_ADDRESS, 9)).unwrap();
    eventually("the pod's EFA is known", || lab.scrape().contains("eniac_pod_efa_total{"));
    let scrape = Scrape::of(&lab);
    assert_promtool_flags_only_aws_nodes_names(&scrape);
    assert_the_reference_has_each_metric_and_no_other(&scrape);
    assert_the_dashboard_finds_its_series(&scrape);
    let alert_selectors: Vec<_> =
        rules().iter().flat_map(|rule| selectors(rule["expr"].as_str().unwrap())).collect();
    assert!(alert_selectors.len() > rules().len());
    promtool::assert_answered(&alert_selectors, &scrape);
}

fn assert_promtool_flags_only_aws_nodes_names(scrape: &Scrape) {
    // promtool exits with 3 if it has only lint findings.
    let (code, report) = promtool::run(&["check", "metrics"], &scrape.0);
    let naming_complaints =
        ["should have \"_total\" suffix", "should not have \"_count\" suffix", "abbreviated units"];
    let is_inherited =
        |line: &str| line.starts_with("awscni_") && naming_complaints.iter().any(|it| line.ends_with(it));
    assert!(code == 3 && report.lines().all(is_inherited), "{report}");

    let own: String = scrape.0.split_inclusive('\n').filter(|line| !line.contains("awscni_")).collect();
    assert_eq!(promtool::run(&["check", "metrics"], &own), (0, String::new()));
}

fn assert_the_reference_has_each_metric_and_no_other(scrape: &Scrape) {
    let rows = rows(&["eniac_", "awscni_"]);
    let types: BTreeMap<_, _> = rows.iter().map(|row| (row[0].as_str(), row[1].as_str())).collect();
    assert_eq!(types, scrape.types());
    for row in &rows {
        let documented: BTreeSet<_> = row[2].split(", ").filter(|label| !label.is_empty()).collect();
        match scrape.labels_of(&row[0]) {
            Some(labels) => assert_eq!(documented, labels, "{}", row[0]),
            None => assert!(row[0].starts_with("eniac_card_ena_"), "{} has no series", row[0]),
        }
    }
}

/// Returns the dashboard as Grafana would query it for the nodes that match `nodes`.
fn dashboard_for(nodes: &str) -> Value {
    serde_json::from_str(&read(DASHBOARD).replace("$node", nodes).replace("$__rate_interval", "5m")).unwrap()
}

fn assert_the_dashboard_finds_its_series(scrape: &Scrape) {
    let dashboard = dashboard_for("node1");
    let mut queries = selectors(&dashboard["templating"].to_string());
    for panel in dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row") {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap();
            queries.extend(selectors(query).into_iter().chain([query.to_owned()]));
            let legend = target["legendFormat"].as_str().unwrap_or_default();
            for (label, _) in legend.split("{{").filter_map(|rest| rest.split_once("}}")) {
                queries.push(format!("({query}) unless on ({label}) vector(0)"));
            }
        }
    }
    assert!(queries.len() > 50);
    promtool::assert_answered(&queries, scrape);
}

#[test]
fn the_dashboard_counts_a_dead_agent_and_keeps_the_cards_of_two_nodes_apart() {
    let on = |node: &str, name: &str, labels: &str, values: &str| {
        let series =
            format!(r#"{name}{{job="kube-system/eniac", instance="{node}:1", node="{node}", {labels}}}"#);
        json!({ "series": series, "values": values })
    };
    let mut input = vec![on("dead", "up", "", "0x10")];
    for (node, bytes) in [("a", "0+3000x10"), ("b", "0+1500x10")] {
        input.extend([
            on(node, "up", "", "1x10"),
            on(node, "eniac_ready", "", "1x10"),
            on(node, "eniac_card_info", r#"card="1", group="0""#, "1x10"),
            on(node, "eniac_card_group_ip_bandwidth_bytes", r#"group="0""#, "100x10"),
            on(node, "eniac_card_ip_bytes_total", r#"card="1", direction="egress""#, bytes),
        ]);
    }
    let dashboard = dashboard_for(".*");
    let expect = |title: &str, samples: &[(&str, f64)]| {
        let panel =
            dashboard["panels"].as_array().unwrap().iter().find(|panel| panel["title"] == title).unwrap();
        let query = panel["targets"][0]["expr"].as_str().unwrap();
        let samples = samples.iter().map(|(labels, value)| json!({ "labels": labels, "value": value }));
        let expr = format!("sum by (node) (round({query}, 0.25))");
        json!({ "expr": expr, "eval_time": "5m", "exp_samples": Value::from_iter(samples) })
    };
    let [a, b, dead] = [r#"{node="a"}"#, r#"{node="b"}"#, r#"{node="dead"}"#];
    let tests = [
        expect("Not ready", &[("{}", 1.0)]),
        expect("Not ready, by node", &[(a, 0.0), (b, 0.0), (dead, 1.0)]),
        expect("Busiest bandwidth groups", &[(a, 0.5), (b, 0.25)]),
        expect("IP traffic, busiest cards", &[(a, 400.0), (b, 200.0)]),
    ];
    let file = json!({ "tests": [{ "interval": "1m", "input_series": input, "promql_expr_test": tests }] });
    let (code, report) = promtool::run(&["test", "rules", "/dev/stdin"], &file.to_string());
    assert!(code == 0, "{report}");
}

#[test]
fn each_alert_fires_on_its_fault_and_on_nothing_else() {
    for arguments in [&["check", "rules", "--lint-fatal", ALERTS][..], &["test", "rules", ALERT_TESTS]] {
        let (code, report) = promtool::run(arguments, "");
        assert!(code == 0, "{report}");
    }
}

#[test]
fn each_alert_is_tested_is_documented_and_names_a_command() {
    let rules = rules();
    let tests = read(ALERT_TESTS);
    let facts = |rule: &Value| {
        [&rule["alert"], &rule["labels"]["severity"], &rule["for"]]
            .map(|it| it.as_str().unwrap_or("").to_owned())
    };
    let documented: Vec<_> = rows(&["Eniac"]).iter().map(|row| row[..3].to_vec()).collect();
    assert_eq!(documented, rules.iter().map(facts).collect::<Vec<_>>());
    for rule in &rules {
        assert!(tests.contains(&format!("alertname={}", rule["alert"])), "{rule}");
        assert!(rule["annotations"]["description"].as_str().unwrap().contains("`eniac "), "{rule}");
    }
}
