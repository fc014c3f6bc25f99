//! Formats the figures as tables: the ratios with their goals, the ratios by case (the kind of destination), and the
//! medians of each contender (a setup that the benchmark compares).

use anyhow::Result;
use serde_json::Value;

use super::GOALS;
use super::contenders::{Contender, Quartiles};
use crate::bench::figures::Figures;
use crate::bench::goals::table;

const CASES: [&str; 4] = ["vpc", "snat", "service", "pod"];
const HEADINGS: [&str; 4] = ["IN VPC", "SNAT", "SERVICE", "POD TO POD"];
const WORKLOADS: [(&str, &str); 7] = [
    ("request", "REQUEST AND REPLY, µs"),
    ("connect", "NEW CONNECTION, µs"),
    ("query", "UDP QUERY FROM A NEW PORT, µs"),
    ("parallel-request", "REQUEST AND REPLY ON TWO CPUS, µs"),
    ("parallel-connect", "NEW CONNECTION ON TWO CPUS, µs"),
    ("udp", "UDP PACKET, µs"),
    ("bulk", "BULK TCP, Gbit/s"),
];

/// Fails if a ratio is missing from a whole run. A partial run may omit ratios.
pub fn render(figures: &Figures, is_whole_run: bool) -> Result<String> {
    let goals: Vec<_> =
        GOALS.iter().copied().filter(|goal| is_whole_run || figures.contains_key(goal.key)).collect();
    let mut flat = figures.clone();
    flat.retain(|_, value| !value.is_object());
    let mut lines = vec![table(&flat, &goals)?];

    let ratios = figures.get("by_case").and_then(Value::as_object).filter(|ratios| !ratios.is_empty());
    if let Some(ratios) = ratios {
        lines.extend([String::new(), row("RATIO", &HEADINGS[..3])]);
        for (key, by_case) in ratios {
            let cell = |case| by_case[case].as_f64().map(|ratio| format!("{ratio:.3}")).unwrap_or_default();
            lines.push(row(key, &CASES.map(cell)));
        }
    }

    let contenders = Contender::all(figures)?;
    for (workload, title) in WORKLOADS {
        let cells = |contender: &Contender| CASES.map(|case| contender.quartiles(workload, case));
        if contenders.iter().flat_map(cells).any(|quartiles| quartiles.is_some()) {
            lines.extend([String::new(), row(title, &HEADINGS)]);
            lines.extend(
                contenders
                    .iter()
                    .map(|contender| row(&contender.label(), &cells(contender).map(format_quartiles))),
            );
        }
    }
    lines.extend([String::new(), "Medians, with the quartiles in brackets.".into()]);
    for contender in &contenders {
        if let Some(count @ 1..) = contender.invalid_drops {
            lines.push(format!(
                "{}: kube-proxy's rule dropped {count} packets as INVALID.",
                contender.label()
            ));
        }
    }
    Ok(lines.join("\n"))
}

fn format_quartiles(quartiles: Option<Quartiles>) -> String {
    let to_text = |Quartiles { median, q1, q3 }| {
        let digits = if median < 100.0 { 2 } else { 1 };
        format!("{median:.digits$} ({q1:.digits$}–{q3:.digits$})")
    };
    quartiles.map(to_text).unwrap_or_default()
}

fn row(title: &str, cells: &[impl AsRef<str>]) -> String {
    let cells: String = cells.iter().map(|cell| format!("{:<21}", cell.as_ref())).collect();
    format!("{title:<47}{cells}").trim_end().into()
}
