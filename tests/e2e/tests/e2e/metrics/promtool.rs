//! Running promtool. It reads files, and opens no connection.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::scrape::Scrape;

/// Resolves a path that is relative to the repository's root.
pub fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Returns promtool's exit code and all of its output.
pub fn run(arguments: &[&str], input: &str) -> (i32, String) {
    let program = checkout("target/tools/promtool/promtool");
    assert!(program.exists(), "{} is missing; run `cargo xtask setup`", program.display());
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, input).unwrap();
    let mut command = Command::new(program);
    let output =
        command.current_dir(checkout("")).args(arguments).stdin(file.reopen().unwrap()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Asserts that each query returns something, given two identical scrapes of the node `node1`.
#[track_caller]
pub fn assert_answered(queries: &[String], scrape: &Scrape) {
    let stored = |(series, value): (&str, f64)| {
        let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
        json!({ "series": format!("{name}{{instance=\"10.0.0.1\",node=\"node1\",{labels}"), "values": format!("{value} {value}") })
    };
    let answered = |query| {
        json!({
            "expr": format!("count({query}) > bool 0"),
            "eval_time": "1m",
            "exp_samples": [{ "labels": "{}", "value": 1 }],
        })
    };
    let test = json!({
        "interval": "1m",
        "input_series": Value::from_iter(scrape.samples().map(stored)),
        "promql_expr_test": Value::from_iter(queries.iter().map(answered)),
    });
    let (code, report) = run(&["test", "rules", "/dev/stdin"], &json!({ "tests": [test] }).to_string());
    assert!(code == 0, "{report}");
}
