//! Formatting the report of `eniac doctor` for a terminal.

use anstyle::AnsiColor;
use eniac_model::doctor::{Check, Finding, Outcome, Report};

use crate::text::{paint, printable, sections};

pub fn render(report: &Report) -> String {
    let checks = report.checks.iter().map(|Check { check, outcome, detail }| {
        format!("{}  {:16}{}", label(*outcome, 7), check.name(), printable(detail)).trim_end().to_owned()
            + "\n"
    });
    let findings = report.findings.iter().map(|Finding { check, severity, problem }| {
        let cause = printable(&problem.cause);
        let fix = printable(&problem.fix);
        format!("{} in {}: {cause}\n  Fix: {fix}\n", label(*severity, 0), check.name())
    });
    let healthy = report.findings.is_empty().then(|| "No check has found anything wrong.\n".to_owned());
    sections([checks.collect()].into_iter().chain(findings).chain(healthy))
}

fn label(outcome: Outcome, width: usize) -> String {
    let (colour, word) = match outcome {
        Outcome::Ok => (AnsiColor::Green, "ok"),
        Outcome::Skipped => (AnsiColor::BrightBlack, "skipped"),
        Outcome::Warning => (AnsiColor::Yellow, "warning"),
        Outcome::Error => (AnsiColor::Red, "error"),
    };
    paint(colour, &format!("{word:width$}"))
}
