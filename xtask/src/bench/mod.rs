//! The benchmarks. Each is a few examples that print figures as JSON, and the bars that those must meet.

mod ipam;

use std::process::Command;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde_json::{Map, Value};

use crate::process::{Run, step};
use crate::{cargo, root, setup};

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// A burst of pods, a warm ADD, and a fleet that boots together
    Ipam,
}

type Figures = Map<String, Value>;

struct Bar {
    key: &'static str,
    at_most: f64,
    what: &'static str,
}

pub fn run(suite: Suite, json: bool) -> Result<()> {
    root::require_namespaces("to build the benchmark's labs")?;
    setup::all()?;
    let examples = cargo::build()?.join("examples");
    let (figures, bars) = match suite {
        Suite::Ipam => (ipam::measure(&examples)?, ipam::BARS),
    };
    // Made for JSON too, since it fails if a figure is missing.
    let table = table(&figures, bars)?;
    println!("{}", if json { Value::Object(figures).to_string() } else { table });
    Ok(())
}

fn figures_of(what: &str, example: &mut Command) -> Result<Figures> {
    step(what);
    let output = example.read()?;
    serde_json::from_str(&output)
        .with_context(|| format!("expected a JSON object of figures, not {output:?}"))
}

/// The figures that have a bar, then the rest.
fn table(figures: &Figures, bars: &[Bar]) -> Result<String> {
    let row =
        |[key, value, bar, met, what]: [&str; 5]| format!("{key:<22} {value:>8}  {bar:<6} {met:<3}  {what}");
    let mut lines = vec![row(["FIGURE", "VALUE", "BAR", "MET", "WHAT"])];
    for Bar { key, at_most, what } in bars {
        let value =
            figures.get(*key).and_then(Value::as_f64).with_context(|| format!("{key} was not measured"))?;
        let met = if value <= *at_most { "yes" } else { "NO" };
        lines.push(row([key, &show(&figures[*key]), &format!("≤ {at_most}"), met, what]));
    }
    lines.push(String::new());
    let rest = figures.iter().filter(|(key, _)| bars.iter().all(|bar| bar.key != *key));
    lines.extend(rest.map(|(key, value)| format!("{key:<22} {:>8}", show(value))));
    Ok(lines.join("\n"))
}

fn show(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) if number.is_f64() => format!("{:.2}", number.as_f64().unwrap_or_default()),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_meets_its_bar_up_to_and_including_it() {
        let bars = [Bar { key: "seconds", at_most: 4.0, what: "" }];
        let table = |json| table(&serde_json::from_str(json).unwrap(), &bars);
        assert!(table(r#"{"seconds": 4}"#).unwrap().contains("yes"));
        assert!(table(r#"{"seconds": 4.001}"#).unwrap().contains("NO"));
        assert!(table(r#"{"minutes": 0}"#).is_err());
    }
}
